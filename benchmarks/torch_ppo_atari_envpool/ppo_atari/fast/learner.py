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
from .layout import Layer
from .loss_gradient import loss_gradient, pack
from .network import Network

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
        self._gradients = [torch.zeros_like(network.weights) for _ in self._shares]
        self._gradient_layers = [network.layout.layers(flat) for flat in self._gradients]
        self.adam = FlatAdam(network, self._gradients[0], lanes, setup.plan.max_grad_norm)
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
        self._ranks.sum(self._gradients[0])
        self._optimise()
        return outputs

    def _gradient_at_once(self, samples: Tensor, targets: Tensor) -> tuple[Tensor]:
        outputs, layers = self._backpropagate(samples, targets)
        in_layout = [t.permute(0, 2, 3, 1) if t.ndim == 4 else t for both in layers for t in both]
        torch.cat([tensor.float().flatten() for tensor in in_layout], out=self._gradients[0])
        return (outputs,)

    def _gradient_in_lanes(self, samples: Tensor, targets: Tensor) -> Tensor:
        def work(lane: int) -> list[Tensor]:
            share = self._shares[lane]
            totals = [total for layer in self._gradient_layers[lane] for total in layer]
            found: list[Tensor] = []
            for start in range(share.start, share.stop, self._piece):
                self._ranks.check()
                piece = slice(start, min(start + self._piece, share.stop))
                outputs, layers = self._backpropagate(samples[piece], targets[piece])
                gather = torch._foreach_add_ if found else torch._foreach_copy_
                gather(totals, [part for layer in layers for part in layer])
                found.append(outputs)
            return found

        outputs = self._lanes.run(work, len(self._shares))
        total, *others = self._gradients
        stretches = even_slices(len(total), self._lanes.count)

        def add_up(lane: int) -> None:
            for other in others:
                total[stretches[lane]].add_(other[stretches[lane]])

        self._lanes.run(add_up)
        return torch.cat([piece for pieces in outputs for piece in pieces])

    def _backpropagate(self, samples: Tensor, targets: Tensor) -> tuple[Tensor, list[Layer]]:
        outputs, inputs = self._network.forward(self._frames.index_select(0, samples))
        return outputs, self._network.backward(loss_gradient(outputs, targets, self._plan), inputs)

    def _accelerate(self) -> None:
        """Two steps, so that the ranks can add up their gradients between them."""
        rows, device, gradient = self._plan.minibatch_size, self._frames.device, self._gradients[0]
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
            "optimiser step", self.adam.step, (), [*self.adam.changed_by_a_step, gradient], self._plan
        )
        self._network.working_weights.copy_(self._network.weights)
