"""The CPUs that Slurm allocated on this node."""

from collections.abc import Mapping
from dataclasses import dataclass

from ppo_atari.util.slurm_variables import node_count, step_kind, tasks_on_node


@dataclass(frozen=True)
class Allocation:
    cpus: int
    """The CPUs of all the processes that share this node under our launcher."""
    tasks: int
    """The Slurm tasks that those CPUs were meant for."""


def slurm_allocation(environ: Mapping[str, str], processes: int) -> Allocation | None:
    """Return what Slurm gave to these processes together, or None outside a job."""
    kind = step_kind(environ)
    node_tasks = tasks_on_node(environ)
    # A batch script or a salloc shell holds all its node's tasks. Under srun we hold one, unless
    # each process is a task.
    our_tasks = node_tasks
    if kind == "srun" and node_tasks != processes:
        our_tasks = 1

    if kind == "shell":  # Its other variables may describe its own single task.
        job_cpus = node_count(environ, "SLURM_JOB_CPUS_PER_NODE")
        if job_cpus:
            return Allocation(job_cpus, our_tasks)

    cpus_per_task = node_count(environ, "SLURM_CPUS_PER_TASK")
    if cpus_per_task:
        cpus = cpus_per_task * our_tasks
        if kind == "shell":
            cpus = max(cpus, node_count(environ, "SLURM_CPUS_ON_NODE") or 0)
        return Allocation(cpus, our_tasks)

    for variable in ("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"):
        node_cpus = node_count(environ, variable)
        if node_cpus:
            our_cpus = node_cpus * our_tasks // node_tasks
            return Allocation(max(1, our_cpus), our_tasks)
    return None
