"""The columns of milabench's own report. They are printed, and decide nothing."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from ppo_atari.measurements.milabench_log import GpuReading
from ppo_atari.util.records import stored_as


class Process(NamedTuple):
    """What milabench's report knows of one."""

    device: str | None
    rates: list[float]
    readings: list[GpuReading]
    has_failed: bool


@dataclass(frozen=True)
class Columns:
    fail: int
    n: int
    perf: float | None
    sem_percent: Annotated[float | None, stored_as("sem%")]
    std_percent: Annotated[float | None, stored_as("std%")]
    peak_memory: float | None
    score: float | None


def columns_of(processes: Sequence[Process]) -> Columns:
    kept = _trimmed(rate for one in processes for rate in one.rates)
    perf = statistics.fmean(kept) if kept else None
    std = 100 * statistics.pstdev(kept) / perf if perf else None
    rates, memory = defaultdict(list), defaultdict(list)
    for one in processes:
        for rate in one.rates if one.device is not None else ():
            rates[one.device].append(rate)
        for reading in one.readings:
            if reading.load != 0 and reading.memory != 1:
                memory[reading.device].append(reading.memory)
    total = sum(statistics.fmean(_trimmed(own)) for own in rates.values()) or perf
    failed = sum(one.has_failed for one in processes)
    return Columns(
        fail=failed,
        n=len(processes),
        perf=perf,
        sem_percent=None if std is None else std / math.sqrt(len(kept)),
        std_percent=std,
        peak_memory=max((_trimmed(used)[-1] for used in memory.values()), default=None),
        score=None if total is None else total * (1 - failed / len(processes)),
    )


def _trimmed(values: Iterable[float]) -> list[float]:
    """Without the lowest and the highest, when there are five or more."""
    ordered = sorted(values)
    return ordered[1:-1] if len(ordered) >= 5 else ordered
