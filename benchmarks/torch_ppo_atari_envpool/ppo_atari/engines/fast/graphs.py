"""torch.compile and CUDA graphs around a step. The self-check holds them to plain PyTorch."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from ppo_atari.config import Config
from ppo_atari.errors import RunFailed

P = ParamSpec("P")
T = TypeVar("T")
InPlaceStep = Callable[..., object]
"""Takes tensors, and leaves its results in tensors that outlive it."""

_WARMUP_CALLS = 3


def compiled_if_asked(function: Callable[P, T], config: Config) -> Callable[P, T]:
    return torch.compile(function, fullgraph=True, dynamic=False) if config.compile else function


def prepared(
    step: InPlaceStep,
    example: Sequence[Tensor],
    changed: Sequence[Tensor],
    config: Config,
    priority: int = 0,
) -> InPlaceStep:
    """`step`, with its compiling done, and captured if asked. `changed` is left as it was.

    Graphs that run at once need two priorities, or they could share a stream's cuBLAS workspace.
    """
    if not (config.compile or config.cudagraphs):
        return step
    saved = [tensor.clone() for tensor in changed]
    if config.compile:
        with _explained_compiler_errors():
            step(*example)
    step = _Captured(step, example, priority) if config.cudagraphs else step
    for tensor, before in zip(changed, saved, strict=True):
        tensor.copy_(before)
    return step


@contextmanager
def _explained_compiler_errors() -> Iterator[None]:
    from torch._dynamo.exc import TorchDynamoException

    try:
        yield
    except TorchDynamoException as error:
        cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        needs_tools = "compiler" in cause or "C++" in cause
        advice = "install a C++ compiler and Python's headers, or " if needs_tools else ""
        raise RunFailed(f"--compile failed ({cause}): {advice}run without it") from error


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
    """A graph replays on fixed memory, so the inputs are copied in."""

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
        with _no_garbage_collection(), capture:
            step(*self._inputs)

    def __call__(self, *inputs: Tensor) -> None:
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed.copy_(given)
        self._graph.replay()
