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
from typing import Annotated, Any

from ppo_atari.analysis.documents.writing import Outputs
from ppo_atari.analysis.verdicts.findings import BUSY_CPUS, DISTURBANCES, Verdict
from ppo_atari.analysis.verdicts.run_checks import check_run
from ppo_atari.commands.sweep.advice import Reading, rows_of
from ppo_atari.commands.sweep.runner import SweepRunner
from ppo_atari.config import Config, RunConfig, command_line
from ppo_atari.config.config import ENVS_PER_CPU_WITH_ACCELERATOR
from ppo_atari.config.flags import NetworkWidth, override
from ppo_atari.config.options import CpuCount, EnvCount, Options, flag
from ppo_atari.envs.game_names import resolve_game
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.cpus import find_budget
from ppo_atari.host.gpus import list_gpus
from ppo_atari.host.machine import describe_machine
from ppo_atari.launch.workloads import NamedWorkload, find_workload
from ppo_atari.results.older_runs import UNSTATED_MINIBATCHES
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
from ppo_atari.util.progress_bar import ProgressBar
from ppo_atari.util.reading import read_record
from ppo_atari.util.validation import Range
from ppo_atari.util.writing import json_bytes

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_TURN_POLLS = 30

_LENGTH = {"num_iterations": 13}
# A point has no use for a workload's values of these flags.
_NOT_OF_A_POINT = (
    *("num_iterations", "total_timesteps", "target_return", "max_seconds", "envs_per_cpu"),
    *("num_envs", "probe", "self_check", "checkpoint_every"),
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
    flags = _flags_of_a_point(options, workload, typed)
    config = _checked(flags, options)
    gpus = [] if config.asked_device == "cpu" else [str(gpu["device"]) for gpu in list_gpus()[1]]
    share = find_budget(devices=gpus)
    if workload and workload.flags.get("num_envs") and not options.num_envs:
        options = replace(options, num_envs=(workload.flags["num_envs"],))
    asked = Sweep(
        flags=sorted(command_line.to_words(flags)),
        points=grid(options, share.count),
        sized_minibatches=True,
        repeat=options.repeat,
    )

    with closing(_claim_folder(asked, options.output_dir)) as folder:
        sweep = _with_stored(asked, folder.path)
        if not sweep.sized_minibatches and config.algorithm == "ppo":
            flags = override({"num_minibatches": UNSTATED_MINIBATCHES}, flags)
        variables = workload.variables if workload else {}
        _measure(sweep, SweepRunner({"checkpoint_every": 0} | flags, variables, share), folder)
        reading = _save(sweep, folder)
        from ppo_atari.analysis.documents.charts import picture  # matplotlib is slow to load.

        folder.write(SWEEP_PLOT_FILE, picture(reading.chart(), "png"))
    outputs.write(reading.document())
    if reading.best is None:
        raise RunFailed(f"every point failed, the first with: {sweep.points[0].error}")


def _flags_of_a_point(
    options: SweepOptions, workload: NamedWorkload | None, typed: list[str]
) -> dict[str, Any]:
    """Return the flags that all points share, without those that the grid varies."""
    of_the_workload = workload.flags if workload else {}
    flags = {name: value for name, value in of_the_workload.items() if name not in _NOT_OF_A_POINT}
    flags = override(flags | _LENGTH, command_line.read(Config, typed))
    for name in ("resume", "auto_resume", "envs_per_cpu"):
        if name in flags:
            raise Refused(f"{flag(name)} does not apply to a sweep: drop it")
    if options.network_width:
        flags.setdefault("network", "resnet")
        flags.pop("network_width", None)
    return flags


def _checked(flags: dict[str, Any], options: SweepOptions) -> RunConfig:
    """Return a point's settings. What every point would refuse is refused here."""
    if options.network_width:
        flags = flags | {"network_width": max(options.network_width)}
    config = Config(**flags).with_defaults()
    resolve_game(config.env_id)
    return config


def grid(options: SweepOptions, share: int) -> list[Point]:
    """Return the points. `share` is the CPUs that one GPU gets when all of them are in use."""
    allowed = len(os.sched_getaffinity(0))
    if options.cpus and max(options.cpus) > allowed:
        raise Refused(
            f"--cpus {max(options.cpus)}: only {allowed} CPUs are allowed here; give at most that"
        )
    widths: list[int | None] = [None]
    if options.network_width:  # A wide network is slow, so only the widths vary unless asked.
        widths = [*sorted(set(options.network_width))]
        default_envs = [ENVS_PER_CPU_WITH_ACCELERATOR * share]
        default_cpus = [share]
    else:
        default_envs = [share, 4 * share, 16 * share]
        twice = min(2 * share, find_budget().count)
        default_cpus = [max(1, share // 4), max(1, share // 2), share, twice]
    env_counts = sorted(set(options.num_envs or default_envs))
    budgets = sorted(set(options.cpus or default_cpus))
    places = itertools.product(env_counts, budgets, widths)
    return [Point(envs, cpus, network_width=width) for envs, cpus, width in places]


def _measure(sweep: Sweep, runner: SweepRunner, folder: LockedFolder) -> None:
    """The repeats come in rounds, so that a change in the machine's speed reaches every point."""
    for point in sweep.points:
        to_repeat = set()
        for row in rows_of(point, folder.path):
            for finding in check_run(row):
                if finding.verdict == Verdict.FAIL or finding.kind in BUSY_CPUS | DISTURBANCES:
                    to_repeat.add(row.run.name)
        point.keep_only([name for name in point.folders if name not in to_repeat])
    turns = list(itertools.product(range(1, sweep.repeat + 1), sweep.points))
    with stop_on_signals() as stop, closing(ProgressBar("run", len(turns), sys.stderr)) as bar:
        bar.say(f"Writing to {folder.path}. If this is interrupted, the same command continues it.")
        for done, (repeat, point) in enumerate(turns):
            if point.status != "failed" and len(point.folders) < repeat:
                stop.check()
                bar.show(done, f"measuring {point}", always=True)
                runner.measure(point, folder.path, stop)
                _save(sweep, folder)
        bar.show(len(turns), "done")


def _claim_folder(asked: Sweep, output_dir: Path | None) -> LockedFolder:
    """Lock this sweep's folder, and write its sweep.json. Refuse if the sweep is running."""
    with ExitStack() as choosing, ExitStack() as on_failure:
        if output_dir is None:
            runs = default_parent("runs")
            # So that the second of two sweeps that start together finds the first one's folder.
            turn = _wait_for_turn(runs)
            if turn:
                choosing.callback(turn.close)
            output_dir = _last_in(runs, asked) or new_folder(runs, "sweep", "--output-dir")
        check_writable(output_dir / SWEEP_FILE, "--output-dir")
        folder = on_failure.enter_context(closing(LockedFolder(output_dir, "--output-dir")))
        _save(_with_stored(asked, output_dir), folder)
        on_failure.pop_all()
    return folder


def _save(sweep: Sweep, folder: LockedFolder) -> Reading:
    folder.verify()
    reading = Reading(sweep, folder.path)
    folder.write(SWEEP_FILE, json_bytes(reading.data()))
    return reading


def _wait_for_turn(runs: Path) -> LockedFolder | None:
    for _ in range(_TURN_POLLS):
        with suppress(FolderInUse):
            return LockedFolder(runs, "--output-dir")
        time.sleep(_POLL_SECONDS)
    return None  # It is some run's own output folder.


def _last_in(runs: Path, asked: Sweep) -> Path | None:
    """Return this machine's newest unfinished sweep of the same grid and flags, if any."""
    for path in sorted(runs.glob(f"sweep.*/{SWEEP_FILE}"), reverse=True):
        with suppress(Refused):
            places = {point.place for point in read_record(path, Sweep, SCHEMA).points}
            is_same = places == {point.place for point in asked.points}
            if is_same and _with_stored(asked, path.parent).is_unfinished:
                return path.parent
    return None


def _with_stored(asked: Sweep, folder: Path) -> Sweep:
    """Return the sweep that is asked for, with the points that the folder has already."""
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
    rows = [row for point in stored.points for row in rows_of(point, folder)]
    for row in rows:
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
