"""Whether one run is faster than another."""

import statistics
from typing import Any

from ..errors import Refused
from ..options import flag
from . import uncertainty
from .runs import Run
from .summary import summarise

Summary = dict[str, Any]


def compare(a: Run, b: Run, allow_different: bool) -> dict[str, Any]:
    first, second = summarise(a), summarise(b)
    unlike = _differences(first["workload"], second["workload"])
    if unlike and not allow_different:
        raise _refusal(unlike, first, second)
    ratio = second["perf"] / first["perf"] if first["perf"] and second["perf"] else None
    series, interval = (_series(a), _series(b)), None
    if first["fail"] or second["fail"]:
        verdict, reason = "can't tell", f"run {'A' if first['fail'] else 'B'} did not succeed"
    elif ratio is None or min(map(len, series)) < uncertainty.FEWEST_RATES:
        verdict = "too few rates"
        counts = f"A has {len(series[0])} rates, B {len(series[1])}"
        reason = f"{counts}, and {uncertainty.FEWEST_RATES} are needed"
    else:
        margin = uncertainty.margin_of_ratio(*series)
        interval = [ratio / margin, ratio * margin]
        verdict = "faster" if interval[0] > 1 else "slower" if interval[1] < 1 else "can't tell"
        reason = f"the interval {'holds' if verdict.startswith('can') else 'leaves out'} 1"
    kept = ("run", "perf", "std%", "rates", "fail", "warnings")
    return {
        "a": {key: first[key] for key in kept},
        "b": {key: second[key] for key in kept},
        "ratio": ratio,
        "interval": interval,
        "confidence": uncertainty.LEVEL,
        "verdict": verdict,
        "reason": reason,
        "phases": _phase_changes(first, second),
        "workload_differences": unlike,
        "differences": _differences(_circumstances(first), _circumstances(second)),
    }


def _series(run: Run) -> list[float]:
    """Siblings share a machine and its moods, so their rates are averaged, not counted apart."""
    rates = (process.rates for process in run.reporting)
    return [statistics.fmean(together) for together in zip(*rates, strict=False)]


def _circumstances(summary: Summary) -> dict[str, Any]:
    resources = {name: summary["resources"].get(name) for name in ("device", "cpu_budget")}
    run = {"engine": summary["engine"], "launcher": summary["launcher"], "processes": summary["n"]}
    return {**summary["machine"], **resources, **run, **summary["versions"]}


def _differences(first: dict[str, Any], second: dict[str, Any]) -> dict[str, list[Any]]:
    pairs = {name: [first.get(name), second.get(name)] for name in first | second}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _phase_changes(first: Summary, second: Summary) -> dict[str, dict[str, float | None]]:
    """Milliseconds for each thousand steps."""
    if not all(summary["phases"] and summary["perf"] for summary in (first, second)):
        return {}
    changes = {}
    for phase in first["phases"] | second["phases"]:
        a, b = (1e6 * one["phases"].get(phase, 0) / one["perf"] for one in (first, second))
        changes[phase] = {"a": a, "b": b, "change": b / a - 1 if a > 1e-6 else None}
    return changes


def describe(differences: dict[str, list[Any]]) -> str:
    return ", ".join(
        f"{'ranks' if name == 'world_size' else flag(name)} {a} and {b}"
        for name, (a, b) in differences.items()
    )


def _refusal(unlike: dict[str, list[Any]], first: Summary, second: Summary) -> Refused:
    mend = "pass --allow-different-workloads to compare them anyway"
    budgets = {summary["resources"].get("cpu_budget") for summary in (first, second)}
    if "num_envs" in unlike:
        why = "The env count follows each machine's CPU budget. " if len(budgets) > 1 else ""
        mend = f"{why}Run the fixed workload on both (`make fixed`, configs/fixed.yaml), or {mend}"
    return Refused(f"the workloads differ: {describe(unlike)}. {mend[0].upper()}{mend[1:]}")
