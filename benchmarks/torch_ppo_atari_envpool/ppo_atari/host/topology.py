"""Cores and NUMA nodes, and a fair division of the CPUs among processes."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Distances = Mapping[int, int]
"""From one GPU to each NUMA node, as far as the system tells."""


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
        for cpu in read_kernel_list(folder / "cpulist")
    }
    cpus = []
    for cpu in ids:
        threads = read_kernel_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        cpus.append(Cpu(node_of.get(cpu, 0), min(threads, default=cpu), cpu))
    return cpus


def distances_from(node: int | None, root: Path) -> Distances:
    if node is None:
        return {}
    folder = root / "sys/devices/system/node"
    nodes = sorted(int(one.name.removeprefix("node")) for one in folder.glob("node[0-9]*"))
    try:
        return dict(
            zip(nodes, map(int, (folder / f"node{node}/distance").read_text().split()), strict=True)
        )
    except (OSError, ValueError):
        return {node: 0}


def cut(cpus: Sequence[Cpu], gpus: Sequence[Distances]) -> list[list[int]]:
    """One slice for each GPU: equal, disjoint, of whole cores and as near to the GPU as possible.

    With fewer CPUs than GPUs, each gets one CPU and they share.
    """
    threads = Counter(cpu.core for cpu in cpus)
    free = sorted(cpus, key=lambda cpu: (cpu.node, -threads[cpu.core], cpu))
    size = len(free) // len(gpus)
    if size == 0:
        return [[free[index % len(free)].id] for index in range(len(gpus))]
    width = max(threads.values())
    unit = width if size >= width and min(threads.values()) == width else 1
    size -= size % unit
    if size == 1:  # Nobody shares a core while another core is idle.
        free.sort(key=lambda cpu: cpu.id != cpu.core)

    slices: list[list[Cpu]] = [[] for _ in gpus]

    def give(taken: list[Cpu], offered: list[Cpu]) -> None:
        for cpu in offered[: size - len(taken)]:
            taken.append(cpu)
            free.remove(cpu)

    # GPUs that are equally near to a node get equal parts of it, so that their rates compare.
    for distance, node in sorted({(far, node) for gpu in gpus for node, far in gpu.items()}):
        claims = [own for own, gpu in zip(slices, gpus, strict=True) if gpu.get(node) == distance]
        for served, taken in enumerate(sorted(claims, key=len, reverse=True)):
            on_node = [cpu for cpu in free if cpu.node == node]
            give(taken, on_node[: unit * math.ceil(len(on_node) / unit / (len(claims) - served))])
    for taken in slices:
        give(taken, free)
    return [sorted(cpu.id for cpu in taken) for taken in slices]


def read_kernel_list(path: Path) -> list[int]:
    """A list in the kernel's form, such as 0-3,8. Empty if the system doesn't tell."""
    try:
        spans = [part.split("-") for part in path.read_text().strip().split(",")]
        return [index for span in spans for index in range(int(span[0]), int(span[-1]) + 1)]
    except (OSError, ValueError):
        return []
