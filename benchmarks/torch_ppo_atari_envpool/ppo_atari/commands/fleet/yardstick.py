"""What is usual in a fleet. Each host has one vote, so a few bad nodes do not move it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median_low
from typing import Annotated, Any

from ppo_atari.commands.fleet.nodes import Gpu, NodeRuns, cpu_quota
from ppo_atari.config.flags import Role, TrainingFlags, as_stored, flags_marked
from ppo_atari.config.options import Count, Fraction, Positive
from ppo_atari.errors import Refused
from ppo_atari.measurements.rows import HARDWARE_FACTS, Workload, describe_env, grouped, usual
from ppo_atari.util.files import check_version, json_bytes, read_json
from ppo_atari.util.records import keys_of, parsed, refuse_other_keys, stored_as, to_json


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
    hardware: dict[str, Any] = field(default_factory=dict)
    software: dict[str, str] = field(default_factory=dict)
    flags: dict[str, Any]
    engine: str | None = TrainingFlags.engine
    phases: dict[str, float] = field(default_factory=dict)
    gflops: Positive | None = None
    cpu_quota: Count | None = None

    @property
    def workload(self) -> Workload:
        return Workload.of(self.flags, self.engine)


def yardsticks_of(nodes: Sequence[NodeRuns]) -> list[Yardstick]:
    """For each workload that every host should have run."""
    voters = [node for node in nodes if not node.is_stale]
    ran = {(gpu.workload, node) for node in voters for gpu in node.gpus if gpu.workload}
    hosts = {work: {node for _, node in own} for work, own in grouped(ran, lambda x: x[0]).items()}
    found = [
        _yardstick(workload, [node.under(workload) for node in voters if node in hosts[workload]])
        for workload in _usual_workloads(hosts)
    ]
    return _named_apart([one for one in found if not _is_a_stray_process(one, found, voters)])


def _usual_workloads(hosts: Mapping[Workload, set[NodeRuns]]) -> list[Workload]:
    """The commonest, and each that several hosts, and at least half, ran beside it."""
    everyone, in_order = set[NodeRuns]().union(*hosts.values()), sorted(hosts, key=repr)
    commonest = max((hosts[workload] for workload in in_order), key=len, default=set())
    return [
        workload
        for workload in in_order
        if (own := hosts[workload]) is commonest
        or 2 * len(own) > len(everyone)
        or (2 * len(own) == len(everyone) > 2 and own <= commonest)
    ]


def _yardstick(workload: Workload, hosts: list[list[Gpu]]) -> Yardstick:
    model = _elected(hosts, lambda gpu: {"": gpu.rows[-1].model}).get("")
    alike = [[gpu for gpu in own if gpu.rows[-1].model in (model, None)] for own in hosts]
    rated = [[gpu for gpu in own if gpu.pooled.rows] for own in alike]
    speeds = _elected(rated, lambda x: {"rate": x.pooled.rate_per_gpu, "gflops": x.pooled.gflops})
    quota = _elected(rated, lambda gpu: {"": cpu_quota(gpu.pooled.rows[0]) or math.inf}).get("")
    hardware = _elected(alike, lambda gpu: gpu.rows[-1].hardware)
    # A board may give some of its GPUs fewer lanes by design, so a host votes its narrowest link.
    links = ([x for gpu in own if (x := gpu.rows[-1].hardware.get("pcie_width"))] for own in alike)
    if narrowest := usual(min(own) for own in links if own):
        hardware["pcie_width"] = narrowest
    phases = _elected(rated, lambda gpu: gpu.pooled.phases, median_low)
    return Yardstick(
        name=_elected(hosts, lambda gpu: {"": gpu.rows[-1].benchmark})[""],
        **{name: float(f"{speed:.6g}") for name, speed in speeds.items()},
        noise=min(1.0, round(_elected(rated, lambda x: {"": x.noise}, median_low).get("", 0.0), 5)),
        devices=usual(map(len, hosts)),
        model=model,
        hardware=hardware,
        software=_elected(hosts, lambda gpu: gpu.rows[-1].software),
        flags=dict(workload.flags),
        engine=workload.engine,
        phases={name: float(f"{time:.4g}") for name, time in phases.items()},
        cpu_quota=None if quota == math.inf else quota,
    )


def _elected(
    hosts: Iterable[Sequence[Gpu]],
    facts: Callable[[Gpu], Mapping[str, Any]],
    middle: Callable[[list[Any]], Any] = usual,
) -> dict[str, Any]:
    """Each host's GPUs settle its vote on each fact, and then the hosts vote."""

    def count(ballots: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        votes = (pair for ballot in ballots for pair in ballot.items() if pair[1] is not None)
        by_fact = grouped(votes, lambda pair: pair[0]).items()
        return {fact: middle([value for _, value in own]) for fact, own in by_fact}

    return count(count(map(facts, own)) for own in hosts)


def _is_a_stray_process(own: Yardstick, found: list[Yardstick], nodes: list[NodeRuns]) -> bool:
    """Whether the workload only ever ran beside a commoner one, inside that one's runs."""

    def runs(one: Yardstick) -> set[object]:
        gpus = (gpu for node in nodes for gpu in node.under(one.workload))
        return {(row.run, row.benchmark, row.repeat) for gpu in gpus for row in gpu.rows}

    return any((x.devices or 0) > (own.devices or 0) and runs(own) <= runs(x) for x in found)


def _named_apart(yardsticks: list[Yardstick]) -> list[Yardstick]:
    """`ARGS` can make several workloads of one name."""
    return [
        replace(one, name=f"{name} ({number})") if number > 1 else one
        for name, own in sorted(grouped(yardsticks, lambda one: one.name).items())
        for number, one in enumerate(own, start=1)
    ]


# Yardsticks in a file. People edit it, so a key that would be ignored is refused.


SCHEMA = 1
_NOT_NUMBERS = {"cpu": str, "architecture": str, "ecc_enabled": bool}


@dataclass(frozen=True)
class _Baseline:
    schema: int
    workloads: list[Yardstick]


def baseline_bytes(yardsticks: Sequence[Yardstick]) -> bytes:
    return json_bytes(to_json(_Baseline(SCHEMA, list(yardsticks))))


def read_baseline(path: Path) -> list[Yardstick]:
    content = parsed(read_json(path), dict, path)
    refuse_other_keys(content, keys_of(_Baseline), path)
    check_version(content.get("schema"), SCHEMA, path)
    for stored in parsed(content.get("workloads"), list[dict[str, Any]], path, "'workloads'"):
        refuse_other_keys(stored, keys_of(Yardstick).values(), path)
    yardsticks = [_completed(one, path) for one in parsed(content, _Baseline, path).workloads]
    distinct = min(len({x.workload for x in yardsticks}), len({x.name for x in yardsticks}))
    if not 0 < len(yardsticks) == distinct:
        raise Refused(f"{path}: give one or more workloads, each with its own name and flags")
    return yardsticks


def _completed(stored: Yardstick, path: Path) -> Yardstick:
    """A flag that is left out, such as one that is newer than the file, has its default."""
    refuse_other_keys(stored.hardware, HARDWARE_FACTS, path)
    stored = replace(stored, hardware=_stated(stored.hardware), software=_stated(stored.software))
    if "env" in stored.software:
        stored.software["env"] = describe_env(stored.software["env"].split())
    if stored.model:  # A name that is pasted from a web page can hold no-break spaces.
        stored = replace(stored, model=stored.model.replace("\xa0", " "))
    for name, value in stored.hardware.items():  # "700" would differ from every GPU's 700.
        parsed(value, _NOT_NUMBERS.get(name, float), path, repr(name))
    flags, names = stored.flags, flags_marked(Role.WORKLOAD)
    if list(flags) == ["benchmark"]:
        return replace(stored, flags=parsed(flags, dict[str, str], path))
    refuse_other_keys(flags, [*names, "world_size"], path)
    network = parsed(flags.get("network", TrainingFlags.network), str, path, "'network'")
    # A custom network's name also gives its size.
    checked = as_stored(TrainingFlags.from_stored(flags | {"network": network.split(" ")[0]}, path))
    ranks: Any = parsed(flags.get("world_size", 1), Count, path, "'world_size'")
    whole = {name: getattr(checked, name) for name in names}
    return replace(stored, flags=whole | {"network": network, "world_size": ranks})


def _stated(facts: dict[str, Any]) -> dict[str, Any]:
    """Without nulls, and without the editor's notes."""
    return {name: x for name, x in facts.items() if x is not None and not name.startswith("_")}
