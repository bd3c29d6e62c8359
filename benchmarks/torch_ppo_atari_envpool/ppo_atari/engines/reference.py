"""Plain eager PyTorch, to be read from top to bottom. The fast engine is tested against it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppo_atari.algorithms.base import Losses, Targets, Trajectory
from ppo_atari.algorithms.optimisers import (
    OptimiserState,
    PlainOptimiser,
    clip_divisor,
    flush_if_due,
)
from ppo_atari.config import RunConfig
from ppo_atari.config.config import BatchShape
from ppo_atari.engines.base import (
    Engine,
    EngineSpec,
    EngineState,
    RolloutTimes,
    Snapshot,
    Stopwatch,
    rollout_bytes,
)
from ppo_atari.envs.base import Pool, Spaces
from ppo_atari.networks.base import Costs, Weights, forward, on_host, trainable, weights_of


class ReferenceEngine(Engine):
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        config = spec.config
        self.torch_threads = torch.get_num_threads()
        self.env_threads = min(spec.cpu_budget, config.num_envs)
        self.pools = [spec.envs.open(slice(0, config.num_envs), spec.env_seeds, self.env_threads)]
        self.network = spec.architecture.initial(config.seed).to(self.device)
        self.optimiser = PlainOptimiser(
            self.algorithm.optimiser, trainable(self.network), config.max_grad_norm
        )
        shape = (config.num_steps + 1, config.num_envs, *spec.envs.spaces.frame_shape)
        self._played = torch.zeros(shape, device=self.device)
        self._learnt = torch.zeros_like(self._played) if config.overlap else self._played

    @torch.no_grad()
    def play(
        self, pools: Sequence[Pool], noise: NDArray[np.float32]
    ) -> tuple[Trajectory, RolloutTimes]:
        (pool,) = pools
        watch = Stopwatch()
        frames = self._played[: len(noise) + 1]
        decisions = []
        outcomes = []
        for step, step_noise in enumerate(torch.from_numpy(noise).to(self.device)):
            self.ranks.check()
            frames[step] = torch.from_numpy(pool.frames).to(self.device)
            watch.lap("transfer")

            logits, value = self._forward(frames[step])
            action = (logits + step_noise).argmax(-1)
            decisions.append((logits, value, action))
            action_on_host = action.cpu().numpy()
            watch.lap("inference")

            outcome = pool.step(action_on_host)
            outcomes.append((outcome.reward, outcome.terminated, outcome.truncated, outcome.mask))
            watch.lap("emulation")

        logits, values, actions = (torch.stack(column) for column in zip(*decisions, strict=True))
        rewards, *masks = (
            torch.from_numpy(np.stack(column)).to(self.device)
            for column in zip(*outcomes, strict=True)
        )
        frames[-1] = torch.from_numpy(pool.frames).to(self.device)
        _, final_value = self._forward(frames[-1])
        values = torch.cat([values, final_value[None]])
        trajectory = Trajectory(logits, values, actions, rewards.float(), *masks)
        watch.lap("inference")
        device_seconds = watch.seconds["transfer"] + watch.seconds["inference"]
        return trajectory, RolloutTimes(watch.seconds, device_seconds)

    def played_frames(self, steps: int) -> Tensor:
        return self._played[:steps]

    def hand_over(self) -> None:
        self._learnt.copy_(self._played)

    @torch.enable_grad()
    def learn(self, batch: Targets, minibatches: Tensor, learning_rate: float) -> Tensor:
        history = []
        for epoch in minibatches:
            for done, samples in enumerate(epoch, start=1):
                self.ranks.check()
                losses = self._step(batch, samples, learning_rate)
                flush_if_due(self.optimiser.moments, len(epoch) - done)
                history.append(torch.stack(losses).detach())
            if self._passes_target_kl(losses.approx_kl):
                break
        return torch.stack(history)

    def _step(self, batch: Targets, samples: Tensor, learning_rate: float) -> Losses:
        rows = self.algorithm.normalised(batch.select(samples), self.ranks.sum)
        logits, value = self._forward(self._learnt.flatten(0, 1)[samples])
        losses = self.algorithm.losses(logits, value, rows)

        self.network.zero_grad()
        self.algorithm.objective(losses, rows).backward()
        self.ranks.sum_gradient(list(self._gradient().values()))
        self._gradient_norm = self.optimiser.step(learning_rate)
        return losses

    def _forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        return forward(self.network, frames, self.config.precision)

    def _gradient(self) -> Weights:
        gradient = {}
        for name, weight in trainable(self.network).items():
            gradient[name] = torch.zeros_like(weight) if weight.grad is None else weight.grad
        return gradient

    def parameters(self) -> list[Tensor]:
        return list(self.network.parameters())

    def last_gradient(self) -> Weights:
        divisor = clip_divisor(self._gradient_norm, self.config.max_grad_norm)
        return {name: (clipped * divisor).cpu() for name, clipped in self._gradient().items()}

    def snapshot(self) -> Snapshot:
        weights = weights_of(self.network)
        optimiser = self.optimiser.state()

        def fetch_state() -> EngineState:
            moments = {name: on_host(moment) for name, moment in optimiser.tensors.items()}
            return EngineState(on_host(weights), OptimiserState(moments, optimiser.steps))

        return fetch_state

    def load(self, state: EngineState) -> None:
        self.network.load_state_dict(state.weights)
        self.optimiser.load(state.optimiser)

    @staticmethod
    def bytes_needed(
        config: RunConfig, batch: BatchShape, spaces: Spaces, costs: Costs, device: torch.device
    ) -> int:
        frame_bytes = torch.float32.itemsize * math.prod(spaces.frame_shape)
        activations = batch.minibatch_size * costs.activation_bytes
        return rollout_bytes(config, batch, frame_bytes) + activations
