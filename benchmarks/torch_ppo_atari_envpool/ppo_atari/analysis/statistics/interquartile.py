"""The interquartile mean and its stratified bootstrap interval (Agarwal et al. 2021)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ppo_atari.analysis.statistics.uncertainty import LEVEL

RESAMPLES = 10_000


def interquartile_mean(by_game: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
    """The last axis of each game holds its seeds. Games weigh the same, however many those are."""
    counts = [scores.shape[-1] for scores in by_game]
    weights = np.concatenate([np.full(count, 1 / count / len(counts)) for count in counts])
    # With equal counts only whole runs are cut, as in the paper's own code.
    cut = sum(counts) // 4 / sum(counts) if len(set(counts)) == 1 else 0.25
    scores = np.concatenate(by_game, axis=-1)
    order = scores.argsort(-1)
    sorted_scores = np.take_along_axis(scores, order, -1)
    # Each score keeps the part of its weight that lies between the two cuts.
    cumulative_weights = weights[order].cumsum(-1).clip(cut, 1 - cut)
    kept_weights = np.diff(cumulative_weights, prepend=cut)
    return np.asarray((sorted_scores * kept_weights).sum(-1) / kept_weights.sum(-1))


def bootstrap_interval(by_game: Sequence[NDArray[np.float64]]) -> tuple[float, float] | None:
    """Draw the seeds again within each game. Return None if a game has only one."""
    if min(map(len, by_game)) < 2:
        return None
    generator = np.random.default_rng(0)
    resampled = [generator.choice(scores, (RESAMPLES, len(scores))) for scores in by_game]
    means = interquartile_mean(resampled)
    low, high = np.quantile(means, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return float(low), float(high)
