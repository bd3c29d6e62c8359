"""`ppo-atari compare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from ppo_atari.config import command_line
from ppo_atari.config.options import Options, Positive
from ppo_atari.report import comparison, terminal
from ppo_atari.report.runs import read_run
from ppo_atari.util.files import json_text
from ppo_atari.util.records import to_json


@dataclass(frozen=True)
class CompareOptions(Options):
    """Is run B faster than run A? Every verdict exits 0, unless --fail-below is given."""

    a: Positional[Path]
    """The baseline: a run folder, or an output folder of `train`."""
    b: Positional[Path]
    """The run to judge."""
    json: bool = False
    """Print JSON."""
    fail_below: Positive | None = None
    """Exit 1 if B over A is below this, as a whole or on one GPU; if B has fewer GPUs; if a run
    failed or stalled; or if rates are too few."""
    allow_different_workloads: bool = False
    """Compare runs that computed different things. The output says so."""
    select: str | None = None
    """The benchmark to read, if the folders hold several."""


def run(words: Sequence[str]) -> None:
    options = command_line.parse(CompareOptions, words, "ppo-atari compare")
    a, b = (read_run(folder, options.select) for folder in (options.a, options.b))
    found = comparison.compare(a, b, options.allow_different_workloads)
    print(json_text(to_json(found), indent=2) if options.json else terminal.of_comparison(found))
    if options.fail_below is not None:
        found.check(options.fail_below)
