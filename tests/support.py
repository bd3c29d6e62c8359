"""What several test files need: small flags, files, engines and real processes."""

import itertools
import json
import os
import pkgutil
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import torch

from ppo_atari import cli
from ppo_atari.config import Config
from ppo_atari.config.launch_protocol import ONE_NODE
from ppo_atari.engines import build_engine
from ppo_atari.engines.base import EngineSpec
from ppo_atari.envs.atari import AtariFactory
from ppo_atari.envs.vector import VectorEnvFactory
from ppo_atari.runtime.ranks import Ranks
from ppo_atari.training.loop import Seeds
from ppo_atari.util.folders import PACK

TESTS = Path(__file__).parent
ROOT = TESTS.parent
STAND_INS = TESTS / "stand_ins"
FORMAT_1 = TESTS / "fixtures" / "format-1"

SMALL = {"num_envs": 2, "num_steps": 8, "num_minibatches": 2, "update_epochs": 1, "device": "cpu"}
SHORT = {**SMALL, "num_iterations": 3, "warmup_iterations": 1}
ENDLESS = {**SHORT, "num_iterations": 10**6}

PPO_ATARI = [sys.executable, "-m", "ppo_atari"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TWO_RANKS = [*TORCHRUN, *ONE_NODE, "--nproc-per-node=2"]
MILABENCH = os.path.abspath(shutil.which(os.environ.get("MILABENCH", "")) or "")  # noqa: PTH100
MAIN = PACK / "main.py"
PATIENCE = 180  # It only ends a test that hangs.

# What Kubeflow gives the second of two pods.
POD = {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
POD |= {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_RDZV_ENDPOINT": "127.0.0.1:1"}
SECRETS = dict.fromkeys(("HF_TOKEN", "CUDA_LICENSE_KEY", "NCCL_PLUGIN_TOKEN"), "hunter2")


def words(values, **changes):
    return [f"--{name.replace('_', '-')}={value}" for name, value in (values | changes).items()]


def _no_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


def strict(text):
    return json.loads(text, parse_constant=_no_constant)


def result_in(folder):
    return strict(Path(folder, "result.json").read_text())


def lines_in(folder, name="iterations.jsonl"):
    return [strict(line) for line in Path(folder, name).read_text().splitlines()]


def events_in(path, event="data"):
    entries = map(json.loads, Path(path).read_text().splitlines())
    return [entry["data"] for entry in entries if entry["event"] == event]


def rates_in(path):
    return [data for data in events_in(path) if "rate" in data]


def has_iterations(folder, count):
    log = Path(folder, "iterations.jsonl")
    return log.exists() and log.read_bytes().count(b"\n") >= count


def ppo_atari_after(first, words):
    if first:
        first()
    cli.main(words)


def at_a_call(place, nth, act):
    """The nth call of that function becomes `act(real, *arguments)`. For a process of its own."""
    owner, name = place.rsplit(".", 1)
    owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
    real = getattr(owner, name)

    def counted(*arguments, **options):
        if next(calls) == nth:
            return act(real, *arguments, **options)
        return real(*arguments, **options)

    setattr(owner, name, counted)


def after_a_signal(number, real, *arguments, **options):
    os.kill(os.getpid(), number)
    return real(*arguments, **options)


class Trainee:
    """An engine outside the loop."""

    def __init__(self, envs=None, cpus=2, on="cpu", ranks=None, stream=0, **flags):
        config = Config(**SMALL | flags | ({"num_envs": envs.num_envs} if envs else {}))
        self.config = config.resolved(cpus, accelerated=False, world_size=1)
        envs = VectorEnvFactory(envs) if envs else AtariFactory(self.config)
        self.seeds = Seeds(self.config.seed, self.config.num_envs, stream)
        self.actions = envs.spaces.actions
        place = torch.device(on), cpus, ranks or Ranks()
        spec = EngineSpec(self.config, envs, self.seeds.games(), *place)
        self.engine = build_engine(replace(spec, uses_graphs=bool(self.config.cudagraphs)))

    def collect(self, number=1):
        noise = self.seeds.action_noise(number, self.config.num_steps, self.actions)
        self.trajectory, _ = self.engine.play(self.engine.pools, noise)

    def minibatches(self, number=1):
        return self.engine.algorithm.minibatches(self.seeds.minibatch_generator(number))

    def update(self, number=1, learning_rate=2.5e-4, minibatches=None):
        engine, batch = self.engine, self.batch().to(self.engine.device)
        samples = torch.from_numpy(self.minibatches(number) if minibatches is None else minibatches)
        engine.hand_over()
        losses = engine.learn(batch, samples.to(engine.device), learning_rate)
        return engine.summarise(losses, batch).figures

    def iterate(self, number=1, learning_rate=2.5e-4):
        self.collect(number)
        return self.update(number, learning_rate)

    def batch(self):
        return self.engine.algorithm.targets(self.trajectory)

    def flat(self, part="weights"):
        return flat(self.engine.state().tensors[part])


def flat(tensors):
    return torch.cat([tensor.flatten() for _, tensor in sorted(tensors.items())])


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
