"""Text for people: counts, figures, lists and tables."""

import re
from collections.abc import Sequence


def printable(value: object) -> str:
    """Escape control characters, so that a user's text cannot move the cursor or forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def first_line(error: BaseException) -> str:
    """Return the start of a library's error, for a message that must be one line."""
    return str(error).strip().partition("\n")[0]


def is_file_name(text: str) -> bool:
    """Tell whether the text names one file in a folder, with room left for a suffix."""
    if text in ("", ".", "..") or "/" in text or "\0" in text:
        return False
    return len(text.encode(errors="replace")) <= 200


def figure(value: float | None, form: str = ",.1f") -> str:
    return "-" if value is None else format(value, form)


def counted(count: int, noun: str) -> str:
    """Return the count and its noun, as in "1 game" and "2 batches"."""
    if count == 1:
        ending = ""
    elif noun.endswith(("s", "tch")):
        ending = "es"
    else:
        ending = "s"
    return f"{count:,} {noun}{ending}"


def listed(items: Sequence[str], word: str = "and") -> str:
    """Return the items as a sentence lists them: a, b and c."""
    *others, last = items
    return f"{', '.join(others)} {word} {last}" if others else last


def table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Lay out rows as plain text. The first `left` columns align left, and the rest right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = []
        for column, cell in enumerate(row):
            if column < left:
                padded.append(cell.ljust(widths[column]))
            else:
                padded.append(cell.rjust(widths[column]))
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def natural_order(text: str) -> list[tuple[int, str]]:
    """Return a sort key that puts node2 before node10."""
    key = []
    for index, part in enumerate(re.split(r"([0-9]{1,18})", text)):
        is_number = index % 2 == 1  # The split alternates between other text and digits.
        key.append((int(part) if is_number else 0, part))
    return key
