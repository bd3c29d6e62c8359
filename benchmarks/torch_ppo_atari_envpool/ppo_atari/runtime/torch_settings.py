"""torch's switches and modes: set for a run, whatever the caller had, and put back after it."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch

from ppo_atari.config import RunConfig
from ppo_atari.runtime import device as devices

MIOPEN_CHANNELS_LAST = "PYTORCH_MIOPEN_SUGGEST_NHWC"
MIOPEN_FOLDERS = ("MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR")

Switches = dict[tuple[Any, str], Any]
"""Values, by their owner and their name."""


@contextmanager
def torch_settings(config: RunConfig, device: torch.device, threads: int) -> Iterator[None]:
    """Set torch up for a run, and restore the caller's settings afterwards."""
    with ExitStack() as stack:
        stack.enter_context(_switched(_switches(config)))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.version.hip:
            stack.enter_context(_miopen_variables())
        if devices.is_nvidias(device):
            # Our backward pass starts with a matrix product. On autograd's new thread, torch then
            # sets the CUDA context itself, which is right, and warns that it had to.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*there was no current CUDA context")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)

        # The rest belongs to the calling thread.
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.accelerator.device_index(device.index))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for kind in {"cpu", device.type}:
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


class _OlderSwitches:
    """Inductor reads these up to torch 2.10. A getter raises if the newer switch disagrees."""

    @property
    def matmul_precision(self) -> str:
        with suppress(RuntimeError):
            return torch.get_float32_matmul_precision()
        return "highest"

    @matmul_precision.setter
    def matmul_precision(self, value: str) -> None:
        torch.set_float32_matmul_precision(value)

    @property
    def cudnn_allows_tf32(self) -> bool:
        with suppress(RuntimeError):
            return bool(torch.backends.cudnn.allow_tf32)
        return True

    @cudnn_allows_tf32.setter
    def cudnn_allows_tf32(self, value: bool) -> None:
        torch.backends.cudnn.allow_tf32 = value


_OLDER = _OlderSwitches()


def _switches(config: RunConfig) -> Switches:
    """Return a run's switches. The older ones come first, since setting them sets newer ones."""
    backends: Any = torch.backends
    # torch's own default is TF32 for convolutions, which fp32 must not get.
    is_tf32 = config.precision == "tf32"
    float32 = "tf32" if is_tf32 else "ieee"
    switches: Switches = {
        (_OLDER, "matmul_precision"): "high" if is_tf32 else "highest",
        (_OLDER, "cudnn_allows_tf32"): is_tf32,
        (backends.mkldnn.matmul, "fp32_precision"): "ieee",  # On a CPU tf32 is fp32.
        (backends.cuda.matmul, "fp32_precision"): float32,
        (backends.cudnn.conv, "fp32_precision"): float32,
        (backends.cudnn.rnn, "fp32_precision"): float32,
        (backends.cudnn, "deterministic"): config.torch_deterministic,
        # On ROCm this asks for MIOpen's exhaustive search, which can take minutes for one shape.
        # Without it MIOpen still picks its kernels, by a quick search.
        (backends.cudnn, "benchmark"): not (config.torch_deterministic or torch.version.hip),
    }
    if torch.xpu.is_available():
        switches[backends.mkldnn, "allow_tf32"] = is_tf32
    return switches


def _set(switches: Switches) -> None:
    for (owner, name), value in switches.items():
        setattr(owner, name, value)


@contextmanager
def _switched(switches: Switches) -> Iterator[None]:
    before = {(owner, name): getattr(owner, name) for owner, name in switches}
    try:
        _set(switches)
        yield
    finally:
        _set(before)


@contextmanager
def _miopen_variables() -> Iterator[None]:
    """Set the variables for ROCm's convolutions, except those that the user has set."""
    with ExitStack() as stack:
        # Without this, torch on ROCm transposes channels-last tensors around each convolution.
        if MIOPEN_CHANNELS_LAST not in os.environ:
            os.environ[MIOPEN_CHANNELS_LAST] = "1"
            stack.callback(os.environ.pop, MIOPEN_CHANNELS_LAST, None)
        # MIOpen tunes into one database in a shared home, which many processes would corrupt.
        for name in MIOPEN_FOLDERS:
            if name not in os.environ:
                os.environ[name] = _miopen_folder().name
                stack.callback(os.environ.pop, name, None)
        yield


@cache
def _miopen_folder() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that lasts as long as the process, since MIOpen reads its variables once."""
    return tempfile.TemporaryDirectory(prefix="ppo-atari-miopen-")


@contextmanager
def deterministic_convolutions() -> Iterator[None]:
    cudnn = torch.backends.cudnn
    with _switched({(cudnn, "deterministic"): True, (cudnn, "benchmark"): False}):
        yield


def repeats_its_bits(device: torch.device) -> bool:
    """Return whether deterministic convolutions repeat exactly. torch promises it only of cuDNN."""
    return devices.is_nvidias(device) and bool(torch.backends.cudnn.enabled)
