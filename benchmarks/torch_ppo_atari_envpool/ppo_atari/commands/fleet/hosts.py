"""The hosts that should have run, as people write them down, and Slurm's notation for them."""

import csv
import itertools
import json
import math
import os
import re
import reprlib
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ppo_atari.errors import Refused
from ppo_atari.util.files import MAX_DOCUMENT_BYTES, opened
from ppo_atari.util.text import natural_order

_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".list", ".lst", ".hosts")
# The first that a table has heads its column of hosts. sinfo's NODES is a count.
_HEADS = ("nodelist", "hostnames", "hostname", "nodename", "hosts", "host", "node", "nodes", "name")
_ADVICE = "write hosts as in node[01-64],login1, or head their column with the word host"


class HostNames:
    """Capitals do not matter, and Slurm knows by its short name a node that gives its domain."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._by_short_name: dict[str, list[str]] = defaultdict(list)
        self.listed = list(dict.fromkeys(self.known_as(x) for x in sorted(names, key=_has_domain)))

    def known_as(self, name: str) -> str:
        """The first spelling of this host. Two domains, or two addresses, are two hosts."""
        known = self._by_short_name[name.lower().partition(".")[0]]
        same = [x for x in known if x.lower() == name.lower()]
        alike = same or [x for x in known if not (_has_domain(x) and _has_domain(name))]
        if len(alike) == 1:
            return alike[0]
        known.append(name)
        return name


def _has_domain(name: str) -> bool:
    return "." in name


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
                    yield from _without_remarks(_ITEM.findall(cell))
            return
    # Without the counts and settings of an MPI host file, and a spreadsheet's quotes.
    words = (_ITEM.findall(re.sub(r'"|:\d+\b', "", line)) for line in lines)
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


# Slurm's notation for lists of hosts, such as node[01-64],login1.


MAX_HOSTS = 100_000
HOST_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)

_ITEM = re.compile(r"(?:[^,;\s\[]|\[[^\]]*\]?)+")  # Commas inside brackets do not end one.
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)")


def expand_hosts(text: str) -> list[str]:
    """Each host once, in the order given. Raises ValueError."""
    hosts: list[str] = []
    for item in _ITEM.findall(text):
        pieces = _BRACKETS.split(item)
        choices = [_numbers(x, item) if index % 2 else [x] for index, x in enumerate(pieces)]
        if len(hosts) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise ValueError(f"it has more than {MAX_HOSTS:,} hosts")
        if not HOST_NAME.fullmatch("".join(own[-1] for own in choices)):
            raise ValueError(f"{reprlib.repr(item)} is not a host's name")
        hosts += ("".join(parts) for parts in itertools.product(*choices))
    return list(dict.fromkeys(hosts))


def compress_hosts(hosts: Iterable[str]) -> str:
    """The text that `expand` turns back into these hosts."""
    numbers: dict[tuple[str, str], list[str]] = defaultdict(list)
    plain = []
    for host in sorted(set(hosts), key=natural_order):
        if found := _LAST_NUMBER.fullmatch(host):
            numbers[found[1], found[3]].append(found[2])
        else:
            plain.append(host)
    numbered = [
        f"{prefix}{own[0]}{suffix}" if len(own) == 1 else f"{prefix}[{_spans(own)}]{suffix}"
        for (prefix, suffix), own in numbers.items()
    ]
    return ",".join(numbered + plain)


def _numbers(spans: str, item: str) -> list[str]:
    """The first number of a span gives the width, so 08-10 is 08, 09, 10."""
    numbers: list[str] = []
    for span in spans.split(","):
        found = _SPAN.fullmatch(span.strip())
        if not found or (last := int(found[2] or found[1])) < (first := int(found[1])):
            raise ValueError(f"{span!r} in {item!r} is not a number or a rising range")
        if len(numbers) + last - first >= MAX_HOSTS:
            raise ValueError(f"it has more than {MAX_HOSTS:,} hosts")
        numbers += [str(number).zfill(len(found[1])) for number in range(first, last + 1)]
    return numbers


def _spans(numbers: list[str]) -> str:
    spans: list[list[str]] = []
    for number in numbers:
        if spans and number == str(int(spans[-1][-1]) + 1).zfill(len(spans[-1][0])):
            spans[-1].append(number)
        else:
            spans.append([number])
    return ",".join(span[0] if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)


def for_slurm(hosts: Iterable[str]) -> str:
    """A name that no host could have is quoted, so that pasting it into a shell is safe."""
    names = set(hosts)
    plain = {name for name in names if HOST_NAME.fullmatch(name)}
    return ",".join(filter(None, [compress_hosts(plain), *map(shlex.quote, sorted(names - plain))]))
