"""How well rates fix their mean: within one run, and between separate runs."""

import math
import statistics
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

LEVEL = 0.95

FEWEST_RATES = 10

_CAUTION = 0.5
_NEARLY_NORMAL = 2_000  # From so many degrees of freedom, Student's quantiles are the normal ones.


class Error(NamedTuple):
    relative: float
    """The standard error of the mean, over the mean."""
    freedom: float


def error_of_mean(rates: Sequence[float]) -> Error:
    """Within a run, where each rate resembles the one before, as in an AR(1) series.

    A short series understates its own correlation, so the estimate is corrected for that bias and
    then raised by a part of its standard error.
    """
    count, mean = len(rates), statistics.fmean(rates)
    deviations = [rate / mean - 1 for rate in rates]
    squares = math.fsum(deviation**2 for deviation in deviations)
    if squares < 1e-24:
        return Error(0.0, count)
    seen = math.fsum(a * b for a, b in pairwise(deviations)) / squares
    raised = seen + (1 + 4 * seen) / count + _CAUTION * math.sqrt(max(0, 1 - seen**2) / count)
    correlation = min(max(raised, 0.0), 1.0)
    independent = max(2.0, count * (1 - correlation) / (1 + correlation))
    return Error(math.sqrt(squares / count / (independent - 1)), max(2.0, independent - 1))


def error_around_trend(values: Sequence[float]) -> Error:
    """A drift that every run of a workload has is no noise between them."""
    slope = statistics.linear_regression(range(len(values)), values).slope if values[1:] else 0
    return error_of_mean([x - slope * (at - (len(values) - 1) / 2) for at, x in enumerate(values)])


def error_between_runs(rates: Sequence[float]) -> Error:
    """From one rate for each of two or more runs."""
    mean = statistics.fmean(rates)
    spread = math.dist(rates, [mean] * len(rates)) / mean / math.sqrt(len(rates) - 1)
    return Error(spread / math.sqrt(len(rates)), len(rates) - 1)


def combined(*errors: Error) -> Error:
    """Return the error of a ratio of means, with Welch's degrees of freedom."""
    variance = sum(error.relative**2 for error in errors)
    if variance == 0:
        return Error(0.0, math.inf)
    freedom = variance**2 / sum(error.relative**4 / error.freedom for error in errors)
    return Error(math.sqrt(variance), freedom)


def pooled(errors: Sequence[Error]) -> Error:
    """Return the error of one among several equally noisy rates, which all of them help to fix."""
    relative = statistics.fmean(error.relative for error in errors)
    return Error(relative, sum(error.freedom for error in errors))


def margin(error: Error, judged: int) -> float:
    """Return the share of a rate that noise can explain. Every margin for noise comes from here.

    Among `judged` rates, the chance that noise lowers any by more is 1 - LEVEL.
    """
    chance = (1 - LEVEL) / max(1, judged)
    return error.relative * _students_quantile(chance, round(error.freedom, 2))


def factor_either_way(error: Error, judged: int = 1) -> float:
    """Return the factor to within which each of so many rates or ratios is known."""
    # Each is judged twice, as too low and as too high. A ratio's noise is even in its logarithm.
    return math.exp(min(margin(error, 2 * judged), 100))


@lru_cache(maxsize=4096)
def _students_quantile(chance: float, freedom: float) -> float:
    """Return the value that Student's t exceeds with this chance.

    With t = sqrt(freedom) tan(angle), the angle's density is its cosine to the power freedom - 1.
    That is summed from the far end, by the midpoint rule.
    """
    if freedom > _NEARLY_NORMAL:
        return statistics.NormalDist().inv_cdf(1 - chance)
    edges = np.linspace(math.pi / 2, 0, 4001)
    tails = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    angle = np.interp(2 * chance, np.append(0, tails / tails[-1]), edges)
    return math.sqrt(freedom) * math.tan(angle)


def running_mean(values: Sequence[float], window: int) -> list[float]:
    sums = [0.0, *accumulate(values)]
    return [(sums[n] - sums[max(0, n - window)]) / min(n, window) for n in range(1, len(sums))]
