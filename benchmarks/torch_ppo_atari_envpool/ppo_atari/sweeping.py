"""A grid of env counts and CPU budgets. Each point is a `train` output folder of its own."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from . import flags, launch
from .errors import Refused
from .host import cgroups, topology
from .launch import Launch
from .paths import PACK
from .report.columns import columns
from .report.runs import read_run
from .signals import StopRequest

GOOD_ENOUGH = 0.95

_POLL_SECONDS = 0.1


@dataclass
class Point:
    num_envs: int
    cpus: int
    status: str = "waiting"
    """Then ok or failed."""
    steps_per_second: float | None = None
    std_percent: float | None = None
    error: str | None = None
    folder: str | None = None


def measure(point: Point, given: dict[str, Any], sweep_folder: Path, stop: StopRequest) -> None:
    """Fills the point in. A signal leaves it waiting."""
    stem = f"envs{point.num_envs}-cpus{point.cpus}"
    names = (stem if attempt == 1 else f"{stem}.{attempt}" for attempt in count(1))
    folder = next(sweep_folder / name for name in names if not (sweep_folder / name).exists())
    own = {"num_envs": point.num_envs, "cpus": point.cpus, "output_dir": folder}
    status, message = _train(flags.to_words(given | own), point.cpus, stop)
    if status:
        stop.check()
    point.folder = folder.name
    point.status, point.error = "failed", message or f"exit status {status}"
    if status == 0:
        figures = columns(read_run(folder))
        point.status, point.error = "ok", None
        point.steps_per_second, point.std_percent = figures["perf"], figures["std%"]


def _train(words: list[str], cpus: int, stop: StopRequest) -> tuple[int, str]:
    """A fresh process, on no more CPUs than its budget: a thread count alone is no limit."""
    allowed = topology.read_cpus(os.sched_getaffinity(0), cgroups.ROOT)
    chosen = [cpu.id for cpu in sorted(allowed)[:cpus]]
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [sys.executable, str(PACK / "main.py"), *words],
            env=os.environ | {launch.VARIABLE: Launch(launcher_pid=os.getpid()).encoded()},
            stdout=subprocess.DEVNULL,
            stderr=errors,
            preexec_fn=lambda: os.sched_setaffinity(0, chosen),
        )
        while process.poll() is None:
            time.sleep(_POLL_SECONDS)
            if stop.signal_number:
                process.send_signal(signal.SIGTERM)
                process.wait()
        errors.seek(0)
        lines = errors.read().decode(errors="replace").splitlines()
    return process.returncode, lines[-1].removeprefix("error: ") if lines else ""


def best(points: list[Point]) -> Point | None:
    return max(_measured(points), key=lambda point: point.steps_per_second or 0, default=None)


def enough(points: list[Point]) -> Point | None:
    """The best point of the smallest budget that comes within 5% of the best rate."""
    if (fastest := best(points)) is None:
        return None
    least = GOOD_ENOUGH * (fastest.steps_per_second or 0)
    close = [point for point in _measured(points) if (point.steps_per_second or 0) >= least]
    return min(close, key=lambda point: (point.cpus, -(point.steps_per_second or 0)))


def grid(num_envs: tuple[int, ...], cpus: tuple[int, ...], budget: int) -> list[Point]:
    allowed = len(os.sched_getaffinity(0))
    if max(cpus, default=0) > allowed:
        raise Refused(
            f"--cpus {max(cpus)}: only {allowed} CPUs are allowed here; give at most that"
        )
    budgets = sorted(set(cpus) or {budget, *(2**power for power in range(budget.bit_length()))})
    counts = sorted(set(num_envs) or {budget, 4 * budget, 16 * budget})
    return [Point(envs, share) for envs in counts for share in budgets]


def _measured(points: list[Point]) -> list[Point]:
    return [point for point in points if point.status == "ok"]
