import os
import re
import signal
import threading
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import ranked
import scenarios
from children import rank_variables
from ppo_atari.engines.fast.engine import FastEngine
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.networks.base import Architecture
from ppo_atari.training.storage.checkpoint import load_checkpoint
from remote import as_ranks
from support import (
    ENDLESS,
    MAIN,
    SHORT,
    TWO_RANKS,
    after_a_signal,
    at_a_call,
    flat,
    has_iterations,
    lines_in,
    rates_in,
    relative_error,
    result_in,
    words,
)

pytestmark = pytest.mark.toy_atari


def test_two_ranks_give_the_update_of_one_process_on_the_joined_batch(simulators, trainee):
    by_rank = as_ranks(simulators, ranked.update_with_each_engine, ranked.update_with_each_engine)
    for engine in ("fast", "reference"):
        (losses, _), (first, second), minibatches = zip(
            *(own[engine] for own in by_rank), strict=True
        )
        assert torch.equal(flat(first.weights), flat(second.weights))

        alone = trainee(engine=engine, num_envs=2 * ranked.ENVS, **ranked.FLAGS)
        start = alone.flat()
        alone.collect()
        expected = alone.update(minibatches=ranked.joined(minibatches))
        assert losses == pytest.approx(expected, rel=0.01, abs=1e-4)
        assert relative_error(flat(first.weights) - start, alone.flat() - start) < 0.02


def test_benchs_ranks_listen_on_loopback_emit_their_totals_and_end_with_it(fork, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "a-clusters-own")
    flags = words(ENDLESS, precision="fp32", update_epochs=4, target_kl=1e-9, max_episode_steps=5)
    child = fork(
        "bench",
        "--config=gpus",
        "--processes=2",
        "--run-name=run",
        "--no-probe",
        "--no-self-check",
        *flags,
    )
    out = Path("base/runs/run/torch_ppo_atari_envpool-gpus")
    child.until(
        lambda: has_iterations(out, 3) and Path(f"{out}.0.data").read_text().count('"rate"') > 1
    )
    sockets = [one for process in child.family() for one in process.net_connections()]
    assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}
    child.signal(signal.SIGKILL)
    child.wait_for_family()
    assert not child.survivors()
    assert result_in(out)["status"] == "interrupted"
    lines, result = lines_in(out), result_in(out)
    assert (result["steps"], result["resources"]["world_size"]) == (32 * len(lines), 2)
    assert all(line["phases"]["communication"] > 0 and line["epochs"] == 1 for line in lines)
    emitted = [data["rate"] for data in rates_in(f"{out}.0.data")]
    assert emitted == [32 / x["seconds"] for x in lines[1:]][: len(emitted)]
    assert {game["env"] for game in lines_in(out, "episodes.jsonl")} == {0, 1, 2, 3}


def test_ranks_stop_together_when_one_runs_out_of_time(simulators):
    flags = ENDLESS | {"output_dir": "out", "warmup_iterations": 0}
    second = flags | {"max_seconds": 0.02, "output_dir": "second"}
    both = as_ranks(simulators, *(partial(scenarios.train, own) for own in (flags, second)))
    assert both[0].result.steps == both[1].result.steps > 0
    assert result_in("out")["status"] == "ok"
    assert not Path("second").exists()


def test_a_signal_to_one_rank_stops_both_and_the_run_resumes(spawn, refused, simulators):
    flags = words(ENDLESS, checkpoint_every=10**6, output_dir="out")
    # torchrun loads torch, and so would hand on a mask of one CPU.
    child = spawn(*TWO_RANKS, MAIN, *flags, env=os.environ | {"OMP_PROC_BIND": "close"})
    child.until(lambda: has_iterations("out", 2))
    child.trainers()[1].send_signal(signal.SIGTERM)
    assert child.wait() != 0
    assert not child.survivors()
    assert result_in("out")["status"] == "interrupted"
    assert result_in("out")["resources"]["cpus_shared"] == (len(os.sched_getaffinity(0)) < 2)

    assert "trained by 2 ranks" in refused("train", "--resume", "out")
    done = len(lines_in("out"))
    resume = partial(scenarios.command, "train", resume="out", max_seconds=1e-6)
    as_ranks(simulators, resume, resume)
    assert [line["iteration"] for line in lines_in("out")] == list(range(1, done + 2))


def with_the_timeout_nearly_over(collect, *arguments):
    """gloo keeps its own clock."""
    gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
    assert gloo.options._timeout == timedelta(hours=1)
    dist.distributed_c10d._set_pg_timeout(timedelta(milliseconds=1))
    return collect(*arguments)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda n: n.name)
def test_a_rank_that_dies_or_hangs_ends_the_other(fork, number):
    flags = words(ENDLESS, output_dir="out", peer_timeout=3600, checkpoint_every=1000)
    at_the_third_rollout = partial(at_a_call, "ppo_atari.engines.FastEngine.play", 3)
    hurry = partial(at_the_third_rollout, with_the_timeout_nearly_over)
    fail = partial(at_the_third_rollout, partial(after_a_signal, number))
    ours, theirs = rank_variables(2)
    first = fork("train", *flags, variables=ours, first=hurry if number == signal.SIGSTOP else None)
    fork("train", *flags, variables=theirs, first=fail)
    assert first.wait() != 0
    assert "another rank has died or stopped answering" in result_in("out")["error"]
    assert load_checkpoint(Path("out/checkpoint.pt")).counters.iterations == len(lines_in("out"))


def fail_alone_where_parting_is_a_collective():
    def fail(*_):
        raise RunFailed("this rank's device was lost")

    dist.destroy_process_group = threading.Event().wait
    at_a_call("ppo_atari.engines.FastEngine.play", 3, fail)


def test_a_rank_that_fails_alone_says_why_and_ends_the_other(fork):
    flags, (ours, theirs) = words(ENDLESS, output_dir="out", peer_timeout=3600), rank_variables(2)
    first = fork("train", *flags, variables=ours)
    second = fork("train", *flags, variables=theirs, first=fail_alone_where_parting_is_a_collective)
    assert (second.wait(), first.wait()) == (1, 1)
    assert "error: this rank's device was lost" in second.output


def train_with_a_compiler_that_does_nothing(flags):
    with patch.object(torch, "compile", lambda function, **_: function):
        return scenarios.train(flags, toys=2)


def test_ranks_keep_one_policy_if_only_one_of_them_compiles(simulators):
    train, flags = train_with_a_compiler_that_does_nothing, SHORT | {"self_check": False}
    both = as_ranks(simulators, partial(train, flags | {"compile": True}), partial(train, flags))
    assert torch.equal(*(flat(trained.state.weights) for trained in both))


def test_a_loss_that_is_not_finite_stops_all_ranks(simulators):
    flags = SHORT | {"output_dir": "out", "learning_rate": 1e9, "update_epochs": 4}
    for error in as_ranks(simulators, *[partial(scenarios.train, flags)] * 2):
        assert "no longer finite" in str(error)
    assert result_in("out")["status"] == "failed"


def test_ranks_that_differ_in_what_they_learn_are_refused(simulators):
    second = SHORT | {"anneal_lr": False, "gamma": 0.5, "target_return": 3, "cpus": 1}
    for error in as_ranks(simulators, *(partial(scenarios.train, own) for own in (SHORT, second))):
        assert isinstance(error, Refused)
        assert re.findall(r"(--\S+) differs", str(error)) == [
            "--target-return",
            "--anneal-lr",
            "--gamma",
        ]


def train_with_other_weights(flags, after_the_start):
    """As on a CPU that rounds the first weights differently, or one that makes an error later."""
    initial, update = Architecture.initial, FastEngine.learn

    def spoil(engine, *arguments):
        engine.parameters()[0][7] += 0.01
        return update(engine, *arguments)

    other_start = patch.object(Architecture, "initial", lambda self, seed: initial(self, seed + 1))
    with patch.object(FastEngine, "learn", spoil) if after_the_start else other_start:
        return scenarios.train(flags, toys=2)


def test_ranks_start_from_the_first_ones_weights_and_must_end_equal(simulators):
    first = partial(scenarios.train, SHORT, toys=2)
    both = as_ranks(simulators, first, partial(train_with_other_weights, SHORT, False))
    assert torch.equal(*(flat(trained.state.weights) for trained in both))
    for error in as_ranks(simulators, first, partial(train_with_other_weights, SHORT, True)):
        assert "rank 1 have drifted from those of rank 0, first in 'hidden.weight'" in str(error)
