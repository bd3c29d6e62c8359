"""Starting threads, and sharing a process-wide setting among them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from ppo_atari.errors import RunFailed

NO_THREAD = (
    "a thread could not be started: lower --cpus, or raise the limit on processes or memory "
    "(ulimit -u and -v, or the container's)"
)


def start_thread(target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise RunFailed(NO_THREAD) from error
    return thread


def check_threads_can_start(count: int) -> None:
    """Raise RunFailed unless so many threads can run at once."""
    release = threading.Event()
    started = []
    try:
        for _ in range(count):
            started.append(start_thread(release.wait))
    finally:
        release.set()
        for thread in started:
            thread.join()


class SharedContext:
    """The first of the calls that overlap enters the context, and the last one leaves it."""

    def __init__(self, make: Callable[[], AbstractContextManager[object]]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._users, self._stack = 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._make())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stack.close()
