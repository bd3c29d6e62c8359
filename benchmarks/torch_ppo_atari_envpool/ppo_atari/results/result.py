"""result.json: as typed records for our own code, and as the `Result` that callers get."""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from ppo_atari.results.counters import RECENT_GAMES, RunCounters
from ppo_atari.results.files import SCHEMA
from ppo_atari.results.gpu import Energy, GpuHealth
from ppo_atari.util.schema import Key, to_json
from ppo_atari.util.text import counted, figure

Status = Literal["running", "ok", "interrupted", "failed"]

_TELLING_CONDITIONS = ("engine", "device", "cpu_budget", "hostname")


@dataclass(kw_only=True)
class Resources:
    """What one process worked with. The threads are unknown until its engine is built."""

    cpu_budget: int
    cpu_source: str | None = None
    cpu_reason: str | None = None
    cpus: list[int] | None = None
    cpus_shared: bool = False
    envs_follow_cpus: bool = False
    """Whether the env count was left to this CPU budget."""
    env_pools: int | None = None
    env_threads: int | None = None
    torch_threads: int | None = None
    device: str
    world_size: int


@dataclass(frozen=True)
class Machine:
    hostname: str | None = None
    cpu: str | None = None
    architecture: str | None = None
    logical_cpus: int | None = None
    physical_cores: int | None = None
    memory_bytes: int | None = None
    kernel: str | None = None
    accelerator: str | None = None


@dataclass(frozen=True)
class Target:
    """The outcome of --target-return."""

    score: Annotated[float, Key("return")]
    reached: bool
    steps: int | None = None
    seconds: float | None = None

    def __str__(self) -> str:
        goal = f"a mean score of {self.score:g} over {RECENT_GAMES} games"
        if not self.reached:
            return f"{goal} was not reached"
        return (
            f"{goal} was reached after {figure(self.steps, ',')} steps and {figure(self.seconds)} s"
        )


@dataclass(frozen=True)
class Limit:
    """The most that the hardware could give."""

    steps_per_second: float
    emulator_steps_per_second: float
    gflops: float | None = None


@dataclass(frozen=True, kw_only=True)
class Contention:
    cpus_used_by_others: float
    contended: bool = False
    throttled_share: float
    throttled: bool = False


@dataclass(frozen=True)
class SelfCheckOutcome:
    passed: bool
    checked: list[str]
    """before, after, or both."""
    errors: dict[str, float | None]
    """By tensor. None is not finite."""
    tolerances: dict[str, float]


@dataclass(frozen=True)
class EarlierRates:
    """Those from before a resume that changed the engine, the device or the machine."""

    last_iteration: int
    rates: int
    steps_per_second: float
    conditions: dict[str, Any]
    """What they were measured on."""

    def __str__(self) -> str:
        named = ", ".join(f"{name} {self.conditions.get(name)}" for name in _TELLING_CONDITIONS)
        return (
            f"{self.steps_per_second:,.1f} steps/s from {counted(self.rates, 'rate')}, up to "
            f"iteration {self.last_iteration:,}, with {named}"
        )


@dataclass
class RunRecord:
    """All of result.json but the flags."""

    resources: Resources
    machine: Machine = field(default_factory=Machine)
    versions: dict[str, str] = field(default_factory=dict)
    status: Status = "running"
    error: str | None = None
    diverged: bool = False
    """Whether it failed because its weights went wrong."""
    steps: int = 0
    seconds: float = 0.0
    rates: int = 0
    steps_per_second: float | None = None
    recent_return: float | None = None
    target: Target | None = None
    limit: Limit | None = None
    contention: Contention | None = None
    self_check: SelfCheckOutcome | None = None
    flop_per_step: int | None = None
    earlier_rates: list[EarlierRates] = field(default_factory=list)
    workload_changes: dict[str, list[Any]] = field(default_factory=dict)
    """By flag: the named workload's own value, and the one that ran."""
    energy: Energy | None = None
    gpus: list[GpuHealth] = field(default_factory=list)
    """One for each rank."""
    slurm_job: str | None = None
    earlier_lengths: list[int] = field(default_factory=list)
    """In steps, if a resume has lengthened the run."""

    def count(self, counters: RunCounters, target_return: float | None) -> None:
        self.steps, self.seconds, self.rates = counters.steps, counters.seconds, counters.rates
        self.steps_per_second, self.recent_return = (
            counters.steps_per_second,
            counters.recent_return,
        )
        if target_return is not None:
            steps, seconds = counters.target_steps, counters.target_seconds
            self.target = Target(target_return, steps is not None, steps, seconds)


@dataclass(kw_only=True)
class StoredResult(RunRecord):
    config: dict[str, Any]
    """Each flag by its name."""

    def exported(self, folder: Path | None) -> "Result":
        return Result(folder, **to_json(self))


@dataclass
class Result:
    """The content of result.json, which docs/formats.md describes, and the folder that holds it."""

    output_dir: Path | None
    """None on every rank but the first, which alone writes."""
    config: dict[str, Any]
    resources: dict[str, Any]
    machine: dict[str, Any]
    versions: dict[str, str]
    status: Status = "running"
    error: str | None = None
    steps: int = 0
    seconds: float = 0.0
    rates: int = 0
    steps_per_second: float | None = None
    recent_return: float | None = None
    target: dict[str, Any] | None = None
    limit: dict[str, Any] | None = None
    contention: dict[str, Any] | None = None
    self_check: dict[str, Any] | None = None
    diverged: bool = False
    flop_per_step: int | None = None
    earlier_rates: list[dict[str, Any]] = field(default_factory=list)
    workload_changes: dict[str, list[Any]] = field(default_factory=dict)
    energy: dict[str, Any] | None = None
    gpus: list[dict[str, Any]] = field(default_factory=list)
    slurm_job: str | None = None
    earlier_lengths: list[int] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        del values["output_dir"]
        return {"schema": SCHEMA} | values


def excess(error: float | None, tolerance: float) -> float:
    """A self-check's error over its tolerance: more than 1 is a mismatch. None is not finite."""
    if error is None or (error and not tolerance):
        return math.inf
    return error and error / tolerance
