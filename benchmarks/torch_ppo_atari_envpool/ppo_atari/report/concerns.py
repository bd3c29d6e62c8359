"""Reasons to doubt a run's figure, each with its evidence."""

import statistics

from ..text import counted
from .process import Process
from .runs import Run
from .uncertainty import FEWEST_RATES, margin_of_ratio

NOTABLE_CHANGE = 0.05


def concerns(run: Run) -> list[dict[str, str]]:
    found = []
    for process in run.processes:
        others = [other for other in run.reporting if other is not process and other.rates]
        prefix = f"{process.label}: " if len(run.processes) > 1 else ""
        by_kind = _of_rates(process) | _of_cpus(process) | _of_siblings(process, others)
        for kind, message in by_kind.items():
            found.append({"kind": kind, "process": process.label, "message": prefix + message})
    return found


def _of_rates(process: Process) -> dict[str, str]:
    found, rates = {}, process.rates
    if process.failure:
        kind = "interrupted" if "interrupted" in process.failure else "failed"
        found[kind] = f"the process did not succeed ({process.failure})"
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


def _of_cpus(process: Process) -> dict[str, str]:
    if process.output is None:
        return {}
    found, result = {}, process.output.result
    load = result.get("contention") or {}
    if result["resources"].get("cpus_shared"):
        found["shared"] = "there were more processes than CPUs, so they shared them"
    if load.get("contended"):
        found["contended"] = (
            f"the CPUs were contended: other work took {load['cpus_used_by_others']:.1f} of them, "
            f"against a budget of {result['resources'].get('cpu_budget')}"
        )
    if load.get("throttled"):
        found["throttled"] = (
            f"the CPUs were throttled by a cgroup quota in {load['throttled_share']:.0%} of its "
            "periods"
        )
    return found


def _of_siblings(process: Process, others: list[Process]) -> dict[str, str]:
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
