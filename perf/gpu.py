"""`make perf-gpu`: the tests that need a GPU, then a column for each optimisation."""

import subprocess
import sys
from dataclasses import dataclass
from statistics import median

from ppo_atari import device, flags, limit
from ppo_atari.config import Config
from ppo_atari.envs import Atari
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.cpus import find_budget
from ppo_atari.launch import Launch
from ppo_atari.options import Count, Options
from ppo_atari.text import figure, table

from .timing import ROOT, Work, environment, time_trainer

VARIANTS = {
    "reference": ["--engine", "reference"],
    "fast": [],
    "compile": ["--compile"],
    "cudagraphs": ["--cudagraphs"],
    "both": ["--compile", "--cudagraphs"],
    "both, tf32": ["--compile", "--cudagraphs", "--precision", "tf32"],
    "both, bf16": ["--compile", "--cudagraphs", "--precision", "bf16"],
}


@dataclass(frozen=True)
class GpuOptions(Options):
    """Run the GPU tests, and time each optimisation beside the reference engine and E."""

    device: str | None = None
    """Left out: torch's accelerator. cpu gives a trial of the table."""
    num_envs: Count = 128
    iterations: Count = 5
    """Measured iterations in each run."""
    rounds: Count = 3
    tests: bool = True
    """Run the tests first."""


def measure(options: GpuOptions, on: str) -> tuple[dict[str, list[float]], list[str]]:
    """Each column's rates, and the failures. A variant that fails is not tried again."""
    work = Work(options.num_envs, Config.num_minibatches, options.iterations, warmup=2)
    cpus, source = find_budget().count, Atari(Config.env_id, Config.max_episode_steps)
    pool_size = max(limit.FEWEST_ENVS, options.num_envs, limit.ENVS_PER_CPU * cpus)
    rates: dict[str, list[float]] = {name: [] for name in (*VARIANTS, "E")}
    failures: dict[str, str] = {}
    for _ in range(options.rounds):
        rates["E"].append(limit.emulator_rate(source, pool_size, cpus, lambda: None))
        for name, words in VARIANTS.items():
            if name in failures or ("--cudagraphs" in words and not on.startswith("cuda")):
                continue
            print(f"Timing {name}", file=sys.stderr, flush=True)
            try:
                command = ["-m", "perf.trainers.ours", "--device", on, *words]
                rates[name].append(time_trainer(command, work).steps_per_second)
            except RunFailed as error:
                failures[name] = str(error)
    return rates, list(failures.values())


def render(rates: dict[str, list[float]]) -> str:
    medians = {name: median(values) if values else None for name, values in rates.items()}

    def against(base: float | None, form: str) -> list[str]:
        return [figure(rate / base if rate and base else None, form) for rate in medians.values()]

    spreads = [(max(v) - min(v)) / median(v) if v else None for v in rates.values()]
    return table(
        [
            ["", *rates],
            ["steps/s", *(figure(rate, ",.0f") for rate in medians.values())],
            ["range", *(figure(spread, ".0%") for spread in spreads)],
            ["times the reference", *against(medians["reference"], ".2f")],
            ["share of E", *against(medians["E"], ".0%")],
        ]
    )


def main(options: GpuOptions) -> int:
    chosen = device.choose(Config(device=options.device), Launch())
    if chosen.type == "cpu" and not options.device:
        raise Refused(f"torch sees no accelerator: {device.MEND}")
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu"]
    status = options.tests and subprocess.call(pytest, cwd=ROOT, env=environment(ROOT))
    rates, failures = measure(options, str(chosen))
    heading = f"{device.name_of(chosen) or chosen}, {find_budget().count} CPUs"
    print(f"{heading}, {options.num_envs} envs\n{render(rates)}", *failures, sep="\n")
    return int(bool(status or failures))


if __name__ == "__main__":
    try:
        sys.exit(main(flags.parse(GpuOptions, sys.argv[1:], "python -m perf.gpu")))
    except Refused as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
