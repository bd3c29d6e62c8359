"""The optimiser step on a CPU: the lanes split first the rows, and then the weights."""

import torch
from torch import Tensor

from ..engine import Setup
from ..envs import even_slices
from ..model import HIDDEN
from .lanes import Lanes
from .learner import Learner
from .network import Gradients, Network

FEWEST_ROWS_PER_LANE = 4
# A lane takes its rows in pieces, which bounds the memory that activations take.
ROWS_PER_THREAD = 128


class LaneLearner(Learner):
    """A lane's part of the hidden layer's gradient stays in that lane's cache until Adam's step."""

    def __init__(self, setup: Setup, network: Network, frames: Tensor, lanes: Lanes) -> None:
        super().__init__(setup, network, frames)
        self._lanes = lanes
        rows, columns = setup.plan.minibatch_size, network.layout.features
        self._shares = even_slices(rows, max(1, min(lanes.count, rows // FEWEST_ROWS_PER_LANE)))
        self._piece = ROWS_PER_THREAD * torch.get_num_threads()
        self._units = even_slices(HIDDEN, lanes.count)
        self._stretches = [slice(own.start * columns, own.stop * columns) for own in self._units]
        self._small_stretch = slice(HIDDEN * columns, None)

    def step(self, samples: Tensor, targets: Tensor) -> Tensor:
        outputs, (small, of_hidden, features) = self._backpropagate_in_lanes(samples, targets)

        def multiply(lane: int) -> tuple[Tensor, Tensor]:
            own = of_hidden[:, self._units[lane]]
            part = self._network.hidden_weight_gradient(own, features).flatten()
            return part, part.dot(part)

        parts, squares = zip(*self._lanes.run(multiply), strict=True)
        if self._ranks.count > 1:
            self._ranks.sum_each([*parts, small])
            squares = tuple(part.dot(part) for part in parts)
        divisor = self.adam.begin_step(sum(squares, small.dot(small)))

        def optimise(lane: int) -> None:
            self.adam.apply(self._stretches[lane], parts[lane], divisor)
            if lane == 0:
                self.adam.apply(self._small_stretch, small, divisor)

        self._lanes.run(optimise)
        return outputs

    def _backpropagate_in_lanes(self, samples: Tensor, targets: Tensor) -> tuple[Tensor, Gradients]:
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
        joined = Gradients(sum(smalls[1:], smalls[0]), torch.cat(of_hidden), torch.cat(features))
        return torch.cat(outputs), joined
