"""Overlapped iterations on the free device, with an update that lasts as long as a rollout.

The loop, the rollout and the learner's Python are the real ones, and take the host's real time.
"""

from functools import partial
from statistics import median
from unittest.mock import patch

from torch import Tensor

from ppo_atari.config import RunConfig
from ppo_atari.engines.base import Update
from ppo_atari.engines.fast import streams
from ppo_atari.engines.fast.engine import FastEngine
from ppo_atari.results.progress import RunCounters
from ppo_atari.training.loop import Loop, Seeds

from . import free_device
from .engines import spec_for
from .launches import count_launches
from .modelled_games import ModelledGames, Workers
from .modelled_queue import Queue, Span
from .timing import seconds_of

_PAIRS = 5
_LAUNCHES_WITH_GRAPHS = 5  # Two replays, and the copies into and out of them.


class OverlapModel:
    def __init__(self, config: RunConfig, cpus: int) -> None:
        config = config.resolved(cpus, accelerated=True, world_size=1)
        games, seeds = ModelledGames(Workers(cpus)), Seeds(config.seed, config.num_envs)
        self.engine = FastEngine(spec_for(config, games, free_device.DEVICE, cpus))
        self.close = self.engine.close
        self._loop = Loop(self.engine, seeds, RunCounters())
        self._noise = seeds.action_noise(1, config.num_steps, games.spaces.actions)
        self._queue, self._update_seconds = Queue(), 0.0
        self._launches = _LAUNCHES_WITH_GRAPHS if config.cudagraphs else 0
        self._real_step = self.engine.learner.step
        for _ in range(2):
            self._iterate()

    def ratio(self) -> float:
        """An overlapped iteration's time over a rollout's alone, which is also the update's."""
        ratios = []
        for _ in range(_PAIRS):
            self._update_seconds = seconds_of(
                partial(self.engine.play, self.engine.pools, self._noise)
            )
            ratios.append(self._iterate() / self._update_seconds)
        return median(ratios)

    def _iterate(self) -> float:
        with (
            patch.object(self.engine.learner, "step", self._step),
            patch.object(streams, "DeviceSpan", lambda _: Span(self._queue)),
            # The free device has no numbers to read.
            patch.object(self.engine, "summarise", lambda *_: Update(0.0, {})),
        ):
            return seconds_of(partial(self._loop.work, 1, 0.0))

    def _step(self, samples: Tensor, targets: Tensor) -> Tensor:
        config, step = self.engine.config, partial(self._real_step, samples, targets)
        self._launches = self._launches or count_launches(step)
        seconds = self._update_seconds / (config.update_epochs * config.num_minibatches)
        self._queue.launch(self._launches, seconds)
        return step()
