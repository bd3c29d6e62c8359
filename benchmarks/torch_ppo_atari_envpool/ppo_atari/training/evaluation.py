"""Whole games with a policy."""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ppo_atari.config import RunConfig
from ppo_atari.config.config import CUSTOM_ENVS, Playing
from ppo_atari.config.flags import PROTOCOL
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.envs.atari import AtariFactory, find_envs
from ppo_atari.envs.base import EnvFactory, FinishedGame, Frames, Pool
from ppo_atari.envs.description import ALE_CLASS, could_be_the_same_game, describe_atari_game
from ppo_atari.errors import Refused
from ppo_atari.host.cpus import find_budget
from ppo_atari.networks.base import forward
from ppo_atari.results.evaluation import Evaluation
from ppo_atari.runtime import device as devices
from ppo_atari.runtime.stopping import Check
from ppo_atari.runtime.torch_settings import torch_settings
from ppo_atari.training.loop import Seeds
from ppo_atari.training.storage.checkpoint import Model
from ppo_atari.training.storage.policy import Origin, origin_of
from ppo_atari.training.video import check_encoder, save_video, video_recorder

MOST_ENVS = 16

Chooser = Callable[[Frames], NDArray[np.int64]]
"""Gives an action for each frame."""


def evaluate(
    policy: nn.Module, options: Playing, custom: EnvFactory | None, check: Check
) -> Evaluation:
    """Play whole games with a policy, under the protocol that it was trained with."""
    origin = origin_of(policy)
    protocol = {name: getattr(origin.config, name) for name in PROTOCOL}
    config = RunConfig(
        env_id=origin.config.env_id,
        max_episode_steps=options.max_episode_steps or origin.config.max_episode_steps,
        precision=origin.config.precision,
        device=options.device or origin.device,
        **protocol,
    )
    config, envs = find_envs(config, custom)
    if envs.spaces != origin.spaces:
        raise Refused(f"the checkpoint is for {origin.spaces}, and the envs have {envs.spaces}")
    _check_same_game(envs, origin)
    if options.video:
        check_encoder("--video")

    device = devices.choose(config, LauncherInfo())
    cpus = origin.cpus or find_budget().count
    with torch_settings(config, device, 1):
        choose = _chooser(
            copy.deepcopy(policy), config, device, options.seed, options.greedy, check
        )
        games = _play_all_games(envs, choose, options, config.max_episode_steps, cpus)

    settings = {name: getattr(config, name) for name in (*PROTOCOL, "max_episode_steps")}
    settings |= {"seed": options.seed, "greedy": options.greedy}
    return Evaluation(
        env_id=config.env_id,
        returns=[game.score for game in games],
        lengths=[game.length for game in games],
        truncated=sum(game.truncated for game in games),
        settings=settings,
        file=str(origin.file) if origin.file else None,
        steps=origin.steps,
    )


def _play_all_games(
    envs: EnvFactory, choose: Chooser, options: Playing, most_steps: int, cpus: int
) -> list[FinishedGame]:
    env_count = envs.fixed_count or min(options.episodes, MOST_ENVS)
    # Each env plays a number of games that is fixed beforehand. Taking the first games to end
    # would favour the short ones.
    quotas = [len(range(env, options.episodes, env_count)) for env in range(env_count)]
    games: list[FinishedGame] = []
    while any(quotas):
        seeds = Seeds(options.seed, env_count).evaluation_games(restarts=len(games))
        pool = envs.open(slice(0, env_count), seeds, min(cpus, env_count))
        save = None
        if options.video and not games:
            save = partial(save_video, options.video)
        with video_recorder(save, pool) as record:
            games += _play(pool, choose, quotas, most_steps, record)
    return games


def _check_same_game(envs: EnvFactory, origin: Origin) -> None:
    """Refuse another game than was trained on. Wrappers, such as reward clipping, may differ."""
    present = envs.describe()
    if present is None:  # Our own envs were made from the model's flags.
        return
    if origin.config.env_id.startswith(CUSTOM_ENVS):
        trained_on = stored = origin.own_envs
    else:
        trained_on = origin.config.env_id
        stored = describe_atari_game(trained_on)
    if not stored or could_be_the_same_game(stored, present):
        return
    mismatch = f"{origin.file or 'the policy'} was trained on {trained_on}, and envs is {present}"
    if stored.startswith(ALE_CLASS):
        raise Refused(
            f"{mismatch}. Their first frames differ, so envs is another game, or has other "
            "settings that change the first frame, such as noop_max or use_fire_reset: make envs "
            "as in training, or copy the model to a new folder and evaluate that"
        )
    raise Refused(
        f"{mismatch}: give the same game, or play another with the module that load_policy gives"
    )


def record_game(
    model: Model,
    network: nn.Module,
    device: torch.device,
    save: Callable[[bytes], None],
    check: Check,
) -> None:
    """Play one game with a trained network, and give its video to `save`."""
    config = model.config
    envs = AtariFactory(config)
    pool = envs.open(slice(0, 1), Seeds(config.seed, 1).evaluation_games(), threads=1)
    choose = _chooser(network, config, device, config.seed, False, check)
    with video_recorder(save, pool) as record:
        _play(pool, choose, [1], config.max_episode_steps, record)


def _play(
    pool: Pool, choose: Chooser, quotas: list[int], most_steps: int, record: Callable[[], None]
) -> list[FinishedGame]:
    """Play games, count the quotas down, and record the first env's first game.

    A caller's envs have no time limit of ours, and cannot be reset one by one. So an env whose game
    is cut sits out, and this returns when no other has games left.
    """
    games = []
    is_recording = True
    playing = {env for env, quota in enumerate(quotas) if quota}
    while playing:
        pool.step(choose(pool.frames))
        if is_recording:
            record()
        cut = pool.cut_games(most_steps)
        for game in pool.take_games():
            if game.env == 0:
                is_recording = False
            if game.env in playing:
                games.append(game)
                quotas[game.env] -= 1
                if game.env in cut or not quotas[game.env]:
                    playing.remove(game.env)
    return games


def _chooser(
    network: nn.Module,
    config: RunConfig,
    device: torch.device,
    seed: int,
    greedy: bool,
    check: Check,
) -> Chooser:
    network.to(device).requires_grad_(False)
    generator = np.random.default_rng(seed)

    def choose(frames: Frames) -> NDArray[np.int64]:
        check()
        on_device = torch.from_numpy(frames).to(device)
        logits = forward(network, on_device, config.precision)[0].cpu().numpy()
        if not greedy:  # With Gumbel noise, the largest logit is a sample of the policy.
            logits = logits + generator.gumbel(size=logits.shape)
        return logits.argmax(1)

    return choose
