"""The GPUs that may be used, and their NUMA nodes."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pynvml

from ppo_atari.config.launch_protocol import HIP_VARIABLES
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.topology import read_kernel_list


def list_gpus() -> tuple[str, list[dict[str, Any]]]:
    """Return the GPUs' architecture, such as cuda, and voir's facts about each GPU."""
    from voir.instruments.gpu import get_gpu_info

    try:
        info = get_gpu_info(os.environ.get("MILABENCH_GPU_ARCH"))
    except Exception as error:  # voir raises a plain one if it finds two vendors.
        raise RunFailed(f"the GPUs cannot be listed: {error}") from error
    gpus = [gpu for gpu in info["gpus"].values() if not _is_hidden(gpu)]
    if info["arch"] == "rocm":
        gpus = _chosen_for_hip(gpus)
    return info["arch"], gpus


def _is_hidden(gpu: dict[str, Any]) -> bool:
    """torch takes an empty variable to mean no GPU, where voir takes it to mean all of them."""
    variable = gpu.get("selection_variable") or ""
    return os.environ.get(variable) == ""


def _chosen_for_hip(gpus: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Apply HIP's variable, which counts among the GPUs that ROCr's variable leaves visible.

    voir reads only ROCr's.
    """
    settings = [os.environ[name] for name in HIP_VARIABLES if name in os.environ]
    if not settings:
        return gpus
    setting = settings[0]
    if setting == os.environ.get("ROCR_VISIBLE_DEVICES"):  # Slurm sets both.
        return gpus
    chosen = []
    for entry in setting.split(","):
        index = entry.strip()
        if index in ("", "-1"):
            continue
        if not index.isdecimal() or int(index) >= len(gpus):
            raise Refused(f"HIP is told to use GPUs {setting}: give numbers below {len(gpus)}")
        chosen.append(gpus[int(index)])
    return chosen


def gpu_node(device: str, root: Path) -> int | None:
    """Return the NUMA node of a GPU. `device` is the number that its driver's tools show."""
    folder = _nvidia_folder(device, root) or _render_folder(device, root)
    if folder is None:
        return None
    nodes = read_kernel_list(folder / "numa_node")  # An unknown node is -1, which reads as none.
    return nodes[0] if nodes else None


def _nvidia_folder(device: str, root: Path) -> Path | None:
    # NVML sees all of the job's GPUs, where CUDA sees only this process's.
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            if device.isdecimal():
                handle = pynvml.nvmlDeviceGetHandleByIndex(int(device))
            else:
                handle = pynvml.nvmlDeviceGetHandleByUUID(device)
            address = pynvml.nvmlDeviceGetPciInfo(handle).busId
        finally:
            pynvml.nvmlShutdown()
        short_address = address[-len("0000:00:00.0") :]  # NVML's domain has eight digits.
        return root / "sys/bus/pci/devices" / short_address.lower()
    return None


def _render_folder(device: str, root: Path) -> Path | None:
    """AMD's and Intel's GPUs are numbered in the order of the render nodes that can be seen."""
    names = sorted(node.name for node in root.glob("dev/dri/renderD*"))
    amd_names = [name for name in _amd_render_nodes(root) if name in names]
    if amd_names:
        names = amd_names
    if device.isdecimal() and int(device) < len(names):
        return root / "sys/class/drm" / names[int(device)] / "device"
    return None


def _amd_render_nodes(root: Path) -> Iterator[str]:
    """An MI300 has eight render nodes. The kernel's compute driver names those that are GPUs."""
    folders = root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
    for folder in sorted(folders, key=lambda folder: int(folder.name)):
        with contextlib.suppress(OSError):  # Another job's GPU cannot be read.
            properties = (folder / "properties").read_text()
            minor = re.search(r"(?m)^drm_render_minor ([1-9]\d*)", properties)
            if minor:
                yield f"renderD{minor[1]}"
