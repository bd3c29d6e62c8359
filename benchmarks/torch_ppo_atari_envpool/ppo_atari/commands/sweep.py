"""`ppo-atari sweep`."""

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_atari.bench import sweep
from ppo_atari.config import Config, command_line
from ppo_atari.config.options import CpuCount, EnvCount, Options, flag
from ppo_atari.config.training_flags import UNSTATED_MINIBATCHES, NetworkWidth, override
from ppo_atari.envs import games
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.cpus import find_budget
from ppo_atari.report import terminal
from ppo_atari.results.files import SWEEP_PLOT_FILE
from ppo_atari.results.sweep import Sweep
from ppo_atari.runtime.signals import stop_on_signals
from ppo_atari.util.file_writing import json_text
from ppo_atari.util.locked_folder import LockedFolder
from ppo_atari.util.progress import ProgressBar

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
    games.resolve(Config(**given, network_width=max(options.network_width, default=1)).env_id)
    points = sweep.grid(options.num_envs, options.cpus, options.network_width, find_budget().count)
    asked = Sweep(sorted(command_line.to_words(given)), points, sized_minibatches=True)
    with closing(sweep.claim_folder(asked, options.output_dir)) as folder:
        found = sweep.with_stored(asked, folder.path)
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
                sweep.measure(point, given, folder.path, stop)
                sweep.save(found, folder)
        bar.show(len(found.points), "done")
