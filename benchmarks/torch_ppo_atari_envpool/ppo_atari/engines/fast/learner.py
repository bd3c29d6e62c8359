"""The update, on flat buffers: minibatches of one fixed shape, with no read from the device."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import fields
from functools import partial

import torch
from torch import Tensor

from ppo_atari.algorithms.base import Losses, Targets
from ppo_atari.algorithms.optimisers import NORM_EPSILON, Optimiser, flush_if_due
from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.frames import FrameStore
from ppo_atari.engines.fast.graphs import compiled_if_asked, prepared
from ppo_atari.engines.fast.hand_written import StepScalars, flat_step, output_gradient_of
from ppo_atari.engines.fast.network import ModuleNetwork, Network
from ppo_atari.engines.fast.worker_threads import Workers, even_slices


class FlatOptimiser:
    """The learning rate and step count are tensors, which a compiled or captured step rereads."""

    def __init__(self, rule: Optimiser, weights: Tensor, max_norm: float) -> None:
        self._rule = rule
        self._weights = weights
        self._max_norm = max_norm
        self._scaled_epsilon = weights.new_full((), NORM_EPSILON / max_norm)
        self.state = {name: torch.zeros_like(weights) for name in rule.state_names}
        self.steps = weights.new_zeros(())
        self.learning_rate = weights.new_zeros(())
        self.clip_divisor = weights.new_ones(())

    @property
    def changed_by_a_step(self) -> list[Tensor]:
        return [self._weights, *self.state.values(), self.steps]

    def begin_step(self, gradient_norm: Tensor) -> None:
        self.steps += 1
        # This computes what `optimisers.clip_divisor` does, in two launches.
        excess = self._scaled_epsilon.add(gradient_norm, alpha=1 / self._max_norm)
        torch.clamp(excess, min=1, out=self.clip_divisor)

    def apply(self, weight_slice: slice, gradient: Tensor) -> None:
        """Take the step for a slice of the weights. Its gradient is clipped in place."""
        state = [tensor[weight_slice] for tensor in self.state.values()]
        scalars = StepScalars(self.steps, self.learning_rate, self.clip_divisor)
        flat_step(self._rule, self._weights[weight_slice], gradient, state, scalars)


class Learner(ABC):
    def __init__(self, spec: EngineSpec, network: Network, frames: FrameStore) -> None:
        config = spec.config
        self._algorithm = spec.algorithm
        self._ranks = spec.ranks
        self._output_gradient = output_gradient_of(spec.algorithm)
        self.frames = frames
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
        """Take a step, and pause, for each minibatch. Return the losses of all the steps."""
        rows = self._algorithm.normalised(batch.select(minibatches), self._ranks.sum)
        samples = minibatches.clamp(min=0)  # Padding has no weight, so any frame will do.
        outputs = self._outputs[: len(minibatches)]
        packed_targets = rows.packed()
        for number, (step_samples, targets) in enumerate(zip(samples, packed_targets, strict=True)):
            outputs[number] = self.step(step_samples, targets)
            steps_left = len(samples) - number - 1
            flush_if_due(self.optimiser.state.values(), steps_left)
            yield
        return self._algorithm.losses(outputs[..., :-1], outputs[..., -1], rows)

    @abstractmethod
    def step(self, samples: Tensor, targets: Tensor) -> Tensor:
        """Take one optimiser step, and return the network's outputs from before it."""

    @abstractmethod
    def clipped_gradient(self) -> Tensor:
        """Return the last step's gradient, flat and clipped."""


_Pass = tuple[Tensor, Tensor, Tensor | None]
"""The outputs; where the backward pass starts; and the gradient there, unless it is a scalar."""


class AutogradLearner(Learner):
    """The learner on an accelerator, or with --compile: autograd on the whole minibatch at once.

    The step is two graphs, so that the ranks can add up their gradients between them.
    """

    def __init__(self, spec: EngineSpec, network: ModuleNetwork, frames: FrameStore) -> None:
        super().__init__(spec, network, frames)
        config = spec.config
        self._network = network
        self._gradient = torch.zeros_like(network.weights)
        self._gradient_views = network.layout.views(self._gradient).values()
        self._step_outputs = torch.zeros_like(self._outputs[0])
        # A compiler fuses the loss. Without one, a hand-written derivative has fewer launches.
        forward = self._forward_to_objective if config.compile else self._forward_to_outputs
        self._forward = compiled_if_asked(forward, config)

        columns = len(fields(spec.algorithm.targets_type))
        samples = torch.zeros(spec.algorithm.minibatch_rows, dtype=torch.int64, device=spec.device)
        targets = torch.zeros((len(samples), columns), device=spec.device)
        self._differentiate = prepared(
            self._fill_gradient, example=(samples, targets), changed=(), spec=spec
        )
        optimise = compiled_if_asked(self._apply_gradient, config)
        self._optimise = prepared(
            optimise, example=(), changed=self.optimiser.changed_by_a_step, spec=spec
        )

    def step(self, samples: Tensor, targets: Tensor) -> Tensor:
        self._ranks.check()
        self._differentiate(samples, targets)
        self._ranks.sum_gradient([self._gradient])
        self._optimise()
        return self._step_outputs

    def clipped_gradient(self) -> Tensor:
        return self._gradient

    def _forward_to_objective(self, samples: Tensor, targets: Tensor) -> _Pass:
        rows = self._algorithm.targets_type.unpacked(targets)
        outputs = self._network.forward(self.frames.take(samples))
        losses = self._algorithm.losses(outputs[:, :-1], outputs[:, -1], rows)
        return outputs.detach(), self._algorithm.objective(losses, rows), None

    def _forward_to_outputs(self, samples: Tensor, targets: Tensor) -> _Pass:
        outputs = self._network.forward(self.frames.take(samples))
        return outputs.detach(), outputs, self._output_gradient(outputs.detach(), targets)

    def _fill_gradient(self, samples: Tensor, targets: Tensor) -> None:
        with torch.enable_grad():
            outputs, root, root_gradient = self._forward(samples, targets)
        gradients = self._network.gradient(root, root_gradient)
        torch._foreach_copy_([*self._gradient_views, self._step_outputs], [*gradients, outputs])

    def _apply_gradient(self) -> None:
        self.optimiser.begin_step(torch.linalg.vector_norm(self._gradient))
        self.optimiser.apply(slice(None), self._gradient)


FEWEST_ROWS_PER_WORKER = 4


def cut_into_pieces(spec: EngineSpec, workers: int, most_rows: int) -> list[list[slice]]:
    """Divide a minibatch's rows among the workers, and each worker's share into pieces.

    Pieces bound the memory of activations. No piece splits a group of rows that the algorithm needs
    together. Workers that would get too few rows are left out.
    """
    rows = spec.algorithm.minibatch_rows
    group_rows = spec.algorithm.inseparable_rows
    smallest_share = max(group_rows, FEWEST_ROWS_PER_WORKER)
    busy_workers = max(1, min(workers, rows // smallest_share))
    groups_per_piece = max(1, most_rows // group_rows)

    pieces_by_worker = []
    for share in even_slices(rows // group_rows, busy_workers):
        pieces = []
        for first_group in range(share.start, share.stop, groups_per_piece):
            end_group = min(first_group + groups_per_piece, share.stop)
            pieces.append(slice(first_group * group_rows, end_group * group_rows))
        pieces_by_worker.append(pieces)
    return pieces_by_worker


# The bytes of activations in a piece. Smaller pieces spend their time reading the dense weights.
PIECE_BYTES_PER_THREAD = 96 << 20


class PieceLearner(Learner):
    """The learner for any network on a CPU: each worker runs autograd on its own pieces."""

    def __init__(
        self,
        spec: EngineSpec,
        network: ModuleNetwork,
        frames: FrameStore,
        workers: Workers,
        count: int,
    ) -> None:
        super().__init__(spec, network, frames)
        self._network = network
        self._workers = workers
        most_rows = PIECE_BYTES_PER_THREAD * torch.get_num_threads() // spec.costs.activation_bytes
        self._pieces = cut_into_pieces(spec, count, most_rows)
        self._gradients = [torch.zeros_like(network.weights) for _ in self._pieces]
        self._views = [list(network.layout.views(flat).values()) for flat in self._gradients]
        self._weight_slices = even_slices(len(network.weights), count)
        self._step_outputs = torch.zeros_like(self._outputs[0])

    def step(self, samples: Tensor, targets: Tensor) -> Tensor:
        self._workers.run(partial(self._backpropagate, samples, targets), len(self._pieces))
        gradient, *others = self._gradients

        def add_up(worker: int) -> None:
            weight_slice = self._weight_slices[worker]
            for other in others:
                gradient[weight_slice] += other[weight_slice]

        def optimise(worker: int) -> None:
            weight_slice = self._weight_slices[worker]
            self.optimiser.apply(weight_slice, gradient[weight_slice])

        self._workers.run(add_up, len(self._weight_slices))
        self._ranks.sum_gradient([gradient])
        self.optimiser.begin_step(gradient.dot(gradient).sqrt())
        self._workers.run(optimise, len(self._weight_slices))
        return self._step_outputs

    def clipped_gradient(self) -> Tensor:
        return self._gradients[0]

    def _backpropagate(self, samples: Tensor, targets: Tensor, worker: int) -> None:
        self._gradients[worker].zero_()
        for piece in self._pieces[worker]:
            self._ranks.check()
            with torch.enable_grad():
                outputs = self._network.forward(self.frames.take(samples[piece]))
            self._step_outputs[piece] = outputs
            output_gradient = self._output_gradient(outputs.detach(), targets[piece])
            torch._foreach_add_(
                self._views[worker], self._network.gradient(outputs, output_gradient)
            )
