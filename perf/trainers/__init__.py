"""The contenders. Each is a script that takes main.py's flags and prints a line per iteration."""

import sys
from importlib.util import find_spec
from typing import Any

from ppo_atari.config import Config, ResolvedConfig, command_line
from ppo_atari.host.cpus import find_budget

TICK = "SPS:"  # CleanRL's script starts such a line after each iteration, so it can contend too.

_PEERS = {"Stable-Baselines3": ("stable_baselines3", "sb3"), "TorchRL": ("torchrl", "torch_rl")}


def tick() -> None:
    print(TICK, flush=True)


def read_config() -> ResolvedConfig:
    config = command_line.parse(Config, sys.argv[1:], sys.argv[0])
    if config.precision == "tf32":  # torch's default allows it only for convolutions.
        import torch

        torch.set_float32_matmul_precision("high")
    return config.resolved(find_budget().count, accelerated=False, world_size=1)


def env_settings(config: ResolvedConfig) -> dict[str, Any]:
    return {
        "num_threads": min(config.num_envs, find_budget().count),
        "seed": config.seed,
        "episodic_life": True,
        "reward_clip": True,
    }


def installed_peers() -> dict[str, list[str]]:
    """Return the command of each peer whose library is installed, by the peer's name."""
    commands = {}
    for name, (package, module) in _PEERS.items():
        if find_spec(package):
            commands[name] = ["-m", f"perf.trainers.{module}"]
        else:
            print(f"{name} is not installed, and is left out", file=sys.stderr)
    return commands
