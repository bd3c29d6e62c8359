"""A measurement, which is one process of one run, and what is the same between two of them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, TypeVar

from ppo_atari.config.flags import Needs, Role, TrainingFlags, flags_marked
from ppo_atari.config.options import flag
from ppo_atari.launch.protocol import selects_a_device
from ppo_atari.measurements.milabench_columns import Process
from ppo_atari.measurements.milabench_log import DataLog, GpuReading
from ppo_atari.measurements.workload_names import full_name
from ppo_atari.results.output_folder import LoggedGame, LoggedIteration, read_log
from ppo_atari.results.records import EPISODES_FILE, StoredResult

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

Differences = dict[str, tuple[Any, Any]]

_WORKLOAD_FLAGS = flags_marked(Role.WORKLOAD)
_SWITCHES = flags_marked(Needs.FAST_ENGINE)
_GPU_FACTS = ("power_limit_watts", "max_clock_mhz", "memory_clock_mhz", "ecc_enabled", "pcie_width")
_HOST_FACTS = ("cpu", "cpu_id", "architecture", "logical_cpus", "physical_cores", "memory_bytes")
HARDWARE_FACTS = (*_HOST_FACTS, *_GPU_FACTS)
_LABELS = {
    "world_size": "ranks",
    "cpu": "CPU",
    "cpu_id": "CPU id",
    "logical_cpus": "logical CPUs",
    "physical_cores": "cores",
    "memory_bytes": "memory (GiB)",
    "power_limit_watts": "power limit (W)",
    "max_clock_mhz": "highest clock (MHz)",
    "memory_clock_mhz": "memory clock (MHz)",
    "ecc_enabled": "ECC",
    "pcie_width": "PCIe lanes",
}
# Seeds are repeats of one experiment, and the rest follow from other flags.
_FOLLOWING = ("seed", "envs_per_cpu", "minibatch_size", "num_iterations")
_LEARNING = [name for name in flags_marked(Role.LEARNING) if name not in _FOLLOWING]


class Workload(NamedTuple):
    """What was computed, and by which engine. Rates compare only where this is equal."""

    flags: tuple[tuple[str, Any], ...]
    """They include `world_size`."""
    engine: str | None
    """It includes its switches. It is None for another program, such as `torchatari`."""

    @classmethod
    def of(cls, flags: Mapping[str, Any], engine: str | None) -> "Workload":
        return cls(tuple(sorted(flags.items())), engine)

    @classmethod
    def of_flags(
        cls, flags: TrainingFlags, ranks: int = 1, flop_per_step: int | None = None
    ) -> "Workload":
        work = {name: getattr(flags, name) for name in _WORKLOAD_FLAGS}
        work["world_size"] = ranks
        if flags.network == "custom":
            work["network"] = f"custom ({flop_per_step} FLOP a step)"
        switches = [flag(name) for name in _SWITCHES if getattr(flags, name) is True]
        return cls.of(work, " ".join([flags.engine, *switches]))

    def differences(self, other: "Workload") -> Differences:
        own = dict(self.flags, engine=self.engine)
        return differences(own, dict(other.flags, engine=other.engine))


@dataclass(frozen=True, kw_only=True, eq=False)
class Measurement:
    """One process of one run. A resume under other conditions starts another."""

    run: Path
    name: str
    launcher: str
    process: str
    """Its label in the run, such as R1.D0."""
    repeat: int = 0
    is_last: bool = True
    """False if the process went on under other conditions."""

    host: str | None = None
    device: str | None = None
    uuid: str | None = None
    """For ranks, it has the UUIDs of all their GPUs, with spaces between them."""
    started: datetime | None = None
    workload: Workload | None = None
    flags: TrainingFlags | None = None
    variables: dict[str, str | None] | None = None
    """The variables of the workload's `env:`, or None if they were not recorded."""

    result: StoredResult
    """If the process stored no result, this has as much of one as its log tells."""
    folder: Path | None = None
    """The output folder that stored it."""
    log: DataLog | None = None
    iterations: list[LoggedIteration] = field(default_factory=list)
    """The measured iterations, without the warm-up."""
    gives_rates: bool = True
    """False for the other nodes of a multi-node run."""
    failure: str | None = None
    ending: Literal["ok", "failed", "interrupted", "damaged", "incomplete"] = "ok"
    """A damaged one has a file that cannot be read, and an incomplete one lacks its result."""

    @cached_property
    def benchmark(self) -> str:
        """The name of its workload, also if flags have changed that."""
        return full_name(self.name)

    @property
    def uuids(self) -> list[str]:
        return self.uuid.split() if self.uuid else []

    @property
    def cpu_quota(self) -> int | None:
        """Its CPU budget, if a cgroup's quota set that."""
        resources = self.result.resources
        return resources.cpu_budget if resources.cpu_source == "cgroup" else None

    @property
    def gpu(self) -> str:
        return self.uuid or f"{self.host}:{self.device}"

    @property
    def ranks(self) -> int:
        return max(1, self.result.resources.world_size)

    @property
    def model(self) -> str | None:
        """The model of the GPU, or of the CPU if that trained."""
        return self.result.machine.accelerator or self.result.machine.cpu

    @property
    def convolution_precision(self) -> str | None:
        """Return what the convolutions ran in, which for tf32 depends on the device."""
        resources = self.result.resources
        if resources.convolution_precision or not self.flags:
            return resources.convolution_precision
        # Release 0.1.0 did not store it.
        lacks_tf32 = resources.device == "cpu" or "rocm" in self.result.versions.get("torch", "")
        return "fp32" if self.flags.precision == "tf32" and lacks_tf32 else self.flags.precision

    @cached_property
    def hardware(self) -> dict[str, Any]:
        """Whatever was recorded, beside the model. For ranks, the least of their GPUs' facts."""
        facts = {name: getattr(self.result.machine, name) for name in _HOST_FACTS}
        for name in _GPU_FACTS:
            values = [getattr(gpu, name) for gpu in self.result.gpus]
            facts[name] = min((value for value in values if value is not None), default=None)
        return {name: value for name, value in facts.items() if value is not None}

    @cached_property
    def software(self) -> dict[str, str]:
        versions = self.result.versions | {"kernel": self.result.machine.kernel}
        drivers = [gpu.driver for gpu in self.result.gpus if gpu.driver]
        if drivers:
            versions["driver"] = drivers[0]
        if self.variables is not None:
            settings = [
                name if value is None else f"{name}={value}"
                for name, value in self.variables.items()
            ]
            versions["env"] = describe_env(settings)
        return {name: value for name, value in versions.items() if value is not None}

    @cached_property
    def experiment(self) -> dict[str, Any]:
        """What decides a score, beside the workload and the seed."""
        flags, result = self.flags, self.result
        if not flags:
            return {}
        learning = {name: getattr(flags, name) for name in _LEARNING}
        # Where a run for a target ends, by reaching it or by running out of time, is its result.
        is_whole = result.steps == flags.total_timesteps or (
            result.target and (result.target.reached or result.status == "ok")
        )
        # A lengthened run had another schedule of learning rates.
        lengths = result.earlier_lengths if flags.anneal_lr else []
        return learning | {
            "exp_name": flags.exp_name,
            "own_envs": result.own_envs,
            "own_network": result.own_network,
            "definitions": result.edits,
            "stopped_at": None if is_whole else result.steps,
            "failed": result.status == "failed" or None,
            "lengthened_from": " and ".join(f"{steps:,}" for steps in lengths) or None,
        }

    @cached_property
    def steps(self) -> int:
        return sum(iteration.steps for iteration in self.iterations)

    @cached_property
    def seconds(self) -> float:
        return math.fsum(iteration.seconds for iteration in self.iterations)

    @property
    def rate(self) -> float:
        """Its measured steps over their time. It must have some."""
        return self.steps / self.seconds

    @cached_property
    def rates(self) -> list[float]:
        return [iteration.rate for iteration in self.iterations]

    @cached_property
    def games(self) -> list[LoggedGame]:
        """The finished games. They are most of a folder's lines, so they are read on demand."""
        return list(read_log(self.folder / EPISODES_FILE, LoggedGame)) if self.folder else []

    @property
    def readings(self) -> list[GpuReading]:
        readings = self.log.readings if self.log else []
        return [reading for reading in readings if self.device in (None, reading.device)]

    @property
    def measured_readings(self) -> list[GpuReading]:
        """voir's readings of its GPUs during the measured iterations."""
        end = self.log.last_rate_at if self.log else 0
        return [reading for reading in self.readings if end - self.seconds < reading.time <= end]

    def mean_reading(self, sensor: Callable[[GpuReading], float | None]) -> float | None:
        """Return the mean of one of voir's sensors, over its GPUs and the measured iterations."""
        means = []
        for readings in grouped(self.measured_readings, lambda reading: reading.device).values():
            values = [value for value in map(sensor, readings) if value is not None]
            if values:
                means.append(fmean(values))
        # voir reads every GPU that it can see, and the ranks may have left some idle.
        return fmean(sorted(means)[-self.ranks :]) if means else None

    @property
    def gpu_load(self) -> float | None:
        """Its GPUs' mean load while it was measured: by its own meter, or else by voir's."""
        if self.result.resources.device == "cpu":
            return None
        loads = [gpu.mean_load for gpu in self.result.gpus if gpu.mean_load is not None]
        return fmean(loads) if loads else self.mean_reading(lambda reading: reading.load)

    @property
    def cpu_load(self) -> float | None:
        """The share of its CPU budget that it used while it was measured."""
        used = math.fsum(iteration.cpu_seconds or 0 for iteration in self.iterations)
        budget = self.result.resources.cpu_budget
        return used / self.seconds / budget if used and budget else None

    @property
    def for_milabench(self) -> Process:
        rates = self.log.rates if self.log else self.rates
        return Process(self.device, rates, self.readings, self.ending not in ("ok", "incomplete"))


def describe_env(settings: Iterable[str]) -> str:
    """Join a workload's variables, without the one by which milabench gives a process its GPU."""
    kept = [setting for setting in settings if not selects_a_device(setting.partition("=")[0])]
    return " ".join(sorted(kept)) or "none"


def describe_gpu(uuid: str) -> str:
    """Return a GPU's name for a sentence. NVIDIA's UUIDs say themselves what they are."""
    return uuid if uuid.startswith("GPU-") else f"GPU {uuid}"


def grouped(values: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return dict(groups)


def usual(votes: Iterable[Any]) -> Any:
    """Return the higher median of numbers, or else the commonest vote, whatever their order."""
    cast = [vote for vote in votes if vote is not None]
    if cast and all(type(vote) in (int, float, datetime) for vote in cast):
        return sorted(cast)[len(cast) // 2]
    counts = Counter(cast)
    return max(counts, key=lambda vote: (counts[vote], str(vote)), default=None)


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> Differences:
    pairs = {name: (first.get(name), second.get(name)) for name in {**first, **second}}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def describe_differences(unlike: Differences, between: str = "and") -> str:
    return ", ".join(
        f"{label(name)} {readable(name, first)} {between} {readable(name, second)}"
        for name, (first, second) in unlike.items()
    )


def label(name: str) -> str:
    """Return the name of a fact or a flag as a user knows it."""
    if name in TrainingFlags.__dataclass_fields__:
        return flag(name)
    return _LABELS.get(name, name)


def readable(name: str, value: Any) -> str:
    """Return the value of a fact in the unit that its label gives."""
    if value is None or name not in HARDWARE_FACTS or isinstance(value, str):
        return str(value)
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value / 2**30:,.1f}" if name == "memory_bytes" else f"{value:,g}"
