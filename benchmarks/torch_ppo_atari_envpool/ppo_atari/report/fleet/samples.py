"""What a fleet's verdicts need of each process. The rest of its files is let go at once."""

import itertools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ppo_atari.errors import Refused
from ppo_atari.report import uncertainty
from ppo_atari.report.figures import energy_of, perf
from ppo_atari.report.finding import RunPlace
from ppo_atari.report.runs import Process, Run, read_run
from ppo_atari.report.settings import settings_of_process
from ppo_atari.report.warnings import about_process
from ppo_atari.results.records import RESULT_FILE, Energy
from ppo_atari.runtime.launch_protocol import unchanged_name
from ppo_atari.util.text import natural_order

ALL_RANKS = "all"  # In place of a device.
_HOST = re.compile(r'"(?:hostname|nodename)":\s*"([^"\\]+)"')
_CPU_WARNINGS = ("contended", "throttled", "shared")
_SALVAGED_BYTES = 1_000_000


class Workload(NamedTuple):
    """Rates compare where this is equal. The benchmark's name is no part of it."""

    flags: tuple[tuple[str, Any], ...]
    engine: str | None

    @classmethod
    def of(cls, flags: dict[str, Any], engine: str | None) -> "Workload":
        return cls(tuple(sorted(flags.items())), engine)


@dataclass(frozen=True)
class Sample:
    """One process of one run."""

    folder: Path
    benchmark: str
    host: str | None
    failure: str | None
    repeat: int = 0
    device: str | None = None
    workload: Workload | None = None
    """None if the process failed too early to tell."""
    model: str | None = None
    """The GPU's, or the CPU's where that trained."""
    uuid: str | None = None
    software: dict[str, str] = field(default_factory=dict)
    rate: float | None = None
    """For each GPU. None if it failed."""
    error: float = 0.0
    """The relative standard error of that rate."""
    phases: dict[str, float] = field(default_factory=dict)
    """In milliseconds for each thousand steps."""
    is_accelerated: bool = True
    cpu_quota: int | None = None
    """The CPU budget, if a cgroup's quota set it."""
    energy: Energy | None = None
    warnings: dict[str, str] = field(default_factory=dict)

    @property
    def contention(self) -> str | None:
        return next(filter(None, map(self.warnings.get, _CPU_WARNINGS)), None)


def read_samples(place: RunPlace) -> list[Sample]:
    """A run that cannot be read gives one failed sample."""
    try:
        run = read_run(place.folder, place.benchmark)
        samples = [_sample(run, x) for x in run.processes if x.reports_rates or x.failure]
    except Refused as refusal:
        damage = f"its run is damaged: {refusal}"
        return [Sample(place.folder, place.benchmark or "train", _salvage_host(place), damage)]
    # A process that failed early is known by its siblings.
    host = next((one.host for one in samples if one.host), None) or _salvage_host(place)
    workload = next((one.workload for one in samples if one.workload), None)
    return [
        replace(one, host=one.host or host, workload=one.workload or workload) for one in samples
    ]


def by_device(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    found: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        if sample.device is not None:
            found[sample.device].append(sample)
    return {device: found[device] for device in sorted(found, key=natural_order)}


def rated(samples: Sequence[Sample]) -> list[Sample]:
    """Those of one GPU that give its rate. A run that had its CPUs replaces those that had not."""

    def freedom(sample: Sample) -> tuple[bool, float]:
        return sample.contention is None, sample.cpu_quota or math.inf

    good = [sample for sample in samples if sample.rate]
    best = max(map(freedom, good), default=None)
    return [sample for sample in good if freedom(sample) == best]


def mean_rate(samples: Sequence[Sample]) -> float | None:
    rates = [sample.rate for sample in samples if sample.rate]
    return statistics.fmean(rates) if rates else None


def _sample(run: Run, process: Process) -> Sample:
    settings, failure = settings_of_process(process, run.name), _failure(process)
    resources, machine, ranks = settings.resources, settings.machine, settings.world_size
    gpus = process.output.result.gpus if process.output else []
    rate = None if failure else perf(process.rates)
    # A run that recorded no flags compares only with others of its name.
    flags = settings.workload or ({} if failure else {"benchmark": run.name})
    return Sample(
        folder=run.folder,
        benchmark=unchanged_name(run.name),
        host=machine.hostname,
        failure=failure,
        repeat=process.repeat,
        device=process.device or (ALL_RANKS if ranks > 1 else "0"),
        workload=Workload.of(flags, settings.engine) if flags else None,
        model=machine.accelerator or machine.cpu,
        uuid=" ".join(gpu.uuid for gpu in gpus) or None,
        software=settings.versions,
        rate=rate and rate / ranks,
        error=uncertainty.error_of_mean(process.rates).relative if rate else 0.0,
        phases=_phases(process, ranks),
        is_accelerated=bool(machine.accelerator),
        cpu_quota=resources.cpu_budget if resources and resources.cpu_source == "cgroup" else None,
        energy=None if failure else energy_of(process),
        warnings=about_process(process),
    )


def _failure(process: Process) -> str | None:
    if process.failure:
        return process.failure.text
    if not process.rates:  # milabench counts even that as a success, if voir stopped it.
        return "it gave no rate"
    if process.log and process.log.output_dir and not process.output:
        return f"its {process.log.output_dir}/{RESULT_FILE} is missing"
    return None


def _phases(process: Process, ranks: int) -> dict[str, float]:
    measured = process.output.measured if process.output else []
    steps = sum(iteration.steps for iteration in measured) / ranks
    return {
        phase: 1e6 * sum(iteration.phases.get(phase, 0) for iteration in measured) / steps
        for phase in (measured[0].phases if measured else ())
    }


def _salvage_host(place: RunPlace) -> str | None:
    """From whatever is left of the run's files."""
    patterns = (RESULT_FILE, f"*/{RESULT_FILE}", f"*/*/{RESULT_FILE}", "*.data")
    for path in itertools.chain.from_iterable(map(place.folder.glob, patterns)):
        with suppress(OSError):
            if path.is_file():
                with path.open(errors="replace") as file:
                    if found := _HOST.search(file.read(_SALVAGED_BYTES)):
                        return found[1]
    return None
