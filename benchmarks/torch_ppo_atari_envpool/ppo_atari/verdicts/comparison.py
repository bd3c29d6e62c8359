"""Machines side by side under one workload: what differs, and whether one is faster."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ppo_atari.config.config import BatchShape
from ppo_atari.config.flags import UNROLLS_PER_STEP
from ppo_atari.errors import Refused
from ppo_atari.measurements.aggregate import Aggregate
from ppo_atari.measurements.loading import undamaged
from ppo_atari.measurements.rows import Differences, Measurement, differences, grouped
from ppo_atari.measurements.uncertainty import FEWEST_RATES
from ppo_atari.measurements.workload_names import OUR_NAME, RETIRED_NAME, is_selected
from ppo_atari.verdicts import noise
from ppo_atari.verdicts.acceptance import load_attempts
from ppo_atari.verdicts.assessment import Assessment, assess, gpus_with_wrong_results
from ppo_atari.verdicts.attempts import find_machines
from ppo_atari.verdicts.baseline import Baseline
from ppo_atari.verdicts.conformity import Requirement, is_same_hardware
from ppo_atari.verdicts.policy import Finding, Kind, Verdict, deciding_finding

LEAST_LEAD = 1.02  # Each node is one sample of its kind, and two of a kind differ by this much.
CANNOT_TELL = "can't tell"

# These are shown as the run's folder, as its CPU budget, and as its count of minibatches.
_FLAGS_SHOWN_OTHERWISE = ("output_dir", "resume", "cpus", "minibatch_size")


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
        program = OUR_NAME if self.engine else flags.get("benchmark", RETIRED_NAME)
        return flags | {"benchmark": program}

    @property
    def work_of_a_step(self) -> dict[str, Any] | None:
        """Its work without the counts that follow the CPUs. None if they were given."""
        flags, work = self.first.flags, self.work
        if not (flags and self.first.result.resources.envs_follow_cpus):
            return None
        envs = work.pop("num_envs") or 1
        minibatches = work.pop("num_minibatches")
        batch = BatchShape(envs, flags.num_steps, minibatches, flags.algorithm in UNROLLS_PER_STEP)
        return work | {"minibatch_size": batch.minibatch_size}

    @cached_property
    def circumstances(self) -> dict[str, Any]:
        """All that it recorded of the machine, the flags and the software."""
        first, rows = self.first, self.measured.rows or self.assessment.rows
        models = {row.result.machine.accelerator for row in rows} - {None}
        facts = {"hostname": first.host, "accelerator": ", ".join(sorted(map(str, models))) or None}
        hardware = [fact for row in rows for fact in row.hardware.items()]
        for name, pairs in grouped(hardware, lambda fact: fact[0]).items():
            facts[name] = min(value for _, value in pairs)
        flags = vars(first.flags) if first.flags else {}
        return {
            **facts,
            **{name: value for name, value in flags.items() if name not in _FLAGS_SHOWN_OTHERWISE},
            "device": first.result.resources.device or None,
            "cpu_budget": first.result.resources.cpu_budget or None,
            "convolution_precision": first.convolution_precision,
            "engine": self.engine,
            "cudagraphs": first.result.used_graphs,
            "launcher": first.launcher,
            "processes": self.measured.gpus // first.ranks,
            **first.software,
        }


def workload_differences(a: Side, b: Side) -> Differences:
    if not (a.first.workload and b.first.workload):
        return {}
    if a.work_of_a_step and b.work_of_a_step:
        return differences(a.work_of_a_step, b.work_of_a_step)
    return differences(a.work, b.work)


def differences_between(sides: Sequence[Side]) -> dict[str, list[Any]]:
    """Return each fact in which the machines differ, with a value for each machine."""
    names = dict.fromkeys(name for side in sides for name in side.circumstances)
    unlike = {}
    for name in names:
        values = [side.circumstances.get(name) for side in sides]
        if not all(is_same_hardware(name, values[0], value) for value in values):
            unlike[name] = values
    return unlike


def leaders(sides: Sequence[Side], merits: Sequence[float]) -> list[Side]:
    """Return the best, and then each that is level with it."""
    ranked = sorted(zip(merits, sides, strict=True), key=lambda pair: -pair[0])
    best_merit, best = ranked[0]
    return [side for merit, side in ranked if best_merit <= merit * Comparison(side, best).lead]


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
        return noise.margin_of_ratio(self.a.measured, self.b.measured)

    @property
    def lead(self) -> float:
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
        if per_gpu != CANNOT_TELL:
            return per_gpu, "the interval leaves out 1"
        if 1 / self.margin <= self.ratio <= self.margin:
            return CANNOT_TELL, "the interval holds 1"
        return CANNOT_TELL, f"under {LEAST_LEAD - 1:.0%} is no lead"

    def _in_a_word(self, ratio: float) -> str:
        if ratio > self.lead:
            return "faster"
        return "slower" if ratio < 1 / self.lead else CANNOT_TELL

    def gate(self, least: float) -> list[Finding]:
        """Return the findings on B, if it is held to this share of A as a baseline."""
        a, b = self.a.assessment, self.b.assessment
        problem_of_a = deciding_finding(a.findings)
        if problem_of_a:  # Whatever is wrong with A says nothing against B.
            return [*b.findings, Finding(Kind.NO_YARDSTICK, f"in run A, {problem_of_a.text}")]
        requirement = Requirement(self._baseline(), 1 - least, len(b.gpus))
        # GPUs are paired by their rates, so B's are given their places in that order as slots.
        by_rate = sorted(b.gpus, key=lambda gpu: gpu.valid.rate_per_gpu or 0)
        gpus = [replace(gpu, slot=str(place)) for place, gpu in enumerate(by_rate)]
        return [*requirement.check(replace(b, gpus=gpus)), *self._check_gpu_count()]

    def _baseline(self) -> Baseline:
        """Return A's rates as a baseline for B. Other hardware is no fault in a comparison."""
        gpus_of_a = self.a.assessment.gpus
        rates = sorted(gpu.valid.rate_per_gpu or 0 for gpu in gpus_of_a)
        mean_rate = sum(rates) / len(rates)
        return Baseline(
            name=self.b.assessment.history.workload,
            rate=mean_rate,
            slots={str(place): rate / mean_rate for place, rate in enumerate(rates)},
            noise=noise.noise_of_a_ratio(gpus_of_a[0].valid, self.b.measured),
        )

    def _check_gpu_count(self) -> Iterator[Finding]:
        gpus_of_a, gpus_of_b = self.a.measured.gpus, self.b.measured.gpus
        if 0 < gpus_of_b < gpus_of_a:
            text = f"it ran on {gpus_of_b} of the {gpus_of_a} devices that A had"
            yield Finding(Kind.MISSING_DEVICE, text)
