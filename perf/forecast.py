"""The modelled rate of a node with one L40S and 12 cores. It runs on a clock of its own.

The costs are medians of Mila's logs of CleanRL's script on that node, from
github.com/milabench/brdg-hackathon. The launches are counted on the simulated accelerator.
"""

import heapq
from typing import NamedTuple

import numpy as np

from ppo_atari.config import RunConfig
from ppo_atari.engines.fast.arrangement import pools_for_an_accelerator

from .launches import Launches
from .modelled_games import COSTS, SHARES, Workers

CORES = 12
PLAIN_STEP_SECONDS = 2.8e-3  # The host's time to launch plain PyTorch's optimiser step.
GPU_STEP_SECONDS, GPU_ROW_SECONDS = 0.46e-3, 5e-6
MEASURED = {256: 6_620, 1024: 7_880}  # CleanRL's steps/s at 128 envs, by a minibatch's rows.
HOST_BYTES_PER_SECOND = 10e9  # Assumed for one thread's copies. The logs do not tell.
_FRAME_BYTES = 4 * 84 * 84
_FORWARD_SHARE = 1 / 3  # Of the GPU's time for an optimiser step.
_STEPS = 1000


class Loop(NamedTuple):
    envs: int
    rows: int
    pools: int
    launches: Launches
    copied_bytes: int
    """By the host, for each frame."""

    @classmethod
    def of(cls, config: RunConfig, launches: Launches) -> "Loop":
        resolved = config.resolved(CORES, accelerated=True, world_size=1)
        envs, rows = resolved.num_envs, resolved.batch_size // resolved.num_minibatches
        if config.engine == "fast":
            pools = pools_for_an_accelerator(resolved, CORES)
            return cls(envs, rows, pools, launches, _FRAME_BYTES)
        # CleanRL makes floats of the frames, and the driver copies those to pinned memory.
        return cls(envs, rows, 1, launches, 2 * 4 * _FRAME_BYTES)


def rate(loop: Loop, plain: Launches) -> float:
    """The host launches while the GPU works, so each piece of work takes the longer of the two."""
    launch = PLAIN_STEP_SECONDS / plain.optimiser_step
    envs = loop.envs // loop.pools
    acting = max(launch * loop.launches.pool_step, _FORWARD_SHARE * _gpu_seconds(envs))
    acting += envs * loop.copied_bytes / HOST_BYTES_PER_SECOND
    learning = max(launch * loop.launches.optimiser_step, _gpu_seconds(loop.rows))
    update = RunConfig.update_epochs * learning / loop.rows
    return 1 / (_rollout_seconds(loop.pools, envs, acting) + update)


def _gpu_seconds(rows: int) -> float:
    return GPU_STEP_SECONDS + GPU_ROW_SECONDS * rows


def _rollout_seconds(pools: int, envs: int, acting: float) -> float:
    """For each env's step. One thread acts for whichever pool is ready, on one of the cores."""
    workers, generator = Workers(CORES), np.random.default_rng(0)
    ready, host_free_at = [0.0] * pools, 0.0
    for costs in generator.choice(COSTS, (_STEPS * pools, envs), p=SHARES).tolist():
        now = max(host_free_at, heapq.heappop(ready))
        workers.schedule([acting], 1, now)
        host_free_at = now + acting
        heapq.heappush(ready, workers.schedule(costs, CORES, host_free_at))
    return max(ready) / (_STEPS * pools * envs)


def forecasts(plain: Launches, ours: Launches) -> dict[str, float]:
    loops = {
        f"cleanrl_{rows}_rows": Loop.of(
            RunConfig(engine="reference", num_envs=128, minibatch_size=rows), plain
        )
        for rows in MEASURED
    }
    loops["fixed"] = Loop.of(RunConfig(num_envs=128, num_minibatches=16), ours)
    loops["single"] = Loop.of(RunConfig(num_steps=64), ours)
    return {name: rate(loop, plain) for name, loop in loops.items()}
