import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import ppo_atari
from ppo_atari.config import Config
from ppo_atari.envs.vector import VectorEnvFactory
from ppo_atari.errors import Refused
from support import ROOT, SHORT, lines_in
from toys import LEARNS_CUES, Cue, cues, vector


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_other_autoreset_modes_are_refused_by_name(mode):
    with pytest.raises(Refused, match=mode.name):
        ppo_atari.train(envs=vector(Cue(), autoreset_mode=mode))


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("action_space", gym.spaces.Box(-1, 1)),
        ("action_space", gym.spaces.MultiDiscrete([2, 2])),
        ("observation_space", gym.spaces.Box(0, 1, (4, 84, 84))),
        ("observation_space", gym.spaces.Box(0, 255, (4, 8, 8), np.uint8)),
        ("observation_space", gym.spaces.Dict({"a": gym.spaces.Discrete(2)})),
    ],
)
def test_other_spaces_are_refused_by_name(name, space):
    setattr(env := Cue(), name, space)
    with pytest.raises(Refused, match=f"{name.replace('_', ' ')} {type(space).__name__}"):
        ppo_atari.train(envs=vector(env))


def test_ale_pys_vector_env(caplog):
    ale = pytest.importorskip("ale_py.vector_env")
    envs = ale.AtariVectorEnv("breakout", num_envs=2, max_num_frames_per_episode=120)
    result = ppo_atari.train(Config(**SHORT | {"num_steps": 24}), envs=envs)
    games = lines_in(result.output_dir, "episodes.jsonl")
    assert "reward_clipping=False" in caplog.text
    assert len(games) >= 4
    assert all(game["truncated"] and 15 <= game["length"] <= 30 for game in games)
    with pytest.raises(Refused, match="(?i)same_?step"):  # noqa: RUF043
        ppo_atari.train(envs=ale.AtariVectorEnv("pong", 1, autoreset_mode=AutoresetMode.SAME_STEP))


def test_a_torchrl_env_exposed_through_gymnasium_is_learned():
    torchrl = pytest.importorskip("torchrl.envs")

    def make():
        return torchrl.GymWrapper(Cue(), categorical_action_encoding=True)

    manual = (ROOT / "docs/training.md").read_text()
    names = {"make_torchrl_env": make}
    exec(re.search(r"A TorchRL env.*?```py\n(.*?)```", manual, re.S)[1], names)
    envs = names["envs"]
    assert ppo_atari.train(Config(**LEARNS_CUES), envs=envs).recent_return > 9


def test_an_asynchronous_envpool_is_refused_by_its_batch_size():
    import envpool

    with pytest.raises(Refused, match="batch_size=2 for its 4 envs"):
        ppo_atari.train(envs=envpool.make_gymnasium("Pong-v5", num_envs=4, batch_size=2))
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((40, 44), "hw"),
        ((40, 44, 3), "hwc"),
        ((50, 40, 44), "chw"),
        ((4, 40, 44, 1), "shwc"),
        ((4, 40, 44, 3), "shwc"),
        ((4, 3, 40, 44), "schw"),
        ((40, 44, 4, 1), "hwsc"),
    ],
)
def test_stacks_and_colours_become_channels(shape, axes):
    env = Cue(shape)
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    env._draw = lambda: image
    pool = VectorEnvFactory(vector(env)).open(slice(0, 1), [1], threads=1)
    in_order = np.einsum(f"{axes}->{axes.replace('hw', '')}hw", image)
    assert np.array_equal(pool.frames, in_order.reshape(1, -1, 40, 44))


def test_stacked_frames_train():
    assert ppo_atari.train(Config(**SHORT), envs=cues(2, shape=(4, 84, 84, 1))).status == "ok"
