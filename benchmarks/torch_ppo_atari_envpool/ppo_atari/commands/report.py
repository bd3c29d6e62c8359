"""`ppo-atari report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from .. import flags, paths
from ..errors import Refused, RunFailed
from ..options import Options
from ..report import terminal
from ..report.runs import read_run
from ..report.summary import summarise
from ..storage import json_text, write_whole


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
    """Exit with status 1 if a process of the run did not succeed."""
    select: str | None = None
    """The benchmark to read, if the folder holds several."""


def run(words: Sequence[str]) -> None:
    options = flags.parse(ReportOptions, words, "ppo-atari report")
    if page_file := options.html:
        paths.check_writable(page_file, "--html")
        if page_file.is_dir() or (page_file.exists() and page_file.suffix not in (".html", ".htm")):
            raise Refused(
                f"--html {page_file} exists and is not a page: give a name ending in .html"
            )
    found = read_run(options.run, options.select)
    summary = summarise(found)
    if page_file:
        from ..report.page import page

        paths.make_folder(page_file.parent, "--html")
        write_whole(page_file, page(found, summary).encode())
    if options.json:
        print(json_text(summary, indent=2))
    else:
        print(terminal.short(summary) if options.short else terminal.full(summary))
    if options.check and summary["fail"]:
        raise RunFailed(f"{summary['fail']} of {summary['n']} processes did not succeed")
