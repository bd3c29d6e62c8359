"""Playing a rollout: an actor and a player for each pool, and the threads that serve them.

The actor's weights do not change during a rollout, and each pool has its own batch and noise. So
the order in which the pools are served changes no result.
"""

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
from ppo_atari.engines.fast.worker_threads import Workers
from ppo_atari.envs.base import Pool
from ppo_atari.runtime.device import is_accelerator


class Rollout:
    frames: FrameStore
    actors: list[Actor]

    def __init__(
        self, spec: EngineSpec, network: Network, pools: Sequence[Pool], workers: Workers
    ) -> None:
        self._ranks = spec.ranks
        self._network = network
        self._workers = workers
        self._play_all = play_side_by_side
        if is_accelerator(spec.device):
            whole_frames = WholeFrames(spec)
            self.frames = whole_frames
            self.actors = [DeviceActor(spec, network, pool, whole_frames) for pool in pools]
            if len(pools) > 1:
                self._play_all = serve_when_ready
        else:
            screens = SharedScreens(spec)
            self.frames = screens
            self.actors = [CpuActor(spec, network, pool, screens) for pool in pools]

    def play(
        self, pools: Sequence[Pool], noise: NDArray[np.float32], meanwhile: Chore = lambda: None
    ) -> tuple[Trajectory, RolloutTimes]:
        watch = Stopwatch()
        self._network.freeze(max(len(pool.frames) for pool in pools))
        watch.lap("inference")
        steps, envs, actions = noise.shape
        outputs = np.empty((steps + 1, envs, actions + 1), np.float32)
        outcomes = np.empty((5, steps, envs), np.float32)
        players = []
        for pool, actor in zip(pools, self.actors, strict=True):
            player = Player(
                pool, actor, noise[:, pool.envs], outputs[:, pool.envs], outcomes[..., pool.envs]
            )
            players.append(player)
        self._play_all(players, self._workers, self._ranks.check, meanwhile)

        # The rollout lasts as long as its slowest pool, so that pool's times explain it.
        slowest = max(players, key=lambda player: sum(player.seconds.values()))
        phases = {}
        for phase, seconds in slowest.seconds.items():
            phases[phase] = seconds + watch.seconds[phase]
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
