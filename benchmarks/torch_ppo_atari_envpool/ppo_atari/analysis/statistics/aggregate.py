"""Several measurements as one. A rate is always measured steps over their time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from ppo_atari.analysis.reading.rows import Measurement, grouped
from ppo_atari.results.iterations import PHASES
from ppo_atari.results.output_folder import LoggedIteration
from ppo_atari.results.records import Energy

LAST_GAMES = 100


def aggregate(rows: Iterable[Measurement]) -> "Aggregate":
    """Return the rows that have rates, as one."""
    return Aggregate([row for row in rows if row.iterations])


@dataclass(frozen=True)
class Aggregate:
    """Without rows, each figure is None or empty."""

    rows: list[Measurement]

    @cached_property
    def by_gpu(self) -> dict[str, float]:
        """The rate of each GPU over all its runs. Ranks have one rate between them."""
        rates = {}
        for gpu, rows in grouped(self.rows, lambda row: row.gpu).items():
            rates[gpu] = sum(row.steps for row in rows) / math.fsum(row.seconds for row in rows)
        return rates

    @cached_property
    def repeats(self) -> list["Aggregate"]:
        by_repeat = grouped(self.rows, lambda row: row.repeat)
        return [Aggregate(by_repeat[repeat]) for repeat in sorted(by_repeat)]

    @property
    def rate(self) -> float | None:
        """The rate of one process, which for ranks is their total."""
        return fmean(self.by_gpu.values()) if self.rows else None

    @cached_property
    def gpus(self) -> int:
        """The most GPUs that ran at the same time."""
        launches = grouped(self.rows, lambda row: (row.run, row.repeat)).values()
        most = 0
        for rows in launches:
            beside = [row for row in self.rows if row.run != rows[0].run and row.overlaps(rows[0])]
            gpus_beside = {row.gpu: row.ranks for row in beside}
            most = max(most, sum(row.ranks for row in rows) + sum(gpus_beside.values()))
        return most

    @property
    def rate_per_gpu(self) -> float | None:
        return self.rate and self.rate / self.rows[0].ranks

    @property
    def rate_per_node(self) -> float | None:
        return self.rate_per_gpu and self.rate_per_gpu * self.gpus

    @cached_property
    def rates_of_repeats(self) -> list[float]:
        """The rate of each repeat in which no process failed."""
        whole = [repeat for repeat in self.repeats if not any(row.failure for row in repeat.rows)]
        return [repeat.rate for repeat in whole if repeat.rate]

    @cached_property
    def phases(self) -> dict[str, float]:
        """The milliseconds that one GPU spent in each phase, for 1,000 steps."""
        seconds: dict[str, float] = defaultdict(float)
        steps = 0.0
        for row in self.rows:
            for iteration in row.iterations:
                if iteration.phases:
                    steps += iteration.steps / row.ranks
                for phase, spent in iteration.phases.items():
                    seconds[phase] += max(0.0, spent)
        in_order = [phase for phase in dict.fromkeys([*PHASES, *seconds]) if phase in seconds]
        return {phase: 1e6 * seconds[phase] / steps for phase in in_order}

    @property
    def shares(self) -> dict[str, float]:
        """Each phase's share of the measured time."""
        total = sum(self.phases.values())
        if not total:
            return {}
        return {phase: spent / total for phase, spent in self.phases.items()}

    def share_of_time(self, seconds_of: Callable[[LoggedIteration], float | None]) -> float | None:
        """Return the share of those seconds in the iterations that recorded them."""
        part, whole = 0.0, 0.0
        for row in self.rows:
            for iteration in row.iterations:
                seconds = seconds_of(iteration)
                if seconds is not None:
                    part += seconds
                    whole += iteration.seconds
        return part / whole if whole else None

    def mean(self, figure_of: Callable[[Measurement], float | None]) -> float | None:
        """Return the mean of a figure over the rows that have it."""
        known = [value for value in map(figure_of, self.rows) if value is not None]
        return fmean(known) if known else None

    @property
    def energy(self) -> Energy | None:
        energies = [row.result.energy for row in self.rows if row.result.energy]
        if not energies:
            return None
        joules = fmean(energy.joules_per_step for energy in energies)
        watts = fmean(energy.mean_watts for energy in energies)
        return Energy(joules, watts) if joules and watts else None

    @property
    def gflops(self) -> float | None:
        """The arithmetic rate that the probe measured, for each GPU."""
        total = self.mean(lambda row: row.result.limit.gflops if row.result.limit else None)
        return total and total / self.rows[0].ranks

    @property
    def score(self) -> float | None:
        """The mean, over the rows, of the score of each one's last games."""
        return self.mean(_recent_score)


def _recent_score(row: Measurement) -> float | None:
    return fmean(game.score for game in row.games[-LAST_GAMES:]) if row.games else None
