"""Which network interface the ranks should use.

By itself gloo takes the address of the host's own name. Debian and Ubuntu make that 127.0.1.1, at
which no other host can reach it.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import psutil
import torch.distributed as dist

VARIABLE = "GLOO_SOCKET_IFNAME"
LOOPBACK = "127.0.0.1"
_KEY = "ppo_atari/address/{}"
_ANY_PORT = 9


def only_loopback() -> AbstractContextManager[None]:
    """Keep the ranks of one node off the network, since their ports take no password."""
    return _variables_set({VARIABLE: "lo", "NCCL_SOCKET_IFNAME": "lo"})


@contextmanager
def reachable_interface(store: dist.Store, rank: int, world_size: int) -> Iterator[None]:
    """Make gloo use an interface that the other nodes can reach. Every rank must enter this.

    Nothing changes if the user has chosen an interface, or if the host's name is usable.
    """
    address = _address_towards(os.environ.get("MASTER_ADDR", LOOPBACK))
    store.set(_KEY.format(rank), address)
    if os.environ.get(VARIABLE) or not _is_loopback(_address_towards(socket.gethostname())):
        yield
        return
    if _is_loopback(address):  # This is the first node, so it looks towards one of the others.
        for other_rank in range(world_size):
            other_address = store.get(_KEY.format(other_rank)).decode()
            if not _is_loopback(other_address):
                address = _address_towards(other_address)
                break
    name = _interface_with(address)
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
    """Return our address on the route to a host. Connecting a datagram socket sends nothing."""
    with suppress(OSError, UnicodeError):
        candidates = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
        for family, kind, _, _, address in candidates:
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return LOOPBACK


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None
