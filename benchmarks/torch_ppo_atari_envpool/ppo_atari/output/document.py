"""What a command has to say, once, and its forms for a terminal, a spreadsheet and JSON."""

import csv
import io
import textwrap
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ppo_atari.util.records import to_json
from ppo_atari.util.text import printable
from ppo_atari.util.writing import json_text

CHECKSUM_COLUMN = "checksum"
PAGE_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Heading(NamedTuple):
    text: str


class Text(NamedTuple):
    text: str
    style: str = ""
    """answer, quiet, or a verdict."""


class Note(NamedTuple):
    """A remark that every form carries."""

    text: str
    style: str = "quiet"


class Facts(NamedTuple):
    """Each after its label. Empty ones are left out."""

    pairs: Sequence[tuple[str, str]]


class Table(NamedTuple):
    rows: Sequence[Sequence[object]]
    """The first is its head."""
    left: int = 1
    """So many columns hold words, and the rest numbers."""


class ToPaste(NamedTuple):
    """The text stays on one line."""

    label: str
    text: str


class Line(NamedTuple):
    """Those with one label share a colour."""

    label: str
    xs: Sequence[float]
    ys: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str = ""
    y_label: str = ""
    lines: Sequence[Line] = ()
    bars: Mapping[str, float] = field(default_factory=dict)
    histogram: Sequence[float] = ()
    marks: Mapping[str, float] = field(default_factory=dict)
    """Places on the x axis."""
    point: tuple[str, float, float] | None = None
    in_percent: bool = False
    doubling: bool = False
    """Whether the x axis is logarithmic."""


class Charts(NamedTuple):
    """Only a page has them, so they are made only for one."""

    make: Callable[[], Iterable[Chart]]


class Cell(NamedTuple):
    text: str
    share: float | None = None
    """Of what is usual. It gives the shade."""
    style: str = ""
    tooltip: str = ""


class HeatMap(NamedTuple):
    """Only a page has it. A row starts with its label."""

    title: str
    legend: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


Block = Heading | Text | Note | Facts | Table | ToPaste | Charts | HeatMap


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]
    data: Mapping[str, Any]
    """The figures behind the blocks, for JSON."""
    sheet: Sequence[Sequence[object]] = ()
    """The same as rows under a head, for a spreadsheet."""

    @property
    def notes(self) -> list[str]:
        return [block.text for block in self.blocks if isinstance(block, Note)]


def as_json(document: Document) -> str:
    return json_text(to_json({**document.data, "notes": document.notes}), indent=2)


def as_csv(document: Document) -> str:
    """The first row ends with a checksum, by which an edited sheet is known, and the notes."""
    head, *rows = document.sheet
    sheet = [[*map(_cell, head), CHECKSUM_COLUMN, "notes"]]
    sheet += [[*map(_cell, row), "", ""] for row in rows]
    if rows:
        sheet[1][-1] = _cell(" ".join(document.notes))
        sheet[1][-2] = checksum(sheet)
    text = io.StringIO()
    csv.writer(text).writerows(sheet)
    return text.getvalue()


def checksum(sheet: Sequence[Sequence[str]]) -> str:
    """It starts with a letter, so that a spreadsheet does not take it for a number."""
    return f"crc{zlib.crc32(repr(sheet).encode()):08x}"


def _cell(value: object) -> str:
    """None gives an empty cell, and no text may be taken for a formula."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    text = printable(value)
    is_like_a_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_like_a_formula and not isinstance(value, int | float) else text


_NARROWEST_TEXT = 36


def as_text(document: Document, width: int) -> str:
    lines: list[str] = []
    was_prose = False
    for block in document.blocks:
        if own := _lines_of(block, width):
            is_prose = isinstance(block, Text | Note)
            lines += own if not lines or (is_prose and was_prose) else ["", *own]
            was_prose = is_prose
    return "\n".join(lines)


def _lines_of(block: Block, width: int) -> list[str]:
    match block:
        case Heading(text):
            return [*_wrapped(text, width), "-" * min(width, len(text))]
        case Text(text) | Note(text):
            return _wrapped(text, width)
        case Facts(pairs):
            return _columns([[label, text] for label, text in pairs if text], 2, width)
        case Table(rows, left):
            return _columns(rows, left, width, has_head=True)
        case ToPaste(label, text):
            return [label, printable(text)]
    return []


def _wrapped(text: object, width: int) -> list[str]:
    """A path or a flag is never broken, so that it can be copied."""
    return textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)


def _columns(
    rows: Sequence[Sequence[object]], left: int, width: int, has_head: bool = False
) -> list[str]:
    """Words in the last column wrap. Where that is not enough, each row becomes a paragraph."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    start = sum(widths[:-1]) + 2 * (len(widths) - 1)
    room = width - start
    if has_head and room < (
        min(widths[-1], _NARROWEST_TEXT) if left >= len(widths) else widths[-1]
    ):
        named = (
            [f"{x} {y}".strip() for x, y in zip(cells[0], row, strict=True)] for row in cells[1:]
        )
        paragraphs = (_wrapped("; ".join(row), width - 2) for row in named)
        return ["  " * bool(at) + line for own in paragraphs for at, line in enumerate(own)]
    lines = []
    for row in cells:
        padded = [
            (cell.ljust if at < left else cell.rjust)(widths[at]) for at, cell in enumerate(row)
        ]
        first, *more = (
            _wrapped(row[-1], max(room, 1)) if left >= len(row) and row[-1] else padded[-1:]
        )
        lines += ["  ".join([*padded[:-1], first]).rstrip(), *(" " * start + x for x in more)]
    return lines
