"""`make perf-gpu`: our default beside its alternatives and its peers, and then each workload."""

import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Final

import torch

from ppo_atari.analysis.reading.workload_names import DEFAULT_WORKLOAD, shipped_names
from ppo_atari.config import Config, command_line
from ppo_atari.config.launch_protocol import ONE_NODE, LauncherInfo
from ppo_atari.config.options import Count, Options, Positive
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.cpus import find_budget
from ppo_atari.host.machine import describe_machine, installed_versions
from ppo_atari.launch.workloads import find_workload
from ppo_atari.results.records import Limit, Machine
from ppo_atari.runtime import device as devices
from ppo_atari.util.folders import check_writable
from ppo_atari.util.text import figure, table
from ppo_atari.util.validation import to_json
from ppo_atari.util.writing import write_json

from .command import run_command
from .engines import limit_for
from .timing import ROOT, Suspended, Trainer, Work, environment, seconds_of, time_trainer
from .trainers import installed_peers

DEFAULT = "default"
_OURS = ["-m", "perf.trainers.ours"]
# The peers' convolutions are in tf32, as torch's are by default. So that is the same work.
_PRECISION: Final = "tf32"
_STEPS = 64
_WARMUP = 2
_STEPS_OF_A_WORKLOAD = 2**16
_ITERATIONS_OF_A_WORKLOAD = (3, 20)  # The fewest and the most.
# A brief timing has its own length, and no use for these.
_NOT_TIMED = ("num_iterations", "target_return", "warmup_iterations", "probe", "self_check")


@dataclass(frozen=True)
class GpuOptions(Options):
    """Time the default beside other settings and other trainers, and then each workload."""

    device: str | None = None
    """Left out: torch's accelerator. cpu gives a trial of the table."""
    num_envs: Count = 128
    """The envs of the contenders. A workload has its own."""
    iterations: Count = 3
    """A contender's iterations in each round."""
    rounds: Count = 4
    """How often the contenders take turns."""
    scripts: tuple[str, ...] = ()
    """More contenders, each a script with any flags of its own. It must take CleanRL's flags, and
    print `SPS:` after each iteration."""
    workloads: tuple[str, ...] = ()
    """The workloads to time. Left out: all that run on one node."""
    minutes: Positive = 7.5
    """The timing stops after this long, with the figures that it has."""
    tests: bool = False
    """Afterwards, run the tests that need a GPU. That needs `make test-tools`."""
    save: Path | None = None
    """Where the JSON goes. Left out: a new file in perf/results/."""


@dataclass
class Figures:
    """The content of the JSON file. Rates are in steps per second."""

    machine: Machine
    versions: dict[str, str]
    cpu_budget: int
    limit: Limit | None = None
    contenders: dict[str, list[float]] = field(default_factory=dict)
    """A rate for each round."""
    workloads: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


class OutOfTime(BaseException):
    """No handler of a trainer's errors may catch this, so it is not an Exception."""


class Measuring:
    """Measures, and prints and saves each figure as it comes."""

    def __init__(self, options: GpuOptions, device: torch.device, path: Path) -> None:
        self._options = options
        self._device = device
        self._path = path
        machine = describe_machine(devices.name_of(device))
        self.figures = Figures(machine, installed_versions(), find_budget().count)

    def time_contenders(self) -> None:
        """All are started once, and then take turns, so that a slow spell falls on each."""
        options = self._options
        sizes = Config(num_envs=options.num_envs, num_steps=_STEPS, precision=_PRECISION)
        config = sizes.resolved(self.figures.cpu_budget, accelerated=True, world_size=1)
        limit = self.figures.limit = limit_for(config, self._device, self.figures.cpu_budget)
        self._announce(f"The limit: {limit.steps_per_second:,.0f} steps/s")

        measured = options.rounds * options.iterations
        work = Work(options.num_envs, config.num_minibatches, measured, _WARMUP, _STEPS)
        with ExitStack() as stack:
            running = {}
            for name, command in self._contenders().items():
                try:
                    running[name] = Suspended(Trainer(command), work, stack)
                except RunFailed as error:
                    self._note_failure(name, error)
            for number in range(1, options.rounds + 1):
                for name in list(running)[:: 1 if number % 2 else -1]:
                    try:
                        seconds = seconds_of(running[name].iterate, options.iterations)
                    except RunFailed as error:
                        self._note_failure(name, error)
                        del running[name]
                        continue
                    rate = options.iterations * work.batch / seconds
                    self.figures.contenders.setdefault(name, []).append(rate)
                    self._announce(f"Round {number}, {name}: {rate:,.0f} steps/s")

    def time_workloads(self) -> None:
        gpus = torch.accelerator.device_count()
        names = [name for name in shipped_names() if name != "nodes"]
        if gpus < 2:  # On one GPU it is `fixed`.
            names.remove("gpus")
        names.sort(key=lambda name: name == "compiled")  # It is the slowest to start.
        for name in self._options.workloads or names:
            try:
                rate = self._rate_of_workload(name, ranks=max(1, gpus) if name == "gpus" else 1)
            except RunFailed as error:
                self._note_failure(name, error)
                continue
            self.figures.workloads[name] = rate
            self._announce(f"Workload {name}: {rate:,.0f} steps/s")

    def _contenders(self) -> dict[str, list[str]]:
        shared = [f"--device={self._device}", f"--precision={_PRECISION}"]
        ours = [*_OURS, *shared, "--no-torch-deterministic", "--no-self-check"]
        ours.append("--checkpoint-every=0")
        commands = {DEFAULT: ours}
        if devices.is_nvidias(self._device):
            commands["--no-cudagraphs"] = [*ours, "--no-cudagraphs"]
        commands["--engine reference"] = [*ours, "--engine=reference"]
        for name, command in installed_peers().items():
            commands[name] = [*command, *shared]
        for script in self._options.scripts:
            file, *flags = shlex.split(script)
            commands[script] = [str(Path(file).absolute()), *flags]
        return commands

    def _rate_of_workload(self, name: str, ranks: int) -> float:
        """Time a few iterations with the workload's own flags."""
        given = find_workload(None if name == DEFAULT_WORKLOAD else Path(name), None).flags
        flags = {flag: value for flag, value in given.items() if flag not in _NOT_TIMED}
        flags.pop("minibatch_size", None)  # `work` gives their count.
        is_accelerated = devices.is_accelerator(self._device)
        config = Config(**given).resolved(self.figures.cpu_budget, is_accelerated, ranks)
        fewest, most = _ITERATIONS_OF_A_WORKLOAD
        measured = min(max(fewest, _STEPS_OF_A_WORKLOAD // config.batch_size), most)
        sizes = config.num_envs, config.num_minibatches, measured, _WARMUP, config.num_steps, ranks

        command = [*_OURS, *command_line.to_words(flags), "--no-self-check", "--checkpoint-every=0"]
        if ranks > 1:
            torchrun = ["-m", "torch.distributed.run", *ONE_NODE, f"--nproc-per-node={ranks}"]
            command = [*torchrun, *command]
        else:
            command.append(f"--device={self._device}")
        return time_trainer(command, Work(*sizes)).steps_per_second

    def _note_failure(self, name: str, error: RunFailed) -> None:
        self.figures.failures[name] = str(error)
        self._announce(f"{name} failed: {error}")

    def _announce(self, line: str) -> None:
        print(line, flush=True)
        write_json(self._path, to_json(self.figures))


def render(figures: Figures) -> str:
    """Return the tables. A ratio is taken within each round, and the median of those is shown."""
    default = figures.contenders.get(DEFAULT, [])
    rows = [["contender", "steps/s", "range", "of the limit", "the default is"]]
    for name, rates in figures.contenders.items():
        ratios = [ours / theirs for ours, theirs in zip(default, rates, strict=False)]
        share = median(rates) / figures.limit.steps_per_second if figures.limit else None
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        lead = f"{median(ratios):.2f}x" if ratios else "-"
        rows.append([name, f"{median(rates):,.0f}", spread, figure(share, ".0%"), lead])
    workloads = [[name, f"{rate:,.0f}"] for name, rate in figures.workloads.items()]
    machine = f"{figures.machine.accelerator or 'No GPU'}, {figures.cpu_budget} CPUs"
    return "\n\n".join([machine, table(rows), table([["workload", "steps/s"], *workloads])])


def _run_out_of_time(_number: int, _frame: object) -> None:
    raise OutOfTime


def main(options: GpuOptions) -> int:
    device = devices.choose(Config(device=options.device).with_defaults(), LauncherInfo())
    if device.type == "cpu" and not options.device:
        raise Refused(f"torch sees no accelerator: {devices.TORCH_ADVICE}")
    path = options.save or ROOT / "perf" / "results" / time.strftime("gpu.%Y-%m-%d_%H-%M-%S.json")
    check_writable(path, "--save")
    path.parent.mkdir(parents=True, exist_ok=True)

    measuring = Measuring(options, device, path)
    signal.signal(signal.SIGALRM, _run_out_of_time)
    signal.setitimer(signal.ITIMER_REAL, 60 * options.minutes)
    try:
        measuring.time_contenders()
        measuring.time_workloads()
    except OutOfTime:
        print(f"--minutes {options.minutes:g} have passed, so the rest is not timed.")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    print(f"\n{render(measuring.figures)}\n\nSaved as {path}", flush=True)

    pytest = [sys.executable, "-m", "pytest", "-m", "gpu"]
    status = options.tests and subprocess.call(pytest, cwd=ROOT, env=environment(ROOT))
    return int(bool(status or measuring.figures.failures))


if __name__ == "__main__":
    run_command(main, GpuOptions, "python -m perf.gpu")
