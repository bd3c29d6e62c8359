"""Running commands under voir, and logging what they send as milabench does."""

import contextlib
import json
import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from voir.proc import LogEntry, Multiplexer

from ppo_atari.launch.commands import Command
from ppo_atari.runtime.stopping import StopRequest
from ppo_atari.util.folders import PACK
from ppo_atari.util.writing import Log

GRACE_SECONDS = 120  # Env creation and compilation cannot be interrupted.
_IDLE_SECONDS = 0.05


class _Child:
    """A running command, and the .data file that logs what it sends."""

    def __init__(self, command: Command, folder: Path) -> None:
        self._log = Log(folder / (".".join(command.tag) + ".data"))
        self._write(LogEntry("config", command.entry | {"tag": command.tag}))
        # Each process has its own, since a shared one fails once a process has closed its pipes.
        multiplexer = Multiplexer(timeout=0)
        self.popen = multiplexer.start(
            command.argv,
            info={},
            env=os.environ | command.environment | {"VOIRFILE": "voirfile.py"},
            use_stdout=command.data_on_stdout,
            cwd=PACK,
            start_new_session=True,
            preexec_fn=partial(os.sched_setaffinity, 0, command.cpus) if command.cpus else None,
        )
        self._entries = iter(multiplexer)
        self._is_torchrun = command.data_on_stdout
        self.ended = False

    def read_entries(self) -> list[LogEntry]:
        """Log and return the entries that have arrived since the last call."""
        entries = []
        for entry in self._entries:
            if entry is None:  # Nothing more has arrived yet.
                break
            self._write(entry)
            entries.append(entry)
            if entry.event == "end":
                self.ended = True
        return entries

    def signal(self, number: int) -> None:
        """Send a signal to the process and its children, unless it has ended."""
        if self._is_torchrun and number not in (signal.SIGINT, signal.SIGKILL):
            # Most other signals would kill torchrun before it had told its ranks to stop.
            number = signal.SIGTERM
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
    """Run the commands side by side, and return their exit statuses.

    A stop signal is passed on to them once. After that signal, or after one of them has failed,
    any that is still running at the end of the grace time is killed.
    """
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            process = _Child(command, folder)
            stack.callback(process.close)
            processes.append(process)

        kill_at = math.inf
        was_signalled = False
        while not all(process.ended for process in processes):
            time.sleep(_IDLE_SECONDS)
            for index, process in enumerate(processes):
                for entry in process.read_entries():
                    on_entry(index, entry)

            if stop.signal_number and not was_signalled:
                was_signalled = True
                for process in processes:
                    process.signal(stop.signal_number)
            has_failed = any(process.popen.returncode for process in processes)
            if was_signalled or has_failed:
                kill_at = min(kill_at, time.monotonic() + GRACE_SECONDS)
            if time.monotonic() > kill_at:
                for process in processes:
                    process.signal(signal.SIGKILL)
        return [process.popen.returncode for process in processes]
