"""The columns of milabench's own report. They are printed, and decide nothing."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from ppo_atari.analysis.reading.milabench_log import GpuReading
from ppo_atari.util.validation import stored_as


class ProcessRates(NamedTuple):
    """What milabench's report knows of one process."""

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


def columns_of(processes: Sequence[ProcessRates]) -> Columns:
    rates = _trimmed(rate for process in processes for rate in process.rates)
    failed = sum(process.has_failed for process in processes)
    peak_memory = _peak_memory(processes)
    if not rates:
        return Columns(failed, len(processes), None, None, None, peak_memory, None)
    perf = statistics.fmean(rates)
    std_percent = 100 * statistics.pstdev(rates) / perf
    total = _sum_over_devices(processes) or perf
    return Columns(
        fail=failed,
        n=len(processes),
        perf=perf,
        sem_percent=std_percent / math.sqrt(len(rates)),
        std_percent=std_percent,
        peak_memory=peak_memory,
        score=total * (1 - failed / len(processes)),
    )


def _sum_over_devices(processes: Sequence[ProcessRates]) -> float:
    rates_by_device: dict[str, list[float]] = defaultdict(list)
    for process in processes:
        if process.device is not None and process.rates:
            rates_by_device[process.device] += process.rates
    return sum(statistics.fmean(_trimmed(rates)) for rates in rates_by_device.values())


def _peak_memory(processes: Sequence[ProcessRates]) -> float | None:
    memory_by_device = defaultdict(list)
    for process in processes:
        for reading in process.readings:
            if reading.load and reading.memory != 1:  # milabench skips an idle GPU's.
                memory_by_device[reading.device].append(reading.memory)
    return max((max(_trimmed(used)) for used in memory_by_device.values()), default=None)


def _trimmed(values: Iterable[float]) -> list[float]:
    """Return the values without the lowest and the highest, if there are five or more."""
    ordered = sorted(values)
    return ordered[1:-1] if len(ordered) >= 5 else ordered
