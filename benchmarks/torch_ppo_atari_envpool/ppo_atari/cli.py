"""The `ppo-atari` command: picks a subcommand, and turns its errors into a line and a status."""

import difflib
import importlib
import logging
import signal
import sys
import traceback
from collections.abc import Callable, Sequence

from ppo_atari.errors import (
    ERROR_PREFIX,
    Interrupted,
    Refused,
    RunFailed,
    VerdictFailed,
    advice_on_pythonpath,
)
from ppo_atari.host.binding import unbound
from ppo_atari.util.streams import discard, guarded_console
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
# As module:function, under commands/. Any other command is `run` in the module of its own name.
_ENTRY_POINTS = {
    "prepare": "train:run_prepare",
    "eval": "train:run_eval",
    "fleet": "fleet.command:run",
    "accept": "accept:run",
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
    except Exception as error:
        advice = advice_on_pythonpath()
        if not (advice and _came_from_an_import(error)):
            raise
        return _fail(RunFailed(f"an import failed ({error}): {advice}"), RunFailed.exit_status)
    finally:
        logging.getLogger(__package__).removeHandler(handler)


def _came_from_an_import(error: Exception) -> bool:
    """A library that does not fit the others can raise any error while it is loaded."""
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, ImportError) or any(frame.name == "<module>" for frame in frames)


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
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        choices = ", ".join(close or COMMANDS)
        problem = f"{name!r} is not a command" if words else "a command is missing"
        raise Refused(f"{problem}: try {choices}")
    entry_point = _ENTRY_POINTS.get(name, f"{name}:run")
    module_name, function_name = entry_point.split(":")
    module = importlib.import_module(f"ppo_atari.commands.{module_name}")
    command = getattr(module, function_name)
    command(words[1:])


def _flush_or_discard() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        discard(sys.stdout)


def _fail(error: Exception, status: int) -> int:
    print(ERROR_PREFIX + printable(error), file=sys.stderr, flush=True)
    return status


class _Messages(logging.Handler):
    """Each of the package's log records becomes one line on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)
