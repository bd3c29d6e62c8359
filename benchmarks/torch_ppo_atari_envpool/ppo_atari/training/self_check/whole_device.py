"""A check of every element that an accelerator computes for the network's layers.

A minibatch is filled with copies of a few rows, so the CPU's results for those are the right ones
for all. Each layer is checked by itself. No ReLU then stands between rounding and the result, so a
single wrong element shows. The passes are repeated, for a fault that comes and goes.

Nearly half of the copies get their output's gradient negated. With equal copies, a healthy kernel
that adds the weight gradient's partial sums in bfloat16 would round them all in one direction.
"""

import math
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ppo_atari.engines.base import Engine
from ppo_atari.networks.base import forward
from ppo_atari.runtime.device import synchronize
from ppo_atari.runtime.stopping import Check
from ppo_atari.runtime.torch_settings import deterministic_convolutions, repeats_its_bits
from ppo_atari.training.self_check.tolerances import TensorError

TOLERANCE = 0.25  # Of a typical element. bfloat16 rounds by under 0.03, and a lost run is over 1.
FEWEST_CALLS = 200  # Of backward convolutions, over all layers.
SECONDS = 1.0  # The passes go on for at least this long, over all layers.
_DISTINCT_ROWS = 3  # Odd, so that the copies fall on other places of a kernel's tiles.
_MOST_ELEMENTS = 2**26  # In a layer's input or output.
_FEWEST_UNITS = 16
_RESULTS = ("output", "input's gradient", "weight's gradient")


def deviation(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the largest difference, relative to a typical element, as a tensor on the device."""
    typical = expected.float().square().mean().sqrt()
    return (actual - expected).abs_().amax().float() / typical


class _TracedLayer(NamedTuple):
    """A layer's operation, and the shapes of its weight and of one row of input and output."""

    name: str
    apply: Callable[[Tensor, Tensor], Tensor]
    weight: torch.Size
    row: torch.Size
    output_row: torch.Size
    is_plain_convolution: bool


def errors_of_every_element(engine: Engine, check: Check) -> Iterator[TensorError]:
    """Yield the errors of each layer's output and gradients on the engine's device."""
    dtype = torch.bfloat16 if engine.config.precision == "bf16" else torch.float32
    layers = _distinct_layers(engine)
    convolutions = max(1, sum(len(layer.weight) == 4 for layer in layers))
    passes = math.ceil(FEWEST_CALLS / convolutions)
    with deterministic_convolutions():
        for layer in layers:
            elements_in_a_row = max(layer.row.numel(), layer.output_row.numel())
            rows = min(engine.algorithm.minibatch_rows, _MOST_ELEMENTS // elements_in_a_row)
            copies = max(2, math.ceil(rows / _DISTINCT_ROWS))
            trial = _LayerTrial(layer, engine.device, dtype)
            trial.run(copies, passes, SECONDS / len(layers), check)
            yield from trial.errors()


@torch.no_grad()
def _distinct_layers(engine: Engine) -> list[_TracedLayer]:
    """Return the convolutions and matrix products, once for each shape. The heads are too small."""
    architecture = engine.architecture
    network = architecture.with_weights(engine.state().weights)
    by_shapes: dict[tuple[torch.Size, ...], _TracedLayer] = {}

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        row = inputs[0].shape[1:]
        output_row = output.shape[1:]
        if inputs[0].dim() <= 1 or output_row.numel() < _FEWEST_UNITS:
            return
        apply: Callable[..., Tensor] = functional.linear
        is_plain_convolution = False
        if isinstance(layer, nn.Conv2d):
            apply = partial(
                functional.conv2d,
                stride=layer.stride,
                padding=layer.padding,
                dilation=layer.dilation,
                groups=layer.groups,
            )
            is_plain_convolution = layer.groups == 1
        shapes = (layer.get_parameter("weight").shape, row, output_row)
        by_shapes.setdefault(shapes, _TracedLayer(name, apply, *shapes, is_plain_convolution))

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if type(layer) in (nn.Conv2d, nn.Linear) and "weight" in layer._parameters:
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        forward(network, torch.zeros(1, *architecture.spaces.frame_shape))
    return list(by_shapes.values())


class _LayerTrial:
    """Repeats one layer's forward and backward pass on the device, and keeps the worst errors."""

    def __init__(self, layer: _TracedLayer, device: torch.device, dtype: torch.dtype) -> None:
        self._layer = layer
        self._device = device
        generator = torch.Generator().manual_seed(0)
        shapes = ((_DISTINCT_ROWS, *layer.row), layer.weight, (_DISTINCT_ROWS, *layer.output_row))
        # Every precision holds these exactly, so only the sums are rounded.
        given = [torch.randn(shape, generator=generator).bfloat16().float() for shape in shapes]
        self._expected = [result.to(device) for result in self._results(*given)]
        self._given = [tensor.to(device, dtype) for tensor in given]
        self._worst = torch.zeros(len(_RESULTS), device=device)
        self._changed = torch.zeros(len(_RESULTS), device=device)
        self._holds_to_bits = layer.is_plain_convolution and repeats_its_bits(device)

    def run(self, copies: int, passes: int, seconds: float, check: Check) -> None:
        """Run twice on all copies, and then make the passes on as many copies as fit the time."""
        full_passes = self._passes(copies)
        next(full_passes)  # It also picks the kernels.
        started = self._now()
        next(full_passes)
        share_that_fits = seconds / passes / (self._now() - started)
        further_passes = full_passes
        if share_that_fits < 1:
            further_passes = self._passes(max(2, int(copies * share_that_fits)))
        started = self._now()
        while passes > 0 or timeit.default_timer() - started < seconds:
            check()
            next(further_passes)
            passes -= 1
            synchronize(self._device)

    def errors(self) -> Iterator[TensorError]:
        deviations = self._worst.cpu().tolist()
        changes = self._changed.cpu().tolist()
        for result, worst, changed in zip(_RESULTS, deviations, changes, strict=True):
            name = f"{result} of {self._layer.name}"
            size = math.inf if math.isnan(worst) else worst
            yield TensorError(f"worst element of the {name}", size, TOLERANCE)
            if self._holds_to_bits:
                yield TensorError(f"repeated bits of the {name}", changed, 0)

    def _passes(self, copies: int) -> Iterator[None]:
        """Make a pass over so many copies of the rows at each `next`, and note its errors."""
        rows, weight, output_gradient = self._given
        signs = _mixed_signs(copies)
        surplus = float(signs.sum())
        signs = signs.to(self._device, output_gradient.dtype)
        rows = _stacked(rows, torch.ones_like(signs))
        output_gradient = _stacked(output_gradient, signs)
        if weight.dim() == 4:
            rows = rows.clone(memory_format=torch.channels_last)
            weight = weight.clone(memory_format=torch.channels_last)
            output_gradient = output_gradient.clone(memory_format=torch.channels_last)
        first_results = self._results(rows, weight, output_gradient)
        results = first_results
        while True:
            self._note_deviations(results, signs, surplus)
            pairs = zip(results, first_results, strict=True)
            self._changed += torch.stack([result.ne(first).any() for result, first in pairs])
            yield
            results = self._results(rows, weight, output_gradient)

    def _note_deviations(self, results: list[Tensor], signs: Tensor, surplus: float) -> None:
        """Undo the copies' signs, whose sum is `surplus`, and compare each copy with the CPU's."""
        output, input_gradient, weight_gradient = results
        by_copy = (len(signs), _DISTINCT_ROWS)
        input_gradient = input_gradient.unflatten(0, by_copy)
        actual = [
            output.unflatten(0, by_copy),
            input_gradient * signs.view(-1, *[1] * (input_gradient.dim() - 1)),
            weight_gradient.float() / surplus,
        ]
        deviations = list(map(deviation, actual, self._expected))
        self._worst = self._worst.maximum(torch.stack(deviations))

    @torch.enable_grad()
    def _results(self, rows: Tensor, weight: Tensor, output_gradient: Tensor) -> list[Tensor]:
        """Return the layer's output, and the gradients of its input and its weight."""
        leaves = (rows.detach().requires_grad_(), weight.detach().requires_grad_())
        output = self._layer.apply(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, output_gradient)]

    def _now(self) -> float:
        synchronize(self._device)
        return timeit.default_timer()


def _mixed_signs(copies: int) -> Tensor:
    """Return 1 or -1 for each copy, in random order. Their sum is about the root of their count."""
    negative = (copies - math.ceil(math.sqrt(copies))) // 2
    places = torch.randperm(copies, generator=torch.Generator().manual_seed(0))
    return torch.where(places < negative, -1.0, 1.0)


def _stacked(rows: Tensor, factors: Tensor) -> Tensor:
    """Return a copy of the rows for each factor, multiplied by it, one after the other."""
    return (factors.view(-1, *[1] * rows.dim()) * rows).flatten(0, 1)
