"""Checking that a run fits in memory, before it starts."""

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
    """Refuse a batch that needs more memory than is free.

    `device_free` is None where the engine works in the host's memory.
    """
    process_bytes = batch.envs * EMULATOR_BYTES
    if device_free is None:
        process_bytes += engine_bytes
    host_bytes = process_bytes * processes

    def check(needed: float, free: float | None, where: str) -> None:
        if free is not None and needed > free:
            raise Refused(
                f"--num-envs {batch.envs} with --num-steps {batch.steps} needs "
                f"{needed / 1e9:,.2f} GB of memory, and {where} has {free / 1e9:,.2f} GB free: "
                + FLAGS_TO_LOWER
            )

    shared = f", for {processes} processes," if processes > 1 else ""
    check(host_bytes, psutil.virtual_memory().available, f"the host{shared}")
    check(host_bytes, memory_left(root), f"the cgroup{shared}")
    check(engine_bytes, device_free, "the device")
    if batch.envs > MAX_ENVS:
        raise Refused(f"--num-envs {batch.envs}: give at most {MAX_ENVS:,} for each process")
