"""Run folders of a made-up cluster. The product's own writer stores each process's output."""

import json
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np

from ppo_atari.analysis.reading.workload_names import OUR_NAME, shipped_names, short_name
from ppo_atari.config import Config
from ppo_atari.launch.workloads import find_workload
from ppo_atari.results.iterations import Iteration
from ppo_atari.results.parts import Part
from ppo_atari.training.storage.opening import OpenRun
from ppo_atari.training.storage.recorder import Files
from ppo_atari.training.storage.state import RunState
from ppo_atari.util.validation import parsed

NAME = OUR_NAME
RATE, STEPS, MODEL = 20_000, 16_384, "NVIDIA H100"
JUNE_1 = 1_780_315_200  # 2026, at noon.
HEALTHY = {
    "driver": "580.1",
    "clock_mhz": 1755,
    "power_limit_watts": 700,
    "memory_clock_mhz": 2619,
    "pcie_width": 16,
    "max_pcie_width": 16,
    "max_temperature": 71,
    "ecc_enabled": True,
    "uncorrected_ecc_errors": 0,
    "earlier_uncorrected_ecc_errors": 0,
}
CONTENDED = {"cpus_used_by_others": 9, "contended": True, "throttled_share": 0}

CHECKED = {"passed": True, "checked": ["before", "after"], "errors": {}, "tolerances": {}}
WRONG_RESULTS = {
    "self_check": {"passed": False, "checked": ["before"], "errors": {}, "tolerances": {}},
    "status": "failed",
}
SMALL = {"num_envs": 2, "num_steps": 8, "num_minibatches": 2}
_SHARES = {"emulation": 0.5, "inference": 0.1, "update": 0.4}
_MACHINE = {
    "cpu": "AMD EPYC 9654",
    "architecture": "x86_64",
    "logical_cpus": 224,
    "physical_cores": 112,
    "memory_bytes": 48 * 2**35,
    "kernel": "6.8.0",
    "accelerator": MODEL,
}


def write_lines(path, values):
    Path(path).write_text("".join(json.dumps(value) + "\n" for value in values))


@cache
def _config(name):
    """A workload of the pack's configs/ has its own flags, and any other is a small one."""
    flags = SMALL
    if name != NAME and short_name(name) in shipped_names():
        flags = find_workload(Path(short_name(name)), None).flags
    return Config(**flags).resolved(28, accelerated=True, world_size=1)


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
    """`changes` are merged into its stored part. `slow_phase` takes all the time that is lost."""
    tag = [name] if repeat is None else [name, f"R{repeat}"]
    output = f"{'.'.join(tag)}/D{device}"
    start = JUNE_1 + 86_400 * day + 60 * (repeat or 0)
    part = {
        "config": _config(name).as_json(),
        "resources": {"cpu_budget": 28, "device": "cuda:0", "world_size": 1},
        "machine": _MACHINE | {"hostname": host},
        "versions": {"ppo_atari": "0.2.0", "torch": "2.13.0", "envpool": "1.2.5"},
        "started_at": datetime.fromtimestamp(start, UTC).isoformat(),
        "flop_per_step": 217_000_000,
        "limit": {"steps_per_second": 50_000, "emulator_steps_per_second": 52_000, "gflops": 4e5},
        "gpus": [HEALTHY | {"uuid": f"GPU-{host}-{device}"} | (gpu or {})],
        "self_check": CHECKED,
        "variables": {},
        "status": "ok",
    }
    for key, value in changes.items():
        part[key] = (part.get(key) or {}) | value if isinstance(value, dict) else value
    iterations = [_iteration(number, rate, slow_phase) for number, rate in enumerate(rates, 1)]
    _store(Path(folder, output), _config(name), parsed(part, Part, output), iterations)

    config = {"name": name, "tag": [*tag, f"D{device}"], "device": device, "hostname": host}
    events = [("config", config), ("start", {"command": ["voir", "main.py"], "time": start})]
    events += [("message", {"output_dir": output}), _reading(device, start, 60)]
    now = start + 1
    for iteration in iterations:
        if watts:
            events.append(_reading(device, now + iteration.seconds / 2, watts))
        now += iteration.seconds
        events.append(("data", {"task": "train", "rate": iteration.steps_per_second, "time": now}))
    events.append(_reading(device, now + 1, 60))
    events.append(("end", {"return_code": int(part["status"] != "ok")}))
    log = Path(folder, ".".join(config["tag"]) + ".data")
    write_lines(log, [{"event": event, "data": data} for event, data in events])


def _iteration(number, rate, slow_phase):
    seconds = STEPS / rate
    usual = STEPS / RATE if slow_phase else seconds
    phases = {phase: share * usual for phase, share in _SHARES.items()}
    if slow_phase:
        phases[slow_phase] += seconds - usual
    moved = 0.01 * usual * (-1) ** number  # The phases also move against each other.
    phases["emulation"] += moved
    phases["update"] -= moved
    return Iteration(
        iteration=number,
        steps=STEPS,
        seconds=seconds,
        warmup=False,
        phases=phases,
        total_steps=number * STEPS,
        cpu_seconds=seconds,
        learning_rate=2.5e-4,
        losses={},
        episodes=[],
        recent_return=None,
    )


def _store(output, config, part, iterations):
    ending, part.status = part.status, "running"
    opened = OpenRun(config)
    with ExitStack() as stack:
        stack.enter_context(mock.patch("os.fsync"))  # Thousands of them would take minutes.
        stack.enter_context(opened.exit_stack)
        files = Files(output, RunState(config, [part]), opened)
        for iteration in iterations:
            part.counters.add(iteration.steps, iteration.seconds, False, [])
            files.record(iteration)
        part.status = ending
        files.finish()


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


def kinds(verdicts):
    """Return the kinds of the reasons of each node that does not pass."""
    assert all(node["passed"] == (not node["reasons"]) for node in verdicts.values())
    return {
        host: {reason["kind"] for reason in node["reasons"]}
        for host, node in verdicts.items()
        if node["reasons"]
    }
