"""A thread that speaks, and acts, for a rank that is blocked on the others.

A collective, a rendezvous and a device that waits for one all block inside C++, where no signal
handler runs.
"""

import logging
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from ppo_atari.errors import ERROR_PREFIX, STOP_SIGNALS, Interrupted
from ppo_atari.runtime.stopping import StopRequest
from ppo_atari.util.threads import start_thread

log = logging.getLogger(__name__)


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
        """Run the thread. It hears of signals through a socket, and ends when that is shut."""
        receiver, sender = socket.socketpair()
        with receiver, sender, ExitStack() as stack:
            if self._stop.has_handlers:
                sender.setblocking(False)
                previous_fd = signal.set_wakeup_fd(sender.fileno())
                stack.callback(signal.set_wakeup_fd, previous_fd)
            thread = start_thread(partial(self._watch, receiver))
            stack.callback(thread.join)
            stack.callback(sender.shutdown, socket.SHUT_WR)
            yield

    def _watch(self, signals: socket.socket) -> None:
        interruption = None
        signalled_at = 0.0
        next_notice = 0.0
        while True:
            readable, _, _ = select.select([signals], [], [], _POLL_SECONDS)
            if readable:
                received = signals.recv(1)
                if not received:
                    return
                signal_number = received[0]
                if interruption is None and signal_number in STOP_SIGNALS:
                    interruption = Interrupted(signal_number)
                    signalled_at = time.perf_counter()
            now = time.perf_counter()
            what = self._waiting_for
            if now < self._last_progress + PATIENCE_SECONDS:
                continue
            if what and now > next_notice:
                log.info("Waiting for %s", what)
                next_notice = now + _SECONDS_BETWEEN_NOTICES
            if interruption and now > signalled_at + PATIENCE_SECONDS:
                self._give_up(interruption, what)

    def _give_up(self, interruption: Interrupted, what: str | None) -> None:
        try:
            self._stop.before_forced_exit(interruption)
            cause = f", while waiting for {what}" if what else ""
            print(f"{ERROR_PREFIX}{interruption}{cause}", file=sys.stderr, flush=True)
        finally:
            os._exit(interruption.exit_status)
