"""`ppo-atari scores`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from ppo_atari.commands.outputs import CSV, PAGE, csv_bytes, output_file
from ppo_atari.config import command_line
from ppo_atari.config.options import Options
from ppo_atari.errors import Refused
from ppo_atari.report.finding import find_runs
from ppo_atari.report.scores import tables
from ppo_atari.report.scores.grouping import by_settings, read_training_runs, scores_of
from ppo_atari.util.files import json_text
from ppo_atari.util.records import to_json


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


def run(words: Sequence[str]) -> None:
    options = command_line.parse(ScoresOptions, words, "ppo-atari scores")
    csv_file = output_file(options.csv, "--csv", CSV)
    page_file = output_file(options.html, "--html", PAGE)
    if options.csv and options.csv == options.html:
        raise Refused("--csv and --html each need a file of their own")
    groups = by_settings(x for place in find_runs(options.run) for x in read_training_runs(place))
    if not groups:
        raise Refused("no run logged a whole game: give runs that trained for longer")
    scores = scores_of(groups)
    if csv_file:
        csv_file.write(csv_bytes(tables.spreadsheet_rows(scores)))
    if page_file:
        from ppo_atari.report.scores.page import page

        page_file.write(page(scores, groups).encode())
    print(json_text(to_json(scores), indent=2) if options.json else tables.for_terminal(scores))
