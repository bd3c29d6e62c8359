"""A folder, to the processes of one benchmark's run."""

from dataclasses import dataclass, replace
from pathlib import Path

from ppo_atari.errors import Refused
from ppo_atari.report.data_log import read_entry, read_first_command
from ppo_atari.report.process import Process, from_cut_log, from_data_file, from_output_folder
from ppo_atari.results.files import RESULT_FILE, SWEEP_FILE
from ppo_atari.results.output_folder import OutputFolder
from ppo_atari.runtime.launch_protocol import unchanged_name
from ppo_atari.util.text import natural_order

OUR_NAMES = ("torch_ppo_atari_envpool", "torchatari")
OUTPUT_FOLDER = "train"  # In place of a launcher, which an output folder doesn't name.


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    launcher: str
    processes: list[Process]

    @property
    def rates(self) -> list[float]:
        return [rate for process in self.processes for rate in process.rates]

    @property
    def reporting(self) -> list[Process]:
        return [process for process in self.processes if process.reports_rates]

    @property
    def outputs(self) -> list[OutputFolder]:
        return [process.output for process in self.processes if process.output]

    @property
    def repeats(self) -> list["Run"]:
        """The processes that ran at the same time, for each `--repeat`."""
        numbers = sorted({process.repeat for process in self.processes})
        return [
            replace(self, processes=[one for one in self.processes if one.repeat == number])
            for number in numbers
        ]


def read_run(path: Path, select: str | None = None) -> Run:
    try:
        folder = path.parent if path.name == RESULT_FILE and path.is_file() else path
        if not folder.is_dir():
            raise Refused(f"{path} is not a folder: give a run folder, or a train output folder")
        if (folder / SWEEP_FILE).exists():
            raise Refused(f"{folder} is a sweep: read its {SWEEP_FILE}, or give one point's folder")
        if logs := logs_in(folder):
            return _from_logs(folder, logs, select)
        if (folder / RESULT_FILE).exists():
            return Run(folder, "train", OUTPUT_FOLDER, [from_output_folder(folder, "0")])
        if results := sorted(folder.glob(f"D*/{RESULT_FILE}")):
            siblings = [from_output_folder(file.parent, file.parent.name) for file in results]
            return Run(folder, "train", OUTPUT_FOLDER, siblings)
        raise _no_run(folder)
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}") from None


def _from_logs(folder: Path, logs: list[Path], select: str | None) -> Run:
    if is_another_phase(logs[0]):
        raise Refused(
            f"{folder} holds the log of an install or a prepare phase: give the folder of a run"
        )
    entries = {log: read_entry(log) for log in logs}
    names = sorted({entry.benchmark for entry in entries.values() if entry})
    if not names:
        raise Refused(f"{logs[0]} is cut short or not milabench's: it has no config event")
    ours = [name for name in names if name.startswith(OUR_NAMES)] or names
    chosen = [name for name in names if name == unchanged_name(select)] if select else ours
    if len(chosen) != 1:
        raise Refused(f"{folder} holds {', '.join(ours)}: --select one of them")
    (name,) = chosen
    processes = []
    for log, entry in entries.items():
        if entry and entry.benchmark == name:
            processes.append(from_data_file(log, entry))
        elif entry is None and log.name.startswith(f"{name}."):
            processes.append(from_cut_log(name, log.stem.removeprefix(f"{name}.")))
    first = next(entry for entry in entries.values() if entry and entry.benchmark == name)
    return Run(folder, first.name, first.launcher, processes)


def logs_in(folder: Path) -> list[Path]:
    """Without the ._ files that a copy through macOS leaves."""
    logs = (x for x in folder.iterdir() if x.suffix == ".data" and not x.name.startswith("._"))
    return sorted(logs, key=lambda log: natural_order(log.name))


def is_another_phase(log: Path) -> bool:
    """milabench logs its install and prepare phases as it does a run."""
    command = read_first_command(log)
    if command is None:
        return log.absolute().parent.name.startswith(("install.", "prepare."))
    programs = {Path(word).name for word in command}
    return "voir" not in programs and bool(programs & {"pip", "uv", "prepare.py"})


def _no_run(folder: Path) -> Refused:
    inside = [
        file
        for pattern in ("*/*.data", "runs/*/*.data", f"*/{RESULT_FILE}")
        for file in folder.glob(pattern)
        if not file.parent.name.startswith(("install", "prepare"))
    ]
    newest = max(inside, key=lambda file: file.stat().st_mtime, default=None)
    advice = f"the newest run inside it is {newest.parent}" if newest else "give a run's own folder"
    return Refused(f"{folder} holds no .data file and no {RESULT_FILE}: {advice}")
