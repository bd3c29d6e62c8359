"""Reading files that may be cut, foreign or huge. Each fault is a refusal that names the file."""

import json
import logging
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from .errors import Refused

log = logging.getLogger(__name__)

MAX_DOCUMENT_BYTES = 4_000_000  # Also for each line of a log.
MAX_LOG_BYTES = 2_000_000_000
MAX_NESTING = 50
MAX_NUMBER = 1e100  # Leaves room to square and to add.


@dataclass(frozen=True)
class Maybe:
    """In a shape: a value that may be missing or null."""

    shape: Any


def check(value: Any, shape: Any, where: object, name: str = "its content") -> None:
    """A shape is a type, `[shape]`, `{key: shape}` or `{str: shape}`. float admits int."""
    if isinstance(shape, Maybe):
        if value is not None:
            check(value, shape.shape, where, name)
    elif not _is_kind(value, shape):
        found = "missing" if value is None else f"not valid ({reprlib.repr(value)})"
        raise Refused(f"{where} is damaged or from another program: {name} is {found}")
    elif isinstance(shape, list):
        for item in value:
            check(item, shape[0], where, name)
    elif isinstance(shape, dict):
        for key in value if str in shape else shape:
            check(value.get(key), shape.get(key, shape.get(str)), where, repr(key))


def check_version(found: Any, known: int, where: object) -> None:
    check(found, int, where, "the format version")
    if found > known:
        raise Refused(
            f"{where} has format {found}, which is newer than this release's {known}: "
            "upgrade ppo-atari"
        )


def _is_kind(value: Any, shape: Any) -> bool:
    if shape in (int, float):
        is_number = isinstance(value, int | shape) and not isinstance(value, bool)
        return is_number and abs(value) <= MAX_NUMBER
    return isinstance(value, type(shape) if isinstance(shape, list | dict) else shape)


@contextmanager
def opened(path: Path, limit: int) -> Iterator[BinaryIO]:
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
        return _parse(content)
    except ValueError as error:
        raise Refused(f"{path} is cut short or is not JSON: {error}") from None


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's place, for messages, and its value. A cut last line is skipped."""
    with opened(path, MAX_LOG_BYTES) as file:
        lines = iter(lambda: file.readline(MAX_DOCUMENT_BYTES), b"")
        for number, line in enumerate(lines, start=1):
            where = f"{path}, line {number},"
            if len(line) == MAX_DOCUMENT_BYTES:
                raise Refused(f"{where} is longer than the limit of {MAX_DOCUMENT_BYTES:,} bytes")
            try:
                if line.strip():
                    yield where, _parse(line)
            except ValueError as error:
                if file.read(1):
                    raise Refused(f"{where} is not JSON: {error}") from None
                log.warning("%s is cut short, and is skipped", where)


def _parse(content: bytes) -> Any:
    try:
        value = json.loads(content)
        if content.count(b"[") + content.count(b"{") > MAX_NESTING:
            _check_nesting(value, MAX_NESTING)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep") from None
    return value


def _check_nesting(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if levels == 0:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, levels - 1)
