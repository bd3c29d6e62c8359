"""Affinity, cgroup quota and Slurm allocation, to one CPU budget for this process."""

import contextlib
import ctypes
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from ppo_atari.host import limits
from ppo_atari.host.gpus import gpu_node
from ppo_atari.host.machine import cut, distances_from, read_cpus
from ppo_atari.results.records import Contention
from ppo_atari.util.slurm_variables import node_count, step_kind, tasks_on_node
from ppo_atari.util.threads import SharedContext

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


# How much of the CPU budget went to others while we measured.


CONTENDED_ABOVE = 0.1
THROTTLED_ABOVE = 0.1
SHORTEST_WINDOW = 1.0  # The kernel counts in ticks of 10 ms: less than this is noise.


class LoadMeter:
    """Measures from its creation to each `read`."""

    def __init__(self, budget: CpuBudget, root: Path = limits.SYSTEM_ROOT) -> None:
        self._budget, self._root = budget, root
        self._started = time.perf_counter()
        self._others = self._seconds_of_others()
        self._throttling = limits.throttling()

    def read(self) -> Contention:
        window = time.perf_counter() - self._started
        others = max(0.0, self._seconds_of_others() - self._others) / window
        # Under a quota, others can be busy on our CPUs without taking from our budget.
        spare = max(0, len(self._budget.cpus) - self._budget.count)
        lost = max(0.0, others - spare) / self._budget.count
        throttled = 0.0
        for group, (held, periods) in limits.throttling().items():
            held_before, periods_before = self._throttling.get(group, (held, periods))
            throttled = max(throttled, (held - held_before) / max(1, periods - periods_before))
        return Contention(
            cpus_used_by_others=others,
            contended=window >= SHORTEST_WINDOW and lost > CONTENDED_ABOVE,
            throttled_share=throttled,
            throttled=window >= SHORTEST_WINDOW and throttled > THROTTLED_ABOVE,
        )

    def _seconds_of_others(self) -> float:
        """Steal time counts: on a virtual machine the others may be other guests."""
        names = {f"cpu{cpu}" for cpu in self._budget.cpus}
        ticks = 0
        # psutil's list has no ids and leaves out offline CPUs, so a place in it is not a CPU's id.
        for line in (self._root / "proc/stat").read_text().splitlines():
            name, *counts = line.split()
            if name in names:
                user, nice, system, _idle, _wait, _irq, _soft_irq, steal = map(int, counts[:8])
                ticks += user + nice + system + steal
        return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


# OpenMP's binding variables, which would leave a run with one CPU.
#
# With one of them set, the OpenMP library binds the thread that loads it to a single place. torch
# loads it on import, and every thread and process that starts afterwards inherits that mask.


VARIABLES = (
    *("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"),
    *("KMP_AFFINITY", "KMP_HW_SUBSET", "KMP_PLACE_THREADS"),
)
_LIBRARY = re.compile(r"/\S*/lib(?:gomp|iomp5|omp)[^/\s]*\.so[.\d]*$", re.MULTILINE)


@SharedContext
@contextmanager
def unbound() -> Iterator[None]:
    """Hides the variables from the libraries that load inside, and undoes an earlier binding."""
    mask = _mask_before_binding() if _binds(os.environ) else os.sched_getaffinity(0)
    hidden = {name: os.environ.pop(name) for name in VARIABLES if name in os.environ}
    try:
        with pinned(mask):
            yield
    finally:
        os.environ.update(hidden)


def _binds(environ: Mapping[str, str]) -> bool:
    return any(name in environ for name in VARIABLES)


def _mask_before_binding() -> set[int]:
    mask, process = os.sched_getaffinity(0), psutil.Process()
    if _is_bound_launcher(launcher := process.parent(), mask):
        # Its own mask is lost, so that of the process that started it is the best there is.
        while _is_bound_launcher(launcher, mask):
            launcher = launcher and launcher.parent()
        if launcher and (wider := os.sched_getaffinity(launcher.pid)) > mask:
            log.warning(
                "OpenMP's binding variables had bound the launcher to CPUs %s, so this run uses "
                "the %d CPUs of the process that started it: unset them to choose the CPUs",
                sorted(mask),
                len(wider),
            )
            return wider
    for library in _openmp_libraries(process):
        if (places := _places(library)) and places[0] == mask:
            log.warning(
                "torch was imported under OpenMP's binding variables, so kernels of several "
                "threads may share CPUs: unset the variables for a true rate"
            )
            return set().union(*places)
    return mask


def _is_bound_launcher(process: psutil.Process | None, mask: set[int]) -> bool:
    """Such as torchrun, which imports torch before it starts us."""
    try:
        return bool(
            process
            and _binds(process.environ())
            and _openmp_libraries(process)
            and os.sched_getaffinity(process.pid) == mask
        )
    except (psutil.Error, OSError):
        return False


def _openmp_libraries(process: psutil.Process) -> set[str]:
    return set(_LIBRARY.findall(Path(f"/proc/{process.pid}/maps").read_text(errors="replace")))


def _places(library: str) -> list[set[int]]:
    """The library has cut these from the mask that it found."""
    openmp, places = ctypes.CDLL(library), []
    for place in range(openmp.omp_get_num_places()):
        cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places
