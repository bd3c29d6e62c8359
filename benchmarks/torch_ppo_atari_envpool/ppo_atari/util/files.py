"""Reading and writing files. Each fault names the file, and a kill leaves nothing unreadable."""

import codecs
import contextlib
import errno
import fcntl
import io
import json
import logging
import math
import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from ppo_atari.errors import Refused, RunFailed
from ppo_atari.util.records import parsed

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_DOCUMENT_BYTES = 4_000_000  # Also for each line of a log.
MAX_LOG_BYTES = 2_000_000_000


def check_version(found: Any, known: int, where: object) -> None:
    if parsed(found, int, where, "the format version") > known:
        raise Refused(
            f"{where} has format {found}, which is newer than this release's {known}: "
            "upgrade ppo-atari"
        )


def read_record(path: Path, record: type[T], known_schema: int) -> T:
    """From a JSON file whose key `schema` gives its format."""
    content = read_json(path)
    check_version(parsed(content, dict, path).get("schema"), known_schema, path)
    return parsed(content, record, path)


@contextmanager
def opened(path: Path, limit: int) -> Iterator[io.BufferedReader]:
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
    """Each line's place, for messages, and its value. A cut last line is skipped."""
    with opened(path, MAX_LOG_BYTES) as raw:
        file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="replace")
        lines = iter(lambda: file.readline(MAX_DOCUMENT_BYTES), "")
        for number, line in enumerate(lines, start=1):
            where = f"{path}, line {number},"
            if len(line) == MAX_DOCUMENT_BYTES:
                raise Refused(f"{where} is longer than the limit of {MAX_DOCUMENT_BYTES:,} bytes")
            try:
                if line.strip():
                    yield where, json.loads(line)
            except (ValueError, RecursionError) as error:
                if file.read(1):
                    raise Refused(f"{where} is not JSON: {error}") from None
                log.warning("%s is cut short, and is skipped", where)


class WholeLines(NamedTuple):
    size: int = 0
    """In bytes, from the start of the file."""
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
    """Return a file's bytes, or 0 if there is none."""
    return path.stat().st_size if path.exists() else 0


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {key!r} twice in one place: drop one")
    return content


# Writing files so that a kill or a full disk leaves nothing that cannot be read.


class WriteFailed(OSError):
    """Tells our own files' errors from those of a caller's code."""

    def __str__(self) -> str:
        return f"{self.filename} cannot be written: {self.strerror}"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteFailed(error.errno, error.strerror, str(path)) from None


def json_text(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, allow_nan=False, indent=indent)


def json_bytes(value: Any) -> bytes:
    return (json_text(value, indent=2) + "\n").encode()


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    write_whole(path, json_bytes(value), durable)


def json_lines(*values: Any) -> bytes:
    return "".join(json_text(value) + "\n" for value in values).encode()


def write_whole(path: Path, content: bytes | memoryview, durable: bool = True) -> None:
    """Replace the file at once, or not at all."""
    draft = path.with_name(f".{path.name}.new")
    with writing(path), ExitStack() as on_failure:
        on_failure.callback(draft.unlink, missing_ok=True)
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        draft.replace(path)
        on_failure.pop_all()


def is_open_as(path: Path, descriptor: int) -> bool:
    """False once the file or folder has been removed, moved or replaced."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False


def reserve_room(folder: Path, size: int) -> IO[bytes]:
    """Take so many bytes of the folder's disk, until the nameless file that is returned is closed.

    Unlike the disk's count of free bytes, this also meets a quota.
    """
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile(dir=folder))
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # Any other says only that it can't.
                raise
        on_failure.pop_all()
    return file


class Log:
    """A file that grows by whole records, after the first `keep` bytes of what it held."""

    def __init__(self, path: Path, keep: int = 0) -> None:
        self.path = path
        self._file = path.open("a+b", buffering=0)
        self.size = self._file.tell()
        if keep < self.size:
            self.cut_to(keep)
        if self.size and os.pread(self._file.fileno(), 1, self.size - 1) != b"\n":
            self.append(b"\n")

    def append(self, records: bytes) -> None:
        if not records:
            return
        try:
            left = records
            while left:
                left = left[self._file.write(left) :]
        except OSError as error:
            with contextlib.suppress(OSError):
                self.cut_to(self.size)
            raise WriteFailed(error.errno, error.strerror, str(self.path)) from None
        self.size = self._file.tell()

    def cut_to(self, size: int) -> None:
        self._file.truncate(size)
        self.size = size

    def was_added_to(self) -> bool:
        """Tell whether another process has appended to this file since this one last did."""
        # Opening it again makes a network file system ask its server for the size.
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            now = os.fstat(file.fileno())
            return os.path.samestat(now, os.fstat(self._file.fileno())) and now.st_size > self.size
        return False

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())

    def is_at_its_path(self) -> bool:
        return is_open_as(self.path, self._file.fileno())

    def was_replaced(self) -> bool:
        return self.path.exists() and not self.is_at_its_path()

    def close(self) -> None:
        self._file.close()


# Where the pack's files are, and where new output goes.


_PACKAGE = Path(__file__).resolve().parents[1]

# A wheel carries the pack's files inside the package; a checkout has them beside it.
PACK = _PACKAGE / "pack" if (_PACKAGE / "pack" / "main.py").exists() else _PACKAGE.parent


def default_parent(name: str) -> Path:
    """./NAME, except from inside the pack, whose source is kept free of output."""
    here = Path.cwd()
    if here.is_relative_to(PACK):
        here = PACK.parents[1] if PACK.parent.name == "benchmarks" else PACK.parent
    return here / name


def new_folder(parent: Path, label: str, flag: str) -> Path:
    """Make a folder that no other process has, named after the label and the time."""
    make_folder(parent, flag)
    stem = re.sub(r"[^\w.-]+", "_", label)[:50] + time.strftime(".%Y-%m-%d_%H-%M-%S")
    for attempt in count(1):
        folder = parent / (stem if attempt == 1 else f"{stem}.{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        except OSError as error:
            raise unwritable(flag, folder, error) from None
        break
    return folder


def make_folder(folder: Path, flag: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(flag, folder, error) from None


def check_writable(file: Path, flag: str) -> None:
    """Refuse now what could not be written later. Nothing is created."""
    try:
        nearest = next(folder for folder in file.absolute().parents if folder.exists())
        with tempfile.TemporaryFile(dir=nearest):
            pass
    except OSError as error:
        raise unwritable(flag, file, error) from None


def unwritable(flag: str, path: Path, error: OSError) -> Refused:
    return Refused(f"{flag} {path} cannot be written ({error.strerror}): choose another place")


# A folder that one process has to itself.


class FolderInUse(Refused):
    pass


class LockedFolder:
    """Its writes go to this very folder, and never to another that has taken its path."""

    def __init__(self, path: Path, flag: str) -> None:
        self.path = path
        make_folder(path, flag)
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise unwritable(flag, path, error) from None
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise FolderInUse(
                f"{flag} {path} is in use by a running process: wait for it, or choose another"
            ) from None
        except OSError:
            pass  # Some cluster file systems have no locks.

    def write(self, name: str, content: bytes | memoryview, durable: bool = True) -> None:
        with writing(self.path / name):
            write_whole(Path(f"/proc/self/fd/{self._descriptor}", name), content, durable)

    def is_at_its_path(self) -> bool:
        return is_open_as(self.path, self._descriptor)

    def verify(self, logs: Iterable[Log] = ()) -> None:
        """Raises if the folder, or one of these logs in it, is no longer at its path."""
        gone = [log.path for log in logs if not log.is_at_its_path()]
        if not self.is_at_its_path():
            gone.insert(0, self.path)
        if gone:
            raise RunFailed(f"{gone[0]} was removed or moved while this run was writing to it")

    def close(self) -> None:
        os.close(self._descriptor)
