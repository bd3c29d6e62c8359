"""The hosts that should have run, as people write them down, and Slurm's notation for them."""

import csv
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ppo_atari.errors import Refused
from ppo_atari.util.files import MAX_DOCUMENT_BYTES, opened
from ppo_atari.util.hostlist import HostNames, expand_hosts, split_items

_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".list", ".lst", ".hosts")
# The first that a table has heads its column of hosts. sinfo's NODES is a count.
_HEADS = ("nodelist", "hostnames", "hostname", "nodename", "hosts", "host", "node", "nodes", "name")
_ADVICE = "write hosts as in node[01-64],login1, or head their column with the word host"


def read_hosts(given: str) -> list[str]:
    """From Slurm's notation, or from a file: such lists, or a table with a column of them."""
    path = os.path.expanduser(given)  # noqa: PTH111  (It leaves an unknown ~name alone.)
    is_file = os.path.lexists(path) and not os.path.isdir(path)  # noqa: PTH112
    try:
        if is_file or "/" in given or given.endswith(_FILE_SUFFIXES):
            with opened(Path(path), MAX_DOCUMENT_BYTES) as file:
                content = file.read()
            text = content.decode(json.detect_encoding(content), errors="replace")
            hosts = expand_hosts(",".join(_lists_in(text)))
            _refuse_titles(hosts)
        else:
            hosts = expand_hosts(given)
    except (ValueError, csv.Error) as error:
        raise Refused(f"--hosts {given}: {error}; {_ADVICE}") from None
    if not hosts:
        raise Refused(f"--hosts {given} names no host: {_ADVICE}")
    return HostNames(hosts).listed


def _lists_in(text: str) -> Iterator[str]:
    lines = [x for line in text.splitlines() if (x := line.partition("#")[0].rstrip()).strip(",;")]
    for at, line in enumerate(lines[:5]):  # A title or a date may stand above the head.
        separator = next((mark for mark in "\t;," if mark in line), None)
        heads = [re.sub(r"[\W_]", "", cell.lower()) for cell in _cells(line, separator)]
        if column := next(([heads.index(head)] for head in _HEADS if head in heads), None):
            for row in (_cells(line, separator) for line in lines[at + 1 :]):
                if separator and len(row) > len(heads):
                    raise ValueError(f"the row {row} has more columns than its head")
                # Spaces in a head or in a cell shift the columns, except the first and the last.
                if not separator and 0 < column[0] < len(heads) - 1 and len(row) != len(heads):
                    raise ValueError(f"the row {row} does not have the columns of its head")
                if len(row) > column[0]:
                    cell = row[column[0] if separator or column[0] < len(heads) - 1 else -1]
                    yield from _without_remarks(split_items(cell))
            return
    # Without the counts and settings of an MPI host file, and a spreadsheet's quotes.
    words = (split_items(re.sub(r'"|:\d+\b', "", line)) for line in lines)
    rows = [own for row in words if (own := [x for x in row if not x.isdecimal() and "=" not in x])]
    shapes = [{re.sub(r"[\d,\[\]-]|\..*", "", word.lower()) for word in row} for row in rows]
    is_one_list = len(rows) == 1 and "," in lines[0]
    if rows and all(len(own) > 1 for own in shapes) and not is_one_list:
        raise ValueError(f"{lines[0]!r} seems to have other columns beside its host")
    for row in rows:
        yield from row if is_one_list else _without_remarks(row)


def _without_remarks(words: list[str]) -> list[str]:
    for word in words[1:]:
        if _is_numbered(words[0]) and not _is_numbered(word):
            raise ValueError(f"{word!r} could be a host or a remark: start a remark with #")
    return words


def _refuse_titles(hosts: list[str]) -> None:
    """Among numbered hosts, a word such as Rack or Total would fail as a missing node."""
    words = [host for host in hosts if not _is_numbered(host)]
    for word in words if len(words) < len(hosts) else ():
        if word == "total" or not word.islower():
            raise ValueError(f"{word!r} could be a host or a title")


def _is_numbered(name: str) -> bool:
    return any(map(str.isdigit, name))


def _cells(line: str, separator: str | None) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator)) if separator else line.split()
    return [cell.strip().strip('"') for cell in cells]
