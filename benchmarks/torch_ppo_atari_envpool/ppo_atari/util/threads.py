"""Starting threads, with a message that says what to do if the system allows no more."""

import threading
from collections.abc import Callable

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
