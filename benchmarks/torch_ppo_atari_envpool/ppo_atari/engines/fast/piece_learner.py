"""The optimiser step for any network on a CPU: each worker runs autograd on its own pieces."""

from functools import partial

import torch
from torch import Tensor

from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.learner import Learner
from ppo_atari.engines.fast.network import ModuleNetwork
from ppo_atari.engines.fast.pieces import cut_into_pieces
from ppo_atari.engines.fast.workers import Workers
from ppo_atari.util.slices import even_slices

PIECE_BYTES_PER_THREAD = 96 << 20  # Of activations. With fewer rows, moving dense weights tells.


class PieceLearner(Learner):
    def __init__(
        self, spec: EngineSpec, network: ModuleNetwork, frames: Tensor, workers: Workers, count: int
    ) -> None:
        super().__init__(spec, network, frames)
        self._network, self._workers = network, workers
        most_rows = PIECE_BYTES_PER_THREAD * torch.get_num_threads() // spec.costs.activation_bytes
        self._pieces = cut_into_pieces(spec, count, most_rows)
        self._gradients = [torch.zeros_like(network.weights) for _ in self._pieces]
        self._views = [list(network.layout.views(own).values()) for own in self._gradients]
        self._stretches = even_slices(len(network.weights), count)
        self._step_outputs = torch.zeros_like(self._outputs[0])

    def step(self, samples: Tensor, targets: Tensor) -> Tensor:
        self._workers.run(partial(self._backpropagate, samples, targets), len(self._pieces))
        gradient, *others = self._gradients

        def add_up(worker: int) -> None:
            for other in others:
                gradient[self._stretches[worker]] += other[self._stretches[worker]]

        def optimise(worker: int) -> None:
            self.optimiser.apply(self._stretches[worker], gradient[self._stretches[worker]])

        self._workers.run(add_up, len(self._stretches))
        self._ranks.sum_gradient([gradient])
        self.optimiser.begin_step(gradient.dot(gradient))
        self._workers.run(optimise, len(self._stretches))
        return self._step_outputs

    def clipped_gradient(self) -> Tensor:
        return self._gradients[0]

    def _backpropagate(self, samples: Tensor, targets: Tensor, worker: int) -> None:
        self._gradients[worker].zero_()
        for piece in self._pieces[worker]:
            self._ranks.check()
            with torch.enable_grad():
                outputs = self._network.forward(self.frames.index_select(0, samples[piece]))
            self._step_outputs[piece] = outputs
            output_gradient = self._algorithm.output_gradient(outputs.detach(), targets[piece])
            torch._foreach_add_(
                self._views[worker], self._network.gradient(outputs, output_gradient)
            )
