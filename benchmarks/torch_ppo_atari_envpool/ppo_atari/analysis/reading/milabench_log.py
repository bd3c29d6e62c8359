"""milabench's log of one process, which is a .data file."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from ppo_atari.errors import ERROR_PREFIX, Refused
from ppo_atari.util.reading import read_json_lines
from ppo_atari.util.validation import Range, parsed

_Time = Annotated[float, Range(0, 1e11)]


@dataclass(frozen=True)
class LogHeader:
    """The config event: milabench's entry for the process."""

    name: str
    tag: list[str]
    device: Any = None
    launcher: str = "milabench"
    hostname: str | None = None
    """Only `bench` gives it here. milabench has it in its meta event."""

    @property
    def repeat(self) -> int | None:
        for part in self.tag[1:]:
            if re.fullmatch(r"R[0-9]{1,9}", part):
                return int(part.removeprefix("R"))
        return None


class GpuReading(NamedTuple):
    device: str
    time: float
    memory: float
    load: float | None
    watts: float | None


@dataclass
class DataLog:
    rates: list[float] = field(default_factory=list)
    readings: list[GpuReading] = field(default_factory=list)
    started: float | None = None
    last_rate_at: float = 0.0
    command: list[str] | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    """milabench's own facts about the machine, whose shape changes between its releases."""
    output_dir: str | None = None
    error: str | None = None
    has_nan_loss: bool = False
    was_stopped: bool = False
    """Whether voir stopped it, as it did the runs of `torchatari`."""
    has_ended: bool = False
    return_code: int | None = None


@dataclass(slots=True)
class _Event:
    event: str
    data: Any = None


@dataclass(slots=True)
class _StartOrEnd:
    time: _Time | None = None
    command: list[Any] = field(default_factory=list)
    return_code: int | None = None


@dataclass(slots=True)
class _Data:
    task: Any = None
    rate: Any = None
    loss: Any = None
    time: _Time | None = None
    gpudata: dict[str, Any] | None = None


@dataclass(slots=True)
class _GpuData:
    memory: list[float]
    load: float | None = None
    power: Any = None


_Rate: Any = Annotated[float, Range(1e-9, 1e15)]
_POLL_SECONDS = 3.0  # voir's own, for old logs whose readings have no time.


def read_entry(path: Path) -> LogHeader | None:
    """Return the log's config event, without reading the rest."""
    for where, event in _events(path):
        if event.event == "config":
            return parsed(event.data, LogHeader, where, "'data'")
    return None


def is_another_phase(path: Path) -> bool:
    """Tell whether this is the log of an install or a prepare, which look like a run's."""
    for where, event in _events(path):
        if event.event == "start":
            command = parsed(event.data, _StartOrEnd, where).command
            programs = {Path(str(word)).name for word in command}
            return "voir" not in programs and bool(programs & {"pip", "uv", "prepare.py"})
    return path.absolute().parent.name.startswith(("install.", "prepare."))


def read_data_log(path: Path) -> DataLog:
    log = DataLog()
    now = 0.0
    for where, event in _events(path):
        match event.event, event.data:
            case "data", data:
                now = _add_data(log, parsed(data, _Data, where), now, where)
            case "start", _ if log.command is not None:
                raise Refused(f"{path} holds several runs, as its run name was used again")
            case "start", data:
                start = parsed(data, _StartOrEnd, where)
                log.command = list(map(str, start.command))
                log.started = start.time
                now = start.time or 0.0
            case "end", data:
                log.has_ended = True
                log.return_code = parsed(data, _StartOrEnd, where).return_code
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


def _add_data(log: DataLog, data: _Data, before: float, where: str) -> float:
    """Add a data event to the log, and return its time."""
    now = data.time or before
    if data.gpudata and not data.time:
        now += _POLL_SECONDS
    if data.task == "train" and data.rate is not None:
        log.rates.append(parsed(data.rate, _Rate, where, "'rate'"))
        log.last_rate_at = now
    log.has_nan_loss |= isinstance(data.loss, float) and math.isnan(data.loss)
    for device, reading in (data.gpudata or {}).items():
        if device != "time":
            gpu = parsed(reading, _GpuData, where)
            # For a missing sensor voir gives a negative number, or text.
            watts = gpu.power if type(gpu.power) in (int, float) and 0 < gpu.power < 1e9 else None
            memory = next(iter(gpu.memory), 0)
            log.readings.append(GpuReading(device, now, memory, gpu.load, watts))
    return now
