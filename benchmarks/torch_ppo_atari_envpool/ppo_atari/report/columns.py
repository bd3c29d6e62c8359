"""The columns of milabench's report, by its formulas."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .runs import Run


def trimmed(values: Iterable[float]) -> list[float]:
    """Without the lowest and the highest, when there are five or more."""
    ordered = sorted(values)
    return ordered[1:-1] if len(ordered) >= 5 else ordered


def perf(rates: Iterable[float]) -> float | None:
    kept = trimmed(rates)
    return statistics.fmean(kept) if kept else None


def columns(run: Run) -> dict[str, Any]:
    kept, mean = trimmed(run.rates), perf(run.rates)
    std = 100 * statistics.pstdev(kept) / mean if mean else None
    failed, count = (
        sum(process.failure is not None for process in run.processes),
        len(run.processes),
    )

    rates_by_device: dict[str, list[float]] = defaultdict(list)
    memory_by_gpu: dict[str, list[float]] = defaultdict(list)
    for process in run.processes:
        if process.device is not None:
            rates_by_device[process.device] += process.rates
        for reading in process.gpu:
            if reading.load != 0 and reading.memory != 1:
                memory_by_gpu[reading.device].append(reading.memory)
    total = sum(perf(rates) or 0 for rates in rates_by_device.values()) or mean
    return {
        "fail": failed,
        "n": count,
        "perf": mean,
        "sem%": None if std is None else std / math.sqrt(len(kept)),
        "std%": std,
        "peak_memory": max((trimmed(used)[-1] for used in memory_by_gpu.values()), default=None),
        "score": None if total is None else total * (1 - failed / count),
    }
