"""The `ppo-atari` command: picks a subcommand, and turns its errors into a line and a status."""

import contextlib
import difflib
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO, cast

from ppo_atari.errors import ERROR_PREFIX, Interrupted, Refused, RunFailed, VerdictFailed
from ppo_atari.host.cpus import unbound
from ppo_atari.util.text import printable, table
from ppo_atari.version import __version__

COMMANDS = {
    "train": "one training process",
    "bench": "the benchmark through voir alone, into a run folder in milabench's format",
    "report": "a run's rate, what limited it, and whether it is valid",
    "compare": "which machine is fastest, for the money and for the power?",
    "accept": "run on every node through Slurm, and judge them as fleet does",
    "fleet": "which nodes and GPUs of a cluster pass?",
    "sweep": "the rate across env counts and CPU budgets",
    "eval": "scores of a saved policy, and a video",
    "scores": "game scores over seeds and games",
    "prepare": "check that a run with these flags can work here",
}
_ELSEWHERE = {
    "prepare": "train:run_prepare",
    "eval": "train:run_eval",
    "fleet": "fleet.command:run",
    "accept": "fleet.accept:run",
    "sweep": "sweep.command:run",
}
_TRAINING_COMMANDS = ("train", "bench", "sweep")


Command = Callable[[Sequence[str]], None]


def main(words: Sequence[str] | None = None) -> None:
    sys.exit(run(sys.argv[1:] if words is None else words))


def run(words: Sequence[str]) -> int:
    """Run the subcommand that the words name, and return its exit status."""
    trains = bool(words) and words[0] in _TRAINING_COMMANDS
    with guarded_console(output_is_only_progress=trains), unbound():
        return _exit_status_of(_dispatch, words)


def run_script(command: Command, words: Sequence[str]) -> None:
    """Run main.py as a subcommand is run: an error becomes one line and an exit status."""
    with guarded_console(output_is_only_progress=True), unbound():
        status = _exit_status_of(command, words)
    if status:  # voir logs even exit(0) as an error.
        sys.exit(status)


def _exit_status_of(command: Command, words: Sequence[str]) -> int:
    handler = _Messages()
    logging.getLogger(__package__).setLevel(logging.INFO)
    logging.getLogger(__package__).addHandler(handler)
    try:
        command(words)
        sys.stdout.flush()
        return 0
    except VerdictFailed as error:
        _flush_or_discard()
        return error.exit_status
    except (Refused, RunFailed, Interrupted) as error:
        return _fail(error, error.exit_status)
    except KeyboardInterrupt:
        return _fail(Interrupted(signal.SIGINT), 128 + signal.SIGINT)
    except BrokenPipeError:
        _flush_or_discard()
        return RunFailed.exit_status
    except OSError as error:
        _flush_or_discard()
        return _fail(error, RunFailed.exit_status)
    finally:
        logging.getLogger(__package__).removeHandler(handler)


def _dispatch(words: Sequence[str]) -> None:
    name = words[0] if words else ""
    if name in ("--help", "-h"):
        print("usage: ppo-atari COMMAND [--help] [flags]\n")
        print(table(list(COMMANDS.items()), left=2))
        return
    if name == "--version":
        print(__version__)
        return
    if name not in COMMANDS:
        choices = ", ".join(difflib.get_close_matches(name, COMMANDS, n=1) or COMMANDS)
        problem = f"{name!r} is not a command" if words else "a command is missing"
        raise Refused(f"{problem}: try {choices}")
    module, _, function = _ELSEWHERE.get(name, f"{name}:run").partition(":")
    getattr(importlib.import_module(f"ppo_atari.commands.{module}"), function)(words[1:])


def _flush_or_discard() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        discard(sys.stdout)


def _fail(error: Exception, status: int) -> int:
    print(ERROR_PREFIX + printable(error), file=sys.stderr, flush=True)
    return status


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


# Standard streams whose trouble cannot end the work.


class _Forgiving:
    """After an error, such as a closed pipe or a full disk, its output is thrown away."""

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
    """Sends it to /dev/null, so that Python does not fail on it again at exit."""
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def guarded_console(output_is_only_progress: bool) -> Iterator[None]:
    """Trouble with standard output stays an error where that output is the command's result."""
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:  # It was closed, and one of our files would get its number.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    out, errors = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()
    if isinstance(out, io.TextIOWrapper):
        with suppress(OSError):  # It flushes and seeks, either of which may be what is broken.
            out.reconfigure(errors="backslashreplace")
    forgiven: Any = _Forgiving(out) if output_is_only_progress else out
    with (
        contextlib.redirect_stdout(forgiven),
        contextlib.redirect_stderr(cast(TextIO, _Forgiving(errors))),
    ):
        yield
