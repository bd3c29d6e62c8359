"""An engine outside a run, for timing its parts."""

import torch

from ppo_atari.config import ResolvedConfig
from ppo_atari.engines.base import EngineSpec
from ppo_atari.envs.atari import AtariFactory
from ppo_atari.envs.base import EnvFactory
from ppo_atari.networks import find_architecture
from ppo_atari.networks.base import count_costs
from ppo_atari.results.records import Limit
from ppo_atari.runtime.torch_settings import torch_settings
from ppo_atari.training import limit
from ppo_atari.training.loop import Seeds


def spec_for(
    config: ResolvedConfig, games: EnvFactory, device: torch.device, cpus: int
) -> EngineSpec:
    return EngineSpec(config, games, Seeds(config.seed, config.num_envs).games(), device, cpus)


def limit_for(config: ResolvedConfig, device: torch.device, cpus: int) -> Limit:
    spaces = AtariFactory(config).spaces
    costs = count_costs(find_architecture(config, spaces))
    with torch_settings(config, device, cpus):
        return limit.measure(config, costs, device, cpus, check=lambda: None)
