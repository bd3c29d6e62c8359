"""Run folders with chosen rates, made from the real ones among the fixtures."""

import json
from pathlib import Path

from fleets import write_lines
from support import FORMAT_1, lines_in, result_in


def output_folder(path, rates, **changes):
    """`changes` replace keys of result.json, or are merged into them if they are tables."""
    path, result = Path(path), result_in(FORMAT_1 / "train") | {"rates": len(rates)}
    for key, value in changes.items():
        result[key] = (result.get(key) or {}) | value if isinstance(value, dict) else value
    path.mkdir(parents=True)
    (path / "result.json").write_text(json.dumps(result))
    phases = {"emulation": 0.6, "update": 0.4}
    line = lines_in(FORMAT_1 / "train")[-1] | {"steps": 1000}
    write_lines(
        path / "iterations.jsonl",
        [
            line
            | {"iteration": number}
            | {"seconds": 1000 / rate, "phases": {p: 1000 * s / rate for p, s in phases.items()}}
            for number, rate in enumerate(rates, start=1)
        ],
    )
    return path


def data_file(folder, device, rates, name="torchatari", code=0, more=()):
    """A log as milabench wrote it for `torchatari`."""
    config = {"name": name, "group": name, "tag": [name, f"D{device}"], "device": device}
    events = [
        ("config", config | {"weight": 1, "enabled": True, "devices": [device]}),
        ("start", {"time": 0, "command": ["voir", "main.py", "--num-envs", "128"]}),
        *(("data", {"task": "train", "rate": rate, "units": "items/s"}) for rate in rates),
        *more,
        ("end", {"time": 60, "return_code": code}),
    ]
    Path(folder).mkdir(exist_ok=True)
    lines = [{"event": event, "data": data, "pipe": None} for event, data in events]
    write_lines(Path(folder, f"{name}.D{device}.data"), lines)


def gpu_reading(device, memory, load):
    return "data", {
        "task": "main",
        "gpudata": {
            str(device): {"memory": [memory, 9e4], "load": load, "power": 100, "temperature": 40}
        },
    }


def steady(rate, count=30):
    return [rate * (1 + 0.01 * (index % 3 - 1)) for index in range(count)]
