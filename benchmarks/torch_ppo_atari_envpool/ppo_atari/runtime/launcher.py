"""Reading what this process's launcher (milabench, `ppo-atari bench` or torchrun) has told it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppo_atari.errors import Refused
from ppo_atari.runtime.launch_protocol import VARIABLE, LauncherInfo, decoded, slurm_gpus
from ppo_atari.util.slurm_variables import step_kind, tasks_on_node


def read_launcher(environ: Mapping[str, str] = os.environ) -> LauncherInfo:
    try:
        if VARIABLE in environ:
            told = decoded(environ[VARIABLE])
        else:
            told = _from_milabench(environ.get("MILABENCH_CONFIG", ""))
        told["slurm_gpus"] = told.get("slurm_gpus") or slurm_gpus(environ)
        return LauncherInfo(**told | _from_torchrun(environ))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Refused(
            f"the launcher's variables cannot be read ({error!r}): unset {VARIABLE}, "
            "MILABENCH_CONFIG, RANK and WORLD_SIZE, or let the launcher set them"
        ) from None


def _from_milabench(text: str) -> dict[str, Any]:
    """What milabench alone says, for a suite that starts main.py from a benchfile of its own."""
    if not text.startswith("{"):  # Users export the same variable as the path of a YAML file.
        return {}
    config = json.loads(text)
    gpus = config.get("system", {}).get("gpu", {}).get("count", 0)
    told: dict[str, Any] = {"gpu_assigned": gpus > 0}
    if "device" in config:
        device = str(config["device"])
        told |= {"device": device, "devices": [str(index) for index in range(gpus)]}
        told["local_rank"] = int(device) % gpus if gpus and device.isdigit() else 0
    if "runs" in config.get("dirs", {}):
        told["output_dir"] = str(Path(config["dirs"]["runs"], config["run_name"], config["name"]))
    return told


def _from_torchrun(environ: Mapping[str, str]) -> dict[str, Any]:
    if "RANK" not in environ or int(environ.get("WORLD_SIZE", 1)) == 1:
        return {}
    local_rank, local_size = _place_on_node(environ)
    visible = environ.get("CUDA_VISIBLE_DEVICES", environ.get("ROCR_VISIBLE_DEVICES", ""))
    devices = visible.split(",")[:local_size]
    if not visible or len(devices) < local_size:
        devices = [str(index) for index in range(local_size)]
    return {
        "rank": int(environ["RANK"]),
        "local_rank": local_rank,
        "world_size": int(environ["WORLD_SIZE"]),
        "device": None,
        "devices": devices,
        "meeting": None,
        "launcher_pid": os.getppid(),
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
