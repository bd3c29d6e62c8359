"""Cores, NUMA nodes and GPUs, and a fair cut of the CPUs among processes."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class Cpu:
    node: int
    core: int
    """The lowest id among the hyper-threads of its physical core."""
    id: int


def read_cpus(ids: Iterable[int], root: Path) -> list[Cpu]:
    system = root / "sys/devices/system"
    node_of = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in _read_list(folder / "cpulist")
    }
    cpus = []
    for cpu in ids:
        threads = _read_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        cpus.append(Cpu(node_of.get(cpu, 0), min(threads, default=cpu), cpu))
    return cpus


def cut(cpus: Sequence[Cpu], gpu_nodes: Sequence[int | None]) -> list[list[int]]:
    """One slice for each GPU: equal, disjoint, of whole cores and on the GPU's node if possible.

    With fewer CPUs than GPUs, each gets one CPU and they share.
    """
    threads = Counter(cpu.core for cpu in cpus)
    free = sorted(cpus, key=lambda cpu: (cpu.node, -threads[cpu.core], cpu))
    size = len(free) // len(gpu_nodes)
    if size == 0:
        return [[free[index % len(free)].id] for index in range(len(gpu_nodes))]
    width = max(threads.values())
    if size > width and min(threads.values()) == width:
        size -= size % width
    elif size == 1:  # Nobody shares a core while another core is idle.
        free.sort(key=lambda cpu: cpu.id != cpu.core)

    slices: list[list[Cpu]] = [[] for _ in gpu_nodes]
    for only_near in (True, False):
        for taken, node in zip(slices, gpu_nodes, strict=True):
            wanted = [cpu for cpu in free if cpu.node == node or not only_near]
            taken += wanted[: size - len(taken)]
            free = [cpu for cpu in free if cpu not in taken]
    return [sorted(cpu.id for cpu in taken) for taken in slices]


def gpu_node(device: str, root: Path) -> int | None:
    """The NUMA node of a GPU, given by the number that its driver's tools show."""
    folder = _nvidia_folder(device, root) or _render_folder(device, root)
    if folder is None:
        return None
    return next(iter(_read_list(folder / "numa_node")), None)  # An unknown node is written -1.


def _nvidia_folder(device: str, root: Path) -> Path | None:
    # NVML sees all of the job's GPUs, where CUDA sees only this process's.
    import pynvml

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
    if device.isdecimal() and int(device) < len(names):
        return root / "sys/class/drm" / names[int(device)] / "device"
    return None


def _read_list(path: Path) -> list[int]:
    """A list in the kernel's form, such as 0-3,8. Empty if the system doesn't tell."""
    try:
        spans = [part.split("-") for part in path.read_text().strip().split(",")]
        return [index for span in spans for index in range(int(span[0]), int(span[-1]) + 1)]
    except (OSError, ValueError):
        return []
