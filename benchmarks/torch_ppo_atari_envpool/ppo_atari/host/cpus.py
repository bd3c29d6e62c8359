"""Affinity, cgroup quota and Slurm allocation, to one CPU budget for this process."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ppo_atari.host import limits
from ppo_atari.host.gpus import gpu_node
from ppo_atari.host.topology import cut, distances_from, read_cpus
from ppo_atari.util.slurm_variables import node_count, step_kind, tasks_on_node

log = logging.getLogger(__name__)

TOTAL_VARIABLE, RESERVED_VARIABLE = "MILABENCH_CPU_TOTAL_COUNT", "MILABENCH_CPU_RESERVED_CORES"


@dataclass(frozen=True)
class CpuBudget:
    count: int
    source: str
    """affinity, cgroup, slurm, MILABENCH_CPU_TOTAL_COUNT or --cpus."""
    reason: str
    cpus: list[int]
    """The CPUs that this process may run on. A quota can make the budget smaller than this."""
    shared: bool
    """Whether there are more processes than CPUs."""


def find_budget(
    asked: int | None = None,
    devices: Sequence[str] = (),
    index: int = 0,
    *,
    mask: Iterable[int] | None = None,
    environ: Mapping[str, str] = os.environ,
    root: Path = limits.SYSTEM_ROOT,
) -> CpuBudget:
    """The budget of process number `index`, on a machine with one process for each device."""
    allowed = sorted(os.sched_getaffinity(0) if mask is None else mask)
    processes = max(1, len(devices))
    allocation = slurm_allocation(environ, processes)
    already_cut = (
        allocation is not None
        and allocation.tasks == processes
        and len(allowed) * processes <= allocation.cpus
    )
    if processes == 1 or already_cut:
        mine, in_mask = allowed, len(allowed) * processes
    else:
        nodes = [gpu_node(device, root) for device in devices]
        distances = [distances_from(node, root) for node in nodes]
        mine, in_mask = (
            cut(read_cpus(allowed, root), distances)[index],
            len(allowed),
        )

    totals: dict[str, float] = {"affinity": in_mask}
    if (quota := limits.cpu_quota(root)) is not None:
        totals["cgroup"] = quota
    if allocation:
        totals["slurm"] = allocation.cpus
    source = min(totals, key=lambda name: totals[name])
    total, shared = totals[source], totals[source] < processes and processes > 1
    listed = ", ".join(f"{name} {total:g}" for name, total in totals.items())
    reason = f"the least of {listed}" if len(totals) > 1 else f"{in_mask} in the affinity mask"
    if stated := _count_in(environ, TOTAL_VARIABLE):
        total, source, reason = stated, TOTAL_VARIABLE, f"{TOTAL_VARIABLE}={stated}"
    if reserved := _count_in(environ, RESERVED_VARIABLE):
        total, reason = total - reserved, f"{reason}, less {reserved} reserved"
    count = int(total // processes) if stated else min(int(total // processes), len(mine))
    if processes > 1:
        reason += f", divided among {processes} processes"
    if asked:
        count, source, reason = asked, "--cpus", f"--cpus {asked}"
    if count > len(mine):
        log.warning("%s gives more threads than the %d CPUs allowed here", reason, len(mine))
    return CpuBudget(max(1, count), source, reason, mine, shared)


@contextlib.contextmanager
def pinned(cpus: Iterable[int]) -> Iterator[None]:
    """Keep every thread of this process, and those that it starts, on these CPUs."""
    before = os.sched_getaffinity(0)
    if before == set(cpus):
        yield
        return
    _pin_threads(cpus)
    try:
        yield
    finally:
        _pin_threads(before)


def _pin_threads(cpus: Iterable[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)


def _count_in(environ: Mapping[str, str], variable: str) -> int:
    text = environ.get(variable, "").strip()
    if text.isdecimal() and int(text) <= 4096:
        return int(text)
    if text:
        log.warning("ignoring %s=%r, which is not a count up to 4096", variable, text)
    return 0


# What Slurm allocated on this node.


@dataclass(frozen=True)
class Allocation:
    cpus: int
    """For all the processes that share this node under our launcher."""
    tasks: int
    """The Slurm tasks that those CPUs were meant for."""


def slurm_allocation(environ: Mapping[str, str], processes: int) -> Allocation | None:
    kind, tasks = step_kind(environ), tasks_on_node(environ)
    # A batch script or a salloc shell holds all its node's tasks. Under srun we hold one, unless
    # each process is one.
    ours = tasks if kind != "srun" or tasks == processes else 1
    if kind == "shell" and (of_job := node_count(environ, "SLURM_JOB_CPUS_PER_NODE")):
        return Allocation(of_job, ours)  # Its other variables may describe its own single task.
    if per_task := node_count(environ, "SLURM_CPUS_PER_TASK"):
        on_node = node_count(environ, "SLURM_CPUS_ON_NODE") if kind == "shell" else None
        return Allocation(max(per_task * ours, on_node or 0), ours)
    for variable in ("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"):
        if on_node := node_count(environ, variable):
            return Allocation(max(1, on_node * ours // tasks), ours)
    return None
