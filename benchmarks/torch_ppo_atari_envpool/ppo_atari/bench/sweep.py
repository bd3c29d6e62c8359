"""A grid of env counts and CPU budgets. Each point is a `train` output folder of its own."""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from ppo_atari.config import command_line
from ppo_atari.config.training import ENVS_PER_CPU_WITH_ACCELERATOR
from ppo_atari.errors import ERROR_PREFIX, STOP_SIGNALS, Interrupted, Refused
from ppo_atari.host import cgroups, topology
from ppo_atari.report.runs import read_run
from ppo_atari.report.summary import summarise
from ppo_atari.results.files import SCHEMA, SWEEP_FILE
from ppo_atari.results.sweep import Point, Sweep
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.runtime.signals import StopRequest
from ppo_atari.util.file_reading import read_record
from ppo_atari.util.file_writing import json_bytes
from ppo_atari.util.locked_folder import FolderInUse, LockedFolder
from ppo_atari.util.paths import PACK, check_writable, default_parent, new_folder

_POLL_SECONDS = 0.1
_TURN_POLLS = 30


def measure(point: Point, given: dict[str, Any], sweep_folder: Path, stop: StopRequest) -> None:
    """Fills the point in. A signal leaves it waiting."""
    stem = f"envs{point.num_envs}-cpus{point.cpus}"
    stem += f"-width{point.network_width}" if point.network_width else ""
    names = (stem if attempt == 1 else f"{stem}.{attempt}" for attempt in count(1))
    folder = next(sweep_folder / name for name in names if not (sweep_folder / name).exists())
    own = {"num_envs": point.num_envs, "cpus": point.cpus, "output_dir": folder}
    own |= {"network_width": point.network_width} if point.network_width else {}
    status, message = train_afresh(command_line.to_words(given | own), point.cpus, stop)
    if status:
        stop.check()
    if status - 128 in STOP_SIGNALS:  # The point was not at fault, and stays waiting.
        raise Interrupted(status - 128)
    point.folder = folder.name
    point.status, point.error = "failed", message or f"exit status {status}"
    if status == 0:
        summary = summarise(read_run(folder))
        columns, phases = summary.columns, summary.phases
        point.network_share = summary.device_busy or phases["inference"] + phases["update"]
        point.status, point.error = "ok", None
        point.steps_per_second, point.std_percent = columns.perf, columns.std_percent


def train_afresh(words: list[str], cpus: int, stop: StopRequest) -> tuple[int, str]:
    """A fresh process, on no more CPUs than its budget: a thread count alone is no limit."""
    allowed = topology.read_cpus(os.sched_getaffinity(0), cgroups.ROOT)
    chosen = [cpu.id for cpu in sorted(allowed)[:cpus]]
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [sys.executable, str(PACK / "main.py"), *words],
            env=os.environ | LauncherInfo(launcher_pid=os.getpid()).as_variables(),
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
    return process.returncode, lines[-1].removeprefix(ERROR_PREFIX) if lines else ""


def grid(
    num_envs: tuple[int, ...], cpus: tuple[int, ...], widths: tuple[int, ...], budget: int
) -> list[Point]:
    allowed = len(os.sched_getaffinity(0))
    if max(cpus, default=0) > allowed:
        raise Refused(
            f"--cpus {max(cpus)}: only {allowed} CPUs are allowed here; give at most that"
        )
    if widths:  # A wide network is slow, so only the widths vary unless more is asked for.
        cpus, num_envs = cpus or (budget,), num_envs or (ENVS_PER_CPU_WITH_ACCELERATOR * budget,)
    budgets = sorted(set(cpus) or {budget, *(2**power for power in range(budget.bit_length()))})
    counts = sorted(set(num_envs) or {budget, 4 * budget, 16 * budget})
    in_order: list[int | None] = [*sorted(set(widths))]
    places = itertools.product(counts, budgets, in_order or [None])
    return [Point(envs, share, network_width=width) for envs, share, width in places]


def claim_folder(asked: Sweep, output_dir: Path | None) -> LockedFolder:
    """The folder of this sweep, with its sweep.json. Refuses if the same sweep is running."""
    with ExitStack() as choosing, ExitStack() as on_failure:
        if output_dir is None:
            runs = default_parent("runs")
            # So that the second of two sweeps that start together finds the first one's folder.
            if turn := _wait_for_turn(runs):
                choosing.callback(turn.close)
            output_dir = _unfinished_in(runs, asked) or new_folder(runs, "sweep", "--output-dir")
        check_writable(output_dir / SWEEP_FILE, "--output-dir")
        folder = on_failure.enter_context(closing(LockedFolder(output_dir, "--output-dir")))
        save(with_stored(asked, output_dir), folder)
        on_failure.pop_all()
    return folder


def save(found: Sweep, folder: LockedFolder) -> None:
    folder.verify()
    folder.write(SWEEP_FILE, json_bytes(found.as_json()))


def _wait_for_turn(runs: Path) -> LockedFolder | None:
    for _ in range(_TURN_POLLS):
        with suppress(FolderInUse):
            return LockedFolder(runs, "--output-dir")
        time.sleep(_POLL_SECONDS)
    return None  # It is some run's own output folder.


def _unfinished_in(runs: Path, asked: Sweep) -> Path | None:
    """The folder of the newest sweep of the same grid and flags that has points left."""
    for path in sorted(runs.glob(f"sweep.*/{SWEEP_FILE}"), reverse=True):
        with suppress(Refused):
            stored = read_record(path, Sweep, SCHEMA)
            same = stored.flags == asked.flags and stored.by_place.keys() == asked.by_place.keys()
            if same and any(point.status == "waiting" for point in stored.points):
                return path.parent
    return None


def with_stored(asked: Sweep, folder: Path) -> Sweep:
    if not (folder / SWEEP_FILE).exists():
        return asked
    stored = read_record(folder / SWEEP_FILE, Sweep, SCHEMA)
    if stored.flags != asked.flags:
        raise Refused(
            f"--output-dir {folder} holds a sweep with other flags ({' '.join(stored.flags)}): "
            "give those, or choose another folder"
        )
    by_place = asked.by_place | stored.by_place
    return replace(stored, points=[by_place[place] for place in sorted(by_place)])
