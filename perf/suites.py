"""What one round of each suite measures. Figures come as a table's title, a row and a value."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ppo_atari.config.launch_protocol import ONE_NODE

from .timing import ROOT, Trainer, Work, busy_process, environment, time_in_turns, time_trainer

Contenders = dict[str, Trainer]
Figures = Iterator[tuple[str, str, float]]

EARLIER = "fast, at that commit"
LIMIT, LIMIT_ROW = "The limit", "limit, steps/s"
PARTS = "Parts of the fast engine at 8 envs and 4 minibatches, ms"
OURS = ["-m", "perf.trainers.ours", "--device", "cpu"]
WIDE = Work(envs=8, minibatches=4, measured=4)
DEFAULT = Work(envs=8, minibatches=2, measured=8, steps=64)  # What `make single` does on two CPUs.
NARROW = Work(envs=2, minibatches=16, measured=6)
RESNET = Work(envs=8, minibatches=4, measured=1, more_flags=("--network", "resnet"))
IMPALA = Work(
    envs=32, minibatches=1, measured=12, warmup=2, steps=20, more_flags=("--algorithm", "impala")
)
RESNET_RATES = "ResNet of width 1, 8 envs, 4 minibatches, steps/s"
IMPALA_RATES = "IMPALA, Nature CNN, 32 envs, steps/s"
OWN_LIMITS = {RESNET_RATES: "The limit for the ResNet", IMPALA_RATES: "The limit for IMPALA"}


def speed(contenders: Contenders) -> Figures:
    yield from _helper("limit", LIMIT)
    for work in (DEFAULT, WIDE):
        title = f"{work.envs} envs, {work.minibatches} minibatches, steps/s"
        yield from _rates(title, contenders, work)


def resnet(contenders: Contenders) -> Figures:
    yield from _helper("resnet", OWN_LIMITS[RESNET_RATES])
    yield from _rates(RESNET_RATES, _ours_and(contenders, "Stable-Baselines3"), RESNET)


def impala(contenders: Contenders) -> Figures:
    yield from _helper("impala", OWN_LIMITS[IMPALA_RATES])
    yield from _rates(IMPALA_RATES, _ours_and(contenders), IMPALA)


def parts(_: Contenders) -> Figures:
    yield from _helper("parts", PARTS)


def busy(contenders: Contenders) -> Figures:
    work = replace(NARROW, measured=3)
    quiet = time_in_turns(contenders, work)
    with busy_process():
        disturbed = time_in_turns(contenders, work)
    for name in contenders:
        kept = disturbed[name].steps_per_second / quiet[name].steps_per_second
        yield "2 envs beside one busy process, % of the quiet rate", name, 100 * kept


def memory(contenders: Contenders) -> Figures:
    work, title = Work(envs=128, minibatches=16, measured=1), "128 envs, peak memory in MB"
    for name, trainer in contenders.items():  # One at a time, as some take 3 GB.
        yield title, name, time_in_turns({name: trainer}, work)[name].peak_bytes / 1e6
    half = replace(work, steps=64, minibatches=8)
    yield title, "fast, half the rollout", time_trainer(OURS, half).peak_bytes / 1e6
    one_epoch = replace(work, more_flags=(*RESNET.more_flags, "--update-epochs", "1"))
    yield title, "fast, ResNet of width 1", time_trainer(OURS, one_epoch).peak_bytes / 1e6


def ranks(_: Contenders) -> Figures:
    torchrun = ["-m", "torch.distributed.run", *ONE_NODE, "--nproc-per-node=2"]
    one_cpu = [*OURS, "--cpus", "1"]
    for work in (WIDE, NARROW):
        one = time_trainer(one_cpu, work).steps_per_second
        two = time_trainer([*torchrun, *one_cpu], replace(work, ranks=2)).steps_per_second
        title = f"Ranks of one CPU, {work.envs} envs and {work.minibatches} minibatches each"
        yield title, "one rank, steps/s", one
        yield title, "two ranks, steps/s", two
        yield title, "efficiency, %", 50 * two / one


SUITES: dict[str, Callable[[Contenders], Figures]] = {
    suite.__name__: suite for suite in (speed, resnet, impala, parts, busy, memory, ranks)
}


def parts_of(earlier: Trainer) -> Figures:
    return _helper("parts", PARTS, earlier.tree)


def _ours_and(contenders: Contenders, *peers: str) -> Contenders:
    wanted = ("fast", "reference", EARLIER, *peers)
    return {name: trainer for name, trainer in contenders.items() if name in wanted}


def _rates(title: str, contenders: Contenders, work: Work) -> Figures:
    for name, timing in time_in_turns(contenders, work).items():
        yield title, name, timing.steps_per_second


def _helper(asked: str, title: str, tree: Path = ROOT) -> Figures:
    command = [sys.executable, "-m", "perf.parts", asked]
    output = subprocess.check_output(command, cwd=tree, env=environment(tree))
    for row, value in json.loads(output).items():
        yield title, row, value
