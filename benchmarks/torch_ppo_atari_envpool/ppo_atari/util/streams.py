"""Standard streams whose trouble cannot end the work."""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO, cast


class _Forgiving:
    """This stream discards its output after an error, such as a closed pipe or a full disk."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, call: Callable[..., object], *arguments: object) -> None:
        try:
            call(*arguments)
        except BlockingIOError:  # The reader is only behind.
            pass
        except OSError:
            discard(self._stream)


def discard(stream: TextIO) -> None:
    """Send the stream to /dev/null, so that Python does not fail on it again at exit."""
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def guarded_console(output_is_only_progress: bool) -> Iterator[None]:
    """Keep a closed or broken standard stream from ending the command.

    An error on standard output is still raised if that output is the command's result.
    """
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:  # It was closed, and one of our files would get its number.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    out = sys.stdout or io.StringIO()
    errors = sys.stderr or io.StringIO()
    if isinstance(out, io.TextIOWrapper):
        with suppress(OSError):  # It flushes and seeks, either of which may be what is broken.
            out.reconfigure(errors="backslashreplace")
    forgiven: Any = _Forgiving(out) if output_is_only_progress else out
    with (
        contextlib.redirect_stdout(forgiven),
        contextlib.redirect_stderr(cast(TextIO, _Forgiving(errors))),
    ):
        yield
