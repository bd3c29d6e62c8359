"""`ppo-atari scores`: each game's score over its seeds. Other settings are never pooled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tyro.conf import Positional

from ppo_atari.config import command_line
from ppo_atari.config.flags import default_values
from ppo_atari.config.options import Options, as_typed
from ppo_atari.errors import Refused
from ppo_atari.measurements import explanation
from ppo_atari.measurements.aggregate import LAST_GAMES, aggregate
from ppo_atari.measurements.interquartile import bootstrap_interval, interquartile_mean
from ppo_atari.measurements.loading import load
from ppo_atari.measurements.rows import Measurement, grouped
from ppo_atari.measurements.uncertainty import LEVEL, running_mean
from ppo_atari.output.document import Block, Chart, Charts, Document, Facts, Line, Note, Table, Text
from ppo_atari.output.writing import Outputs
from ppo_atari.util.text import counted, figure

_CURVE_POINTS = 200
_COLUMNS = ("env_id", "seed", "mean", "human_normalised", "games", "steps")
_HEAD = (*_COLUMNS, "group", "settings", "folders")
_OF_THE_RUN = {
    "world_size": "{} ranks",
    "own_envs": "the envs {}",
    "own_network": "the network {}",
    "definitions": "{}",
    "stopped_at": "stopped at {:,} steps",
    "failed": "failed",
    "lengthened_from": "lengthened from {} steps",
}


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
    """Between the seeds."""
    human_normalised: float | None
    runs: list[SeedScore]


@dataclass(frozen=True)
class Group:
    """The runs that have the same settings and length."""

    group: int
    settings: dict[str, Any]
    iqm_games: int = 0
    iqm: float | None = None
    iqm_interval: tuple[float, float] | None = None


def run(words: Sequence[str]) -> None:
    options = command_line.parse(ScoresOptions, words, "ppo-atari scores")
    outputs = Outputs("scores", options.json, options.html, options.csv, _HEAD)
    rows, notes = [], []
    for row in (row for row in load(options.run) if row.is_last and row.gives_rates):
        if row.ending != "damaged" and row.iterations and row.games:
            rows.append(row)
        else:
            cause = row.failure if row.ending == "damaged" else "it logged no whole game or no rate"
            notes.append(Note(f"{row.folder or row.run} is left out: {cause}.", "inconclusive"))
    if not rows:
        raise Refused("no run logged a whole game: give runs that trained for longer")
    outputs.write(_document(rows, notes))


def _settings(row: Measurement) -> dict[str, Any]:
    work = dict(row.workload.flags) if row.workload else {}
    return row.experiment | {name: value for name, value in work.items() if name != "env_id"}


def _env_id(row: Measurement) -> str:
    return row.flags.env_id if row.flags else ""


def _seed_of(row: Measurement) -> int:
    return row.flags.seed if row.flags else 0


def _game(rows: Sequence[Measurement], group: int) -> Game:
    seeds = []
    for seed, own in sorted(grouped(rows, _seed_of).items()):
        measured = aggregate(own)
        targets = [row.result.target.steps if row.result.target else None for row in own]
        seeds.append(
            SeedScore(
                seed=seed,
                mean=measured.score or 0.0,
                human_normalised=explanation.normalised_score(measured),
                games=min(LAST_GAMES, *(len(row.games) for row in own)),
                steps=max(row.result.steps for row in own),
                target_steps=round(fmean(filter(None, targets))) if all(targets) else None,
                folders=[row.folder or row.run for row in own],
            )
        )
    means = [one.mean for one in seeds]
    shares = [one.human_normalised for one in seeds if one.human_normalised is not None]
    normalised = fmean(shares) if len(shares) == len(seeds) else None
    std = stdev(means) if means[1:] else None
    return Game(
        _env_id(rows[0]), group, [x.seed for x in seeds], fmean(means), std, normalised, seeds
    )


def _group(number: int, settings: dict[str, Any], games: Sequence[Game]) -> Group:
    known = [game for game in games if game.human_normalised is not None]
    by_game = [np.array([one.human_normalised for one in game.runs]) for game in known]
    # A run that stops at a score ends with about that score, however well it learns.
    if not by_game or settings["target_return"] is not None:
        return Group(number, settings)
    iqm = float(interquartile_mean(by_game))
    return Group(number, settings, len(by_game), iqm, bootstrap_interval(by_game))


def _document(rows: Sequence[Measurement], notes: list[Note]) -> Document:
    by_settings = grouped(rows, lambda row: repr(_settings(row)))
    in_order = sorted(
        by_settings, key=lambda x: (-len(by_settings[x]), -by_settings[x][0].result.steps, x)
    )
    games, groups, curves = [], [], []
    for number, own in enumerate(map(by_settings.__getitem__, in_order), start=1):
        by_game = sorted(grouped(own, _env_id).items())
        games += (found := [_game(its_rows, number) for _, its_rows in by_game])
        groups.append(_group(number, _settings(own[0]), found))
        curves += [(env_id, f"group {number}", its_rows) for env_id, its_rows in by_game]
    for game, one in [(x, y) for x in games for y in x.runs if y.folders[1:]]:
        text = (
            f"{len(one.folders)} runs of {game.env_id} in group {game.group} have seed {one.seed}"
        )
        notes.append(Note(f"{text}, and count once, by their mean."))
    if groups[1:] and (short := sum(bool(row.failure) for row in rows)):
        text = f"{counted(short, 'run')} did not succeed. A group without them may look too good."
        notes.append(Note(text, "inconclusive"))

    blocks: list[Block] = [
        *(
            Text(f"Group {x.group}: " * bool(groups[1:]) + _answer(x, games), "answer")
            for x in groups
        ),
        _table(games),
        Facts([(f"Group {group.group}", _describe(group)) for group in groups]),
        *notes,
        Note(
            f"A run's score is the mean of its last {LAST_GAMES} games, or of all if it has fewer."
        ),
        Charts(partial(_charts, curves)),
    ]
    sheet = [
        [
            game.env_id,
            *(getattr(one, x) for x in _COLUMNS[1:]),
            game.group,
            _describe(groups[game.group - 1]),
            "; ".join(map(str, one.folders)),
        ]
        for game in games
        for one in game.runs
    ]
    names, hosts = sorted({game.env_id for game in games}), {row.host for row in rows}
    played = ", ".join(names) if len(names) <= 3 else counted(len(names), "game")
    where = counted(len(hosts), "machine") if len(hosts) > 1 else rows[0].host
    return Document(
        f"{where}: scores in {played}, {explanation.describe_dates(rows)}",
        blocks,
        {
            "games": games,
            "iqm": groups[0].iqm,
            "iqm_interval": groups[0].iqm_interval,
            "groups": groups,
        },
        [_HEAD, *sheet],
    )


def _answer(group: Group, games: Sequence[Game]) -> str:
    own = [game for game in games if game.group == group.group]
    if (target := group.settings["target_return"]) is not None:
        return "; ".join(_time_to(target, game) for game in own) + "."
    if group.iqm is None:
        return "No game has a human-normalised score, so there is no interquartile mean."
    interval = "an interval needs two seeds of each game"
    if bounds := group.iqm_interval:
        interval = f"{LEVEL:.0%} interval {bounds[0]:.3f} to {bounds[1]:.3f}"
    over = f"over {group.iqm_games} of {counted(len(own), 'game')}"
    return f"The interquartile mean is {group.iqm:.3f} ({interval}), {over}. Human play is 1."


def _time_to(target: float, game: Game) -> str:
    steps = [one.target_steps or np.inf for one in game.runs]
    reached = (
        f"{sum(x < np.inf for x in steps)} of {counted(len(steps), 'seed')} reached {target:g}"
    )
    after = f", at a median of {median(steps):,.0f} steps" if median(steps) < np.inf else ""
    return f"{reached} in {game.env_id}{after}"


def _table(games: Sequence[Game]) -> Table:
    head = ["game", "group", "seeds", "mean", "std", "lowest", "highest", "of human", "games"]
    rows = [
        [
            *(game.env_id, game.group, len(game.seeds), figure(game.mean), figure(game.std)),
            *(figure(extreme(one.mean for one in game.runs)) for extreme in (min, max)),
            figure(game.human_normalised, ".3f"),
            min(one.games for one in game.runs),
        ]
        for game in sorted(games, key=lambda game: game.env_id)
    ]
    return Table([head, *rows])


def _describe(group: Group) -> str:
    """The settings that are not the defaults."""
    usual = default_values(group.settings["algorithm"]) | {"algorithm": "ppo", "world_size": 1}
    own = {name: x for name, x in group.settings.items() if x != usual.get(name)}
    flags = " ".join(as_typed(name, x) for name, x in own.items() if name not in _OF_THE_RUN)
    return ", ".join([flags, *(text.format(own[x]) for x, text in _OF_THE_RUN.items() if x in own)])


def _charts(curves: Sequence[tuple[str, str, list[Measurement]]]) -> Iterator[Chart]:
    for env_id, own in sorted(grouped(curves, lambda curve: curve[0]).items()):
        lines = [learning_curve(label, rows) for _, label, rows in own]
        title = f"{env_id}: the mean over the seeds, and their range"
        yield Chart(title, "steps", f"mean of the last {LAST_GAMES} games", lines)


def learning_curve(label: str, rows: Sequence[Measurement]) -> Line:
    """It covers the steps that all of the runs have scores for."""
    first = max(row.games[0].step for row in rows)
    steps = np.linspace(first, max(first, min(row.result.steps for row in rows)), _CURVE_POINTS)

    def scores(row: Measurement) -> NDArray[np.float64]:
        ended = np.searchsorted([game.step for game in row.games], steps, side="right")
        return np.array(running_mean([game.score for game in row.games], LAST_GAMES))[ended - 1]

    seeds = np.array([np.mean([*map(scores, x)], 0) for x in grouped(rows, _seed_of).values()])
    return Line(label, steps.tolist(), seeds.mean(0), (seeds.min(0), seeds.max(0)))
