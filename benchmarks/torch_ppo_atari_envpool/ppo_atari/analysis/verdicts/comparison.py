"""Machines side by side under one workload: what differs, and whether one is faster."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ppo_atari.analysis.reading.loading import undamaged
from ppo_atari.analysis.reading.rows import Measurement
from ppo_atari.analysis.reading.workload_names import OUR_NAME, is_selected
from ppo_atari.analysis.statistics import noise
from ppo_atari.analysis.statistics.aggregate import Aggregate
from ppo_atari.analysis.statistics.uncertainty import FEWEST_RATES, factor_either_way, pooled
from ppo_atari.analysis.verdicts.accept_folder import load_attempts
from ppo_atari.analysis.verdicts.against_baseline import Requirement
from ppo_atari.analysis.verdicts.attempts import find_machines
from ppo_atari.analysis.verdicts.baseline import Baseline
from ppo_atari.analysis.verdicts.findings import (
    DEFAULT_TOLERANCE,
    Finding,
    Kind,
    Verdict,
    deciding_finding,
)
from ppo_atari.analysis.verdicts.node_assessment import (
    Assessment,
    Gpu,
    assess,
    gpus_with_wrong_results,
)
from ppo_atari.config.config import BatchShape
from ppo_atari.config.flags import UNROLLS_PER_STEP
from ppo_atari.errors import Refused
from ppo_atari.results.facts import FACTS, Differences, Exemption, Facts, differences, exempt
from ppo_atari.results.older_runs import TORCHATARI

LEAST_LEAD = 1.02  # Each node is one sample of its kind, and two of a kind differ by this much.
CANNOT_TELL = "can't tell"

LEVEL_WITHIN = 1.05


def assess_one_machine(path: Path, select: str | None) -> dict[str, Assessment]:
    """Assess each workload in a machine's folder. The runs of several machines are refused."""
    attempts = load_attempts([path], select)
    selected = [attempt for attempt in attempts if is_selected(attempt.workload, select)]
    machine, *others = find_machines(selected)
    if others:
        raise Refused(
            f"{path} is not one machine's runs: it has those of {machine.label} and "
            f"{others[0].label}. Give each by itself"
        )
    suspects = gpus_with_wrong_results(attempts)
    assessments = {}
    for name, history in machine.histories.items():
        assessment = assess(history, suspects=suspects)
        if not undamaged(assessment.rows):
            raise Refused(f"the newest attempt in {path} has no run: {assessment.findings[0].text}")
        assessments[name] = assessment
    return assessments


@dataclass(frozen=True, eq=False)
class Side:
    """One machine under one workload."""

    letter: str
    path: Path
    assessment: Assessment
    price: float | None = None

    @property
    def measured(self) -> Aggregate:
        return self.assessment.measured

    @property
    def first(self) -> Measurement:
        """A row that can stand for the machine and the workload."""
        return (self.measured.rows or self.assessment.rows)[0]

    @property
    def engine(self) -> str | None:
        return self.first.workload.engine if self.first.workload else None

    @property
    def work(self) -> dict[str, Any]:
        """The flags of its workload, and the program that ran it."""
        flags = dict(self.first.workload.flags) if self.first.workload else {}
        program = OUR_NAME if self.engine else flags.get("benchmark", TORCHATARI)
        return {"definitions": None} | flags | {"benchmark": program}

    @property
    def work_of_a_step(self) -> dict[str, Any] | None:
        """Its work without the counts that follow the CPUs. None if they were given."""
        flags, work = self.first.flags, self.work
        if not (flags and self.first.result.resources.envs_follow_cpus):
            return None
        by_unroll = flags.algorithm in UNROLLS_PER_STEP
        batch = BatchShape(
            work["num_envs"] or 1, flags.num_steps, work["num_minibatches"], by_unroll
        )
        for fact in exempt(Exemption.FOLLOWS_THE_CPUS):
            del work[fact.name]
        return work | {"minibatch_size": batch.minibatch_size}

    @cached_property
    def facts(self) -> Facts:
        """All that it recorded. Of GPUs that differ, it has every model and the least values."""
        rows = self.measured.rows or self.assessment.rows
        facts = self.first.facts | {"processes": self.measured.gpus // self.first.ranks}
        for name in self.first.hardware:
            facts[name] = min(row.hardware[name] for row in rows if name in row.hardware)
        models = {row.result.machine.accelerator or "" for row in rows} - {""}
        return facts | {"accelerator": ", ".join(sorted(models)) or None}


def workload_differences(a: Side, b: Side) -> Differences:
    if not (a.first.workload and b.first.workload):
        return {}
    if a.work_of_a_step and b.work_of_a_step:
        return differences(a.work_of_a_step, b.work_of_a_step)
    return differences(a.work, b.work)


def differences_between(sides: Sequence[Side]) -> dict[str, list[Any]]:
    """Return each fact in which the machines differ, with a value for each machine."""
    unlike: set[str] = set()
    for first, second in combinations(sides, 2):
        unlike.update(differences(first.facts, second.facts))
    return {name: [side.facts.get(name) for side in sides] for name in FACTS if name in unlike}


class Ranking(NamedTuple):
    leaders: list[Side]
    """The best, and then each that it does not clearly lead."""
    are_level: bool
    """Whether those are known to be close. Otherwise they cannot be told apart."""


def rank(sides: Sequence[Side], merits: Sequence[float]) -> Ranking:
    """Rank the machines by a merit that is as noisy as their rates, such as a rate for a price."""
    (best_merit, best), *others = sorted(zip(merits, sides, strict=True), key=lambda pair: -pair[0])
    leaders, are_level = [best], True
    for merit, side in others:
        comparison = Comparison(side, best)
        lead = best_merit / merit
        if lead <= comparison.least_clear_lead:
            leaders.append(side)
            are_level &= lead * (comparison.margin or math.inf) <= LEVEL_WITHIN
    return Ranking(leaders, are_level)


@dataclass(frozen=True)
class Comparison:
    """Two machines. Each ratio is B's over A's."""

    a: Side
    b: Side

    @property
    def ratio(self) -> float | None:
        """The ratio of the rates for each GPU."""
        rate_of_a, rate_of_b = self.a.measured.rate_per_gpu, self.b.measured.rate_per_gpu
        return rate_of_b / rate_of_a if rate_of_a and rate_of_b else None

    @property
    def node_ratio(self) -> float | None:
        return self.ratio and self.ratio * self.b.measured.gpus / self.a.measured.gpus

    @property
    def lowest_device_ratio(self) -> float | None:
        """With each side's GPUs paired in the order of their rates. None if both have one."""
        rates_of_a = sorted(self.a.measured.by_gpu.values())
        rates_of_b = sorted(self.b.measured.by_gpu.values())
        if len(rates_of_a) < 2 and len(rates_of_b) < 2:
            return None
        return min((b / a for a, b in zip(rates_of_a, rates_of_b, strict=False)), default=None)

    @property
    def between_runs(self) -> bool:
        return any(len(side.measured.rates_of_repeats) > 1 for side in (self.a, self.b))

    @cached_property
    def margin(self) -> float | None:
        """The factor to within which a ratio is known. None with too few rates."""
        a, b = self.a.measured, self.b.measured
        if not (noise.has_enough_rates(a) and noise.has_enough_rates(b)):
            return None
        return factor_either_way(noise.error_of_ratio(a, b, noise.usual_noise([a, b])))

    @property
    def least_clear_lead(self) -> float:
        """The least ratio at which one of the two is ahead."""
        return max(self.margin or 1, LEAST_LEAD)

    @property
    def interval(self) -> tuple[float, float] | None:
        ratio, margin = self.ratio, self.margin
        return (ratio / margin, ratio * margin) if ratio and margin else None

    @property
    def verdict(self) -> tuple[str, str]:
        """The word on B's speed, and its reason."""
        sides = (self.a, self.b)
        for side in sides:
            if any(row.failure for row in side.assessment.rows):
                return CANNOT_TELL, f"run {side.letter} did not succeed"
        if not (self.ratio and self.node_ratio and self.margin):
            counts = [min(len(row.rates) for row in side.measured.rows) for side in sides]
            reason = f"A has {counts[0]}, B {counts[1]}, and {FEWEST_RATES} are needed"
            return "too few rates", reason
        for side in sides:
            finding = deciding_finding(side.assessment.findings)
            if finding:
                outcome = "fails" if finding.verdict == Verdict.FAIL else "is inconclusive"
                return CANNOT_TELL, f"run {side.letter} {outcome}: {finding.text}"

        per_gpu, per_node = self._in_a_word(self.ratio), self._in_a_word(self.node_ratio)
        if per_gpu != per_node:
            return "mixed", f"for each GPU: {per_gpu}; for the node: {per_node}"
        if per_gpu != "slower" and self.slow_gpu:
            return "mixed", f"B's device {self.slow_gpu.device} is slower: {self.slow_gpu.text}"
        if per_gpu != CANNOT_TELL:
            return per_gpu, "the interval leaves out 1"
        if 1 / self.margin <= self.ratio <= self.margin:
            return CANNOT_TELL, "the interval holds 1"
        return CANNOT_TELL, f"under {LEAST_LEAD - 1:.0%} is no lead"

    def _in_a_word(self, ratio: float) -> str:
        if ratio > self.least_clear_lead:
            return "faster"
        return "slower" if ratio < 1 / self.least_clear_lead else CANNOT_TELL

    @cached_property
    def slow_gpu(self) -> Finding | None:
        """A GPU of B that is clearly slower than its match in A, by the default tolerance."""
        slow = (found for found in self.gate(1 - DEFAULT_TOLERANCE) if found.kind == Kind.SLOW)
        return next(slow, None)

    def gate(self, least: float) -> list[Finding]:
        """Return the findings on B, if each of its GPUs is held to this share of one of A's."""
        a, b = self.a.assessment, self.b.assessment
        problem_of_a = deciding_finding(a.findings)
        if problem_of_a:  # Whatever is wrong with A says nothing against B.
            return [*b.findings, Finding(Kind.NO_YARDSTICK, f"in run A, {problem_of_a.text}")]

        # GPUs are paired by their rates, so each is given its place in that order as its slot.
        gpus_of_a, gpus_of_b = (
            sorted(side.gpus, key=lambda gpu: gpu.valid.rate_per_gpu or 0) for side in (a, b)
        )
        rates = {str(place): gpu.valid.rate_per_gpu or 0 for place, gpu in enumerate(gpus_of_a)}
        mean_rate = fmean(rates.values())
        slots = {slot: rate / mean_rate for slot, rate in rates.items()}
        # It has no hardware or software, since those may differ in a comparison.
        baseline = Baseline(name=b.history.workload, rate=mean_rate, slots=slots)
        gpus = [replace(gpu, slot=str(place)) for place, gpu in enumerate(gpus_of_b)]

        # The headline ranks no machine whose runs are not valid, so its rate cannot fail it either.
        least_margin = (
            self._margin_of_a_pair(gpus_of_a, gpus) if b.verdict == Verdict.PASS else math.inf
        )
        requirement = Requirement(baseline, 1 - least, len(gpus), least_margin=least_margin)
        return [*requirement.check(replace(b, gpus=gpus)), *self._check_gpu_count()]

    def _margin_of_a_pair(self, gpus_of_a: list[Gpu], gpus_of_b: list[Gpu]) -> float:
        """Return the margin for one of several pairs of GPUs. It is at least the headline's."""
        usual = noise.usual_noise(gpu.valid for gpu in [*gpus_of_a, *gpus_of_b])
        pairs = zip(gpus_of_a, gpus_of_b, strict=False)
        errors = [noise.error_of_ratio(a.valid, b.valid, usual) for a, b in pairs]
        return max(factor_either_way(pooled(errors), len(errors)), self.margin or 1)

    def _check_gpu_count(self) -> Iterator[Finding]:
        gpus_of_a, gpus_of_b = self.a.measured.gpus, self.b.measured.gpus
        if 0 < gpus_of_b < gpus_of_a:
            text = f"it ran on {gpus_of_b} of the {gpus_of_a} devices that A had"
            yield Finding(Kind.MISSING_DEVICE, text)
