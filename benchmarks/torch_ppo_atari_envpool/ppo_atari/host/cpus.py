"""This process's CPU budget, from its affinity mask, its cgroup's quota and Slurm's allocation."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ppo_atari.host import limits
from ppo_atari.host.gpus import gpu_node
from ppo_atari.host.slurm_cpus import Allocation, slurm_allocation
from ppo_atari.host.topology import cut, distances_from, read_cpus

log = logging.getLogger(__name__)

TOTAL_VARIABLE = "MILABENCH_CPU_TOTAL_COUNT"
RESERVED_VARIABLE = "MILABENCH_CPU_RESERVED_CORES"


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

    @property
    def spare_cpus(self) -> int:
        """How many more CPUs the process may run on than its budget has."""
        return max(0, len(self.cpus) - self.count)


def find_budget(
    asked: int | None = None,
    devices: Sequence[str] = (),
    index: int = 0,
    *,
    mask: Iterable[int] | None = None,
    environ: Mapping[str, str] = os.environ,
    root: Path = limits.SYSTEM_ROOT,
) -> CpuBudget:
    """Return the budget of process number `index`, where each device has one process."""
    allowed = sorted(os.sched_getaffinity(0) if mask is None else mask)
    processes = max(1, len(devices))
    allocation = slurm_allocation(environ, processes)
    if processes == 1 or _slurm_has_divided_the_cpus(allocation, processes, len(allowed)):
        our_cpus = allowed
        cpus_in_masks = len(allowed) * processes
    else:
        distances = [distances_from(gpu_node(device, root), root) for device in devices]
        our_cpus = cut(read_cpus(allowed, root), distances)[index]
        cpus_in_masks = len(allowed)

    total, source, reason = _tightest_limit(cpus_in_masks, allocation, root)
    shared = processes > 1 and total < processes

    stated_total = _count_in(environ, TOTAL_VARIABLE)
    if stated_total:
        total = stated_total
        source = TOTAL_VARIABLE
        reason = f"{TOTAL_VARIABLE}={stated_total}"
    reserved = _count_in(environ, RESERVED_VARIABLE)
    if reserved:
        total -= reserved
        reason += f", less {reserved} reserved"

    count = int(total // processes)
    if not stated_total:
        count = min(count, len(our_cpus))
    if processes > 1:
        reason += f", divided among {processes} processes"

    if asked:
        count = asked
        source = "--cpus"
        reason = f"--cpus {asked}"
    if count > len(our_cpus):
        log.warning("%s gives more threads than the %d CPUs allowed here", reason, len(our_cpus))
    return CpuBudget(max(1, count), source, reason, our_cpus, shared)


def _slurm_has_divided_the_cpus(
    allocation: Allocation | None, processes: int, cpus_in_mask: int
) -> bool:
    """Return whether each process is a Slurm task, whose mask holds only its share of the CPUs."""
    if allocation is None or allocation.tasks != processes:
        return False
    return cpus_in_mask * processes <= allocation.cpus


def _tightest_limit(
    cpus_in_masks: int, allocation: Allocation | None, root: Path
) -> tuple[float, str, str]:
    """Return the CPUs that all the processes may use, the limit's source, and an explanation."""
    totals: dict[str, float] = {"affinity": cpus_in_masks}
    quota = limits.cpu_quota(root)
    if quota is not None:
        totals["cgroup"] = quota
    if allocation:
        totals["slurm"] = allocation.cpus
    if len(totals) == 1:
        return cpus_in_masks, "affinity", f"{cpus_in_masks} in the affinity mask"
    source = min(totals, key=lambda name: totals[name])
    listed = ", ".join(f"{name} {total:g}" for name, total in totals.items())
    return totals[source], source, f"the least of {listed}"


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
    """Return the count in an environment variable, or 0 if it has none."""
    text = environ.get(variable, "").strip()
    if text.isdecimal() and int(text) <= 4096:
        return int(text)
    if text:
        log.warning("ignoring %s=%r, which is not a count up to 4096", variable, text)
    return 0
