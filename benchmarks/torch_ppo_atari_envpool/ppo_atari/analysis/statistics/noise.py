"""How noisy a measured rate is. `uncertainty.margin` turns that into a margin.

A rate's standard error comes from the scatter between its repeats, or from that within its run if
there is only one. Rates that are judged together are each taken to be at least as noisy as is
usual among them, because a few runs can agree by luck.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, median_low

from ppo_atari.analysis.statistics import uncertainty
from ppo_atari.analysis.statistics.aggregate import Aggregate
from ppo_atari.analysis.statistics.uncertainty import FEWEST_RATES, Error


def standard_error(measured: Aggregate, usual: float = 0.0) -> Error:
    """Return the rate's relative standard error. `usual` is that of one run of its peers."""
    rates = measured.rates_of_repeats
    if len(rates) > 1:
        own = uncertainty.error_between_runs(rates)
    else:
        # Siblings are disturbed together, so they are averaged, and not counted apart.
        step_times = []
        for repeat in measured.repeats:
            for sibling_rates in zip(*(row.rates for row in repeat.rows), strict=False):
                step_times.append(1 / fmean(sibling_rates))
        own = uncertainty.error_of_mean(step_times or [1.0])
    least = usual / math.sqrt(max(1, len(rates)))
    return own._replace(relative=max(own.relative, least))


def usual_noise(peers: Iterable[Aggregate], assumed: Sequence[float] = ()) -> float:
    """Return the usual relative standard error of one run, among rates that are judged together.

    It is the median within the runs, or that between repeats if it is larger. `assumed` are more
    votes on the noise between repeats.
    """
    rated = [peer for peer in peers if peer.rows]
    within = [noise_within_runs(peer) for peer in rated]
    between = [noise for noise in map(noise_between_runs, rated) if noise is not None]
    return max(median_low(within or [0.0]), median_low([*assumed, *between] or [0.0]))


def noise_between_runs(measured: Aggregate) -> float | None:
    """Return one run's relative standard error, as its repeats show it, for taking a median."""
    repeats = len(measured.rates_of_repeats)
    if repeats < 2:
        return None
    scatter = standard_error(measured).relative * math.sqrt(repeats)
    # The scatter of a few repeats is below the true noise more often than above it. Wilson and
    # Hilferty's formula for the median of chi-squared corrects that.
    return scatter / math.pow(1 - 2 / (9 * (repeats - 1)), 1.5)


def noise_within_runs(measured: Aggregate) -> float:
    """Return one run's relative standard error, as its own rates show it, without their drift."""
    errors = []
    for row in measured.rows:
        step_times = [1 / rate for rate in row.rates]
        errors.append(uncertainty.error_around_trend(step_times).relative)
    return fmean(errors)


def error_of_ratio(first: Aggregate, second: Aggregate, usual: float) -> Error:
    return uncertainty.combined(standard_error(first, usual), standard_error(second, usual))


def interval(measured: Aggregate) -> tuple[float, float] | None:
    """Return the rate's 95% interval, as factors of it. With too few rates there is none."""
    if not has_enough_rates(measured):
        return None
    factor = uncertainty.factor_either_way(standard_error(measured))
    return 1 / factor, factor


def has_enough_rates(measured: Aggregate) -> bool:
    return min((len(row.rates) for row in measured.rows), default=0) >= FEWEST_RATES
