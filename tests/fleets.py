"""Run folders of a made-up cluster, in the shape of the real run among the fixtures."""

import json
from pathlib import Path

import numpy as np

NAME = "torch_ppo_atari_envpool"
RATE, STEPS, MODEL = 20_000, 16_384, "NVIDIA H100"
_SHARES = {"emulation": 0.5, "inference": 0.1, "update": 0.4}
JUNE_1 = 1_780_315_200  # 2026, at noon.
HEALTHY = {
    **{"driver": "580.1", "power_limit_watts": 700, "memory_clock_mhz": 2619, "pcie_width": 16},
    **{"ecc_enabled": True, "uncorrected_ecc_errors": 0, "earlier_uncorrected_ecc_errors": 0},
}
_RESULT = json.loads(
    Path(__file__)
    .with_name("fixtures")
    .joinpath("format-1/run", NAME, "D0/result.json")
    .read_text()
)


def write_lines(path, values):
    Path(path).write_text("".join(json.dumps(value) + "\n" for value in values))


def process(
    folder,
    host,
    device,
    rates,
    name=NAME,
    repeat=None,
    slow_phase=None,
    watts=None,
    day=0,
    gpu=None,
    **changes,
):
    """`changes` are merged into result.json. `slow_phase` takes all the time that is lost."""
    tag = [name] + [f"R{repeat}"] * (repeat is not None)
    output = f"{'.'.join(tag)}/D{device}"
    start = JUNE_1 + 86_400 * day + 60 * (repeat or 0)
    result = _RESULT | {"contention": None, "limit": _RESULT["limit"] | {"gflops": 400_000}}
    result["rates"] = len(rates)
    result["machine"] = result["machine"] | {"hostname": host, "accelerator": MODEL}
    result["resources"] = result["resources"] | {"device": "cuda:0"}
    result["gpus"] = [HEALTHY | {"uuid": f"GPU-{host}-{device}"} | (gpu or {})]
    for key, value in changes.items():
        result[key] = (result.get(key) or {}) | value if isinstance(value, dict) else value
    Path(folder, output).mkdir(parents=True)
    Path(folder, output, "result.json").write_text(json.dumps(result))

    config = {"name": name, "tag": [*tag, f"D{device}"], "device": device, "hostname": host}
    events = [("config", config), ("start", {"command": ["voir", "main.py"], "time": start})]
    events += [("message", {"output_dir": output}), _reading(device, start, 60)]
    lines, now = [], start + 1
    for number, rate in enumerate(rates, start=1):
        seconds = STEPS / rate
        usual = STEPS / RATE if slow_phase else seconds
        phases = {
            x: share * usual + (seconds - usual) * (x == slow_phase) for x, share in _SHARES.items()
        }
        moved = 0.01 * usual * (-1) ** number  # The phases also move against each other.
        phases |= {"emulation": phases["emulation"] + moved, "update": phases["update"] - moved}
        lines.append({"iteration": number, "steps": STEPS, "seconds": seconds, "warmup": False})
        lines[-1]["phases"] = phases
        events += [_reading(device, now + seconds / 2, watts)] if watts else []
        now += seconds
        events.append(("data", {"task": "train", "rate": rate, "time": now}))
    events += [
        _reading(device, now + 1, 60),
        ("end", {"return_code": int(result["status"] != "ok")}),
    ]
    write_lines(Path(folder, output, "iterations.jsonl"), lines)
    log = Path(folder, ".".join(config["tag"]) + ".data")
    write_lines(log, [{"event": event, "data": data} for event, data in events])


def _reading(device, time, watts):
    gpudata = {str(device): {"memory": [900, 8e4], "load": 0.5, "power": watts}}
    return "data", {"task": "main", "time": time, "gpudata": gpudata}


def node(
    host, gpus=8, speed=1.0, noise=0.015, count=12, odd=None, run="run", folder=None, **options
):
    """`odd` has, for some GPUs, the options in which they differ. Returns the run's folder."""
    folder = Path("fleet", folder or (host if host.isalnum() else host.encode().hex()), run)
    generator = np.random.default_rng([*f"{folder}{options.get('repeat')}".encode()])
    for device in range(gpus):
        own = options | (odd or {}).get(device, {})
        mean = RATE * own.pop("speed", speed) * (1 + noise / 3 * generator.normal())
        rates = (
            own.pop("rates", None) or (mean * np.exp(noise * generator.normal(size=count))).tolist()
        )
        process(folder, host, device, rates, **own)
    return folder


def nodes(hosts, first=1, **options):
    for number in range(first, first + hosts):
        node(f"node{number:02}", **options)
