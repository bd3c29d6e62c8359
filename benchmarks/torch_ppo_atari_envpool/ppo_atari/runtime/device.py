"""Choosing a device, and what differs between devices."""

import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ppo_atari.config import Config
from ppo_atari.errors import Refused
from ppo_atari.runtime.launch_protocol import LauncherInfo

URGENT = -1  # The priority of a stream whose kernels go ahead of an ordinary one's.
TORCH_ADVICE = (
    "install a torch built for this GPU and driver with PPO_ATARI_TORCH='VERSION INDEX_URL' "
    "make install, or pass --device cpu"
)


def choose(config: Config, launcher: LauncherInfo) -> torch.device:
    """Never falls back to the CPU when a GPU was asked for or assigned."""
    device = _find(config.asked_device, launcher)
    if config.cudagraphs and not has_graphs(device):
        raise Refused(f"--cudagraphs needs CUDA, and the device is {device}: drop it")
    return device


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _find(asked: str | None, launcher: LauncherInfo) -> torch.device:
    kind, _, index = (asked or "").partition(":")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if kind == "cpu" or (accelerator is None and not asked and not launcher.gpu_assigned):
        return torch.device("cpu")
    if kind and not _is_device_type(kind):
        raise Refused(f"--device {asked!r}: give a name such as cpu, cuda or cuda:1 (also on ROCm)")
    if accelerator is None or kind not in ("", accelerator.type):
        wanted = f"--device {asked} was given" if asked else "this process was assigned a GPU"
        found = f"only {accelerator.type}" if accelerator else "no accelerator"
        raise Refused(f"{wanted}, but torch {torch.__version__} sees {found}: {TORCH_ADVICE}")
    count = torch.accelerator.device_count()
    # Slurm can give each rank one GPU, which every rank then knows as number 0.
    own_gpu = launcher.world_size > 1 and count > 1
    number = int(index) if index else launcher.local_rank if own_gpu else 0
    if number >= count:
        raise Refused(
            f"--device {accelerator.type}:{number}: torch sees {count} device(s); "
            "give a lower number, or start fewer processes"
        )
    return torch.device(accelerator.type, number)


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
    """What is launched inside does not wait for earlier work, such as a stuck collective."""
    return torch.Stream(device) if is_accelerator(device) else nullcontext()


def pinned_buffer(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Host memory to and from which an accelerator copies without blocking."""
    return torch.zeros(shape, dtype=dtype, pin_memory=True)


class DeviceSpan:
    """Times the work that is launched inside `with`, on the accelerator's own clock."""

    def __init__(self, device: torch.device) -> None:
        self._start, self._end = (torch.Event(device, enable_timing=True) for _ in range(2))

    def __enter__(self) -> None:
        self._start.record()

    def __exit__(self, *_: object) -> None:
        self._end.record()

    def is_over(self) -> bool:
        return self._end.query()

    def wait(self) -> float:
        """Waits until that work is done, and returns its seconds."""
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000


def identity(device: torch.device) -> tuple[str, ...] | None:
    """What no other accelerator has, whatever number a process knows it by. None if unknown."""
    if not is_accelerator(device):
        return None
    properties = _properties(device)
    names = ("uuid", "pci_domain_id", "pci_bus_id", "pci_device_id")
    found = [str(getattr(properties, name)) for name in names if hasattr(properties, name)]
    return (platform.node(), *found) if found else None


def uuid_of(device: torch.device) -> str | None:
    uuid = getattr(_properties(device), "uuid", None) if is_accelerator(device) else None
    return None if uuid is None else str(uuid)


def free_memory(device: torch.device) -> int | None:
    """None where the device's memory is the host's."""
    if not is_accelerator(device) or device.type == "mps":
        return None
    if getattr(_properties(device), "is_integrated", False):
        return None  # Its driver would count the page cache as used.
    return int(torch.get_device_module(device).mem_get_info(device)[0])


def _properties(device: torch.device) -> Any:
    lookup = getattr(torch.get_device_module(device), "get_device_properties", None)
    return lookup(device) if lookup else None


def release_cached_memory(device: torch.device) -> None:
    if release := getattr(torch.get_device_module(device), "empty_cache", None):
        release()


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
