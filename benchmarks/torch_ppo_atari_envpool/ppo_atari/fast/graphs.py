"""torch.compile and CUDA graphs around a step, each checked against the eager step at start."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..config import Config
from ..errors import RunFailed

Step = Callable[..., tuple[Tensor, ...]]

_TOLERANCE = {"fp32": 0.01, "tf32": 0.05, "bf16": 0.2}
_WARMUP_CALLS = 3


def accelerate(
    name: str, step: Step, example: Sequence[Tensor], changed: Sequence[Tensor], config: Config
) -> Step:
    """`step` as the flags ask for it. It may change only `changed`, which is left as it was."""
    asked = " ".join(f"--{flag}" for flag in ("compile", "cudagraphs") if getattr(config, flag))
    if not asked:
        return step
    saved = [tensor.clone() for tensor in changed]

    def restore() -> None:
        for tensor, before in zip(changed, saved, strict=True):
            tensor.copy_(before)

    def effects(variant: Step) -> list[Tensor]:
        restore()
        outputs = [output for output in variant(*example) if output.is_floating_point()]
        return outputs + [now - before for now, before in zip(changed, saved, strict=True)]

    try:
        expected = effects(step)
        fast = _compiled(step, example) if config.compile else step
        fast = _Captured(fast, example) if config.cudagraphs else fast
        actual = effects(fast)
    finally:
        restore()
    for eager, other in zip(expected, actual, strict=True):
        error, size = float((other - eager).float().norm()), float(eager.float().norm())
        if not error <= _TOLERANCE[config.precision] * size + 1e-8:
            raise RunFailed(
                f"{asked} changes the result of the {name}: it is off by {error:.3g} on a size "
                f"of {size:.3g}. Run without {asked}, and report your torch version and device"
            )
    return fast


def _compiled(step: Step, example: Sequence[Tensor]) -> Step:
    from torch._dynamo.exc import TorchDynamoException

    compiled = torch.compile(step, fullgraph=True, dynamic=False)
    try:
        compiled(*example)  # A missing compiler shows only now.
    except TorchDynamoException as error:
        cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        raise RunFailed(
            f"--compile failed ({cause}): check that there is a C++ compiler, or run without it"
        ) from error
    return compiled


class _Captured:
    """A graph replays on fixed memory, so inputs are copied in and outputs are copied out."""

    def __init__(self, step: Step, example: Sequence[Tensor]) -> None:
        self._inputs = [tensor.clone() for tensor in example]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARMUP_CALLS):
                step(*self._inputs)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events, which a global capture would forbid.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._outputs = step(*self._inputs)

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed.copy_(given)
        self._graph.replay()
        return tuple(output.clone() for output in self._outputs)


def example_frames(shape: Sequence[int], device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, tuple(shape), dtype=torch.uint8, generator=generator).to(device)
