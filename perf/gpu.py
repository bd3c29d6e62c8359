"""`make perf-gpu`: the tests that need a GPU, then a column for each optimisation."""

import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch

from ppo_atari.config import Config, command_line
from ppo_atari.config.flags import TrainingFlags
from ppo_atari.config.options import Count, Options
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.cpus import find_budget
from ppo_atari.launch.protocol import LauncherInfo
from ppo_atari.runtime import device
from ppo_atari.util.text import figure, table

from .command import run_command
from .engines import limit_for
from .timing import ROOT, Work, environment, time_trainer
from .trainers import NCHW

Rates = dict[str, list[float]]

_PICKED = {"torch_deterministic": False}
_GRAPHS = _PICKED | {"cudagraphs": True}
_BOTH = _GRAPHS | {"compile": True}
_RESNET = _PICKED | {"network": "resnet", "network_width": 4, "precision": "bf16"}
VARIANTS: dict[str, dict[str, Any]] = {
    "reference": {"engine": "reference"},
    "fast": {},
    "picked": _PICKED,
    "NCHW": _PICKED,
    **{f"{count} pools": _PICKED | {"env_pools": count} for count in (2, 4, 8)},
    "compile": _PICKED | {"compile": True},
    "graphs": _GRAPHS,
    **{f"graphs/{count}": _GRAPHS | {"env_pools": count} for count in (4, 16)},
    "both": _BOTH,
    "tf32": _BOTH | {"precision": "tf32"},
    "bf16": _BOTH | {"precision": "bf16"},
    "resnet": _RESNET,
    "resnet NCHW": _RESNET,
    "resnet compile": _RESNET | {"compile": True},
}
LEGEND = (
    "From picked on, cuDNN or MIOpen picks its kernels. graphs is --cudagraphs, and graphs/N that "
    "with N pools.\nboth is --compile --cudagraphs, which tf32 and bf16 have too.\n"
    "NCHW has channels first. resnet is the network of `make resnet`, with a limit of its own."
)


@dataclass(frozen=True)
class GpuOptions(Options):
    """Run the GPU tests, and time each optimisation beside the reference engine and the limit."""

    device: str | None = None
    """Left out: torch's accelerator. cpu gives a trial of the table."""
    num_envs: Count = 128
    iterations: Count = 5
    """Measured iterations in each run."""
    rounds: Count = 3
    tests: bool = True
    """Run the tests first."""


def variants(on: torch.device, envs: int) -> dict[str, dict[str, Any]]:
    """Those that can run on this device, with this many envs."""
    return {
        name: given
        for name, given in VARIANTS.items()
        if (device.has_graphs(on) or "cudagraphs" not in given)
        and (device.is_accelerator(on) or "network" not in given)  # It would take days.
        and given.get("env_pools", 1) <= envs
    }


def measure(options: GpuOptions, on: torch.device) -> tuple[Rates, Rates, list[str]]:
    """Rates by column, limits by kind of work, and failures. One that fails is not tried again."""
    work = Work(options.num_envs, 16, options.iterations, warmup=2)
    columns = variants(on, options.num_envs)
    rates: Rates = {name: [] for name in columns}
    limits: Rates = defaultdict(list)
    failures: dict[str, str] = {}
    for _ in range(options.rounds):
        for kind, given in {_kind_of_work(name): columns[name] for name in columns}.items():
            limits[kind].append(_limit(options.num_envs, given, on))
        for name, given in columns.items():
            if name in failures:
                continue
            print(f"Timing {name}", file=sys.stderr, flush=True)
            try:
                command = [
                    "-m",
                    "perf.trainers.ours",
                    "--device",
                    str(on),
                    *command_line.to_words(given),
                    *[NCHW] * name.endswith("NCHW"),
                ]
                rates[name].append(time_trainer(command, work).steps_per_second)
            except RunFailed as error:
                failures[name] = str(error)
    return rates, limits, list(failures.values())


def _kind_of_work(column: str) -> Any:
    """Columns of one kind have one limit."""
    given = VARIANTS[column]
    return given.get("network", given.get("precision", TrainingFlags.precision))


def _limit(envs: int, given: dict[str, Any], on: torch.device) -> float:
    cpus = find_budget().count
    flags = replace(Config(**given), num_envs=envs, torch_deterministic=False)
    config = flags.resolved(cpus, device.is_accelerator(on), world_size=1)
    return limit_for(config, on, cpus).steps_per_second


def render(rates: Rates, limits: Rates) -> str:
    def column(name: str, values: list[float]) -> list[str]:
        most = median(limits[_kind_of_work(name)])
        if not values:
            return [name, "-", "-", "-", f"{most:,.0f}", "-"]
        rate, reference = (
            median(values),
            [] if _kind_of_work(name) == "resnet" else rates["reference"],
        )
        spread = (max(values) - min(values)) / rate
        gain = figure(rate / median(reference) if reference else None, ".2f")
        return [name, f"{rate:,.0f}", f"{spread:.0%}", gain, f"{most:,.0f}", f"{rate / most:.0%}"]

    labels = ["", "steps/s", "range", "times the reference", "limit", "share of the limit"]
    columns = [column(name, rounds) for name, rounds in rates.items()]
    return table(list(zip(labels, *columns, strict=True)))


def main(options: GpuOptions) -> int:
    chosen = device.choose(Config(device=options.device).with_defaults(), LauncherInfo())
    if chosen.type == "cpu" and not options.device:
        raise Refused(f"torch sees no accelerator: {device.TORCH_ADVICE}")
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu"]
    status = options.tests and subprocess.call(pytest, cwd=ROOT, env=environment(ROOT))
    rates, limits, failures = measure(options, chosen)
    heading = f"{device.name_of(chosen) or chosen}, {find_budget().count} CPUs"
    print(f"{heading}, {options.num_envs} envs", render(rates, limits), LEGEND, *failures, sep="\n")
    return int(bool(status or failures))


if __name__ == "__main__":
    run_command(main, GpuOptions, "python -m perf.gpu")
