"""`ppo-atari fleet`: read the terms and the runs, judge them, and write the verdict."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional

from ppo_atari.analysis.documents.writing import Outputs, save_new
from ppo_atari.analysis.reading.workload_names import is_selected
from ppo_atari.analysis.verdicts.accept_folder import (
    AcceptFolder,
    StoredTerms,
    coverage_by_accept_folder,
    load_attempts,
)
from ppo_atari.analysis.verdicts.baseline import baseline_bytes, read_contracts
from ppo_atari.analysis.verdicts.findings import DEFAULT_TOLERANCE, Verdict
from ppo_atari.analysis.verdicts.fleet import Fleet, Terms
from ppo_atari.cluster.hosts import read_hosts
from ppo_atari.commands.fleet.exports import CSV_COLUMNS
from ppo_atari.commands.fleet.page import fleet_document
from ppo_atari.config import command_line
from ppo_atari.config.options import Options, Positive
from ppo_atari.errors import Refused, RunFailed, VerdictFailed
from ppo_atari.util.folders import check_writable
from ppo_atari.util.reading import read_json
from ppo_atari.util.text import listed
from ppo_atari.util.validation import Range


@dataclass(frozen=True, kw_only=True)
class JudgingOptions(Options):
    hosts: str | None = None
    """The hosts that should have run: a list such as node[01-64], or a file of them."""
    min_rate: Positive | None = None
    """The least steps per second for each GPU, in one workload. No tolerance applies to it."""
    tolerance: Annotated[float, Range(0, 0.99)] | None = None
    """The share by which a GPU may be under the baseline's rate. Left out: 0.05."""
    baseline: Path | None = None
    """Hold the nodes to this file. Left out: to the fleet's own baseline."""
    save_baseline: Path | None = None
    """Write the fleet's own baseline to this new file."""
    select: str | None = None
    """Judge only the workload of this name."""
    since: str | None = None
    """Count only runs from this date or time on, such as 2026-06-01 or 2026-06-01T14:00."""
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
    """Run folders, or folders above them. The terms of a folder of `accept` apply to its runs."""


def run(words: Sequence[str]) -> None:
    options = command_line.parse(FleetOptions, words, "ppo-atari fleet")
    outputs = checked_outputs(options)
    hosts = read_hosts(options.hosts) if options.hosts else []
    given = given_terms(options)
    attempts = load_attempts(options.path, options.select)
    terms = _terms_of_the_folders(
        list(coverage_by_accept_folder(options.path, attempts)), given, options
    )
    conclude(Fleet(attempts, terms, hosts), outputs, options.save_baseline)


def _terms_of_the_folders(folders: list[Path], given: StoredTerms, options: FleetOptions) -> Terms:
    """Return the terms that the folders remember, with any that flags give in their place."""
    flags = {name: value for name, value in vars(given).items() if value not in (None, {})}
    if options.min_rate:
        flags["min_rates"] = {}
    stored = [AcceptFolder(folder).record.terms for folder in folders] or [StoredTerms()]
    first, *others = (terms_from(replace(terms, **flags), options.select) for terms in stored)
    for folder, other in zip(folders[1:], others, strict=True):
        unlike = [flag for flag, value in _by_flag(first).items() if value != _by_flag(other)[flag]]
        if unlike:
            raise Refused(
                f"{folders[0]} and {folder} were accepted under different terms: judge each by "
                f"itself, or give {listed(unlike)} for both"
            )
    return replace(first, min_rate=options.min_rate)


def _by_flag(terms: Terms) -> dict[str, object]:
    """Return the terms of the selected workloads, by the flag that gives each."""
    contracts = {contract.stated.name: contract for contract in terms.contracts}
    return {
        "--baseline": {
            name: contracts[name] for name in contracts if is_selected(name, terms.select)
        },
        "--min-rate": {name: terms.floors[name] for name in terms.workloads_with_floors()},
        "--tolerance": terms.tolerance,
        "--since": terms.since,
    }


def checked_outputs(options: JudgingOptions) -> Outputs:
    """Return where the verdict goes. A file that could not be written is refused now."""
    other_files = {"--baseline": options.baseline, "--save-baseline": options.save_baseline}
    if options.hosts and os.path.lexists(options.hosts):
        other_files["--hosts"] = Path(options.hosts)
    outputs = Outputs("fleet", options.json, options.html, options.csv, CSV_COLUMNS, other_files)
    if options.save_baseline:
        check_writable(options.save_baseline, "--save-baseline")
        if os.path.lexists(options.save_baseline):
            raise Refused(
                f"--save-baseline {options.save_baseline} exists, and is never replaced: give a "
                "new name"
            )
    return outputs


def given_terms(options: JudgingOptions) -> StoredTerms:
    """Return the terms that the flags give, apart from a floor, whose workload is not yet known."""
    terms = StoredTerms(tolerance=options.tolerance)
    if options.baseline:
        terms.baseline = read_json(options.baseline)
        terms.baseline_file = str(options.baseline)
        read_contracts(terms.baseline, options.baseline)
    if options.since:
        terms.since = _read_since(options.since).isoformat()
    return terms


def terms_from(stored: StoredTerms, select: str | None) -> Terms:
    return Terms(
        contracts=read_contracts(stored.baseline, stored.baseline_file) if stored.baseline else (),
        baseline_file=stored.baseline_file,
        floors=stored.min_rates,
        tolerance=DEFAULT_TOLERANCE if stored.tolerance is None else stored.tolerance,
        since=_read_since(stored.since) if stored.since else None,
        select=select,
    )


def _read_since(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise Refused(f"--since {text}: give a date such as 2026-06-01") from None


def conclude(
    fleet: Fleet, outputs: Outputs, baseline_to_save: Path | None, notes: Sequence[str] = ()
) -> None:
    """Write the verdict and the baseline, and raise unless every node has passed."""
    try:
        if baseline_to_save:
            _save_baseline(fleet, baseline_to_save)
    finally:  # The verdict is written even if the baseline cannot be.
        outputs.write(fleet_document(fleet, notes))
    if fleet.verdict != Verdict.PASS:
        raise VerdictFailed


def _save_baseline(fleet: Fleet, path: Path) -> None:
    try:
        baselines = fleet.baselines_to_save()
    except ValueError as reason:
        raise RunFailed(f"--save-baseline {path} is not written: {reason}") from None
    save_new(path, "--save-baseline", baseline_bytes(baselines))
