"""Fitting a Config to the machine. Whatever cannot work is refused here, before an env is built."""

from dataclasses import replace

import torch

from ppo_atari.config import Config, ResolvedConfig
from ppo_atari.config.training import CUSTOM_ENVS
from ppo_atari.engines import ENGINES
from ppo_atari.envs import games
from ppo_atari.envs.atari import AtariFactory
from ppo_atari.envs.base import EnvFactory
from ppo_atari.errors import Refused
from ppo_atari.host import memory
from ppo_atari.host.cpus import CpuBudget
from ppo_atari.networks.architecture import Architecture
from ppo_atari.networks.costs import Costs
from ppo_atari.runtime import device as devices
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.runtime.ranks import Ranks
from ppo_atari.training.agreement import refuse_differences
from ppo_atari.util import extras


def find_envs(config: Config, custom: EnvFactory | None) -> tuple[Config, EnvFactory]:
    """The config comes back with envpool's own name for its game."""
    if custom:
        return config, custom
    if config.env_id.startswith(CUSTOM_ENVS):
        raise Refused(f"this run used its own envs ({config.env_id}): pass envs= to the Python API")
    env_id = games.resolve(config.env_id, sticky=config.repeat_action_probability)
    config = replace(config, env_id=env_id)
    return config, AtariFactory(config)


def resolve(
    config: Config,
    architecture: Architecture,
    costs: Costs,
    device: torch.device,
    budget: CpuBudget,
    launcher: LauncherInfo,
    ranks: Ranks,
    most_rates: int | None = None,
) -> ResolvedConfig:
    if config.track:
        extras.require("wandb", "--track")
    if config.capture_video:
        extras.require("video", "--capture-video")
    # Nodes may differ, and all ranks need the same number of envs.
    cpus, accelerated = min(ranks.gather(budget.count)), devices.is_accelerator(device)

    # Memory first: a batch that is far too large also leaves the run without an iteration.
    batch = config.batch_shape(cpus, accelerated)
    needed = ENGINES[config.engine].bytes_needed(config, batch, architecture.spaces, costs, device)
    memory.check_fits(batch, needed, max(1, len(launcher.devices)), devices.free_memory(device))

    resolved = config.resolved(cpus, accelerated, launcher.world_size, most_rates)
    refuse_differences(resolved, architecture.spaces, costs, ranks)
    return resolved
