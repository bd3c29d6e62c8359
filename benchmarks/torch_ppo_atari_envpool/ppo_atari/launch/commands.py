"""The commands that milabench would start for a workload on this machine's GPUs."""

import dataclasses
import os
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ppo_atari.config import RunConfig
from ppo_atari.config.launch_protocol import (
    BENCH,
    LauncherInfo,
    changed_name,
    only_these,
    slurm_gpus,
    torchrun,
)
from ppo_atari.errors import ERROR_PREFIX, Refused, RunFailed
from ppo_atari.host.gpus import list_gpus
from ppo_atari.host.machine import host_name
from ppo_atari.launch.changes import workload_changes
from ppo_atari.launch.workloads import NamedWorkload
from ppo_atari.util.writing import json_lines, write_json, write_whole


@dataclass(frozen=True)
class Command:
    """One process to start, and what its log says of it."""

    tag: list[str]
    """Joined with dots, these words name the .data file."""
    entry: dict[str, Any]
    """The rest of milabench's `config` event."""
    argv: list[str]
    environment: dict[str, str]
    data_on_stdout: bool = False
    """Whether voir's data comes on standard output, since torchrun passes on no other pipe."""
    cpus: list[int] | None = None
    """The CPUs to which it is pinned from its start. None leaves it all of ours."""


class Gpus(NamedTuple):
    chosen: list[dict[str, Any]]
    """voir's description of each process's GPU. Without GPUs, each has only a device number."""
    listed: int | None = None
    """How many GPUs were found. It is None if --processes chose among them."""

    @property
    def devices(self) -> list[str | int]:
        return [gpu["device"] for gpu in self.chosen]


def find_gpus(processes: int | None, config: RunConfig) -> Gpus:
    """Choose a GPU for each of so many processes, or all the GPUs if `processes` is None."""
    _, visible = list_gpus()
    if processes is None:
        return Gpus(visible or _without_gpus(1), listed=len(visible))
    if processes <= len(visible):
        return Gpus(visible[:processes])
    if not visible or config.asked_device == "cpu":
        return Gpus(_without_gpus(processes))
    raise Refused(f"--processes {processes}: give at most the {len(visible)} visible GPUs")


def _without_gpus(processes: int) -> list[dict[str, Any]]:
    return [{"device": number} for number in range(processes)]


def log_a_failure(workload: NamedWorkload, folder: Path, error: Exception) -> None:
    """Write the log of a run in which no process could be started, so that reports say why."""
    entry = {
        "name": workload.name,
        "tag": [workload.name, "0"],
        "launcher": BENCH,
        "hostname": host_name(),
    }
    lines = json_lines(
        {"event": "config", "data": entry},
        {"event": "start", "data": {"command": [], "time": time.time()}},
        {"event": "line", "data": f"{ERROR_PREFIX}{error}"},
        {"event": "end", "data": {"return_code": RunFailed.exit_status}},
    )
    write_whole(folder / f"{workload.name}.0.data", lines)


def commands_for(
    workload: NamedWorkload, typed: list[str], gpus: Gpus, folder: Path, repeat: int | None = None
) -> list[Command]:
    """Return a command for each GPU, or one torchrun command for all, as the workload's plan says.

    It also writes voir's options into `folder`. A repeat is tagged as milabench tags it.
    """
    tag = [workload.name]
    if repeat is not None:
        tag.append(f"R{repeat}")
    voir_config = folder / "voir.json"
    write_json(voir_config, {"options": dataclasses.asdict(workload.voir)})
    argv = [sys.executable, "-m", "voir", "--config", str(voir_config), "main.py"]
    argv += [*workload.argv, *typed]
    launcher = LauncherInfo(
        name=BENCH,
        starts_ranks=not workload.per_gpu,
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
    entry = _log_entry(workload, launcher, folder)

    if not workload.per_gpu:
        argv = [*torchrun(sys.executable, len(gpus.devices)), *argv]
        entry["devices"] = gpus.devices
        environment = _environment(workload, launcher, gpus.chosen)
        return [Command([*tag, "0"], entry, argv, environment, data_on_stdout=True)]

    barrier_folder = folder / f".meeting.{os.getpid()}.{repeat or 0}"
    devices = [str(device) for device in gpus.devices]
    launcher = replace(launcher, devices=devices, meeting=str(barrier_folder))
    commands = []
    for gpu in gpus.chosen:
        device = gpu["device"]
        gpu_entry = entry | {"device": device, "devices": [device]}
        environment = _environment(workload, replace(launcher, device=str(device)), [gpu])
        commands.append(Command([*tag, f"D{device}"], gpu_entry, argv, environment))
    return commands


def _log_entry(workload: NamedWorkload, launcher: LauncherInfo, folder: Path) -> dict[str, Any]:
    """Return the `config` event of a log. A changed workload gets another name, and no weight."""
    changes = workload_changes(launcher)
    return {
        "name": changed_name(workload.name, changes),
        "group": workload.group,
        "weight": 0.0 if changes else workload.weight,
        "enabled": True,
        "run_name": folder.name,
        "launcher": BENCH,
        "hostname": host_name(),
        "plan": {"method": "per_gpu" if workload.per_gpu else "njobs"},
    }


def _environment(
    workload: NamedWorkload, launcher: LauncherInfo, visible_gpus: list[dict[str, Any]]
) -> dict[str, str]:
    return workload.variables | only_these(visible_gpus, os.environ) | launcher.as_variables()
