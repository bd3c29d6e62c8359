"""What the self-check gives an engine, and what plain PyTorch makes of the same.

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

_CANDIDATE_FRAMES, _FRAMES_AT_ONCE = 64, 16
_LARGEST_OUTPUTS = 2.0


@torch.no_grad()
def fresh_state(engine: Engine, like: EngineState, generator: Generator) -> EngineState:
    """Weights that give logits and values of about 1, with an optimiser that has taken no step."""
    architecture = engine.architecture
    network = architecture.with_weights(like.weights)
    for parameter in trainable(network).values():
        shape = parameter.shape
        spread = math.sqrt(2 / shape[1:].numel()) if len(shape) > 1 else 0.05
        parameter.copy_(spread * torch.from_numpy(generator.standard_normal(shape, np.float32)))
    for layer in network.modules():
        if isinstance(layer, nn.LayerNorm | nn.GroupNorm) and layer.weight is not None:
            layer.weight.add_(int(layer.weight.requires_grad))  # A gain is about 1, and not 0.
    with _hooks_on_layers(network, _scale_down):
        forward(network, _random_frames(architecture.spaces, 2, generator.spawn(1)[0]))
    zeros = {name: torch.zeros_like(weight) for name, weight in trainable(network).items()}
    return EngineState(
        weights_of(network), OptimiserState(dict.fromkeys(like.optimiser.tensors, zeros), steps=0)
    )


def _scale_down(layer: nn.Module, _inputs: object, outputs: Tensor) -> Tensor:
    """Without this, the activations of a residual network double at each block."""
    if (size := float(outputs.square().mean().sqrt())) < _LARGEST_OUTPUTS:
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
    """Random frames, picked to leave the ReLUs' inputs furthest from 0, the best first.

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
        least = []
        for some in frames.split(_FRAMES_AT_ONCE):
            margins[:] = [torch.full((len(some),), math.inf)]
            forward(network, some)
            least.append(torch.stack(margins).amin(0))
    return frames[torch.cat(least).topk(count).indices]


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


# What plain PyTorch gives, in float32 on the CPU.


class Derivative(NamedTuple):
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
    """Only the rows at these places have frames. It sums over the ranks on the host."""
    rows, parameters = algorithm.normalised(minibatch, ranks.sum), trainable(network)
    each = [torch.column_stack(forward(network, frame[None])) for frame in frames]
    outputs = torch.zeros(len(rows.weight), each[0].shape[1])
    outputs = outputs.index_copy_(0, places, torch.cat(each).detach()).requires_grad_()
    found = algorithm.losses(outputs[:, :-1], outputs[:, -1], rows)
    (output_gradient,) = torch.autograd.grad(algorithm.objective(found, rows), outputs)

    gradient = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    squares, losses = torch.zeros(len(parameters)), torch.stack(found).detach()
    for own, own_gradient in zip(each, output_gradient[places], strict=True):
        ranks.check()
        parts = torch.autograd.grad(
            own, list(parameters.values()), own_gradient[None], materialize_grads=True
        )
        for total, part in zip(gradient.values(), parts, strict=True):
            total += part
        squares += torch.stack([part.norm() for part in parts]).square()
    for total in (*gradient.values(), squares):
        ranks.sum(total)
    return Derivative(losses, gradient, dict(zip(gradient, squares.sqrt().tolist(), strict=True)))


def optimise(
    state: EngineState, gradient: Weights, learning_rate: float, algorithm: Algorithm[Any]
) -> EngineState:
    """The state after clipping and one step of torch's own optimiser."""
    weights = {name: state.weights[name].clone() for name in gradient}
    for name, weight in weights.items():
        weight.grad = torch.empty_like(weight).copy_(gradient[name])
    optimiser = PlainOptimiser(algorithm.optimiser, weights, algorithm.config.max_grad_norm)
    optimiser.load(state.optimiser)
    optimiser.step(learning_rate)
    return EngineState(weights, optimiser.state())
