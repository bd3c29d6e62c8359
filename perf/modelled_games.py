"""envpool as it would be on many CPUs: a pool sleeps until a queueing model has stepped its envs.

The costs are Breakout's, early in training. An ordinary step takes what it does on a real cluster's
cores, at best: with the resets, that is within the 1,100 to 1,460 steps/s that Mila measured.
"""

import heapq
import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_atari.config import RunConfig
from ppo_atari.envs.atari import AtariFactory

from .modelled_queue import sleep_until

STEP_SECONDS = 685e-6
# An ordinary step, the reset after a lost life, and the reset after a game.
COSTS = STEP_SECONDS * np.array([1, 3.3, 14.5])
SHARES = np.array([1 - 0.023 - 0.0046, 0.023, 0.0046])


class Workers:
    """CPUs that all pools share. Each takes the next env step that was sent."""

    def __init__(self, count: int) -> None:
        self.count, self.busy_seconds = count, 0.0
        self._free_at, self._lock = [0.0] * count, threading.Lock()

    def schedule(self, costs: Sequence[float], threads: int, now: float) -> float:
        """When the last of these steps ends, if at most `threads` of them run at once."""
        with self._lock:
            self.busy_seconds += sum(costs)
            self._free_at.sort()
            free_times = [max(now, free_at) for free_at in self._free_at[:threads]]
            ends = []
            for cost in costs:
                ends.append(free_times[0] + cost)
                heapq.heapreplace(free_times, ends[-1])
            self._free_at[:threads] = free_times
            return max(ends)


class ModelledGames(AtariFactory):
    """Its pools are envpool's own Python objects, with only the two calls into C++ replaced."""

    def __init__(self, workers: Workers) -> None:
        super().__init__(RunConfig())
        self._workers = workers

    def make(self, seeds: Sequence[int], threads: int, batch: int) -> Any:
        pool = super().make(seeds[:1], 1, 1)
        pool.async_reset()
        state = [np.repeat(array, batch, axis=0) for array in pool._recv()]
        terminated = state[pool._state_keys.index("done")]
        generator, ready_at = np.random.default_rng(seeds[0]), 0.0
        # Drawn now, since the model's own arithmetic counts as the host's time.
        kinds = generator.choice(len(COSTS), (4096, batch), p=SHARES)
        steps = itertools.cycle(zip(COSTS[kinds].tolist(), np.roll(kinds, -1, 0) > 0, strict=True))

        def send(_actions: object) -> None:
            nonlocal ready_at
            costs, terminated[:] = next(steps)
            ready_at = self._workers.schedule(costs, threads, time.perf_counter())

        def receive() -> list[Any]:
            sleep_until(ready_at)
            return state

        pool._send, pool._recv, pool._reset = send, receive, lambda _envs: None
        return pool
