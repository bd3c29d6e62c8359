"""`ppo-atari train`, with the commands that come before and after: prepare and eval."""

import importlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tyro.conf import Positional

from ppo_atari.analysis.documents.writing import save
from ppo_atari.commands.console import Console, say_that_it_is_finished
from ppo_atari.config import Config, command_line
from ppo_atari.config.config import Playing, VoirOptions
from ppo_atari.config.flags import override
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.config.options import Options
from ppo_atari.errors import Refused, RunFailed, advice_on_pythonpath
from ppo_atari.launch.workloads import find_workload
from ppo_atari.results.records import RESULT_FILE
from ppo_atari.runtime.launcher_variables import read_launcher
from ppo_atari.runtime.siblings import join_launch
from ppo_atari.runtime.stopping import stop_on_signals
from ppo_atari.util.folders import check_writable
from ppo_atari.util.text import counted, printable
from ppo_atari.util.writing import json_bytes, json_text

log = logging.getLogger(__name__)

_REQUIRED_MODULES = ("numpy", "torch", "envpool", "voir", "tensorboardX")


def run(words: Sequence[str]) -> None:
    launcher = read_launcher()
    config = read_flags(words, launcher, VoirOptions())
    with join_launch(launcher, config.peer_timeout) as process:
        # These load torch, which can wait until the flags are known to be good.
        from ppo_atari.training.planning import planned
        from ppo_atari.training.run import start_run
        from ppo_atari.training.storage.opening import open_run

        with open_run(config, launcher) as folder:
            if folder.finished:
                say_that_it_is_finished(folder.finished, launcher)
                return
            with (
                planned(folder.config, process) as plan,
                start_run(plan, folder) as training,
                Console(training) as console,
            ):
                for iteration in training:
                    console.show(iteration)


def read_flags(words: Sequence[str], launcher: LauncherInfo, voir: VoirOptions) -> Config:
    """Return a process's flags: its command line's, then voir's, and over both the user's."""
    command_line.show_help_if_asked(Config, words, "ppo-atari train")
    if launcher.stream == 0:
        for warning in launcher.warnings:
            log.warning("%s", warning)
    if launcher.caller_dir and Path(launcher.caller_dir).is_dir():
        os.chdir(launcher.caller_dir)
    workload = command_line.read(Config, words) | voir.flags()
    return Config(**override(workload, command_line.read(Config, launcher.typed_flags)))


@dataclass(frozen=True)
class PrepareOptions(Options):
    """Check that a run can work here: the imports, the ROM, the device, memory and one step.

    It trains nothing. Other flags are those of the run: see `train --help`.
    """

    config: Path | None = None
    """A workload, as for `bench`, whose flags the others override."""
    select: str | None = None
    """The entry, if the config has several."""


def run_prepare(words: Sequence[str]) -> None:
    command_line.show_help_if_asked(PrepareOptions, words, "ppo-atari prepare")
    others: list[str] = []
    options = PrepareOptions(**command_line.read(PrepareOptions, words, others))
    launcher = read_launcher(may_be_a_rank=False)
    argv, voir = others, VoirOptions()
    if options.config:
        workload = find_workload(options.config, options.select)
        argv, voir = workload.argv, workload.voir
        launcher = replace(launcher, typed_flags=others)
    config = read_flags(argv, launcher, voir).with_defaults()
    if config.output_dir:
        check_writable(config.output_dir / RESULT_FILE, "--output-dir")
    for name in _REQUIRED_MODULES:
        try:
            importlib.import_module(name)
        except Exception as error:  # A library that does not fit the others can raise any.
            advice = advice_on_pythonpath() or "run `make install`"
            raise RunFailed(f"{name} cannot be imported ({error}): {advice}") from error
    from ppo_atari.training.planning import try_a_step

    print(printable(try_a_step(config, launcher)))


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Playing):
    """Play whole games with a saved policy, and print their unclipped scores."""

    checkpoint: Positional[Path]
    """A model.pt, a checkpoint.pt, or the output folder that holds them."""
    json: bool = False
    """Print JSON."""
    save: Path | None = None
    """Also write that JSON to this new file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.save:
            if self.save.exists() or self.save == self.video:
                raise Refused(f"--save {self.save} is taken already: give another name")
            check_writable(self.save, "--save")


def run_eval(words: Sequence[str]) -> None:
    options = command_line.parse(EvalOptions, words, "ppo-atari eval")
    with stop_on_signals() as stop:
        from ppo_atari.training.evaluation import evaluate
        from ppo_atari.training.storage.policy import load_policy

        played = evaluate(load_policy(options.checkpoint, None), options, None, stop.check)
    content = played.as_json() | {"checkpoint": str(options.checkpoint)}
    if options.save:
        save(options.save, "--save", json_bytes(content))
    if options.json:
        print(json_text(content, indent=2))
        return
    print(
        f"{played.env_id}: mean {played.mean:,.2f}, std {played.std:,.2f}, from "
        f"{min(played.returns):g} to {max(played.returns):g}, "
        f"over {counted(len(played.returns), 'game')}"
    )
    trained = "" if played.steps is None else f", after {played.steps:,} steps of training"
    print(f"Played with {printable(played.file)}{trained}.")
    if played.truncated:
        print(f"The time limit cut {counted(played.truncated, 'game')} short.")
    if options.video:
        print(f"Video: {printable(options.video)}")
