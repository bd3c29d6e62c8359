"""The ways in which a command ends badly, each with its exit status."""

import os
import signal
from pathlib import Path

ERROR_PREFIX = "error: "  # Starts the one line that tells of such an ending.
# What terminals and schedulers send to end a job, or to warn that its time is nearly up.
STOP_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
    signal.SIGALRM,
)


class Refused(ValueError):
    """Input that cannot work. The message names the flag or file, the value, and what to do."""

    exit_status = 2


class RunFailed(RuntimeError):
    """A run that started and cannot give a true result."""

    exit_status = 1


class Diverged(RunFailed):
    """The weights can no longer be trusted, so no checkpoint is taken of them."""


class StopTraining(Exception):
    """Raise this from `on_iteration` to end the run well after that iteration, on all ranks."""


class Interrupted(Exception):
    """One of STOP_SIGNALS reached this process or one of its ranks."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"interrupted by {signal.Signals(signal_number).name}")
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number


class VerdictFailed(RunFailed):
    """A verdict was a failure. The command has already printed why, so no error line follows."""


def is_an_interruption(error: BaseException) -> bool:
    return isinstance(error, Interrupted | KeyboardInterrupt | SystemExit)


def advice_on_pythonpath() -> str | None:
    """Return what to say of a failed import, if PYTHONPATH may have put other packages first."""
    package_parent = Path(__file__).resolve().parents[1]
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    others = [folder for folder in folders if Path(folder).resolve() != package_parent]
    if not others:
        return None
    return f"PYTHONPATH puts {os.pathsep.join(others)} before the installed packages: unset it"
