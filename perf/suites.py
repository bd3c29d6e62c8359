"""What one round of each suite measures. Figures come as a table's title, a row and a value."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ppo_atari.runtime.launch_protocol import ONE_NODE

from .timing import ROOT, Work, busy_process, environment, time_trainer

Contenders = dict[str, list[str]]
Figures = Iterator[tuple[str, str, float]]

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
    yield from _helper("limit", LIMIT, ROOT)
    yield from _rates(contenders, ROOT)


def resnet(contenders: Contenders) -> Figures:
    yield from _helper("resnet", OWN_LIMITS[RESNET_RATES], ROOT)
    for name in ("fast", "reference", "Stable-Baselines3"):
        if name in contenders:
            yield RESNET_RATES, name, time_trainer(contenders[name], RESNET).steps_per_second


def impala(contenders: Contenders) -> Figures:
    yield from _helper("impala", OWN_LIMITS[IMPALA_RATES], ROOT)
    for name in ("fast", "reference"):
        yield IMPALA_RATES, name, time_trainer(contenders[name], IMPALA).steps_per_second


def parts(_: Contenders) -> Figures:
    yield from _helper("parts", PARTS, ROOT)


def busy(contenders: Contenders) -> Figures:
    work = replace(NARROW, measured=3)
    for name, command in contenders.items():
        quiet = time_trainer(command, work).steps_per_second
        with busy_process():
            kept = time_trainer(command, work).steps_per_second / quiet
        yield "2 envs beside one busy process, % of the quiet rate", name, 100 * kept


def memory(contenders: Contenders) -> Figures:
    work, title = Work(envs=128, minibatches=16, measured=1), "128 envs, peak memory in MB"
    for name, command in contenders.items():
        yield title, name, time_trainer(command, work).peak_bytes / 1e6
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
OF_A_COMMIT: dict[str, Callable[[Path], Figures]] = {
    "speed": lambda tree: _rates({"fast": OURS}, tree),
    "resnet": lambda tree: iter(
        [(RESNET_RATES, "fast", time_trainer(OURS, RESNET, tree).steps_per_second)]
    ),
    "parts": lambda tree: _helper("parts", PARTS, tree),
}
"""The figures of these suites that another commit's tree is timed for."""


def _rates(contenders: Contenders, tree: Path) -> Figures:
    for work in (DEFAULT, WIDE):
        title = f"{work.envs} envs, {work.minibatches} minibatches, steps/s"
        for name, command in contenders.items():
            yield title, name, time_trainer(command, work, tree).steps_per_second


def _helper(asked: str, title: str, tree: Path) -> Figures:
    command = [sys.executable, "-m", "perf.parts", asked]
    output = subprocess.check_output(command, cwd=tree, env=environment(tree))
    for row, value in json.loads(output).items():
        yield title, row, value
