from functools import partial
from unittest.mock import patch

import pytest
import torch

import scenarios
from fleets import write_lines
from folders import output_folder, steady
from ppo_atari import RunFailed
from ppo_atari.engines.fast.learner import AutogradLearner
from ppo_atari.engines.fast.players import Player
from ppo_atari.engines.fast.streams import MINIBATCHES_IN_FLIGHT
from ppo_atari.networks.base import forward
from ppo_atari.results.iterations import RunCounters
from ppo_atari.runtime.device import DeviceSpan
from ppo_atari.training import limit
from ppo_atari.training.loop import Loop
from remote import as_ranks
from scenarios import CAPTURED, EAGER, GAME, SIMULATED, TOLERANCES, TOY, assert_alike
from simulated_accelerator.streams import Fault
from support import flat, lines_in, strict
from toys import cues

pytestmark = pytest.mark.toy_atari

OVERLAPPED = GAME | {"overlap": True, "num_iterations": 3}
IMPALA = {"algorithm": "impala"}


def test_each_rollout_is_played_with_the_weights_from_one_update_earlier(trainee, engine):
    made = trainee(cues(2), engine=engine, overlap=True, num_iterations=4, learning_rate=0.01)
    weights, learnt = [made.engine.state().weights], []
    targets = made.engine.algorithm.targets

    def noting(trajectory):
        frames = made.engine.played_frames(made.config.num_steps).flatten(0, 1).clone()
        learnt.append((frames, trajectory.values[:-1].flatten()))
        return targets(trajectory)

    made.engine.algorithm.targets, lags = noting, []
    for iteration in Loop(made.engine, made.seeds, RunCounters()).iterations(warmup=False):
        weights.append(made.engine.state().weights)
        lags.append(iteration.policy_lag)
        assert sum(iteration.phases.values()) == pytest.approx(iteration.seconds)

    def players(frames, values):
        networks = map(made.engine.architecture.with_weights, weights)
        return [
            n
            for n, x in enumerate(networks)
            if torch.allclose(forward(x, frames)[1], values, atol=1e-4)
        ]

    assert [players(*rollout) for rollout in learnt] == [[0], [0], [1], [2]]
    assert lags == [0, 1, 1, 1]


def test_steps_and_games_count_when_they_have_been_learnt_from():
    flags = TOY | {"num_iterations": 3}
    in_turn, overlapped = (scenarios.train(flags | {"overlap": x}, toys=2) for x in (False, True))
    games = [
        [[(game.step, game.env) for game in x.episodes] for x in run.iterations]
        for run in (in_turn, overlapped)
    ]
    assert games[0] == games[1] == [[], [(20, 0), (20, 1)], [(42, 0), (42, 1)]]
    assert overlapped.result.steps == 48
    assert in_turn.iterations[0].losses == overlapped.iterations[0].losses
    assert in_turn.iterations[1].losses != overlapped.iterations[1].losses
    assert [x.policy_lag for x in in_turn.iterations] == [0, 0, 0]


@pytest.mark.parametrize(
    "how",
    [EAGER, CAPTURED | {"env_pools": 1}, IMPALA | {"engine": "reference"}, IMPALA | CAPTURED],
    ids=["PPO", "PPO captured, one pool", "IMPALA reference", "IMPALA captured"],
)
def test_an_accelerator_gives_the_results_of_a_cpu(accelerator, how):
    flags = OVERLAPPED | how
    on_cpu = scenarios.train(flags | {"cudagraphs": False})
    found = accelerator(scenarios.train, flags | {"self_check": True})
    assert_alike(found, on_cpu, TOLERANCES["fp32"])
    last = found.iterations[-1]
    assert sum(last.phases.values()) == pytest.approx(last.seconds)
    assert (last.learner_seconds is None) == ("engine" in how)


def test_the_resnet_in_bf16_passes_the_self_check(accelerator):
    flags = TOY | IMPALA | {"network": "resnet", "precision": "bf16", "num_iterations": 1}
    check = accelerator(scenarios.train, flags | {"self_check": True}, toys=2).result.self_check
    assert all(error <= check["tolerances"][name] * 0.6 for name, error in check["errors"].items())


def launches(flags, device_is_slow):
    """The order of the pools' steps and the optimiser's steps, and the final weights."""
    order = []

    def noted(owner, name, letter):
        method = getattr(owner, name)
        return patch.object(owner, name, lambda *given: order.append(letter) or method(*given))

    is_over = patch.object(DeviceSpan, "is_over", lambda _: not device_is_slow)
    with noted(Player, "act", "a"), noted(AutogradLearner, "step", "L"), is_over:
        weights = flat(scenarios.train(flags).state.weights)
    return "".join(order), weights


def test_minibatches_go_between_the_steps_a_few_at_a_time_and_speed_changes_no_result(simulator):
    flags = OVERLAPPED | SIMULATED | {"num_iterations": 2, "num_minibatches": 4, "env_pools": 1}
    (fast, weights), (slow, same) = (simulator(launches, flags, x) for x in (False, True))
    assert fast.endswith("LaLaLaLaaaa")
    assert slow.endswith("LaLaaaaaaLL") and MINIBATCHES_IN_FLIGHT == 2
    assert torch.equal(weights, same)


@pytest.mark.parametrize(
    "fault",
    [
        "an actor that reads the learner's weights",
        "a learner that reads the actor's frames",
        "streams that start too early",
    ],
)
def test_the_simulator_catches_a_race(simulator, fault):
    with pytest.raises(Fault, match="two streams use the same memory"):
        simulator(scenarios.train, OVERLAPPED | SIMULATED | EAGER, fault)


def train_without_the_simulators_rules(flags, fault):
    with patch("simulated_accelerator.streams.Allocation.__init__", _forgetful):
        return scenarios.train(flags, fault)


def _forgetful(allocation):
    class Nothing(dict):
        def __setitem__(self, *_):
            pass

    allocation.reads = allocation.writes = Nothing()


def test_the_self_check_catches_an_actor_that_reads_weights_during_an_update(simulator):
    """As it must on a real GPU, which has no rules to enforce."""
    flags = OVERLAPPED | SIMULATED | EAGER | {"self_check": True}
    with pytest.raises(RunFailed, match=r"CPU, '(logits|values)' is off"):
        simulator(
            train_without_the_simulators_rules, flags, "an actor that reads the learner's weights"
        )


@pytest.mark.parametrize(
    ("fault", "on"),
    [("an actor that keeps its first weights", SIMULATED), ("an update before the rollout", {})],
)
def test_another_lag_gives_other_results(simulator, fault, on):
    flags = OVERLAPPED | {"learning_rate": 0.003}
    with pytest.raises(AssertionError, match="differ"):
        assert_alike(simulator(scenarios.train, flags | on, fault), scenarios.train(flags), 0.03)


def test_two_ranks_on_accelerators_match_two_on_cpus_and_stop_together(simulators):
    flags = OVERLAPPED | IMPALA | {"self_check": True}
    on_cpu, on_devices = (
        as_ranks(simulators, *[partial(scenarios.train, flags | {"device": on})] * 2)
        for on in ("cpu", "cudasim")
    )
    assert torch.equal(*(flat(one.state.weights) for one in on_devices))
    assert_alike(on_devices[0], on_cpu[0], TOLERANCES["fp32"])

    endless = flags | {"device": "cudasim", "self_check": False, "num_iterations": 999}
    call = partial(scenarios.command, "train", **endless, output_dir="out")
    ends = as_ranks(simulators, call, partial(call, signal_at_step=3))
    assert [status for status, _ in ends] == [143, 143]


def test_target_kl_is_refused(refused):
    assert "drop --overlap" in refused("train", "--overlap", "--target-kl=0.01")


@pytest.mark.parametrize(
    ("update", "learner", "said", "bottleneck"),
    [(0.3, 0.98, "the actor waited", "update"), (0.01, 0.4, "the learner waited", "emulation")],
)
def test_the_report_says_which_side_waited(run, update, learner, said, bottleneck):
    changes = {"config": {"overlap": True}, "resources": {"device": "cuda:0"}}
    folder = output_folder("out", steady(1000), status="ok", **changes)
    times = {"phases": {"emulation": 1 - update, "update": update}, "learner_seconds": learner}
    write_lines(folder / "iterations.jsonl", [x | times | {"seconds": 1} for x in lines_in(folder)])
    report = run("report", folder).out
    assert said in report
    assert f"The bottleneck is {bottleneck}" in report
    waiting = strict(run("report", folder, "--json").out)["waiting"]
    assert waiting == pytest.approx({"actor": update, "learner": 1 - learner})


@pytest.mark.parametrize(("on", "expected"), [("cpu", 750), ("meta", 1000)])
def test_only_an_accelerator_overlaps_in_the_limit(trainee, monkeypatch, on, expected):
    engine = trainee(cues(2), overlap=True).engine
    monkeypatch.setattr(limit, "emulator_rate", lambda *_: 3000)
    monkeypatch.setattr(limit, "arithmetic_rate", lambda *_: 1000 * engine.costs.flop_per_step(1))
    monkeypatch.setattr(limit, "release_cached_memory", lambda _: None)
    found = limit.measure(engine.config, engine.costs, torch.device(on), 1, lambda: None)
    assert found.steps_per_second == pytest.approx(expected)
