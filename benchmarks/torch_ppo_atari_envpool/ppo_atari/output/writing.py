"""Where a document goes. Its paths are checked before any work, and replace no one's own file."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ppo_atari.errors import Refused
from ppo_atari.output.document import Document, as_csv, as_json, as_text
from ppo_atari.util.files import check_writable, make_folder, write_whole

PAGE_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_SUFFIXES = {"--html": (".html", ".htm"), "--csv": (".csv",)}


class Outputs:
    def __init__(
        self,
        command: str,
        json: bool = False,
        html: Path | None = None,
        csv: Path | None = None,
        columns: Sequence[str] = (),
        others: Mapping[str, Path | None] | None = None,
    ) -> None:
        """`columns` head this command's spreadsheets. `others` are its other files, by flag."""
        self._command, self._columns = command, columns
        self._json, self._html, self._csv = json, html, csv
        flags: dict[str, str] = {}
        for flag, path in {"--html": html, "--csv": csv, **(others or {})}.items():
            if path and (first := flags.setdefault(os.path.realpath(path), flag)) != flag:
                raise Refused(f"{first} and {flag} each need a file of their own")
        for flag, path in (("--html", html), ("--csv", csv)):
            if path:
                check_writable(path, flag)
                if os.path.lexists(path) and not self._is_an_earlier_output(path, flag):
                    raise Refused(f"{flag} {path} is taken by something else: give another name")

    def write(self, document: Document) -> None:
        if self._html:
            from ppo_atari.output.page import as_page

            save(self._html, "--html", as_page(document, self._command).encode())
        if self._csv:
            save(self._csv, "--csv", as_csv(document).encode())
        width = shutil.get_terminal_size().columns
        print(as_json(document) if self._json else as_text(document, width))

    def _is_an_earlier_output(self, path: Path, flag: str) -> bool:
        """Another command's page is not, and neither is a sheet to which someone added a column."""
        if not path.is_file():
            return False
        with path.open(errors="replace") as file:
            start = file.read(1000)
        if not start:  # As mktemp leaves it.
            return path.suffix in _SUFFIXES[flag]
        if flag == "--csv":
            head = start.splitlines()[0].split(",")
            return head[:3] == [*self._columns[:3]] and set(head) <= {*self._columns, "notes"}
        makers = re.findall(r'name="generator" content="ppo-atari (\w+)"', start)
        return f'content="{PAGE_POLICY}"' in start and set(makers) <= {self._command}


def save(path: Path, flag: str, content: bytes) -> None:
    make_folder(path.parent, flag)
    write_whole(path, content)
