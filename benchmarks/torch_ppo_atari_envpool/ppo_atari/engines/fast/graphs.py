"""Launching a step with less overhead: compiled, or captured as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from ppo_atari.config import RunConfig
from ppo_atari.engines.base import EngineSpec
from ppo_atari.errors import RunFailed
from ppo_atari.util.text import first_line

T = TypeVar("T")

P = ParamSpec("P")
InPlaceStep = Callable[..., object]
"""Takes tensors, and leaves its results in tensors that outlive it."""

_WARMUP_CALLS = 3


def compiled_if_asked(function: Callable[P, T], config: RunConfig) -> Callable[P, T]:
    if not config.compile:
        return function
    return torch.compile(function, fullgraph=True, dynamic=False)


def prepared(
    step: InPlaceStep,
    example: Sequence[Tensor],
    changed: Sequence[Tensor],
    spec: EngineSpec,
    priority: int = 0,
) -> InPlaceStep:
    """Return the step, already compiled and captured if the run does that.

    Preparing runs it on `example`. The tensors in `changed` are restored afterwards.

    Graphs that run at once need two priorities, or they could share a stream's cuBLAS workspace.
    """
    if not (spec.config.compile or spec.uses_graphs):
        return step
    saved = [tensor.clone() for tensor in changed]
    if spec.config.compile:
        with _explained_compiler_errors():
            step(*example)
    if spec.uses_graphs:
        step = _Captured(step, example, priority)
    for tensor, before in zip(changed, saved, strict=True):
        tensor.copy_(before)
    return step


@contextmanager
def _explained_compiler_errors() -> Iterator[None]:
    from torch._dynamo.exc import TorchDynamoException

    try:
        yield
    except TorchDynamoException as error:
        inner_error = getattr(error, "inner_exception", error)
        cause = first_line(inner_error)
        advice = "run without it"
        if "compiler" in cause or "C++" in cause:
            advice = "install a C++ compiler and Python's headers, or run without it"
        raise RunFailed(f"--compile failed ({cause}): {advice}") from error


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection could destroy an earlier run's graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Captured:
    """A step as a CUDA graph. A graph replays on fixed memory, so the inputs are copied in."""

    def __init__(self, step: InPlaceStep, example: Sequence[Tensor], priority: int) -> None:
        self._inputs = [tensor.clone() for tensor in example]
        side = torch.cuda.Stream(priority=priority)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARMUP_CALLS):  # Kernels are picked, and workspaces made, only once.
                step(*self._inputs)
        self._graph = torch.cuda.CUDAGraph()
        # This synchronises the device first. NCCL's watchdog thread queries events, which a global
        # capture would forbid.
        capture = torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local")
        try:
            with _no_garbage_collection(), capture:
                step(*self._inputs)
        except RuntimeError as error:
            cause = first_line(error)
            raise RunFailed(
                f"a step could not be captured as a CUDA graph ({cause}): give --no-cudagraphs"
            ) from error

    def __call__(self, *inputs: Tensor) -> None:
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed.copy_(given)
        self._graph.replay()
