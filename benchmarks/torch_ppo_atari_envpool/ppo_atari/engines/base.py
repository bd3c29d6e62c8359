"""What the loop asks of an engine: to `play`, to `learn`, or to `learn_while_playing`."""

import math
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppo_atari.algorithms import AlgorithmFactory, make_algorithm
from ppo_atari.algorithms.base import Algorithm, Losses, Targets, Trajectory
from ppo_atari.algorithms.optimisers import OptimiserState
from ppo_atari.config import ResolvedConfig, RunConfig
from ppo_atari.config.config import BatchShape
from ppo_atari.envs.base import EnvFactory, FinishedGame, Pool, Spaces
from ppo_atari.errors import Diverged
from ppo_atari.networks import find_architecture
from ppo_atari.networks.base import Architecture, Costs, Weights
from ppo_atari.networks.screening import MASKING_ADVICE
from ppo_atari.runtime.ranks import Ranks

_BOOKKEEPING_BYTES = 500  # For each sample: noise, outputs, targets and its places in minibatches.


@dataclass(frozen=True)
class EngineSpec:
    """All that an engine is built from."""

    config: ResolvedConfig
    envs: EnvFactory
    env_seeds: Sequence[int]
    device: torch.device
    cpu_budget: int
    ranks: Ranks = field(default_factory=Ranks)
    network: Architecture | None = None
    """If it is None, the engine trains the network that the flags name."""
    own_algorithm: AlgorithmFactory | None = None
    has_spare_cpus: bool = False
    """Whether the process may run on more CPUs than its budget, as it may under a quota."""
    uses_graphs: bool = False
    """Whether the steps are replayed as CUDA graphs."""

    @cached_property
    def architecture(self) -> Architecture:
        return self.network or find_architecture(self.config, self.envs.spaces)

    @property
    def costs(self) -> Costs:
        return self.architecture.costs

    @cached_property
    def algorithm(self) -> Algorithm[Any]:
        return make_algorithm(self.config, self.own_algorithm)


@dataclass(frozen=True)
class EngineState:
    """On the CPU, in the layout of the network's state dict."""

    weights: Weights
    optimiser: OptimiserState

    @property
    def tensors(self) -> dict[str, Weights]:
        return {"weights": self.weights} | self.optimiser.tensors


Snapshot = Callable[[], EngineState]
"""A cheap copy of the state, which stays on the device until this is called."""


class RolloutTimes(NamedTuple):
    phases: dict[str, float]
    """The seconds of emulation, inference and transfer."""
    device_seconds: float
    """For how long the device had work from it."""


class Update(NamedTuple):
    """Means over an update's minibatches."""

    loss: float
    figures: dict[str, float]
    """The parts of the loss, the algorithm's statistics and the count of epochs."""


class Overlap(NamedTuple):
    """What came of learning from one rollout while playing the next."""

    losses: Tensor
    trajectory: Trajectory
    times: RolloutTimes
    learner_seconds: float | None = None
    """For how long the device had work from the update. None if the two ran in turn."""


class Engine(ABC):
    pools: list[Pool]
    env_threads: int
    """Emulator threads over all pools."""
    torch_threads: int
    """Threads that run torch's kernels at once."""

    def __init__(self, spec: EngineSpec) -> None:
        self.config = spec.config
        self.device = spec.device
        self.ranks = spec.ranks
        self.architecture = spec.architecture
        self.algorithm = spec.algorithm
        self.costs = spec.costs

    @staticmethod
    @abstractmethod
    def bytes_needed(
        config: RunConfig, batch: BatchShape, spaces: Spaces, costs: Costs, device: torch.device
    ) -> int:
        """Return the memory that grows with the batch, on the device that trains."""

    def learn_while_playing(
        self,
        batch: Targets,
        minibatches: Tensor,
        learning_rate: float,
        pools: Sequence[Pool],
        noise: NDArray[np.float32],
    ) -> Overlap:
        """Learn from the last rollout, and play the next with the weights from before that.

        Here they run in turn, which gives the same results as running them at once.
        """
        self.hand_over()
        trajectory, times = self.play(pools, noise)
        losses = self.learn(batch, minibatches, learning_rate)
        return Overlap(losses, trajectory, times)

    @abstractmethod
    def hand_over(self) -> None:
        """Give the learner a copy of the played frames. Without --overlap it needs no copy."""

    @abstractmethod
    def play(
        self, pools: Sequence[Pool], noise: NDArray[np.float32]
    ) -> tuple[Trajectory, RolloutTimes]:
        """Play a step for each row of noise. The pools must be divided as the engine's own are."""

    @abstractmethod
    def played_frames(self, steps: int) -> Tensor:
        """Return the frames of the last rollout's first steps, by step and env, channels first."""

    @abstractmethod
    def learn(self, batch: Targets, minibatches: Tensor, learning_rate: float) -> Tensor:
        """Take an optimiser step for each minibatch, and return a row of losses for each."""

    @abstractmethod
    def parameters(self) -> list[Tensor]: ...

    @abstractmethod
    def last_gradient(self) -> Weights:
        """Return the last step's gradient on the CPU, summed over the ranks and not clipped."""

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    def state(self) -> EngineState:
        fetch_state = self.snapshot()
        return fetch_state()

    @abstractmethod
    def load(self, state: EngineState) -> None: ...

    def close(self) -> None:
        self.pools.clear()  # envpool frees an emulator only when the object goes.

    def take_games(self) -> list[FinishedGame]:
        return [game for pool in self.pools for game in pool.take_games()]

    def _passes_target_kl(self, approx_kl: Tensor) -> bool:
        limit = self.config.target_kl
        if limit is None:
            return False
        kl_of_all_ranks = self.ranks.sum(approx_kl.detach().clone())
        return float(kl_of_all_ranks) > limit

    def summarise(self, losses: Tensor, batch: Targets) -> Update:
        """Read an update's figures from the device, at once. `losses` has a row per minibatch."""
        statistics = self.algorithm.statistics(batch, self.ranks.sum)
        means = Losses(*self.ranks.sum(losses.mean(0)))
        # This sum is only there to show whether every weight is still finite.
        weight_sum = torch.stack([weight.detach().sum() for weight in self.parameters()]).sum()
        tensors = means._asdict() | statistics | {"weights": weight_sum}
        on_device = torch.stack([means.total(self.config), *tensors.values()])
        loss, *values = on_device.cpu().tolist()
        figures = dict(zip(tensors, values, strict=True))
        self._check_finite(figures)
        del figures["weights"]
        figures["epochs"] = len(losses) // self.config.num_minibatches
        return Update(loss, figures)

    def _check_finite(self, figures: dict[str, float]) -> None:
        broken = [f"{name} {value}" for name, value in figures.items() if not math.isfinite(value)]
        if not broken:
            return
        advice = "lower --learning-rate, or suspect the hardware if the settings are the usual ones"
        if not self.architecture.is_shipped:  # Only some frames may make it mask an action.
            advice += f". An infinite logit also does this: {MASKING_ADVICE}"
        raise Diverged(f"training is no longer finite ({', '.join(broken)}): {advice}")


def rollout_bytes(config: RunConfig, batch: BatchShape, frame_bytes: int) -> int:
    copies = 2 if config.overlap else 1
    return copies * batch.envs * (batch.steps + 1) * (frame_bytes + _BOOKKEEPING_BYTES)


class Stopwatch:
    """Gives each span of time to the phase that is named at its end."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now
