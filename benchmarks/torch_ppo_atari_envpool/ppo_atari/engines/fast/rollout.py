"""Playing a rollout: an actor and a player for each pool, and the threads that serve them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ppo_atari.algorithms.base import Trajectory
from ppo_atari.engines.base import EngineSpec, RolloutTimes, Stopwatch
from ppo_atari.engines.fast.actors import Actor, CpuActor, DeviceActor
from ppo_atari.engines.fast.frames import FrameStore, SharedScreens, WholeFrames
from ppo_atari.engines.fast.network import Network
from ppo_atari.engines.fast.players import Chore, Player, play_side_by_side, serve_when_ready
from ppo_atari.engines.fast.workers import Workers
from ppo_atari.envs.base import Pool
from ppo_atari.runtime.device import is_accelerator

# Playing a rollout into preallocated storage.
#
# The actor's weights don't change during a rollout. A pool's batch and noise are its own, so the
# order in which the pools are served changes no result.


class Rollout:
    frames: FrameStore
    actors: list[Actor]

    def __init__(
        self, spec: EngineSpec, network: Network, pools: Sequence[Pool], workers: Workers
    ) -> None:
        self._ranks, self._network, self._workers = spec.ranks, network, workers
        if accelerated := is_accelerator(spec.device):
            self.frames = whole = WholeFrames(spec)
            self.actors = [DeviceActor(spec, network, pool, whole) for pool in pools]
        else:
            self.frames = screens = SharedScreens(spec)
            self.actors = [CpuActor(spec, network, pool, screens) for pool in pools]
        self._play_all = serve_when_ready if accelerated and len(pools) > 1 else play_side_by_side

    def play(
        self, pools: Sequence[Pool], noise: NDArray[np.float32], meanwhile: Chore = lambda: None
    ) -> tuple[Trajectory, RolloutTimes]:
        watch = Stopwatch()
        self._network.freeze(max(len(pool.frames) for pool in pools))
        watch.lap("inference")
        steps, envs, actions = noise.shape
        outputs = np.empty((steps + 1, envs, actions + 1), np.float32)
        outcomes = np.empty((5, steps, envs), np.float32)
        players = [
            Player(
                pool, actor, noise[:, pool.envs], outputs[:, pool.envs], outcomes[..., pool.envs]
            )
            for pool, actor in zip(pools, self.actors, strict=True)
        ]
        self._play_all(players, self._workers, self._ranks.check, meanwhile)

        # The rollout lasts as long as its slowest pool, so that pool's times explain it.
        slowest = max((player.seconds for player in players), key=lambda own: sum(own.values()))
        phases = {phase: seconds + watch.seconds[phase] for phase, seconds in slowest.items()}
        device_seconds = sum(actor.take_device_seconds() for actor in self.actors)
        return self._trajectory(outputs, outcomes), RolloutTimes(phases, device_seconds)

    def _trajectory(
        self, outputs: NDArray[np.float32], outcomes: NDArray[np.float32]
    ) -> Trajectory:
        actions, rewards, terminated, truncated, mask = torch.from_numpy(outcomes)
        return Trajectory(
            logits=torch.from_numpy(outputs[:-1, :, :-1]),
            values=torch.from_numpy(outputs[:, :, -1]),
            actions=actions.long(),
            rewards=rewards,
            terminated=terminated > 0,
            truncated=truncated > 0,
            mask=mask > 0,
        )
