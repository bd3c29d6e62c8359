"""Training and evaluation from Python. torch is loaded by the first call, not by the import."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo_atari.config import Config
from ppo_atari.config.config import CUSTOM_ENVS, EvalConfig
from ppo_atari.config.flags import Needs, TrainingFlags, flags_marked
from ppo_atari.config.options import flag
from ppo_atari.errors import Refused
from ppo_atari.host.binding import unbound
from ppo_atari.results.evaluation import Evaluation
from ppo_atari.results.progress import Iteration
from ppo_atari.results.records import Result
from ppo_atari.runtime.launcher import read_launcher
from ppo_atari.runtime.siblings import Process

if TYPE_CHECKING:
    from gymnasium.vector import VectorEnv
    from torch import nn

    from ppo_atari.envs.base import EnvFactory
    from ppo_atari.networks.base import NetworkFactory
    from ppo_atari.training.folder import OpenRun


def train(
    config: Config | None = None,
    *,
    envs: "VectorEnv[Any, Any, Any] | None" = None,
    on_iteration: Callable[[Iteration], object] | None = None,
    network: "NetworkFactory | None" = None,
) -> Result:
    """Train, write the output folder and return the result. Nothing is printed.

    `envs` replaces envpool's games, and is left open. `network(frame_shape, actions)` makes the
    module to train in place of ours. `on_iteration` is called after each iteration, on the first
    rank, and its time counts against the rate. Bad input raises Refused, and a run that cannot give
    a true result raises RunFailed.
    """
    config = Config() if config is None else config
    if not isinstance(config, Config):
        raise Refused(f"config is a {type(config).__name__}: give a ppo_atari.Config")
    if on_iteration is not None and not callable(on_iteration):
        raise Refused(f"on_iteration is a {type(on_iteration).__name__}: give a function")
    _check_factory(network)
    if network is not None:
        if config.network == "resnet":
            raise Refused("--network resnet contradicts network=: drop one of them")
        config = dataclasses.replace(config, network="custom")
    with unbound():
        return _train(config, envs, on_iteration, network)


def evaluate(
    checkpoint: str | os.PathLike[str],
    *,
    episodes: int = 20,
    envs: "VectorEnv[Any, Any, Any] | None" = None,
    seed: int = 1,
    greedy: bool = False,
    max_episode_steps: int | None = None,
    device: str | None = None,
    video: Path | None = None,
    network: "NetworkFactory | None" = None,
) -> Evaluation:
    """Play whole games with the policy in a model file, a checkpoint or an output folder."""
    options = EvalConfig(Path(checkpoint), episodes, seed, greedy, max_episode_steps, device, video)
    _check_factory(network)
    with unbound():
        from ppo_atari.envs.vector import VectorEnvFactory
        from ppo_atari.training import evaluation

        custom = None if envs is None else VectorEnvFactory(envs)
        return evaluation.evaluate(options, custom, network, check=lambda: None)


def load_policy(
    path: str | os.PathLike[str], network: "NetworkFactory | None" = None
) -> "nn.Module":
    """Return the policy in a model file, a checkpoint or an output folder, on the CPU.

    It maps float frames from 0 to 1, channels first, to `(logits, value)`.
    """
    _check_factory(network)
    with unbound():
        from ppo_atari.training import evaluation

        return evaluation.load_policy(Path(path).expanduser(), network)


def _check_factory(network: object) -> None:
    if network is None:
        return
    is_module = hasattr(network, "forward") and not isinstance(network, type)
    if is_module or not callable(network):
        raise Refused(
            f"network is a {type(network).__name__}: give a class or a function that makes a "
            "torch.nn.Module from (frame_shape, actions)"
        )


def _train(
    config: Config,
    envs: "VectorEnv[Any, Any, Any] | None",
    on_iteration: Callable[[Iteration], object] | None,
    network: "NetworkFactory | None",
) -> Result:
    from ppo_atari.envs.vector import VectorEnvFactory
    from ppo_atari.training.folder import open_run
    from ppo_atari.training.run import start_training

    launcher = read_launcher()
    custom_envs = None
    if envs is not None:
        custom_envs = VectorEnvFactory(envs)
        config = _for_custom_envs(config, envs)
    with open_run(config, launcher) as folder:
        if envs is not None and not folder.config.env_id.startswith(CUSTOM_ENVS):
            raise Refused(f"this run played envpool's {folder.config.env_id}: drop envs=")
        if folder.finished:
            if launcher.rank > 0:
                return folder.finished.exported(None)
            _refuse_other_envs_or_network(folder, custom_envs, network)
            return folder.finished.exported(folder.path)
        with start_training(folder, Process(launcher), custom_envs, network) as run:
            for iteration in run:
                if on_iteration and launcher.rank == 0:
                    on_iteration(iteration)
        return run.result.exported(run.folder)


def _refuse_other_envs_or_network(
    folder: "OpenRun", envs: "EnvFactory | None", network: "NetworkFactory | None"
) -> None:
    """Keep a finished run's result from standing for envs or a network that it never had."""
    from ppo_atari.networks import find_architecture

    architecture = None
    if network and folder.checkpoint:
        architecture = find_architecture(folder.config, folder.checkpoint.spaces, network)
    objection = folder.objection_to(envs, architecture)
    if objection:
        raise Refused(objection)


def _for_custom_envs(config: Config, envs: "VectorEnv[Any, Any, Any]") -> Config:
    """Return the config with the count and the name of a caller's envs, or refuse its flags."""
    if config.num_envs not in (None, envs.num_envs):
        raise Refused(f"num_envs is {config.num_envs}, and envs has {envs.num_envs}: leave it out")
    given = config.given
    if config.num_envs is not None:
        # A config that was copied from a result has both, and envs_per_cpu then has no effect.
        given.pop("envs_per_cpu", None)
    for name in flags_marked(Needs.ENVPOOL):
        if name in given and given[name] != getattr(TrainingFlags, name):
            raise Refused(f"{flag(name)} applies only to envpool's games: drop it or envs=")
    config = dataclasses.replace(config, num_envs=envs.num_envs)
    if config.resume and config.env_id is None:  # The run keeps the name that it has.
        return config
    name = config.env_id or type(envs.unwrapped).__name__
    return dataclasses.replace(config, env_id=CUSTOM_ENVS + name.removeprefix(CUSTOM_ENVS))
