"""`ppo-atari fleet`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional

from ppo_atari.commands.fleet.hosts import read_hosts
from ppo_atari.commands.fleet.judging import Reason, Terms, judge
from ppo_atari.commands.fleet.nodes import nodes_of
from ppo_atari.commands.fleet.presenting import CSV_COLUMNS, Fleet
from ppo_atari.commands.fleet.yardstick import baseline_bytes, read_baseline, yardsticks_of
from ppo_atari.config import command_line
from ppo_atari.config.options import Options, Positive
from ppo_atari.errors import Refused, RunFailed, VerdictFailed
from ppo_atari.measurements.findings import Verdict
from ppo_atari.measurements.loading import load
from ppo_atari.measurements.rows import Measurement
from ppo_atari.output.writing import Outputs, save
from ppo_atari.util.files import check_writable
from ppo_atari.util.records import Range
from ppo_atari.util.text import counted


@dataclass(frozen=True, kw_only=True)
class JudgingOptions(Options):
    hosts: str | None = None
    """The hosts that should have run: a list such as node[01-64], or a file of them."""
    min_rate: Positive | None = None
    """The least steps per second for each GPU. No tolerance applies to it."""
    tolerance: Annotated[float, Range(0, 0.99)] = 0.05
    """The share by which a GPU may be under the yardstick."""
    baseline: Path | None = None
    """Take the yardstick from this file. Left out: from the fleet itself."""
    save_baseline: Path | None = None
    """Write the fleet's own yardstick to this new file."""
    select: str | None = None
    """Judge only the benchmark of this name."""
    since: str | None = None
    """Leave out runs from before this date or time, such as 2026-06-01 or 2026-06-01T14:00."""
    json: bool = False
    """Print JSON."""
    csv: Path | None = None
    """Also write a row for each GPU to this file."""
    html: Path | None = None
    """Also write a page with a heat map to this file."""


@dataclass(frozen=True, kw_only=True)
class FleetOptions(JudgingOptions):
    """Which nodes and GPUs pass? The status is 1 if any fails or is inconclusive."""

    path: Positional[tuple[Path, ...]]
    """Run folders, or folders that have them anywhere below."""


def run(words: Sequence[str]) -> None:
    options = command_line.parse(FleetOptions, words, "ppo-atari fleet")
    judging = Judging(options)
    judging.conclude(judging.judge(load(options.path, options.select)))


class Judging:
    """Whatever is wrong with the options is refused when this is made, before any work."""

    def __init__(self, options: JudgingOptions) -> None:
        self._options, self.notes = options, list[str]()
        others = {"--baseline": options.baseline, "--save-baseline": options.save_baseline}
        others["--hosts"] = (
            Path(options.hosts or "") if os.path.lexists(options.hosts or "") else None
        )
        self._outputs = Outputs(
            "fleet", options.json, options.html, options.csv, CSV_COLUMNS, others
        )
        if path := options.save_baseline:
            check_writable(path, "--save-baseline")
            if os.path.lexists(path):
                raise Refused(
                    f"--save-baseline {path} exists, and is never replaced: give a new name"
                )
        self.hosts = read_hosts(options.hosts) if options.hosts else []
        self._baseline = read_baseline(options.baseline) if options.baseline else None
        try:
            self._since = (
                datetime.fromisoformat(options.since).astimezone() if options.since else None
            )
        except (ValueError, OverflowError):
            raise Refused(f"--since {options.since}: give a date such as 2026-06-01") from None

    def judge(self, rows: list[Measurement], known: dict[str, list[Reason]] | None = None) -> Fleet:
        options = self._options
        runs = nodes_of(self._recent(rows), self.hosts)
        terms = Terms(options.tolerance, options.min_rate, self._baseline is not None)
        yardsticks = self._baseline or yardsticks_of(runs)
        return Fleet(runs, judge(runs, yardsticks, terms, known), yardsticks, terms)

    def conclude(self, fleet: Fleet) -> None:
        path = self._options.save_baseline
        measured = [one for one in yardsticks_of(fleet.runs) if one.rate] if path else []
        if path and measured:
            save(path, "--save-baseline", baseline_bytes(measured))
        self._outputs.write(fleet.document([*dict.fromkeys(self.notes)]))
        if path and not measured:
            raise RunFailed(f"--save-baseline {path} is not written: no run gave a sound rate")
        if fleet.verdict != Verdict.PASS:
            raise VerdictFailed

    def _recent(self, rows: list[Measurement]) -> list[Measurement]:
        """An undated row cannot be shown to be recent. One that failed is kept all the same."""
        if not (since := self._since):
            return rows
        kept = [row for row in rows if (row.started >= since if row.started else row.failure)]
        if not (kept or self.hosts):
            raise Refused(f"--since {self._options.since} leaves no run: give an earlier date")
        left_out = len({row.run for row in rows} - {row.run for row in kept})
        self.notes.append(f"--since leaves out {counted(left_out, 'older or undated run')}.")
        return kept
