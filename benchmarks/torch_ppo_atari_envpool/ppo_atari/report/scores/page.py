"""Scores as an HTML page, with a learning curve for each game."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from ppo_atari.report import markup
from ppo_atari.report.figures import LAST_GAMES
from ppo_atari.report.markup import element
from ppo_atari.report.plots import chart, running_mean
from ppo_atari.report.scores import tables
from ppo_atari.report.scores.grouping import Scores, TrainingRun, grouped

_POINTS = 200
_CURVES = "A curve is the mean over the seeds, and its band runs from the lowest to the highest."


def page(scores: Scores, groups: Sequence[Sequence[TrainingRun]]) -> str:
    body = [element("p", f"{tables.METHOD} {_CURVES}", "quiet")]
    for group, runs in zip(scores.groups, groups, strict=True):
        by_game = grouped(runs, lambda run: run.env_id)
        body += [
            element("p", tables.title(scores, group)),
            element("p", tables.iqm_line(group), "finding"),
            markup.table(tables.game_rows(scores, group)),
            markup.charts({env_id: _chart(by_game[env_id]) for env_id in sorted(by_game)}),
        ]
    return markup.document("Game scores", body)


def curves(runs: Sequence[TrainingRun]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Steps, and each seed's score at them. A run that has reached its target keeps its last."""
    first = max(run.game_steps[0] for run in runs)
    steps = np.linspace(first, max(first, *(run.steps for run in runs)), _POINTS)

    def curve(run: TrainingRun) -> NDArray[np.float64]:
        ended = np.searchsorted(run.game_steps, steps, side="right")
        return np.array(running_mean(run.game_scores.tolist(), LAST_GAMES))[ended - 1]

    seeds = grouped(runs, lambda run: run.seed).values()
    return steps, np.array([np.mean([curve(run) for run in own], axis=0) for own in seeds])


def _chart(runs: Sequence[TrainingRun]) -> bytes:
    steps, by_seed = curves(runs)
    with chart(svg := io.BytesIO()) as axes:
        axes.plot(steps, by_seed.mean(0))
        axes.fill_between(steps, by_seed.min(0), by_seed.max(0), alpha=0.2, linewidth=0)
        axes.set(xlabel="steps", ylabel=f"mean of the last {LAST_GAMES} games", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return svg.getvalue()
