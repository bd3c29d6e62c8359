"""A clock that only its readings move, so that no outcome depends on the machine's pace.

The product measures and judges by `time.perf_counter`, which this replaces. It polls by
`time.monotonic`, and sizes the probe's kernels by timeit's clock. Those stay real.
"""

import itertools
import time
from timeit import default_timer as real

TICK = 1e-4


class Clock:
    def __init__(self, tick=TICK):
        self._tick, self._readings, self._skipped = tick, itertools.count(), 0.0

    def __call__(self):
        return next(self._readings) * self._tick + self._skipped

    def skip(self, seconds):
        self._skipped += seconds


def install(tick=TICK):
    time.perf_counter = Clock(tick)
    return time.perf_counter


def remove():
    time.perf_counter = real
