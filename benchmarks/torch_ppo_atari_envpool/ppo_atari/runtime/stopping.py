"""Reasons to stop, such as SIGINT and SIGTERM, which the work honours at its next safe point."""

import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from ppo_atari.errors import ERROR_PREFIX, STOP_SIGNALS, Interrupted
from ppo_atari.util.threads import start_thread

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5

Check = Callable[[], None]
"""Raises if the work is to stop."""


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        self.has_handlers = False
        """Whether the signals are ours. Under the Python API they are the caller's."""
        self.last_words: Callable[[Interrupted], None] = lambda _: None
        """Saves what it can, from another thread, if the work is stuck and cannot."""
        self.watchers: list[Callable[[], None]] = []
        """Called twice a second while work goes on. One stops the work by raising."""
        self._next_watch = 0.0
        self._watching = threading.Lock()

    def check(self) -> None:
        """Cheap, and safe from any thread."""
        if self.signal_number:
            raise Interrupted(self.signal_number)
        if time.monotonic() > self._next_watch:
            with self._watching:
                for watch in self.watchers:
                    watch()
                self._next_watch = time.monotonic() + WATCH_SECONDS


@contextmanager
def stop_on_signals() -> Iterator[StopRequest]:
    request = StopRequest()

    def note(number: int, _frame: object) -> None:
        request.signal_number = request.signal_number or number

    # One that is ignored, as SIGHUP is under nohup, stays so.
    heeded = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, note) for number in heeded}
    request.has_handlers = True
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


# A thread that speaks, and acts, for a rank that is blocked on the others.
#
# A collective, a rendezvous and a device that waits for one all block inside C++, where no signal
# handler runs.


PATIENCE_SECONDS = 2.5
_POLL_SECONDS = 0.1
_SECONDS_BETWEEN_NOTICES = 60


class WaitWatch:
    def __init__(self, stop: StopRequest) -> None:
        self._stop = stop
        self._waiting_for: str | None = None
        self._last_progress = time.perf_counter()

    def note_progress(self) -> None:
        self._last_progress = time.perf_counter()

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        self.note_progress()
        self._waiting_for = what
        try:
            yield
        finally:
            self._waiting_for = None
            self.note_progress()

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            signals, sender = map(stack.enter_context, socket.socketpair())
            if self._stop.has_handlers:
                sender.setblocking(False)
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno()))
            stack.callback(start_thread(partial(self._watch, signals)).join)
            stack.callback(sender.shutdown, socket.SHUT_WR)
            yield

    def _watch(self, signals: socket.socket) -> None:
        interruption, signalled, next_notice = None, 0.0, 0.0
        while True:
            if select.select([signals], [], [], _POLL_SECONDS)[0]:
                if not (received := signals.recv(1)):
                    return
                if interruption is None and received[0] in STOP_SIGNALS:
                    interruption, signalled = Interrupted(received[0]), time.perf_counter()
            now, what = time.perf_counter(), self._waiting_for
            if now < self._last_progress + PATIENCE_SECONDS:
                continue
            if what and now > next_notice:
                log.info("Waiting for %s", what)
                next_notice = now + _SECONDS_BETWEEN_NOTICES
            if interruption and now > signalled + PATIENCE_SECONDS:
                self._give_up(interruption, what)

    def _give_up(self, interruption: Interrupted, what: str | None) -> None:
        try:
            self._stop.last_words(interruption)
            cause = f", while waiting for {what}" if what else ""
            print(f"{ERROR_PREFIX}{interruption}{cause}", file=sys.stderr, flush=True)
        finally:
            os._exit(interruption.exit_status)
