"""Gradient clipping and fused Adam on the flat buffers, whole or a stretch at a time."""

import torch
from torch import Tensor

from ..ppo import ADAM_BETAS, ADAM_EPSILON
from .network import Network


class FlatAdam:
    """The learning rate and step count are tensors, which a compiled or captured step rereads."""

    def __init__(self, network: Network, max_norm: float) -> None:
        self._network, self._max_norm = network, max_norm
        self.first_moments = torch.zeros_like(network.weights)
        self.second_moments = torch.zeros_like(network.weights)
        self.steps = network.weights.new_zeros(())
        self.learning_rate = network.weights.new_zeros(())

    @property
    def changed_by_a_step(self) -> list[Tensor]:
        return [self._network.weights, self.first_moments, self.second_moments, self.steps]

    def begin_step(self, squared_norm: Tensor) -> Tensor:
        """Counts the step, and returns the divisor that clips its gradient."""
        self.steps += 1
        return ((squared_norm.sqrt() + 1e-6) / self._max_norm).clamp(min=1)

    def apply(self, stretch: slice, gradient: Tensor, divisor: Tensor) -> None:
        weights = self._network.weights[stretch]
        # The kernel behind torch.optim.Adam(fused=True), without that class's Python.
        torch._fused_adam_(
            [weights],
            [gradient.div_(divisor)],
            [self.first_moments[stretch]],
            [self.second_moments[stretch]],
            [],
            [self.steps],
            lr=self.learning_rate,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            weight_decay=0.0,
            eps=ADAM_EPSILON,
            amsgrad=False,
            maximize=False,
        )
        if self._network.dtype != weights.dtype:
            self._network.working_weights[stretch] = weights
