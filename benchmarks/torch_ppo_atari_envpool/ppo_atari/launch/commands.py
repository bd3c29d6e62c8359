"""The commands that milabench would start for a workload on this machine's GPUs."""

import dataclasses
import os
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ppo_atari.config import RunConfig
from ppo_atari.errors import ERROR_PREFIX, Refused, RunFailed
from ppo_atari.host.gpus import list_gpus
from ppo_atari.host.machine import host_name
from ppo_atari.launch.changes import workload_changes
from ppo_atari.launch.protocol import (
    BENCH,
    LauncherInfo,
    changed_name,
    only_these,
    overridden,
    slurm_gpus,
    torchrun,
)
from ppo_atari.launch.workloads import NamedWorkload
from ppo_atari.util.writing import json_lines, write_json, write_whole


@dataclass(frozen=True)
class Command:
    tag: list[str]
    """It names the .data file."""
    entry: dict[str, Any]
    """The rest of milabench's `config` event."""
    argv: list[str]
    environment: dict[str, str]
    data_on_stdout: bool = False
    """torchrun passes on no other descriptor."""


class Gpus(NamedTuple):
    chosen: list[dict[str, Any]]
    """voir's facts, for each process. Without GPUs there is only a number."""
    listed: int | None = None
    """How many were found, unless --processes chose among them."""

    @property
    def devices(self) -> list[str | int]:
        return [gpu["device"] for gpu in self.chosen]


def find_gpus(processes: int | None, config: RunConfig) -> Gpus:
    _, found = list_gpus()
    listed = None if processes else len(found)
    if not found or (config.asked_device == "cpu" and (processes or 0) > len(found)):
        return Gpus([{"device": number} for number in range(processes or 1)], listed)
    if (processes or 0) > len(found):
        raise Refused(f"--processes {processes}: give at most the {len(found)} visible GPUs")
    return Gpus(found[:processes], listed)


def log_a_failure(workload: NamedWorkload, folder: Path, error: Exception) -> None:
    """Where no process could be started, so that the node's runs still say why."""
    entry = {"name": workload.name, "tag": [workload.name, "0"], "launcher": BENCH}
    events = {
        "config": entry | {"hostname": host_name()},
        "start": {"command": [], "time": time.time()},
        "line": f"{ERROR_PREFIX}{error}",
        "end": {"return_code": RunFailed.exit_status},
    }
    lines = json_lines(*({"event": event, "data": data} for event, data in events.items()))
    write_whole(folder / f"{workload.name}.0.data", lines)


def commands_for(
    workload: NamedWorkload, typed: list[str], gpus: Gpus, folder: Path, repeat: int | None = None
) -> list[Command]:
    """A repeat is tagged as milabench tags it."""
    tag = [workload.name] if repeat is None else [workload.name, f"R{repeat}"]
    voir_config = folder / "voir.json"
    write_json(voir_config, {"options": dataclasses.asdict(workload.voir)})
    argv = [sys.executable, "-m", "voir", "--config", str(voir_config), "main.py"]
    argv += overridden(workload.argv, typed)
    told = LauncherInfo(
        name=BENCH,
        gpu_assigned=bool(gpus.chosen[0].get("selection_variable")),
        listed_gpus=gpus.listed,
        slurm_gpus=slurm_gpus(os.environ) if gpus.listed else 0,
        output_dir=str(folder / ".".join(tag)),
        caller_dir=str(Path.cwd()),
        typed_flags=typed,
        workload_flags=workload.argv,
        launcher_pid=os.getpid(),
        variables=list(workload.variables),
    )
    changes = workload_changes(told)
    entry = {
        "name": changed_name(workload.name, changes),
        "group": workload.group,
        "weight": 0.0 if changes else workload.weight,
        "enabled": True,
        "run_name": folder.name,
        "launcher": BENCH,
        "hostname": host_name(),
        "plan": {"method": "per_gpu" if workload.per_gpu else "njobs"},
    }

    def environment(told: LauncherInfo, visible: list[dict[str, Any]]) -> dict[str, str]:
        return workload.variables | only_these(visible, os.environ) | told.as_variables()

    if not workload.per_gpu:
        argv = [*torchrun(sys.executable, len(gpus.devices)), *argv]
        entry["devices"] = gpus.devices
        variables = environment(told, gpus.chosen)
        return [Command([*tag, "0"], entry, argv, variables, data_on_stdout=True)]
    meeting = folder / f".meeting.{os.getpid()}.{repeat or 0}"
    told = replace(told, devices=list(map(str, gpus.devices)), meeting=str(meeting))
    return [
        Command(
            [*tag, f"D{device}"],
            entry | {"device": device, "devices": [device]},
            argv,
            environment(replace(told, device=str(device)), [gpu]),
        )
        for device, gpu in zip(gpus.devices, gpus.chosen, strict=True)
    ]
