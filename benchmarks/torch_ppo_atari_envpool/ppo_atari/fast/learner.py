"""The update: minibatches of one fixed shape, with no host read."""

from abc import ABC, abstractmethod

from torch import Tensor
from torch.nn import functional

from .. import ppo
from ..engine import Setup
from .adam import FlatAdam
from .loss_gradient import loss_gradient, pack
from .network import Gradients, Network


class Learner(ABC):
    def __init__(self, setup: Setup, network: Network, frames: Tensor) -> None:
        self._plan, self._ranks, self._network = setup.plan, setup.ranks, network
        self._frames = frames.flatten(0, 1)
        self.adam = FlatAdam(network, setup.plan.max_grad_norm)
        # Small tensors that outlived their minibatch would fragment the heap.
        shape = (self._plan.num_minibatches, self._plan.minibatch_size)
        self._outputs = network.weights.new_zeros((*shape, setup.source.spaces.actions + 1))

    def epoch(self, batch: ppo.Targets, order: Tensor) -> ppo.Losses:
        """One pass over the batch. Returns each loss for each minibatch."""
        samples, rows = self._minibatches(batch, order)
        outputs = self._outputs
        for number, minibatch in enumerate(zip(samples, pack(rows), strict=True)):
            outputs[number] = self.step(*minibatch)
        return ppo.losses(outputs[..., :-1], outputs[..., -1], rows, self._plan)

    @abstractmethod
    def step(self, samples: Tensor, targets: Tensor) -> Tensor:
        """One optimiser step. Returns the network's outputs from before it."""

    def _minibatches(self, batch: ppo.Targets, order: Tensor) -> tuple[Tensor, ppo.Targets]:
        """Minibatch m is order[m::M]. One that is a row short gets a row of weight 0."""
        shape = (self._plan.minibatch_size, self._plan.num_minibatches)

        def deal(values: Tensor) -> Tensor:
            padding = (0, shape[0] * shape[1] - len(values))
            return functional.pad(values, padding).view(shape).T.contiguous()

        rows = ppo.Targets(*(deal(column[order]) for column in batch))
        return deal(order), ppo.weigh(rows, self._plan, self._ranks.sum)

    def _backpropagate(self, samples: Tensor, targets: Tensor) -> tuple[Tensor, Gradients]:
        outputs, inputs = self._network.forward(self._frames.index_select(0, samples))
        return outputs, self._network.backward(loss_gradient(outputs, targets, self._plan), inputs)
