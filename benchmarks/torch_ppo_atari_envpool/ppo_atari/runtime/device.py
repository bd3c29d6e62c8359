"""Choosing a device, and what differs between devices."""

import platform
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import pynvml
import torch
from torch import Tensor

from ppo_atari.config import RunConfig
from ppo_atari.config.launch_protocol import MILABENCH, LauncherInfo
from ppo_atari.errors import Refused

URGENT = -1  # The priority of a stream whose kernels go ahead of an ordinary one's.
TORCH_ADVICE = (
    "install a torch built for this GPU and driver with PPO_ATARI_TORCH='VERSION INDEX_URL' "
    "make install, or pass --device cpu"
)


def choose(config: RunConfig, launcher: LauncherInfo) -> torch.device:
    """Return the run's device. It is never the CPU when a GPU was asked for or assigned."""
    device = _find(config.asked_device, launcher)
    if config.cudagraphs and not has_graphs(device):
        raise Refused(f"--cudagraphs needs CUDA, and the device is {device}: drop it")
    return device


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def could_have_graphs(asked: str | None) -> bool:
    """Tell whether the device that --device would choose on this machine has CUDA graphs."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return asked != "cpu" and accelerator is not None and has_graphs(accelerator)


def is_nvidias(device: torch.device) -> bool:
    """Tell NVIDIA's GPUs from AMD's, which torch also calls cuda."""
    return has_graphs(device) and not torch.version.hip


def _find(asked: str | None, launcher: LauncherInfo) -> torch.device:
    kind, _, index = (asked or "").partition(":")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_assigned = launcher.gpu_assigned or launcher.slurm_gpus
    if kind == "cpu" or (accelerator is None and not asked and not is_assigned):
        return torch.device("cpu")
    if kind and not _is_device_type(kind):
        raise Refused(f"--device {asked!r}: give a name such as cpu, cuda or cuda:1 (also on ROCm)")
    if accelerator is None or kind not in ("", accelerator.type):
        wanted = f"--device {asked} was given" if asked else "this process was assigned a GPU"
        seen = f"only {accelerator.type}" if accelerator else f"no accelerator{_cuda_versions()}"
        raise Refused(f"{wanted}, but torch {torch.__version__} sees {seen}: {TORCH_ADVICE}")
    count = torch.accelerator.device_count()
    if index:
        number = int(index)
    else:
        _refuse_part_of_a_node(launcher, count)
        number = _assigned_number(launcher, count)
    if number >= count:
        raise Refused(
            f"--device {accelerator.type}:{number}: torch sees {count} device(s); "
            "give a lower number, or start fewer processes"
        )
    return torch.device(accelerator.type, number)


def _assigned_number(launcher: LauncherInfo, count: int) -> int:
    if launcher.world_size > 1:  # Slurm can give each rank one GPU, which all then know as 0.
        return launcher.local_rank if count > 1 else 0
    return 0 if launcher.gpu_assigned else launcher.local_index


def _refuse_part_of_a_node(launcher: LauncherInfo, count: int) -> None:
    """Refuse to measure only some of a node's GPUs, since the rate would stand for all of them."""
    usable = launcher.listed_gpus or count
    if usable < launcher.slurm_gpus:
        who = "voir lists" if launcher.listed_gpus else "torch sees"
        raise Refused(
            f"Slurm assigned {launcher.slurm_gpus} GPUs, but {who} only {usable}: check the "
            "node's GPUs and driver, or choose with CUDA_VISIBLE_DEVICES or --device"
        )
    if launcher.listed_gpus == 0 and count > 1:
        advice = f"give --processes {count}"
        if launcher.name == MILABENCH:
            advice = (
                "install the GPUs' monitoring library in milabench's own environment (for NVIDIA, "
                f"`pip install nvidia-ml-py`), or run `ppo-atari bench --processes {count}`"
            )
        raise Refused(
            f"torch sees {count} GPUs, but voir lists none, so only one would be measured: {advice}"
        )


def _cuda_versions() -> str:
    """Name torch's CUDA version and the driver's. To torch, too old a driver looks like no GPU."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            driver = pynvml.nvmlSystemGetDriverVersion()
            major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
        finally:
            pynvml.nvmlShutdown()
        built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        return f" (it is built {built}, and driver {driver} supports CUDA up to {major}.{minor})"
    return ""


def _is_device_type(kind: str) -> bool:
    try:
        torch.device(kind)
    except RuntimeError:
        return False
    return True


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def synchronize(device: torch.device) -> None:
    if is_accelerator(device):
        torch.accelerator.synchronize(device)


def beside_other_work(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context whose work does not wait for earlier work, such as a stuck collective."""
    return torch.Stream(device) if is_accelerator(device) else nullcontext()


def pinned_buffer(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return host memory to and from which an accelerator copies without blocking."""
    return torch.zeros(shape, dtype=dtype, pin_memory=True)


class DeviceSpan:
    """Times the work that is launched inside `with`, on the accelerator's own clock."""

    def __init__(self, device: torch.device) -> None:
        self._start = torch.Event(device, enable_timing=True)
        self._end = torch.Event(device, enable_timing=True)

    def __enter__(self) -> None:
        self._start.record()

    def __exit__(self, *_: object) -> None:
        self._end.record()

    def is_over(self) -> bool:
        return self._end.query()

    def wait(self) -> float:
        """Wait until the work is done, and return its seconds."""
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000


def identity(device: torch.device) -> tuple[str, ...] | None:
    """Return the host and the ids that tell this accelerator from all others, if it has any."""
    if not is_accelerator(device):
        return None
    properties = _properties(device)
    names = ("uuid", "pci_domain_id", "pci_bus_id", "pci_device_id")
    ids = [str(getattr(properties, name)) for name in names if hasattr(properties, name)]
    if not ids:
        return None
    return (platform.node(), *ids)


def uuid_of(device: torch.device) -> str | None:
    if not is_accelerator(device):
        return None
    uuid = getattr(_properties(device), "uuid", None)
    return None if uuid is None else str(uuid)


def free_memory(device: torch.device) -> int | None:
    """Return the device's free bytes, or None where its memory is the host's."""
    if not is_accelerator(device) or device.type == "mps":
        return None
    if getattr(_properties(device), "is_integrated", False):
        return None  # Its driver would count the page cache as used.
    free_bytes, _ = torch.get_device_module(device).mem_get_info(device)
    return int(free_bytes)


def _properties(device: torch.device) -> Any:
    lookup = getattr(torch.get_device_module(device), "get_device_properties", None)
    return lookup(device) if lookup else None


def convolution_precision(device: torch.device, asked: str) -> str:
    """Return what convolutions run in. A CPU, MIOpen and GPUs before Ampere have no tf32."""
    if asked != "tf32":
        return asked
    is_before_ampere = device.type == "cuda" and _properties(device).major < 8
    lacks_tf32 = not is_accelerator(device) or torch.version.hip or is_before_ampere
    return "fp32" if lacks_tf32 else "tf32"


def release_cached_memory(device: torch.device) -> None:
    empty_cache = getattr(torch.get_device_module(device), "empty_cache", None)
    if empty_cache:
        empty_cache()


def name_of(device: torch.device) -> str | None:
    if not is_accelerator(device):
        return None
    lookup = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(lookup(device)) if lookup else device.type


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # The CPU allocator and oneDNN raise a plain RuntimeError.
    signs = ("can't allocate memory", "out of memory", "bad_alloc")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
