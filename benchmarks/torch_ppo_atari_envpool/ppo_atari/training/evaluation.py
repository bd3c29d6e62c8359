"""Whole games with a saved policy."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ppo_atari.config import RunConfig
from ppo_atari.config.config import CUSTOM_ENVS, FRAMES_PER_STEP, EvalConfig
from ppo_atari.config.flags import PROTOCOL
from ppo_atari.envs.atari import AtariFactory, AtariPool, find_envs
from ppo_atari.envs.base import EnvFactory, FinishedGame, Frames, Pool
from ppo_atari.envs.description import ALE_CLASS, could_be_the_same_game, describe_atari_game
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.cpus import find_budget
from ppo_atari.launch.protocol import LauncherInfo
from ppo_atari.networks.base import Architecture, NetworkFactory, forward
from ppo_atari.results.evaluation import Evaluation
from ppo_atari.results.output_folder import read_result
from ppo_atari.results.records import CHECKPOINT_FILE, MODEL_FILE, RESULT_FILE, StoredResult
from ppo_atari.runtime import device as devices
from ppo_atari.runtime.stopping import Check
from ppo_atari.runtime.torch_settings import torch_settings
from ppo_atari.training.checkpoint import Model, load_model
from ppo_atari.training.loop import Seeds
from ppo_atari.util import extras
from ppo_atari.util.writing import write_whole

MOST_ENVS = 16
_CONSOLE_FRAMES_PER_SECOND = 60

Policy = Callable[[Frames], NDArray[np.int64]]


def evaluate(
    options: EvalConfig, custom: EnvFactory | None, network: NetworkFactory | None, check: Check
) -> Evaluation:
    """Play whole games with a saved policy, under the protocol that it was trained with."""
    file, model = _most_trained(options.checkpoint)
    protocol = {name: getattr(model.config, name) for name in PROTOCOL}
    config = RunConfig(
        env_id=model.config.env_id,
        max_episode_steps=options.max_episode_steps or model.config.max_episode_steps,
        precision=model.config.precision,
        device=options.device,
        **protocol,
    )
    config, envs = find_envs(config, custom)
    if envs.spaces != model.spaces:
        raise Refused(f"the checkpoint is for {model.spaces}, and the envs have {envs.spaces}")
    _check_same_game(envs, model, file)

    device = devices.choose(config, LauncherInfo())
    cpus = find_budget().count
    with torch_settings(config, device, 1):
        module = _trained_network(model, network, file)
        policy = _policy(module, config, device, options.seed, options.greedy, check)
        games = _play_all_games(envs, policy, options, config.max_episode_steps, cpus)

    settings = {name: getattr(config, name) for name in (*PROTOCOL, "max_episode_steps")}
    settings |= {"seed": options.seed, "greedy": options.greedy}
    return Evaluation(
        env_id=config.env_id,
        returns=[game.score for game in games],
        lengths=[game.length for game in games],
        truncated=sum(game.truncated for game in games),
        settings=settings,
        file=str(file),
        steps=model.steps,
    )


def _play_all_games(
    envs: EnvFactory, policy: Policy, options: EvalConfig, most_steps: int, cpus: int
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
            save = partial(_save_video, options.video)
        with _video_recorder(save, pool) as record:
            games += _play(pool, policy, quotas, most_steps, record)
    return games


def load_policy(path: Path, custom: NetworkFactory | None) -> nn.Module:
    with torch_settings(RunConfig(), torch.device("cpu"), torch.get_num_threads()):
        file, model = _most_trained(path)
        return _trained_network(model, custom, file).eval()


def _check_same_game(envs: EnvFactory, model: Model, file: Path) -> None:
    """Refuse another game than was trained on. Wrappers, such as reward clipping, may differ."""
    present = envs.describe()
    if present is None:  # Our own envs were made from the model's flags.
        return
    if model.config.env_id.startswith(CUSTOM_ENVS):
        result = _result_beside(file)
        stored = result.own_envs if result else None
        trained_on = stored
    else:
        trained_on = model.config.env_id
        stored = describe_atari_game(trained_on)
    if not stored or could_be_the_same_game(stored, present):
        return
    mismatch = f"{file} was trained on {trained_on}, and envs is {present}"
    if stored.startswith(ALE_CLASS):
        raise Refused(
            f"{mismatch}. Their first frames differ, so envs is another game, or has other "
            "settings that change the first frame, such as noop_max or use_fire_reset: make envs "
            f"as in training, or copy {file.name} to a new folder and evaluate that"
        )
    raise Refused(
        f"{mismatch}: give the same game, or play another with the module that load_policy gives"
    )


def _trained_network(model: Model, custom: NetworkFactory | None, file: Path) -> nn.Module:
    module = model.network(custom, file)
    if custom is None:
        return module
    result = _result_beside(file)
    architecture = Architecture(custom, model.spaces, is_custom=True)
    if result and not architecture.could_be(result.own_network):
        raise Refused(
            f"{file} is for another network: its tensors fit, but it was trained as "
            f"{result.own_network}, and network gives {architecture.describe()}"
        )
    return module


def _result_beside(file: Path) -> StoredResult | None:
    """Return the result that lies beside a model, which describes a caller's envs and network.

    A model that was copied elsewhere, or whose result is damaged, can still be evaluated.
    """
    if file.name not in (MODEL_FILE, CHECKPOINT_FILE) or not (file.parent / RESULT_FILE).exists():
        return None
    try:
        return read_result(file.parent)
    except Refused:
        return None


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
    policy = _policy(network, config, device, config.seed, False, check)
    with _video_recorder(save, pool) as record:
        _play(pool, policy, [1], config.max_episode_steps, record)


def _play(
    pool: Pool, policy: Policy, quotas: list[int], most_steps: int, record: Callable[[], None]
) -> list[FinishedGame]:
    """Play games, count the quotas down, and record the first env's first game.

    A caller's envs have no time limit of ours, and cannot be reset one by one. So an env whose game
    is cut sits out, and this returns when no other has games left.
    """
    games = []
    is_recording = True
    playing = {env for env, quota in enumerate(quotas) if quota}
    while playing:
        pool.step(policy(pool.frames))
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


def _policy(
    network: nn.Module,
    config: RunConfig,
    device: torch.device,
    seed: int,
    greedy: bool,
    check: Check,
) -> Policy:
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


def _save_video(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)


def _most_trained(path: Path) -> tuple[Path, Model]:
    """Load a file, or whichever of a folder's model and checkpoint was trained for longer.

    A run that was lengthened and then interrupted has a model that is behind its checkpoint.
    """
    if not path.is_dir():
        return path, load_model(path)
    saved = _saved_files(path, ["."]) or _saved_files(path, ["*", "*/D*"])
    if not saved:
        raise Refused(f"{path} holds neither {MODEL_FILE} nor {CHECKPOINT_FILE}: give such a file")
    folders = sorted({file.parent for file in saved})
    if len(folders) > 1:
        raise Refused(f"{path} holds {len(folders)} models: give one, such as {folders[0]}")
    models = {file: load_model(file) for file in saved}
    best = max(models, key=lambda file: models[file].steps or -1)
    return best, models[best]


def _saved_files(folder: Path, patterns: list[str]) -> list[Path]:
    """Return the models, and then the checkpoints, in the subfolders that match these patterns."""
    files: list[Path] = []
    for name in (MODEL_FILE, CHECKPOINT_FILE):
        for pattern in patterns:
            files += folder.glob(f"{pattern}/{name}")
    return files


@contextmanager
def _video_recorder(
    save: Callable[[bytes], None] | None, pool: Pool
) -> Iterator[Callable[[], None]]:
    """Give a function that adds the first env's screen to an MP4 file, for `save` at the end."""
    if save is None:
        yield lambda: None
        return
    if not isinstance(pool, AtariPool):
        raise Refused("a video needs envpool's games: wrap your own envs in RecordVideo")
    height, width, _ = pool.render().shape
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "game.mp4")
        encoder = extras.require("video", "a video").write_frames(
            str(draft),
            (width, height),
            fps=_CONSOLE_FRAMES_PER_SECOND / FRAMES_PER_STEP,
            macro_block_size=2,
        )
        with closing(encoder):
            encoder.send(None)
            yield lambda: encoder.send(pool.render())
        if not draft.exists():
            raise RunFailed("ffmpeg could not encode the video: see its message above")
        save(draft.read_bytes())
