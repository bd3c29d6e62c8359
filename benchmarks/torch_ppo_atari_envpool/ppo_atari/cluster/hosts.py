"""Reading --hosts. Each line of a file gives its hosts, or the file is refused with that line.

A file has one of two forms: a plain list, or a table with a headed column of hosts.
"""

import csv
import io
import json
import os
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ppo_atari.errors import Refused
from ppo_atari.util.hostlist import HostNames, expand_hosts, split_items
from ppo_atari.util.reading import MAX_DOCUMENT_BYTES, opened

_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".list", ".lst", ".hosts")
# The first of these that a table has heads its hosts. In sinfo's, NODES is only a count.
_HEADS = ("nodelist", "hostnames", "hostname", "nodename", "hosts", "host", "node", "nodes", "name")
_SEPARATORS = "\t;,|"
_DATE_OF_SINFO = re.compile(r"\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}")
_COMMENT = re.compile(r"(^|\s)#.*")
_MPI_SLOTS = re.compile(r"(\s+(max[-_])?slots=\d+|:\d+)(?=\s|$)")
_ADVICE = "write hosts as in node[01-64],login1, or head their column with the word host"


class _Head(NamedTuple):
    separator: str | None
    """None for columns that are separated by spaces, as sinfo's are."""
    width: int
    column: int


class _BadLine(ValueError):
    def __init__(self, number: int, cause: object) -> None:
        super().__init__(f"line {number}: {cause}")


def read_hosts(given: str) -> list[str]:
    """Return the hosts in a list in Slurm's notation, or in the file of this name."""
    path = os.path.expanduser(given)  # noqa: PTH111  (It leaves an unknown ~name alone.)
    is_file = os.path.lexists(path) and not os.path.isdir(path)  # noqa: PTH112
    try:
        if is_file or "/" in given or given.endswith(_FILE_SUFFIXES):
            hosts = list(_hosts_in_file(Path(path)))
        else:
            hosts = expand_hosts(given)
    except ValueError as error:
        raise Refused(f"--hosts {given}: {error}; {_ADVICE}") from None
    if not hosts:
        raise Refused(f"--hosts {given} names no host: {_ADVICE}")
    return HostNames(hosts).listed


def _hosts_in_file(path: Path) -> Iterator[str]:
    with opened(path, MAX_DOCUMENT_BYTES) as file:
        content = file.read()
    text = content.decode(json.detect_encoding(content), errors="replace")
    lines = io.StringIO(text, newline=None).readlines()

    start = next((place for place, line in enumerate(lines) if _has_content(line)), len(lines))
    head = _read_head(lines[start]) if start < len(lines) else None
    if head is None:
        cells = _plain_list(lines, start)
    elif head.width == 1:
        cells = _plain_list(lines, start + 1)
    else:
        cells = _column(lines, start + 1, head)
    for number, cell in cells:
        yield from _hosts_in_cell(number, cell)


def _has_content(line: str) -> bool:
    is_comment = line.lstrip().startswith("#") and not re.match(f"#[{_SEPARATORS}]", line)
    is_blank = not line.strip(f'{_SEPARATORS}" \n')
    return not (is_comment or is_blank or _DATE_OF_SINFO.fullmatch(line.strip()))


def _read_head(line: str) -> _Head | None:
    """Return what this line says of a table, or None if it is not the head of one."""
    separators: list[str | None] = [mark for mark in _SEPARATORS if mark in line]
    if not separators and _letters(line) in _HEADS:  # Such as "Host name".
        return _Head(None, 1, 0)
    for separator in separators or [None]:
        _, cells = next(_rows([line if separator else _COMMENT.sub("", line)], 0, separator))
        names = [_letters(cell) for cell in cells]
        for name in _HEADS:
            if name in names:
                return _Head(separator, len(names), names.index(name))
    return None


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _plain_list(lines: list[str], start: int) -> Iterator[tuple[int, str]]:
    """Yield each line's number and its hosts, without comments, MPI's slots and quotes."""
    for number, line in enumerate(lines[start:], start + 1):
        without_comment = _COMMENT.sub("", line.replace('"', ""))
        yield number, _MPI_SLOTS.sub("", without_comment)


def _column(lines: list[str], start: int, head: _Head) -> Iterator[tuple[int, str]]:
    """Yield each row's line number and its cell of hosts."""
    for number, cells in _rows(lines, start, head.separator):
        if not any(cell.strip() for cell in cells):
            continue
        if cells[0].lstrip().startswith("#"):
            if head.column > 0 and len(cells) == head.width:
                raise _BadLine(number, "it could be a comment or a row: remove it, or its #")
            continue
        if head.separator is None and cells[-1] == "n/a":  # sinfo's row of an empty partition.
            continue
        cell = _cell_of_hosts(cells, head)
        if cell is None:
            raise _BadLine(number, f"{reprlib.repr(cells)} does not have the columns of its head")
        if not cell.strip():
            raise _BadLine(number, f"{reprlib.repr(cells)} names no host")
        yield number, cell


def _rows(lines: list[str], start: int, separator: str | None) -> Iterator[tuple[int, list[str]]]:
    if separator is None:
        for number, line in enumerate(lines[start:], start + 1):
            yield number, line.split()
        return
    # Without `strict`, a quote that is never closed would swallow the rows below it.
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield start + reader.line_num, cells
    except csv.Error as error:
        raise _BadLine(start + reader.line_num, f"its quotes do not match ({error})") from None


def _cell_of_hosts(cells: list[str], head: _Head) -> str | None:
    """Return None if it is not certain which cell stands under the head of the hosts."""
    if head.separator:
        has_more_cells = any(cell.strip() for cell in cells[head.width :])
        return None if has_more_cells or len(cells) <= head.column else cells[head.column]
    # Spaces within a cell shift the columns, except for the first and the last.
    if head.column == 0 or len(cells) == head.width:
        return cells[head.column]
    is_last = head.column == head.width - 1
    return cells[-1] if is_last and len(cells) > head.width else None


def _hosts_in_cell(number: int, cell: str) -> list[str]:
    for item in split_items(cell):
        if _letters(item) in _HEADS:
            cause = (
                "a table's head must come first: remove the lines above it, or start them with #"
            )
            raise _BadLine(number, cause)
        if item.isdecimal():
            raise _BadLine(number, f"{item} is a number, and not a host's name")
    try:
        return expand_hosts(cell)
    except ValueError as error:
        raise _BadLine(number, error) from None
