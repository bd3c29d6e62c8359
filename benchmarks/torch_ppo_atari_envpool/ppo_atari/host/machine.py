"""The facts about hardware and software that are stored with a result, and the CPUs' layout."""

import importlib.metadata
import math
import os
import platform
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ppo_atari.results.records import Machine
from ppo_atari.version import __version__

TUNING_VARIABLES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "ONEDNN_", "DNNL_", "ATEN_", "MALLOC_", "MILABENCH_CPU_"),
    *("CUDA_", "CUBLAS_", "CUDNN_", "NVIDIA_TF32_", "NCCL_", "GLOO_", "HIP_", "HSA_", "MIOPEN_"),
    *("TORCH_", "PYTORCH_"),
)


def host_name() -> str:
    """Under Slurm, the name by which Slurm knows this node."""
    return os.environ.get("SLURMD_NODENAME") or platform.node()


def describe_machine(accelerator: str | None = None) -> Machine:
    return Machine(
        hostname=host_name(),
        cpu=_cpu_model(),
        architecture=platform.machine(),
        logical_cpus=os.cpu_count(),
        physical_cores=psutil.cpu_count(logical=False),
        memory_bytes=psutil.virtual_memory().total,
        kernel=platform.release(),
        accelerator=accelerator,
    )


def installed_versions() -> dict[str, str]:
    found = {"ppo_atari": __version__, "python": platform.python_version()}
    for name in ("torch", "envpool", "numpy", "voir"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = "unknown"
    return found


def slurm_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def variables_to_store(names: Iterable[str]) -> dict[str, str | None]:
    """With a value only for those that tune a library. Any other may be a secret."""
    return {
        name: os.environ.get(name) if name.startswith(TUNING_VARIABLES) else None for name in names
    }


def _cpu_model() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


# Cores and NUMA nodes, and a fair cut of the CPUs among processes.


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
