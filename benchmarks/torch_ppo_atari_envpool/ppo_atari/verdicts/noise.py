"""How far a rate can be off by chance. Every command takes its margins from here.

A rate's standard error comes from the scatter between its repeats, or from that within its run if
there is only one. Rates that are judged together are each taken to be at least as noisy as is
usual among them, because a few runs can agree by luck.
"""

import math
from collections.abc import Iterable
from statistics import NormalDist, fmean, median_low

from ppo_atari.measurements import uncertainty
from ppo_atari.measurements.aggregate import Aggregate
from ppo_atari.measurements.uncertainty import FEWEST_RATES, LEVEL, Error

# One run's rates cannot show the noise between runs, so a sweep starts from an assumption.
_ASSUMED_NOISE = 0.03
_ASSUMED_REPEATS = 2  # The weight of that assumption beside the repeats that were measured.


def standard_error(measured: Aggregate, usual_noise: float = 0.0) -> Error:
    """Return the rate's relative standard error. `usual_noise` is that of one run of its peers."""
    rates = measured.rates_of_repeats
    if len(rates) > 1:
        own = uncertainty.error_between_runs(rates)
    else:
        own = uncertainty.error_of_mean(_step_times(measured))
    least = usual_noise / math.sqrt(max(1, len(rates)))
    return own._replace(relative=max(own.relative, least))


def _step_times(measured: Aggregate) -> list[float]:
    """Siblings share a machine and its moods, so they are averaged, and not counted apart."""
    times = []
    for repeat in measured.repeats:
        for rates in zip(*(row.rates for row in repeat.rows), strict=False):
            times.append(1 / fmean(rates))
    return times or [1.0]


def noise_within_runs(measured: Aggregate) -> float:
    """Return one run's relative standard error, as its own rates show it, without their drift."""
    errors = []
    for row in measured.rows:
        step_times = [1 / rate for rate in row.rates]
        errors.append(uncertainty.error_around_trend(step_times).relative)
    return fmean(errors)


def _scatter_between_repeats(measured: Aggregate) -> float:
    """Return the relative standard deviation of the repeats' rates. There must be two or more."""
    return standard_error(measured).relative * math.sqrt(len(measured.rates_of_repeats))


def noise_between_runs(measured: Aggregate) -> float | None:
    """Return one run's relative standard error, as its repeats show it, for taking a median.

    The scatter of a few repeats is below the true noise more often than above it. Wilson and
    Hilferty's formula for the median of chi-squared corrects that.
    """
    repeats = len(measured.rates_of_repeats)
    if repeats < 2:
        return None
    degrees_of_freedom = repeats - 1
    median_share_of_true_noise = math.pow(1 - 2 / (9 * degrees_of_freedom), 1.5)
    return _scatter_between_repeats(measured) / median_share_of_true_noise


def noise_of_one_run(measured: Aggregate) -> float:
    """Return one run's relative standard error: within the runs, or between them if larger."""
    within = noise_within_runs(measured)
    if len(measured.rates_of_repeats) < 2:
        return within
    return max(within, _scatter_between_repeats(measured))


def usual_noise_between_runs(peers: Iterable[Aggregate]) -> float | None:
    """Return the usual noise of one run among the peers that have repeats, if any has."""
    noises = [noise_of_one_run(peer) for peer in peers if len(peer.rates_of_repeats) > 1]
    return median_low(noises) if noises else None


def expected_noise_between_runs(peers: Iterable[Aggregate]) -> float:
    """Return the noise of one run among peers of one machine, which repeats refine from 3%."""
    variances = [_ASSUMED_NOISE**2] * _ASSUMED_REPEATS
    for peer in peers:
        repeats = len(peer.rates_of_repeats)
        if repeats > 1:
            variances += [_scatter_between_repeats(peer) ** 2] * (repeats - 1)
    return math.sqrt(fmean(variances))


def interval(measured: Aggregate) -> tuple[float, float] | None:
    """Return the rate's 95% interval, as factors of it. With too few rates there is none."""
    if not _has_enough_rates(measured):
        return None
    factor = margin(measured)
    return 1 / factor, factor


def margin(measured: Aggregate) -> float:
    """Return the factor to within which the rate is known, at 95%."""
    return uncertainty.margin(standard_error(measured))


def margin_of_ratio(first: Aggregate, second: Aggregate) -> float | None:
    """Return the factor to within which the ratio of two rates is known, at 95%."""
    if not (_has_enough_rates(first) and _has_enough_rates(second)):
        return None
    usual_noise = usual_noise_between_runs([first, second]) or 0.0
    errors = [standard_error(measured, usual_noise) for measured in (first, second)]
    return uncertainty.margin(*errors)


def noise_of_a_ratio(baseline: Aggregate, judged: Aggregate) -> float:
    """Return the noise of one judged run, widened because the baseline is a measurement too."""
    run_noise = noise_of_one_run(baseline)
    return run_noise * math.sqrt(1 + len(judged.repeats) / len(baseline.repeats))


def _has_enough_rates(measured: Aggregate) -> bool:
    return min((len(row.rates) for row in measured.rows), default=0) >= FEWEST_RATES


def allowance(error: float, chances: int) -> float:
    """Return the shortfall that noise can explain, where `chances` rates are each looked at.

    The margin is set so that there is a 5% chance of any false alarm among them.
    """
    return error * NormalDist().inv_cdf(1 - (1 - LEVEL) / max(1, chances))
