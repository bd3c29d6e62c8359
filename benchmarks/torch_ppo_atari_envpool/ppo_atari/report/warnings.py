"""Reasons to doubt a run's figure, each with its evidence."""

import itertools
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from ppo_atari.config.options import flag
from ppo_atari.errors import RunFailed
from ppo_atari.report.runs import Process, Run
from ppo_atari.report.uncertainty import FEWEST_RATES, margin_of_ratio
from ppo_atari.runtime.launch_protocol import unchanged_name
from ppo_atari.util.text import counted, figure

NOTABLE_CHANGE = 0.05
STALL_FACTOR, STALL_SECONDS = 5, 5.0
STALLED = "stalled"
GPU_FAULTS = ("gpu_throttled", "hardware_error")


@dataclass(frozen=True)
class RunWarning:
    kind: str
    process: str
    message: str


def warnings_about(run: Run) -> list[RunWarning]:
    found = []
    for repeat in run.repeats:
        for process in repeat.processes:
            others = [other for other in repeat.reporting if other is not process and other.rates]
            prefix = f"{process.label}: " if len(run.processes) > 1 else ""
            by_kind = about_process(process) | _about_siblings(process, others)
            found += [RunWarning(kind, process.label, prefix + x) for kind, x in by_kind.items()]
    return found + _about_the_workload(run)


def about_process(process: Process) -> dict[str, str]:
    """The messages that need no other process, by kind."""
    return (
        _about_rates(process) | _about_stalls(process) | _about_cpus(process) | _about_gpus(process)
    )


def refuse_stalls(warnings: Iterable[RunWarning]) -> None:
    """A stall leaves the mean of the rates, and so milabench's score, looking healthy."""
    for warning in warnings:
        if warning.kind == STALLED:
            raise RunFailed(f"the rate cannot be trusted: {warning.message}")


def _about_stalls(process: Process) -> dict[str, str]:
    if process.output:
        seconds = [iteration.seconds for iteration in process.output.measured]
    else:
        seconds = [b - a for a, b in itertools.pairwise(time for time in process.times if time)]
    usual = statistics.median_low(seconds or [0])
    long = [one for one in seconds if one >= max(STALL_FACTOR * usual, usual + STALL_SECONDS)]
    if not long:
        return {}
    return {
        STALLED: (
            f"the process stalled in {counted(len(long), 'iteration')}: the longest took "
            f"{max(long):,.1f} s, against a median of {usual:,.2f} s"
        )
    }


def _about_the_workload(run: Run) -> list[RunWarning]:
    changes = run.outputs[0].result.workload_changes if run.outputs else {}
    listed = ", ".join(
        f"{flag(name)} from "
        + " to ".join("none" if value is None else str(value) for value in values)
        for name, values in changes.items()
    )
    message = f"the workload {unchanged_name(run.name)} was changed: {listed}"
    return [RunWarning("workload_changed", run.processes[0].label, message)] if changes else []


def _about_rates(process: Process) -> dict[str, str]:
    found: dict[str, str] = {}
    rates = process.rates
    if failure := process.failure:
        found[failure.kind] = f"the process did not succeed ({failure.text})"
    if len(rates) < FEWEST_RATES:
        if process.reports_rates:
            found["too_few_rates"] = f"too few rates: {len(rates)}, where {FEWEST_RATES} are needed"
        return found
    third = len(rates) // 3
    early, late = rates[:third], rates[-third:]
    before, after = statistics.median(early), statistics.median(late)
    noise = statistics.pstdev(early) + statistics.pstdev(late)
    if abs(after - before) > max(NOTABLE_CHANGE * before, noise):
        found["drift"] = (
            f"the rate drifted by {after / before - 1:+.0%}, from {before:,.0f} steps/s in the "
            f"first third to {after:,.0f} in the last"
        )
    return found


def _about_cpus(process: Process) -> dict[str, str]:
    if process.output is None:
        return {}
    found, resources, load = {}, process.output.result.resources, process.output.result.contention
    if resources.cpus_shared:
        found["shared"] = "there were more processes than CPUs, so they shared them"
    if load and load.contended:
        found["contended"] = (
            f"the CPUs were contended: other work took {load.cpus_used_by_others:.1f} of them, "
            f"against a budget of {resources.cpu_budget}"
        )
    if load and load.throttled:
        found["throttled"] = (
            f"the CPUs were throttled by a cgroup quota in {load.throttled_share:.0%} of its "
            "periods"
        )
    return found


def _about_gpus(process: Process) -> dict[str, str]:
    throttled, errors = [], []
    for gpu in process.output.result.gpus if process.output else ():
        if gpu.throttled:
            throttled.append(
                f"GPU {gpu.uuid} was throttled in {figure(gpu.throttled_share, '.0%')} of the "
                f"readings ({', '.join(gpu.throttle_reasons)})"
            )
        if gpu.corrected_ecc_errors or gpu.uncorrected_ecc_errors:
            errors.append(
                f"GPU {gpu.uuid} had new ECC errors: {gpu.uncorrected_ecc_errors or 0:,} "
                f"uncorrected and {gpu.corrected_ecc_errors or 0:,} corrected"
            )
    found = zip(GPU_FAULTS, (throttled, errors), strict=True)
    return {kind: "; ".join(texts) for kind, texts in found if texts}


def _about_siblings(process: Process, others: list[Process]) -> dict[str, str]:
    if not others or not process.rates:
        return {}
    others = sorted(others, key=lambda other: statistics.fmean(other.rates))
    typical = others[len(others) // 2].rates
    own, theirs = statistics.fmean(process.rates), statistics.fmean(typical)
    if own >= theirs * min(1 - NOTABLE_CHANGE, 1 / margin_of_ratio(process.rates, typical)):
        return {}
    return {
        "slow_sibling": (
            f"{1 - own / theirs:.0%} slower than its siblings: {own:,.0f} steps/s, against a "
            f"median of {theirs:,.0f} for the other {counted(len(others), 'process')}"
        )
    }
