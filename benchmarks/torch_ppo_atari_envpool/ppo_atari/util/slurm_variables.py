"""Reading Slurm's variables."""

import logging
import re
from collections.abc import Mapping
from typing import Literal

log = logging.getLogger(__name__)

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers a salloc shell, and other such steps, from here.
_REPEATED_COUNT = re.compile(r"(?P<count>[1-9]\d{0,5})(?:\(x(?P<nodes>[1-9]\d{0,5})\))?")


def step_kind(environ: Mapping[str, str]) -> Literal["batch", "shell", "srun"]:
    """Tell whether this process runs in a batch script, in salloc's shell or under srun."""
    step = environ.get("SLURM_STEP_ID")
    if step is None:
        return "batch"
    if step.isdecimal() and int(step) >= _FIRST_SPECIAL_STEP:
        return "shell"
    return "srun"


def tasks_on_node(environ: Mapping[str, str]) -> int:
    """Count the tasks on this node: the step's under srun, and otherwise the job's."""
    variables = ["SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"]
    if step_kind(environ) == "srun":
        variables.insert(0, "SLURM_STEP_TASKS_PER_NODE")
    for variable in variables:
        count = node_count(environ, variable)
        if count is not None:
            return count
    return 1


def node_count(environ: Mapping[str, str], variable: str) -> int | None:
    """Return this node's count from a variable that holds one count, or a list such as 8(x2),4."""
    if variable not in environ:
        return None
    text = environ[variable]
    counts = []
    for item in text.split(","):
        match = _REPEATED_COUNT.fullmatch(item.strip())
        if match is None:
            log.warning("ignoring %s=%r, which is not a positive count", variable, text)
            return None
        nodes = int(match["nodes"] or 1)
        counts += [int(match["count"])] * nodes
    node = environ.get("SLURM_NODEID", "0")
    if node.isdecimal() and int(node) < len(counts):
        return counts[int(node)]
    return counts[0]
