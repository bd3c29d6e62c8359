"""Where a document goes. Its paths are checked before any work, and replace no one's own file."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from ppo_atari.errors import Refused
from ppo_atari.output.document import Document, as_csv, as_json, as_text
from ppo_atari.util.files import check_writable, make_folder, write_whole

PAGE_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_SUFFIXES = {"--html": (".html", ".htm"), "--csv": (".csv",)}


class Outputs:
    def __init__(
        self,
        json: bool = False,
        html: Path | None = None,
        csv: Path | None = None,
        csv_head: str = "",
        others: Mapping[str, Path | None] | None = None,
    ) -> None:
        """`csv_head` starts this command's spreadsheets. `others` are its other files, by flag."""
        self._json, self._html, self._csv = json, html, csv
        flags: dict[str, str] = {}
        for flag, path in {"--html": html, "--csv": csv, **(others or {})}.items():
            if path and (first := flags.setdefault(os.path.realpath(path), flag)) != flag:
                raise Refused(f"{first} and {flag} each need a file of their own")
        for flag, path, sign in (("--html", html, PAGE_POLICY), ("--csv", csv, csv_head)):
            if path:
                check_writable(path, flag)
                if os.path.lexists(path) and not _is_an_earlier_output(path, flag, sign):
                    raise Refused(f"{flag} {path} is taken by something else: give another name")

    def write(self, document: Document) -> None:
        if self._html:
            from ppo_atari.output.page import as_page

            save(self._html, "--html", as_page(document).encode())
        if self._csv:
            save(self._csv, "--csv", as_csv(document).encode())
        width = shutil.get_terminal_size().columns
        print(as_json(document) if self._json else as_text(document, width))


def _is_an_earlier_output(path: Path, flag: str, sign: str) -> bool:
    if not path.is_file():
        return False
    with path.open(errors="replace") as file:
        start = file.read(1000)
    if not start:  # As mktemp leaves it.
        return path.suffix in _SUFFIXES[flag]
    return start.startswith(sign) if flag == "--csv" else f'content="{sign}"' in start


def save(path: Path, flag: str, content: bytes) -> None:
    make_folder(path.parent, flag)
    write_whole(path, content)
