"""A measurement, and `pool`, the one function that averages measurements.

A rate is always measured steps over their time.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, TypeVar

from ppo_atari.config.flags import Role, TrainingFlags, flags_marked
from ppo_atari.config.options import flag
from ppo_atari.errors import Refused
from ppo_atari.measurements import uncertainty
from ppo_atari.measurements.milabench_log import DataLog, GpuReading, Process
from ppo_atari.results.output_folder import LoggedGame, LoggedIteration, read_log
from ppo_atari.results.records import EPISODES_FILE, PHASES, Energy, StoredResult
from ppo_atari.runtime.launch_protocol import selects_a_device, unchanged_name

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

LAST_GAMES = 100
REPEATS_WITHIN = timedelta(days=1)
_GPU_FACTS = ("power_limit_watts", "max_clock_mhz", "memory_clock_mhz", "ecc_enabled", "pcie_width")
_HOST_FACTS = ("cpu", "architecture", "logical_cpus", "physical_cores", "memory_bytes")
HARDWARE_FACTS = (*_HOST_FACTS, *_GPU_FACTS)
# The seed is an identity of its own, and the rest follow from other flags.
_FOLLOWING = ("seed", "envs_per_cpu", "minibatch_size", "num_iterations")
_LEARNING = [name for name in flags_marked(Role.LEARNING) if name not in _FOLLOWING]


class Workload(NamedTuple):
    """Rates compare where this is equal. The benchmark's name is no part of it."""

    flags: tuple[tuple[str, Any], ...]
    """With `world_size`."""
    engine: str | None
    """With its switches. None for another program, such as `torchatari`."""

    @classmethod
    def of(cls, flags: Mapping[str, Any], engine: str | None) -> "Workload":
        return cls(tuple(sorted(flags.items())), engine)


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
    """For ranks, those of all of them."""
    started: datetime | None = None
    workload: Workload | None = None
    flags: TrainingFlags | None = None
    variables: dict[str, str | None] | None = None
    """Those of the workload's `env:`. None if they were not recorded."""

    result: StoredResult
    """Where the process stored none, as much of one as its log tells."""
    folder: Path | None = None
    """The output folder that stored it."""
    log: DataLog | None = None
    iterations: list[LoggedIteration] = field(default_factory=list)
    """The measured ones."""
    gives_rates: bool = True
    """False for the other nodes of a multi-node run."""
    failure: str | None = None
    ending: Literal["ok", "failed", "interrupted", "damaged", "incomplete"] = "ok"
    """A damaged one has a file that cannot be read, and an incomplete one lacks its result."""

    @property
    def benchmark(self) -> str:
        """The name that its files have, also if its workload was changed."""
        return unchanged_name(self.name)

    @property
    def gpu(self) -> str:
        return self.uuid or f"{self.host}:{self.device}"

    @property
    def ranks(self) -> int:
        return max(1, self.result.resources.world_size)

    @property
    def model(self) -> str | None:
        """The GPU's, or the CPU's where that trained."""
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
        found = {name: getattr(self.result.machine, name) for name in _HOST_FACTS}
        for name in _GPU_FACTS:
            known = (getattr(gpu, name) for gpu in self.result.gpus)
            found[name] = min((value for value in known if value is not None), default=None)
        return {name: value for name, value in found.items() if value is not None}

    @cached_property
    def software(self) -> dict[str, str]:
        found = self.result.versions | {"kernel": self.result.machine.kernel}
        found["driver"] = next(
            (x.driver for x in self.result.gpus if x.driver), found.get("driver")
        )
        if self.variables is not None:
            settings = [
                name if value is None else f"{name}={value}"
                for name, value in self.variables.items()
            ]
            found["env"] = describe_env(settings)
        return {name: value for name, value in found.items() if value is not None}

    @cached_property
    def experiment(self) -> dict[str, Any]:
        """What decides a score, beside the workload and the seed."""
        if not (flags := self.flags):
            return {}
        result, found = self.result, {name: getattr(flags, name) for name in _LEARNING}
        # Where a run for a target ends, by reaching it or by running out of time, is its result.
        is_whole = result.steps == flags.total_timesteps or (
            result.target and (result.target.reached or result.status == "ok")
        )
        # A lengthened run had another schedule of learning rates.
        lengths = result.earlier_lengths if flags.anneal_lr else []
        return found | {
            "exp_name": flags.exp_name,
            "own_envs": result.own_envs,
            "own_network": result.own_network,
            "stopped_at": None if is_whole else result.steps,
            "failed": result.status == "failed" or None,
            "lengthened_from": " and ".join(f"{steps:,}" for steps in lengths) or None,
        }

    @cached_property
    def steps(self) -> int:
        return sum(one.steps for one in self.iterations)

    @cached_property
    def seconds(self) -> float:
        return math.fsum(one.seconds for one in self.iterations)

    @cached_property
    def rates(self) -> list[float]:
        return [one.rate for one in self.iterations]

    @cached_property
    def games(self) -> list[LoggedGame]:
        """Read when first asked for: they are most of a folder's lines."""
        return list(read_log(self.folder / EPISODES_FILE, LoggedGame)) if self.folder else []

    @property
    def readings(self) -> list[GpuReading]:
        found = self.log.readings if self.log else []
        return [one for one in found if self.device in (None, one.device)]

    @property
    def for_milabench(self) -> Process:
        rates = self.log.rates if self.log else self.rates
        return Process(self.device, rates, self.readings, self.ending not in ("ok", "incomplete"))


Identity = Literal[
    "host", "gpu", "repeat", "workload", "engine", "experiment", "seed", "hardware", "software"
]
_IDENTITIES: dict[Identity, Callable[[Measurement], Mapping[str, Any]]] = {
    "host": lambda row: {"host": row.host},
    "gpu": lambda row: {"GPU": row.gpu},
    "repeat": lambda row: {"run": row.run, "repeat": row.repeat},
    "workload": lambda row: dict(row.workload.flags) if row.workload else {},
    "engine": lambda row: {"engine": row.workload and row.workload.engine},
    "experiment": lambda row: row.experiment,
    "seed": lambda row: {"seed": row.flags and row.flags.seed},
    "hardware": lambda row: row.hardware | {"model": row.model},
    "software": lambda row: row.software,
}
IDENTITIES = frozenset(_IDENTITIES)


class Unlike(Refused):
    pass


def pool(rows: Iterable[Measurement], across: Collection[Identity] = ()) -> "Pooled":
    """Those that have rates, as one. It refuses any that differ in an identity not in `across`."""
    measured = [row for row in rows if row.iterations]
    for identity in (of for name, of in _IDENTITIES.items() if name not in across):
        for pair in itertools.pairwise(measured):
            if unlike := differences(*map(identity, pair)):
                places = " and ".join(f"{row.run} ({row.process})" for row in pair)
                raise Unlike(f"{places} differ in {describe_differences(unlike)}")
    return Pooled(measured)


@dataclass(frozen=True)
class Pooled:
    """Only `pool` makes one. Without rows, each figure is None or empty."""

    rows: list[Measurement]

    @cached_property
    def by_gpu(self) -> dict[str, float]:
        """The rate of each, over all its runs. Ranks have one between them."""
        return {gpu: _rate(own) for gpu, own in grouped(self.rows, lambda row: row.gpu).items()}

    @cached_property
    def repeats(self) -> list["Pooled"]:
        """The processes that ran at the same time."""
        together = grouped(self.rows, lambda row: (row.run, row.repeat))
        return [Pooled(together[key]) for key in sorted(together)]

    @property
    def rate(self) -> float | None:
        """Of one process, which for ranks is their total."""
        return fmean(self.by_gpu.values()) if self.rows else None

    @property
    def gpus(self) -> int:
        """The most that worked at once."""
        return max((sum(row.ranks for row in one.rows) for one in self.repeats), default=0)

    @property
    def rate_per_gpu(self) -> float | None:
        return self.rate and self.rate / self.rows[0].ranks

    @property
    def rate_per_node(self) -> float | None:
        return self.rate_per_gpu and self.rate_per_gpu * self.gpus

    @cached_property
    def rates_of_repeats(self) -> list[float]:
        """Of those in which no process failed."""
        whole = (one for one in self.repeats if not any(row.failure for row in one.rows))
        return [one.rate for one in whole if one.rate]

    @cached_property
    def error(self) -> uncertainty.Error:
        """Between the repeats, or else within the one run."""
        if len(self.rates_of_repeats) > 1:
            return uncertainty.error_between_runs(self.rates_of_repeats)
        # Siblings share a machine and its moods, so they are averaged, and not counted apart.
        together = (zip(*(x.rates for x in one.rows), strict=False) for one in self.repeats)
        return uncertainty.error_of_mean([1 / fmean(x) for one in together for x in one] or [1])

    @property
    def interval(self) -> tuple[float, float] | None:
        """As factors of the rate. None with too few rates."""
        if min((len(row.rates) for row in self.rows), default=0) < uncertainty.FEWEST_RATES:
            return None
        return 1 / uncertainty.margin(self.error), uncertainty.margin(self.error)

    @cached_property
    def phases(self) -> dict[str, float]:
        """In milliseconds for each thousand steps of one GPU."""
        seconds: dict[str, float] = defaultdict(float)
        steps = 0.0
        for row in self.rows:
            for iteration in row.iterations:
                steps += iteration.steps / row.ranks * bool(iteration.phases)
                for phase, spent in iteration.phases.items():
                    seconds[phase] += max(0.0, spent)
        in_order = (phase for phase in dict.fromkeys([*PHASES, *seconds]) if phase in seconds)
        return {phase: 1e6 * seconds[phase] / steps for phase in in_order}

    @property
    def shares(self) -> dict[str, float]:
        """Of the measured time, by phase."""
        total = sum(self.phases.values())
        return {phase: spent / total for phase, spent in self.phases.items() if total}

    def share_of_time(self, of: Callable[[LoggedIteration], float | None]) -> float | None:
        """Over the iterations that recorded those seconds."""
        pairs = [(of(one), one.seconds) for row in self.rows for one in row.iterations]
        known = [(own, whole) for own, whole in pairs if own is not None]
        return sum(own for own, _ in known) / sum(whole for _, whole in known) if known else None

    def mean(self, of: Callable[[Measurement], float | None]) -> float | None:
        """Over the rows that have that figure."""
        known = [value for value in map(of, self.rows) if value is not None]
        return fmean(known) if known else None

    @property
    def energy(self) -> Energy | None:
        joules = self.mean(lambda row: getattr(row.result.energy, "joules_per_step", None))
        watts = self.mean(lambda row: getattr(row.result.energy, "mean_watts", None))
        return Energy(joules, watts) if joules and watts else None

    @property
    def gflops(self) -> float | None:
        """The probe's G, for each GPU."""
        total = self.mean(lambda row: getattr(row.result.limit, "gflops", None))
        return total and total / self.rows[0].ranks

    @property
    def score(self) -> float | None:
        """The mean of each one's last games."""
        return self.mean(
            lambda x: fmean(g.score for g in x.games[-LAST_GAMES:]) if x.games else None
        )


def _rate(rows: Sequence[Measurement]) -> float:
    return sum(row.steps for row in rows) / math.fsum(row.seconds for row in rows)


def describe_env(settings: Iterable[str]) -> str:
    """Join a workload's variables, without the one by which milabench gives a process its GPU."""
    kept = [setting for setting in settings if not selects_a_device(setting.partition("=")[0])]
    return " ".join(sorted(kept)) or "none"


def uuids_in(rows: Iterable[Measurement]) -> set[str]:
    """Of every GPU, those of ranks included."""
    return {uuid for row in rows for uuid in (row.uuid or "").split()}


def of_the_last_day(rows: Sequence[Measurement]) -> list[Measurement]:
    """Older runs are no repeats of the latest: the machine may have been changed since."""
    latest = latest_start(rows)
    return [row for row in rows if not is_older(row.started, latest, REPEATS_WITHIN)]


def latest_start(rows: Iterable[Measurement]) -> datetime | None:
    return max((row.started for row in rows if row.started), default=None)


def is_older(time: datetime | None, than: datetime | None, by: timedelta) -> bool:
    return bool(time and than and than - time > by)


def grouped(values: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    found = defaultdict(list)
    for value in values:
        found[key(value)].append(value)
    return dict(found)


def usual(votes: Iterable[Any]) -> Any:
    """The higher median of numbers, and otherwise the commonest. Their order decides nothing."""
    cast = [vote for vote in votes if vote is not None]
    if cast and all(type(vote) in (int, float, datetime) for vote in cast):
        return sorted(cast)[len(cast) // 2]
    counts = Counter(cast)
    return max(counts, key=lambda vote: (counts[vote], str(vote)), default=None)


Differences = dict[str, tuple[Any, Any]]


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> Differences:
    pairs = {name: (first.get(name), second.get(name)) for name in {**first, **second}}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def describe_differences(unlike: Differences, between: str = "and") -> str:
    return ", ".join(f"{label(name)} {a} {between} {b}" for name, (a, b) in unlike.items())


def label(name: str) -> str:
    """As a user knows it."""
    return "ranks" if name == "world_size" else flag(name) if hasattr(TrainingFlags, name) else name
