"""Gradient clipping and fused Adam on the flat buffers, a stretch of them for each lane."""

import torch
from torch import Tensor

from ..envs import even_slices
from ..ppo import ADAM_BETAS, ADAM_EPSILON
from .lanes import Lanes
from .network import Network


class FlatAdam:
    """The learning rate and step count are tensors, which a compiled or captured step rereads."""

    def __init__(self, network: Network, gradient: Tensor, lanes: Lanes, max_norm: float) -> None:
        self._network, self._gradient, self._lanes = network, gradient, lanes
        self._max_norm = max_norm
        self._stretches = even_slices(len(gradient), lanes.count)
        self.first_moments = torch.zeros_like(gradient)
        self.second_moments = torch.zeros_like(gradient)
        self.steps = gradient.new_zeros(())
        self.learning_rate = gradient.new_zeros(())

    @property
    def changed_by_a_step(self) -> list[Tensor]:
        return [self._network.weights, self.first_moments, self.second_moments, self.steps]

    def step(self) -> tuple[()]:
        norm = self._gradient.dot(self._gradient).sqrt()
        shrink = ((norm + 1e-6) / self._max_norm).clamp(min=1)
        self.steps += 1
        if self._lanes.count == 1:
            self._step_stretch(slice(None), shrink)
        else:
            self._lanes.run(lambda lane: self._step_stretch(self._stretches[lane], shrink))
        return ()

    def _step_stretch(self, stretch: slice, shrink: Tensor) -> None:
        weights = self._network.weights[stretch]
        # The kernel behind torch.optim.Adam(fused=True), without that class's Python.
        torch._fused_adam_(
            [weights],
            [self._gradient[stretch].div_(shrink)],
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
