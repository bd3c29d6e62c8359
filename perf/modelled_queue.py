"""A GPU's queue of launches for the update, whose kernels take a given time and no CPU.

The actor's kernels stay free, and never wait for these.
"""

import time
from collections import deque

MOST_LAUNCHES = 1024  # With more in the queue, CUDA blocks the host.


class Queue:
    def __init__(self) -> None:
        self.free_at = 0.0
        self._ends: deque[float] = deque(maxlen=MOST_LAUNCHES)

    def launch(self, count: int, seconds: float) -> None:
        """So many equal kernels. It returns when the last of them has found room."""
        start = max(self.free_at, time.perf_counter())
        self._ends.extend(start + seconds * (index + 1) / count for index in range(count - 1))
        if len(self._ends) == MOST_LAUNCHES:
            sleep_until(self._ends[0])
        self.free_at = start + seconds
        self._ends.append(self.free_at)


class Span:
    """In place of a DeviceSpan on the learner's stream."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def __enter__(self) -> None:
        self._start = max(self._queue.free_at, time.perf_counter())

    def __exit__(self, *_: object) -> None:
        self._end = max(self._queue.free_at, self._start)

    def is_over(self) -> bool:
        return time.perf_counter() >= self._end

    def wait(self) -> float:
        sleep_until(self._end)
        return self._end - self._start


def sleep_until(moment: float) -> None:
    left = moment - time.perf_counter()
    if left > 0:
        time.sleep(left)
