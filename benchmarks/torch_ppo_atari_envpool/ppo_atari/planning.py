"""Fitting a Config to the machine. Whatever cannot work is refused here, before an env is built."""

import dataclasses

import torch

from . import device as devices
from . import extras, games
from .config import CUSTOM_ENVS, Config, Plan
from .distributed import Ranks
from .engine import Engine, Setup
from .envs import Atari, Source
from .errors import Refused
from .fast.engine import FastEngine
from .host import memory
from .host.cpus import CpuBudget
from .launch import Launch
from .options import flag
from .reference import ReferenceEngine

ENGINES: dict[str, type[Engine]] = {"fast": FastEngine, "reference": ReferenceEngine}

_SAME_ON_ALL_RANKS = (
    *("env_id", "num_envs", "num_steps", "num_minibatches", "update_epochs", "num_iterations"),
    *("warmup_iterations", "seed", "engine", "precision", "learning_rate", "target_kl", "probe"),
)


def find_source(config: Config, custom: Source | None) -> tuple[Config, Source]:
    if custom:
        return config, custom
    if config.env_id.startswith(CUSTOM_ENVS):
        raise Refused(f"this run used its own envs ({config.env_id}): pass envs= to the Python API")
    env_id = games.resolve(config.env_id)
    return dataclasses.replace(config, env_id=env_id), Atari(env_id, config.max_episode_steps)


def make_plan(
    config: Config,
    source: Source,
    device: torch.device,
    budget: CpuBudget,
    launch: Launch,
    ranks: Ranks,
) -> Plan:
    if config.track:
        extras.require("wandb", "--track")
    if config.capture_video:
        extras.require("video", "--capture-video")
    # Nodes may differ, and all ranks need the same number of envs.
    cpus = min(ranks.gather(budget.count))
    machine = (cpus, devices.is_accelerator(device), launch.world_size)
    # Memory first: a batch that is far too large also leaves the run without an iteration.
    one = dataclasses.replace(config, num_iterations=1, warmup_iterations=0).resolved(*machine)
    processes = max(1, len(launch.devices))
    memory.check_fits(one, source.spaces.frame_shape, processes, devices.free_memory(device))
    plan = config.resolved(*machine)
    plans = ranks.gather(plan)
    for name in _SAME_ON_ALL_RANKS:
        if len(values := {getattr(other, name) for other in plans}) > 1:
            listed = " and ".join(sorted(map(str, values)))
            raise Refused(f"{flag(name)} differs between the ranks ({listed}): give all the same")
    return plan


def build_engine(setup: Setup) -> Engine:
    return ENGINES[setup.plan.engine](setup)
