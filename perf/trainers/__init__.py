"""The contenders. Each is a script that takes main.py's flags and prints a line per iteration."""

import sys
from typing import Any

from ppo_atari.config import Config, ResolvedConfig, command_line
from ppo_atari.host.cpus import find_budget

NCHW = "--nchw"  # Ours takes it. It is no flag of the product until a GPU has shown that it wins.
TICK = "SPS:"  # CleanRL's script starts such a line after each iteration, so it can contend too.


def tick() -> None:
    print(TICK, flush=True)


def read_config() -> ResolvedConfig:
    config = command_line.parse(Config, sys.argv[1:], sys.argv[0])
    return config.resolved(find_budget().count, accelerated=False, world_size=1)


def env_settings(config: ResolvedConfig) -> dict[str, Any]:
    return {
        "num_threads": min(config.num_envs, find_budget().count),
        "seed": config.seed,
        "episodic_life": True,
        "reward_clip": True,
    }
