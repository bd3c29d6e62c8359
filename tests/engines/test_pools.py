import threading
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import scenarios
from ppo_atari import Config
from ppo_atari.engines.fast.arrangement import arrange
from ppo_atari.envs.atari import AtariPool
from scenarios import CAPTURED, GAME, SIMULATED
from support import PATIENCE, SHORT, Trainee, result_in, words

pytestmark = pytest.mark.toy_atari


@pytest.mark.parametrize(
    ("flags", "cpus", "pools"),
    [
        ({}, 16, 4),
        ({"cudagraphs": True}, 16, 8),
        ({}, 2, 2),
        ({"num_envs": 128}, 8, 8),
        ({"num_envs": 128}, 48, 2),
        ({"num_envs": 1}, 16, 1),
        ({"env_pools": 5}, 16, 5),
    ],
)
def test_an_accelerators_pool_count_follows_the_budget_and_the_flags(flags, cpus, pools):
    config = Config(**flags).resolved(cpus, accelerated=True, world_size=1)
    envs = SimpleNamespace(fixed_count=None)
    spec = SimpleNamespace(config=config, cpu_budget=cpus, device=torch.device("cuda"), envs=envs)
    assert arrange(spec).pools == pools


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
