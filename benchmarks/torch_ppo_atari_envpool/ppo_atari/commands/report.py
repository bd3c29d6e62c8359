"""`ppo-atari report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from ppo_atari.commands.outputs import PAGE, output_file
from ppo_atari.config import command_line
from ppo_atari.config.options import Options
from ppo_atari.report import terminal
from ppo_atari.report.runs import read_run
from ppo_atari.report.summary import summarise
from ppo_atari.util.files import json_text


@dataclass(frozen=True)
class ReportOptions(Options):
    """Print milabench's figures for a run, and what limited it."""

    run: Positional[Path]
    """A run folder of milabench or `bench`, or an output folder of `train`."""
    json: bool = False
    """Print JSON."""
    html: Path | None = None
    """Also write a page with charts to this file."""
    short: bool = False
    """Leave out the machine, the versions and the table of processes."""
    check: bool = False
    """Exit with status 1 if a process of the run did not succeed, missed its target or stalled."""
    select: str | None = None
    """The benchmark to read, if the folder holds several."""


def run(words: Sequence[str]) -> None:
    options = command_line.parse(ReportOptions, words, "ppo-atari report")
    page_file = output_file(options.html, "--html", PAGE)
    found = read_run(options.run, options.select)
    summary = summarise(found)
    if page_file:
        from ppo_atari.report.page import page

        page_file.write(page(found, summary).encode())
    if options.json:
        print(json_text(summary.as_json(), indent=2))
    else:
        print(terminal.short(summary) if options.short else terminal.full(summary))
    if options.check:
        summary.check()
