"""Gradient clipping and fused Adam on the flat buffers, whole or a stretch at a time."""

import torch
from torch import Tensor

from ..ppo import ADAM_BETAS, ADAM_EPSILON
from .network import Network

_FUSED_ON = ("cpu", "cuda")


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
        moments = self.first_moments[stretch], self.second_moments[stretch]
        has_kernel = weights.device.type in _FUSED_ON and not torch.compiler.is_compiling()
        (self._fused if has_kernel else self._plain)(weights, gradient.div_(divisor), *moments)
        if self._network.dtype != weights.dtype:
            self._network.working_weights[stretch] = weights

    def _plain(self, weights: Tensor, gradient: Tensor, first: Tensor, second: Tensor) -> None:
        """torch.compile cannot trace the fused kernel, and fuses this itself."""
        first.lerp_(gradient, 1 - ADAM_BETAS[0])
        second.lerp_(gradient.square(), 1 - ADAM_BETAS[1])
        first_bias, second_bias = (1 - beta**self.steps for beta in ADAM_BETAS)
        spread = (second / second_bias).sqrt() + ADAM_EPSILON
        weights -= self.learning_rate / first_bias * first / spread

    def _fused(self, weights: Tensor, gradient: Tensor, first: Tensor, second: Tensor) -> None:
        """The kernel behind torch.optim.Adam(fused=True), without that class's Python."""
        torch._fused_adam_(
            [weights],
            [gradient],
            [first],
            [second],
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
