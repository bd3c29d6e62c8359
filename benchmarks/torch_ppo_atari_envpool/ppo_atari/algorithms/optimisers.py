"""Optimisers, as torch's own classes. Their state has names, under which checkpoints store it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ppo_atari.definitions.patches import remember_definitions
from ppo_atari.errors import Refused

# A dead unit's moments decay for ever, and many CPUs are far slower on numbers below 1e-38. One
# above this bound stays clear of those for so many steps, and one below it cannot move a weight.
_NEGLIGIBLE = 1e-30
_STEPS_BETWEEN_FLUSHES = 64
NORM_EPSILON = 1e-6  # torch adds it to the norm by which it clips.


@dataclass(frozen=True)
class OptimiserState:
    tensors: dict[str, dict[str, Tensor]]
    """By the optimiser's name for them, and then by parameter."""
    steps: int


class Optimiser(ABC):
    state_names: Mapping[str, str]
    """For each tensor that it keeps beside a parameter: the name in checkpoints, and torch's."""

    @abstractmethod
    def in_torch(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer: ...


class Adam(Optimiser):
    """Kingma and Ba (2014)."""

    def __init__(self, epsilon: float, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        self.epsilon, self.betas = epsilon, betas
        self.state_names = {"first_moments": "exp_avg", "second_moments": "exp_avg_sq"}

    def in_torch(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, betas=self.betas, eps=self.epsilon)


class RmsProp(Optimiser):
    """In torch's form, with epsilon outside the root."""

    def __init__(self, decay: float, epsilon: float) -> None:
        self.decay, self.epsilon = decay, epsilon
        self.state_names = {"second_moments": "square_avg"}

    def in_torch(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(parameters, alpha=self.decay, eps=self.epsilon)


class PlainOptimiser:
    """Clipping and torch's own optimiser, on parameters that have their gradients."""

    def __init__(self, rule: Optimiser, parameters: Mapping[str, Tensor], max_norm: float) -> None:
        self._names, self._parameters, self._max_norm = rule.state_names, parameters, max_norm
        self._optimizer = rule.in_torch(parameters.values())

    def step(self, learning_rate: float) -> Tensor:
        """Returns the gradient's norm from before the clipping."""
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), self._max_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        kept = set(next(iter(self._optimizer.state.values()), ())) - {"step"}
        if kept != set(self._names.values()):  # A checkpoint would lose the rest.
            raise Refused(f"the optimiser keeps {sorted(kept)}: list just those in its state_names")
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
    return ((gradient_norm + NORM_EPSILON) / max_norm).clamp(min=1)


remember_definitions(__name__)
