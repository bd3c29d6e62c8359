"""The update: minibatches of one fixed shape, split across lanes, with no host read."""

import torch
from torch import Tensor
from torch.nn import functional

from .. import ppo
from ..engine import Setup
from ..envs import even_slices
from .adam import FlatAdam
from .graphs import Step, accelerate, example_frames
from .lanes import Lanes
from .loss_gradient import loss_gradient, pack
from .network import Gradients, Network

FEWEST_ROWS_PER_LANE = 4
# On a CPU a lane takes its rows in pieces, which bounds the memory that activations take.
ROWS_PER_THREAD = 128


class Learner:
    def __init__(self, setup: Setup, network: Network, frames: Tensor, lanes: Lanes) -> None:
        self._plan, self._ranks = setup.plan, setup.ranks
        self._network, self._lanes = network, lanes
        self._frames = frames.flatten(0, 1)
        rows = setup.plan.minibatch_size
        self._shares = even_slices(rows, max(1, min(lanes.count, rows // FEWEST_ROWS_PER_LANE)))
        in_pieces = setup.device.type == "cpu" and not setup.plan.compile
        self._piece = ROWS_PER_THREAD * torch.get_num_threads() if in_pieces else rows
        self.gradient = torch.zeros_like(network.weights)
        self.adam = FlatAdam(network, self.gradient, lanes, setup.plan.max_grad_norm)
        self._whole_gradient: Step = self._gradient_at_once
        self._optimise: Step = self.adam.step
        if setup.plan.compile or setup.plan.cudagraphs:
            self._accelerate()

    def epoch(self, batch: ppo.Targets, order: Tensor) -> ppo.Losses:
        """One pass over the batch. Returns each loss for each minibatch."""
        samples, rows = self._minibatches(batch, order)
        outputs = torch.stack([self._step(*both) for both in zip(samples, pack(rows), strict=True)])
        return ppo.losses(outputs[..., :-1], outputs[..., -1], rows, self._plan)

    def _minibatches(self, batch: ppo.Targets, order: Tensor) -> tuple[Tensor, ppo.Targets]:
        """Minibatch m is order[m::M]. One that is a row short gets a row of weight 0."""
        shape = (self._plan.minibatch_size, self._plan.num_minibatches)

        def deal(values: Tensor) -> Tensor:
            padding = (0, shape[0] * shape[1] - len(values))
            return functional.pad(values, padding).view(shape).T.contiguous()

        rows = ppo.Targets(*(deal(column[order]) for column in batch))
        return deal(order), ppo.weigh(rows, self._plan, self._ranks.sum)

    def _step(self, samples: Tensor, targets: Tensor) -> Tensor:
        if len(self._shares) == 1 and len(samples) <= self._piece:
            self._ranks.check()
            (outputs,) = self._whole_gradient(samples, targets)
        else:
            outputs = self._gradient_in_lanes(samples, targets)
        self._ranks.sum(self.gradient)
        self._optimise()
        return outputs

    def _gradient_at_once(self, samples: Tensor, targets: Tensor) -> tuple[Tensor]:
        outputs, (small, of_hidden, features) = self._backpropagate(samples, targets)
        large = self._network.hidden_weight_gradient(of_hidden, features)
        self.gradient.copy_(torch.cat([large.flatten(), small]))
        return (outputs,)

    def _gradient_in_lanes(self, samples: Tensor, targets: Tensor) -> Tensor:
        """The lanes split first the minibatch's rows, and then the hidden layer's units."""

        def by_rows(lane: int) -> list[tuple[Tensor, Gradients]]:
            share, found = self._shares[lane], []
            for start in range(share.start, share.stop, self._piece):
                self._ranks.check()
                piece = slice(start, min(start + self._piece, share.stop))
                found.append(self._backpropagate(samples[piece], targets[piece]))
            return found

        pieces = [piece for found in self._lanes.run(by_rows, len(self._shares)) for piece in found]
        outputs, gradients = zip(*pieces, strict=True)
        smalls, of_hidden, features = zip(*gradients, strict=True)
        large, small = self._network.layout.split(self.gradient)
        torch.sum(torch.stack(smalls), dim=0, out=small)
        all_of_hidden, all_features = torch.cat(of_hidden), torch.cat(features)

        def by_units(lane: int) -> None:
            units = even_slices(len(large), self._lanes.count)[lane]
            large[units] = self._network.hidden_weight_gradient(
                all_of_hidden[:, units], all_features
            )

        self._lanes.run(by_units)
        return torch.cat(outputs)

    def _backpropagate(self, samples: Tensor, targets: Tensor) -> tuple[Tensor, Gradients]:
        outputs, inputs = self._network.forward(self._frames.index_select(0, samples))
        return outputs, self._network.backward(loss_gradient(outputs, targets, self._plan), inputs)

    def _accelerate(self) -> None:
        """Two steps, so that the ranks can add up their gradients between them."""
        rows, device, gradient = self._plan.minibatch_size, self._frames.device, self.gradient
        self._frames[:rows] = example_frames(self._frames[:rows].shape, device)
        samples = torch.arange(rows, device=device)
        outputs, _ = self._network.forward(self._frames[:rows])
        action, value = samples % (outputs.shape[1] - 1), outputs[:, -1]
        ones = torch.ones_like(value)
        log_prob = ppo.log_prob(outputs[:, :-1], action)
        targets = pack(ppo.Targets(action, log_prob, value, value + 1, ones, ones / rows))
        self._whole_gradient = accelerate(
            "gradient", self._gradient_at_once, (samples, targets), [gradient], self._plan
        )
        self._gradient_at_once(samples, targets)
        self.adam.learning_rate.fill_(1e-3)
        self._optimise = accelerate(
            "optimiser step",
            self.adam.step,
            (),
            [*self.adam.changed_by_a_step, gradient],
            self._plan,
        )
        self._network.working_weights.copy_(self._network.weights)
