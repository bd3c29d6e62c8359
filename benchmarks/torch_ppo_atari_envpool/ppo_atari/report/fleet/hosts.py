"""The hosts that should have run, and whose each sample is."""

import itertools
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ppo_atari.errors import Refused
from ppo_atari.report.fleet.samples import Sample
from ppo_atari.util.files import MAX_DOCUMENT_BYTES, opened
from ppo_atari.util.text import natural_order

_FILE_SUFFIXES = (".txt", ".csv", ".list", ".lst", ".hosts")


def read_hosts(given: str) -> list[str]:
    """From Slurm's notation, or from a file with a name or such a list on each line."""
    path = os.path.expanduser(given)  # noqa: PTH111  (It leaves an unknown ~name alone.)
    is_file = os.path.isfile(path) or "/" in given or given.endswith(_FILE_SUFFIXES)  # noqa: PTH113
    try:
        hosts = expand_hosts(_text_of(Path(path)) if is_file else given)
    except ValueError as error:
        raise Refused(f"--hosts {given}: {error}; write hosts as in node[01-64],login1") from None
    if not hosts:
        raise Refused(f"--hosts {given} names no host: write hosts as in node[01-64],login1")
    return hosts


def by_host(samples: Sequence[Sample], listed: Sequence[str]) -> dict[str, list[Sample]]:
    """A listed host keeps its listed name. A run that names no host stands under its folder."""
    names = _Names(listed)
    found: dict[str, list[Sample]] = {host: [] for host in listed}
    for sample in samples:
        if sample.host:
            found.setdefault(names.listed_as(sample.host) or sample.host, []).append(sample)
    known = _Names(list(found))
    for sample in samples:
        if not sample.host:
            host = known.in_path(sample.folder) or f"{sample.folder}/"
            found.setdefault(host, []).append(sample)
    return _in_order(found)


def _in_order(found: Mapping[str, list[Sample]]) -> dict[str, list[Sample]]:
    return {host: found[host] for host in sorted(found, key=natural_order)}


class _Names:
    """Slurm knows a node by its short name, where the node may give its domain too."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._exact = {host.lower(): host for host in hosts}
        self._short: dict[str, list[str]] = defaultdict(list)
        for host in hosts:
            self._short[_short(host)].append(host)

    def listed_as(self, host: str) -> str | None:
        # Two names with different domains, or two addresses, are two hosts.
        alike = [x for x in self._short.get(_short(host), []) if "." not in x or "." not in host]
        return self._exact.get(host.lower()) or (alike[0] if len(alike) == 1 else None)

    def in_path(self, folder: Path) -> str | None:
        """The innermost word of the path that is a host's name."""
        for part in reversed(folder.absolute().parts):
            words = (word for marks in ("[.]", "[._]", "[._-]") for word in re.split(marks, part))
            if found := next(filter(None, map(self.listed_as, words)), None):
                return found
        return None


def _short(host: str) -> str:
    return host.lower().partition(".")[0]


def _text_of(path: Path) -> str:
    with opened(path, MAX_DOCUMENT_BYTES) as file:
        content = file.read()
    text = content.decode(json.detect_encoding(content), errors="replace")
    # Without comments, the settings of an MPI host file, and a spreadsheet's quotes.
    return re.sub(r"#[^\r\n]*|\b(?:max[_-])?slots=[0-9]+|\"", " ", text)


# Slurm's notation for lists of hosts, such as node[01-64],login1.


MAX_HOSTS = 100_000
HOST_NAME = re.compile(r"\w[\w.-]*", re.ASCII)

_SEPARATOR = re.compile(r"[,\s]+(?![^\[]*\])")  # Outside brackets.
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)")


def expand_hosts(text: str) -> list[str]:
    """Each host once, in the order given. Raises ValueError."""
    hosts: list[str] = []
    for item in filter(None, _SEPARATOR.split(text)):
        pieces = _BRACKETS.split(item)
        choices = [_numbers(x, item) if index % 2 else [x] for index, x in enumerate(pieces)]
        if len(hosts) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise ValueError(f"it has more than {MAX_HOSTS:,} hosts")
        names = ["".join(parts) for parts in itertools.product(*choices)]
        if not HOST_NAME.fullmatch(names[0]):
            raise ValueError(f"{item!r} is not a host's name")
        hosts += names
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
