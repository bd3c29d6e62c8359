"""Whether one run is faster than another."""

import math
import statistics
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from ppo_atari.config.options import flag
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.report import uncertainty
from ppo_atari.report.figures import perf_by_device
from ppo_atari.report.runs import Run
from ppo_atari.report.settings import Settings, settings_of_process
from ppo_atari.report.summary import Summary, summarise
from ppo_atari.report.warnings import GPU_FAULTS, RunWarning, refuse_stalls
from ppo_atari.util.records import stored_as

Differences = dict[str, tuple[Any, Any]]
"""By name, A's value and B's."""

# As the run's folder, as its CPU budget, and as its count of minibatches.
_SHOWN_OTHERWISE = ("output_dir", "resume", "cpus", "minibatch_size")


class Verdict(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    CANNOT_TELL = "can't tell"
    TOO_FEW_RATES = "too few rates"


@dataclass(frozen=True)
class Side:
    run: Path
    perf: float | None
    std_percent: Annotated[float | None, stored_as("std%")]
    rates: int
    num_envs: int | None
    fail: int
    devices: dict[str, float]
    """The perf of each."""
    fewest_devices: int
    """In any of its runs."""
    runs: int
    warnings: list[RunWarning]


@dataclass(frozen=True)
class PhaseChange:
    """In milliseconds for each thousand steps."""

    a: float
    b: float
    change: float | None


@dataclass(frozen=True)
class Comparison:
    a: Side
    b: Side
    ratio: float | None
    interval: tuple[float, float] | None
    confidence: float
    between_runs: bool
    """Whether the interval comes from repeats. If not, it is that within the two runs."""
    verdict: Verdict
    reason: str
    lowest_device_ratio: float | None
    """With each side's devices paired in the order of their rates. None if both have one."""
    phases: dict[str, PhaseChange]
    workload_differences: Differences
    differences: Differences

    def check(self, least: float) -> None:
        """Raises unless B reaches this share of A, as a whole and on every device."""
        if self.ratio is None or self.interval is None:
            raise RunFailed(f"--fail-below {least:g} cannot be met: {self.reason}")
        refuse_stalls([*self.a.warnings, *self.b.warnings])
        for warning in self.b.warnings:
            if warning.kind in GPU_FAULTS:
                raise RunFailed(f"B has a fault: {warning.message}")
        if (has := self.b.fewest_devices) < (had := self.a.fewest_devices) > 1:
            raise RunFailed(f"B ran on {has} of the {had} devices that A had")
        if self.ratio < least:
            raise RunFailed(f"the ratio {self.ratio:.3f} is below --fail-below {least:g}")
        if (lowest := self.lowest_device_ratio or least) < least:
            slowest = min(self.b.devices, key=self.b.devices.__getitem__)
            raise RunFailed(
                f"the lowest ratio of a device, {lowest:.3f}, is below --fail-below {least:g}: "
                f"B's slowest is device {slowest}"
            )


def compare(a: Run, b: Run, allow_different: bool) -> Comparison:
    summaries = summarise(a), summarise(b)
    unlike = _workload_differences(*(summary.settings for summary in summaries))
    if unlike and not allow_different:
        raise _refusal(unlike)
    first, second = _side(a, summaries[0]), _side(b, summaries[1])
    ratio = second.perf / first.perf if first.perf and second.perf else None
    series, interval = (_series(a), _series(b)), None
    repeated = [summary.repeats for summary in summaries if summary.repeats]
    if first.fail or second.fail:
        verdict, reason = Verdict.CANNOT_TELL, f"run {'A' if first.fail else 'B'} did not succeed"
    elif ratio is None or (len(repeated) < 2 and min(map(len, series)) < uncertainty.FEWEST_RATES):
        counts = f"A has {len(series[0])} rates, B {len(series[1])}"
        verdict = Verdict.TOO_FEW_RATES
        reason = f"{counts}, and {uncertainty.FEWEST_RATES} are needed"
    else:
        margin = uncertainty.margin(
            _error(series[0], *summaries), _error(series[1], *reversed(summaries))
        )
        interval = ratio / margin, ratio * margin
        verdict, reason = _verdict_from(*interval)
    others = differences(_circumstances(a, summaries[0]), _circumstances(b, summaries[1]))
    return Comparison(
        a=first,
        b=second,
        ratio=ratio,
        interval=interval,
        confidence=uncertainty.LEVEL,
        between_runs=bool(repeated),
        verdict=verdict,
        reason=reason,
        lowest_device_ratio=_lowest_device_ratio(first, second),
        phases=_phase_changes(*summaries),
        workload_differences=unlike,
        differences={name: pair for name, pair in others.items() if name not in unlike},
    )


def _workload_differences(first: Settings, second: Settings) -> Differences:
    if first.work_of_a_step and second.work_of_a_step:
        return differences(first.work_of_a_step, second.work_of_a_step)
    return differences(first.workload, second.workload)


def describe_differences(differences: Differences) -> str:
    return ", ".join(f"{name_of_flag(name)} {a} and {b}" for name, (a, b) in differences.items())


def name_of_flag(name: str) -> str:
    return "ranks" if name == "world_size" else flag(name)


def _side(run: Run, summary: Summary) -> Side:
    own = summary.columns
    return Side(
        run=summary.run,
        perf=own.perf,
        std_percent=own.std_percent,
        rates=summary.rates,
        num_envs=summary.settings.workload.get("num_envs"),
        fail=own.fail,
        devices=perf_by_device(run),
        fewest_devices=min(len(perf_by_device(repeat)) for repeat in run.repeats),
        runs=len(run.repeats),
        warnings=summary.warnings,
    )


def _error(series: list[float], own: Summary, other: Summary) -> uncertainty.Error:
    """A single run is taken to vary as much as one of the other side's repeats, if it has any."""
    if own.repeats:
        return uncertainty.error_between_runs(own.repeats.rates)
    within = uncertainty.error_of_mean(series)
    if not other.repeats:
        return within
    of_mean, freedom = uncertainty.error_between_runs(other.repeats.rates)
    of_one = of_mean * math.sqrt(len(other.repeats.rates))
    return max(within, uncertainty.Error(of_one, freedom), key=uncertainty.margin)


def _lowest_device_ratio(first: Side, second: Side) -> float | None:
    pairs = zip(sorted(first.devices.values()), sorted(second.devices.values()), strict=False)
    several = max(len(first.devices), len(second.devices)) > 1
    return min((b / a for a, b in pairs), default=None) if several else None


def _verdict_from(low: float, high: float) -> tuple[Verdict, str]:
    if low <= 1 <= high:
        return Verdict.CANNOT_TELL, "the interval holds 1"
    return Verdict.FASTER if low > 1 else Verdict.SLOWER, "the interval leaves out 1"


def _series(run: Run) -> list[float]:
    """Siblings share a machine and its moods, so their rates are averaged, not counted apart."""
    return [
        statistics.fmean(together)
        for repeat in run.repeats
        for together in zip(*(process.rates for process in repeat.reporting), strict=False)
    ]


def _circumstances(run: Run, summary: Summary) -> dict[str, Any]:
    settings, resources = summary.settings, summary.settings.resources
    machines = (settings_of_process(process, run.name).machine for process in run.reporting)
    accelerators = sorted({machine.accelerator for machine in machines if machine.accelerator})
    return {
        **vars(settings.machine),
        "accelerator": ", ".join(accelerators) or None,
        **(vars(settings.flags) if settings.flags else {}),
        **dict.fromkeys(_SHOWN_OTHERWISE),
        "device": resources and resources.device,
        "cpu_budget": resources and resources.cpu_budget,
        "engine": settings.engine,
        "launcher": summary.launcher,
        "processes": len(run.repeats[0].processes),
        **settings.versions,
    }


def differences(first: dict[str, Any], second: dict[str, Any]) -> Differences:
    pairs = {name: (first.get(name), second.get(name)) for name in first | second}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _phase_changes(first: Summary, second: Summary) -> dict[str, PhaseChange]:
    if not (first.phases and second.phases and first.columns.perf and second.columns.perf):
        return {}
    changes = {}
    for phase in first.phases | second.phases:
        a = 1e6 * first.phases.get(phase, 0) / first.columns.perf
        b = 1e6 * second.phases.get(phase, 0) / second.columns.perf
        changes[phase] = PhaseChange(a, b, b / a - 1 if a > 1e-6 else None)
    return changes


def _refusal(unlike: Differences) -> Refused:
    advice = "Pass --allow-different-workloads to compare them anyway"
    if "num_envs" in unlike:
        advice = (
            "Env counts may differ only if both runs recorded that theirs followed the CPUs. Run "
            "the default workload on both, or the fixed one (`make fixed`, configs/fixed.yaml), or "
            "pass --allow-different-workloads to compare them anyway"
        )
    return Refused(f"the workloads differ: {describe_differences(unlike)}. {advice}")
