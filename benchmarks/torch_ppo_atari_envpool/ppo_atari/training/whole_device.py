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

TOLERANCE = 0.25  # Of a typical element. bfloat16 rounds by under 0.03, and a lost run is over 1.
FEWEST_CALLS, SECONDS = 200, 1.0  # Of backward convolutions; and for further passes.
_DISTINCT_ROWS = 3  # Odd, so that the copies fall on other places of a kernel's tiles.
_MOST_ELEMENTS, _FEWEST_UNITS = 2**26, 16
_RESULTS = ("output", "input's gradient", "weight's gradient")


def deviation(actual: Tensor, expected: Tensor) -> Tensor:
    """The largest difference, over the size of a typical element. It stays on the device."""
    typical = expected.float().square().mean().sqrt()
    return (actual - expected).abs_().amax().float() / typical


class _Layer(NamedTuple):
    name: str
    apply: Callable[[Tensor, Tensor], Tensor]
    weight: torch.Size
    row: torch.Size
    output_row: torch.Size
    is_plain_convolution: bool


def errors_of_every_element(engine: Engine, check: Check) -> Iterator[tuple[str, float, float]]:
    """Each with its name and its tolerance."""
    dtype = torch.bfloat16 if engine.config.precision == "bf16" else torch.float32
    layers = _distinct_layers(engine)
    convolutions = max(1, sum(len(layer.weight) == 4 for layer in layers))
    with deterministic_convolutions():
        for layer in layers:
            largest = max(layer.row.numel(), layer.output_row.numel())
            rows = min(engine.algorithm.minibatch_rows, _MOST_ELEMENTS // largest)
            trial = _Trial(layer, engine.device, dtype)
            passes = math.ceil(FEWEST_CALLS / convolutions)
            trial.run(
                max(2, math.ceil(rows / _DISTINCT_ROWS)), passes, SECONDS / len(layers), check
            )
            yield from trial.errors()


@torch.no_grad()
def _distinct_layers(engine: Engine) -> list[_Layer]:
    """The convolutions and matrix products, once for each shape. The heads are too small."""
    architecture, found = engine.architecture, {}
    network = architecture.with_weights(engine.state().weights)

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        apply: Callable[..., Tensor] = functional.linear
        if isinstance(layer, nn.Conv2d):
            settings = ("stride", "padding", "dilation", "groups")
            apply = partial(functional.conv2d, **{x: getattr(layer, x) for x in settings})
        shapes = layer.get_parameter("weight").shape, inputs[0].shape[1:], output.shape[1:]
        if inputs[0].dim() > 1 and shapes[2].numel() >= _FEWEST_UNITS and shapes not in found:
            found[shapes] = _Layer(name, apply, *shapes, getattr(layer, "groups", 0) == 1)

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if type(layer) in (nn.Conv2d, nn.Linear) and "weight" in layer._parameters:
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        forward(network, torch.zeros(1, *architecture.spaces.frame_shape))
    return list(found.values())


class _Trial:
    def __init__(self, layer: _Layer, device: torch.device, dtype: torch.dtype) -> None:
        self._layer, self._device = layer, device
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
        """Once on all rows, and then so many passes, on as many rows as fit the time."""
        once = self._passes(copies)
        next(once)  # It also picks the kernels.
        started = self._now()
        next(once)
        fitting = seconds / passes / (self._now() - started)
        again = once if fitting >= 1 else self._passes(max(2, int(copies * fitting)))
        started = self._now()
        while passes > 0 or timeit.default_timer() - started < seconds:
            check()
            next(again)
            passes -= 1
            synchronize(self._device)

    def errors(self) -> Iterator[tuple[str, float, float]]:
        found = zip(_RESULTS, self._worst.cpu().tolist(), self._changed.cpu().tolist(), strict=True)
        for result, worst, changed in found:
            name = f"{result} of {self._layer.name}"
            yield f"worst element of the {name}", worst if worst < math.inf else math.inf, TOLERANCE
            if self._holds_to_bits:
                yield f"repeated bits of the {name}", changed, 0

    def _passes(self, copies: int) -> Iterator[None]:
        rows, weight, pull = self._given
        signs = _mixed_signs(copies)
        surplus = float(signs.sum())
        signs = signs.to(self._device, pull.dtype)
        rows = _stacked(rows, torch.ones_like(signs))
        pull = _stacked(pull, signs)
        if weight.dim() == 4:
            rows, weight, pull = (
                x.clone(memory_format=torch.channels_last) for x in (rows, weight, pull)
            )
        first = results = self._results(rows, weight, pull)
        while True:
            output, input_gradient, weight_gradient = results
            by_copy = (copies, _DISTINCT_ROWS)
            input_gradient = input_gradient.unflatten(0, by_copy)
            actual = [
                output.unflatten(0, by_copy),
                input_gradient * signs.view(-1, *[1] * (input_gradient.dim() - 1)),
                weight_gradient.float() / surplus,
            ]
            self._worst = self._worst.maximum(
                torch.stack([*map(deviation, actual, self._expected)])
            )
            self._changed += torch.stack(
                [x.ne(y).any() for x, y in zip(results, first, strict=True)]
            )
            yield
            results = self._results(rows, weight, pull)

    @torch.enable_grad()
    def _results(self, rows: Tensor, weight: Tensor, pull: Tensor) -> list[Tensor]:
        leaves = rows.detach().requires_grad_(), weight.detach().requires_grad_()
        output = self._layer.apply(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, pull)]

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
