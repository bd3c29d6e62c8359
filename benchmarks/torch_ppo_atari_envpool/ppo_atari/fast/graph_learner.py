"""The optimiser step on an accelerator, or compiled: the whole minibatch at once."""

import torch
from torch import Tensor

from .. import ppo
from ..engine import Setup
from .graphs import Step, accelerate, example_frames
from .learner import Learner
from .loss_gradient import pack
from .network import Network


class GraphLearner(Learner):
    """The step is two graphs, so that the ranks can add up their gradients between them."""

    def __init__(self, setup: Setup, network: Network, frames: Tensor) -> None:
        super().__init__(setup, network, frames)
        self._gradient = torch.zeros_like(network.weights)
        self._differentiate: Step = self._eager_differentiate
        self._optimise: Step = self._eager_optimise
        if setup.plan.compile or setup.plan.cudagraphs:
            self._accelerate()

    def step(self, samples: Tensor, targets: Tensor) -> Tensor:
        self._ranks.check()
        (outputs,) = self._differentiate(samples, targets)
        self._ranks.sum(self._gradient)
        self._optimise()
        return outputs

    def _eager_differentiate(self, samples: Tensor, targets: Tensor) -> tuple[Tensor]:
        outputs, (small, of_hidden, features) = self._backpropagate(samples, targets)
        large = self._network.hidden_weight_gradient(of_hidden, features)
        self._gradient.copy_(torch.cat([large.flatten(), small]))
        return (outputs,)

    def _eager_optimise(self) -> tuple[()]:
        divisor = self.adam.begin_step(self._gradient.dot(self._gradient))
        self.adam.apply(slice(None), self._gradient, divisor)
        return ()

    def _accelerate(self) -> None:
        example, changed = self._example(), [self._gradient]
        self._differentiate = accelerate(
            "gradient", self._eager_differentiate, example, changed, self._plan
        )
        self._eager_differentiate(*example)
        self.adam.learning_rate.fill_(1e-3)
        changed += self.adam.changed_by_a_step
        self._optimise = accelerate("optimiser step", self._eager_optimise, (), changed, self._plan)
        self._network.working_weights.copy_(self._network.weights)

    def _example(self) -> tuple[Tensor, Tensor]:
        rows, device = self._plan.minibatch_size, self._frames.device
        self._frames[:rows] = example_frames(self._frames[:rows].shape, device)
        samples = torch.arange(rows, device=device)
        outputs, _ = self._network.forward(self._frames[:rows])
        action, value = samples % (outputs.shape[1] - 1), outputs[:, -1]
        log_prob, ones = ppo.log_prob(outputs[:, :-1], action), torch.ones_like(value)
        return samples, pack(ppo.Targets(action, log_prob, value, value + 1, ones, ones / rows))
