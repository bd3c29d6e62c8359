"""The most steps per second that the hardware could give: 1 / (F / G + 1 / E).

F is the arithmetic of a step. G is the best rate of the device that trains, in the run's precision.
E is the rate of the emulator alone on the budgeted CPUs, in the better of its two modes.
Where an accelerator works beside the emulator, the limit is min(G / F, E).
"""

import math
import timeit
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_atari.config import ResolvedConfig
from ppo_atari.envs.atari import AtariFactory
from ppo_atari.errors import RunFailed
from ppo_atari.networks.base import Costs
from ppo_atari.results.records import Limit
from ppo_atari.runtime.device import is_accelerator, release_cached_memory, synchronize
from ppo_atari.runtime.ranks import Ranks
from ppo_atari.runtime.stopping import Check
from ppo_atari.training.self_check.whole_device import TOLERANCE, deviation

FEWEST_ENVS = 32
ENVS_PER_CPU = 4

_ROUNDS = 4
_ROUND_SECONDS = 0.25
# A kernel's size is doubled until a call lasts this long, which fills any device.
_CALL_SECONDS = 0.05


class Kernel(NamedTuple):
    call: Callable[[], Tensor]
    """Its inputs are one tile repeated, so its result is copies along its first two axes."""
    flop: int


def measure(
    config: ResolvedConfig, costs: Costs, device: torch.device, cpus: int, check: Check
) -> Limit:
    """Probe the emulator and the device, and return the limit for one rank."""
    games = AtariFactory(config)
    emulator = emulator_rate(games, config.num_envs, cpus, check)
    flops = arithmetic_rate(device, config.precision, cpus, check)
    release_cached_memory(device)  # Or the probe's matrices would count in the run's peak.
    arithmetic_seconds = costs.flop_per_step(config.update_epochs) / flops
    emulation_seconds = 1 / emulator
    if config.overlap and is_accelerator(device):
        step_seconds = max(arithmetic_seconds, emulation_seconds)
    else:
        step_seconds = arithmetic_seconds + emulation_seconds
    return Limit(1 / step_seconds, emulator, gflops=flops / 1e9)


def of_all_ranks(rank_limit: Limit, ranks: Ranks) -> Limit:
    """Return the sum of every rank's limit."""
    limits = ranks.gather(rank_limit)
    return Limit(
        steps_per_second=sum(limit.steps_per_second for limit in limits),
        emulator_steps_per_second=sum(limit.emulator_steps_per_second for limit in limits),
        gflops=sum(limit.gflops or 0 for limit in limits),
    )


def emulator_rate(games: AtariFactory, run_envs: int, cpus: int, check: Check) -> float:
    """Return the emulator's steps/s, in the better of its synchronous and asynchronous modes."""
    envs = max(FEWEST_ENVS, run_envs, ENVS_PER_CPU * cpus)
    batches = (envs, asynchronous_batch(envs))
    return max(rate_of_random_play(games, envs, batch, cpus, check) for batch in batches)


def asynchronous_batch(envs: int) -> int:
    """Return a batch size that leaves the workers three batches while the caller has one."""
    return max(1, envs // 4)


def rate_of_random_play(
    games: AtariFactory, envs: int, batch: int, cpus: int, check: Check
) -> float:
    step = random_play(games, envs, batch, cpus)
    return batch * max(_rate(step, check, 2 * _ROUND_SECONDS) for _ in range(_ROUNDS))


def random_play(games: AtariFactory, envs: int, batch: int, cpus: int) -> Callable[[], None]:
    """Return a function that steps the first `batch` envs to be ready, with random actions."""
    pool = games.make(range(envs), cpus, batch)
    generator = np.random.default_rng(0)
    pool.async_reset()

    def step() -> None:
        ready = pool.recv()[-1]["env_id"]
        pool.send(generator.integers(games.spaces.actions, size=batch), ready)

    for _ in range(envs // batch):  # The resets.
        step()
    return step


def arithmetic_rate(device: torch.device, precision: str, cpus: int, check: Check) -> float:
    """Return the FLOP/s of a matrix product, or on a CPU of a convolution if that is higher.

    torch's switches must already be set for the precision.
    """
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    # Random, because a GPU draws less power on constants, and so keeps a higher clock.
    tile = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    threads_before = torch.get_num_threads()
    torch.set_num_threads(cpus)
    try:
        products = (_product(tile, 2**doublings) for doublings in range(6))
        rate = _filled_rate(products, device, check)
        if is_accelerator(device):
            # Its convolutions may save multiplications, as Winograd's do, and so count too many.
            return rate
        convolutions = (_convolution(tile, 2**doublings) for doublings in range(11))
        return max(rate, _filled_rate(convolutions, device, check))
    finally:
        torch.set_num_threads(threads_before)


def _product(tile: Tensor, tiles: int) -> Kernel:
    matrix = tile.repeat(tiles, tiles)
    shape = (tiles, len(tile), tiles, len(tile))
    return Kernel(lambda: (matrix @ matrix).view(shape).transpose(1, 2), 2 * len(matrix) ** 3)


def _convolution(tile: Tensor, images: int) -> Kernel:
    channels = len(tile)
    pixels = 16
    maps = tile.view(1, pixels, pixels, channels).repeat(images, 1, 1, 1).permute(0, 3, 1, 2)
    weight = tile.view(channels, 1, 1, channels).repeat(1, 3, 3, 1).permute(0, 3, 1, 2)
    flop = 2 * images * (pixels - 2) ** 2 * weight.numel()
    return Kernel(lambda: torch.conv2d(maps, weight)[:, None], flop)


def _filled_rate(growing: Iterable[Kernel], device: torch.device, check: Check) -> float:
    """Return the FLOP/s of the first of these kernels that fills the device, or of the last."""
    result = torch.empty(0)

    def call() -> None:
        nonlocal result
        result = kernel.call()
        synchronize(device)

    for kernel in growing:  # noqa: B007
        call()  # The first call picks its algorithm.
        if min(timeit.repeat(call, repeat=2, number=1)) > _CALL_SECONDS:
            break
    rates = []
    for _ in range(_ROUNDS):
        rates.append(_rate(call, check, _ROUND_SECONDS))
        # The last result of a round comes from a device that is hot and at full power.
        error = float(deviation(result, result[0, 0]))
        if math.isnan(error) or error > TOLERANCE:
            raise RunFailed(
                f"the probe's equal tiles gave results that differ by {error:.2g} times their "
                f"size on {device}: suspect the device. --no-probe runs without this"
            )
    return kernel.flop * max(rates)


def _rate(call: Callable[[], object], check: Check, seconds: float) -> float:
    """Return calls per second. Callers take the best of a few rounds, since noise only slows."""
    started = timeit.default_timer()
    calls = 0
    while timeit.default_timer() - started < seconds:
        check()
        call()
        calls += 1
    return calls / (timeit.default_timer() - started)
