"""A few threads that each attend to a pool, or run whole passes of the network on their rows.

On a CPU the network's layers are too small for one OpenMP team: its threads meet after every kernel
and spin while they wait, which also ruins the rate beside any other busy process. Workers meet a
few times a minibatch, and sleep while they wait. torch's kernels and envpool release the GIL.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from ppo_atari.errors import RunFailed
from ppo_atari.util.threads import start_thread

T = TypeVar("T")


class Workers:
    """The calling thread is worker 0."""

    def __init__(self, count: int) -> None:
        self._queues: list[tuple[SimpleQueue[Any], SimpleQueue[Any]]] = [
            (SimpleQueue(), SimpleQueue()) for _ in range(count - 1)
        ]
        self._threads: list[threading.Thread] = []
        try:
            for inbox, outbox in self._queues:
                serve = partial(_serve, inbox, outbox, torch.get_num_threads())
                self._threads.append(start_thread(serve))
        except RunFailed:
            self.close()
            raise

    def run(self, work: Callable[[int], T], count: int) -> list[T]:
        """Call `work(worker)` on the first `count` workers at once, and return their results.

        An error is raised only when all of them are done.
        """
        others = self._queues[: count - 1]
        for worker, (inbox, _) in enumerate(others, start=1):
            inbox.put((work, worker))
        try:
            first = work(0)
        finally:
            answers = [outbox.get() for _, outbox in others]
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return [first, *answers]

    def close(self) -> None:
        for inbox, _ in self._queues:
            inbox.put(None)
        for thread in self._threads:
            thread.join()


def _serve(inbox: SimpleQueue[Any], outbox: SimpleQueue[Any], kernel_threads: int) -> None:
    torch.set_num_threads(kernel_threads)
    cpus = os.sched_getaffinity(0)
    while True:
        task = inbox.get()
        if task is None:
            return
        work, worker = task
        try:
            with torch.no_grad():
                outbox.put(work(worker))
        except Exception as error:
            outbox.put(error)
        os.sched_setaffinity(0, cpus)  # An OpenMP that binds does so at a thread's first kernel.


def even_slices(items: int, parts: int) -> list[slice]:
    """Divide the items into consecutive slices, whose lengths differ by at most one."""
    bounds = [items * part // parts for part in range(parts + 1)]
    return [slice(start, stop) for start, stop in pairwise(bounds)]
