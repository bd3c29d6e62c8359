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
