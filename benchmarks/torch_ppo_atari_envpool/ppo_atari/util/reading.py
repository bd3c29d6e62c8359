"""Reading JSON files and logs. Each fault names the file."""

import codecs
import io
import json
import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ppo_atari.errors import Refused
from ppo_atari.util.validation import parsed

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_DOCUMENT_BYTES = 4_000_000  # Also for each line of a log.
MAX_LOG_BYTES = 2_000_000_000


def check_version(version: Any, known: int, where: object) -> None:
    """Refuse the file `where` if its format is newer than the one that this release knows."""
    if parsed(version, int, where, "the format version") > known:
        raise Refused(
            f"{where} has format {version}, which is newer than this release's {known}: "
            "upgrade ppo-atari"
        )


def read_record(path: Path, record: type[T], known_schema: int) -> T:
    """Read a record from a JSON file whose key `schema` gives its format."""
    content = read_json(path)
    check_version(parsed(content, dict, path).get("schema"), known_schema, path)
    return parsed(content, record, path)


@contextmanager
def opened(path: Path, limit: int) -> Iterator[io.BufferedReader]:
    """Open an ordinary file of at most `limit` bytes for reading, or refuse it."""
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise Refused(f"{path} is not a file")
        if size > limit:
            raise Refused(f"{path} has {size:,} bytes, and the limit is {limit:,}")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}") from None


def read_json(path: Path) -> Any:
    with opened(path, MAX_DOCUMENT_BYTES) as file:
        content = file.read()
    try:
        return json.loads(content, object_pairs_hook=_without_repeated_keys)
    except (ValueError, RecursionError) as error:
        raise Refused(f"{path} is cut short or is not JSON: {error}") from None


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each line's place, for messages, and its value. A cut last line is skipped."""
    with opened(path, MAX_LOG_BYTES) as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        file = io.TextIOWrapper(raw, encoding, errors="replace")
        lines = iter(lambda: file.readline(MAX_DOCUMENT_BYTES), "")
        for number, line in enumerate(lines, start=1):
            where = f"{path}, line {number},"
            if len(line) == MAX_DOCUMENT_BYTES:
                raise Refused(f"{where} is longer than the limit of {MAX_DOCUMENT_BYTES:,} bytes")
            try:
                if line.strip():
                    yield where, json.loads(line)
            except (ValueError, RecursionError) as error:
                is_the_last_line = not file.read(1)  # A kill can have cut only that one short.
                if not is_the_last_line:
                    raise Refused(f"{where} is not JSON: {error}") from None
                log.warning("%s is cut short, and is skipped", where)


class WholeLines(NamedTuple):
    """The part of a log that can be kept: its size in bytes, and its count of records."""

    size: int = 0
    records: int = 0


def whole_lines(path: Path, key: str, last: float = math.inf) -> WholeLines:
    """Measure the start of a log, as far as its records have a `key` of at most `last`.

    Torn lines after those are left out. A log that cannot be added to from there is refused.
    """
    kept = WholeLines()
    if not path.exists():
        return kept
    with opened(path, MAX_LOG_BYTES) as file:
        start = file.peek(4)[:4]
        # A crash can leave zeros, which only look like another encoding.
        if start.strip(b"\0") and not json.detect_encoding(start).startswith("utf-8"):
            raise Refused(f"{path} cannot be added to: save it as UTF-8")
        first_torn = None
        lines = iter(lambda: file.readline(MAX_DOCUMENT_BYTES), b"")
        for number, line in enumerate(lines, start=1):
            if not line.removeprefix(codecs.BOM_UTF8).strip():
                continue
            try:
                if json.loads(line)[key] > last:
                    break
            except (ValueError, LookupError, TypeError, RecursionError):
                first_torn = first_torn or number
                continue
            if first_torn:
                raise Refused(f"{path}, line {first_torn}, is damaged: correct it, or remove it")
            kept = WholeLines(file.tell(), kept.records + 1)
    return kept


def size_of(path: Path) -> int:
    """Return a file's size in bytes, or 0 if it does not exist."""
    return path.stat().st_size if path.exists() else 0


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        key, _ = counts.most_common(1)[0]
        raise ValueError(f"it has the key {key!r} twice in one place: drop one")
    return content
