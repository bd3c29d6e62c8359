"""Prints, as JSON, the limit's G and E, or the milliseconds that each part of the engine takes."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import ppo_atari
from ppo_atari.algorithms import ppo
from ppo_atari.config import Config, ResolvedConfig
from ppo_atari.engines.fast.engine import FastEngine, run_out
from ppo_atari.envs.atari import AtariFactory
from ppo_atari.host.cpus import find_budget
from ppo_atari.results.segments import read_parts
from ppo_atari.training.loop import Seeds
from ppo_atari.training.storage.opening import OpenRun
from ppo_atari.training.storage.recorder import Files
from ppo_atari.training.storage.state import RunState

from .engines import limit_for, spec_for

_SECONDS = 0.5
_WIDE = Config(num_envs=8, num_minibatches=4)
_WORKLOADS = {
    "resnet": replace(_WIDE, network="resnet"),
    "impala": Config(algorithm="impala", num_envs=32),
}


def milliseconds(call: Callable[[], object]) -> float:
    call()
    times: list[float] = []
    while sum(times) < _SECONDS or len(times) < 3:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


@torch.no_grad()
def engine_parts(config: ResolvedConfig, games: AtariFactory, cpus: int) -> dict[str, float]:
    seeds = Seeds(config.seed, config.num_envs)
    spec = spec_for(config, games, torch.device("cpu"), cpus)
    with closing(FastEngine(spec)) as engine:
        noise = seeds.action_noise(1, config.num_steps, games.spaces.actions)
        trajectory, _ = engine.play(engine.pools, noise)
        pool, batch = engine.pools[0], engine.algorithm.targets(trajectory)
        envs, minibatches = (
            len(pool.frames),
            torch.arange(config.batch_size).view(config.num_minibatches, -1),
        )
        actor, step_noise = engine.rollout.actors[0], noise[0, :envs]
        actions = np.random.default_rng(0).integers
        values = torch.ones(config.num_steps + 1, config.num_envs)
        ends = values[1:] == 0
        epoch = milliseconds(lambda: run_out(engine.learner.epoch(batch, minibatches)))
        return {
            "env step": milliseconds(lambda: pool.step(actions(games.spaces.actions, size=envs))),
            "inference": milliseconds(lambda: (actor.infer()[:, :-1] + step_noise).argmax(1)),
            "advantages": milliseconds(
                lambda: ppo.advantages(values[1:], values, ends, ends, config)
            ),
            "minibatch update": epoch / config.num_minibatches,
        }


def logging_part() -> dict[str, float]:
    """Both logs and TensorBoard's events, for a real iteration."""
    iterations: list[ppo_atari.Iteration] = []
    with tempfile.TemporaryDirectory() as scratch:
        config = Config(
            num_envs=8, update_epochs=1, num_iterations=1, output_dir=Path(scratch, "a")
        )
        ppo_atari.train(config, on_iteration=iterations.append)
        run, opened = (
            RunState(config.resolved(1, False, 1), read_parts(Path(scratch, "a"))),
            OpenRun(config.with_defaults()),
        )
        with opened.exit_stack:
            files = Files(Path(scratch, "b"), run, opened)
            return {"logging": milliseconds(lambda: files.record(iterations[0]))}


def main(asked: str) -> dict[str, float]:
    cpus = find_budget().count
    config = _WORKLOADS.get(asked, _WIDE).resolved(cpus, accelerated=False, world_size=1)
    games = AtariFactory(config)
    if asked == "parts":
        return engine_parts(config, games, cpus) | logging_part()
    measured = limit_for(config, torch.device("cpu"), cpus)
    return {
        "G, GFLOP/s": measured.gflops or 0,
        "E, steps/s": measured.emulator_steps_per_second,
        "limit, steps/s": measured.steps_per_second,
    }


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])))
