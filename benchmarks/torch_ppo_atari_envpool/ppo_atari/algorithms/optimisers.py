"""Optimisers, each as torch's own class and as a step on flat buffers. Their state has names."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

# A dead unit's moments decay for ever, and many CPUs are far slower on numbers below 1e-38. One
# above this bound stays clear of those for so many steps, and one below it cannot move a weight.
_NEGLIGIBLE, _STEPS_BETWEEN_FLUSHES = 1e-30, 64


@dataclass(frozen=True)
class OptimiserState:
    tensors: dict[str, dict[str, Tensor]]
    """By the optimiser's name for them, and then by parameter."""
    steps: int


class StepScalars(NamedTuple):
    steps: Tensor
    """It already counts this step."""
    learning_rate: Tensor
    clip_divisor: Tensor


class Optimiser(ABC):
    state_names: Mapping[str, str]
    """For each tensor that it keeps beside a parameter: the name in checkpoints, and torch's."""

    @abstractmethod
    def in_torch(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer: ...

    @abstractmethod
    def step(
        self, weights: Tensor, gradient: Tensor, state: Sequence[Tensor], scalars: StepScalars
    ) -> None:
        """The same with no host read. It clips the gradient, and changes all three in place."""


class Adam(Optimiser):
    """Kingma and Ba (2014)."""

    def __init__(self, epsilon: float, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        self.epsilon, self.betas = epsilon, betas
        self.state_names = {"first_moments": "exp_avg", "second_moments": "exp_avg_sq"}

    def in_torch(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, betas=self.betas, eps=self.epsilon)

    def step(
        self, weights: Tensor, gradient: Tensor, state: Sequence[Tensor], scalars: StepScalars
    ) -> None:
        (first, second), (steps, rate, divisor) = state, scalars
        # torch.compile cannot trace the fused kernel, and fuses the formula itself.
        if torch.compiler.is_compiling() or not _has_fused_kernels(weights.device):
            gradient /= divisor
            first.lerp_(gradient, 1 - self.betas[0])
            second.lerp_(gradient.square(), 1 - self.betas[1])
            first_bias, second_bias = (1 - beta**steps for beta in self.betas)
            weights -= rate / first_bias * first / ((second / second_bias).sqrt() + self.epsilon)
            return
        # The kernel behind torch.optim.Adam(fused=True), without that class's Python.
        torch._fused_adam_(
            [weights],
            [gradient],
            [first],
            [second],
            [],
            [steps],
            lr=rate,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=0.0,
            eps=self.epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
        )


class RmsProp(Optimiser):
    """In torch's form, with epsilon outside the root."""

    def __init__(self, decay: float, epsilon: float) -> None:
        self.decay, self.epsilon = decay, epsilon
        self.state_names = {"second_moments": "square_avg"}

    def in_torch(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(parameters, alpha=self.decay, eps=self.epsilon)

    def step(
        self, weights: Tensor, gradient: Tensor, state: Sequence[Tensor], scalars: StepScalars
    ) -> None:
        (second,) = state
        gradient /= scalars.clip_divisor
        second.mul_(self.decay).addcmul_(gradient, gradient, value=1 - self.decay)
        step_size = second.sqrt().add_(self.epsilon).reciprocal_().mul_(scalars.learning_rate)
        weights.addcmul_(gradient, step_size, value=-1)


class PlainOptimiser:
    """Clipping and torch's own optimiser, on parameters that have their gradients."""

    def __init__(self, rule: Optimiser, parameters: Mapping[str, Tensor], max_norm: float) -> None:
        self._names, self._parameters, self._max_norm = rule.state_names, parameters, max_norm
        self._optimizer = rule.in_torch(parameters.values())

    def step(self, learning_rate: float) -> Tensor:
        """Returns the gradient's norm from before the clipping."""
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), self._max_norm)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        return norm

    @property
    def moments(self) -> list[Tensor]:
        return [own[x] for own in self._optimizer.state.values() for x in self._names.values()]

    def state(self) -> OptimiserState:
        """A copy, on the parameters' device."""
        kept = {name: self._optimizer.state.get(p, {}) for name, p in self._parameters.items()}
        tensors = {
            ours: {
                name: kept[name].get(torchs, torch.zeros_like(parameter)).clone()
                for name, parameter in self._parameters.items()
            }
            for ours, torchs in self._names.items()
        }
        return OptimiserState(tensors, max(int(own.get("step", 0)) for own in kept.values()))

    def load(self, state: OptimiserState) -> None:
        for name, parameter in self._parameters.items():
            self._optimizer.state[parameter] = {"step": torch.tensor(float(state.steps))} | {
                torchs: state.tensors[ours][name].to(parameter.device, copy=True)
                for ours, torchs in self._names.items()
            }


def flush_if_due(moments: Iterable[Tensor], steps_left: int) -> None:
    """Sets negligible moments to zero. Call it after each step, with those left in the epoch.

    The CPU's own flush-to-zero mode is for one thread, and cannot be set in OpenMP's.
    """
    if steps_left % _STEPS_BETWEEN_FLUSHES == 0:
        for tensor in moments:
            torch.hardshrink(tensor, _NEGLIGIBLE, out=tensor)


def clip_divisor(gradient_norm: Tensor, max_norm: float) -> Tensor:
    """What clipping divides a gradient by, as in torch's `clip_grad_norm_`."""
    return ((gradient_norm + 1e-6) / max_norm).clamp(min=1)


def _has_fused_kernels(device: torch.device) -> bool:
    return device.type in _get_fused_kernels_supported_devices()
