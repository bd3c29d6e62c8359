"""One process of a run, read from its .data file or from its output folder."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Refused
from ..reading import Maybe, check, read_json_lines
from ..results import RESULT_FILE
from .outputs import Output, read_output

_CONFIG = {"name": str, "tag": [str], "launcher": Maybe(str)}
_DATA = {"time": Maybe(float), "gpudata": Maybe(dict)}
_GPU = {"memory": [float], "load": Maybe(float)}
_SLOWEST_RATE = 1e-9


class GpuReading(NamedTuple):
    device: str
    time: float | None
    memory: float
    load: float


@dataclass
class Process:
    label: str
    config: dict[str, Any] = field(default_factory=dict)
    """milabench's entry."""
    rates: list[float] = field(default_factory=list)
    times: list[float | None] = field(default_factory=list)
    gpu: list[GpuReading] = field(default_factory=list)
    failure: str | None = None
    command: list[str] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)
    output: Output | None = None

    @property
    def device(self) -> str | None:
        return None if self.config.get("device") is None else str(self.config["device"])

    @property
    def reports_rates(self) -> bool:
        """False for the other nodes of a multi-node run."""
        return "nolog" not in self.config.get("tag", ())


def from_output_folder(folder: Path, label: str) -> Process:
    output = read_output(folder)
    process = Process(label, config={"device": label}, output=output)
    process.rates = [iteration.rate for iteration in output.measured]
    process.times = [iteration.ended for iteration in output.measured]
    process.failure = _told_failure(output) or (None if process.rates else "it gave no rate")
    return process


def entry_of(path: Path) -> dict[str, Any] | None:
    """The config event, without reading the rest."""
    for where, line in read_json_lines(path):
        check(line, {"event": str}, where)
        if line["event"] == "config":
            check(line, {"data": _CONFIG}, where)
            return dict(line["data"])
    return None


def from_data_file(path: Path, config: dict[str, Any]) -> Process:
    process = Process(".".join(config["tag"][1:]) or config["name"], config)
    seen: dict[str, Any] = {}
    for where, line in read_json_lines(path):
        check(line, {"event": str}, where)
        event, data = line["event"], line.get("data")
        if event == "data":
            _take_data(process, data, where)
            if isinstance(data.get("loss"), float) and math.isnan(data["loss"]):
                seen["nan"] = True
        elif event == "start" and "start" in seen:
            raise Refused(f"{path} holds several runs, as its run name was used again")
        elif event in ("start", "end", "meta"):
            check(data, dict, where)
            seen[event] = data
        elif event == "stop":
            seen["stop"] = True
        elif event == "message" and isinstance(data, dict) and "output_dir" in data:
            seen["output_dir"] = str(data["output_dir"])
        elif event == "line" and str(data).startswith("error: "):
            seen["error"] = str(data).strip().removeprefix("error: ")

    command = seen.get("start", {}).get("command")
    process.command = [str(word) for word in command] if isinstance(command, list) else []
    process.meta = seen.get("meta", {})
    if "output_dir" in seen and (path.parent / seen["output_dir"] / RESULT_FILE).exists():
        process.output = read_output(path.parent / seen["output_dir"])
    process.failure = _failure(process, seen)
    return process


def _take_data(process: Process, data: Any, where: str) -> None:
    check(data, _DATA, where)
    if data.get("task") == "train" and data.get("rate") is not None:
        check(data, {"rate": float}, where)
        if data["rate"] < _SLOWEST_RATE:
            raise Refused(f"{where} is damaged: it has a rate of {data['rate']}")
        process.rates.append(data["rate"])
        process.times.append(data.get("time"))
    for device, gpu in (data.get("gpudata") or {}).items():
        if device != "time" and process.device in (None, device):
            check(gpu, _GPU, where)
            memory = next(iter(gpu["memory"]), 0)
            process.gpu.append(GpuReading(device, data.get("time"), memory, gpu.get("load") or 0))


def _failure(process: Process, seen: dict[str, Any]) -> str | None:
    """milabench's rule, except that a log without an end fails, where milabench leaves it out."""
    told = _told_failure(process.output) if process.output else None
    if "end" not in seen:
        return "its log has no end: it was killed, or is still running"
    if "stop" in seen or not process.reports_rates:
        return None
    if (status := seen["end"].get("return_code")) != 0:
        cause = told or seen.get("error")
        return f"exit status {status}" + (f", {cause}" if cause else "")
    if "nan" in seen:
        return "its loss became NaN"
    return told if process.rates else "it gave no rate"


def _told_failure(output: Output) -> str | None:
    status, error = output.result["status"], output.result.get("error")
    if status == "ok":
        return None
    if status == "running":
        return "its result says running: it was killed, or has not finished"
    return str(
        error if error and error.startswith(status) else f"{status}: {error or 'no cause given'}"
    )
