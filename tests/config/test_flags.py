import copy
import pickle
from dataclasses import asdict, replace

import pytest
import tyro

from ppo_atari.config import Config
from ppo_atari.config.flags import PUBLISHED_VALUES, Role, flags_marked, override


def test_each_flag_has_one_role():
    assert sorted(name for role in Role for name in flags_marked(role)) == sorted(vars(Config()))


@pytest.mark.parametrize(
    ("config", "given"),
    [
        (Config(), set()),
        (Config(env_id="Breakout-v5", seed=1), {"env_id", "seed"}),
        (replace(Config(), resume="r"), {"resume"}),
        (replace(Config(engine="fast"), seed=2), {"engine", "seed"}),
        (Config(**asdict(Config(seed=2))), {"seed"}),
        (Config(**vars(Config(seed=2))), {"seed"}),
        (tyro.cli(Config, args=["--seed=2"]), {"seed"}),
        (pickle.loads(pickle.dumps(Config(seed=1))), {"seed"}),
        (copy.deepcopy(Config(seed=1)), {"seed"}),
    ],
)
def test_a_config_knows_what_it_was_given(config, given):
    assert set(config.given) == given


def test_flags_that_were_not_given_take_the_algorithms_published_values(monkeypatch):
    before = Config(seed=2)
    monkeypatch.setitem(PUBLISHED_VALUES, "ppo", {"num_steps": 20, "gamma": 0.9})
    assert (Config().num_steps, Config(num_steps=128).num_steps) == (20, 128)
    assert Config(num_steps=128).resolved(1, False, 1).num_steps == 128
    assert Config(**vars(before)) == before


def test_a_typed_flag_displaces_the_one_that_would_hide_it():
    workload = {"num_envs": 128, "num_iterations": 33, "seed": 2}
    assert override(workload, {"envs_per_cpu": 2}) == {
        "num_iterations": 33,
        "seed": 2,
        "envs_per_cpu": 2,
    }
    assert "num_iterations" not in override(workload, {"total_timesteps": 1000})
    assert override({"num_minibatches": 16}, {"minibatch_size": 64}) == {"minibatch_size": 64}
    assert override({"minibatch_size": 64}, {"num_minibatches": 16}) == {"num_minibatches": 16}


@pytest.mark.parametrize(
    ("cpus", "accelerated", "envs"), [(1, False, 4), (2, False, 8), (3, True, 24), (64, True, 512)]
)
def test_the_defaults_minibatches_have_256_rows_on_any_machine(cpus, accelerated, envs):
    config = Config().resolved(cpus, accelerated, world_size=2)
    assert (config.num_envs, config.num_minibatches) == (envs, envs // 2)
    assert config.minibatch_size == 256


@pytest.mark.parametrize(
    ("steps", "rows", "count"),
    [(10, 256, 1), (340, 256, 1), (350, 256, 2), (1000, 300, 3), (7, 1, 7)],
)
def test_the_batch_is_cut_into_the_count_that_comes_nearest_to_the_size(steps, rows, count):
    config = Config(num_envs=1, num_steps=steps, minibatch_size=rows).resolved(1, False, 1)
    assert (config.num_minibatches, config.minibatch_size) == (count, -(-steps // count))
    assert replace(config, num_minibatches=1).minibatch_size == steps


@pytest.mark.parametrize("algorithm", PUBLISHED_VALUES)
def test_stored_flags_keep_their_count_of_minibatches(algorithm):
    stored = Config(algorithm=algorithm, num_minibatches=2).resolved(1, False, 1).as_json()
    assert Config(**stored).resolved(8, False, 1).as_json() == stored
