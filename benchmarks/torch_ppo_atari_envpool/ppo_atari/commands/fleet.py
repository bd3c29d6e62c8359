"""`ppo-atari fleet`."""

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional

from ppo_atari.commands.outputs import CSV, PAGE, OutputFile, csv_bytes, output_file
from ppo_atari.config import command_line
from ppo_atari.config.options import Options, Positive
from ppo_atari.errors import Refused, RunFailed, VerdictFailed
from ppo_atari.report.finding import RunPlace, find_runs
from ppo_atari.report.fleet import tables
from ppo_atari.report.fleet.hosts import by_host, read_hosts
from ppo_atari.report.fleet.judging import judge
from ppo_atari.report.fleet.samples import Sample, read_samples
from ppo_atari.report.fleet.yardstick import baseline_bytes, read_baseline, yardsticks_of
from ppo_atari.util.files import json_text
from ppo_atari.util.records import Range, to_json
from ppo_atari.util.text import ProgressBar


@dataclass(frozen=True)
class FleetOptions(Options):
    """Which nodes and GPUs pass? The status is 1 if any does not."""

    path: Positional[tuple[Path, ...]]
    """Run folders, or folders that have them anywhere below."""
    hosts: str | None = None
    """The hosts that should have run: a list such as node[01-64], or a file of them."""
    min_rate: Positive | None = None
    """The least steps per second for each GPU. No tolerance applies to it."""
    tolerance: Annotated[float, Range(0, 0.99)] = 0.05
    """The share by which a GPU may be under the yardstick."""
    baseline: Path | None = None
    """Take the yardstick from this file. Left out: from the fleet itself."""
    save_baseline: Path | None = None
    """Write the fleet's own yardstick to this file."""
    select: str | None = None
    """Judge only the benchmark of this name."""
    json: bool = False
    """Print JSON."""
    csv: Path | None = None
    """Also write a row for each GPU to this file."""
    html: Path | None = None
    """Also write a page with a heat map to this file."""


def run(words: Sequence[str]) -> None:
    options = command_line.parse(FleetOptions, words, "ppo-atari fleet")
    csv_file = output_file(options.csv, "--csv", CSV)
    page_file = output_file(options.html, "--html", PAGE)
    baseline_file = _baseline_file(options)
    listed = read_hosts(options.hosts) if options.hosts else []
    baseline = read_baseline(options.baseline) if options.baseline else None

    hosts = by_host(_read_all(find_runs(options.path, options.select)), listed)
    own = yardsticks_of(hosts)
    fleet = judge(hosts, baseline or own, options.tolerance, options.min_rate)
    if csv_file:
        csv_file.write(csv_bytes(tables.spreadsheet_rows(fleet)))
    if page_file:
        from ppo_atari.report.fleet.page import page

        page_file.write(page(fleet).encode())
    measured = [one for one in own if one.rate]
    if baseline_file and measured:
        baseline_file.write(baseline_bytes(measured))
    print(json_text(to_json(fleet), indent=2) if options.json else tables.for_terminal(fleet))
    if baseline_file and not measured:
        raise RunFailed(f"--save-baseline {baseline_file.path} is not written: no run succeeded")
    if not fleet.passed:
        raise VerdictFailed


def _baseline_file(options: FleetOptions) -> OutputFile | None:
    """It replaces nothing but another baseline, and not the one that is in use."""
    written = [x.resolve() for x in (options.csv, options.html, options.save_baseline) if x]
    named = written + ([options.baseline.resolve()] if options.baseline else [])
    if len(set(named)) < len(named):
        raise Refused("--csv, --html, --baseline and --save-baseline each need a file of their own")
    if (path := options.save_baseline) and path.is_file():
        try:
            read_baseline(path)
        except Refused:
            raise Refused(
                f"--save-baseline {path} exists and is no baseline: give a new name"
            ) from None
    return output_file(
        path, "--save-baseline", (path.suffix if path and path.is_file() else ".json",)
    )


def _read_all(places: Sequence[RunPlace]) -> list[Sample]:
    samples: list[Sample] = []
    with closing(ProgressBar("run", len(places), sys.stderr)) as bar:
        for done, place in enumerate(places, start=1):
            samples += read_samples(place)
            bar.show(done, "reading")
    return samples
