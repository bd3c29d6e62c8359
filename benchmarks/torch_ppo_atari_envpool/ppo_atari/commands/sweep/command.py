"""Measuring a grid of env counts and CPU budgets, with an output folder for each run of a point."""

import itertools
import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from ppo_atari.commands.sweep.advice import Reading, rows_of
from ppo_atari.config import Config, command_line
from ppo_atari.config.config import ENVS_PER_CPU_WITH_ACCELERATOR
from ppo_atari.config.flags import UNSTATED_MINIBATCHES, NetworkWidth, override
from ppo_atari.config.options import CpuCount, EnvCount, Options, flag
from ppo_atari.envs.game_names import resolve_game
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.cpus import find_budget
from ppo_atari.host.gpus import list_gpus
from ppo_atari.host.machine import describe_machine
from ppo_atari.launch.sweep_runner import SweepRunner
from ppo_atari.launch.workloads import find_workload
from ppo_atari.output.writing import Outputs
from ppo_atari.results.records import SCHEMA, SWEEP_FILE, SWEEP_PLOT_FILE
from ppo_atari.results.sweep import Point, Sweep
from ppo_atari.runtime.stopping import stop_on_signals
from ppo_atari.util.folders import (
    FolderInUse,
    LockedFolder,
    check_writable,
    default_parent,
    new_folder,
)
from ppo_atari.util.progress import ProgressBar
from ppo_atari.util.reading import read_record
from ppo_atari.util.records import Range
from ppo_atari.util.writing import json_bytes
from ppo_atari.verdicts.checks import check_run
from ppo_atari.verdicts.policy import BUSY_CPUS, DISTURBANCES, Verdict

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_TURN_POLLS = 30

_LENGTH = {"num_iterations": 13}
# A workload's own, which a point has no use for.
_NOT_OF_A_POINT = (
    *("num_iterations", "total_timesteps", "target_return", "max_seconds", "envs_per_cpu"),
    *("probe", "self_check", "checkpoint_every"),
)


@dataclass(frozen=True)
class SweepOptions(Options):
    """Measure a grid of env counts, CPU budgets and ResNet widths. Other flags go to `train`.

    A point has 13 iterations unless they say otherwise. Repeat the command to continue a sweep.
    """

    config: Path | None = None
    """A workload, as for `bench`, whose flags the others override."""
    num_envs: tuple[EnvCount, ...] = ()
    """Env counts. Left out: the workload's, else 1, 4 and 16 for each CPU of one GPU's share."""
    cpus: tuple[CpuCount, ...] = ()
    """CPU budgets, in hardware threads. Left out: from a quarter of one GPU's share to twice it."""
    network_width: tuple[NetworkWidth, ...] = ()
    """Widths of the ResNet. The defaults are then one GPU's share, and 8 envs for each CPU."""
    repeat: Annotated[int, Range(1, 1000)] = 1
    """Runs of each point, so that a smaller difference can be told from noise."""
    output_dir: Path | None = None
    """Where the points, sweep.json and sweep.png go. Left out: a folder under runs/."""
    json: bool = False
    """Print JSON."""
    html: Path | None = None
    """Also write a page with a chart to this file."""


def run(words: Sequence[str]) -> None:
    command_line.show_help_if_asked(SweepOptions, words, "ppo-atari sweep")
    typed: list[str] = []
    options = SweepOptions(**command_line.read(SweepOptions, words, others=typed))
    outputs = Outputs("sweep", options.json, options.html)
    workload = find_workload(options.config, None) if options.config else None
    own = {
        x: value
        for x, value in (workload.flags if workload else {}).items()
        if x not in _NOT_OF_A_POINT
    }
    envs = own.pop("num_envs", None)
    given = override(own | _LENGTH, command_line.read(Config, typed))
    for name in {"resume", "auto_resume", "envs_per_cpu"} & set(given):
        raise Refused(f"{flag(name)} does not apply to a sweep: drop it")
    if options.network_width:
        given = {"network": "resnet"} | given | {"network_width": max(options.network_width)}
    config = Config(**given).with_defaults()
    resolve_game(config.env_id)
    if options.network_width:
        del given["network_width"]
    gpus = [] if config.asked_device == "cpu" else [str(gpu["device"]) for gpu in list_gpus()[1]]
    share = find_budget(devices=gpus)
    points = grid(replace(options, num_envs=options.num_envs or (envs,) * bool(envs)), share.count)
    asked = Sweep(sorted(command_line.to_words(given)), points, True, options.repeat)
    with closing(_claim_folder(asked, options.output_dir)) as folder:
        found = _with_stored(asked, folder.path)
        if not found.sized_minibatches and config.algorithm == "ppo":
            given = override({"num_minibatches": UNSTATED_MINIBATCHES}, given)
        runner = SweepRunner(
            {"checkpoint_every": 0} | given, workload.variables if workload else {}, share
        )
        _measure(found, runner, folder)
        from ppo_atari.output.charts import picture

        reading = _save(found, folder)
        folder.write(SWEEP_PLOT_FILE, picture(reading.chart(), "png"))
    outputs.write(reading.document())
    if reading.best is None:
        raise RunFailed(f"every point failed, the first with: {found.points[0].error}")


def grid(options: SweepOptions, share: int) -> list[Point]:
    """`share` is the CPUs that one of this machine's GPUs gets when all are in use."""
    cpus, envs, allowed = options.cpus, options.num_envs, len(os.sched_getaffinity(0))
    if max(cpus, default=0) > allowed:
        raise Refused(
            f"--cpus {max(cpus)}: only {allowed} CPUs are allowed here; give at most that"
        )
    if options.network_width:  # A wide network is slow, so only the widths vary unless asked.
        cpus, envs = cpus or (share,), envs or (ENVS_PER_CPU_WITH_ACCELERATOR * share,)
    around = (max(1, share // 4), max(1, share // 2), share, min(2 * share, find_budget().count))
    widths: list[int | None] = [*sorted(set(options.network_width))]
    counts = sorted(set(envs or (share, 4 * share, 16 * share)))
    places = itertools.product(counts, sorted(set(cpus or around)), widths or [None])
    return [Point(count, budget, network_width=width) for count, budget, width in places]


def _measure(found: Sweep, runner: SweepRunner, folder: LockedFolder) -> None:
    """The repeats come in rounds, so that a change in the machine's mood reaches every point."""
    for point in found.points:
        to_repeat = set()
        for row in rows_of(point, folder.path):
            for finding in check_run(row):
                if finding.verdict == Verdict.FAIL or finding.kind in BUSY_CPUS | DISTURBANCES:
                    to_repeat.add(row.run.name)
        point.keep_only([name for name in point.folders if name not in to_repeat])
    turns = list(itertools.product(range(1, found.repeat + 1), found.points))
    with stop_on_signals() as stop, closing(ProgressBar("run", len(turns), sys.stderr)) as bar:
        bar.say(f"Writing to {folder.path}. If this is interrupted, the same command continues it.")
        for done, (repeat, point) in enumerate(turns):
            if point.status != "failed" and len(point.folders) < repeat:
                stop.check()
                bar.show(done, f"measuring {point}", always=True)
                runner.measure(point, folder.path, stop)
                _save(found, folder)
        bar.show(len(turns), "done")


def _claim_folder(asked: Sweep, output_dir: Path | None) -> LockedFolder:
    """The folder of this sweep, with its sweep.json. Refuses if the same sweep is running."""
    with ExitStack() as choosing, ExitStack() as on_failure:
        if output_dir is None:
            runs = default_parent("runs")
            # So that the second of two sweeps that start together finds the first one's folder.
            if turn := _wait_for_turn(runs):
                choosing.callback(turn.close)
            output_dir = _last_in(runs, asked) or new_folder(runs, "sweep", "--output-dir")
        check_writable(output_dir / SWEEP_FILE, "--output-dir")
        folder = on_failure.enter_context(closing(LockedFolder(output_dir, "--output-dir")))
        _save(_with_stored(asked, output_dir), folder)
        on_failure.pop_all()
    return folder


def _save(found: Sweep, folder: LockedFolder) -> Reading:
    folder.verify()
    reading = Reading(found, folder.path)
    folder.write(SWEEP_FILE, json_bytes(reading.data()))
    return reading


def _wait_for_turn(runs: Path) -> LockedFolder | None:
    for _ in range(_TURN_POLLS):
        with suppress(FolderInUse):
            return LockedFolder(runs, "--output-dir")
        time.sleep(_POLL_SECONDS)
    return None  # It is some run's own output folder.


def _last_in(runs: Path, asked: Sweep) -> Path | None:
    """The folder of this machine's newest sweep of the same grid and flags that has runs left."""
    for path in sorted(runs.glob(f"sweep.*/{SWEEP_FILE}"), reverse=True):
        with suppress(Refused):
            places = {point.place for point in read_record(path, Sweep, SCHEMA).points}
            is_same = places == {point.place for point in asked.points}
            if is_same and _with_stored(asked, path.parent).is_unfinished:
                return path.parent
    return None


def _with_stored(asked: Sweep, folder: Path) -> Sweep:
    if not (folder / SWEEP_FILE).exists():
        return asked
    stored = read_record(folder / SWEEP_FILE, Sweep, SCHEMA)
    if stored.flags != asked.flags:
        raise Refused(
            f"--output-dir {folder} holds a sweep with other flags ({' '.join(stored.flags)}): "
            "give those, or choose another folder"
        )
    for point in stored.points:
        _drop_damaged_runs(point, folder)
    here = describe_machine()
    for row in (row for point in stored.points for row in rows_of(point, folder)):
        if (row.host, row.result.machine.cpu) != (here.hostname, here.cpu):
            raise Refused(
                f"--output-dir {folder} holds a sweep of another machine ({row.host}, "
                f"{row.result.machine.cpu}): choose another folder, or `ppo-atari report` it"
            )
    by_place = {point.place: point for point in [*asked.points, *stored.points]}
    points = [by_place[place] for place in sorted(by_place)]
    return replace(stored, points=points, repeat=max(stored.repeat, asked.repeat))


def _drop_damaged_runs(point: Point, folder: Path) -> None:
    """Forget the point's runs that cannot be read, so that they are measured again."""
    for name in point.folders:
        try:
            rows_of(replace(point, folder=name, repeats=[]), folder)
        except Refused:
            point.keep_only([other for other in point.folders if other != name])
