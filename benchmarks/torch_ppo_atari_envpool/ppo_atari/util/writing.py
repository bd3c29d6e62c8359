"""Writing files so that a kill or a full disk leaves nothing that cannot be read."""

import contextlib
import errno
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any


class WriteFailed(OSError):
    """One of our own files could not be written, as opposed to an OSError in a caller's code."""

    def __str__(self) -> str:
        return f"{self.filename} cannot be written: {self.strerror}"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn any OSError in the block into a WriteFailed that names this file."""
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


def write_whole(
    path: Path, content: bytes | memoryview, durable: bool = True, mode: int | None = None
) -> None:
    """Replace the file at once, or not at all."""
    draft = path.with_name(f".{path.name}.new")
    with writing(path), ExitStack() as on_failure:
        on_failure.callback(draft.unlink, missing_ok=True)
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            if mode is not None:
                draft.chmod(mode)
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        draft.replace(path)
        on_failure.pop_all()


def is_open_as(path: Path, descriptor: int) -> bool:
    """Tell whether the path still leads to the file or folder that the descriptor has open."""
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
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # Others mean it cannot reserve.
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
