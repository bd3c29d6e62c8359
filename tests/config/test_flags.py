import pickle
from dataclasses import asdict, fields, replace

import pytest
import tyro

import ppo_atari
from ppo_atari import Config, Refused
from ppo_atari.algorithms import ALGORITHMS
from ppo_atari.algorithms.ppo import Ppo
from ppo_atari.commands.train import read_flags
from ppo_atari.config.config import VoirOptions
from ppo_atari.config.flags import (
    PUBLISHED_VALUES,
    WITHOUT_PPO_FLAGS,
    Role,
    TrainingFlags,
    flags_marked,
    override,
)
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.launch.workloads import read_workload
from ppo_atari.util.folders import PACK
from support import SHORT
from toys import cues


def test_each_flag_has_one_role():
    assert sorted(name for role in Role for name in flags_marked(role)) == sorted(vars(Config()))


def test_config_has_a_field_for_each_flag_and_it_is_none_if_left_out():
    assert asdict(Config()) == {field.name: None for field in fields(TrainingFlags)}


@pytest.mark.parametrize(
    "config",
    [
        Config(algorithm="impala", num_steps=128),
        replace(Config(), algorithm="impala", num_steps=128),
        replace(Config(num_steps=128), algorithm="impala"),
        Config(**asdict(Config(algorithm="impala", num_steps=128))),
        tyro.cli(Config, args=["--algorithm=impala", "--num-steps=128"]),
        pickle.loads(pickle.dumps(Config(algorithm="impala", num_steps=128))),
    ],
)
def test_a_value_that_equals_a_default_is_kept_and_the_rest_are_the_algorithms(config):
    assert config.given == {"algorithm": "impala", "num_steps": 128}
    resolved = config.resolved(1, False, 1)
    assert (resolved.num_steps, resolved.update_epochs) == (128, 1)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_results_config_gives_the_same_run_again(algorithm):
    first = ppo_atari.train(Config(**SHORT, algorithm=algorithm), envs=cues(2))
    again = ppo_atari.train(replace(Config(**first.config), output_dir="again"), envs=cues(2))
    assert again.config | {"output_dir": None} == first.config | {"output_dir": None}
    assert again.recent_return == first.recent_return
    with pytest.raises(Refused, match="batch_size 16 is derived"):
        Config(**first.config | {"num_steps": 4})


def test_just_the_algorithms_that_are_built_on_ppo_have_its_flags():
    others = [name for name, algorithm in ALGORITHMS.items() if not issubclass(algorithm, Ppo)]
    assert sorted(WITHOUT_PPO_FLAGS) == sorted(others)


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


@pytest.mark.parametrize("batch", [{}, {"batch_size": 16}])
def test_a_stored_config_with_another_env_count_is_told_what_to_leave_out(batch):
    stored = Config(num_envs=2, num_steps=8).resolved(1, False, 1).as_json()
    changed = stored | batch | {"num_envs": 4}
    with pytest.raises(Refused, match="set minibatch_size and batch_size to None"):
        Config(**changed)
    config = Config(**changed | {"minibatch_size": None, "batch_size": None}).resolved(1, False, 1)
    assert (config.num_minibatches, config.minibatch_size) == (1, 32)


@pytest.mark.parametrize(
    ("changes", "ranks", "warns"),
    [
        ({}, 1, False),
        ({"total_timesteps": 47}, 1, False),
        ({"total_timesteps": 64}, 1, True),
        ({"total_timesteps": 64}, 2, False),
        ({"total_timesteps": 64, "num_iterations": None}, 1, False),
    ],
)
def test_a_length_in_steps_is_not_lost_silently(caplog, changes, ranks, warns):
    stored = Config(num_envs=2, num_steps=8, num_iterations=2).resolved(1, False, 1).as_json()
    config = Config(**stored | changes)
    config.warn_if_lengths_disagree(config.with_defaults(), ranks)
    assert ("is ignored, because --num-iterations 2" in caplog.text) == warns


@pytest.mark.parametrize("typed", [[], ["--num-iterations=50"], ["--total-timesteps=999999"]])
def test_no_shipped_workload_has_two_lengths_whichever_the_user_types(typed):
    for path in [PACK / "dev.yaml", *PACK.glob("configs/*.yaml")]:
        words = [*read_workload(path).argv, *typed]
        config = read_flags(words, LauncherInfo(typed_flags=typed), VoirOptions())
        assert config.num_iterations is None or config.total_timesteps is None


def test_a_run_warns_once_of_two_lengths_and_its_resume_does_not(caplog):
    first = ppo_atari.train(Config(**SHORT, output_dir="first"), envs=cues(2))
    ppo_atari.train(Config(resume="first", num_iterations=9), envs=cues(2))
    assert "is ignored" not in caplog.text
    longer = first.config | {"total_timesteps": 640, "output_dir": None}
    ppo_atari.train(Config(**longer), envs=cues(2))
    assert caplog.text.count("--total-timesteps 640 is ignored") == 1
