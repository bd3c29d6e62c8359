"""Makes the simulator torch's accelerator, through torch's hook for backends written in Python."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._device import _device_constructors
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ppo_atari.runtime import device as devices

from . import arithmetic, copies, graphs, streams
from .tensors import NAME, DeviceTensor, aten, uninitialised

MEMORY_BYTES = 80 << 30
_libraries = []  # Their kernels last as long as they do.


def install(uuids=("0", "1")):
    _setup_privateuseone_for_python_backend(NAME, _device_module(uuids))
    _register_factories()
    _register_autocast()
    # On CUDA autograd's thread takes the stream, and the capture, of the forward pass.
    torch.autograd.set_multithreading_enabled(False)
    # Any name but "gloo" makes the product treat the group as it does NCCL's.
    dist.Backend.default_device_backend_map[NAME] = "cpu:gloo"

    torch.Event, torch.Stream = streams.Event, streams.Stream
    _device_constructors()  # `with torch.device` must go on knowing the real factories.
    torch.zeros, torch.empty = map(copies.with_pin_memory, (torch.zeros, torch.empty))
    torch.accelerator.device_index = streams.on_device
    for module in (torch.accelerator, torch.cuda):
        module.current_stream, module.synchronize = streams.current_stream, streams.synchronize
    torch.cuda.Stream, torch.cuda.stream = streams.Stream, streams.on_stream
    torch.cuda.CUDAGraph, torch.cuda.graph = graphs.Graph, graphs.capture

    devices.has_graphs = lambda device: device.type == NAME


def _device_module(uuids):
    return SimpleNamespace(
        is_available=lambda: bool(uuids),
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        device_count=lambda: len(uuids),
        current_device=lambda: streams.thread.device,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        get_device_name=lambda device: "simulated accelerator",
        get_device_properties=lambda device: SimpleNamespace(uuid=uuids[streams.index_of(device)]),
        mem_get_info=lambda device: (MEMORY_BYTES, MEMORY_BYTES),
    )


def _register_factories():
    def empty(size, dtype=None, device=None, memory_format=None, **_):
        return uninitialised(torch.empty(size, dtype=dtype, memory_format=memory_format), device)

    def empty_strided(size, stride, dtype=None, device=None, **_):
        return uninitialised(torch.empty_strided(size, stride, dtype=dtype), device)

    def arange(end, dtype=None, device=None, **_):
        return DeviceTensor(torch.arange(end, dtype=dtype), device)

    library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    library.impl("empty.memory_format", empty)
    library.impl("empty_strided", empty_strided)
    library.impl("arange", arange)
    _libraries.append(library)


def _register_autocast():
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    products = torch.library.Library("aten", "IMPL", "AutocastPrivateUse1")
    for op in (aten.conv2d.default, aten.linear.default):
        products.impl(op, arithmetic.autocast_kernel(op, NAME))
    _libraries.extend([others, products])
