"""An accelerator whose kernels cost nothing, so that only the host's time is left.

It is torch's meta device, which has shapes and no memory. Python, the modules and torch's
dispatcher run as they do on a GPU. Installing it cannot be undone.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, _meta_registrations
from torch.utils._pytree import tree_map_only

DEVICE = torch.device("meta")

_STAND_INS = (
    *("Event", "Stream", "accelerator.synchronize", "accelerator.current_stream"),
    *("cuda.Stream", "cuda.current_stream", "cuda.CUDAGraph"),
)
_library = torch.library.Library("aten", "IMPL", "Meta")
# torch has no meta kernel in C++ for these.
_WITHOUT_KERNELS = (
    *("convolution", "convolution_backward", "index_select"),
    *("where.self", "abs", "dot"),
)


class _Idle:
    """An event, a stream or a graph, with nothing to do and nothing to wait for."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def elapsed_time(self, *_: object) -> float:
        return 0.0

    record = synchronize = wait_stream = replay = __enter__ = __exit__ = elapsed_time


def install() -> None:
    # These meta kernels, written in Python, make a forward pass take 7 ms.
    _meta_registrations._meta_lib_dont_use_me_use_register_meta._destroy()
    with warnings.catch_warnings(action="ignore"):
        for name in _WITHOUT_KERNELS:
            _library.impl(name, _learning_its_shapes(name))
        _library.impl("relu", lambda maps: maps.detach())
        _library.impl("logical_and.out", lambda *_, out: out)
        _library.impl("abs_", lambda tensor: tensor)
        _library.impl("copy_", lambda target, *_, **__: target)
    for name in _STAND_INS:
        patch(f"torch.{name}", _Idle).start()
    for name in ("stream", "graph"):
        patch(f"torch.cuda.{name}", lambda *_, **__: nullcontext()).start()
    zeros = torch.zeros
    patch("torch.zeros", lambda *size, pin_memory=False, **kind: zeros(*size, **kind)).start()


def _learning_its_shapes(name: str) -> Callable[..., Any]:
    """A kernel whose first call with each set of shapes runs on the CPU."""
    packet, _, overload = name.partition(".")
    op, results = getattr(getattr(torch.ops.aten, packet), overload or "default"), {}

    def kernel(*arguments: Any) -> Any:
        shapes = tuple(value.shape for value in arguments if isinstance(value, Tensor))
        if shapes not in results:
            on_cpu = tree_map_only(Tensor, partial(torch.zeros_like, device="cpu"), arguments)
            results[shapes] = tree_map_only(Tensor, lambda tensor: tensor.to(DEVICE), op(*on_cpu))
        result = results[shapes]
        if isinstance(result, Tensor):
            return result.detach()
        return tuple(None if tensor is None else tensor.detach() for tensor in result)

    return kernel
