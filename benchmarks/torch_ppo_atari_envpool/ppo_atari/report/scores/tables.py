"""Scores as text and rows, for the terminal, the page and the spreadsheet."""

from collections.abc import Iterator

from ppo_atari.config.flags import default_values
from ppo_atari.config.options import as_typed
from ppo_atari.report.figures import LAST_GAMES
from ppo_atari.report.scores.grouping import Group, Scores
from ppo_atari.report.uncertainty import LEVEL
from ppo_atari.util.text import figure, printable, table

METHOD = f"A run's score is the mean of its last {LAST_GAMES} games, or of all if it has fewer."
_OF_THE_RUN = {
    "world_size": "{} ranks",
    "stopped_at": "stopped at {:,} steps",
    "failed": "failed",
    "lengthened_from": "lengthened from {} steps",
}


def for_terminal(scores: Scores) -> str:
    blocks = []
    for group in scores.groups:
        games = table(game_rows(scores, group), left=2)
        blocks += [printable(title(scores, group)), games, iqm_line(group)]
    return "\n\n".join([*blocks, METHOD])


def title(scores: Scores, group: Group) -> str:
    """The settings that are not the defaults."""
    usual = default_values(group.settings["algorithm"]) | {"algorithm": "ppo", "world_size": 1}
    own = {name: x for name, x in group.settings.items() if x != usual.get(name)}
    flags = " ".join(as_typed(name, x) for name, x in own.items() if name not in _OF_THE_RUN)
    others = [text.format(own[name]) for name, text in _OF_THE_RUN.items() if name in own]
    label = f"Group {group.group} of {len(scores.groups)}" if scores.groups[1:] else "Settings"
    return f"{label}: {', '.join([flags, *others])}"


def game_rows(scores: Scores, group: Group) -> list[list[str]]:
    return [
        ["game", "seeds", "mean", "std", "lowest", "highest", "human-normalised", "fewest games"]
    ] + [
        [
            game.env_id,
            " ".join(map(str, game.seeds)),
            *(figure(game.mean), figure(game.std)),
            *(figure(extreme(one.mean for one in game.runs)) for extreme in (min, max)),
            figure(game.human_normalised, ".3f"),
            str(min(one.games for one in game.runs)),
        ]
        for game in scores.games_of(group)
    ]


def iqm_line(group: Group) -> str:
    if group.iqm is None:
        return "No game here has published scores of human play, so there is no interquartile mean."
    interval = "an interval needs two seeds of each game"
    if bounds := group.iqm_interval:
        interval = f"{LEVEL:.0%} interval {bounds[0]:.3f} to {bounds[1]:.3f}"
    return f"Interquartile mean of the human-normalised scores: {group.iqm:.3f} ({interval})"


def spreadsheet_rows(scores: Scores) -> Iterator[list[object]]:
    """One for each game and seed."""
    columns = ("seed", "mean", "human_normalised", "games", "steps")
    yield ["env_id", *columns, "group", "settings", "folders"]
    for group in scores.groups:
        settings = title(scores, group)
        for game in scores.games_of(group):
            for one in game.runs:
                values, folders = (
                    (getattr(one, x) for x in columns),
                    "; ".join(map(str, one.folders)),
                )
                yield [game.env_id, *values, group.group, settings, folders]
