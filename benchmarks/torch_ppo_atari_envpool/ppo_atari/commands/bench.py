"""`ppo-atari bench`: main.py under the real voir, for those who have no milabench."""

import os
import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from ppo_atari.analysis.documents.writing import Outputs
from ppo_atari.analysis.reading.loading import load_run
from ppo_atari.analysis.reading.rows import Measurement
from ppo_atari.analysis.verdicts.comparison import Side
from ppo_atari.analysis.verdicts.findings import refuse_a_failed_run
from ppo_atari.analysis.verdicts.node_assessment import assess_run
from ppo_atari.commands import compare
from ppo_atari.commands.bench_like import workload_like
from ppo_atari.commands.report import Report
from ppo_atari.config import Config, command_line
from ppo_atari.config.flags import override
from ppo_atari.config.options import Options
from ppo_atari.envs.game_names import resolve_game
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.machine import host_name
from ppo_atari.launch.commands import Command, commands_for, find_gpus, log_a_failure
from ppo_atari.launch.processes import run_all
from ppo_atari.launch.workloads import find_workload
from ppo_atari.runtime.stopping import StopRequest, stop_on_signals
from ppo_atari.util.folders import LockedFolder, default_parent, new_folder, refuse_a_url
from ppo_atari.util.progress_bar import ProgressBar
from ppo_atari.util.text import is_file_name
from ppo_atari.util.validation import Range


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
    ranks = None
    if stored:
        original = _row_to_repeat(stored)
        workload = workload_like(original)
        if not workload.per_gpu:
            ranks = original.ranks
    else:
        workload = find_workload(options.config, options.select)
    config = Config(**override(workload.flags, given)).with_defaults()
    if options.repeat > 1 and (config.output_dir or config.resume):
        raise Refused("--repeat gives each run a folder of its own: drop --output-dir and --resume")
    if workload.machines > 1:
        raise Refused(
            f"{workload.name} needs {workload.machines} nodes, and bench runs on one: use "
            "milabench with a system file, or torchrun on each node (see docs/clusters.md)"
        )
    resolve_game(config.env_id, quiet=True)
    try:
        gpus = find_gpus(options.processes or ranks, config)
    except RunFailed as error:
        with closing(_new_run_folder(options)) as folder:
            log_a_failure(workload, folder.path, error)
        raise
    with closing(_new_run_folder(options)) as folder, stop_on_signals() as stop:
        for index in range(options.repeat):
            repeat = None  # A lone run has no number in its name.
            if options.repeat > 1:
                repeat = index
                print(f"Run {index + 1} of {options.repeat}", flush=True)
            commands = commands_for(workload, typed, gpus, folder.path, repeat)
            _run_once(commands, folder, stop)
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


def _row_to_repeat(stored: list[Measurement]) -> Measurement:
    """Return the last row that recorded its flags, or the first row if none did."""
    for row in reversed(stored):
        if row.flags:
            return row
    return stored[0]


def _run_once(commands: list[Command], folder: LockedFolder, stop: StopRequest) -> None:
    with closing(Display(commands)) as display:
        statuses = run_all(commands, folder.path, stop, display.show)
    folder.verify()
    if Refused.exit_status in statuses and not stop.signal_number:
        raise Refused(f"main.py refused to run, for the reason above. Its log is in {folder.path}")


def _new_run_folder(options: BenchOptions) -> LockedFolder:
    base = options.base or Path(os.environ.get("MILABENCH_BASE") or default_parent("base"))
    refuse_a_url(base, "MILABENCH_BASE")
    parent = base.expanduser().absolute() / "runs"
    name = options.run_name
    if name is None:
        folder = new_folder(parent, f"bench.{host_name()}", "--base")
        return LockedFolder(folder, "--base")
    if not is_file_name(name):
        raise Refused(f"--run-name {name!r}: give a short name without a slash")
    folder = parent / name
    if folder.is_dir() and any(folder.iterdir()):
        raise Refused(f"--run-name {name!r}: {folder} holds a run already; choose another")
    return LockedFolder(folder, "--base")


class Display:
    """One progress bar stands for all the processes, below whatever they print."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self._labels = [command.tag[-1] for command in commands]
        self._iterations_done = [0] * len(commands)
        self._rates: dict[int, float] = {}
        self._bar = ProgressBar("iteration", total=1)

    def show(self, process: int, entry: Any) -> None:
        """Show one log entry from the process with this index."""
        if entry.event == "line" and entry.data.strip():
            line = entry.data.rstrip()
            if len(self._labels) > 1:
                line = f"[{self._labels[process]}] {line}"
            self._bar.say(line, is_error=entry.pipe == "stderr")
        elif entry.event == "data" and "rate" in entry.data:
            self._rates[process] = entry.data["rate"]
        elif entry.event == "data" and "progress" in entry.data:
            done, total = entry.data["progress"]
            self._iterations_done[process] = done
            self._bar.total = total
            self._show_progress()

    def close(self) -> None:
        self._bar.close()

    def _show_progress(self) -> None:
        done_by_all = min(self._iterations_done)
        if done_by_all >= self._bar.total:
            note = "done"
        elif self._rates:
            note = f"{statistics.fmean(self._rates.values()):,.0f} steps/s"
        else:
            note = "warm-up"
        self._bar.show(done_by_all, note, is_warming_up=not self._rates)
