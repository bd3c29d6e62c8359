"""Measuring one point of a sweep, in a fresh process on CPUs of its own."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voir.proc import LogEntry

from ppo_atari.config import command_line
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.errors import ERROR_PREFIX, STOP_SIGNALS, Interrupted
from ppo_atari.host import limits
from ppo_atari.host.cpus import CpuBudget
from ppo_atari.host.topology import read_cpus
from ppo_atari.launch.commands import Command
from ppo_atari.launch.processes import run_all
from ppo_atari.results.sweep import Point
from ppo_atari.runtime.stopping import StopRequest
from ppo_atari.util.folders import PACK

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepRunner:
    flags: dict[str, Any]
    variables: dict[str, str]
    share: CpuBudget
    """The CPUs that are nearest to the GPU."""

    def measure(self, point: Point, sweep_folder: Path, stop: StopRequest) -> None:
        """Add a run to the point. A signal leaves it as it was, and a failure keeps its runs."""
        folder = _unused_folder(point, sweep_folder)
        flags = self.flags | {"num_envs": point.num_envs, "cpus": point.cpus, "output_dir": folder}
        if point.network_width:
            flags["network_width"] = point.network_width
        # CPUs sort by core, so this takes whole cores, and first those nearest to the GPU.
        allowed = read_cpus(os.sched_getaffinity(0), limits.SYSTEM_ROOT)
        nearest_first = sorted(allowed, key=lambda cpu: (cpu.id not in self.share.cpus, cpu))
        chosen = nearest_first[: point.cpus]

        words = command_line.to_words(flags)
        status, cause = train_afresh(words, [cpu.id for cpu in chosen], self.variables, stop)
        if status:
            stop.check()
        if status - 128 in STOP_SIGNALS:  # The point was not at fault.
            raise Interrupted(status - 128)
        point.cores = len({cpu.core for cpu in chosen})
        if status == 0:
            point.keep_only([*point.folders, folder.name])
        elif point.folders:
            log.warning("a repeat of %s failed, and its other runs are kept: %s", point, cause)
        else:
            point.status = "failed"
            point.error = cause
            point.folder = folder.name


def _unused_folder(point: Point, sweep_folder: Path) -> Path:
    name = f"envs{point.num_envs}-cpus{point.cpus}"
    if point.network_width:
        name += f"-width{point.network_width}"
    folder = sweep_folder / name
    attempt = 1
    while folder.exists():
        attempt += 1
        folder = sweep_folder / f"{name}.{attempt}"
    return folder


def train_afresh(
    words: list[str], cpus: list[int], variables: Mapping[str, str], stop: StopRequest
) -> tuple[int, str]:
    """Train in a new process, and return its exit status and the cause of any failure.

    The process is pinned to these CPUs, since a thread count alone would not keep it off others.
    """
    launcher = LauncherInfo(
        launcher_pid=os.getpid(), caller_dir=str(Path.cwd()), variables=list(variables)
    )
    argv = [sys.executable, str(PACK / "main.py"), *words]
    command = Command(["point"], {}, argv, {**variables, **launcher.as_variables()}, cpus=cpus)
    errors = []

    def note_errors(_: int, entry: LogEntry) -> None:
        if entry.event == "line" and entry.pipe == "stderr":
            errors.append(entry.data)

    with tempfile.TemporaryDirectory() as logs:  # The output folder has all that a sweep keeps.
        (status,) = run_all([command], Path(logs), stop, note_errors)
    if status < 0:
        return status, f"it was killed by signal {-status} ({signal.strsignal(-status)})"
    lines = [line for line in "".join(errors).splitlines() if not line.startswith("warning: ")]
    return status, lines[-1].removeprefix(ERROR_PREFIX) if lines else f"exit status {status}"
