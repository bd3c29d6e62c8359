"""What Slurm allocated on this node."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Allocation:
    cpus: int
    """For all the processes that share this node under our launcher."""
    variable: str
    tasks: int
    """The Slurm tasks that those CPUs were meant for."""


def allocation(environ: Mapping[str, str], processes: int) -> Allocation | None:
    tasks = _tasks_on_node(environ)
    # A batch script owns all its node's tasks. Under srun we own one, unless each process is one.
    ours = tasks if "SLURM_STEP_ID" not in environ or tasks == processes else 1
    if per_task := _count(environ, "SLURM_CPUS_PER_TASK"):
        return Allocation(per_task * ours, "SLURM_CPUS_PER_TASK", ours)
    for variable in ("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"):
        if on_node := _count(environ, variable):
            return Allocation(max(1, on_node * ours // tasks), variable, ours)
    return None


def _tasks_on_node(environ: Mapping[str, str]) -> int:
    variables = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    return next(filter(None, (_count(environ, variable) for variable in variables)), 1)


def _count(environ: Mapping[str, str], variable: str) -> int | None:
    """A count, or this node's entry in a list such as 8(x2),4."""
    if variable not in environ:
        return None
    pattern = r"([1-9]\d{0,5})(?:\(x([1-9]\d{0,5})\))?"
    entries = [re.fullmatch(pattern, part.strip()) for part in environ[variable].split(",")]
    if not all(entries):
        log.warning("ignoring %s=%r, which is not a positive count", variable, environ[variable])
        return None
    counts = [int(entry[1]) for entry in filter(None, entries) for _ in range(int(entry[2] or 1))]
    node = environ.get("SLURM_NODEID", "0")
    return counts[int(node)] if node.isdecimal() and int(node) < len(counts) else counts[0]
