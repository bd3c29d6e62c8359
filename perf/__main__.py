"""`make perf`: every contender in turn, round after round."""

import io
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from ppo_atari.config.options import Count, Options
from ppo_atari.errors import Refused
from ppo_atari.host.machine import describe_machine, installed_versions
from ppo_atari.results.records import Machine
from ppo_atari.util.folders import check_writable
from ppo_atari.util.reading import read_json
from ppo_atari.util.validation import parsed, to_json
from ppo_atari.util.writing import write_json

from . import suites, tables
from .command import run_command
from .tables import Rounds
from .timing import ROOT, Trainer
from .trainers import installed_peers

Suite = Literal["speed", "resnet", "impala", "parts", "busy", "memory", "ranks"]


@dataclass(frozen=True)
class PerfOptions(Options):
    """Time the engines, their peers and their parts on this machine's CPUs."""

    suites: tuple[Suite, ...] = ("speed", "resnet", "impala", "parts")
    """What to measure. Memory is measured in the first round only."""
    rounds: Count = 5
    """How often each figure is measured."""
    peers: bool = True
    """Include the peers that are installed."""
    script: Path | None = None
    """Another contender: a script with CleanRL's flags that prints `SPS:` after each iteration."""
    against: str | None = None
    """A saved result, or a commit, whose fast engine then takes turns with ours."""
    save: Path | None = None
    """Where the result goes. Left out: a new file in perf/results/."""


@dataclass(frozen=True)
class SavedResult:
    machine: Machine
    versions: dict[str, str]
    rounds: Rounds


def contenders(options: PerfOptions) -> suites.Contenders:
    commands = {"fast": suites.OURS, "reference": [*suites.OURS, "--engine", "reference"]}
    if options.peers:
        commands |= installed_peers()
    script = options.script
    if script:
        if not script.is_file():
            raise Refused(f"--script {script} is not a file")
        commands[script.name] = [str(script.absolute())]
    return {name: Trainer(command) for name, command in commands.items()}


def unpack(commit: str, folder: Path) -> Path:
    command = ["git", "archive", "--end-of-options", commit, "benchmarks", "perf"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        raise Refused(f"--against {commit}: give a saved result, or a commit that has perf/")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def saved(path: Path) -> Rounds:
    return parsed(read_json(path), SavedResult, path).rounds


def add(rounds: Rounds, figures: suites.Figures) -> None:
    for title, row, value in figures:
        print(f"  {title}: {row} {value:,.2f}", file=sys.stderr, flush=True)
        rounds.setdefault(title, {}).setdefault(row, []).append(value)


def main(options: PerfOptions, scratch: Path) -> None:
    rounds: Rounds = {}
    baseline: Rounds = {}
    everyone = contenders(options)
    if options.against and Path(options.against).is_file():
        baseline = saved(Path(options.against))
    elif options.against:
        everyone[suites.EARLIER] = Trainer(suites.OURS, unpack(options.against, scratch))
    path = options.save or ROOT / "perf" / "results" / time.strftime("%Y-%m-%d_%H-%M-%S.json")
    check_writable(path, "--save")
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in range(options.rounds):
        print(f"Round {number + 1} of {options.rounds}", file=sys.stderr, flush=True)
        for name in options.suites:
            if name != "memory" or number == 0:
                add(rounds, suites.SUITES[name](everyone))
            if name == "parts" and suites.EARLIER in everyone:
                add(baseline, suites.parts_of(everyone[suites.EARLIER]))
        write_json(path, to_json(SavedResult(describe_machine(), installed_versions(), rounds)))
    print(f"{tables.render(rounds, baseline)}\n\n{describe_machine().cpu}. Saved as {path}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run_command(partial(main, scratch=Path(folder)), PerfOptions, "python -m perf")
