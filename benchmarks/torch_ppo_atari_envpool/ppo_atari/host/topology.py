"""Cores and NUMA nodes, and a fair division of the CPUs among processes."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Distances = Mapping[int, int]
"""The distance from one GPU to each NUMA node, as far as the system tells."""


@dataclass(frozen=True, order=True)
class Cpu:
    node: int
    core: int
    """The lowest id among the hyper-threads of its physical core."""
    id: int


def read_cpus(ids: Iterable[int], root: Path) -> list[Cpu]:
    system = root / "sys/devices/system"
    node_of = {}
    for folder in system.glob("node/node[0-9]*"):
        for cpu in read_kernel_list(folder / "cpulist"):
            node_of[cpu] = _node_number(folder)
    cpus = []
    for cpu in ids:
        threads = read_kernel_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        cpus.append(Cpu(node_of.get(cpu, 0), min(threads, default=cpu), cpu))
    return cpus


def distances_from(node: int | None, root: Path) -> Distances:
    if node is None:
        return {}
    folder = root / "sys/devices/system/node"
    nodes = sorted(_node_number(path) for path in folder.glob("node[0-9]*"))
    try:
        words = (folder / f"node{node}/distance").read_text().split()
        distances = [int(word) for word in words]
        return dict(zip(nodes, distances, strict=True))
    except (OSError, ValueError):
        return {node: 0}


def _node_number(folder: Path) -> int:
    return int(folder.name.removeprefix("node"))


def cut(cpus: Sequence[Cpu], gpus: Sequence[Distances]) -> list[list[int]]:
    """Return each GPU's share of the CPUs: equal, disjoint, of whole cores, and near to the GPU.

    With fewer CPUs than GPUs, each gets one CPU and they share.
    """
    threads_in_core = Counter(cpu.core for cpu in cpus)
    free = sorted(cpus, key=lambda cpu: (cpu.node, -threads_in_core[cpu.core], cpu))
    share_size = len(free) // len(gpus)
    if share_size == 0:
        return [[free[index % len(free)].id] for index in range(len(gpus))]

    # CPUs are given out in whole cores, if all cores are alike and a share can hold one.
    core_size = max(threads_in_core.values())
    cores_are_alike = min(threads_in_core.values()) == core_size
    unit = core_size if cores_are_alike and share_size >= core_size else 1
    share_size -= share_size % unit
    if share_size == 1:  # Nobody shares a core while another core is idle.
        free.sort(key=lambda cpu: cpu.id != cpu.core)

    shares: list[list[Cpu]] = [[] for _ in gpus]

    def fill(share: list[Cpu], offered: list[Cpu]) -> None:
        room = share_size - len(share)
        for cpu in offered[:room]:
            share.append(cpu)
            free.remove(cpu)

    # GPUs that are equally near to a node get equal parts of it, so that their rates compare.
    for node, claimants in _claims_on_nodes(gpus):
        fullest_first = sorted((shares[gpu] for gpu in claimants), key=len, reverse=True)
        for served, share in enumerate(fullest_first):
            on_node = [cpu for cpu in free if cpu.node == node]
            waiting = len(claimants) - served
            units_each = math.ceil(len(on_node) / unit / waiting)
            fill(share, on_node[: unit * units_each])
    for share in shares:
        fill(share, free)
    return [sorted(cpu.id for cpu in share) for share in shares]


def _claims_on_nodes(gpus: Sequence[Distances]) -> list[tuple[int, list[int]]]:
    """Return each node with the GPUs that are equally far from it, by increasing distance."""
    claimants: dict[tuple[int, int], list[int]] = {}
    for gpu, distances in enumerate(gpus):
        for node, distance in distances.items():
            claimants.setdefault((distance, node), []).append(gpu)
    return [(node, claimants[distance, node]) for distance, node in sorted(claimants)]


def read_kernel_list(path: Path) -> list[int]:
    """Read a list in the kernel's form, such as 0-3,8. It is empty if the system does not tell."""
    numbers: list[int] = []
    try:
        for span in path.read_text().strip().split(","):
            ends = span.split("-")
            numbers.extend(range(int(ends[0]), int(ends[-1]) + 1))
        return numbers
    except (OSError, ValueError):
        return []
