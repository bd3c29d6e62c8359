"""What is usual in a fleet, by medians and majorities, which a few bad nodes do not move."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from ppo_atari.config.flags import Role, TrainingFlags, as_stored, flags_marked
from ppo_atari.config.options import Count, Fraction, Positive
from ppo_atari.errors import Refused
from ppo_atari.report.fleet.samples import Sample, Workload, by_device, mean_rate, rated
from ppo_atari.report.uncertainty import LEVEL
from ppo_atari.util.files import check_version, json_bytes, read_json
from ppo_atari.util.records import keys_of, parsed, refuse_other_keys, stored_as, to_json

T = TypeVar("T", bound=Hashable)

Hosts = Mapping[str, Sequence[Sample]]


@dataclass(frozen=True, kw_only=True)
class Yardstick:
    """For one workload. A baseline file stores these, and what it leaves out is not checked."""

    name: str
    rate: Positive | None = None
    """Steps per second, for each GPU."""
    noise: Fraction = 0.0
    """The usual relative standard error of one run's rate."""
    devices: Count | None = None
    model: Annotated[str | None, stored_as("device_name")] = None
    software: dict[str, str] = field(default_factory=dict)
    flags: dict[str, Any]
    engine: str | None = TrainingFlags.engine
    phases: dict[str, float] = field(default_factory=dict)
    cpu_quota: Count | None = None

    @property
    def workload(self) -> Workload:
        return Workload.of(self.flags, self.engine)


def yardsticks_of(hosts: Hosts) -> list[Yardstick]:
    """For each workload that every host should have run."""
    by_workload: dict[Workload, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for host, samples in hosts.items():
        for sample in samples:
            if sample.workload:
                by_workload[sample.workload][host].append(sample)
    usual = _usual_workloads({workload: set(own) for workload, own in by_workload.items()})
    found = [_yardstick(workload, by_workload[workload]) for workload in usual]
    return _named_apart([one for one in found if not _is_a_stray_process(one, found, by_workload)])


def _usual_workloads(hosts: Mapping[Workload, set[str]]) -> list[Workload]:
    """The commonest, and each that several hosts, and at least half, ran beside it."""
    everyone = set[str]().union(*hosts.values())
    commonest = max(hosts.values(), key=len, default=set())
    return [
        workload
        for workload, own in hosts.items()
        if own is commonest
        or 2 * len(own) > len(everyone)
        or (2 * len(own) == len(everyone) > 2 and own <= commonest)
    ]


def _yardstick(workload: Workload, hosts: Hosts) -> Yardstick:
    samples = [sample for own in hosts.values() for sample in own]
    model = _commonest(sample.model for sample in samples if sample.model)
    # By host and then by GPU, the samples that give its rate.
    good = [
        [runs for own in by_device(of_host).values() if (runs := rated(own))]
        for of_host in ([x for x in own if x.model in (model, None)] for own in hosts.values())
    ]
    gpus = [runs for own in good for runs in own]
    # The higher middle value, so that of two nodes the faster is the yardstick.
    rates = [statistics.median_high(mean_rate(runs) or 0 for runs in own) for own in good if own]
    counts = Counter(len({sample.device for sample in own}) for own in hosts.values())
    phases = _by_key(sample.phases for runs in gpus for sample in runs)
    software = _by_key(sample.software for sample in samples)
    return Yardstick(
        name=_commonest(sample.benchmark for sample in samples) or "",
        rate=float(f"{statistics.median_high(rates):.6g}") if rates else None,
        noise=min(1.0, round(statistics.median_low([*map(error_of_one_run, gpus)] or [0.0]), 5)),
        devices=max(counts, key=lambda count: (counts[count], count)),
        model=model,
        software={name: Counter(seen).most_common(1)[0][0] for name, seen in software.items()},
        flags=dict(workload.flags),
        engine=workload.engine,
        phases={name: float(f"{statistics.median_low(x):.4g}") for name, x in phases.items()},
        cpu_quota=_commonest(runs[0].cpu_quota for runs in gpus),
    )


def _is_a_stray_process(
    own: Yardstick, found: Sequence[Yardstick], by_workload: Mapping[Workload, Hosts]
) -> bool:
    """Whether the workload only ever ran beside a commoner one, inside that one's runs."""

    def runs(one: Yardstick) -> set[object]:
        samples = by_workload[one.workload].values()
        return {(x.folder, x.benchmark, x.repeat) for of_host in samples for x in of_host}

    return any(
        (other.devices or 0) > (own.devices or 0) and runs(own) <= runs(other) for other in found
    )


def _named_apart(yardsticks: list[Yardstick]) -> list[Yardstick]:
    """`ARGS` can make several workloads of one name."""
    seen: Counter[str] = Counter()
    named = []
    for one in sorted(yardsticks, key=lambda one: one.name):
        seen[one.name] += 1
        named.append(
            replace(one, name=f"{one.name} ({seen[one.name]})") if seen[one.name] > 1 else one
        )
    return named


def _commonest(values: Iterable[T]) -> T | None:
    return next((value for value, _ in Counter(values).most_common(1)), None)


def _by_key(tables: Iterable[Mapping[str, T]]) -> dict[str, list[T]]:
    found: dict[str, list[T]] = defaultdict(list)
    for table in tables:
        for key, value in table.items():
            found[key].append(value)
    return found


# How far under the yardstick a healthy GPU's rate can fall by chance.


# Without a bound, a GPU whose rate collapses halfway through would be excused by that very spread.
MOST_FOR_OWN_NOISE = 0.05


def error_of_one_run(samples: Sequence[Sample]) -> float:
    """A GPU's relative standard error: within its runs, or between them if that is larger."""
    rates = [sample.rate for sample in samples if sample.rate]
    between = statistics.stdev(rates) / statistics.fmean(rates) if len(rates) > 1 else 0.0
    return max(between, statistics.fmean(sample.error for sample in samples))


def allowance(samples: Sequence[Sample], usual_error: float, gpus: int) -> float:
    """A share of the rate. It keeps the chance of a false alarm among all the GPUs to 1 - LEVEL."""
    errors = statistics.NormalDist().inv_cdf(1 - (1 - LEVEL) / gpus) / math.sqrt(len(samples))
    return max(errors * usual_error, min(errors * error_of_one_run(samples), MOST_FOR_OWN_NOISE))


# Yardsticks in a file. People edit it, so a key that would be ignored is refused.


SCHEMA = 1


@dataclass(frozen=True)
class _Baseline:
    schema: int
    workloads: list[Yardstick]


def baseline_bytes(yardsticks: Sequence[Yardstick]) -> bytes:
    return json_bytes(to_json(_Baseline(SCHEMA, list(yardsticks))))


def read_baseline(path: Path) -> list[Yardstick]:
    content = parsed(read_json(path), dict, path)
    check_version(content.get("schema"), SCHEMA, path)
    yardsticks = parsed(content, _Baseline, path).workloads
    refuse_other_keys(content, keys_of(_Baseline), path)
    for stored in content["workloads"]:
        refuse_other_keys(stored, keys_of(Yardstick).values(), path)
    yardsticks = [replace(one, flags=_completed(one.flags, path)) for one in yardsticks]
    distinct = min(len({x.workload for x in yardsticks}), len({x.name for x in yardsticks}))
    if not 0 < len(yardsticks) == distinct:
        raise Refused(f"{path}: give one or more workloads, each with its own name and flags")
    return yardsticks


def _completed(flags: dict[str, Any], path: Path) -> dict[str, Any]:
    """A flag that is left out, such as one that is newer than the file, has its default."""
    if list(flags) == ["benchmark"]:
        return parsed(flags, dict[str, str], path)
    names = flags_marked(Role.WORKLOAD)
    refuse_other_keys(flags, [*names, "world_size"], path)
    network = parsed(flags.get("network", TrainingFlags.network), str, path, "'network'")
    # A custom network's name also gives its size.
    checked = as_stored(
        TrainingFlags.from_stored(flags | {"network": network.partition(" ")[0]}, path)
    )
    ranks: Any = parsed(flags.get("world_size", 1), Count, path, "'world_size'")
    return {x: getattr(checked, x) for x in names} | {"network": network, "world_size": ranks}
