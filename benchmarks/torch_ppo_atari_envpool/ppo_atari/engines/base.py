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

from ppo_atari.algorithms import ALGORITHMS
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
    """Left out: the one that the flags name."""

    @cached_property
    def architecture(self) -> Architecture:
        return self.network or find_architecture(self.config, self.envs.spaces)

    @property
    def costs(self) -> Costs:
        return self.architecture.costs

    @cached_property
    def algorithm(self) -> Algorithm[Any]:
        return ALGORITHMS[self.config.algorithm](self.config)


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
        self.config, self.device, self.ranks = spec.config, spec.device, spec.ranks
        self.architecture, self.algorithm = spec.architecture, spec.algorithm
        self.costs = spec.costs

    @staticmethod
    @abstractmethod
    def bytes_needed(
        config: RunConfig, batch: BatchShape, spaces: Spaces, costs: Costs, device: torch.device
    ) -> int:
        """The memory that grows with the batch, on the device that trains."""

    def learn_while_playing(
        self,
        batch: Targets,
        minibatches: Tensor,
        learning_rate: float,
        pools: Sequence[Pool],
        noise: NDArray[np.float32],
    ) -> Overlap:
        """Learns from the last rollout, and plays the next with the weights from before that.

        Here they run in turn, which gives the same results as running them at once.
        """
        self.hand_over()
        trajectory, times = self.play(pools, noise)
        return Overlap(self.learn(batch, minibatches, learning_rate), trajectory, times)

    @abstractmethod
    def hand_over(self) -> None:
        """Gives the learner a copy of the played frames. Without --overlap it reads them itself."""

    @abstractmethod
    def play(
        self, pools: Sequence[Pool], noise: NDArray[np.float32]
    ) -> tuple[Trajectory, RolloutTimes]:
        """A step for each row of noise, in pools of the same envs as the engine's own."""

    @abstractmethod
    def played_frames(self, steps: int) -> Tensor:
        """The last rollout's first ones, by step and env, channels first."""

    @abstractmethod
    def learn(self, batch: Targets, minibatches: Tensor, learning_rate: float) -> Tensor:
        """An optimiser step for each minibatch, with a row of its losses."""

    @abstractmethod
    def parameters(self) -> list[Tensor]: ...

    @abstractmethod
    def last_gradient(self) -> Weights:
        """That of the last step, on the CPU: summed over the ranks, and not yet clipped."""

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    def state(self) -> EngineState:
        return self.snapshot()()

    @abstractmethod
    def load(self, state: EngineState) -> None: ...

    def close(self) -> None:
        self.pools.clear()  # envpool frees an emulator only when the object goes.

    def take_games(self) -> list[FinishedGame]:
        return [game for pool in self.pools for game in pool.take_games()]

    def _passes_target_kl(self, approx_kl: Tensor) -> bool:
        limit = self.config.target_kl
        return limit is not None and float(self.ranks.sum(approx_kl.detach().clone())) > limit

    def summarise(self, losses: Tensor, batch: Targets) -> Update:
        """Reads the figures from the device, once. `losses` has a row for each minibatch."""
        statistics = self.algorithm.statistics(batch, self.ranks.sum)
        means = Losses(*self.ranks.sum(losses.mean(0)))
        weight_sum = torch.stack([weight.detach().sum() for weight in self.parameters()]).sum()
        named = means._asdict() | statistics | {"weights": weight_sum}
        loss, *values = torch.stack([means.total(self.config), *named.values()]).cpu().tolist()
        figures = dict(zip(named, values, strict=True))
        if broken := [f"{name} {x}" for name, x in figures.items() if not math.isfinite(x)]:
            advice = (
                "lower --learning-rate, or suspect the hardware if the settings are the usual ones"
            )
            if not self.architecture.is_shipped:  # Only some frames may make it mask an action.
                advice += f". An infinite logit also does this: {MASKING_ADVICE}"
            raise Diverged(f"training is no longer finite ({', '.join(broken)}): {advice}")
        del figures["weights"]
        return Update(loss, figures | {"epochs": len(losses) // self.config.num_minibatches})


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
