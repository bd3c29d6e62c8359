"""When the actor plays and when the learner learns."""

import time
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppo_atari.algorithms.trajectory import Trajectory
from ppo_atari.engines.base import Engine, RolloutTimes, Update
from ppo_atari.envs.base import FinishedGame
from ppo_atari.results.iteration import PHASES
from ppo_atari.runtime.device import is_accelerator, synchronize
from ppo_atari.training.seeds import Seeds


class Work(NamedTuple):
    """One iteration's."""

    phases: dict[str, float]
    update: Update
    games: list[FinishedGame]
    """Those of the rollout that was learnt from."""
    device_seconds: float | None
    policy_lag: int = 0
    learner_seconds: float | None = None


class Schedule(ABC):
    def __init__(self, engine: Engine, seeds: Seeds) -> None:
        self._engine, self._seeds = engine, seeds

    @abstractmethod
    def iterate(self, number: int, learning_rate: float) -> Work: ...

    def _noise(self, number: int) -> NDArray[np.float32]:
        config, spaces = self._engine.config, self._engine.architecture.spaces
        return self._seeds.action_noise(number, config.num_steps, spaces.actions)

    def _minibatches(self, number: int) -> NDArray[np.int64]:
        return self._engine.algorithm.minibatches(self._seeds.minibatch_generator(number))

    def _phases(self, rollouts: list[RolloutTimes], rest: float) -> dict[str, float]:
        """`rest` is the time in which no rollout was played."""
        phases = {x: sum(times.phases.get(x, 0.0) for times in rollouts) for x in PHASES}
        phases["communication"] = min(rest, self._engine.ranks.take_seconds())
        phases["update"] = rest - phases["communication"]
        return phases


class InTurn(Schedule):
    """A rollout and then its update, so that every action is on-policy."""

    def iterate(self, number: int, learning_rate: float) -> Work:
        engine = self._engine
        engine.ranks.take_seconds()
        noise, minibatches = self._noise(number), self._minibatches(number)
        trajectory, times = engine.collect(noise)

        collected = time.perf_counter()
        update = engine.update(trajectory, minibatches, learning_rate)
        synchronize(engine.device)
        phases = self._phases([times], time.perf_counter() - collected)
        busy = times.device_seconds + phases["update"] if is_accelerator(engine.device) else None
        return Work(phases, update, engine.take_games(), busy)


class Overlapped(Schedule):
    """Iteration k learns from rollout k, and meanwhile plays rollout k + 1 (Huang et al. 2023).

    The last iteration plays one too, which nothing learns from, or its rate would be too high.
    """

    _waiting: tuple[Trajectory, list[FinishedGame]] | None = None

    def iterate(self, number: int, learning_rate: float) -> Work:
        engine, rollouts, lag = self._engine, [], int(self._waiting is not None)
        engine.ranks.take_seconds()
        if self._waiting is None:
            first, times = engine.collect(self._noise(number))
            self._waiting = first, engine.take_games()
            rollouts.append(times)
        trajectory, games = self._waiting
        noise, minibatches = self._noise(number + 1), self._minibatches(number)

        started = time.perf_counter()
        update, overlap = engine.update_while_collecting(
            trajectory, minibatches, learning_rate, noise
        )
        synchronize(engine.device)
        rest = max(0.0, time.perf_counter() - started - sum(overlap.times.phases.values()))
        self._waiting = overlap.trajectory, engine.take_games()
        rollouts.append(overlap.times)

        phases, learner = self._phases(rollouts, rest), overlap.learner_seconds
        kernels = sum(one.device_seconds for one in rollouts) + (learner or phases["update"])
        busy = min(kernels, sum(phases.values())) if is_accelerator(engine.device) else None
        return Work(phases, update, games, busy, lag, learner)


def schedule_for(engine: Engine, seeds: Seeds) -> Schedule:
    return (Overlapped if engine.config.overlap else InTurn)(engine, seeds)
