"""Training and evaluation from Python. torch is loaded by the first call, not by the import."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo_atari.config import Config
from ppo_atari.config.config import CUSTOM_ENVS, Playing
from ppo_atari.config.flags import Needs, TrainingFlags, flags_marked
from ppo_atari.config.options import flag
from ppo_atari.errors import Refused
from ppo_atari.host.binding import unbound
from ppo_atari.results.evaluation import Evaluation
from ppo_atari.results.iterations import Iteration
from ppo_atari.results.records import Result
from ppo_atari.runtime.launcher_variables import read_launcher
from ppo_atari.runtime.siblings import Process

if TYPE_CHECKING:
    from gymnasium.vector import VectorEnv
    from torch import nn

    from ppo_atari.algorithms import AlgorithmFactory
    from ppo_atari.networks.base import NetworkFactory

_envs_in_training: list[object] = []


def train(
    config: Config | None = None,
    *,
    envs: "VectorEnv[Any, Any, Any] | None" = None,
    on_iteration: Callable[[Iteration], object] | None = None,
    network: "NetworkFactory | None" = None,
    algorithm: "AlgorithmFactory | None" = None,
) -> Result:
    """Train, write the output folder and return the result. Nothing is printed.

    `envs` replaces envpool's games, and is left open. `network(frame_shape, actions)` makes the
    module to train in place of ours, and `algorithm(flags)` makes the Algorithm that trains it.
    `on_iteration` is called after each iteration, on the first rank, and may raise StopTraining.
    Its time counts against the rate. Bad input raises Refused, and a run that cannot give a true
    result raises RunFailed.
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
        from ppo_atari.algorithms import Impala, check_factory
        from ppo_atari.envs.vector import VectorEnvFactory
        from ppo_atari.training.planning import Replacements, planned
        from ppo_atari.training.run import start_run
        from ppo_atari.training.storage.opening import open_run

        if algorithm is not None:
            check_factory(algorithm)
        if isinstance(algorithm, type) and issubclass(algorithm, Impala) and not config.algorithm:
            config = dataclasses.replace(config, algorithm="impala")
        own = Replacements(None if envs is None else VectorEnvFactory(envs), network, algorithm)
        if envs is not None:
            config = _for_custom_envs(config, envs)

        launcher = read_launcher()
        with open_run(config, launcher, own) as folder:
            if folder.finished:
                return folder.finished.exported(folder.path if launcher.rank == 0 else None)
            with (
                _in_training(envs),
                planned(folder.config, Process(launcher), own) as plan,
                start_run(plan, folder) as run,
            ):
                run.train_with_callback(on_iteration)
            return run.result.exported(run.folder)


def evaluate(
    checkpoint: "str | os.PathLike[str] | nn.Module",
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
    """Play whole games with a policy, or with that in a model file, a checkpoint or a folder.

    A policy is a module from `Iteration.policy` or `load_policy`. It is left as it was.
    """
    options = Playing(episodes, seed, greedy, max_episode_steps, device, video)
    if any(getattr(envs, "unwrapped", None) is busy for busy in _envs_in_training):
        raise Refused("envs is being trained on, and playing would reset it: make another for this")
    if isinstance(checkpoint, str | os.PathLike):
        checkpoint = load_policy(checkpoint, network)
    with unbound():
        from ppo_atari.envs.vector import VectorEnvFactory
        from ppo_atari.training import evaluation

        custom = None if envs is None else VectorEnvFactory(envs)
        return evaluation.evaluate(checkpoint, options, custom, check=lambda: None)


def load_policy(
    path: str | os.PathLike[str], network: "NetworkFactory | None" = None
) -> "nn.Module":
    """Return the policy in a model file, a checkpoint or an output folder, on the CPU.

    It maps float frames from 0 to 1, channels first, to `(logits, value)`.
    """
    _check_factory(network)
    with unbound():
        from ppo_atari.training.storage import policy

        return policy.load_policy(Path(path).expanduser(), network)


def _check_factory(network: object) -> None:
    if network is None:
        return
    is_module = hasattr(network, "forward") and not isinstance(network, type)
    if is_module or not callable(network):
        raise Refused(
            f"network is a {type(network).__name__}: give a class or a function that makes a "
            "torch.nn.Module from (frame_shape, actions)"
        )


@contextmanager
def _in_training(envs: "VectorEnv[Any, Any, Any] | None") -> Iterator[None]:
    """Keep `evaluate` off these envs, if a callback calls it."""
    with ExitStack() as stack:
        if envs is not None:
            _envs_in_training.append(envs.unwrapped)
            stack.callback(_envs_in_training.pop)
        yield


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
