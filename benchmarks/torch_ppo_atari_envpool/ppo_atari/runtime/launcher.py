"""What this process's launcher has told it, and the siblings that it started beside it."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from ppo_atari.errors import Refused
from ppo_atari.launch.protocol import VARIABLE, LauncherInfo, decoded, slurm_gpus
from ppo_atari.util.slurm_variables import step_kind, tasks_on_node

log = logging.getLogger(__name__)


def read_launcher(environ: Mapping[str, str] = os.environ) -> LauncherInfo:
    try:
        told = decoded(environ.get(VARIABLE, "{}"))
        told["slurm_gpus"] = told.get("slurm_gpus") or slurm_gpus(environ)
        return LauncherInfo(**told | _from_torchrun(environ))
    except Refused:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Refused(
            f"the launcher's variables cannot be read ({error!r}): unset {VARIABLE}, "
            "RANK and WORLD_SIZE, or let the launcher set them"
        ) from None


def _from_torchrun(environ: Mapping[str, str]) -> dict[str, Any]:
    if int(environ.get("WORLD_SIZE", 1)) == 1:
        return {}
    # A batch script has SLURM_PROCID too, and is one process.
    of_srun = ["SLURM_PROCID"] if step_kind(environ) == "srun" else []
    names = ("RANK", "OMPI_COMM_WORLD_RANK", *of_srun)
    if (rank := next((environ[name] for name in names if name in environ), None)) is None:
        raise Refused(
            f"WORLD_SIZE is {environ['WORLD_SIZE']}, and this process has no RANK: start the ranks "
            "with srun, mpirun or torchrun, or unset WORLD_SIZE"
        )
    local_rank, local_size = _place_on_node(environ)
    visible = environ.get("CUDA_VISIBLE_DEVICES", environ.get("ROCR_VISIBLE_DEVICES", ""))
    devices = visible.split(",")[:local_size]
    if not visible or len(devices) < local_size:
        devices = [str(index) for index in range(local_size)]
    return {
        "rank": int(rank),
        "local_rank": local_rank,
        "world_size": int(environ["WORLD_SIZE"]),
        "device": None,
        "devices": devices,
        "meeting": None,
        "torchrun_pid": os.getppid(),
    }


def _place_on_node(environ: Mapping[str, str]) -> tuple[int, int]:
    """Its local rank, and the ranks on this node. srun and mpirun set neither as torchrun does."""
    rank, size = (
        environ.get("OMPI_COMM_WORLD_LOCAL_RANK"),
        environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"),
    )
    if size is None and step_kind(environ) == "srun":
        rank, size = environ.get("SLURM_LOCALID"), str(tasks_on_node(environ))
    local_rank = int(environ.get("LOCAL_RANK", rank or 0))
    return local_rank, max(int(environ.get("LOCAL_WORLD_SIZE", size or 1)), local_rank + 1)
