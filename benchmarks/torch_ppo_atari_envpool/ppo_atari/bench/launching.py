"""A workload and this machine's GPUs, to the commands that milabench would start for them."""

import dataclasses
import os
import platform
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ppo_atari.bench.changes import workload_changes
from ppo_atari.bench.voir_processes import Command
from ppo_atari.bench.workload import NamedWorkload
from ppo_atari.config import Config
from ppo_atari.errors import Refused
from ppo_atari.host.gpus import list_gpus
from ppo_atari.runtime.launch_protocol import (
    LauncherInfo,
    changed_name,
    overridden,
    slurm_gpus,
    torchrun,
)
from ppo_atari.util.file_writing import write_json

LAUNCHER = "ppo-atari bench"


class Gpus(NamedTuple):
    devices: list[str | int]
    """One for each process. Without GPUs they are only numbers."""
    selection_variable: str | None = None
    """Such as CUDA_VISIBLE_DEVICES."""
    listed: int | None = None
    """How many were found, unless --processes chose among them."""


def find_gpus(processes: int | None, config: Config) -> Gpus:
    _, found = list_gpus()
    listed = None if processes else len(found)
    if not found or (config.asked_device == "cpu" and (processes or 0) > len(found)):
        return Gpus(list(range(processes or 1)), listed=listed)
    if (processes or 0) > len(found):
        raise Refused(f"--processes {processes}: give at most the {len(found)} visible GPUs")
    return Gpus(
        [gpu["device"] for gpu in found[:processes]], found[0].get("selection_variable"), listed
    )


def commands_for(
    workload: NamedWorkload, typed: list[str], gpus: Gpus, folder: Path, repeat: int | None = None
) -> list[Command]:
    """A repeat is tagged as milabench tags it."""
    tag = [workload.name] if repeat is None else [workload.name, f"R{repeat}"]
    voir_config = folder / "voir.json"
    write_json(voir_config, {"options": dataclasses.asdict(workload.voir)})
    argv = [sys.executable, "-m", "voir", "--config", str(voir_config), "main.py"]
    argv += overridden(workload.argv, typed)
    changes = workload_changes(LauncherInfo(typed_flags=typed, workload_flags=workload.argv))
    entry = {
        "name": changed_name(workload.name, changes),
        "group": workload.group,
        "weight": 0.0 if changes else workload.weight,
        "enabled": True,
        "run_name": folder.name,
        "launcher": LAUNCHER,
        "hostname": platform.node(),
        "plan": {"method": "per_gpu" if workload.per_gpu else "njobs"},
    }
    told = LauncherInfo(
        gpu_assigned=bool(gpus.selection_variable),
        listed_gpus=gpus.listed,
        slurm_gpus=slurm_gpus(os.environ) if gpus.listed else 0,
        output_dir=str(folder / ".".join(tag)),
        caller_dir=str(Path.cwd()),
        typed_flags=typed,
        workload_flags=workload.argv,
        launcher_pid=os.getpid(),
        shows_progress=True,
    )

    def environment(told: LauncherInfo, visible: list[str | int]) -> dict[str, str]:
        variable = gpus.selection_variable
        selection = {variable: ",".join(map(str, visible))} if variable else {}
        return workload.variables | selection | told.as_variables()

    if not workload.per_gpu:
        argv = [*torchrun(sys.executable, len(gpus.devices)), *argv]
        entry["devices"] = gpus.devices
        variables = environment(told, gpus.devices)
        return [Command([*tag, "0"], entry, argv, variables, data_on_stdout=True)]
    meeting = folder / f".meeting.{os.getpid()}.{repeat or 0}"
    told = replace(told, devices=list(map(str, gpus.devices)), meeting=str(meeting))
    return [
        Command(
            [*tag, f"D{device}"],
            entry | {"device": device, "devices": [device]},
            argv,
            environment(replace(told, device=str(device)), [device]),
        )
        for device in gpus.devices
    ]
