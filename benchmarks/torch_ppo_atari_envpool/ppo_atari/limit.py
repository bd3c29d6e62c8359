"""The most steps per second that the hardware could give: 1 / (F / G + 1 / E).

F is the arithmetic of a step, G the best float32 rate of the budgeted CPUs, and E the rate of the
emulator alone on them. With an accelerator the CPUs only emulate, and the limit is E.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .config import Plan
from .envs import Source

FORWARD_FLOP = 18.7e6
UPDATE_FLOP = 49.5e6  # Forward and backward, without a gradient for the frames.
FEWEST_ENVS, ENVS_PER_CPU = 32, 4

_ROUNDS, _ROUND_SECONDS = 4, 0.25

Check = Callable[[], None]


def measure(plan: Plan, source: Source, cpus: int, on_cpu: bool, check: Check) -> dict[str, Any]:
    emulator = emulator_rate(
        source, max(FEWEST_ENVS, plan.num_envs, ENVS_PER_CPU * cpus), cpus, check
    )
    flops = arithmetic_rate(cpus, check) if on_cpu else None
    per_step = FORWARD_FLOP + plan.update_epochs * UPDATE_FLOP
    return {
        "steps_per_second": 1 / (per_step / flops + 1 / emulator) if flops else emulator,
        "emulator_steps_per_second": emulator,
        "gflops": flops and flops / 1e9,
    }


def emulator_rate(source: Source, envs: int, cpus: int, check: Check) -> float:
    pool = source.open(slice(0, envs), range(envs), cpus)
    generator = np.random.default_rng(0)

    def step() -> None:
        pool.step(generator.integers(source.spaces.actions, size=envs))

    return envs * _best_rate(step, check, 2 * _ROUND_SECONDS)


def arithmetic_rate(cpus: int, check: Check) -> float:
    """FLOP/s: the better of a matrix product and a channels-last convolution."""
    side, images, channels, pixels = 2048, 8 * cpus, 256, 30
    matrix = torch.full((side, side), 0.5)
    maps = torch.full((images, pixels, pixels, channels), 0.5).permute(0, 3, 1, 2)
    kernel = torch.full((channels, 3, 3, channels), 0.5).permute(0, 3, 1, 2)
    convolution_flop = 2 * images * (pixels - 2) ** 2 * kernel.numel()
    threads_before = torch.get_num_threads()
    torch.set_num_threads(cpus)
    try:
        return max(
            2 * side**3 * _best_rate(lambda: matrix @ matrix, check, _ROUND_SECONDS),
            convolution_flop
            * _best_rate(lambda: torch.conv2d(maps, kernel), check, _ROUND_SECONDS),
        )
    finally:
        torch.set_num_threads(threads_before)


def _best_rate(call: Callable[[], object], check: Check, seconds: float) -> float:
    """Calls per second in the best of a few rounds, since noise only ever slows one down."""
    call()
    rates = []
    for _ in range(_ROUNDS):
        started, calls = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            check()
            call()
            calls += 1
        rates.append(calls / (time.perf_counter() - started))
    return max(rates)
