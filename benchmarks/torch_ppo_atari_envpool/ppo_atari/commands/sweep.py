"""`ppo-atari sweep`: a grid of env counts and CPU budgets, with an output folder for each point."""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from ppo_atari.config import Config, command_line
from ppo_atari.config.config import ENVS_PER_CPU_WITH_ACCELERATOR
from ppo_atari.config.flags import UNSTATED_MINIBATCHES, NetworkWidth, override
from ppo_atari.config.options import CpuCount, EnvCount, Options, flag
from ppo_atari.envs.atari import resolve_game
from ppo_atari.errors import ERROR_PREFIX, STOP_SIGNALS, Interrupted, Refused, RunFailed
from ppo_atari.host import limits
from ppo_atari.host.cpus import find_budget
from ppo_atari.host.machine import read_cpus
from ppo_atari.report import terminal
from ppo_atari.report.runs import read_run
from ppo_atari.report.summary import summarise
from ppo_atari.results.records import SCHEMA, SWEEP_FILE, SWEEP_PLOT_FILE
from ppo_atari.results.sweep import Point, Sweep
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.runtime.stopping import StopRequest, stop_on_signals
from ppo_atari.util.files import (
    PACK,
    FolderInUse,
    LockedFolder,
    check_writable,
    default_parent,
    json_bytes,
    json_text,
    new_folder,
    read_record,
)
from ppo_atari.util.text import ProgressBar

_LENGTH = {"num_iterations": 13}


@dataclass(frozen=True)
class SweepOptions(Options):
    """Measure a grid of env counts, CPU budgets and ResNet widths. Other flags go to `train`.

    A point has 13 iterations unless they say otherwise. Repeat the command to continue a sweep.
    """

    num_envs: tuple[EnvCount, ...] = ()
    """Env counts. Left out: 1, 4 and 16 for each CPU of the budget."""
    cpus: tuple[CpuCount, ...] = ()
    """CPU budgets. Left out: the powers of two up to the budget, and the budget."""
    network_width: tuple[NetworkWidth, ...] = ()
    """Widths of the ResNet. The defaults are then the whole budget, and 8 envs for each CPU."""
    output_dir: Path | None = None
    """Where the points, sweep.json and sweep.png go. Left out: a folder under runs/."""
    json: bool = False
    """Print JSON."""


def run(words: Sequence[str]) -> None:
    command_line.show_help_if_asked(SweepOptions, words, "ppo-atari sweep")
    typed: list[str] = []
    options = SweepOptions(**command_line.read(SweepOptions, words, others=typed))
    given = override(_LENGTH, command_line.read(Config, typed))
    for name in {"resume", "envs_per_cpu"} & set(given):
        raise Refused(f"{flag(name)} does not apply to a sweep: drop it")
    if options.network_width:
        given.setdefault("network", "resnet")
    resolve_game(Config(**given, network_width=max(options.network_width, default=1)).env_id)
    points = grid(options.num_envs, options.cpus, options.network_width, find_budget().count)
    asked = Sweep(sorted(command_line.to_words(given)), points, sized_minibatches=True)
    with closing(claim_folder(asked, options.output_dir)) as folder:
        found = with_stored(asked, folder.path)
        if not found.sized_minibatches and Config(**given).algorithm == "ppo":
            given = override({"num_minibatches": UNSTATED_MINIBATCHES}, given)
        _measure(found, {"checkpoint_every": 0} | given, folder)
        from ppo_atari.report.plots import sweep_chart

        folder.write(SWEEP_PLOT_FILE, sweep_chart(found))
    print(
        json_text(found.as_json(), indent=2)
        if options.json
        else terminal.of_sweep(found, folder.path)
    )
    if found.best is None:
        raise RunFailed(f"every point failed, the first with: {found.points[0].error}")


def _measure(found: Sweep, given: dict[str, Any], folder: LockedFolder) -> None:
    with (
        stop_on_signals() as stop,
        closing(ProgressBar("point", len(found.points), sys.stderr)) as bar,
    ):
        bar.say(f"Writing to {folder.path}. If this is interrupted, the same command continues it.")
        for done, point in enumerate(found.points):
            if point.status != "ok":
                stop.check()
                bar.show(done, f"measuring {point}", always=True)
                _measure_point(point, given, folder.path, stop)
                _save(found, folder)
        bar.show(len(found.points), "done")


_POLL_SECONDS = 0.1
_TURN_POLLS = 30


def _measure_point(
    point: Point, given: dict[str, Any], sweep_folder: Path, stop: StopRequest
) -> None:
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
    allowed = read_cpus(os.sched_getaffinity(0), limits.SYSTEM_ROOT)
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
        _save(with_stored(asked, output_dir), folder)
        on_failure.pop_all()
    return folder


def _save(found: Sweep, folder: LockedFolder) -> None:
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
