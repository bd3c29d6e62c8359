"""The files that a command writes beside what it prints."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ppo_atari.errors import Refused
from ppo_atari.results.records import RESULT_FILE
from ppo_atari.util.files import check_writable, make_folder, write_whole
from ppo_atari.util.text import printable

PAGE, CSV = (".html", ".htm"), (".csv",)


@dataclass(frozen=True)
class OutputFile:
    path: Path
    flag: str

    def write(self, content: bytes) -> None:
        make_folder(self.path.parent, self.flag)
        write_whole(self.path, content)


def output_file(path: Path | None, flag: str, suffixes: tuple[str, ...]) -> OutputFile | None:
    """Refuses before any work a path that cannot be written, or holds another kind of file."""
    if path is None:
        return None
    check_writable(path, flag)
    if path.is_dir() or path.name == RESULT_FILE or (path.exists() and path.suffix not in suffixes):
        raise Refused(
            f"{flag} {path} is taken by something else: give a name ending in {suffixes[0]}"
        )
    return OutputFile(path, flag)


# CSV that a spreadsheet opens without taking any text for a formula.


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    """None gives an empty cell."""
    csv.writer(text := io.StringIO()).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
