"""Keeps milabench out of the way of the processes that it has started for us."""

from __future__ import annotations

import asyncio
import signal
import time
from typing import Any

PAUSE_SECONDS = 0.01


class ProcessMonitor:
    """This corrects two habits of milabench, for as long as our processes run.

    milabench polls them without a pause, which takes a whole core from the benchmark. So a callback
    sleeps in its event loop. milabench also puts off SIGINT and SIGTERM until the processes have
    ended. So those signals are passed on to them.
    """

    current: ProcessMonitor | None = None

    @classmethod
    def watch(cls, pack: Any, loop: asyncio.AbstractEventLoop) -> None:
        cls.current = cls.current or cls(loop)
        cls.current.packs.append(pack)

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.packs: list[Any] = []
        self._loop = loop
        self._handlers = {
            number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)
        }
        for number, handler in self._handlers.items():
            if callable(handler):
                signal.signal(number, self._pass_on)
        loop.call_soon(self._pause)

    def _running(self) -> list[Any]:
        running = []
        for pack in self.packs:
            running += [process for process in pack.processes if process.poll() is None]
        return running

    def _pause(self) -> None:
        if self._running():
            time.sleep(PAUSE_SECONDS)
            self._loop.call_soon(self._pause)
            return
        ProcessMonitor.current = None
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._pass_on:
                signal.signal(number, handler)

    def _pass_on(self, number: int, frame: Any) -> None:
        for process in self._running():
            process.send_signal(number)
        handler: Any = self._handlers[signal.Signals(number)]
        handler(number, frame)
