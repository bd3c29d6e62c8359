"""A run's figures: milabench's columns, the interval between repeats, energy and the score."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from ppo_atari.report import uncertainty
from ppo_atari.report.runs import GpuReading, Process, Run
from ppo_atari.results.human_scores import human_normalised
from ppo_atari.results.output_folder import OutputFolder
from ppo_atari.results.records import RECENT_GAMES, Energy
from ppo_atari.util.records import stored_as


@dataclass(frozen=True)
class Columns:
    fail: int
    n: int
    perf: float | None
    sem_percent: Annotated[float | None, stored_as("sem%")]
    std_percent: Annotated[float | None, stored_as("std%")]
    peak_memory: float | None
    score: float | None


def trimmed(values: Iterable[float]) -> list[float]:
    """Without the lowest and the highest, when there are five or more."""
    ordered = sorted(values)
    return ordered[1:-1] if len(ordered) >= 5 else ordered


def perf(rates: Iterable[float]) -> float | None:
    kept = trimmed(rates)
    return statistics.fmean(kept) if kept else None


def perf_by_device(run: Run) -> dict[str, float]:
    """Of those that gave a rate. Ranks have one rate between them, and so none here."""
    rates: dict[str, list[float]] = defaultdict(list)
    for process in run.processes:
        if process.device is not None and process.rates:
            rates[process.device] += process.rates
    return {device: statistics.fmean(trimmed(own)) for device, own in rates.items()}


def columns_of(run: Run) -> Columns:
    kept, mean = trimmed(run.rates), perf(run.rates)
    std = 100 * statistics.pstdev(kept) / mean if mean else None
    count = len(run.processes)
    failed = sum(process.failure is not None for process in run.processes)

    memory_by_gpu: dict[str, list[float]] = defaultdict(list)
    for process in run.processes:
        for reading in process.gpu:
            if reading.load != 0 and reading.memory != 1:
                memory_by_gpu[reading.device].append(reading.memory)
    total = sum(perf_by_device(run).values()) or mean
    return Columns(
        fail=failed,
        n=count,
        perf=mean,
        sem_percent=None if std is None else std / math.sqrt(len(kept)),
        std_percent=std,
        peak_memory=max((trimmed(used)[-1] for used in memory_by_gpu.values()), default=None),
        score=None if total is None else total * (1 - failed / count),
    )


# The spread between the separate runs that `--repeat` makes.


@dataclass(frozen=True)
class Repeats:
    rates: list[float]
    """The perf of each repeat in which every process succeeded."""
    mean: float
    interval: tuple[float, float]
    confidence: float


def repeats_of(run: Run) -> Repeats | None:
    """None with fewer than two."""
    whole = [one for one in run.repeats if not any(process.failure for process in one.processes)]
    rates = list(filter(None, (perf(one.rates) for one in whole)))
    if len(rates) < 2:
        return None
    mean, factor = (
        statistics.fmean(rates),
        uncertainty.margin(uncertainty.error_between_runs(rates)),
    )
    return Repeats(rates, mean, (mean / factor, mean * factor), uncertainty.LEVEL)


# What the GPUs drew during the measured iterations.


def energy_of(process: Process) -> Energy | None:
    """The run's own figure, or else one from the power readings in voir's log."""
    result = process.output.result if process.output else None
    if result and (result.energy or not result.machine.accelerator):
        return result.energy
    sampled = [reading.watts for reading in _while_measured(process) if reading.watts]
    if not sampled:
        return None
    watts, gpus = statistics.fmean(sampled), result.resources.world_size if result else 1
    # Every iteration has the same steps, so this mean is all steps over all their time.
    return Energy(watts * gpus / statistics.harmonic_mean(process.rates), watts)


def mean_energy(energies: Iterable[Energy | None]) -> Energy | None:
    known = list(filter(None, energies))
    if not known:
        return None
    return Energy(
        statistics.fmean(one.joules_per_step for one in known),
        statistics.fmean(one.mean_watts for one in known),
    )


def _while_measured(process: Process) -> list[GpuReading]:
    if not process.rates:
        return []
    first, last = process.times[0], process.times[-1]
    if first is None or last is None or any(reading.time is None for reading in process.gpu):
        return [one for one in process.gpu if 0 < one.rates_before < len(process.rates)]
    if process.output and process.output.measured:  # A rate is sent when its iteration ends.
        first -= process.output.measured[0].seconds
    return [one for one in process.gpu if one.time is not None and first < one.time <= last]


# How well a run played at its end.


LAST_GAMES = 100


@dataclass(frozen=True)
class GameScore:
    mean: float
    games: int
    """Of each process. The fewest, if they differ."""
    human_normalised: float | None


def final_score(output: OutputFolder) -> float:
    return statistics.fmean(game.score for game in output.games[-LAST_GAMES:])


def game_score(env_id: str, outputs: Sequence[OutputFolder]) -> GameScore | None:
    """The mean over the processes. None with too few games to tell anything."""
    games = min((len(output.games) for output in outputs), default=0)
    if games < RECENT_GAMES:
        return None
    mean = statistics.fmean(map(final_score, outputs))
    return GameScore(mean, min(games, LAST_GAMES), human_normalised(env_id, mean))
