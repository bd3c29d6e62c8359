"""How well rates fix their mean: within one run, and between separate runs."""

import math
import statistics
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

LEVEL = 0.95
FEWEST_RATES = 10

_CAUTION = 0.5
# Student's two-sided 95% quantile, as a series in one over the degrees of freedom. The last
# two terms are fitted to make it exact for one and two degrees.
_T_SERIES = (1.95996, 2.37227, 2.82250, 2.55585, 1.58951, 0.70, 0.706)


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


def margin(*errors: Error) -> float:
    """A mean, or a ratio of means, is known to within this factor, at the confidence LEVEL."""
    variance = sum(error.relative**2 for error in errors)
    if variance == 0:
        return 1.0
    freedom = variance**2 / sum(error.relative**4 / error.freedom for error in errors)
    quantile = sum(term / freedom**power for power, term in enumerate(_T_SERIES))
    return math.exp(min(quantile * math.sqrt(variance), 100))


def running_mean(values: Sequence[float], window: int) -> list[float]:
    sums = [0.0, *accumulate(values)]
    return [(sums[n] - sums[max(0, n - window)]) / min(n, window) for n in range(1, len(sums))]
