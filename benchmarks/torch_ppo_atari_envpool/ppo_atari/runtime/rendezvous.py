"""How the ranks find each other, and how they part."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.errors import Interrupted, Refused
from ppo_atari.runtime.device import identity, name_of
from ppo_atari.runtime.network_interfaces import LOOPBACK, only_loopback, reachable_interface
from ppo_atari.runtime.ranks import RankGroup, Ranks, exchange
from ppo_atari.runtime.stopping import StopRequest
from ppo_atari.runtime.wait_watch import PATIENCE_SECONDS, WaitWatch
from ppo_atari.util.threads import start_thread


@contextmanager
def join_ranks(
    launcher: LauncherInfo, device: torch.device, stop: StopRequest, timeout_seconds: float
) -> Iterator[Ranks]:
    """Set up torch.distributed for the ranks of a run, and take it down afterwards."""
    if launcher.world_size == 1:
        yield Ranks(stop)
        return
    if dist.is_initialized():
        raise Refused("torch.distributed is already set up: leave init_process_group to ppo_atari")
    watch = WaitWatch(stop)
    interfaces = only_loopback() if launcher.is_on_one_node else nullcontext()
    with watch.running(), interfaces:
        group = _connect(launcher, device, stop, watch, timedelta(seconds=timeout_seconds))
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


def _connect(
    launcher: LauncherInfo,
    device: torch.device,
    stop: StopRequest,
    watch: WaitWatch,
    timeout: timedelta,
) -> RankGroup:
    waiting_for = (
        f"all {launcher.world_size} ranks to meet at {os.environ.get('MASTER_ADDR')}:"
        f"{os.environ.get('MASTER_PORT')} (this is rank {launcher.rank}, and --peer-timeout is "
        f"{timeout.total_seconds():g})"
    )
    with exchange(stop, watch, waiting_for):
        try:
            store = _open_store(launcher, timeout)
        except (KeyError, ValueError) as error:
            raise Refused(
                f"WORLD_SIZE={launcher.world_size}: start with torchrun ({error})"
            ) from None
        backend = dist.get_default_backend_for_device(device)
        rank = launcher.rank
        world_size = launcher.world_size
        with reachable_interface(store, rank, world_size):
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=world_size, timeout=timeout
            )
            host_group = None  # The default group serves, if it is gloo's.
            if backend != "gloo":
                host_group = dist.new_group(backend="gloo", timeout=timeout)
    return RankGroup(stop, watch, store, host_group)


def _open_store(launcher: LauncherInfo, timeout: timedelta) -> dist.Store:
    if not launcher.is_on_one_node or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        rendezvous = dist.rendezvous("env://", launcher.rank, launcher.world_size, timeout=timeout)
        store, _, _ = next(rendezvous)
        return store
    port = int(os.environ["MASTER_PORT"])
    is_first = launcher.rank == 0
    listener = None
    if is_first:  # Left to itself the store listens on every interface, whatever address it gets.
        listener = socket.create_server((LOOPBACK, port)).detach()
    return dist.TCPStore(
        LOOPBACK, port, launcher.world_size, is_first, timeout, master_listen_fd=listener
    )


def _refuse_a_shared_accelerator(ranks: Ranks, device: torch.device) -> None:
    """Refuse two ranks on one GPU now. NCCL would fail only after the envs had been built."""
    gpus = ranks.gather((identity(device), name_of(device)))
    rank_on: dict[tuple[str, ...], int] = {}
    for rank, (gpu, model) in enumerate(gpus):
        if gpu is None:
            continue
        if gpu in rank_on:
            host = gpu[0]
            raise Refused(
                f"ranks {rank_on[gpu]} and {rank} would both use one GPU, the {model} of {host}: "
                "start one rank for each GPU, and give --device no number"
            )
        rank_on[gpu] = rank
