"""Ranks that train one policy: what they add up, and how they agree to stop.

Every collective is preceded by a vote on the host. A rank that has had a signal votes to stop
instead of going on, so all ranks leave at the same collective and none is left waiting in one.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .device import is_accelerator
from .errors import Interrupted, Refused, RunFailed
from .launch import Launch
from .signals import StopRequest

T = TypeVar("T")

_STOP_KEY = "ppo_atari/stop"
_POLL_SECONDS = 0.25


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

    def sum_each(self, tensors: list[Tensor]) -> None:
        """As `sum` for each tensor, in one message."""

    def gather(self, value: T) -> list[T]:
        """Each rank's value, in the order of the ranks."""
        return [value]

    def take_seconds(self) -> float:
        """Time spent communicating since the last call. The device must be synchronised."""
        return 0.0


class _Group(Ranks):
    def __init__(self, stop: StopRequest, store: dist.Store, host_group: Any) -> None:
        super().__init__(stop)
        self.count = dist.get_world_size()
        self.agreed_to_stop = False
        self._store = store
        self._host_group = host_group
        self._next_poll = 0.0
        self._seconds = 0.0
        self._device_spans: list[tuple[torch.Event, torch.Event]] = []

    def check(self) -> None:
        # A rollout has no collective, so news of a signal comes through the store.
        if time.monotonic() > self._next_poll:
            self._next_poll = time.monotonic() + _POLL_SECONDS
            with _peer_errors():
                if self._store.check([_STOP_KEY]):
                    raise Interrupted(int(self._store.get(_STOP_KEY)))
        self._stop.check()

    def sum(self, tensor: Tensor) -> Tensor:
        if not is_accelerator(tensor.device):
            with self._host_collective():
                dist.all_reduce(tensor, group=self._host_group)
            return tensor
        # The host runs ahead of the device, so only the device's own clock can time this.
        start, end = (torch.Event(tensor.device, enable_timing=True) for _ in range(2))
        with _peer_errors():
            self._vote(self._stop.signal_number)
            start.record()
            dist.all_reduce(tensor)
            end.record()
        self._device_spans.append((start, end))
        return tensor

    def sum_each(self, tensors: list[Tensor]) -> None:
        joined = self.sum(torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, part in zip(tensors, joined.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        with self._host_collective():
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def take_seconds(self) -> float:
        on_device = [start.elapsed_time(end) / 1000 for start, end in self._device_spans]
        seconds, self._seconds, self._device_spans = self._seconds, 0.0, []
        return seconds + sum(on_device)

    def stop_all(self, signal_number: int) -> None:
        """Bring the other ranks to the vote, and cast ours."""
        try:
            self._store.set(_STOP_KEY, str(signal_number))
            self._vote(signal_number)
        except (Interrupted, RuntimeError):  # They agreed, or are gone already.
            return

    def _vote(self, signal_number: int) -> None:
        votes = torch.tensor([signal_number])
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=self._host_group)
        if agreed := int(votes):
            self.agreed_to_stop = True
            raise Interrupted(agreed)

    @contextmanager
    def _host_collective(self) -> Iterator[None]:
        started = time.perf_counter()
        with _peer_errors():
            self._vote(self._stop.signal_number)
            yield
        self._seconds += time.perf_counter() - started


@contextmanager
def join(
    launch: Launch, device: torch.device, stop: StopRequest, timeout_seconds: float
) -> Iterator[Ranks]:
    if launch.world_size == 1:
        yield Ranks(stop)
        return
    if dist.is_initialized():
        raise Refused("torch.distributed is already set up: leave init_process_group to ppo_atari")
    timeout = timedelta(seconds=timeout_seconds)
    try:
        with _peer_errors():
            store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    except ValueError as error:
        raise Refused(f"WORLD_SIZE={launch.world_size}: start with torchrun ({error})") from None
    with _peer_errors():
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timeout
        )
        host_group = None if backend == "gloo" else dist.new_group(backend="gloo", timeout=timeout)
    group = _Group(stop, store, host_group)
    try:
        yield group
    except Interrupted as interruption:
        if not group.agreed_to_stop:
            group.stop_all(interruption.signal_number)
        raise
    finally:
        dist.destroy_process_group()


@contextmanager
def _peer_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        raise RunFailed(f"another rank has died or stopped answering: {cause}") from error
