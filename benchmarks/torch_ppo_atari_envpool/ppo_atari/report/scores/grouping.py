"""Runs, to the scores of each game and seed. Runs with other settings are never pooled."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ppo_atari.config.flags import Role, TrainingFlags, flags_marked
from ppo_atari.report.figures import LAST_GAMES, final_score
from ppo_atari.report.finding import RunPlace
from ppo_atari.report.runs import read_run
from ppo_atari.report.settings import Settings, settings_of_process
from ppo_atari.report.uncertainty import LEVEL
from ppo_atari.results.human_scores import human_normalised
from ppo_atari.results.output_folder import OutputFolder

log = logging.getLogger(__name__)

# What scores need of each training process.


# The game and the seed vary within a group, and the rest follow from other flags.
_NOT_SETTINGS = ("env_id", "seed", "envs_per_cpu", "minibatch_size", "num_iterations")


@dataclass(frozen=True)
class TrainingRun:
    folder: Path
    env_id: str
    seed: int
    settings: dict[str, Any]
    """Runs are pooled only where these are equal."""
    steps: int
    score: float
    game_steps: NDArray[np.float64]
    game_scores: NDArray[np.float64]

    @property
    def games(self) -> int:
        """Those that its score is the mean of."""
        return min(len(self.game_scores), LAST_GAMES)


def read_training_runs(place: RunPlace) -> Iterator[TrainingRun]:
    run = read_run(place.folder, place.benchmark)
    for process in run.reporting:
        settings, output = settings_of_process(process, run.name), process.output
        if not (output and output.games and settings.flags):
            log.warning(
                "%s logged no whole game, and is left out", output.path if output else run.folder
            )
            continue
        yield TrainingRun(
            folder=output.path,
            env_id=settings.flags.env_id,
            seed=settings.flags.seed,
            settings=_settings(settings.flags, settings, output),
            steps=output.result.steps,
            score=final_score(output),
            game_steps=np.array([game.step for game in output.games]),
            game_scores=np.array([game.score for game in output.games]),
        )


def _settings(flags: TrainingFlags, settings: Settings, output: OutputFolder) -> dict[str, Any]:
    result = output.result
    found = {name: getattr(flags, name) for name in flags_marked(Role.LEARNING)} | settings.workload
    # Seeds reach a target at different steps, and that is the result and no setting.
    is_whole = result.steps == flags.total_timesteps or (result.target and result.target.reached)
    found["stopped_at"] = None if is_whole else result.steps
    found["failed"] = result.status == "failed" or None
    # A lengthened run had another schedule of learning rates.
    lengths = result.earlier_lengths if flags.anneal_lr else []
    found["lengthened_from"] = " and ".join(f"{steps:,}" for steps in lengths) or None
    return {name: value for name, value in found.items() if name not in _NOT_SETTINGS}


# The interquartile mean and its stratified bootstrap interval (Agarwal et al. 2021).


RESAMPLES = 10_000


def interquartile_mean(scores: ArrayLike) -> NDArray[np.float64]:
    """Over the last axis, without the lowest and the highest quarter, rounded down."""
    ordered = np.sort(np.asarray(scores, dtype=np.float64), axis=-1)
    count = ordered.shape[-1]
    return np.asarray(ordered[..., count // 4 : count - count // 4].mean(-1))


def bootstrap_interval(by_game: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """The seeds are drawn again within each game. None if a game has only one."""
    if min(map(len, by_game)) < 2:
        return None
    generator = np.random.default_rng(0)
    drawn = [generator.choice(scores, (RESAMPLES, len(scores))) for scores in by_game]
    means = interquartile_mean(np.concatenate(drawn, axis=1))
    low, high = np.quantile(means, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return float(low), float(high)


K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class SeedScore:
    """Runs of one seed are not independent, so they count once, by their mean."""

    seed: int
    mean: float
    human_normalised: float | None
    games: int
    steps: int
    folders: list[Path]


@dataclass(frozen=True)
class Game:
    env_id: str
    group: int
    seeds: list[int]
    mean: float
    std: float | None
    """Between the seeds."""
    human_normalised: float | None
    runs: list[SeedScore]


@dataclass(frozen=True)
class Group:
    """The runs that have the same settings and length."""

    group: int
    settings: dict[str, Any]
    iqm: float | None
    """Of the human-normalised scores. None if no game has them."""
    iqm_interval: tuple[float, float] | None


@dataclass(frozen=True)
class Scores:
    games: list[Game]
    iqm: float | None
    """That of the first group, which has the most runs."""
    iqm_interval: tuple[float, float] | None
    groups: list[Group]

    def games_of(self, group: Group) -> list[Game]:
        return [game for game in self.games if game.group == group.group]


def by_settings(runs: Iterable[TrainingRun]) -> list[list[TrainingRun]]:
    """The largest group comes first."""
    groups = grouped(runs, lambda run: repr(run.settings)).values()
    return sorted(groups, key=lambda own: (-len(own), -own[0].steps))


def scores_of(groups: Sequence[Sequence[TrainingRun]]) -> Scores:
    games, summaries = [], []
    for number, runs in enumerate(groups, start=1):
        by_game = grouped(runs, lambda run: run.env_id)
        own = [_game(by_game[env_id], number) for env_id in sorted(by_game)]
        games += own
        summaries.append(_group(number, runs[0].settings, own))
    return Scores(games, summaries[0].iqm, summaries[0].iqm_interval, summaries)


def grouped(
    runs: Iterable[TrainingRun], key: Callable[[TrainingRun], K]
) -> dict[K, list[TrainingRun]]:
    found = defaultdict(list)
    for run in runs:
        found[key(run)].append(run)
    return found


def _game(runs: Sequence[TrainingRun], group: int) -> Game:
    by_seed = grouped(runs, lambda run: run.seed)
    seeds = [_seed(by_seed[seed]) for seed in sorted(by_seed)]
    means, env_id = [one.mean for one in seeds], runs[0].env_id
    mean = statistics.fmean(means)
    std = statistics.stdev(means) if len(means) > 1 else None
    return Game(env_id, group, sorted(by_seed), mean, std, human_normalised(env_id, mean), seeds)


def _seed(runs: Sequence[TrainingRun]) -> SeedScore:
    mean = statistics.fmean(run.score for run in runs)
    return SeedScore(
        seed=runs[0].seed,
        mean=mean,
        human_normalised=human_normalised(runs[0].env_id, mean),
        games=min(run.games for run in runs),
        steps=max(run.steps for run in runs),
        folders=[run.folder for run in runs],
    )


def _group(number: int, settings: dict[str, Any], games: Sequence[Game]) -> Group:
    known = [game for game in games if game.human_normalised is not None]
    by_game = [[one.human_normalised or 0.0 for one in game.runs] for game in known]
    if not by_game:
        return Group(number, settings, None, None)
    iqm = float(interquartile_mean([score for scores in by_game for score in scores]))
    return Group(number, settings, iqm, bootstrap_interval(by_game))
