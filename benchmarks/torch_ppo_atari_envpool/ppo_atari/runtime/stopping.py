"""Reasons to stop, such as SIGINT and SIGTERM, which the work honours at its next safe point."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ppo_atari.errors import STOP_SIGNALS, Interrupted

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5

Check = Callable[[], None]
"""Raises if the work is to stop."""


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        self.has_handlers = False
        """Whether the signals are ours. Under the Python API they are the caller's."""
        self.before_forced_exit: Callable[[Interrupted], None] = lambda _: None
        """Saves what it can, from another thread, if the work is stuck and cannot."""
        self.watchers: list[Callable[[], None]] = []
        """Called twice a second while work goes on. One stops the work by raising."""
        self._next_watch = 0.0
        self._watching = threading.Lock()

    def check(self) -> None:
        """Raise if the work is to stop. This is cheap, and safe from any thread."""
        if self.signal_number:
            raise Interrupted(self.signal_number)
        if time.monotonic() > self._next_watch:
            with self._watching:
                for watch in self.watchers:
                    watch()
                self._next_watch = time.monotonic() + WATCH_SECONDS


@contextmanager
def stop_on_signals() -> Iterator[StopRequest]:
    """Inside this, a signal to stop is noted in the request instead of ending the process."""
    request = StopRequest()

    def note_first_signal(number: int, _frame: object) -> None:
        if not request.signal_number:
            request.signal_number = number

    previous = {}
    for number in STOP_SIGNALS:
        # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            previous[number] = signal.signal(number, note_first_signal)
    request.has_handlers = True
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
