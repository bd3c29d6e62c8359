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

from ppo_atari.analysis.reading.milabench_columns import ProcessRates
from ppo_atari.analysis.reading.milabench_log import DataLog, GpuReading
from ppo_atari.analysis.reading.workload_names import full_name
from ppo_atari.config.flags import Needs, Role, TrainingFlags, flags_marked
from ppo_atari.config.options import flag
from ppo_atari.results import older_runs
from ppo_atari.results.facts import (
    EXPERIMENT_ROLES,
    FACTS,
    Differences,
    Exemption,
    Fact,
    Facts,
    differences,
    read_facts,
    readable,
    select,
)
from ppo_atari.results.output_folder import LoggedGame, LoggedIteration, read_log
from ppo_atari.results.records import EPISODES_FILE, StoredResult

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_WORK = select(Role.WORK, unless=Exemption.SETS_A_COUNT)
_EXPERIMENT = select(*EXPERIMENT_ROLES, unless=Exemption.SETS_A_COUNT | Exemption.SEED)
_SOFTWARE = select(Role.SOFTWARE, Role.METHOD, unless=Exemption.PLACE)
# A GPU's model is judged by itself, because the other facts mean nothing on another model.
HARDWARE = select(Role.HARDWARE, unless=Exemption.PLACE)
HARDWARE.remove(FACTS["accelerator"])
SWITCHES = flags_marked(Needs.FAST_ENGINE)


class Workload(NamedTuple):
    """What was computed, and by which engine, as a baseline states them."""

    flags: tuple[tuple[str, Any], ...]
    """The facts of the work. `definitions` is among them only if those were edited."""
    engine: str | None
    """It includes the switches that were given. It is None for another program's run."""

    @classmethod
    def of(cls, flags: Mapping[str, Any], engine: str | None) -> "Workload":
        return cls(tuple(sorted(flags.items())), engine)

    @classmethod
    def of_run(cls, result: StoredResult, flags: TrainingFlags) -> "Workload":
        work = read_facts(_WORK, result, vars(flags))
        if work["definitions"] is None:
            del work["definitions"]
        return cls.of(work, describe_engine(flags))

    def differences(self, other: "Workload") -> Differences:
        own, others = (
            {"definitions": None, **dict(workload.flags), "engine": workload.engine}
            for workload in (self, other)
        )
        return differences(own, others)


def describe_engine(flags: TrainingFlags) -> str:
    switches = [flag(name) for name in SWITCHES if getattr(flags, name) is True]
    return " ".join([flags.engine, *switches])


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
        return older_runs.convolution_precision(self.result, self.flags.precision)

    @cached_property
    def facts(self) -> Facts:
        """All that it recorded, of the facts that can differ between runs."""
        flags = vars(self.flags) if self.flags else {}
        if not self.folder:  # It is another program's run, and our methods are not its own.
            flags = {name: flags[name] for name in flags_marked(*EXPERIMENT_ROLES) if name in flags}
        values = read_facts(FACTS.values(), self.result, flags)
        from_its_log = {
            "hostname": self.host,
            "launcher": self.launcher,
            "convolution_precision": self.convolution_precision,
        }
        return values | {name: value for name, value in from_its_log.items() if value is not None}

    def facts_among(self, wanted: Iterable[Fact]) -> Facts:
        return {fact.name: self.facts[fact.name] for fact in wanted if fact.name in self.facts}

    @cached_property
    def hardware(self) -> Facts:
        return self.facts_among(HARDWARE)

    @cached_property
    def software(self) -> dict[str, str]:
        """Its software and its method, as the texts that a baseline file has for them."""
        held_to = [
            fact for fact in _SOFTWARE if not (self.cpu_quota and Exemption.QUOTA in fact.exemption)
        ]
        return {name: readable(name, value) for name, value in self.facts_among(held_to).items()}

    @property
    def versions(self) -> dict[str, str]:
        return self.facts_among([*select(Role.SOFTWARE), FACTS["env"]])

    @property
    def experiment(self) -> Facts:
        """What decides a score, beside the seed."""
        return self.facts_among(_EXPERIMENT)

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

    def overlaps(self, other: "Measurement") -> bool:
        """Tell whether it was being measured, on other GPUs, halfway through that measurement."""
        if not (self.log and other.log) or self.gpu == other.gpu:
            return False
        halfway = other.log.last_rate_at - other.seconds / 2
        return self.log.last_rate_at - self.seconds <= halfway <= self.log.last_rate_at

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
    def for_milabench(self) -> ProcessRates:
        rates = self.log.rates if self.log else self.rates
        return ProcessRates(
            self.device, rates, self.readings, self.ending not in ("ok", "incomplete")
        )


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
