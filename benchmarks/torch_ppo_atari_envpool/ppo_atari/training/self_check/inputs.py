"""What the self-check gives an engine, and what plain PyTorch computes from it on the CPU.

The weights and frames are made up, so that a healthy engine's errors are small. Trained weights
would not do: their gradients can vanish or cancel, and rounding then decides them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn

from ppo_atari.algorithms.base import Algorithm, Targets
from ppo_atari.algorithms.optimisers import OptimiserState, PlainOptimiser
from ppo_atari.engines.base import Engine, EngineState
from ppo_atari.envs.base import Frames, Pool, Spaces, Transition
from ppo_atari.networks.base import Weights, forward, trainable, weights_of
from ppo_atari.runtime.ranks import Ranks

_CANDIDATE_FRAMES = 64
_FRAMES_AT_ONCE = 16
_LARGEST_OUTPUTS = 2.0


@torch.no_grad()
def fresh_state(engine: Engine, like: EngineState, generator: Generator) -> EngineState:
    """Make up weights that give logits and values of about 1, with an unused optimiser."""
    architecture = engine.architecture
    network = architecture.with_weights(like.weights)
    for parameter in trainable(network).values():
        shape = parameter.shape
        spread = math.sqrt(2 / shape[1:].numel()) if len(shape) > 1 else 0.05
        parameter.copy_(spread * torch.from_numpy(generator.standard_normal(shape, np.float32)))
    for layer in network.modules():
        is_a_norm = isinstance(layer, nn.LayerNorm | nn.GroupNorm)
        gain = layer.weight if is_a_norm else None
        if isinstance(gain, Tensor) and gain.requires_grad:
            gain.add_(1)  # A gain is about 1, and not 0.
    with _hooks_on_layers(network, _scale_down):
        forward(network, _random_frames(architecture.spaces, 2, generator.spawn(1)[0]))
    zeros = {name: torch.zeros_like(weight) for name, weight in trainable(network).items()}
    optimiser = OptimiserState(dict.fromkeys(like.optimiser.tensors, zeros), steps=0)
    return EngineState(weights_of(network), optimiser)


def _scale_down(layer: nn.Module, _inputs: object, outputs: Tensor) -> Tensor:
    """Shrink a layer with large outputs. A residual network's would double at each block."""
    size = float(outputs.square().mean().sqrt())
    if size < _LARGEST_OUTPUTS:
        return outputs
    for parameter in trainable(layer).values():
        parameter.div_(size)
    return outputs / size


@contextmanager
def _hooks_on_layers(network: nn.Module, hook: Callable[..., Tensor | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                stack.enter_context(layer.register_forward_hook(hook))
        yield


def _random_frames(spaces: Spaces, count: int, generator: Generator) -> Tensor:
    shape = (count, *spaces.frame_shape)
    darkness = generator.uniform(1, 8, (*shape[:2], 1, 1)).astype(np.float32)
    return torch.from_numpy(255.9 * generator.random(shape, np.float32) ** darkness).byte()


@torch.no_grad()
def clear_frames(network: nn.Module, spaces: Spaces, count: int, generator: Generator) -> Tensor:
    """Return the random frames that leave the ReLUs' inputs furthest from 0, the best first.

    A ReLU that rounding switches the other way changes the gradient by all that its unit carries.
    """
    frames = _random_frames(spaces, max(count, _CANDIDATE_FRAMES), generator)
    margins: list[Tensor] = []

    def note_margin(_layer: nn.Module, _inputs: object, outputs: Tensor) -> None:
        units = outputs.flatten(1)
        # The heads have no ReLU.
        if units.shape[1] > spaces.actions and len(units) == len(margins[0]):
            # A unit of a small layer carries more of the gradient, and has fewer rivals for 0.
            margins.append(units.abs().amin(1) / units.std(1) * units.shape[1])

    with _hooks_on_layers(network, note_margin):
        least_margins = []
        for chunk in frames.split(_FRAMES_AT_ONCE):
            margins.clear()
            margins.append(torch.full((len(chunk),), math.inf))
            forward(network, chunk)
            least_margins.append(torch.stack(margins).amin(0))
    clearest = torch.cat(least_margins).topk(count).indices
    return frames[clearest]


class ScriptedPool(Pool):
    """Shows given frames, by step and env, and keeps the actions that it is sent."""

    def __init__(self, envs: slice, script: Frames) -> None:
        super().__init__(envs, script[0])
        self.script = script
        self.actions: list[NDArray[np.int64]] = []

    def send(self, actions: NDArray[np.int64]) -> None:
        self.actions.append(actions.copy())

    def receive(self) -> Transition:
        self.frames = self.script[len(self.actions)]
        never = np.zeros(len(self.frames), np.bool_)
        return Transition(self.frames, np.zeros(len(never)), never, never, ~never)


class Derivative(NamedTuple):
    """The losses and the gradient that plain PyTorch gives, in float32 on the CPU."""

    losses: Tensor
    gradient: Weights
    uncancelled_norms: dict[str, float]
    """The norms that the gradient would have if no row's part of it cancelled another's."""


@torch.enable_grad()
def differentiate(
    network: nn.Module,
    frames: Tensor,
    places: Tensor,
    minibatch: Targets,
    algorithm: Algorithm[Any],
    ranks: Ranks,
) -> Derivative:
    """Differentiate a minibatch in which only the rows at `places` have frames.

    It goes a row at a time, and sums over the ranks on the host.
    """
    rows = algorithm.normalised(minibatch, ranks.sum)
    parameters = trainable(network)
    # A row's outputs are its logits, followed by its value.
    outputs_by_row = [torch.column_stack(forward(network, frame[None])) for frame in frames]
    outputs = torch.zeros(len(rows.weight), outputs_by_row[0].shape[1])
    outputs.index_copy_(0, places, torch.cat(outputs_by_row).detach())
    outputs.requires_grad_()
    losses = algorithm.losses(outputs[:, :-1], outputs[:, -1], rows)
    (output_gradient,) = torch.autograd.grad(algorithm.objective(losses, rows), outputs)

    gradient = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    squared_norms = torch.zeros(len(parameters))
    for row_outputs, row_gradient in zip(outputs_by_row, output_gradient[places], strict=True):
        ranks.check()
        parts = torch.autograd.grad(
            row_outputs, list(parameters.values()), row_gradient[None], materialize_grads=True
        )
        for total, part in zip(gradient.values(), parts, strict=True):
            total += part
        squared_norms += torch.stack([part.norm() for part in parts]).square()
    for total in (*gradient.values(), squared_norms):
        ranks.sum(total)
    uncancelled_norms = dict(zip(gradient, squared_norms.sqrt().tolist(), strict=True))
    return Derivative(torch.stack(losses).detach(), gradient, uncancelled_norms)


def optimise(
    state: EngineState, gradient: Weights, learning_rate: float, algorithm: Algorithm[Any]
) -> EngineState:
    """Return the state after clipping and one step of torch's own optimiser."""
    weights = {name: state.weights[name].clone() for name in gradient}
    for name, weight in weights.items():
        weight.grad = torch.empty_like(weight).copy_(gradient[name])
    optimiser = PlainOptimiser(algorithm.optimiser, weights, algorithm.config.max_grad_norm)
    optimiser.load(state.optimiser)
    optimiser.step(learning_rate)
    return EngineState(weights, optimiser.state())
