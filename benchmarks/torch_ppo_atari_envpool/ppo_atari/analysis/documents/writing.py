"""Where a document goes. Its paths are checked before any work, and replace no one's own file."""

import csv
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from ppo_atari.analysis.documents.document import (
    CHECKSUM_COLUMN,
    PAGE_POLICY,
    Document,
    as_csv,
    as_json,
    as_text,
    checksum,
)
from ppo_atari.errors import Refused
from ppo_atari.util.folders import check_writable, make_folder
from ppo_atari.util.writing import write_whole, writing


class Outputs:
    def __init__(
        self,
        command: str,
        json: bool = False,
        html: Path | None = None,
        sheet: Path | None = None,
        columns: Sequence[str] = (),
        others: Mapping[str, Path | None] | None = None,
        sheet_flag: str = "--csv",
    ) -> None:
        """`columns` head this command's spreadsheets. `others` are its other files, by flag."""
        self._command, self._columns, self._sheet_flag = command, columns, sheet_flag
        self._json, self._html, self._sheet = json, html, sheet
        flags_by_file: dict[str, str] = {}
        for flag, path in {"--html": html, sheet_flag: sheet, **(others or {})}.items():
            first = flags_by_file.setdefault(os.path.realpath(path), flag) if path else flag
            if first != flag:
                raise Refused(f"{first} and {flag} each need a file of their own")
        self._check_files()

    def write(self, document: Document) -> None:
        """Write the files first, since a closed pipe ends the program. Print even if they fail."""
        try:
            self.write_files(document)
        finally:
            width = shutil.get_terminal_size().columns
            print(as_json(document) if self._json else as_text(document, width))

    def write_files(self, document: Document) -> None:
        self._check_files()  # Hours may have passed, in which someone typed into the sheet.
        if self._html:
            from ppo_atari.analysis.documents.page import as_page

            save(self._html, "--html", as_page(document, self._command).encode())
        if self._sheet:
            save(self._sheet, self._sheet_flag, as_csv(document).encode())

    def _check_files(self) -> None:
        for flag, path in (("--html", self._html), (self._sheet_flag, self._sheet)):
            if not path:
                continue
            check_writable(path, flag)
            if os.path.lexists(path) and not self._is_an_earlier_output(path, flag):
                raise Refused(
                    f"{flag} {path} is taken by something else, or was edited: give another name"
                )

    def _is_an_earlier_output(self, path: Path, flag: str) -> bool:
        """Another command's page is not, and neither is a sheet that someone has edited."""
        if not path.is_file():
            return False
        if not path.stat().st_size:  # As mktemp leaves it.
            return path.suffix in ((".html", ".htm") if flag == "--html" else (".csv",))
        with path.open(errors="replace", newline="") as file:
            if flag == self._sheet_flag:
                return self._is_our_sheet(file)
            start = file.read(1000)
        makers = re.findall(r'name="generator" content="ppo-atari (\w+)"', start)
        return f'content="{PAGE_POLICY}"' in start and set(makers) <= {self._command}

    def _is_our_sheet(self, file: TextIO) -> bool:
        try:
            head, first_row, *other_rows = csv.reader(file)
        except (csv.Error, ValueError):
            return False
        if head[:3] != list(self._columns[:3]):
            return False
        if CHECKSUM_COLUMN not in head:  # Release 0.1.0 wrote notes into the first row only.
            is_annotated = any(any(row[len(head) - 1 :]) for row in other_rows)
            return set(head) <= {*self._columns, "notes"} and not is_annotated
        place = head.index(CHECKSUM_COLUMN)
        stored = first_row[place : place + 1]
        first_row[place : place + 1] = [""]
        return stored == [checksum([head, first_row, *other_rows])]


def save(path: Path, flag: str, content: bytes) -> None:
    """Replace the file at once, or not at all. It keeps its mode, and a link stays a link."""
    make_folder(path.parent, flag)
    target = path.resolve()
    mode = target.stat().st_mode if target.exists() else None
    write_whole(target, content, mode=mode)


def save_new(path: Path, flag: str, content: bytes) -> None:
    """Create the whole file, or none. Of two commands that try at once, one is refused."""
    make_folder(path.parent, flag)
    with writing(path), ExitStack() as on_failure:
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            raise Refused(f"{flag} {path} exists, and is never replaced: give a new name") from None
        on_failure.callback(path.unlink)
        write_whole(path, content)
        on_failure.pop_all()
