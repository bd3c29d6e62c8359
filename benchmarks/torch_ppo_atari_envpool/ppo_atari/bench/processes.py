"""The processes that milabench would start for a workload: their commands, logs and progress."""

import contextlib
import dataclasses
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from voir.proc import LogEntry, Multiplexer

from ppo_atari.bench.workloads import NamedWorkload, workload_changes
from ppo_atari.config import RunConfig
from ppo_atari.errors import ERROR_PREFIX, Refused, RunFailed
from ppo_atari.host.gpus import list_gpus
from ppo_atari.host.machine import host_name
from ppo_atari.runtime.launch_protocol import (
    BENCH,
    LauncherInfo,
    changed_name,
    only_these,
    overridden,
    slurm_gpus,
    torchrun,
)
from ppo_atari.runtime.stopping import StopRequest
from ppo_atari.util.files import PACK, Log, json_lines, write_json, write_whole
from ppo_atari.util.text import ProgressBar

GRACE_SECONDS = 120  # Env creation and compilation cannot be interrupted.
_IDLE_SECONDS = 0.05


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


class _Process:
    """One multiplexer each: one for several fails once the first has closed its pipes."""

    def __init__(self, command: Command, folder: Path) -> None:
        self._log = Log(folder / (".".join(command.tag) + ".data"))
        self._write(LogEntry("config", command.entry | {"tag": command.tag}))
        multiplexer = Multiplexer(timeout=0)
        self.popen = multiplexer.start(
            command.argv,
            info={},
            env=os.environ | command.environment | {"VOIRFILE": "voirfile.py"},
            use_stdout=command.data_on_stdout,
            cwd=PACK,
            start_new_session=True,
        )
        self._entries = iter(multiplexer)
        self.ended, self._is_torchrun = False, command.data_on_stdout

    def news(self) -> list[LogEntry]:
        found = []
        while entry := next(self._entries, None):
            self._write(entry)
            self.ended = self.ended or entry.event == "end"
            found.append(entry)
        return found

    def signal(self, number: int) -> None:
        if self._is_torchrun and number not in (signal.SIGINT, signal.SIGKILL):
            number = (
                signal.SIGTERM
            )  # Most others would kill it, and it would tell the ranks nothing.
        if self.popen.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.popen.pid, number)

    def close(self) -> None:
        self.signal(signal.SIGTERM)
        with contextlib.suppress(Exception):
            self.popen.wait(GRACE_SECONDS)
        self.signal(signal.SIGKILL)
        self._log.close()

    def _write(self, entry: LogEntry) -> None:
        self._log.append(json.dumps(entry.dict(), default=repr).encode() + b"\n")


def run_all(
    commands: Sequence[Command],
    folder: Path,
    stop: StopRequest,
    on_entry: Callable[[int, LogEntry], None],
) -> list[int]:
    """Returns their exit statuses. After a signal or a failure, none outlives the grace time."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(contextlib.closing(_Process(c, folder))) for c in commands]
        deadline, forwarded = float("inf"), False
        while not all(process.ended for process in processes):
            time.sleep(_IDLE_SECONDS)
            number, forwarded = 0 if forwarded else stop.signal_number, bool(stop.signal_number)
            for index, process in enumerate(processes):
                for entry in process.news():
                    on_entry(index, entry)
                if number or time.monotonic() > deadline:
                    process.signal(number or signal.SIGKILL)
                if number or process.popen.returncode:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        return [process.popen.returncode for process in processes]


# A workload and this machine's GPUs, to the commands that milabench would start for them.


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


# What `bench` shows while its processes run.


class Display:
    """One bar for all the processes, under whatever else they print."""

    def __init__(self, commands: Sequence[Command]) -> None:
        several = len(commands) > 1
        self._prefixes = [f"[{c.tag[-1]}] " if several else "" for c in commands]
        self._done = [0] * len(commands)
        self._rates: dict[int, float] = {}
        self._bar = ProgressBar("iteration", total=1)
        self.close = self._bar.close

    def show(self, process: int, entry: Any) -> None:
        if entry.event == "line" and entry.data.strip():
            line = self._prefixes[process] + entry.data.rstrip()
            self._bar.say(line, is_error=entry.pipe == "stderr")
        elif entry.event == "data" and "rate" in entry.data:
            self._rates[process] = entry.data["rate"]
        elif entry.event == "data" and "progress" in entry.data:
            self._done[process], self._bar.total = entry.data["progress"]
            rates = self._rates.values()
            note = f"{statistics.fmean(rates):,.0f} steps/s" if rates else "warm-up"
            self._bar.show(min(self._done), note if min(self._done) < self._bar.total else "done")
