"""Whether a rollout fits, worked out before anything is allocated."""

import math
from pathlib import Path

import psutil

from ..config import Plan
from ..errors import Refused
from . import cgroups

MAX_ENVS = 65_536
EMULATOR_BYTES = 1_200_000
BOOKKEEPING_BYTES_PER_STEP = 500  # Noise, outputs, advantages and minibatch orders.
ACTIVATION_BYTES_PER_PIXEL = 16  # For each minibatch row held at once, gradients included.
FLAGS_TO_LOWER = "lower --num-envs or --num-steps, or raise --num-minibatches"


def check_fits(
    plan: Plan,
    frame_shape: tuple[int, ...],
    processes: int,
    device_free: int | None,
    root: Path = cgroups.ROOT,
) -> None:
    """`device_free` is None where the rollout lives in the host's memory."""
    frame = math.prod(frame_shape)
    stored = frame * (4 if plan.engine == "reference" else 1) + BOOKKEEPING_BYTES_PER_STEP
    rollout = plan.num_envs * (plan.num_steps + 1) * stored
    if plan.engine == "reference" or device_free is not None or plan.compile:
        rollout += plan.minibatch_size * frame * ACTIVATION_BYTES_PER_PIXEL
    on_host = plan.num_envs * EMULATOR_BYTES + (rollout if device_free is None else 0)

    def check(needed: float, free: float | None, where: str) -> None:
        if free is not None and needed > free:
            raise Refused(
                f"--num-envs {plan.num_envs} with --num-steps {plan.num_steps} needs "
                f"{needed / 1e9:,.2f} GB of memory, and {where} has {free / 1e9:,.2f} GB free: "
                + FLAGS_TO_LOWER
            )

    shared = f", for {processes} processes," if processes > 1 else ""
    check(on_host * processes, psutil.virtual_memory().available, f"the host{shared}")
    check(on_host * processes, cgroups.memory_left(root), f"the cgroup{shared}")
    check(rollout, device_free, "the device")
    if plan.num_envs > MAX_ENVS:
        raise Refused(f"--num-envs {plan.num_envs}: give at most {MAX_ENVS:,} for each process")
