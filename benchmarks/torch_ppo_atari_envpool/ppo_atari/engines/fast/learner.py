"""The update: minibatches of one fixed shape, with no host read."""

from abc import ABC, abstractmethod
from collections.abc import Generator

from torch import Tensor

from ppo_atari.algorithms.base import Losses, Targets
from ppo_atari.algorithms.optimisers import flush_if_due
from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.network import Network
from ppo_atari.engines.fast.optimiser import FlatOptimiser


class Learner(ABC):
    def __init__(self, spec: EngineSpec, network: Network, frames: Tensor) -> None:
        config = spec.config
        self._algorithm, self._ranks = spec.algorithm, spec.ranks
        self.frames = frames.flatten(0, 1)
        self.optimiser = FlatOptimiser(
            spec.algorithm.optimiser, network.weights, config.max_grad_norm
        )
        # Small tensors that outlived their minibatch would fragment the heap.
        shape = (
            config.num_minibatches,
            spec.algorithm.minibatch_rows,
            spec.envs.spaces.actions + 1,
        )
        self._outputs = network.weights.new_zeros(shape)

    def epoch(self, batch: Targets, minibatches: Tensor) -> Generator[None, None, Losses]:
        """A step and a pause for each row of samples. Returns each loss for each step."""
        rows = self._algorithm.normalised(batch.select(minibatches), self._ranks.sum)
        samples = minibatches.clamp(min=0)  # Padding has no weight, so any frame will do.
        outputs = self._outputs[: len(minibatches)]
        for number, minibatch in enumerate(zip(samples, rows.packed(), strict=True)):
            outputs[number] = self.step(*minibatch)
            flush_if_due(self.optimiser.state.values(), len(samples) - number - 1)
            yield
        return self._algorithm.losses(outputs[..., :-1], outputs[..., -1], rows)

    @abstractmethod
    def step(self, samples: Tensor, targets: Tensor) -> Tensor:
        """One optimiser step. Returns the network's outputs from before it."""

    @abstractmethod
    def clipped_gradient(self) -> Tensor:
        """That of the last step, flat."""
