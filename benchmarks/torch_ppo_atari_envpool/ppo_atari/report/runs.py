"""A folder, to the processes of one benchmark's run, from their .data files or output folders."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from ppo_atari.errors import ERROR_PREFIX, STOP_SIGNALS, Refused
from ppo_atari.results.output_folder import OutputFolder, read_output_folder
from ppo_atari.results.records import RESULT_FILE, SWEEP_FILE, StoredResult
from ppo_atari.runtime.launch_protocol import unchanged_name
from ppo_atari.util.files import read_json_lines
from ppo_atari.util.records import Range, parsed
from ppo_atari.util.text import natural_order


@dataclass(frozen=True)
class Entry:
    """The config event: milabench's entry for the process."""

    name: str
    tag: list[str]
    device: Any = None
    launcher: str = "milabench"
    hostname: str | None = None
    """`bench` gives it. milabench has it in its meta event."""

    @property
    def benchmark(self) -> str:
        """The name that its files have, also if its workload was changed."""
        return unchanged_name(self.name)

    @property
    def repeat(self) -> int:
        tagged = (re.fullmatch(r"R([0-9]{1,9})", part) for part in self.tag[1:])
        return next((int(found[1]) for found in tagged if found), 0)


@dataclass(frozen=True)
class End:
    return_code: int | None


@dataclass(slots=True)
class _GpuData:
    memory: list[float]
    load: float = 0.0
    power: Any = None


class GpuReading(NamedTuple):
    device: str
    time: float | None
    rates_before: int
    memory: float
    load: float
    watts: float | None


@dataclass
class DataLog:
    rates: list[tuple[float | None, float]] = field(default_factory=list)
    """Each after its time."""
    gpu_readings: list[GpuReading] = field(default_factory=list)
    command: list[str] | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    """milabench's own facts about the machine, whose shape changes between its releases."""
    output_dir: str | None = None
    error: str | None = None
    has_nan_loss: bool = False
    was_stopped: bool = False
    """By voir, as the runs of `torchatari` were."""
    end: End | None = None


@dataclass(slots=True)
class _Event:
    event: str
    data: Any = None


@dataclass(slots=True)
class _Data:
    task: Any = None
    rate: Any = None
    loss: Any = None
    time: float | None = None
    gpudata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Start:
    command: list[Any] = field(default_factory=list)


_Rate: Any = Annotated[float, Range(1e-9, 1e100)]


def read_entry(path: Path) -> Entry | None:
    """Without reading the rest."""
    for where, event in _events(path):
        if event.event == "config":
            return parsed(event.data, Entry, where, "'data'")
    return None


def read_first_command(path: Path) -> list[str] | None:
    starts = (
        _command(event.data, where) for where, event in _events(path) if event.event == "start"
    )
    return next(starts, None)


def read_data_log(path: Path) -> DataLog:
    log = DataLog()
    for where, event in _events(path):
        match event.event, event.data:
            case "data", data:
                _add_data(log, parsed(data, _Data, where), where)
            case "start", _ if log.command is not None:
                raise Refused(f"{path} holds several runs, as its run name was used again")
            case "start", data:
                log.command = _command(data, where)
            case "end", data:
                log.end = parsed(data, End, where)
            case "meta", data:
                log.meta = parsed(data, dict, where)
            case "stop", _:
                log.was_stopped = True
            case "message", {"output_dir": folder}:
                log.output_dir = str(folder)
            case "line", str(line) if line.startswith(ERROR_PREFIX):
                log.error = line.removeprefix(ERROR_PREFIX).strip()
    return log


def _events(path: Path) -> Iterator[tuple[str, _Event]]:
    return ((where, parsed(line, _Event, where)) for where, line in read_json_lines(path))


def _command(start: Any, where: str) -> list[str]:
    return [str(word) for word in parsed(start, _Start, where).command]


def _add_data(log: DataLog, data: _Data, where: str) -> None:
    if data.task == "train" and data.rate is not None:
        log.rates.append((data.time, parsed(data.rate, _Rate, where, "'rate'")))
    if isinstance(data.loss, float) and math.isnan(data.loss):
        log.has_nan_loss = True
    for device, reading in data.gpudata.items():
        if device != "time":
            gpu = parsed(reading, _GpuData, where)
            # For a missing sensor voir gives a negative number, or text.
            watts = gpu.power if type(gpu.power) in (int, float) and 0 < gpu.power < 1e9 else None
            memory = next(iter(gpu.memory), 0)
            log.gpu_readings.append(
                GpuReading(device, data.time, len(log.rates), memory, gpu.load, watts)
            )


# One process of a run, read from its .data file or from its output folder.


@dataclass(frozen=True)
class Failure:
    text: str
    kind: Literal["failed", "interrupted"] = "failed"


@dataclass
class Process:
    label: str
    device: str | None = None
    repeat: int = 0
    reports_rates: bool = True
    """False for the other nodes of a multi-node run."""
    rates: list[float] = field(default_factory=list)
    times: list[float | None] = field(default_factory=list)
    gpu: list[GpuReading] = field(default_factory=list)
    failure: Failure | None = None
    entry: Entry | None = None
    log: DataLog | None = None
    output: OutputFolder | None = None


def from_output_folder(folder: Path, label: str) -> Process:
    output = read_output_folder(folder)
    rates = [iteration.rate for iteration in output.measured]
    failure = _failure_in(output.result) or (None if rates else Failure("it gave no rate"))
    times: list[float | None] = list(output.measured_at)
    return Process(
        label, label.removeprefix("D"), rates=rates, times=times, failure=failure, output=output
    )


def from_cut_log(name: str, label: str) -> Process:
    """One that ends before its config event. Its file's name says whose it is."""
    entry = Entry(name, [name, *label.split(".")])
    device = entry.tag[-1][1:] if entry.tag[-1].startswith("D") else None
    return Process(label, device, entry.repeat, failure=Failure("its log is cut short"))


def from_data_file(path: Path, entry: Entry) -> Process:
    log = read_data_log(path)
    process = Process(
        label=".".join(entry.tag[1:]) or entry.name,
        device=None if entry.device is None else str(entry.device),
        reports_rates="nolog" not in entry.tag,
        rates=[rate for _, rate in log.rates],
        times=[time for time, _ in log.rates],
        repeat=entry.repeat,
        entry=entry,
        log=log,
    )
    process.gpu = [one for one in log.gpu_readings if process.device in (None, one.device)]
    if log.output_dir is not None and (path.parent / log.output_dir / RESULT_FILE).exists():
        process.output = read_output_folder(path.parent / log.output_dir)
    process.failure = _failure(process, log)
    return process


def _failure(process: Process, log: DataLog) -> Failure | None:
    """milabench's rule, except that a log without an end fails, where milabench leaves it out."""
    told = _failure_in(process.output.result) if process.output else None
    if log.end is None:
        return Failure("its log has no end: it was killed, or is still running")
    if log.was_stopped or not process.reports_rates:
        return None
    if (status := log.end.return_code) != 0:
        cause = told.text if told else log.error
        by_signal = status is not None and status - 128 in STOP_SIGNALS
        kind = told.kind if told else "interrupted" if by_signal else "failed"
        return Failure(f"exit status {status}" + (f", {cause}" if cause else ""), kind)
    if log.has_nan_loss:
        return Failure("its loss became NaN")
    return told if process.rates else Failure("it gave no rate")


def _failure_in(result: StoredResult) -> Failure | None:
    if result.status == "ok":
        return None
    if result.status == "running":
        return Failure("its result says running: it was killed, or has not finished")
    cause = result.error or "no cause given"
    return Failure(
        cause if cause.startswith(result.status) else f"{result.status}: {cause}", result.status
    )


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
