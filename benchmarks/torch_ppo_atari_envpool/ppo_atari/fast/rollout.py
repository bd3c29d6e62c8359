"""Playing a rollout into preallocated uint8 storage on the device.

Each lane plays its own pools. While the network chooses for one pool, the others emulate. The
weights don't change during a rollout, so every action is on-policy.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import ppo
from ..device import staging_buffer
from ..engine import Setup
from ..envs import Pool
from ..stopwatch import Stopwatch
from .graphs import Step, accelerate, example_frames
from .lanes import Lanes
from .network import Network


class Rollout:
    def __init__(self, setup: Setup, network: Network, pools: Sequence[Pool], lanes: Lanes) -> None:
        self._plan, self._device, self._ranks = setup.plan, setup.device, setup.ranks
        self._network, self._pools, self._lanes = network, pools, lanes
        steps, envs, actions = (
            setup.plan.num_steps,
            setup.plan.num_envs,
            setup.source.spaces.actions,
        )
        channels, height, width = setup.source.spaces.frame_shape

        # Frames and outputs have one more step, for the value of the last observation.
        shape = (steps + 1, envs, height, width, channels)
        self.frames = torch.zeros(shape, dtype=torch.uint8, device=self._device)
        self._outputs = torch.zeros((steps + 1, envs, actions + 1), device=self._device)
        self._noise = torch.zeros((steps + 1, envs, actions), device=self._device)
        self._staging = staging_buffer((envs, channels, height, width), torch.uint8, self._device)
        # Action, reward, terminated, truncated and live, which go to the device in one copy.
        self._outcomes = staging_buffer((5, steps, envs), torch.float32, self._device)
        self._forward: Callable[[Tensor], Tensor] = lambda frames: network.forward(frames)[0]
        sizes = {len(pool.frames) for pool in pools}
        self.policies = {size: self._build_policy(size) for size in sizes}

    def collect(self, noise: NDArray[np.float32]) -> dict[str, float]:
        watch = Stopwatch()
        self._noise[:-1].copy_(torch.from_numpy(noise))
        watch.lap("transfer")
        if self._network.uses_onednn:
            self._forward = self._network.frozen(max(self.policies))
        watch.lap("inference")
        lanes = min(self._lanes.count, len(self._pools))
        times = self._lanes.run(lambda lane: self._play(self._pools[lane::lanes]), lanes)
        # The rollout lasts as long as its slowest lane, so that lane's times explain it.
        slowest = max(times, key=lambda seconds: sum(seconds.values()))
        return {phase: seconds + watch.seconds[phase] for phase, seconds in slowest.items()}

    def batch(self) -> ppo.Targets:
        """The targets of all rows, in the order of `frames` flattened."""
        action, reward, terminated, truncated, live = self._outcomes.to(self._device, copy=True)
        action, values = action.long(), self._outputs[..., -1]
        advantage = ppo.advantages(reward, values, terminated > 0, truncated > 0, self._plan)
        log_prob = ppo.log_prob(self._outputs[:-1, :, :-1], action)
        columns = (action, log_prob, values[:-1], values[:-1] + advantage, advantage, live)
        return ppo.Targets(*(column.flatten() for column in columns))

    def _play(self, pools: Sequence[Pool]) -> dict[str, float]:
        watch = Stopwatch()
        outcomes, steps = self._outcomes.numpy(), self._plan.num_steps
        for step in range(steps + 1):
            self._ranks.check()
            for pool in pools:
                if step > 0:
                    outcomes[1:, step - 1, pool.envs] = pool.receive()[1:]
                watch.lap("emulation")

                frames = self._store_frames(pool, step)
                watch.lap("transfer")

                policy = self.policies[len(frames)]
                outputs, action = policy(frames, self._noise[step, pool.envs])
                self._outputs[step, pool.envs] = outputs
                if step < steps:
                    # The one host read. It also shows that the staging buffer is free again.
                    chosen = outcomes[0, step, pool.envs] = action.cpu().numpy()
                watch.lap("inference")

                if step < steps:
                    pool.send(chosen)
        return watch.seconds

    def _store_frames(self, pool: Pool, step: int) -> Tensor:
        stored = self.frames[step, pool.envs]
        if self._device.type == "cpu":
            planes = stored.numpy()
            for channel in range(planes.shape[3]):  # Three times as fast as one transposing copy.
                planes[..., channel] = pool.frames[:, channel]
            return stored
        staged = self._staging[pool.envs].copy_(torch.from_numpy(pool.frames))
        return stored.copy_(staged.to(self._device, non_blocking=True).permute(0, 2, 3, 1))

    def _build_policy(self, envs: int) -> Step:
        def policy(frames: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
            outputs = self._forward(frames)
            return outputs, (outputs[:, :-1] + noise).argmax(1)

        frames = example_frames(self.frames[0, :envs].shape, self._device)
        return accelerate("policy", policy, (frames, self._noise[0, :envs]), (), self._plan)
