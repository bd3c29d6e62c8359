"""Ranks that train one policy: what they add up, and how they agree to stop.

Ranks stop only at a vote on the host, so that all leave at the same collective and none is left
waiting in one. A vote blocks, so each also agrees how many collectives go ahead without one: as
many as fit in a second. Until the last of those, a rank that has had a signal keeps working.
"""

import ipaddress
import math
import os
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from ppo_atari.errors import Interrupted, Refused, RunFailed
from ppo_atari.runtime.device import DeviceSpan, identity, is_accelerator, name_of
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.runtime.stopping import PATIENCE_SECONDS, StopRequest, WaitWatch
from ppo_atari.util.threads import start_thread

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
        """As `sum` for each part of an optimiser step's gradient, in one message.

        The time from one such call to the next sets how often the ranks vote.
        """

    def gather(self, value: T) -> list[T]:
        """Each rank's value, in the order of the ranks."""
        return [value]

    def from_first(self, value: T) -> T:
        """The first rank's value."""
        return value

    def take_seconds(self) -> float:
        """Time spent communicating since the last call, the wait for late ranks included."""
        return 0.0


class RankGroup(Ranks):
    def __init__(
        self, stop: StopRequest, watch: WaitWatch, store: dist.Store, host_group: Any
    ) -> None:
        super().__init__(stop)
        self.count = dist.get_world_size()
        self.agreed_to_stop = False
        self._watch, self._store = watch, store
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
        with self._exchange(), self._timed_on(tensor.device) if on_device else self._timed():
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
            for part, total in zip(parts, joined.split([p.numel() for p in parts]), strict=True):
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
        self._seconds, self._device_spans = 0.0, []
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
        """Raises Interrupted if any rank votes to stop. Returns how many sums need no vote."""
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
        self._device_spans.append(DeviceSpan(device))
        return self._device_spans[-1]


@contextmanager
def exchange(stop: StopRequest, watch: WaitWatch, waiting_for: str) -> Iterator[None]:
    """Around a call that blocks on other ranks."""
    try:
        with watch.waiting_for(waiting_for):
            yield
    except RuntimeError as error:
        if stop.signal_number:  # The others have had it too, and have gone.
            raise Interrupted(stop.signal_number) from error
        cause = str(error).strip().splitlines()[0]
        raise RunFailed(f"another rank has died or stopped answering: {cause}") from error


# How the ranks find each other, and how they part.


@contextmanager
def join_ranks(
    launcher: LauncherInfo, device: torch.device, stop: StopRequest, timeout_seconds: float
) -> Iterator[Ranks]:
    if launcher.world_size == 1:
        yield Ranks(stop)
        return
    if dist.is_initialized():
        raise Refused("torch.distributed is already set up: leave init_process_group to ppo_atari")
    watch = WaitWatch(stop)
    with watch.running(), only_loopback() if launcher.is_on_one_node else nullcontext():
        group = _meet(launcher, device, stop, watch, timedelta(seconds=timeout_seconds))
        try:
            _refuse_a_shared_accelerator(group, device)
            yield group
        except Interrupted as interruption:
            if not group.agreed_to_stop:
                group.stop_all(interruption.signal_number)
            dist.destroy_process_group()
            raise
        except BaseException:
            # With NCCL this is a collective, which a rank that fails alone would wait in for ever.
            start_thread(dist.destroy_process_group).join(PATIENCE_SECONDS)
            raise
        dist.destroy_process_group()


def _meet(
    launcher: LauncherInfo,
    device: torch.device,
    stop: StopRequest,
    watch: WaitWatch,
    timeout: timedelta,
) -> RankGroup:
    others = (
        f"all {launcher.world_size} ranks to meet at {os.environ.get('MASTER_ADDR')}:"
        f"{os.environ.get('MASTER_PORT')} (this is rank {launcher.rank}, and --peer-timeout is "
        f"{timeout.total_seconds():g})"
    )
    with exchange(stop, watch, others):
        try:
            store = _open_store(launcher, timeout)
        except (KeyError, ValueError) as error:
            raise Refused(
                f"WORLD_SIZE={launcher.world_size}: start with torchrun ({error})"
            ) from None
        backend = dist.get_default_backend_for_device(device)
        rank, world_size = launcher.rank, launcher.world_size
        with reachable_interface(store, rank, world_size):
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=world_size, timeout=timeout
            )
            host_group = (
                None if backend == "gloo" else dist.new_group(backend="gloo", timeout=timeout)
            )
    return RankGroup(stop, watch, store, host_group)


def _open_store(launcher: LauncherInfo, timeout: timedelta) -> dist.Store:
    if not launcher.is_on_one_node or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return next(dist.rendezvous("env://", launcher.rank, launcher.world_size, timeout=timeout))[
            0
        ]
    port, is_first = int(os.environ["MASTER_PORT"]), launcher.rank == 0
    # Left to itself the store listens on every interface, whatever address it is given.
    listener = socket.create_server((LOOPBACK, port)).detach() if is_first else None
    return dist.TCPStore(
        LOOPBACK, port, launcher.world_size, is_first, timeout, master_listen_fd=listener
    )


def _refuse_a_shared_accelerator(ranks: Ranks, device: torch.device) -> None:
    """NCCL would fail at the first collective, when the envs have been built."""
    users: dict[tuple[str, ...], int] = {}
    for rank, (own, label) in enumerate(ranks.gather((identity(device), name_of(device)))):
        if own and users.setdefault(own, rank) != rank:
            raise Refused(
                f"ranks {users[own]} and {rank} would both use one GPU, the {label} of {own[0]}: "
                "start one rank for each GPU, and give --device no number"
            )


# Which network interface the ranks should use.
#
# By itself gloo takes the address of the host's own name. Debian and Ubuntu make that 127.0.1.1, at
# which no other host can reach it.


VARIABLE = "GLOO_SOCKET_IFNAME"
LOOPBACK = "127.0.0.1"
_KEY = "ppo_atari/address/{}"
_ANY_PORT = 9


def only_loopback() -> AbstractContextManager[None]:
    """For ranks on one node. Their ports take no password, so the network must not reach them."""
    return _variables_set(dict.fromkeys((VARIABLE, "NCCL_SOCKET_IFNAME"), "lo"))


@contextmanager
def reachable_interface(store: dist.Store, rank: int, world_size: int) -> Iterator[None]:
    """Every rank enters this. The user's own choice stands, and so does a usable host name."""
    own = _address_towards(os.environ.get("MASTER_ADDR", LOOPBACK))
    store.set(_KEY.format(rank), own)
    if os.environ.get(VARIABLE) or not _is_loopback(_address_towards(socket.gethostname())):
        yield
        return
    if _is_loopback(own):  # This is the first node, so it looks towards one of the others.
        others = (store.get(_KEY.format(other)).decode() for other in range(world_size))
        own = next((_address_towards(other) for other in others if not _is_loopback(other)), own)
    name = _interface_with(own)
    with _variables_set({VARIABLE: name} if name else {}):
        yield


@contextmanager
def _variables_set(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _address_towards(host: str) -> str:
    """Ours, on the route to that host. Connecting a datagram socket sends nothing."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(
            host, _ANY_PORT, type=socket.SOCK_DGRAM
        ):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return LOOPBACK


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(x.address == address for x in own)), None)
