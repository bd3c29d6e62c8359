"""`ppo-atari bench`: main.py under the real voir, for those who have no milabench."""

import os
import platform
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ppo_atari.bench.processes import Command, Display, commands_for, find_gpus, run_all
from ppo_atari.bench.workloads import find_workload, workload_like
from ppo_atari.config import Config, command_line
from ppo_atari.config.flags import override
from ppo_atari.config.options import Options
from ppo_atari.envs.atari import resolve_game
from ppo_atari.errors import Refused
from ppo_atari.report import comparison, runs, summary, terminal
from ppo_atari.report.settings import settings_of
from ppo_atari.runtime.stopping import StopRequest, stop_on_signals
from ppo_atari.util.files import LockedFolder, default_parent, new_folder
from ppo_atari.util.records import Range
from ppo_atari.util.text import is_file_name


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
    model = _stored_run(options)
    workload = workload_like(model) if model else find_workload(options.config, options.select)
    config = Config(**override(workload.flags, given))
    if options.repeat > 1 and (config.output_dir or config.resume):
        raise Refused("--repeat gives each run a folder of its own: drop --output-dir and --resume")
    if workload.machines > 1:
        raise Refused(
            f"{workload.name} needs {workload.machines} nodes, and bench runs on one: use "
            "milabench with a system file, or torchrun on each node (see docs/clusters.md)"
        )
    resolve_game(config.env_id, quiet=True)
    ranks = settings_of(model).world_size if model and not workload.per_gpu else None
    gpus = find_gpus(options.processes or ranks, config)
    with closing(_new_run_folder(options)) as folder, stop_on_signals() as stop:
        for repeat in range(options.repeat) if options.repeat > 1 else [None]:
            if repeat is not None:
                print(f"Run {repeat + 1} of {options.repeat}", flush=True)
            _run_once(commands_for(workload, typed, gpus, folder.path, repeat), folder, stop)
            if stop.signal_number:
                break
    made = runs.read_run(folder.path)
    report = summary.summarise(made)
    print("\n" + terminal.short(report))
    if model:
        found = comparison.compare(model, made, allow_different=True)
        print("\nA is the stored run, and B this one.\n\n" + terminal.of_comparison(found))
    stop.check()
    report.check()


def _stored_run(options: BenchOptions) -> runs.Run | None:
    if options.like and options.config:
        raise Refused("--like and --config each name a workload: drop one of them")
    return runs.read_run(options.like, options.select) if options.like else None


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
        return LockedFolder(new_folder(parent, f"bench.{platform.node()}", "--base"), "--base")
    if not is_file_name(name):
        raise Refused(f"--run-name {name!r}: give a short name without a slash")
    if (parent / name).is_dir() and any((parent / name).iterdir()):
        raise Refused(f"--run-name {name!r}: {parent / name} holds a run already; choose another")
    return LockedFolder(parent / name, "--base")
