"""Processes that each train alone on one GPU, and whose rates count only while all are at work.

Each keeps a small file with its process id and its stage, and touches it as it works.
"""

import contextlib
import json
import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import psutil

from ppo_atari.config.flags import TrainingFlags
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.errors import Interrupted, RunFailed
from ppo_atari.runtime.stopping import StopRequest, stop_on_signals
from ppo_atari.runtime.wait_watch import PATIENCE_SECONDS
from ppo_atari.util.folders import make_folder
from ppo_atari.util.writing import write_json, writing

log = logging.getLogger(__name__)


_POLL_SECONDS = 0.01


class Progress(IntEnum):
    STARTING = 0
    WARM = 1
    MEASURED = 2


class SiblingLost(RunFailed):
    pass


class Siblings:
    """The siblings of a process that runs alone, so there is nobody to wait for."""

    def wait_until_all_are_warm(self) -> None:
        """Wait until all have warmed up."""

    def keep_busy_until_all_finish(self, keep_busy: Callable[[], None]) -> None:
        """Keep this process's load up until all have their rates."""


class _Barrier(Siblings):
    """Siblings that wait for each other through the files in a shared folder."""

    def __init__(self, launcher: LauncherInfo, stop: StopRequest, timeout: float) -> None:
        folder = Path(launcher.meeting or "")
        make_folder(folder, "the run folder")
        files = {device: folder / f"{index}.json" for index, device in enumerate(launcher.devices)}
        our_device = launcher.devices[launcher.local_index]
        self._our_file = files.pop(our_device)
        self._sibling_files = files
        self._stop = stop
        self._timeout = timeout
        self._signs_of_life: dict[str, tuple[int, int]] = {}
        self._last_heard: dict[str, float] = {}
        self._last_arrival = time.monotonic()
        self._stage = Progress.STARTING
        self.announce()

    def wait_until_all_are_warm(self) -> None:
        notice_at = time.monotonic() + PATIENCE_SECONDS

        def sleep() -> None:
            nonlocal notice_at
            time.sleep(_POLL_SECONDS)
            if time.monotonic() > notice_at:
                log.info("Waiting for the other processes to warm up")
                notice_at = math.inf

        self._reach(Progress.WARM, sleep)

    def keep_busy_until_all_finish(self, keep_busy: Callable[[], None]) -> None:
        with contextlib.suppress(SiblingLost):  # Our own rates are all in.
            self._reach(Progress.MEASURED, keep_busy)
        self._stop.watchers.remove(self.watch)

    def announce(self, signal_number: int = 0) -> None:
        state = {"pid": psutil.Process().pid, "stage": self._stage, "signal": signal_number}
        write_json(self._our_file, state, durable=False)

    def watch(self) -> None:
        """Show that this process is alive, and raise if a sibling has stopped or stalled."""
        with writing(self._our_file):
            self._our_file.touch()
        states = {}
        for device, path in self._sibling_files.items():
            state, touched_at = _read(path)
            states[device] = state
            if state:
                self._note_life(device, (touched_at, _cpu_seconds_while_starting(state)))
        for device, state in states.items():
            self._check_sibling(device, state)

    def _check_sibling(self, device: str, state: dict[str, int]) -> None:
        if state.get("signal"):
            raise Interrupted(state["signal"])
        if state and not is_running(state["pid"]):
            raise SiblingLost(f"the process on device {device} has ended early: see its output")
        # A launcher may start its processes one by one, however long that takes in all.
        silent_since = self._last_heard.get(device, self._last_arrival)
        if time.monotonic() - silent_since > self._timeout:
            fault = "has stalled" if state else "never arrived"
            raise SiblingLost(
                f"the process on device {device} {fault} (--peer-timeout {self._timeout:g}): "
                "see its output, or raise the timeout"
            )

    def _note_life(self, device: str, signs: tuple[int, int]) -> None:
        if device not in self._signs_of_life:
            self._last_arrival = time.monotonic()
        if signs != self._signs_of_life.get(device):
            self._signs_of_life[device] = signs
            self._last_heard[device] = time.monotonic()

    def _reach(self, stage: Progress, meanwhile: Callable[[], None]) -> None:
        self._stage = stage
        self.announce()
        while not self._all_have_reached(stage):
            self._stop.check()
            meanwhile()

    def _all_have_reached(self, stage: Progress) -> bool:
        for path in self._sibling_files.values():
            state, _ = _read(path)
            if state.get("stage", Progress.STARTING) < stage:
                return False
        return True


@contextlib.contextmanager
def join_siblings(launcher: LauncherInfo, stop: StopRequest, timeout: float) -> Iterator[Siblings]:
    if launcher.meeting is None or len(launcher.devices) < 2:
        yield Siblings()
        return
    barrier = _Barrier(launcher, stop, timeout)
    stop.watchers.append(barrier.watch)
    try:
        yield barrier
    except Interrupted as interruption:
        with contextlib.suppress(OSError):
            barrier.announce(interruption.signal_number)
        raise


@dataclass(frozen=True)
class Process:
    """This process among those that its launcher started, and its reasons to stop."""

    launcher: LauncherInfo
    stop: StopRequest = field(default_factory=StopRequest)
    siblings: Siblings = field(default_factory=Siblings)


@contextlib.contextmanager
def join_launch(launcher: LauncherInfo, peer_timeout: float | None) -> Iterator[Process]:
    """Meet the siblings. A signal, a lost sibling or the launcher's end then stops the work."""
    timeout = peer_timeout or TrainingFlags.peer_timeout

    def watch_the_launcher() -> None:
        for pid in (launcher.launcher_pid, launcher.torchrun_pid):
            if pid and not is_running(pid):
                raise Interrupted(signal.SIGTERM)

    with stop_on_signals() as stop, join_siblings(launcher, stop, timeout) as siblings:
        stop.watchers.append(watch_the_launcher)
        yield Process(launcher, stop, siblings)


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _cpu_seconds_while_starting(state: dict[str, int]) -> int:
    """Return the CPU time of a sibling that is still starting, as a sign of its life.

    A search for kernels, or compiling, can keep it from its file for many minutes. Only whole
    seconds count, since the threads of a stalled process still use a little time.
    """
    if state["stage"] > Progress.STARTING:
        return 0
    try:
        times = psutil.Process(state["pid"]).cpu_times()
    except psutil.NoSuchProcess:
        return 0
    return int(times.user + times.system + times.children_user + times.children_system)


def _read(path: Path) -> tuple[dict[str, int], int]:
    """Return a sibling's state, and when it was last touched. It is empty until it arrives."""
    try:
        return json.loads(path.read_bytes()), path.stat().st_mtime_ns
    except OSError:
        return {}, 0
