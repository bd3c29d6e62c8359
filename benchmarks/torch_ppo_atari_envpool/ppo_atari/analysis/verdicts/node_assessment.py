"""The rate and the findings of one machine under one workload, before any baseline.

Findings are taken from each run before any averaging, so that a repeat cannot dilute one.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from statistics import median, median_high

from ppo_atari.analysis.reading.rows import Measurement, Workload, describe_gpu, grouped, usual
from ppo_atari.analysis.reading.workload_names import short_name
from ppo_atari.analysis.statistics import noise
from ppo_atari.analysis.statistics.aggregate import Aggregate, aggregate
from ppo_atari.analysis.statistics.uncertainty import Error, margin, pooled
from ppo_atari.analysis.verdicts.attempts import Attempt, History, attempt_of, history_of
from ppo_atari.analysis.verdicts.findings import (
    DEFAULT_TOLERANCE,
    DISTURBANCES,
    HARDWARE_FAULTS,
    Finding,
    Kind,
    Verdict,
    verdict_of,
)
from ppo_atari.analysis.verdicts.run_checks import NOTABLE_CHANGE, check_run
from ppo_atari.results.facts import describe_differences, label
from ppo_atari.util.text import natural_order

ALL_RANKS = "all"  # It stands in place of a GPU's number, since ranks have one rate between them.

_SPOIL_A_RATE = DISTURBANCES | {
    Kind.FAILED,
    Kind.INTERRUPTED,
    Kind.TOO_FEW_RATES,
    Kind.THROTTLED,
    Kind.SHARED,
    Kind.OTHER_WORKLOAD,
}

RunFindings = dict[Measurement, list[Finding]]


@dataclass(frozen=True, eq=False)
class Gpu:
    """One GPU's runs in one attempt."""

    label: str
    slot: str | None
    """Its number, if the attempt ran on several GPUs."""
    rows: list[Measurement]
    valid: Aggregate
    """The runs whose rates can be judged. Only they set a baseline."""
    valid_or_contended: Aggregate

    @cached_property
    def measured(self) -> Aggregate:
        """All its runs, which give the rate that is shown."""
        return aggregate(self.rows)

    @property
    def latest(self) -> Measurement:
        """Its last run that got far enough to describe the machine."""
        described = (row for row in reversed(self.rows) if row.model)
        return next(described, self.rows[-1])


@dataclass(frozen=True, eq=False)
class Assessment:
    history: History
    gpus: list[Gpu]
    findings: list[Finding]

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    @cached_property
    def rows(self) -> list[Measurement]:
        """A row for each process of the attempts that count."""
        return [row for attempt in self.history.current for row in attempt.rows if row.is_last]

    @cached_property
    def measured(self) -> Aggregate:
        return aggregate(self.rows)

    @cached_property
    def workload(self) -> Workload | None:
        """What most of its processes computed."""
        return usual(row.workload for row in self.rows)

    @property
    def started(self) -> datetime | None:
        """When the oldest of the attempts that count began."""
        return self.history.current[-1].started if self.history.current else None

    def message(self, finding: Finding) -> str:
        """Return the finding's text, after the name of its process if there are several."""
        if finding.process and len(self.rows) > 1:
            return f"{finding.process}: {finding.text}"
        return finding.text


def assess_run(rows: Sequence[Measurement]) -> Assessment:
    """Assess these rows as one attempt that has no history."""
    return assess(history_of([attempt_of(rows)]))


def assess(
    history: History,
    tolerance: float = DEFAULT_TOLERANCE,
    suspects: dict[str, Attempt] | None = None,
) -> Assessment:
    """`suspects` are the GPUs that failed a self-check. Left out: those in this history."""
    if suspects is None:
        suspects = gpus_with_wrong_results(history.attempts)
    numbers = [number for attempt in history.current for number in _rows_by_gpu(attempt)]
    repeated_numbers = {number for number, uses in Counter(numbers).items() if uses > 1}

    gpus, findings = [], []
    for attempt in history.current:
        check = _AttemptCheck(attempt, history.before(attempt), tolerance, repeated_numbers)
        gpus += check.gpus
        findings += check.findings()
    gpus.sort(key=lambda gpu: natural_order(gpu.label))
    findings += _check_for_wrong_results_before(gpus, suspects, history)
    for attempt in history.set_aside:
        findings += _hardware_faults(attempt)
    findings += map(_misdating, history.misdated)
    findings = [replace(finding, workload=history.workload) for finding in findings]
    return Assessment(history, gpus, findings)


def _hardware_faults(attempt: Attempt) -> Iterator[Finding]:
    """Yield what a run that does not count still shows to be wrong with its GPUs."""
    for row in attempt.rows:
        for finding in check_run(row):
            if finding.kind in HARDWARE_FAULTS:
                text = f"in {attempt.folder}, {finding.text}"
                yield replace(finding, text=text, device=_number_of(row))


def _misdating(attempt: Attempt) -> Finding:
    if attempt.started is None:
        text = f"{attempt.folder} has no date, so it may be the newest: give it alone, or remove it"
    else:
        text = (
            f"{attempt.folder} is dated {attempt.started:%Y-%m-%d %H:%M} UTC, in the future: "
            "correct that host's clock, and remove the run"
        )
    return Finding(Kind.MISDATED, text)


def gpus_with_wrong_results(attempts: Iterable[Attempt]) -> dict[str, Attempt]:
    """Return, by UUID, an attempt in which that GPU failed a self-check."""
    suspects = {}
    for attempt in attempts:
        for row in attempt.rows:
            if row.result.self_check and not row.result.self_check.passed:
                suspects.update(dict.fromkeys(row.uuids, attempt))
    return suspects


def _check_for_wrong_results_before(
    gpus: Sequence[Gpu], suspects: dict[str, Attempt], history: History
) -> Iterator[Finding]:
    for gpu in gpus:
        for uuid in gpu.latest.uuids:
            if uuid in suspects and suspects[uuid] not in history.current:
                text = (
                    f"{describe_gpu(uuid)} computed wrong results in {suspects[uuid].folder}, and "
                    "a later run cannot undo that: replace the GPU, or leave that run out"
                )
                yield Finding(Kind.WRONG_RESULTS_BEFORE, text, gpu.label)


def _number_of(row: Measurement) -> str:
    return ALL_RANKS if row.ranks > 1 else row.device or "0"


def _rows_by_gpu(attempt: Attempt) -> dict[str, list[Measurement]]:
    return grouped((row for row in attempt.rows if row.is_last and row.gives_rates), _number_of)


def _disturbed_repeats(findings: RunFindings) -> set[int]:
    return {
        row.repeat
        for row, found in findings.items()
        if row.is_last and any(finding.kind in DISTURBANCES for finding in found)
    }


class _AttemptCheck:
    """Holds each run of an attempt to itself, and then to the attempt's other runs."""

    def __init__(
        self, attempt: Attempt, before: Attempt | None, tolerance: float, repeated_numbers: set[str]
    ) -> None:
        self._attempt = attempt
        self._rows_by_gpu = _rows_by_gpu(attempt)
        self._labels = {number: number for number in self._rows_by_gpu}
        for number in repeated_numbers & self._labels.keys():  # Each one-GPU job has a GPU 0.
            self._labels[number] = self._rows_by_gpu[number][-1].uuid or number

        self._found: RunFindings = {row: check_run(row) for row in attempt.rows}
        self._fail_recurring_disturbances(before)
        self._find_other_workloads()
        self._find_gpus_used_twice()
        self._find_slow_repeats(tolerance)  # It comes later, so that it never counts as recurring.
        self.gpus = [self._gpu(number) for number in self._rows_by_gpu]
        self._find_slow_siblings()

    def findings(self) -> list[Finding]:
        findings = [self._attempt.job_problem] if self._attempt.job_problem else []
        for row, found in self._found.items():
            device = self._labels.get(_number_of(row)) if row.gives_rates else None
            for finding in found:
                # Of a run's part from before a resume, only a fault counts.
                if row.is_last or finding.verdict == Verdict.FAIL:
                    findings.append(replace(finding, device=device, process=row.process))
        return [*findings, *self._check_gpu_counts(), *self._check_for_changed_flags()]

    def _rows_without(self, kinds: frozenset[Kind], number: str) -> Aggregate:
        return aggregate(
            row
            for row in self._rows_by_gpu[number]
            if not any(finding.kind in kinds for finding in self._found[row])
        )

    def _valid_runs(self, number: str) -> Aggregate:
        return self._rows_without(_SPOIL_A_RATE | {Kind.CONTENDED}, number)

    def _gpu(self, number: str) -> Gpu:
        return Gpu(
            label=self._labels[number],
            slot=number if len(self._rows_by_gpu) > 1 else None,
            rows=self._rows_by_gpu[number],
            valid=self._valid_runs(number),
            valid_or_contended=self._rows_without(_SPOIL_A_RATE, number),
        )

    def _fail_recurring_disturbances(self, before: Attempt | None) -> None:
        """One disturbed run can be the fault of shared storage or of a host. Two are the node's."""
        disturbed = _disturbed_repeats(self._found)
        if not disturbed:
            return
        findings_before = {row: check_run(row) for row in before.rows} if before else {}
        if len(disturbed) > 1:
            where = "another run of this attempt"
        elif _disturbed_repeats(findings_before):
            where = "the attempt before"
        else:
            return
        for row, found in self._found.items():
            for place, finding in enumerate(found):
                if row.is_last and finding.kind in DISTURBANCES:
                    text = f"{finding.text}, and {where} was disturbed too"
                    found[place] = replace(finding, text=text, overruled=Verdict.FAIL)

    def _find_other_workloads(self) -> None:
        rows = [row for row in self._attempt.rows if row.is_last]
        workload = usual(row.workload for row in rows)
        for row in rows:
            if row.workload and row.workload != workload:
                unlike = describe_differences(row.workload.differences(workload), "in place of")
                text = f"it ran with {unlike}, unlike the others"
                self._found[row].append(Finding(Kind.OTHER_WORKLOAD, text))

    def _find_gpus_used_twice(self) -> None:
        named = [row for row in self._attempt.rows if row.is_last and row.uuid]
        for first, *others in grouped(named, lambda row: (row.repeat, row.uuid)).values():
            for row in others:
                text = f"{first.process} and {row.process} both used {describe_gpu(row.gpu)}"
                self._found[row].append(Finding(Kind.SAME_GPU_TWICE, text))

    def _find_slow_repeats(self, tolerance: float) -> None:
        by_gpu = [self._valid_runs(number) for number in self._rows_by_gpu]
        repeated = [runs for runs in by_gpu if len(runs.rows) > 1]
        if not repeated:
            return
        # The scatter between the repeats cannot serve here, since a slow one would widen it.
        run_noise = median(map(noise.noise_within_runs, repeated))
        chances = sum(len(runs.rows) for runs in repeated)
        freedom = sum(len(row.rates) - 1 for runs in repeated for row in runs.rows)
        for runs in repeated:
            slowest, *others = sorted(runs.rows, key=lambda row: row.rate)
            typical = median(row.rate for row in others)
            error = Error(run_noise * math.sqrt(1 + 1 / len(others)), freedom)
            if slowest.rate * (1 + margin(error, chances)) < (1 - tolerance) * typical:
                text = (
                    f"one of its runs gave {slowest.rate:,.1f} steps/s, and the others "
                    f"{typical:,.1f}"
                )
                self._found[slowest].append(Finding(Kind.UNSTABLE, text))

    def _find_slow_siblings(self) -> None:
        rated = {gpu: gpu.valid.rate for gpu in self.gpus if gpu.valid.rate}
        if len(rated) < 2:
            return
        for gpu, rate in rated.items():
            typical = median_high(rated[other] for other in rated if other is not gpu)
            shortfall = 1 - rate / typical
            if shortfall <= NOTABLE_CHANGE:
                continue
            of_one = pooled([noise.standard_error(other.valid) for other in rated])
            of_a_difference = Error(of_one.relative * math.sqrt(2), of_one.freedom)
            if shortfall > margin(of_a_difference, len(rated)):
                text = (
                    f"{shortfall:.0%} slower than its siblings: {rate:,.0f} steps/s, against a "
                    f"median of {typical:,.0f} for the others"
                )
                self._found[gpu.valid.rows[0]].append(Finding(Kind.SLOW_SIBLING, text))

    def _check_gpu_counts(self) -> Iterator[Finding]:
        rows = [row for gpu in self.gpus for row in gpu.rows]
        repeats = grouped(rows, lambda row: row.repeat).values()
        counts = [len(repeat) for repeat in repeats if not any(row.failure for row in repeat)]
        if counts and min(counts) < max(counts):
            text = f"one of its runs had {min(counts)} of the {max(counts)} devices"
            yield Finding(Kind.MISSING_DEVICE, text)

    def _check_for_changed_flags(self) -> Iterator[Finding]:
        changes = self.gpus[0].latest.result.workload_changes if self.gpus else {}
        described = []
        for name, values in changes.items():
            before_and_after = " to ".join(map(str, values))
            described.append(f"{label(name)} from {before_and_after}")
        if described:
            name = short_name(self._attempt.workload)
            text = f"the workload {name} was changed: {', '.join(described)}"
            yield Finding(Kind.WORKLOAD_CHANGED, text)
