"""Ranks that train one policy: what they add up, and how they agree to stop.

Ranks stop only at a vote on the host, so that all leave at the same collective and none is left
waiting in one. A vote blocks, so each also agrees how many collectives go ahead without one: as
many as fit in a second. Until the last of those, a rank that has had a signal keeps working.
"""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ppo_atari.errors import Interrupted, RunFailed
from ppo_atari.runtime.device import DeviceSpan, is_accelerator
from ppo_atari.runtime.stopping import StopRequest
from ppo_atari.runtime.wait_watch import WaitWatch

T = TypeVar("T")

_STOP_KEY = "ppo_atari/stop"
_POLL_SECONDS = 0.25
_SECONDS_BETWEEN_VOTES = 1.0
_MOST_UNVOTED = 100  # The host runs ahead of an accelerator, and so overestimates its pace.


class Ranks:
    """A process that trains alone. Engines call this, and so need not know about ranks."""

    count = 1

    def __init__(self, stop: StopRequest | None = None) -> None:
        self._stop = stop or StopRequest()

    def check(self) -> None:
        """Raise Interrupted if any rank has had a signal. Cheap, and safe from any thread."""
        self._stop.check()

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up a contiguous tensor over the ranks, in place."""
        return tensor

    def sum_gradient(self, parts: list[Tensor]) -> None:
        """Add up each part of an optimiser step's gradient over the ranks, in one message.

        The time from one such call to the next sets how often the ranks vote.
        """

    def gather(self, value: T) -> list[T]:
        """Return each rank's value, in the order of the ranks."""
        return [value]

    def from_first(self, value: T) -> T:
        """Return the first rank's value."""
        return value

    def take_seconds(self) -> float:
        """Return the time spent communicating since the last call, with waits for late ranks."""
        return 0.0


class RankGroup(Ranks):
    def __init__(
        self, stop: StopRequest, watch: WaitWatch, store: dist.Store, host_group: Any
    ) -> None:
        super().__init__(stop)
        self.count = dist.get_world_size()
        self.agreed_to_stop = False
        self._watch = watch
        self._store = store
        self._host_group = host_group
        self._next_poll = 0.0
        self._seconds = 0.0
        self._device_spans: list[DeviceSpan] = []
        self._unvoted = 0
        self._step_seconds = math.inf
        self._last_sum_ended = time.perf_counter()

    def check(self) -> None:
        self._watch.note_progress()
        if self._unvoted:  # The others may already be waiting for us in the next collective.
            return
        # A rollout has no collective, so news of a signal comes through the store.
        if time.monotonic() > self._next_poll:
            self._next_poll = time.monotonic() + _POLL_SECONDS
            with self._exchange():
                if self._store.check([_STOP_KEY]):
                    raise Interrupted(int(self._store.get(_STOP_KEY)))
        self._stop.check()

    def sum(self, tensor: Tensor) -> Tensor:
        on_device = is_accelerator(tensor.device)
        timer = self._timed_on(tensor.device) if on_device else self._timed()
        with self._exchange(), timer:
            if self._unvoted:
                self._unvoted -= 1
            else:
                self._unvoted = self._vote(self._stop.signal_number)
            dist.all_reduce(tensor, group=None if on_device else self._host_group)
        self._last_sum_ended = time.perf_counter()
        return tensor

    def sum_gradient(self, parts: list[Tensor]) -> None:
        step_started = self._last_sum_ended
        if len(parts) == 1:
            self.sum(parts[0])
        else:
            joined = self.sum(torch.cat([part.flatten() for part in parts]))
            totals = joined.split([part.numel() for part in parts])
            for part, total in zip(parts, totals, strict=True):
                part.copy_(total.view_as(part))
        self._step_seconds = self._last_sum_ended - step_started

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        with self._exchange(), self._timed():
            self._vote(self._stop.signal_number)
            self._unvoted = 0  # What comes next, such as a rollout, may be long.
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def from_first(self, value: T) -> T:
        values = [value]
        with self._exchange():
            self._vote(self._stop.signal_number)
            self._unvoted = 0
            dist.broadcast_object_list(values, src=0, group=self._host_group)
        return values[0]

    def take_seconds(self) -> float:
        seconds = self._seconds + sum(span.wait() for span in self._device_spans)
        self._seconds = 0.0
        self._device_spans = []
        return seconds

    def stop_all(self, signal_number: int) -> None:
        """Bring the other ranks to the vote, and cast ours."""
        try:
            with self._exchange():
                self._store.set(_STOP_KEY, str(signal_number))
                self._vote(signal_number)
        except (Interrupted, RuntimeError):  # They agreed, or are gone already.
            return

    def _vote(self, signal_number: int) -> int:
        """Raise Interrupted if any rank votes to stop. Return how many sums need no vote."""
        votes = torch.tensor([signal_number, self._step_seconds], dtype=torch.float64)
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=self._host_group)
        agreed, slowest_step = votes.tolist()
        if agreed:
            self.agreed_to_stop = True
            raise Interrupted(int(agreed))
        return min(int(_SECONDS_BETWEEN_VOTES / slowest_step), _MOST_UNVOTED)

    def _exchange(self) -> AbstractContextManager[None]:
        return exchange(self._stop, self._watch, "another rank, which is slow or has stopped")

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - started

    def _timed_on(self, device: torch.device) -> DeviceSpan:
        """The host runs ahead, so only the device's clock shows how long the device waited."""
        span = DeviceSpan(device)
        self._device_spans.append(span)
        return span


@contextmanager
def exchange(stop: StopRequest, watch: WaitWatch, waiting_for: str) -> Iterator[None]:
    """Watch a call that blocks on other ranks, and explain its failure."""
    try:
        with watch.waiting_for(waiting_for):
            yield
    except RuntimeError as error:
        if stop.signal_number:  # The others have had it too, and have gone.
            raise Interrupted(stop.signal_number) from error
        cause = str(error).strip().splitlines()[0]
        raise RunFailed(f"another rank has died or stopped answering: {cause}") from error
