"""What this process's launcher has told it, and the siblings that it started beside it."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from ppo_atari.config.launch_protocol import VARIABLE, LauncherInfo, decoded, slurm_gpus
from ppo_atari.errors import Refused
from ppo_atari.util.slurm_variables import step_kind, tasks_on_node

log = logging.getLogger(__name__)


def read_launcher(
    environ: Mapping[str, str] = os.environ, may_be_a_rank: bool = True
) -> LauncherInfo:
    """Read our launcher's variable. Without one, the user may have started ranks."""
    try:
        fields = decoded(environ.get(VARIABLE, "{}"))
        if not fields.get("slurm_gpus"):
            fields["slurm_gpus"] = slurm_gpus(environ)
        if may_be_a_rank and fields.get("starts_ranks", VARIABLE not in environ):
            fields.update(_from_torchrun(environ))
        return LauncherInfo(**fields)
    except Refused:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Refused(
            f"the launcher's variables cannot be read ({error!r}): unset {VARIABLE}, "
            "RANK and WORLD_SIZE, or let the launcher set them"
        ) from None


def _from_torchrun(environ: Mapping[str, str]) -> dict[str, Any]:
    """Return the fields of a LauncherInfo that torchrun, srun or mpirun sets for a rank."""
    world_size = int(environ.get("WORLD_SIZE", 1))
    if world_size == 1:
        return {}
    rank = _global_rank(environ)
    local_rank, local_size = _place_on_node(environ)
    visible = environ.get("CUDA_VISIBLE_DEVICES", environ.get("ROCR_VISIBLE_DEVICES", ""))
    devices = visible.split(",")[:local_size]
    if not visible or len(devices) < local_size:
        devices = [str(index) for index in range(local_size)]
    return {
        "rank": rank,
        "local_rank": local_rank,
        "world_size": world_size,
        "device": None,
        "devices": devices,
        "meeting": None,
        "torchrun_pid": os.getppid(),
    }


def _global_rank(environ: Mapping[str, str]) -> int:
    variables = ["RANK", "OMPI_COMM_WORLD_RANK"]
    if step_kind(environ) == "srun":  # A batch script has SLURM_PROCID too, and is one process.
        variables.append("SLURM_PROCID")
    for variable in variables:
        if variable in environ:
            return int(environ[variable])
    raise Refused(
        f"WORLD_SIZE is {environ['WORLD_SIZE']}, and this process has no RANK: start the ranks "
        "with srun, mpirun or torchrun, or unset WORLD_SIZE"
    )


def _place_on_node(environ: Mapping[str, str]) -> tuple[int, int]:
    """Return this process's local rank, and the number of ranks on this node.

    torchrun's variables come first, then mpirun's, and then srun's.
    """
    rank = environ.get("OMPI_COMM_WORLD_LOCAL_RANK")
    size = environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    if size is None and step_kind(environ) == "srun":
        rank = environ.get("SLURM_LOCALID")
        size = str(tasks_on_node(environ))
    local_rank = int(environ.get("LOCAL_RANK", rank or 0))
    local_size = int(environ.get("LOCAL_WORLD_SIZE", size or 1))
    return local_rank, max(local_size, local_rank + 1)
