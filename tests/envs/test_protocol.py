from pathlib import Path

import numpy as np
import pytest

from ppo_atari.config import RunConfig
from ppo_atari.envs.atari import AtariFactory
from support import SHORT, result_in, strict, words

MACHADO = {
    "repeat_action_probability": 0.25,
    "full_action_space": True,
    "episodic_life": False,
    "noop_max": 0,
}


def screens_of_two_seeds(**flags):
    """After the same actions."""
    pool = AtariFactory(RunConfig(env_id="Pong-v5", **flags)).open(slice(0, 2), [1, 2], threads=1)
    for action in np.random.default_rng(0).integers(6, size=60):
        pool.step(np.array([action, action]))
    return pool.frames


@pytest.mark.parametrize(
    ("flags", "is_random"),
    [
        ({}, True),
        ({"noop_max": 0}, False),
        ({"noop_max": 0, "repeat_action_probability": 0.25}, True),
    ],
    ids=["no-op starts", "neither", "sticky actions"],
)
def test_only_no_op_starts_and_sticky_actions_make_a_game_random(flags, is_random):
    assert np.array_equal(*screens_of_two_seeds(**flags)) != is_random


@pytest.mark.parametrize(("episodic_life", "episodes"), [(True, 5), (False, 1)])
def test_a_game_is_scored_once_whether_or_not_a_life_ends_an_episode(episodic_life, episodes):
    pool = AtariFactory(RunConfig(episodic_life=episodic_life)).open(slice(0, 1), [1], threads=1)
    ends = 0
    while not pool.take_games():
        ends += int(pool.step(np.ones(1, np.int64)).terminated[0])
    assert ends == episodes


def test_the_protocol_is_stored_followed_by_eval_and_part_of_the_workload(run, refused):
    said = run("train", *words(SHORT | MACHADO, output_dir="a", env_id="ALE/Breakout-v5"))
    assert "sticky actions are off" not in said.err
    assert MACHADO.items() <= result_in("a")["config"].items()
    assert "--full-action-space, --no-episodic-life, --noop-max 0" in run("report", "a").out

    evaluate = ["eval", "a", "--episodes=1", "--max-episode-steps=5", "--save", "saved/e.json"]
    printed = strict(run(*evaluate, "--json").out)
    assert strict(Path("saved/e.json").read_text()) == printed
    assert MACHADO.items() <= printed["settings"].items()
    assert printed["human_normalised"] is None  # The game was cut short.
    assert "is taken already" in refused(*evaluate)

    run("train", *words(SHORT, output_dir="b"))
    whole = strict(run("eval", "b", "--episodes=1", "--json").out)
    assert whole["human_normalised"] == pytest.approx((whole["returns"][0] - 1.7) / (30.5 - 1.7))
    assert "--repeat-action-probability 0.25 and 0.0" in refused("compare", "a", "b")


@pytest.mark.parametrize("given", ["--noop-max=-1", "--repeat-action-probability=1.5"])
def test_values_that_would_crash_envpool_are_refused(refused, given):
    assert given.partition("=")[0] in refused("train", given)
