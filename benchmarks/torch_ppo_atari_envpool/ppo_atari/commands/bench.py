"""`ppo-atari bench`: main.py under the real voir, for those who have no milabench."""

import dataclasses
import os
import statistics
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from .. import flags, games, launch, paths
from ..config import Config, override
from ..errors import Refused, RunFailed
from ..launch import Launch
from ..options import Options, Range
from ..progress import ProgressBar
from ..report import runs, summary, terminal
from ..signals import stop_on_signals
from ..storage import write_json
from ..text import is_file_name
from ..voir_processes import Command, run_all
from ..workload import Workload, read_workload

LAUNCHER = "ppo-atari bench"


@dataclass(frozen=True)
class BenchOptions(Options):
    """Run the benchmark through voir alone. Other flags go to main.py: see `train --help`."""

    config: Path | None = None
    """A milabench config, or the name of one in the pack's configs/. Left out: dev.yaml."""
    select: str | None = None
    """The entry to run, if the config has several."""
    base: Path | None = None
    """The run goes into BASE/runs/. Left out: MILABENCH_BASE, else ./base."""
    run_name: str | None = None
    """The run folder's name. Left out: the date and time."""
    processes: Annotated[int, Range(1, 256)] | None = None
    """Processes, or ranks, to start. Left out: one for each GPU, or one where there is none."""


def run(words: Sequence[str]) -> None:
    flags.show_help_if_asked(BenchOptions, words, "ppo-atari bench")
    typed: list[str] = []
    options = BenchOptions(**flags.read(BenchOptions, words, others=typed))
    given = flags.read(Config, typed)
    workload = read_workload(_config_file(options.config), options.select)
    config = Config(**override(flags.read(Config, workload.argv) | workload.voir.flags(), given))
    if workload.machines > 1:
        raise Refused(
            f"{workload.name} needs {workload.machines} nodes, and bench runs on one: use "
            "milabench with a system file, or torchrun on each node (see docs/clusters.md)"
        )
    games.resolve(config.env_id, quiet=True)
    gpus = _gpus(options.processes, config)
    folder = _new_run_folder(options).absolute()
    commands = _commands(workload, typed, gpus, folder)

    with stop_on_signals() as stop, closing(_Display(commands)) as display:
        statuses = run_all(commands, folder, stop, display.show)
    if Refused.exit_status in statuses and not stop.signal_number:
        raise Refused(f"main.py refused to run, for the reason above. Its log is in {folder}")
    report = summary.summarise(runs.read_run(folder))
    print("\n" + terminal.short(report))
    stop.check()
    if report["fail"]:
        raise RunFailed(f"{report['fail']} of {report['n']} processes failed: see above")


def _config_file(asked: Path | None) -> Path:
    if asked is None:
        return paths.PACK / "dev.yaml"
    packed = {path.stem: path for path in sorted(paths.PACK.glob("configs/*.yaml"))}
    if asked.suffix or asked.exists():
        return asked
    if str(asked) not in packed:
        raise Refused(f"--config {asked}: give a YAML file, or one of {', '.join(packed)}")
    return packed[str(asked)]


def _gpus(processes: int | None, config: Config) -> list[dict[str, Any]]:
    """One entry for each process. Those that get no GPU have only a number."""
    from voir.instruments.gpu import get_gpu_info

    try:
        found = list(get_gpu_info(os.environ.get("MILABENCH_GPU_ARCH"))["gpus"].values())
    except Exception as error:  # voir raises a plain one if it finds two vendors.
        raise RunFailed(f"the GPUs cannot be listed: {error}") from error
    if not found or (config.asked_device == "cpu" and (processes or 0) > len(found)):
        return [{"device": number} for number in range(processes or 1)]
    if (processes or 0) > len(found):
        raise Refused(f"--processes {processes}: give at most the {len(found)} visible GPUs")
    return found[:processes]


def _new_run_folder(options: BenchOptions) -> Path:
    base = options.base or Path(os.environ.get("MILABENCH_BASE") or paths.default_parent("base"))
    parent, name = base.expanduser() / "runs", options.run_name
    if name is None:
        return paths.new_folder(parent, "bench", "--base")
    if not is_file_name(name):
        raise Refused(f"--run-name {name!r}: give a short name without a slash")
    paths.make_folder(parent / name, "--base")
    if any((parent / name).iterdir()):
        raise Refused(f"--run-name {name!r}: {parent / name} holds a run already; choose another")
    return parent / name


def _commands(
    workload: Workload, typed: list[str], gpus: list[dict[str, Any]], folder: Path
) -> list[Command]:
    voir_config = folder / "voir.json"
    write_json(voir_config, {"options": dataclasses.asdict(workload.voir)})
    argv = [sys.executable, "-m", "voir", "--config", str(voir_config), "main.py", *workload.argv]
    devices = [gpu["device"] for gpu in gpus]
    selector = gpus[0].get("selection_variable")
    entry = {
        "name": workload.name,
        "group": workload.group,
        "weight": workload.weight,
        "enabled": True,
        "run_name": folder.name,
        "launcher": LAUNCHER,
    }
    told = Launch(
        gpu_assigned=bool(selector),
        output_dir=str(folder / workload.name),
        caller_dir=str(Path.cwd()),
        typed_flags=typed,
        launcher_pid=os.getpid(),
    )

    def environment(told: Launch, visible: list[Any]) -> dict[str, str]:
        selection = {selector: ",".join(map(str, visible))} if selector else {}
        return {launch.VARIABLE: told.encoded(), **selection}

    if not workload.per_gpu:
        entry |= {"tag": [workload.name, "0"], "devices": devices, "plan": {"method": "njobs"}}
        torchrun = [sys.executable, "-m", "torch.distributed.run", *launch.ONE_NODE, "--no-python"]
        argv = [*torchrun, f"--nproc-per-node={len(gpus)}", "--", *argv]
        return [Command(entry, argv, environment(told, devices), data_on_stdout=True)]
    told = dataclasses.replace(
        told, devices=list(map(str, devices)), meeting=str(folder / ".meeting")
    )
    entry["plan"] = {"method": "per_gpu"}
    return [
        Command(
            entry | {"tag": [workload.name, f"D{device}"], "device": device, "devices": [device]},
            argv,
            environment(dataclasses.replace(told, device=str(device)), [device]),
        )
        for device in devices
    ]


class _Display:
    """One bar for all the processes, under whatever else they print."""

    def __init__(self, commands: Sequence[Command]) -> None:
        several = len(commands) > 1
        self._prefixes = [f"[{c.config['tag'][-1]}] " if several else "" for c in commands]
        self._done = [0] * len(commands)
        self._rates: dict[int, float] = {}
        self._bar = ProgressBar("iteration", total=1)
        self.close = self._bar.close

    def show(self, process: int, entry: Any) -> None:
        if entry.event == "line" and entry.data.strip() and not entry.data.startswith("iteration "):
            line = self._prefixes[process] + entry.data.rstrip()
            self._bar.say(line, is_error=entry.pipe == "stderr")
        elif entry.event == "data" and "rate" in entry.data:
            self._rates[process] = entry.data["rate"]
        elif entry.event == "data" and "progress" in entry.data:
            self._done[process], self._bar.total = entry.data["progress"]
            rates = self._rates.values()
            note = f"{statistics.fmean(rates):,.0f} steps/s" if rates else "warm-up"
            self._bar.show(min(self._done), note)
