import gc
import os
import signal
import sys
import threading
import tracemalloc
from contextlib import contextmanager

import envpool  # noqa: F401  Loading it sets environment variables, once.
import pytest
import torch

import ppo_atari
from ppo_atari import Config
from support import SHORT, result_in
from toys import cues

pytestmark = pytest.mark.toy_atari


def surroundings():
    return (
        os.sched_getaffinity(0),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        torch.get_num_threads(),
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        torch.backends.cudnn.deterministic,
        torch.backends.cudnn.conv.fp32_precision,
        set(threading.enumerate()),
        dict(os.environ),
    )


def test_train_returns_its_result_and_leaves_the_caller_as_it_was(capsys):
    torch.set_num_threads(3)
    before, seen = surroundings(), []
    result = ppo_atari.train(Config(**SHORT), on_iteration=seen.append)
    ppo_atari.evaluate(result.output_dir, episodes=1, max_episode_steps=5)
    assert surroundings() == before
    assert [iteration.total_steps for iteration in seen] == [16, 32, 48]
    assert result.as_json() == result_in(result.output_dir)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "error", [FileNotFoundError(2, "No such file", "a.csv"), MemoryError()], ids=repr
)
def test_a_callbacks_error_comes_back_as_it_is_and_fails_the_run(error):
    def fail(_):
        raise error

    before = surroundings()
    with pytest.raises(type(error)) as raised:
        ppo_atari.train(Config(**SHORT, output_dir="out"), envs=cues(2), on_iteration=fail)
    assert raised.value is error
    assert surroundings() == before
    assert result_in("out")["error"] == (str(error) or "MemoryError")


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_callers_torch_modes_change_nothing(engine):
    def losses():
        seen = []
        ppo_atari.train(Config(**SHORT, engine=engine), envs=cues(2), on_iteration=seen.append)
        return seen[-1].losses

    expected = losses()
    with (
        torch.no_grad(),
        torch.inference_mode(),
        torch.autocast("cpu"),
        in_float64(),
        torch.device("meta"),
    ):
        assert losses() == expected


def test_a_long_run_holds_on_to_nothing():
    held = []

    def watch(iteration):
        if iteration.iteration == 20:
            tracemalloc.start()
        if iteration.iteration in (60, 160):
            gc.collect()
            sys._clear_type_cache()  # It keeps a few thousand attribute names.
            held.append(tracemalloc.take_snapshot())

    try:
        config = Config(**SHORT | {"num_iterations": 160, "num_minibatches": 1, "cpus": 1})
        ppo_atari.train(config, envs=cues(2), on_iteration=watch)
    finally:
        tracemalloc.stop()
    ours = [tracemalloc.Filter(True, "*/ppo_atari/*")]
    early, late = (len(snapshot.filter_traces(ours).traces) for snapshot in held)
    assert late - early < 50  # One object kept from each iteration would give 100.
