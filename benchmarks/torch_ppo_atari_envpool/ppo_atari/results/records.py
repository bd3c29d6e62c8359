"""What a run stores, as typed records. docs/reference.md describes the files."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from ppo_atari.results.iterations import RECENT_GAMES
from ppo_atari.util.text import counted, figure
from ppo_atari.util.validation import stored_as, to_json

SCHEMA = 1

RESULT_FILE = "result.json"
PARTS_FILE = "parts.jsonl"
ITERATIONS_FILE = "iterations.jsonl"
EPISODES_FILE = "episodes.jsonl"
MODEL_FILE = "model.pt"
CHECKPOINT_FILE = "checkpoint.pt"
VIDEO_FILE = "game.mp4"
SWEEP_FILE = "sweep.json"
SWEEP_PLOT_FILE = "sweep.png"

Status = Literal["running", "ok", "interrupted", "failed"]

_CONDITIONS_TO_SHOW = ("engine", "device", "cpu_budget", "hostname")


@dataclass(frozen=True)
class Energy:
    """The energy that the GPUs alone used during the measured iterations."""

    joules_per_step: float
    mean_watts: float
    """The mean power of one GPU."""


@dataclass(frozen=True)
class GpuHealth:
    """What a GPU's driver said of it during a run. None stands for a sensor that it lacks."""

    uuid: str
    driver: str | None = None
    clock_mhz: float | None = None
    """The median while measuring."""
    max_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    power_limit_watts: float | None = None
    throttled: bool = False
    throttled_share: float | None = None
    """The share of readings that were throttled. Running at the power limit does not count."""
    throttle_reasons: list[str] = field(default_factory=list)
    corrected_ecc_errors: int | None = None
    """This count and the next are of new errors, during the run."""
    uncorrected_ecc_errors: int | None = None
    ecc_enabled: bool | None = None
    earlier_uncorrected_ecc_errors: int | None = None
    """The errors between the loading of the driver and the start of the run."""
    row_remap_pending: bool | None = None
    """On GPUs before Ampere, it says whether pages wait to be retired."""
    row_remap_failed: bool | None = None
    pcie_width: int | None = None
    """The widest while measuring."""
    max_pcie_width: int | None = None
    max_temperature: float | None = None
    mean_load: float | None = None
    """The share of the measured time in which a kernel was running."""
    other_processes: int | None = None
    """The most processes beside ours that were computing on it at once."""
    processes_unread: str | None = None
    """Why those could not be counted."""
    unread: str | None = None
    """Why the driver would not answer, if it should have."""

    @property
    def was_read(self) -> bool:
        """Whether the driver gave any of the main readings."""
        readings = (
            self.clock_mhz,
            self.power_limit_watts,
            self.throttled_share,
            self.ecc_enabled,
            self.uncorrected_ecc_errors,
        )
        return any(reading is not None for reading in readings)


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
    cudagraphs: bool | None = None
    """Whether the steps were replayed as CUDA graphs."""
    device: str
    convolution_precision: str | None = None
    """It is fp32 where tf32 was asked for and the device has none for convolutions."""
    world_size: int


@dataclass(frozen=True)
class Machine:
    hostname: str | None = None
    cpu: str | None = None
    cpu_id: str | None = None
    """Its family and model numbers, which tell CPUs of one name apart."""
    architecture: str | None = None
    logical_cpus: int | None = None
    physical_cores: int | None = None
    memory_bytes: int | None = None
    kernel: str | None = None
    accelerator: str | None = None


@dataclass(frozen=True)
class Target:
    """The outcome of --target-return."""

    score: Annotated[float, stored_as("return")]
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
    unread: bool = False
    """Whether /proc/stat said nothing of our CPUs, as a container's may not."""


@dataclass(frozen=True)
class SelfCheckOutcome:
    passed: bool
    checked: list[str]
    """When it ran: "before" the measurement, "after" it, or both."""
    errors: dict[str, float | None]
    """The relative error of each tensor. None stands for one that is not finite."""
    tolerances: dict[str, float]


@dataclass(frozen=True)
class EarlierRates:
    """The rates from before a resume that changed the engine, device, machine or code."""

    last_iteration: int
    rates: int
    steps_per_second: float
    conditions: dict[str, Any]
    """What they were measured on."""

    def __str__(self) -> str:
        named = ", ".join(f"{name} {self.conditions.get(name)}" for name in _CONDITIONS_TO_SHOW)
        if "definitions" in self.conditions:
            named += f", {self.conditions['definitions']}"
        return (
            f"{self.steps_per_second:,.1f} steps/s from {counted(self.rates, 'rate')}, up to "
            f"iteration {self.last_iteration:,}, with {named}"
        )


@dataclass(kw_only=True)
class Outcome:
    """What is stored both of one part of a run, and of the whole run."""

    config: dict[str, Any]
    """The value of each flag, by its name."""
    resources: Resources
    machine: Machine = field(default_factory=Machine)
    versions: dict[str, str] = field(default_factory=dict)
    slurm_job: str | None = None
    started_at: str | None = None
    flop_per_step: int | None = None
    own_envs: str | None = None
    own_network: str | None = None
    """This and `own_envs` describe what a caller passed in, so that a resume can compare it."""
    env_arguments: str | None = None
    """The keyword arguments with which those envs were made. None if they were not recorded."""
    initial_weights: str | None = None
    """A digest of the weights that --init-from loaded."""
    workload_changes: dict[str, list[Any]] = field(default_factory=dict)
    """For each flag that was changed: the named workload's value, and the value that ran."""
    variables: dict[str, str | None] | None = None
    """The workload's `env:`, and the shell's tuning variables. None hides a possible secret."""
    earlier_lengths: list[int] = field(default_factory=list)
    """The run's lengths in steps before resumes lengthened it. A part has only the last of them."""
    earlier_rates: list[EarlierRates] = field(default_factory=list)
    """A result derives these from its parts. A part has them only if an old release wrote them."""
    limit: Limit | None = None
    contention: Contention | None = None
    energy: Energy | None = None
    gpus: list[GpuHealth] = field(default_factory=list)
    """One for each rank."""
    self_check: SelfCheckOutcome | None = None
    status: Status = "running"
    error: str | None = None
    diverged: bool = False
    """Whether it failed because its weights went wrong."""

    @property
    def edits(self) -> str | None:
        """How the algorithm, optimiser and network differed from the shipped ones, if they did."""
        change = self.workload_changes.get("definitions")
        return str(change[-1]) if change else None


@dataclass(kw_only=True)
class StoredResult(Outcome):
    """result.json as typed records, for our own code. Callers get a `Result`."""

    steps: int = 0
    seconds: float = 0.0
    rates: int = 0
    steps_per_second: float | None = None
    recent_return: float | None = None
    target: Target | None = None

    def exported(self, folder: Path | None) -> "Result":
        """Return the result as callers get it, with dicts in place of records."""
        return Result(folder, **to_json(self))


@dataclass
class Result:
    """The content of result.json, as docs/reference.md describes it, and its folder."""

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
    started_at: str | None = None
    own_envs: str | None = None
    own_network: str | None = None
    variables: dict[str, str | None] | None = None
    env_arguments: str | None = None
    initial_weights: str | None = None

    def as_json(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        del values["output_dir"]
        return {"schema": SCHEMA} | values


def excess(error: float | None, tolerance: float) -> float:
    """Return a self-check's error divided by its tolerance. More than 1 is a mismatch."""
    if error is None:  # The tensor was not finite.
        return math.inf
    if error == 0:
        return 0.0
    if tolerance == 0:
        return math.inf
    return error / tolerance


def merged_checks(
    checks: Sequence[SelfCheckOutcome], checked: list[str]
) -> SelfCheckOutcome | None:
    """Merge several self-checks into one, which has each tensor's largest error."""
    if not checks:
        return None
    errors: dict[str, float | None] = {}
    tolerances: dict[str, float] = {}
    for check in checks:
        tolerances |= check.tolerances
        for tensor, error in check.errors.items():
            largest = errors.get(tensor, 0.0)
            if error is None or largest is None:
                errors[tensor] = None
            else:
                errors[tensor] = max(error, largest)
    passed = all(check.passed for check in checks)
    return SelfCheckOutcome(passed, checked, errors, tolerances)
