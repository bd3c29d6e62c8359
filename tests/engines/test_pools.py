import threading
from contextlib import closing
from functools import partial
from unittest.mock import patch

import pytest
import torch

import scenarios
from ppo_atari import Config
from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.work_division import arrange
from ppo_atari.envs.atari import AtariFactory, AtariPool
from scenarios import CAPTURED, EAGER, GAME, SIMULATED
from support import PATIENCE, SHORT, Trainee, result_in, words

pytestmark = pytest.mark.toy_atari


def pool_threads(flags, cpus, has_spare_cpus=False):
    config = Config(**flags).resolved(cpus, accelerated=True, world_size=1)
    spec = EngineSpec(
        config, AtariFactory(config), [], torch.device("cuda"), cpus, has_spare_cpus=has_spare_cpus
    )
    return arrange(spec).pool_threads


@pytest.mark.parametrize(
    ("flags", "cpus", "pools"),
    [
        ({}, 16, 4),  # As it was measured on an H100.
        (CAPTURED, 16, 4),
        (EAGER, 16, 4),
        ({}, 2, 2),
        ({"num_envs": 128}, 8, 4),
        ({"num_envs": 128}, 48, 2),
        ({"num_envs": 1}, 16, 1),
        ({"env_pools": 5}, 16, 5),
    ],
)
def test_an_accelerators_pools_follow_the_budget_and_each_may_use_all_of_it(flags, cpus, pools):
    assert pool_threads(flags, cpus) == [cpus] * pools


@pytest.mark.parametrize(
    ("flags", "cpus", "threads"),
    [({}, 4, [1] * 4), ({}, 1, [1]), ({}, 6, [1, 2, 1, 2]), ({"env_pools": 2}, 16, [8, 8])],
)
def test_pools_share_a_budget_that_is_smaller_than_the_cpu_mask(flags, cpus, threads):
    assert pool_threads(flags, cpus, has_spare_cpus=True) == threads


@pytest.mark.two_cpus
def test_a_run_keeps_its_emulators_within_its_budget(simulator, refused):
    resources = simulator(scenarios.train, GAME | SIMULATED | {"cpus": 1}).result.resources
    assert (resources["env_pools"], resources["env_threads"]) == (1, 1)
    assert "the CPU budget is 1" in refused("train", *words(SHORT, cpus=1, env_pools=2))


def play_with_one_pool_held(flags, held):
    """That pool's first step ends only when the others have taken all of theirs."""
    on = torch.device(flags["device"])
    with torch.accelerator.device_index(on.index):
        made = Trainee(on=on, **flags)
        pools, steps = made.engine.pools, made.config.num_steps
        received, others_done = [], threading.Event()

        def receive(number, real):
            assert number != held or others_done.wait(PATIENCE), "the held pool stalled them"
            received.append(number)
            if len(received) >= steps * (len(pools) - 1):
                others_done.set()
            return real()

        for number, pool in enumerate(pools):
            pool.receive = partial(receive, number, pool.receive)
        with closing(made.engine):
            return made.iterate(), made.flat(), received


@pytest.mark.parametrize(
    "flags", [{"device": "cpu"}, SIMULATED | CAPTURED], ids=["cpu", "captured"]
)
def test_a_pool_that_stalls_holds_up_no_other_and_the_order_changes_no_result(simulator, flags):
    flags = flags | {"num_envs": 3, "env_pools": 3}
    (losses, weights, order), (other_losses, other_weights, other_order) = (
        simulator(play_with_one_pool_held, flags, held) for held in (0, 2)
    )
    assert (order[-8:], other_order[-8:]) == ([0] * 8, [2] * 8)
    assert losses == other_losses
    assert torch.equal(weights, other_weights)


def fail_while_playing(flags, where):
    """Returns the error, and how many of the engine's threads outlive it."""
    threads = threading.active_count()
    broken = patch.object(AtariPool, where, side_effect=OSError("the emulator broke"))
    with broken, pytest.raises(OSError) as error:
        scenarios.train(flags)
    return str(error.value), threading.active_count() - threads


@pytest.mark.parametrize("where", ["send", "receive"], ids=["serving", "waiting"])
def test_an_error_in_any_thread_ends_the_rollout(simulator, where):
    assert simulator(fail_while_playing, GAME | SIMULATED, where) == ("the emulator broke", 0)


def test_the_pool_count_is_stored(run):
    run("train", *words(SHORT, env_pools=1, cpus=2, output_dir="out"))
    assert result_in("out")["resources"]["env_pools"] == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"env_pools": 3}, "more than --num-envs 2"),
        ({"env_pools": 2, "engine": "reference"}, "one pool"),
    ],
)
def test_a_pool_count_that_cannot_work_is_refused(refused, flags, cause):
    assert cause in refused("train", *words(SHORT | flags))
