"""A run's memory: whether its rollout fits, and keeping what it has freed."""

import ctypes
from pathlib import Path

import psutil

from ppo_atari.config.config import BatchShape
from ppo_atari.config.options import MAX_ENVS
from ppo_atari.errors import Refused
from ppo_atari.host.limits import SYSTEM_ROOT, memory_left

EMULATOR_BYTES = 1_200_000
FLAGS_TO_LOWER = "lower --num-envs, --num-steps or --minibatch-size, or raise --num-minibatches"


def check_fits(
    batch: BatchShape,
    engine_bytes: int,
    processes: int,
    device_free: int | None,
    root: Path = SYSTEM_ROOT,
) -> None:
    """`device_free` is None where the engine works in the host's memory."""
    on_host = batch.envs * EMULATOR_BYTES + (engine_bytes if device_free is None else 0)

    def check(needed: float, free: float | None, where: str) -> None:
        if free is not None and needed > free:
            raise Refused(
                f"--num-envs {batch.envs} with --num-steps {batch.steps} needs "
                f"{needed / 1e9:,.2f} GB of memory, and {where} has {free / 1e9:,.2f} GB free: "
                + FLAGS_TO_LOWER
            )

    shared = f", for {processes} processes," if processes > 1 else ""
    check(on_host * processes, psutil.virtual_memory().available, f"the host{shared}")
    check(on_host * processes, memory_left(root), f"the cgroup{shared}")
    check(engine_bytes, device_free, "the device")
    if batch.envs > MAX_ENVS:
        raise Refused(f"--num-envs {batch.envs}: give at most {MAX_ENVS:,} for each process")


# Tells glibc to keep freed memory, so that each minibatch doesn't fault its pages in again.


_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_MEGABYTE = 1 << 20


def keep_freed_memory() -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 32 * _MEGABYTE)
        mallopt(_TRIM_THRESHOLD, 512 * _MEGABYTE)
        mallopt(_TOP_PAD, 64 * _MEGABYTE)
