"""Running commands under voir, and logging what they send as milabench does."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from voir.proc import LogEntry, Multiplexer

from ppo_atari.launch.commands import Command
from ppo_atari.runtime.stopping import StopRequest
from ppo_atari.util.folders import PACK
from ppo_atari.util.writing import Log

GRACE_SECONDS = 120  # Env creation and compilation cannot be interrupted.
_IDLE_SECONDS = 0.05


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
