"""`ppo-atari bench`: main.py under the real voir, for those who have no milabench."""

import os
import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from ppo_atari.commands import compare
from ppo_atari.commands.report import Report
from ppo_atari.config import Config, command_line
from ppo_atari.config.flags import override
from ppo_atari.config.options import Options
from ppo_atari.envs.game_names import resolve_game
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.machine import host_name
from ppo_atari.launch.commands import Command, commands_for, find_gpus, log_a_failure
from ppo_atari.launch.like import workload_like
from ppo_atari.launch.processes import run_all
from ppo_atari.launch.workloads import find_workload
from ppo_atari.measurements.loading import load_run
from ppo_atari.measurements.rows import Measurement
from ppo_atari.output.writing import Outputs
from ppo_atari.runtime.stopping import StopRequest, stop_on_signals
from ppo_atari.util.folders import LockedFolder, default_parent, new_folder
from ppo_atari.util.progress import ProgressBar
from ppo_atari.util.records import Range
from ppo_atari.util.text import is_file_name
from ppo_atari.verdicts.assessment import assess_run
from ppo_atari.verdicts.comparison import Side
from ppo_atari.verdicts.policy import refuse_a_failed_run


@dataclass(frozen=True)
class BenchOptions(Options):
    """Run the benchmark through voir alone. Other flags go to main.py: see `train --help`."""

    config: Path | None = None
    """A milabench config, or the name of one in the pack's configs/. Left out: dev.yaml."""
    select: str | None = None
    """The entry to run, if the config or the stored run has several."""
    base: Path | None = None
    """The run goes into BASE/runs/. Left out: MILABENCH_BASE, else ./base."""
    run_name: str | None = None
    """The run folder's name. Left out: the host, the date and the time."""
    processes: Annotated[int, Range(1, 256)] | None = None
    """Processes, or ranks, to start. Left out: one for each GPU, or one where there is none."""
    repeat: Annotated[int, Range(1, 1000)] = 1
    """Run it so many times in fresh processes, for an interval between runs."""
    like: Path | None = None
    """Repeat the workload of this stored run, and list what differs from it."""


def run(words: Sequence[str]) -> None:
    command_line.show_help_if_asked(BenchOptions, words, "ppo-atari bench")
    typed: list[str] = []
    options = BenchOptions(**command_line.read(BenchOptions, words, others=typed))
    given = command_line.read(Config, typed)
    stored = _stored_run(options)
    model = next((row for row in reversed(stored) if row.flags), stored[0]) if stored else None
    workload = workload_like(model) if model else find_workload(options.config, options.select)
    config = Config(**override(workload.flags, given)).with_defaults()
    if options.repeat > 1 and (config.output_dir or config.resume):
        raise Refused("--repeat gives each run a folder of its own: drop --output-dir and --resume")
    if workload.machines > 1:
        raise Refused(
            f"{workload.name} needs {workload.machines} nodes, and bench runs on one: use "
            "milabench with a system file, or torchrun on each node (see docs/clusters.md)"
        )
    resolve_game(config.env_id, quiet=True)
    ranks = model.ranks if model and not workload.per_gpu else None
    try:
        gpus = find_gpus(options.processes or ranks, config)
    except RunFailed as error:
        with closing(_new_run_folder(options)) as folder:
            log_a_failure(workload, folder.path, error)
        raise
    with closing(_new_run_folder(options)) as folder, stop_on_signals() as stop:
        for repeat in range(options.repeat) if options.repeat > 1 else [None]:
            if repeat is not None:
                print(f"Run {repeat + 1} of {options.repeat}", flush=True)
            _run_once(commands_for(workload, typed, gpus, folder.path, repeat), folder, stop)
            if stop.signal_number:
                break
    assessment = assess_run(load_run(folder.path))
    print()
    Outputs("bench").write(Report(assessment).document(short=True))
    if stored:
        print("\nA is the stored run, and B this one.\n")
        sides = [Side("A", stored[0].run, assess_run(stored)), Side("B", folder.path, assessment)]
        Outputs("bench").write(compare.document([sides]))
    stop.check()
    refuse_a_failed_run(assessment.findings)


def _stored_run(options: BenchOptions) -> list[Measurement]:
    if options.like and options.config:
        raise Refused("--like and --config each name a workload: drop one of them")
    if not options.like:
        return []
    return load_run(options.like, options.select)


def _run_once(commands: list[Command], folder: LockedFolder, stop: StopRequest) -> None:
    with closing(Display(commands)) as display:
        statuses = run_all(commands, folder.path, stop, display.show)
    folder.verify()
    if Refused.exit_status in statuses and not stop.signal_number:
        raise Refused(f"main.py refused to run, for the reason above. Its log is in {folder.path}")


def _new_run_folder(options: BenchOptions) -> LockedFolder:
    base = options.base or Path(os.environ.get("MILABENCH_BASE") or default_parent("base"))
    parent, name = base.expanduser().absolute() / "runs", options.run_name
    if name is None:
        return LockedFolder(new_folder(parent, f"bench.{host_name()}", "--base"), "--base")
    if not is_file_name(name):
        raise Refused(f"--run-name {name!r}: give a short name without a slash")
    if (parent / name).is_dir() and any((parent / name).iterdir()):
        raise Refused(f"--run-name {name!r}: {parent / name} holds a run already; choose another")
    return LockedFolder(parent / name, "--base")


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
