"""A caller's envs: their true scores, and telling them from other envs."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward, RecordEpisodeStatistics, TimeLimit
from gymnasium.wrappers import vector as vector_wrappers

import ppo_atari
from ppo_atari.config import Config
from ppo_atari.envs.description import could_be_the_same_game
from ppo_atari.envs.vector import VectorEnvFactory
from ppo_atari.errors import Refused
from support import SHORT
from toys import Cue, Steady, cues, vector


class Generous(Steady):
    def reward(self, action):
        return 25.0


class Lives(gym.Wrapper):
    """An episode ends at every second step, and the game goes on."""

    is_game_over = True

    def reset(self, **options):
        if self.is_game_over:
            self.frame, _ = self.env.reset(**options)
        return self.frame, {}

    def step(self, action):
        self.frame, reward, self.is_game_over, truncated, info = self.env.step(action)
        return self.frame, reward, self.unwrapped.steps % 2 == 0, truncated, info


def recorded_and_clipped(env):
    return ClipReward(RecordEpisodeStatistics(env), -1, 1)


def recorded_and_clipped_together(envs):
    return vector_wrappers.ClipReward(vector_wrappers.RecordEpisodeStatistics(envs), -1, 1)


def play(envs, steps, choose_action=lambda: 0):
    """Return the finished games, and the rewards that a run would learn from."""
    pool = VectorEnvFactory(envs).open(slice(0, envs.num_envs), [1], threads=1)
    rewards = [pool.step(np.full(envs.num_envs, choose_action())).reward for _ in range(steps)]
    return pool.take_games(), np.array(rewards)


@pytest.mark.parametrize(
    "make",
    [
        lambda: vector(*(recorded_and_clipped(Generous(length)) for length in (4, 6))),
        lambda: vector(*(Lives(recorded_and_clipped(Generous(length))) for length in (4, 6))),
        lambda: recorded_and_clipped_together(vector(Generous(4), Generous(6, True))),
    ],
    ids=["each env", "with lives", "the vector env"],
)
def test_a_score_is_the_games_own_under_a_reward_clip(make):
    games, rewards = play(make(), steps=20)
    assert {(game.env, game.score, game.length) for game in games} == {(0, 100, 4), (1, 150, 6)}
    assert rewards.max() == 1


def test_a_callers_envpool_gives_whole_games_with_unclipped_scores():
    import envpool

    envs = envpool.make_gymnasium("Qbert-v5", num_envs=1, episodic_life=True, reward_clip=True)
    generator = np.random.default_rng(0)
    (game, *_), rewards = play(envs, steps=500, choose_action=lambda: generator.integers(6))
    assert game.length > 200  # Four lives, not one.
    assert game.score >= 25 * rewards[: game.pool_step].sum() > 0


@pytest.mark.parametrize("clips", [True, False])
@pytest.mark.parametrize(
    "wrap",
    [
        vector_wrappers.RecordEpisodeStatistics,
        vector_wrappers.NormalizeReward,
        recorded_and_clipped_together,
    ],
)
def test_ale_pys_clipping_gets_a_warning_under_any_wrapper(caplog, wrap, clips):
    ale = pytest.importorskip("ale_py.vector_env")
    VectorEnvFactory(wrap(ale.AtariVectorEnv("qbert", 1, reward_clipping=clips)))
    assert ("scores may be clipped" in caplog.text) == clips


def test_ale_pys_envs_are_refused_if_they_say_that_they_clip(caplog):
    pytest.importorskip("ale_py")
    with pytest.raises(Refused, match="reward_clipping=False"):
        VectorEnvFactory(gym.make_vec("ALE/Pong-v5", 1))
    VectorEnvFactory(gym.make_vec("ALE/Pong-v5", 1, reward_clipping=False))
    assert "clipped" not in caplog.text


def test_the_trial_for_clipping_changes_no_later_frame():
    ale = pytest.importorskip("ale_py.vector_env")
    tried, fresh = (ale.AtariVectorEnv("qbert", 1, repeat_action_probability=0.25) for _ in "ab")
    VectorEnvFactory(tried)
    assert np.array_equal(tried.reset(seed=3)[0], fresh.reset(seed=3)[0])
    for actions in np.random.default_rng(0).integers(6, size=(100, 1)):
        assert np.array_equal(tried.step(actions)[0], fresh.step(actions)[0])


def own_envpool(game, **settings):
    import envpool

    return VectorEnvFactory(envpool.make_gymnasium(game, **{"num_envs": 1} | settings))


def test_an_envpool_is_known_by_its_game_and_settings_and_not_by_its_seed():
    stored = own_envpool("Seaquest-v5", seed=1).describe()
    same = own_envpool("Seaquest-v5", seed=2, num_envs=2)
    assert same.describe() == stored
    assert same.could_be("AtariGymnasiumEnvPool 1a2b3c4d")  # As version 0.1.0 stored it.
    sticky = own_envpool("Seaquest-v5", repeat_action_probability=0.25)
    assert not sticky.could_be(stored)
    assert could_be_the_same_game(stored, sticky.describe())


def test_ale_pys_games_are_told_apart_as_version_0_1_stored_them():
    ale = pytest.importorskip("ale_py.vector_env")
    stored = VectorEnvFactory(ale.AtariVectorEnv("pong", 1)).describe()
    assert stored.startswith("AtariVectorEnv ")
    recorded = vector_wrappers.RecordEpisodeStatistics(ale.AtariVectorEnv("pong", 1))
    assert not VectorEnvFactory(recorded).could_be(stored)
    stored_by_0_1 = stored.removesuffix(" under no vector wrapper")
    assert VectorEnvFactory(recorded).could_be(stored_by_0_1)
    assert not VectorEnvFactory(ale.AtariVectorEnv("qbert", 1)).could_be(stored_by_0_1)


def test_a_resume_refuses_an_added_vector_wrapper():
    folder = ppo_atari.train(Config(**SHORT), envs=cues(2)).output_dir
    clipped = vector_wrappers.ClipReward(cues(2), 0, 0.1)
    with pytest.raises(Refused, match="envs= is <Cue instance> under ClipReward"):
        ppo_atari.train(Config(resume=folder, num_iterations=9), envs=clipped)


def test_wrappers_tell_envs_apart_unless_they_only_look_on():
    class RecordVideo(gym.Wrapper):
        pass

    plain = VectorEnvFactory(cues(2))
    assert plain.describe() == "<Cue instance> under no vector wrapper"
    assert VectorEnvFactory(vector(RecordVideo(Cue()))).describe() == plain.describe()
    assert plain.could_be("<RecordVideo<Cue instance>>")
    assert not plain.could_be(VectorEnvFactory(vector(TimeLimit(Cue(), 5))).describe())
    assert not plain.could_be(VectorEnvFactory(recorded_and_clipped_together(cues(2))).describe())


@pytest.mark.parametrize(
    ("stored", "present", "is_same"),
    [
        ("<Cue instance>", "<TimeLimit<Cue<Cue-v0>>> under ClipReward", True),
        ("<Maze<Easy-v0>>", "<Maze<Hard-v0>>", False),
        ("<AtariEnv<ALE/MsPacman-v5>>", "<Skip<AtariEnv<MsPacmanNoFrameskip-v4>>>", True),
        ("<AtariEnv<MsPacman-v5>>", "envpool ms_pacman (settings 1a2b3c4d)", True),
        ("<AtariEnv<Pong-v5>>", "envpool qbert (settings 1a2b3c4d)", False),
        ("AtariVectorEnv 1a2b3c4d", "AtariVectorEnv 1a2b3c4d under ClipReward", True),
        ("AtariVectorEnv 1a2b3c4d", "AtariVectorEnv 00000000", False),
        ("AtariGymnasiumEnvPool 1a2b3c4d", "envpool qbert (settings 00000000)", True),
        ("Mazes 1a2b3c4d", "Mazes for Easy-v0", True),
        ("Mazes", "Races", False),
    ],
)
def test_games_differ_only_where_both_descriptions_tell(stored, present, is_same):
    assert could_be_the_same_game(stored, present) == is_same


def test_a_model_is_evaluated_on_its_own_game_under_any_wrappers():
    folder = ppo_atari.train(Config(**SHORT), envs=vector(Generous(4), Generous(4))).output_dir
    with pytest.raises(Refused, match=r"trained on <Generous instance>.* envs is <Cue instance>"):
        ppo_atari.evaluate(folder, episodes=1, envs=cues(1))
    wrapped = vector(Lives(recorded_and_clipped(Generous(4))))
    assert ppo_atari.evaluate(folder, episodes=2, envs=wrapped).returns == [100, 100]


def test_ale_pys_game_with_another_first_frame_is_refused_with_the_way_on():
    ale = pytest.importorskip("ale_py.vector_env")
    folder = ppo_atari.train(Config(**SHORT), envs=ale.AtariVectorEnv("breakout", 2)).output_dir
    envs = ale.AtariVectorEnv("breakout", 1, use_fire_reset=False)
    with pytest.raises(Refused, match=r"another game, or has other settings .* copy the model"):
        ppo_atari.evaluate(folder, envs=envs)
    copy = shutil.copy(folder / "model.pt", "model.pt")
    assert ppo_atari.evaluate(copy, episodes=1, envs=envs, max_episode_steps=5).lengths == [5]
