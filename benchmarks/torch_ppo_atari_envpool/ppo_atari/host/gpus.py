"""The GPUs that may be used, and their NUMA nodes."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pynvml

from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.topology import read_kernel_list
from ppo_atari.launch.protocol import HIP_VARIABLES


def list_gpus() -> tuple[str, list[dict[str, Any]]]:
    """Their architecture, such as cuda, and voir's facts on each."""
    from voir.instruments.gpu import get_gpu_info

    try:
        info = get_gpu_info(os.environ.get("MILABENCH_GPU_ARCH"))
    except Exception as error:  # voir raises a plain one if it finds two vendors.
        raise RunFailed(f"the GPUs cannot be listed: {error}") from error
    gpus = list(info["gpus"].values())
    # torch takes an empty variable to mean no GPU, where voir takes it to mean all of them.
    gpus = [gpu for gpu in gpus if os.environ.get(gpu.get("selection_variable") or "") != ""]
    return info["arch"], _chosen_for_hip(gpus) if info["arch"] == "rocm" else gpus


def _chosen_for_hip(gpus: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """voir reads only ROCr's variable. HIP's then counts among the GPUs which that one leaves."""
    chosen = next((os.environ[name] for name in HIP_VARIABLES if name in os.environ), None)
    if chosen is None or chosen == os.environ.get("ROCR_VISIBLE_DEVICES"):  # Slurm sets both.
        return gpus
    places = [place.strip() for place in chosen.split(",") if place.strip() not in ("", "-1")]
    if not all(place.isdecimal() and int(place) < len(gpus) for place in places):
        raise Refused(f"HIP is told to use GPUs {chosen}: give numbers below {len(gpus)}")
    return [gpus[int(place)] for place in places]


def gpu_node(device: str, root: Path) -> int | None:
    """The NUMA node of a GPU, given by the number that its driver's tools show."""
    folder = _nvidia_folder(device, root) or _render_folder(device, root)
    if folder is None:
        return None
    return next(
        iter(read_kernel_list(folder / "numa_node")), None
    )  # An unknown node is written -1.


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
        return root / "sys/bus/pci/devices" / address[-len("0000:00:00.0") :].lower()
    return None


def _render_folder(device: str, root: Path) -> Path | None:
    """AMD's and Intel's GPUs are numbered in the order of the render nodes that can be seen."""
    names = sorted(node.name for node in root.glob("dev/dri/renderD*"))
    names = [name for name in _amd_render_nodes(root) if name in names] or names
    if device.isdecimal() and int(device) < len(names):
        return root / "sys/class/drm" / names[int(device)] / "device"
    return None


def _amd_render_nodes(root: Path) -> Iterator[str]:
    """An MI300 has eight render nodes. The kernel's compute driver names those that are GPUs."""
    folders = root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
    for folder in sorted(folders, key=lambda folder: int(folder.name)):
        with contextlib.suppress(OSError):  # Another job's GPU cannot be read.
            if minor := re.search(
                r"(?m)^drm_render_minor ([1-9]\d*)", (folder / "properties").read_text()
            ):
                yield f"renderD{minor[1]}"
