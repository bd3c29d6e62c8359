"""`ppo-atari compare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from .. import flags
from ..errors import RunFailed
from ..options import Options, Positive
from ..report import comparison
from ..report.runs import read_run
from ..storage import json_text
from ..text import figure, printable, table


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
    """Exit with status 1 if B over A is below this, if a run failed, or if rates are too few."""
    allow_different_workloads: bool = False
    """Compare runs that computed different things. The output says so."""
    select: str | None = None
    """The benchmark to read, if the folders hold several."""


def run(words: Sequence[str]) -> None:
    options = flags.parse(CompareOptions, words, "ppo-atari compare")
    a, b = (read_run(folder, options.select) for folder in (options.a, options.b))
    found = comparison.compare(a, b, options.allow_different_workloads)
    print(json_text(found, indent=2) if options.json else _text(found))
    if (least := options.fail_below) is not None:
        if found["interval"] is None:
            raise RunFailed(f"--fail-below {least:g} cannot be met: {found['reason']}")
        if found["ratio"] < least:
            raise RunFailed(f"the ratio {found['ratio']:.3f} is below --fail-below {least:g}")


def _text(found: dict[str, Any]) -> str:
    sides = {"A": found["a"], "B": found["b"]}
    runs = [["", "run", "steps/s", "std%", "rates"]] + [
        [name, side["run"], figure(side["perf"]), figure(side["std%"]), side["rates"]]
        for name, side in sides.items()
    ]
    ratio = f"B / A = {figure(found['ratio'], '.3f')}"
    if interval := found["interval"]:
        ratio += f" ({found['confidence']:.0%} interval {interval[0]:.3f} to {interval[1]:.3f})"
    lines = [ratio, f"Verdict on B: {found['verdict']} ({found['reason']})"]
    if unlike := found["workload_differences"]:
        lines.insert(0, f"DIFFERENT WORKLOADS, so not like for like: {comparison.describe(unlike)}")
    for name, side in sides.items():
        lines += [f"Warning, {name}: {warning['message']}." for warning in side["warnings"]]

    blocks = [table(runs, left=2), "\n".join(map(printable, lines))]
    phases = [
        [phase, figure(times["a"]), figure(times["b"]), figure(times["change"], "+.0%")]
        for phase, times in found["phases"].items()
        if times["a"] or times["b"]
    ]
    if phases:
        blocks.append(table([["ms per 1,000 steps", "A", "B", "change"], *phases]))
    others = [
        [name, *("-" if value is None else value for value in pair)]
        for name, pair in found["differences"].items()
    ]
    same = "The machine and the versions are the same."
    return "\n\n".join(
        [*blocks, table([["differs", "A", "B"], *others], left=3) if others else same]
    )
