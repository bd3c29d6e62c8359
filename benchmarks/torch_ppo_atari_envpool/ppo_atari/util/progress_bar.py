"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from datetime import timedelta
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ppo_atari.util.text import printable

_REDRAW_SECONDS = 0.25
_LINE_SECONDS = 2.0


class ProgressBar:
    """It draws only when told of progress: a thread that redraws would take time from the run."""

    def __init__(self, unit: str, total: int, stream: TextIO | None = None) -> None:
        self.total = total
        self._unit = unit
        self._stream = stream or sys.stdout
        self._first: tuple[int, float] | None = None
        self._next_show = 0.0
        self._bar: Progress | None = None
        console = Console(file=self._stream)
        if self._stream.isatty() and not console.is_dumb_terminal:
            self._bar = Progress(
                BarColumn(bar_width=20),
                TextColumn("{task.description}", markup=False),
                console=console,
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self._bar.add_task("starting", total=total)
            self._bar.start()

    def show(self, done: int, note: str, always: bool = False, is_warming_up: bool = False) -> None:
        """Show the progress, unless it was shown a moment ago and `always` is false.

        The time left is estimated from the pace since the warm-up ended.
        """
        now = time.perf_counter()
        if self._first is None or is_warming_up:
            self._first = (done, now)
        first_done, first_time = self._first
        if now < self._next_show and done < self.total and not always:
            return
        self._next_show = now + (_REDRAW_SECONDS if self._bar else _LINE_SECONDS)
        line = f"{self._unit} {done}/{self.total}: {printable(note)}"
        if first_done < done < self.total:
            seconds_each = (now - first_time) / (done - first_done)
            seconds_left = min(seconds_each * (self.total - done), 1e9)  # timedelta has a limit.
            line += f", {timedelta(seconds=round(seconds_left))} left"
        if self._bar:
            self._bar.update(self._task, completed=done, total=self.total, description=line)
            self._bar.refresh()
        else:
            print(line, file=self._stream, flush=True)

    def say(self, line: str, is_error: bool = False) -> None:
        """Print a line above the bar."""
        if self._bar:
            self._bar.console.out(printable(line), highlight=False)
        else:
            print(printable(line), file=sys.stderr if is_error else self._stream, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
