"""The fast engine: its parts, put together for a CPU or for an accelerator."""

import math
from collections.abc import Generator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ppo_atari.algorithms.base import Targets, Trajectory
from ppo_atari.algorithms.optimisers import OptimiserState
from ppo_atari.config import RunConfig
from ppo_atari.config.config import BatchShape
from ppo_atari.definitions.shipped import is_shipped
from ppo_atari.engines.base import (
    Engine,
    EngineSpec,
    EngineState,
    Overlap,
    RolloutTimes,
    Snapshot,
    rollout_bytes,
)
from ppo_atari.engines.fast.learner import AutogradLearner, Learner, PieceLearner
from ppo_atari.engines.fast.network import ModuleNetwork, Network
from ppo_atari.engines.fast.rollout import Rollout
from ppo_atari.engines.fast.streams import Streams
from ppo_atari.engines.fast.tuned_cnn import TunedNetwork
from ppo_atari.engines.fast.tuned_cnn_learner import TunedLearner
from ppo_atari.engines.fast.work_division import Arrangement, arrange, frozen_definitions
from ppo_atari.engines.fast.worker_threads import Workers, even_slices
from ppo_atari.envs.base import Pool, Spaces
from ppo_atari.errors import RunFailed
from ppo_atari.host.malloc import keep_freed_memory
from ppo_atari.networks.base import Costs, Weights
from ppo_atari.runtime.device import is_accelerator

T = TypeVar("T")


class FastEngine(Engine):
    network: Network
    actors_network: Network
    learner: Learner

    @torch.no_grad()
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        module = spec.architecture.initial(spec.config.seed)
        arrangement = arrange(spec)
        self._frozen_definitions = frozen_definitions(spec, arrangement)
        keep_freed_memory()
        torch.set_num_threads(arrangement.kernel_threads)
        self.torch_threads = arrangement.learner_workers * arrangement.kernel_threads
        self._open_pools(spec, arrangement)
        rollout_workers = len(self.pools)
        if is_accelerator(spec.device):
            rollout_workers += 1  # One more serves the pools, while the others wait for them.
        self._workers = Workers(max(arrangement.learner_workers, rollout_workers))
        try:
            self._build(spec, module, arrangement)
        except BaseException:
            self.close()
            raise

    @torch.no_grad()
    def play(
        self, pools: Sequence[Pool], noise: NDArray[np.float32]
    ) -> tuple[Trajectory, RolloutTimes]:
        self._give_the_actor_the_weights()
        return self.rollout.play(pools, noise)

    def played_frames(self, steps: int) -> Tensor:
        samples = torch.arange(steps * self.config.num_envs, device=self.device)
        frames = self.rollout.frames.take(samples)
        return frames.permute(0, 3, 1, 2).unflatten(0, (steps, -1))

    def hand_over(self) -> None:
        if self.config.overlap:
            self.learner.frames.copy_from(self.rollout.frames)

    @torch.no_grad()
    def learn(self, batch: Targets, minibatches: Tensor, learning_rate: float) -> Tensor:
        return run_out(self._learn_in_steps(batch, minibatches, learning_rate))

    @torch.no_grad()
    def learn_while_playing(
        self,
        batch: Targets,
        minibatches: Tensor,
        learning_rate: float,
        pools: Sequence[Pool],
        noise: NDArray[np.float32],
    ) -> Overlap:
        if self._streams is None:
            return super().learn_while_playing(batch, minibatches, learning_rate, pools, noise)
        self.hand_over()
        self._give_the_actor_the_weights()
        update = self._learn_in_steps(batch, minibatches, learning_rate)
        return self._streams.run(update, partial(self.rollout.play, pools, noise))

    def parameters(self) -> list[Tensor]:
        return [self.network.weights]

    def last_gradient(self) -> Weights:
        gradient = self.learner.clipped_gradient() * self.learner.optimiser.clip_divisor
        return self.network.layout.unpack(gradient)

    def snapshot(self) -> Snapshot:
        optimiser = self.learner.optimiser
        layout = self.network.layout
        fetch_weights = self.network.snapshot()
        steps = optimiser.steps.clone()
        flat_moments = {name: flat.clone() for name, flat in optimiser.state.items()}

        def fetch_state() -> EngineState:
            weights = fetch_weights()
            moments = {name: layout.unpack(flat) for name, flat in flat_moments.items()}
            return EngineState(weights, OptimiserState(moments, int(steps)))

        return fetch_state

    def load(self, state: EngineState) -> None:
        optimiser = self.learner.optimiser
        for network in {self.network, self.actors_network}:
            network.load(state.weights)
        for name, flat in optimiser.state.items():
            flat.copy_(self.network.layout.pack(state.optimiser.tensors[name]))
        optimiser.steps.fill_(state.optimiser.steps)

    @staticmethod
    def bytes_needed(
        config: RunConfig, batch: BatchShape, spaces: Spaces, costs: Costs, device: torch.device
    ) -> int:
        rollout = rollout_bytes(config, batch, math.prod(spaces.frame_shape))
        if is_accelerator(device) or config.compile:
            return rollout + batch.minibatch_size * costs.activation_bytes
        # The workers take a minibatch in pieces, but cannot split an unroll.
        unroll_rows = batch.steps if batch.by_unroll else 0
        return rollout + unroll_rows * costs.activation_bytes

    def close(self) -> None:
        self._workers.close()
        super().close()

    def _learn_in_steps(
        self, batch: Targets, minibatches: Tensor, learning_rate: float
    ) -> Generator[None, None, Tensor]:
        """Learn from a batch, with a pause after each optimiser step. Return the losses."""
        self._check_for_new_patches()
        self.learner.optimiser.learning_rate.fill_(learning_rate)
        history = []
        for epoch in minibatches:
            losses = yield from self.learner.epoch(batch, epoch)
            history.append(torch.stack(losses, dim=1))
            if self._passes_target_kl(losses.approx_kl[-1]):
                break
        return torch.cat(history)

    def _check_for_new_patches(self) -> None:
        """A callback can patch a definition after its hand-written version or graph was made."""
        for definition in self._frozen_definitions:
            if not is_shipped(definition):
                raise RunFailed(
                    f"{definition.__name__} was patched during the run, and the fast engine would "
                    "not train that: patch it before the run starts, or use --engine reference"
                )

    def _give_the_actor_the_weights(self) -> None:
        if self.actors_network is not self.network:
            self.actors_network.weights.copy_(self.network.weights)

    def _open_pools(self, spec: EngineSpec, arrangement: Arrangement) -> None:
        self.pools = []
        self.env_threads = 0
        shares = even_slices(spec.config.num_envs, len(arrangement.pool_threads))
        for envs, most_threads in zip(shares, arrangement.pool_threads, strict=True):
            self.ranks.check()
            seeds = spec.env_seeds[envs]
            threads = min(most_threads, len(seeds))
            self.pools.append(spec.envs.open(envs, seeds, threads))
            self.env_threads += threads

    def _build(self, spec: EngineSpec, module: nn.Module, arrangement: Arrangement) -> None:
        """Build the networks, the rollout and the learner."""
        network: TunedNetwork | ModuleNetwork
        if arrangement.learner == "tuned":
            network = TunedNetwork(spec, module.state_dict())
        else:
            network = ModuleNetwork(spec, module)
        self.network = network
        self.actors_network = network
        self._streams: Streams | None = None
        if spec.config.overlap and is_accelerator(spec.device):
            self._streams = Streams(spec.device, spec.ranks)
            self.actors_network = ModuleNetwork(spec, spec.architecture.initial(spec.config.seed))
        self.rollout = Rollout(spec, self.actors_network, self.pools, self._workers)
        frames = self.rollout.frames
        if spec.config.overlap:  # The learner needs a second store, of the same kind.
            frames = type(frames)(spec)
        count = arrangement.learner_workers
        if isinstance(network, TunedNetwork):
            self.learner = TunedLearner(spec, network, frames, self._workers, count)
        elif arrangement.learner == "pieces":
            self.learner = PieceLearner(spec, network, frames, self._workers, count)
        else:
            self.learner = AutogradLearner(spec, network, frames)


def run_out(steps: Generator[None, None, T]) -> T:
    """Run a generator to its end, and return its result."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
