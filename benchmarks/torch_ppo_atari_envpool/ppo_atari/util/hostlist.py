"""Names of hosts, and Slurm's notation for lists of them, such as node[01-64],login1."""

import itertools
import math
import re
import reprlib
import shlex
from collections import defaultdict
from collections.abc import Iterable

from ppo_atari.util.text import natural_order

MAX_HOSTS = 100_000

_HOST_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_ITEM = re.compile(r"(?:[^,;\s\[]|\[[^\]]*\]?)+")  # Commas inside brackets do not end one.
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_FINAL_NUMBER = re.compile(r"(.*?)([0-9]{1,18})")


class HostNames:
    """A set of hosts that recognises other spellings of their names.

    Capitals do not matter, and node1 is node1.example.org, since Slurm leaves the domain out.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._by_short_name: dict[str, list[str]] = defaultdict(list)
        short_ones_first = sorted(names, key=lambda name: "." in name)
        first_spellings = [self.known_as(name) for name in short_ones_first]
        self.listed = list(dict.fromkeys(first_spellings))

    def known_as(self, name: str) -> str:
        """Return the first spelling of this host. Two domains, or two addresses, are two hosts."""
        known = self._spellings_like(name)
        if len(known) == 1:
            return known[0]
        self._by_short_name[_short_name(name)].append(name)
        return name

    def knows(self, name: str) -> bool:
        return bool(self._spellings_like(name))

    def _spellings_like(self, name: str) -> list[str]:
        known = self._by_short_name[_short_name(name)]
        same = [other for other in known if other.lower() == name.lower()]
        if same:
            return same
        # Two names that both have a domain, and differ, are two hosts.
        return [other for other in known if "." not in other or "." not in name]


def _short_name(name: str) -> str:
    return name.lower().partition(".")[0]


def split_items(text: str) -> list[str]:
    """Split a list at the commas, semicolons and spaces that stand outside brackets."""
    return _ITEM.findall(text)


def expand_hosts(text: str) -> list[str]:
    """Return each host of the list once, in the order given. Raise ValueError if it is no list."""
    hosts: list[str] = []
    for item in split_items(text):
        choices = []
        for place, piece in enumerate(_BRACKETS.split(item)):
            was_in_brackets = place % 2 == 1
            choices.append(_numbers(piece, item) if was_in_brackets else [piece])
        if len(hosts) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise ValueError(f"it has more than {MAX_HOSTS:,} hosts")
        if not _HOST_NAME.fullmatch("".join(pieces[-1] for pieces in choices)):
            raise ValueError(f"{reprlib.repr(item)} is not a host's name")
        hosts += ["".join(pieces) for pieces in itertools.product(*choices)]
    return list(dict.fromkeys(hosts))


def _numbers(spans: str, item: str) -> list[str]:
    """Expand spans such as 1,08-10. A span's first number sets the width: 08, 09, 10."""
    numbers: list[str] = []
    for span in spans.split(","):
        ends = _SPAN.fullmatch(span.strip())
        if not ends or int(ends[2] or ends[1]) < int(ends[1]):
            raise ValueError(f"{span!r} in {item!r} is not a number or a rising range")
        first = int(ends[1])
        last = int(ends[2] or ends[1])
        width = len(ends[1])
        if len(numbers) + last - first >= MAX_HOSTS:
            raise ValueError(f"it has more than {MAX_HOSTS:,} hosts")
        numbers += [str(number).zfill(width) for number in range(first, last + 1)]
    return numbers


def compress_hosts(hosts: Iterable[str]) -> str:
    """Return the list of these hosts. Only a final number gets brackets, as Slurm 22.05 needs."""
    numbers_by_prefix: dict[str, list[str]] = defaultdict(list)
    unnumbered = []
    for host in sorted(set(hosts), key=natural_order):
        parts = _FINAL_NUMBER.fullmatch(host)
        if parts:
            numbers_by_prefix[parts[1]].append(parts[2])
        else:
            unnumbered.append(host)
    items = []
    for prefix, numbers in numbers_by_prefix.items():
        if len(numbers) == 1:
            items.append(prefix + numbers[0])
        else:
            items.append(f"{prefix}[{_spans(numbers)}]")
    return ",".join(items + unnumbered)


def _spans(numbers: list[str]) -> str:
    """Join consecutive numbers into spans, as in 1,08-10."""
    spans: list[list[str]] = []
    for number in numbers:
        if spans and number == _number_after(spans[-1]):
            spans[-1].append(number)
        else:
            spans.append([number])
    return ",".join(span[0] if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)


def _number_after(span: list[str]) -> str:
    width = len(span[0])
    return str(int(span[-1]) + 1).zfill(width)


def for_slurm(hosts: Iterable[str]) -> str:
    """Return the list for a shell. A name that no host could have is quoted, so it is safe."""
    names = set(hosts)
    plain = {name for name in names if _HOST_NAME.fullmatch(name)}
    items = [compress_hosts(plain)] if plain else []
    items += [shlex.quote(name) for name in sorted(names - plain)]
    return ",".join(items)
