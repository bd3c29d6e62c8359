"""`ppo-atari scores`: each game's score over its seeds. Other settings are never pooled."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tyro.conf import Positional

from ppo_atari.analysis import explanation
from ppo_atari.analysis.documents.document import (
    Block,
    Chart,
    Charts,
    Document,
    LabelledValues,
    Line,
    Note,
    Table,
    Text,
)
from ppo_atari.analysis.documents.writing import Outputs
from ppo_atari.analysis.reading.loading import load
from ppo_atari.analysis.reading.rows import Measurement, grouped
from ppo_atari.analysis.statistics.aggregate import LAST_GAMES, aggregate
from ppo_atari.analysis.statistics.interquartile import bootstrap_interval, interquartile_mean
from ppo_atari.analysis.statistics.uncertainty import LEVEL, running_mean
from ppo_atari.config import command_line
from ppo_atari.config.flags import TrainingFlags, default_values
from ppo_atari.config.options import Options, as_typed
from ppo_atari.errors import Refused
from ppo_atari.util.text import counted, figure

_CURVE_POINTS = 200
_HEAD = (
    *("env_id", "seed", "mean", "human_normalised", "games", "steps"),
    *("group", "settings", "folders", "name"),
)
_HEAD_OF_CURVES = ("env_id", "name", "step", "mean", "lowest", "highest")
# A run has one of these only if a caller has put something of their own into it.
_OWN_PARTS = ("own_envs", "own_network", "definitions", "init_from")
# How to describe the settings of a group that are not flags.
_NOT_FLAGS = {
    "world_size": "{} ranks",
    "own_envs": "the envs {}",
    "env_arguments": "{}",
    "own_network": "the network {}",
    "definitions": "{}",
    "stopped_at": "stopped at {:,} steps",
    "failed": "failed",
    "lengthened_from": "lengthened from {} steps",
}

Named = list[tuple[str, list[Measurement]]]
"""Each group's name and rows."""
Curves = dict[str, list[Line]]
"""By game, a learning curve for each group."""


@dataclass(frozen=True)
class ScoresOptions(Options):
    """Game scores over seeds and games, human-normalised, with their interquartile mean."""

    run: Positional[tuple[Path, ...]]
    """Output folders or run folders, or folders that have them anywhere below."""
    json: bool = False
    """Print JSON."""
    csv: Path | None = None
    """Also write a row for each game and seed to this file."""
    html: Path | None = None
    """Also write a page with learning curves to this file."""
    curves: Path | None = None
    """Also write the points of those curves to this CSV file."""


@dataclass(frozen=True)
class SeedScore:
    """Runs of one seed are not independent, so they count once, by their mean."""

    seed: int
    mean: float
    human_normalised: float | None
    games: int
    steps: int
    target_steps: int | None
    folders: list[Path]


@dataclass(frozen=True)
class Game:
    env_id: str
    group: int
    seeds: list[int]
    mean: float
    std: float | None
    """The standard deviation between the seeds."""
    human_normalised: float | None
    runs: list[SeedScore]


@dataclass(frozen=True)
class Group:
    """The runs that have the same settings and length."""

    group: int
    name: str
    settings: dict[str, Any]
    iqm_games: int = 0
    iqm: float | None = None
    iqm_interval: tuple[float, float] | None = None


def run(words: Sequence[str]) -> None:
    options = command_line.parse(ScoresOptions, words, "ppo-atari scores")
    outputs = Outputs(
        "scores", options.json, options.html, options.csv, _HEAD, {"--curves": options.curves}
    )
    of_curves = Outputs(
        "scores", sheet=options.curves, columns=_HEAD_OF_CURVES, sheet_flag="--curves"
    )
    rows, notes = [], []
    for row in load(options.run):
        if not (row.is_last and row.gives_rates):
            continue
        if row.ending != "damaged" and row.iterations and row.games:
            rows.append(row)
        else:
            has_a_fault = row.ending == "damaged" or not row.iterations
            cause = row.failure if has_a_fault else "it logged no whole game"
            notes.append(Note(f"{row.folder or row.run} is left out: {cause}.", "inconclusive"))
    if not rows:
        raise Refused("no run logged a whole game: give runs that trained for longer")

    by_settings = _by_settings(rows)
    for group_rows in by_settings:
        _refuse_a_seed_twice_with_own_parts(group_rows)
    named = list(zip(_names(by_settings), by_settings, strict=True))
    curves = cache(partial(_curves, named))  # Only the page and --curves need them.
    if options.curves:
        of_curves.write_files(Document("", [], {}, [_HEAD_OF_CURVES, *_points(curves())]))
    outputs.write(_document(named, notes, curves))


def _settings(row: Measurement) -> dict[str, Any]:
    return {name: value for name, value in row.experiment.items() if name != "env_id"}


def _env_id(row: Measurement) -> str:
    return row.flags.env_id if row.flags else ""


def _seed_of(row: Measurement) -> int:
    return row.flags.seed if row.flags else 0


def _seed_score(seed: int, rows: Sequence[Measurement]) -> SeedScore:
    measured = aggregate(rows)
    steps_to_target = [row.result.target.steps if row.result.target else None for row in rows]
    target_steps = None
    if all(steps_to_target):
        target_steps = round(fmean(filter(None, steps_to_target)))
    return SeedScore(
        seed=seed,
        mean=measured.score or 0.0,
        human_normalised=explanation.normalised_score(measured),
        games=min(LAST_GAMES, *(len(row.games) for row in rows)),
        steps=max(row.result.steps for row in rows),
        target_steps=target_steps,
        folders=[row.folder or row.run for row in rows],
    )


def _game(rows: Sequence[Measurement], group: int) -> Game:
    by_seed = grouped(rows, _seed_of)
    seeds = sorted(by_seed)
    runs = [_seed_score(seed, by_seed[seed]) for seed in seeds]
    means = [run.mean for run in runs]
    normalised = [run.human_normalised for run in runs if run.human_normalised is not None]
    return Game(
        env_id=_env_id(rows[0]),
        group=group,
        seeds=seeds,
        mean=fmean(means),
        std=stdev(means) if len(means) > 1 else None,
        human_normalised=fmean(normalised) if len(normalised) == len(runs) else None,
        runs=runs,
    )


def _group(number: int, name: str, settings: dict[str, Any], games: Sequence[Game]) -> Group:
    known = [game for game in games if game.human_normalised is not None]
    by_game = [np.array([run.human_normalised for run in game.runs]) for game in known]
    # A run that stops at a score ends with about that score, however well it learns.
    if not by_game or settings["target_return"] is not None:
        return Group(number, name, settings)
    iqm = float(interquartile_mean(by_game))
    return Group(number, name, settings, len(by_game), iqm, bootstrap_interval(by_game))


def _by_settings(rows: Sequence[Measurement]) -> list[list[Measurement]]:
    """Return the rows of each group. The largest group comes first, and then the longest."""
    groups = grouped(rows, lambda row: repr(_settings(row)))
    order = sorted(groups, key=lambda key: (-len(groups[key]), -groups[key][0].result.steps, key))
    return [groups[key] for key in order]


def _refuse_a_seed_twice_with_own_parts(rows: Sequence[Measurement]) -> None:
    """We cannot see all that tells a caller's parts apart, such as a number in a closure."""
    if not any(rows[0].experiment.get(name) for name in _OWN_PARTS):
        return
    for first, *others in grouped(rows, lambda row: (_env_id(row), _seed_of(row))).values():
        if others:
            raise Refused(
                f"{first.folder} and {others[0].folder} both have seed {_seed_of(first)} and parts "
                "of your own, so they may be two experiments: train each with its own --exp-name, "
                "or leave one out"
            )


def _names(groups: Sequence[Sequence[Measurement]]) -> list[str]:
    """Name each group by its --exp-name, and by how it differs from others of that name."""
    all_settings = [_settings(rows[0]) for rows in groups]
    names = []
    for settings in all_settings:
        exp_name = settings["exp_name"]
        namesakes = [other for other in all_settings if other["exp_name"] == exp_name]
        telling = {}
        for name, value in settings.items():
            if any(other.get(name) != value for other in namesakes):
                telling[name] = value
        words = _in_words(telling)
        if exp_name != TrainingFlags.exp_name:
            names.append(f"{exp_name} ({words})" if words else exp_name)
        else:
            names.append(words or exp_name)
    return names


def _document(named: Named, notes: list[Note], curves: Callable[[], Curves]) -> Document:
    games: list[Game] = []
    groups = []
    blocks: list[Block] = []
    for number, (name, group_rows) in enumerate(named, start=1):
        by_game = grouped(group_rows, _env_id)
        group_games = [_game(by_game[env_id], number) for env_id in sorted(by_game)]
        group = _group(number, name, _settings(group_rows[0]), group_games)
        answer = _answer(group, group_games)
        blocks.append(Text(f"{name}: {answer}" if len(named) > 1 else answer, "answer"))
        groups.append(group)
        games += group_games

    blocks.append(_table(games, groups))
    blocks.append(LabelledValues([(group.name, _describe(group)) for group in groups]))
    blocks += [*notes, *map(Note, _notes_on_repeated_seeds(games, groups))]
    rows = [row for _, group_rows in named for row in group_rows]
    failed = sum(bool(row.failure) for row in rows)
    if failed and len(groups) > 1:
        text = f"{counted(failed, 'run')} did not succeed. A group without them may look too good."
        blocks.append(Note(text, "inconclusive"))
    text = f"A run's score is the mean of its last {LAST_GAMES} games, or of all if it has fewer."
    blocks += [Note(text), Charts(lambda: _charts(curves()))]

    data = {
        "games": games,
        "iqm": groups[0].iqm,
        "iqm_interval": groups[0].iqm_interval,
        "groups": groups,
    }
    return Document(_title(rows), blocks, data, [_HEAD, *_sheet_rows(games, groups)])


def _title(rows: Sequence[Measurement]) -> str:
    env_ids = sorted({_env_id(row) for row in rows})
    played = ", ".join(env_ids) if len(env_ids) <= 3 else counted(len(env_ids), "game")
    hosts = {row.host for row in rows}
    where = counted(len(hosts), "machine") if len(hosts) > 1 else rows[0].host
    return f"{where}: scores in {played}, {explanation.describe_dates(rows)}"


def _notes_on_repeated_seeds(games: Sequence[Game], groups: Sequence[Group]) -> Iterator[str]:
    for game in games:
        group = groups[game.group - 1]
        for run in game.runs:
            if len(run.folders) > 1:
                yield (
                    f"{len(run.folders)} runs of {game.env_id} in {group.name} have seed "
                    f"{run.seed}, and count once, by their mean."
                )


def _sheet_rows(games: Sequence[Game], groups: Sequence[Group]) -> Iterator[list[object]]:
    for game in games:
        group = groups[game.group - 1]
        for run in game.runs:
            figures = [run.seed, run.mean, run.human_normalised, run.games, run.steps]
            folders = "; ".join(map(str, run.folders))
            yield [game.env_id, *figures, game.group, _describe(group), folders, group.name]


def _answer(group: Group, games: Sequence[Game]) -> str:
    target = group.settings["target_return"]
    if target is not None:
        return "; ".join(_time_to(target, game) for game in games) + "."
    if group.iqm is None:
        return "No game has a human-normalised score, so there is no interquartile mean."
    interval = "an interval needs two seeds of each game"
    if group.iqm_interval:
        low, high = group.iqm_interval
        interval = f"{LEVEL:.0%} interval {low:.3f} to {high:.3f}"
    over = f"over {group.iqm_games} of {counted(len(games), 'game')}"
    return f"The interquartile mean is {group.iqm:.3f} ({interval}), {over}. Human play is 1."


def _time_to(target: float, game: Game) -> str:
    reached = sum(bool(run.target_steps) for run in game.runs)
    text = f"{reached} of {counted(len(game.runs), 'seed')} reached {target:g} in {game.env_id}"
    median_steps = median(run.target_steps or math.inf for run in game.runs)
    if median_steps < math.inf:
        text += f", at a median of {median_steps:,.0f} steps"
    return text


def _table(games: Sequence[Game], groups: Sequence[Group]) -> Table:
    head = ["game", "group", "seeds", "mean", "std", "lowest", "highest", "of human", "games"]
    rows: list[list[object]] = []
    for game in sorted(games, key=lambda game: game.env_id):
        means = [run.mean for run in game.runs]
        scores = map(figure, [game.mean, game.std, min(means), max(means)])
        normalised = figure(game.human_normalised, ".3f")
        fewest_games = min(run.games for run in game.runs)
        name = groups[game.group - 1].name
        rows.append([game.env_id, name, len(game.seeds), *scores, normalised, fewest_games])
    return Table([head, *rows], left=2)


def _describe(group: Group) -> str:
    """Describe the group's settings that are not the defaults."""
    defaults = default_values(group.settings["algorithm"]) | {"algorithm": "ppo", "world_size": 1}
    changed = {name: value for name, value in group.settings.items() if value != defaults.get(name)}
    return _in_words(changed)


def _in_words(settings: dict[str, Any]) -> str:
    stated = {name: value for name, value in settings.items() if value is not None}
    flags = [as_typed(name, value) for name, value in stated.items() if name not in _NOT_FLAGS]
    others = [text.format(stated[name]) for name, text in _NOT_FLAGS.items() if name in stated]
    return ", ".join(filter(None, [" ".join(flags), *others]))


def _curves(named: Named) -> Curves:
    curves = defaultdict(list)
    for name, rows in named:
        for env_id, game_rows in grouped(rows, _env_id).items():
            curves[env_id].append(learning_curve(name, game_rows))
    return dict(sorted(curves.items()))


def _points(curves: Curves) -> Iterator[list[object]]:
    for env_id, lines in curves.items():
        for line in lines:
            for step, *scores in zip(line.xs, line.ys, *line.band or (), strict=True):
                yield [env_id, line.label, round(step), *map(float, scores)]


def _charts(curves: Curves) -> Iterator[Chart]:
    for env_id, lines in curves.items():
        title = f"{env_id}: the mean over the seeds, and their range"
        yield Chart(title, "steps", f"mean of the last {LAST_GAMES} games", lines)


def learning_curve(label: str, rows: Sequence[Measurement]) -> Line:
    """Return the mean and the range over the seeds, at the steps that all runs have scores for."""
    first = max(row.games[0].step for row in rows)
    last = min(row.result.steps for row in rows)
    steps = np.linspace(first, max(first, last), _CURVE_POINTS)

    def scores_of(row: Measurement) -> NDArray[np.float64]:
        means = np.array(running_mean([game.score for game in row.games], LAST_GAMES))
        games_ended = np.searchsorted([game.step for game in row.games], steps, side="right")
        return means[games_ended - 1]

    by_seed = []
    for seed_rows in grouped(rows, _seed_of).values():
        by_seed.append(np.mean([scores_of(row) for row in seed_rows], axis=0))
    scores = np.array(by_seed)
    return Line(label, steps.tolist(), scores.mean(0), (scores.min(0), scores.max(0)))
