"""Ways to launch work: compiled, as CUDA graphs, or on two streams at once."""

import gc
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from ppo_atari.algorithms.base import Trajectory
from ppo_atari.config import RunConfig
from ppo_atari.engines.base import Overlap, RolloutTimes
from ppo_atari.errors import RunFailed
from ppo_atari.runtime.device import URGENT, DeviceSpan, synchronize
from ppo_atari.runtime.ranks import Ranks

T = TypeVar("T")

P = ParamSpec("P")
InPlaceStep = Callable[..., object]
"""Takes tensors, and leaves its results in tensors that outlive it."""

_WARMUP_CALLS = 3


def compiled_if_asked(function: Callable[P, T], config: RunConfig) -> Callable[P, T]:
    return torch.compile(function, fullgraph=True, dynamic=False) if config.compile else function


def prepared(
    step: InPlaceStep,
    example: Sequence[Tensor],
    changed: Sequence[Tensor],
    config: RunConfig,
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


# An update and a rollout at once on an accelerator, from one host thread.
#
# Each has a stream. The update's minibatches are launched between the rollout's steps, a few at a
# time: CUDA queues only about a thousand launches, and then blocks the host, and so the actor.


# One runs, and one is ready to follow it. Two of the ResNet's fit in the queue.
MINIBATCHES_IN_FLIGHT = 2

Play = Callable[[Callable[[], None]], tuple[Trajectory, RolloutTimes]]
"""It calls its argument between its steps."""


class Streams:
    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        self._device, self._ranks = device, ranks
        self._of_learner = torch.Stream(device)
        self._of_actor = torch.Stream(device, priority=URGENT)  # The emulators wait for it.

    def run(self, steps: Generator[None, None, Tensor], play: Play) -> Overlap:
        for stream in (self._of_learner, self._of_actor):
            stream.wait_stream(torch.accelerator.current_stream(self._device))
        update = _Update(steps, self._of_learner, self._device, self._ranks)
        try:
            update.launch_if_there_is_room()
            with self._of_actor:
                trajectory, times = play(update.launch_if_there_is_room)
            while update.losses is None:
                update.launch()
        finally:  # Also after a signal, so that nothing still uses memory that is let go.
            synchronize(self._device)
        return Overlap(update.losses, trajectory, times, sum(span.wait() for span in update.spans))


class _Update:
    def __init__(
        self,
        steps: Generator[None, None, Tensor],
        stream: torch.Stream,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self._steps, self._stream, self._device, self._ranks = steps, stream, device, ranks
        self.spans: list[DeviceSpan] = []
        self.losses: Tensor | None = None

    def launch_if_there_is_room(self) -> None:
        if self.losses is None and (
            len(self.spans) < MINIBATCHES_IN_FLIGHT or self.spans[-MINIBATCHES_IN_FLIGHT].is_over()
        ):
            self.launch()

    def launch(self) -> None:
        """The next minibatch."""
        self.spans.append(DeviceSpan(self._device))
        with self._stream, self.spans[-1]:
            try:
                next(self._steps)
            except StopIteration as end:
                self.losses = end.value
        if self.losses is not None:
            self._ranks.gather(None)  # After a vote, the ranks heed a signal during the rollout.
