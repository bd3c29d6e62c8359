import numpy as np
import pytest

import ppo_atari
from ppo_atari import Config, RunFailed
from ppo_atari.envs.atari import AtariFactory
from ppo_atari.envs.game_names import atari_ids, resolve_game
from support import SHORT, lines_in, result_in, words
from toys import Steady, vector

pytestmark = pytest.mark.slow


def play(game, steps, limit=27_000):
    source, generator = (
        AtariFactory(Config(env_id=game, max_episode_steps=limit).with_defaults()),
        np.random.default_rng(0),
    )
    pool = source.open(slice(0, 1), [1], threads=1)
    played = [pool.step(generator.integers(source.spaces.actions, size=1)) for _ in range(steps)]
    return played, pool.take_games()


def test_two_games_cut_by_the_time_limit_log_their_own_scores():
    config = Config(**SHORT | {"num_envs": 1})
    result = ppo_atari.train(config, envs=vector(Steady(10, ends_by_time_limit=True)))
    game = {"env": 0, "return": 10, "length": 10, "truncated": True}
    assert lines_in(result.output_dir, "episodes.jsonl") == [
        game | {"step": 10},
        game | {"step": 21},
    ]


def test_a_game_of_several_lives_logs_one_unclipped_score():
    played, (first, *_) = play("SpaceInvaders-v5", 1200)
    steps = played[: first.pool_step]
    assert sum(step.terminated[0] for step in steps) == 3
    assert first.length == len(steps) - 2
    assert first.score >= 5 * sum(step.reward[0] for step in steps) > 0
    assert not first.truncated


def test_a_game_without_lives_logs_one_score():
    played, (game,) = play("Pong-v5", 1300)
    assert game.score == sum(step.reward[0] for step in played[: game.pool_step]) <= -15
    assert not played[game.pool_step].mask[0]


def test_the_emulators_time_limit_is_not_a_real_end():
    played, ended = play("Pong-v5", 45, limit=20)
    assert [(game.length, game.truncated) for game in ended] == [(20, True), (20, True)]
    assert not any(step.terminated[0] for step in played)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("breakout", "runs as Breakout-v5"),
        ("Breakout", "runs as Breakout-v5"),
        ("ALE/Breakout-v5", "sticky actions are off"),
        ("BreakoutNoFrameskip-v4", "the frame skip is 4"),
    ],
)
def test_other_names_for_a_game(run, name, said):
    assert said in run("train", *words(SHORT, env_id=name, output_dir="out")).err
    assert result_in("out")["config"]["env_id"] == "Breakout-v5"


@pytest.mark.parametrize("command", ["train", "bench", "sweep", "prepare"])
@pytest.mark.parametrize(
    ("name", "said"),
    [("Brekout", "try Breakout-v5"), ("CartPole-v1", "not an Atari"), ("Ant-v5", "not an Atari")],
)
def test_what_is_no_atari_game_is_refused(refused, command, name, said):
    line = refused(command, "--env-id", name)
    assert said in line
    assert f"--env-id {name!r}" in line


def test_every_atari_id_steps_or_gets_a_readable_error():
    ids, errors = atari_ids(), []
    for env_id in ids:
        assert resolve_game(env_id) == env_id
        try:
            (step,), _ = play(env_id, 1)
            assert step.frames.shape == (1, 4, 84, 84)
        except RunFailed as error:
            errors.append(str(error))
    assert len(ids) - len(errors) >= 100, errors
