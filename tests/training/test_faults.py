"""Real processes and real signals."""

import resource
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from ppo_atari.engines.fast.engine import FastEngine
from ppo_atari.host.memory import FLAGS_TO_LOWER
from ppo_atari.training.storage.checkpoint import load_checkpoint
from support import (
    ENDLESS,
    SHORT,
    after_a_signal,
    at_a_call,
    has_iterations,
    lines_in,
    result_in,
    strict,
    words,
)

pytestmark = pytest.mark.toy_atari

HOURS_OF_UPDATE = {"update_epochs": 1000, "num_steps": 256, "num_minibatches": 512}
LONG_ROLLOUT = {"num_steps": 20_000, "num_envs": 1}
REFERENCE = {"engine": "reference"}


@pytest.fixture
def signalled(fork):
    def signalled(place, nth, number, **flags):
        flags = SHORT | {"num_iterations": 6, "checkpoint_every": 1, "output_dir": "out"} | flags
        signal_there = partial(at_a_call, place, nth, partial(after_a_signal, number))
        return fork("train", *words(flags), first=signal_there)

    return signalled


def resumes_whole(run):
    run("train", "--resume", "out")
    assert [line["iteration"] for line in lines_in("out")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("place", "nth", "number", "flags"),
    [
        ("envpool.make", 1, signal.SIGTERM, {}),
        ("ppo_atari.envs.atari.AtariPool.send", 5, signal.SIGINT, LONG_ROLLOUT),
        ("ppo_atari.envs.atari.AtariPool.send", 5, signal.SIGTERM, REFERENCE | {"num_steps": 2000}),
        ("torch._fused_adam_", 5, signal.SIGTERM, HOURS_OF_UPDATE),
        ("torch.Tensor.backward", 5, signal.SIGINT, HOURS_OF_UPDATE | REFERENCE),
    ],
    ids=["env creation", "rollout", "reference rollout", "update", "reference update"],
)
def test_a_signal_ends_the_run_without_finishing_the_phase(signalled, place, nth, number, flags):
    child = signalled(place, nth, number, **flags)
    assert child.wait() == 128 + number
    assert "Traceback" not in child.output
    assert (result_in("out")["status"], lines_in("out")) == ("interrupted", [])


def test_a_signal_saves_the_last_finished_iteration(signalled, run):
    place = "ppo_atari.engines.fast.tuned_cnn_learner.TunedLearner.step"
    child = signalled(place, 7, signal.SIGTERM, checkpoint_every=None)
    assert child.wait() == 143
    assert "interrupted after 48 steps, with 2 rates\nTo continue, give --resume" in child.output
    checkpoint = load_checkpoint(Path("out/checkpoint.pt"))
    assert (checkpoint.counters.iterations, checkpoint.engine.optimiser.steps) == (3, 6)
    assert "over 1 game" in run("eval", "out", "--episodes=1", "--max-episode-steps=5").out
    resumes_whole(run)


@pytest.mark.parametrize(
    ("number", "status", "saved"),
    [(signal.SIGTERM, "interrupted", 3), (signal.SIGKILL, "running", 2)],
)
def test_a_signal_inside_a_checkpoint_write(signalled, run, number, status, saved):
    # The parts and the result, twice, are put in place first. Then comes iteration 0's checkpoint.
    signalled("os.replace", 7, number).wait()
    assert result_in("out")["status"] == status
    assert load_checkpoint(Path("out/checkpoint.pt")).counters.iterations == saved
    assert strict(run("report", "out", "--json").out)["fail"] == 1
    resumes_whole(run)


@pytest.mark.parametrize(
    ("room", "every"), [(1_000_000, 1), (5_000, 10**6)], ids=["checkpoint", "log"]
)
def test_a_full_disk_leaves_whole_files_and_no_success(fork, room, every):
    child = fork("train", *words(ENDLESS, checkpoint_every=every, output_dir="out"))
    child.until(lambda: has_iterations("out", 2))
    resource.prlimit(child.popen.pid, resource.RLIMIT_FSIZE, (room, room))
    assert child.wait() == 1
    assert "cannot be written" in child.output
    assert result_in("out")["status"] == "failed"
    assert len(lines_in("out")) >= load_checkpoint(Path("out/checkpoint.pt")).counters.iterations


def test_a_folder_in_use_is_not_resumed_twice(fork, refused):
    child = fork("train", *words(ENDLESS, checkpoint_every=10**6, output_dir="out"))
    child.until(lambda: has_iterations("out", 1))
    assert "in use by a running process" in refused("train", "--resume", "out")


def test_running_out_of_memory_names_the_flags_to_lower(run, monkeypatch):
    monkeypatch.setattr(FastEngine, "learn", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    said = run("train", *words(SHORT, output_dir="out"), status=1).err
    assert f"out of memory: {FLAGS_TO_LOWER}" in said
    assert result_in("out")["status"] == "failed"
