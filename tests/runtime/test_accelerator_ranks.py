"""Two ranks, each on a simulated accelerator of its own."""

from functools import partial
from pathlib import Path

import pytest
import torch

import scenarios
from ppo_atari import Refused, RunFailed
from remote import as_ranks
from scenarios import CAPTURED, GAME, TOLERANCES, assert_alike
from support import flat, lines_in, result_in

pytestmark = pytest.mark.toy_atari

RANK = GAME | {"device": "cudasim"}


def two_ranks(simulators, flags, **first):
    """`first` goes to the first rank's scenario."""
    call = partial(scenarios.train_as_a_rank, flags)
    return as_ranks(simulators, partial(call, **first), call)


def test_they_make_the_update_that_two_ranks_on_cpus_make(simulators):
    (on_cpu, _), _ = two_ranks(simulators, RANK | {"device": "cpu"})
    for how in ({}, CAPTURED | {"self_check": True}):
        (first, _), (second, _) = two_ranks(simulators, RANK | how)
        assert [one.result.resources["device"] for one in (first, second)] == [
            "cudasim:0",
            "cudasim:1",
        ]
        assert torch.equal(flat(first.state.weights), flat(second.state.weights))
        assert_alike(first, on_cpu, TOLERANCES["fp32"])
    assert first.result.self_check["passed"]


@pytest.mark.parametrize("on", ["cudasim", "cpu"])
def test_the_wait_for_a_late_rank_is_communication_and_votes_are_few(simulators, run, on):
    flags = RANK | {"device": on, "cudagraphs": on != "cpu", "num_envs": 1}
    flags |= {"num_minibatches": 6, "output_dir": "out", "warmup_iterations": 1}
    (first, votes), _ = two_ranks(simulators, flags, waits=1.5)
    # One for all 10 sums, one for the gather, one for the callback, and three as the run ends.
    assert votes[-1] == 6
    last = first.iterations[-1]
    assert last.phases["communication"] > 1.5
    assert (last.device_seconds or 0) < last.seconds - 1.5
    assert "The bottleneck is communication" in run("report", "out", "--json").out


@pytest.mark.parametrize(
    ("fault", "on_both", "named"),
    [
        ("a policy with frozen inputs", False, r"'logits' is off by [^']* on rank 1"),
        ("a gradient that is not summed", True, r"'gradient of conv1.weight'"),
    ],
)
def test_a_mismatch_fails_all_ranks(simulators, fault, on_both, named):
    # One rank that asks for the check is enough.
    healthy = partial(scenarios.train, RANK | {"num_envs": 1}, fault if on_both else None)
    faulty = partial(scenarios.train, RANK | {"num_envs": 1, "self_check": True}, fault)
    for error in as_ranks(simulators, healthy, faulty):
        with pytest.raises(RunFailed, match=f"CPU, {named}"):
            raise error


def test_two_ranks_on_one_gpu_are_refused(simulators):
    for error in two_ranks(simulators, RANK | {"device": "cudasim:0"}):
        assert isinstance(error, Refused)
        assert "ranks 0 and 1 would both use one GPU, the simulated accelerator of" in str(error)
    assert not Path("runs").exists()


def test_a_signal_between_two_votes_stops_both_and_the_run_resumes(simulators):
    flags = RANK | CAPTURED | {"num_envs": 1, "num_minibatches": 3}
    flags |= {"update_epochs": 2, "checkpoint_every": 9, "output_dir": "out"}
    call = partial(scenarios.command, "train", **flags)
    first, second = as_ranks(simulators, call, partial(call, signal_at_step=8))
    assert first[0] == second[0] == 143
    assert result_in("out")["status"] == "interrupted"

    resume = partial(scenarios.command, "train", resume="out")
    assert as_ranks(simulators, resume, resume) == [(0, 6), (0, 6)]
    assert [line["iteration"] for line in lines_in("out")] == [1, 2]


def test_a_signal_ends_a_long_update(simulators):
    flags = RANK | CAPTURED | {"num_envs": 1, "num_minibatches": 6, "update_epochs": 1000}
    call = partial(scenarios.command, "train", **flags)
    for status, steps in as_ranks(simulators, partial(call, signal_at_step=5), call):
        assert status == 143
        assert steps <= 105
