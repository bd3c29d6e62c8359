"""A .data file: milabench's log of one process, with a JSON line for each event."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from ppo_atari.errors import ERROR_PREFIX, Refused
from ppo_atari.runtime.launch_protocol import unchanged_name
from ppo_atari.util.file_reading import parsed, read_json_lines
from ppo_atari.util.schema import Range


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
