"""Runs that a test can have made in another process. They return only what is on the CPU."""

import itertools
import os
import signal
import time
from contextlib import ExitStack, nullcontext
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch.distributed as dist

import ppo_atari
from planted import plant
from ppo_atari import Config, cli
from ppo_atari.algorithms.base import Losses
from ppo_atari.engines import build_engine
from ppo_atari.engines.base import EngineState
from ppo_atari.engines.fast.engine import FastEngine
from ppo_atari.engines.fast.learner import AutogradLearner
from simulated_accelerator import streams
from support import SMALL, relative_error, words
from toys import cues

TOY = SMALL | {"num_iterations": 2, "warmup_iterations": 0, "cpus": 1}
# Two pools on an accelerator, masked rows, and a learning rate that changes.
GAME = TOY | {"num_steps": 6, "max_episode_steps": 4, "self_check": False, "cpus": 2}
SIMULATED = {"device": "cudasim:1"}  # Not 0, which is current unless the product says otherwise.
BUILD_ENGINE = "ppo_atari.training.run.build_engine"
CAPTURED = {"cudagraphs": True}
EAGER = {"cudagraphs": False}
# In fp32 most errors are near 1e-5, but one ReLU that rounding switches gives 0.01.
TOLERANCES = {"fp32": 0.03, "tf32": 0.15, "bf16": 0.3}


class Trained(NamedTuple):
    result: ppo_atari.Result
    iterations: list[ppo_atari.Iteration]
    state: EngineState


class Stop(Exception):
    pass


def train(flags, fault=None, planted_after=None, stop_after=None, toys=0, network=None):
    """`fault` is there from the start, or from the end of iteration `planted_after`."""
    iterations, engines = [], []
    with ExitStack() as stack:

        def build(spec):
            engines.append(build_engine(spec))
            return engines[0]

        def note(iteration):
            iterations.append(iteration)
            if iteration.iteration == planted_after:
                stack.enter_context(plant(fault))
            if iteration.iteration == stop_after:
                raise Stop

        stack.enter_context(plant(fault) if fault and not planted_after else nullcontext())
        stack.enter_context(patch(BUILD_ENGINE, build))
        envs = cues(toys) if toys else None
        result = ppo_atari.train(Config(**flags), envs=envs, on_iteration=note, network=network)
    return Trained(result, iterations, engines[0].state())


def assert_alike(actual, expected, tolerance):
    for ours, theirs in zip(actual.iterations, expected.iterations, strict=True):
        assert ours.episodes == theirs.episodes, "the games differ"
    for part in (next(iter(expected.state.optimiser.tensors)), "weights"):
        for name, tensor in expected.state.tensors[part].items():
            # On a black screen a bias near 0 decides its ReLU, so rounding can decide its gradient.
            if name.endswith("weight") or tolerance == TOLERANCES["fp32"]:
                error = relative_error(actual.state.tensors[part][name], tensor)
                assert error <= tolerance, f"the {part} of {name} differ by {error}"
    for ours, theirs in zip(actual.iterations, expected.iterations, strict=True):
        for name in Losses._fields:
            close = pytest.approx(theirs.losses[name], rel=tolerance / 2, abs=tolerance / 500)
            assert ours.losses[name] == close, f"the {name} differs"


def traffic_of_an_iteration(flags):
    """The simulator's counts for the second iteration's rollout and update."""
    counts = []

    def counted(method):
        def call(*arguments):
            if method.__name__ == "play":
                streams.traffic.clear()
            result = method(*arguments)
            counts.append(dict(streams.traffic))
            streams.traffic.clear()
            return result

        return patch.object(FastEngine, method.__name__, call)

    with counted(FastEngine.play), counted(FastEngine.summarise):
        train(flags)
    return counts[-2:]


def train_as_a_rank(flags, waits=0.0):
    """Returns the run, and the count of the host's votes in each iteration.

    The first vote after each rollout lasts `waits` seconds, as it does if another rank is late.
    """
    play, all_reduce, votes = FastEngine.play, dist.all_reduce, [0]

    def noted(*arguments):
        votes.append(0)
        return play(*arguments)

    def counted(tensor, op=dist.ReduceOp.SUM, **options):
        time.perf_counter.skip(0 if votes[-1] else waits)
        votes[-1] += op == dist.ReduceOp.MAX
        return all_reduce(tensor, op, **options)

    with patch.object(FastEngine, "play", noted), patch.object(dist, "all_reduce", counted):
        trained = train(flags)
    return trained, votes[1:]


def command(*given, signal_at_step=None, **flags):
    """`ppo-atari`, which may get SIGTERM at an optimiser step. Returns its status and its steps."""
    step, steps = AutogradLearner.step, itertools.count(1)

    def signalled(*arguments):
        if next(steps) == signal_at_step:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(*arguments)

    with patch.object(AutogradLearner, "step", signalled):
        return cli.run([*given, *words(flags)]), next(steps) - 1
