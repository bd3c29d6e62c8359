"""What a command has to say, once, and its forms for a terminal, a spreadsheet and JSON."""

import csv
import io
import textwrap
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import rich.console
import rich.table
import rich.text

from ppo_atari.util.text import printable
from ppo_atari.util.validation import to_json
from ppo_atari.util.writing import json_text

CHECKSUM_COLUMN = "checksum"
PAGE_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Heading(NamedTuple):
    text: str


class Text(NamedTuple):
    text: str
    style: str = ""
    """It is "answer", "quiet" or a verdict."""


class Note(NamedTuple):
    """A remark that every form carries."""

    text: str
    style: str = "quiet"


class LabelledValues(NamedTuple):
    """A list of facts, each after its label. Empty ones are left out."""

    pairs: Sequence[tuple[str, str]]


class Table(NamedTuple):
    rows: Sequence[Sequence[object]]
    """The first row is the head."""
    left: int = 1
    """How many columns hold words. The rest hold numbers, and are aligned to the right."""


class ToPaste(NamedTuple):
    """A text that stays on one line, so that it can be pasted into a command."""

    label: str
    text: str


class Line(NamedTuple):
    """A line of a chart. Lines with the same label share a colour."""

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
    """Labelled places on the x axis."""
    point: tuple[str, float, float] | None = None
    in_percent: bool = False
    doubling: bool = False
    """Whether the x axis is logarithmic."""


class Charts(NamedTuple):
    """Charts appear only on a page, so they are made only when one is written."""

    make: Callable[[], Iterable[Chart]]


class Cell(NamedTuple):
    text: str
    share: float | None = None
    """The value over the baseline's, which gives the shade."""
    style: str = ""
    tooltip: str = ""


class HeatMap(NamedTuple):
    """A grid of shaded cells, which appears only on a page. Each row starts with its label."""

    title: str
    legend: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


Block = Heading | Text | Note | LabelledValues | Table | ToPaste | Charts | HeatMap


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]
    data: Mapping[str, Any]
    """The figures behind the blocks, for JSON."""
    sheet: Sequence[Sequence[object]] = ()
    """The same figures as rows under a head, for a spreadsheet."""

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


def as_text(document: Document, width: int) -> str:
    lines: list[str] = []
    was_prose = False
    for block in document.blocks:
        block_lines = _lines_of(block, width)
        if not block_lines:
            continue
        is_prose = isinstance(block, Text | Note)
        if lines and not (is_prose and was_prose):
            lines.append("")
        lines += block_lines
        was_prose = is_prose
    return "\n".join(lines)


def _lines_of(block: Block, width: int) -> list[str]:
    match block:
        case Heading(text):
            return [*_wrapped(text, width), "-" * min(width, len(text))]
        case Text(text) | Note(text):
            return _wrapped(text, width)
        case LabelledValues(pairs):
            return _table([[label, text] for label, text in pairs if text], 2, width)
        case Table(rows, left):
            return _table(rows, left, width)
        case ToPaste(label, text):
            return [label, printable(text)]
    return []


def _wrapped(text: object, width: int) -> list[str]:
    """A path or a flag is never broken, so that it can be copied."""
    return textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)


def _table(rows: Sequence[Sequence[object]], left: int, width: int) -> list[str]:
    """Cells wrap between words. If that is not enough, the table is wider than the terminal."""
    cells = [[printable(cell) for cell in row] for row in rows]
    grid = rich.table.Table.grid(padding=(0, 2))
    for place, column in enumerate(zip(*cells, strict=True)):
        longest_word = max((len(word) for cell in column for word in cell.split()), default=0)
        grid.add_column(justify="left" if place < left else "right", min_width=longest_word)
    for row in cells:
        grid.add_row(*map(rich.text.Text, row))
    text = io.StringIO()
    rich.console.Console(file=text, width=width, color_system=None).print(grid, crop=False)
    return [line.rstrip() for line in text.getvalue().splitlines()]
