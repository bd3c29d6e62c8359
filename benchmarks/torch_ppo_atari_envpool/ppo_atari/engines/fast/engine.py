"""The fast engine: its parts, put together for a CPU or for an accelerator."""

import math
from collections.abc import Generator, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ppo_atari.algorithms.base import Targets, Trajectory
from ppo_atari.algorithms.optimisers import OptimiserState
from ppo_atari.config import ResolvedConfig, RunConfig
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
from ppo_atari.engines.fast.hand_written import has_hand_written_derivative
from ppo_atari.engines.fast.learner import AutogradLearner, Learner, PieceLearner
from ppo_atari.engines.fast.network import ModuleNetwork, Network
from ppo_atari.engines.fast.rollout import Rollout
from ppo_atari.engines.fast.streams import Streams
from ppo_atari.engines.fast.tuned import TunedLearner, TunedNetwork
from ppo_atari.engines.fast.workers import Workers, even_slices
from ppo_atari.envs.base import Pool, Spaces
from ppo_atari.errors import RunFailed
from ppo_atari.host.limits import keep_freed_memory
from ppo_atari.networks.base import Costs, Weights
from ppo_atari.networks.models import NatureCnn
from ppo_atari.runtime.device import is_accelerator

T = TypeVar("T")

# How the fast engine divides its work. It follows the CPU budget and the flags, never a timing.


MAX_WORKERS = 8  # Each needs the GIL between kernels, and a gradient buffer of its own.
MAX_POOLS = 8


class Arrangement(NamedTuple):
    learner: Literal["autograd", "pieces", "tuned"]
    learner_workers: int
    kernel_threads: int
    """In each worker."""
    pools: int
    pool_threads: int
    """Emulator threads in each pool, if it has that many envs."""


def arrange(spec: EngineSpec) -> Arrangement:
    """Choose the learner, and divide the CPU budget among the workers and the pools."""
    config = spec.config
    budget = spec.cpu_budget
    if is_accelerator(spec.device):
        # The CPUs emulate. Any pool may use them all while the others wait for actions.
        pools = pools_for_an_accelerator(config, budget)
        arrangement = Arrangement("autograd", 1, 1, pools, budget)
    elif any(spec.ranks.gather(config.compile)):  # All ranks need one layout of the gradient.
        arrangement = Arrangement("autograd", 1, budget, 1, budget)
    else:
        workers, threads = _split_budget(budget)
        arrangement = Arrangement("pieces", workers, threads, workers, threads)
        if spec.architecture.is_shipped and spec.architecture.factory is NatureCnn:
            arrangement = arrangement._replace(learner="tuned")
    if spec.envs.fixed_count:
        return arrangement._replace(pools=1)
    if config.env_pools:
        return arrangement._replace(pools=config.env_pools, pool_threads=budget)
    return arrangement._replace(pools=min(arrangement.pools, config.num_envs))


def pools_for_an_accelerator(config: ResolvedConfig, budget: int) -> int:
    """More pools keep the CPUs busier, until Python cannot serve each once in a step of all envs.

    That step lasts as long as one CPU takes for its share of the envs. Serving a pool costs the
    host up to one env step's time, and less than half of that with a graph.
    """
    envs_per_cpu = config.num_envs // budget
    servable = envs_per_cpu if config.cudagraphs else envs_per_cpu // 2
    return max(2, min(servable, budget, MAX_POOLS))


def _split_budget(cpus: int) -> tuple[int, int]:
    """Workers, and kernel threads in each, that leave the fewest CPUs idle."""
    workers = max(range(1, min(cpus, MAX_WORKERS) + 1), key=lambda n: (n * (cpus // n), n))
    return workers, cpus // workers


def _definitions_written_by_hand(spec: EngineSpec, arrangement: Arrangement) -> list[type]:
    """Return the classes in whose place the engine runs code of its own."""
    definitions: list[type] = [type(spec.algorithm.optimiser)]
    if has_hand_written_derivative(spec.algorithm):
        definitions.append(type(spec.algorithm))
    if arrangement.learner == "tuned":
        definitions.append(NatureCnn)
    return definitions


class FastEngine(Engine):
    network: Network
    actors_network: Network
    learner: Learner

    @torch.no_grad()
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        module = spec.architecture.initial(spec.config.seed)
        arrangement = arrange(spec)
        self._written_by_hand = _definitions_written_by_hand(spec, arrangement)
        keep_freed_memory()
        torch.set_num_threads(arrangement.kernel_threads)
        self.torch_threads = arrangement.learner_workers * arrangement.kernel_threads
        self._open_pools(spec, arrangement)
        # With an accelerator the first worker serves the pools, and the others wait for them.
        rollout_workers = arrangement.pools + is_accelerator(spec.device)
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
        return self.rollout.frames.take(samples).permute(0, 3, 1, 2).unflatten(0, (steps, -1))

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
        learner = self.learner
        return self.network.layout.unpack(
            learner.clipped_gradient() * learner.optimiser.clip_divisor
        )

    def snapshot(self) -> Snapshot:
        optimiser, unpack = self.learner.optimiser, self.network.layout.unpack
        weights, steps = self.network.snapshot(), optimiser.steps.clone()
        moments = {name: flat.clone() for name, flat in optimiser.state.items()}
        return lambda: EngineState(
            weights(), OptimiserState({name: unpack(x) for name, x in moments.items()}, int(steps))
        )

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
        return rollout + batch.by_unroll * batch.steps * costs.activation_bytes

    def close(self) -> None:
        self._workers.close()
        super().close()

    def _learn_in_steps(
        self, batch: Targets, minibatches: Tensor, learning_rate: float
    ) -> Generator[None, None, Tensor]:
        """It pauses after each optimiser step."""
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
        """A callback can patch a definition after its hand-written version has been chosen."""
        for definition in self._written_by_hand:
            if not is_shipped(definition):
                raise RunFailed(
                    f"{definition.__name__} was patched during the run, and the fast engine would "
                    "not train that: patch it before the run starts, or use --engine reference"
                )

    def _give_the_actor_the_weights(self) -> None:
        if self.actors_network is not self.network:
            self.actors_network.weights.copy_(self.network.weights)

    def _open_pools(self, spec: EngineSpec, arrangement: Arrangement) -> None:
        self.pools, self.env_threads = [], 0
        for envs in even_slices(spec.config.num_envs, arrangement.pools):
            self.ranks.check()
            seeds = spec.env_seeds[envs]
            threads = min(arrangement.pool_threads, len(seeds))
            self.pools.append(spec.envs.open(envs, seeds, threads))
            self.env_threads += threads

    def _build(self, spec: EngineSpec, module: nn.Module, arrangement: Arrangement) -> None:
        is_tuned = arrangement.learner == "tuned"
        network = (
            TunedNetwork(spec, module.state_dict()) if is_tuned else ModuleNetwork(spec, module)
        )
        self.network = self.actors_network = network
        self._streams: Streams | None = None
        if spec.config.overlap and is_accelerator(spec.device):
            self._streams = Streams(spec.device, spec.ranks)
            self.actors_network = ModuleNetwork(spec, spec.architecture.initial(spec.config.seed))
        self.rollout = Rollout(spec, self.actors_network, self.pools, self._workers)
        played, count = self.rollout.frames, arrangement.learner_workers
        frames = type(played)(spec) if spec.config.overlap else played
        if isinstance(network, TunedNetwork):
            self.learner = TunedLearner(spec, network, frames, self._workers, count)
        elif arrangement.learner == "pieces":
            self.learner = PieceLearner(spec, network, frames, self._workers, count)
        else:
            self.learner = AutogradLearner(spec, network, frames)


def run_out(steps: Generator[None, None, T]) -> T:
    """The result of a job that pauses between its steps."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
