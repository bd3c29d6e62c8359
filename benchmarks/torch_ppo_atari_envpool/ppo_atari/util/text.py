"""Text for people: counts, figures, lists and tables."""

import re
from collections.abc import Sequence


def printable(value: object) -> str:
    """A name or path from a user, which can then neither move the cursor nor forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def is_file_name(text: str) -> bool:
    """Whether the text names one file in a folder, with room left for a suffix."""
    short = len(text.encode(errors="replace")) <= 200
    return short and text not in ("", ".", "..") and not {"/", "\0"} & set(text)


def figure(value: float | None, form: str = ",.1f") -> str:
    return "-" if value is None else format(value, form)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + (
        "" if count == 1 else "es" if noun.endswith(("s", "tch")) else "s"
    )


def listed(items: Sequence[str], word: str = "and") -> str:
    """Return the items as a sentence lists them: a, b and c."""
    *others, last = items
    return f"{', '.join(others)} {word} {last}" if others else last


def table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Columns of plain text. The first `left` are aligned to the left, the rest to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key that puts node2 before node10."""
    parts = re.split(r"([0-9]{1,18})", text)
    return [(int(part) if index % 2 else 0, part) for index, part in enumerate(parts)]
