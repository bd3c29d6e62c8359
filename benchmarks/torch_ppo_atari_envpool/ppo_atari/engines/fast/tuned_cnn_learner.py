"""The tuned network's optimiser step: the workers split the rows, and then the weights."""

import torch
from torch import Tensor

from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.frames import FrameStore
from ppo_atari.engines.fast.learner import Learner, cut_into_pieces
from ppo_atari.engines.fast.tuned_cnn import Gradients, TunedNetwork
from ppo_atari.engines.fast.worker_threads import Workers, even_slices
from ppo_atari.networks.models import HIDDEN

ROWS_PER_THREAD = 128


class TunedLearner(Learner):
    """A worker's part of the hidden layer's gradient stays in its cache until it is applied."""

    def __init__(
        self,
        spec: EngineSpec,
        network: TunedNetwork,
        frames: FrameStore,
        workers: Workers,
        count: int,
    ) -> None:
        super().__init__(spec, network, frames)
        self._network = network
        self._workers = workers
        columns = network.layout.features
        self._pieces = cut_into_pieces(spec, count, ROWS_PER_THREAD * torch.get_num_threads())
        self._units = even_slices(HIDDEN, count)
        self._weight_slices = [
            slice(units.start * columns, units.stop * columns) for units in self._units
        ]
        self._small_slice = slice(HIDDEN * columns, None)
        self._gradient_parts: list[Tensor] = []

    def step(self, samples: Tensor, targets: Tensor) -> Tensor:
        self._gradient_parts = []  # Frees their memory for this step.
        outputs, gradients = self._backpropagate_in_workers(samples, targets)
        small, hidden_gradient, features = gradients

        def multiply(worker: int) -> tuple[Tensor, Tensor]:
            """Return a worker's part of the hidden weights' gradient, and its squared norm."""
            unit_gradient = hidden_gradient[:, self._units[worker]]
            part = self._network.hidden_weight_gradient(unit_gradient, features).flatten()
            return part, part.dot(part)

        products = self._workers.run(multiply, len(self._units))
        parts, squared_norms = zip(*products, strict=True)
        self._gradient_parts = [*parts, small]
        if self._ranks.count > 1:
            self._ranks.sum_gradient(self._gradient_parts)
            squared_norms = tuple(part.dot(part) for part in parts)
        gradient_norm = sum(squared_norms, start=small.dot(small)).sqrt()
        self.optimiser.begin_step(gradient_norm)

        def optimise(worker: int) -> None:
            self._apply(self._weight_slices[worker], parts[worker])
            if worker == 0:
                self._apply(self._small_slice, small)

        self._workers.run(optimise, len(self._units))
        return outputs

    def clipped_gradient(self) -> Tensor:
        return torch.cat(self._gradient_parts)

    def _apply(self, weight_slice: slice, gradient: Tensor) -> None:
        self.optimiser.apply(weight_slice, gradient)
        self._network.refresh(weight_slice)

    def _backpropagate_in_workers(
        self, samples: Tensor, targets: Tensor
    ) -> tuple[Tensor, Gradients]:
        def backpropagate_share(worker: int) -> list[tuple[Tensor, Gradients]]:
            results = []
            for piece in self._pieces[worker]:
                self._ranks.check()
                results.append(self._backpropagate(samples[piece], targets[piece]))
            return results

        piece_results = []
        for worker_results in self._workers.run(backpropagate_share, len(self._pieces)):
            piece_results += worker_results
        outputs, gradients = zip(*piece_results, strict=True)
        small_gradients, hidden_gradients, features = zip(*gradients, strict=True)
        joined = Gradients(
            small=sum(small_gradients[1:], start=small_gradients[0]),
            hidden_gradient=torch.cat(hidden_gradients),
            features=torch.cat(features),
        )
        return torch.cat(outputs), joined

    def _backpropagate(self, samples: Tensor, targets: Tensor) -> tuple[Tensor, Gradients]:
        outputs, inputs = self._network.forward(self.frames.take(samples))
        gradient = self._output_gradient(outputs, targets)
        return outputs, self._network.backward(gradient, inputs)
