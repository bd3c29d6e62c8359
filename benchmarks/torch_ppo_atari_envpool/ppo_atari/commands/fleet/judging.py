"""Nodes and yardsticks, to a verdict for each node and GPU. Each workload is judged by itself."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

from ppo_atari.commands.fleet.nodes import Gpu, NodeRuns, cpu_quota
from ppo_atari.commands.fleet.yardstick import Yardstick
from ppo_atari.measurements.findings import Kind, Verdict, twins, unstable_repeats, verdict_of
from ppo_atari.measurements.rows import (
    IDENTITIES,
    Measurement,
    describe_differences,
    differences,
    grouped,
    of_the_last_day,
    pool,
)
from ppo_atari.measurements.uncertainty import LEVEL
from ppo_atari.util.text import counted, natural_order

FEWEST_NODES = 3
MOST_FOR_OWN_NOISE = 0.05  # Or a rate that collapses would be excused by that very spread.
PROBE_NOISE = 0.03  # At their power limit, healthy GPUs of one model keep unequal clocks.
SAME_HARDWARE = 0.03  # Firmware reserves a little more or less memory.
_TELLING_UPDATE = 0.1  # A smaller share of the time is mostly the host's launches.
_SUSPECTS = {
    "emulation": "the CPUs",
    "inference": "the GPU or its link",
    "transfer": "the host's memory",
    "update": "the GPU",
    "communication": "a link or another rank",
    "other": "the disk",
}

_Found = Iterator[tuple[Kind, str]]


@dataclass(frozen=True)
class Terms:
    tolerance: float = 0.05
    min_rate: float | None = None
    has_baseline: bool = False


@dataclass(frozen=True)
class Reason:
    kind: Kind
    device: str | None
    """None if it is about the whole node."""
    text: str
    workload: str | None = None

    def applies_to(self, device: str, workload: str) -> bool:
        """A GPU does not fail because another is missing."""
        whole_node = self.device is None and self.kind != Kind.MISSING_DEVICE
        return self.workload in (None, workload) and (whole_node or self.device == device)


@dataclass(frozen=True, kw_only=True)
class Device:
    """One GPU under one workload."""

    device: str
    workload: str
    name: str | None
    uuid: str | None
    rate: float | None
    of_yardstick: float | None
    """None for a workload that has no yardstick."""
    joules_per_step: float | None
    mean_watts: float | None
    runs: int
    passed: bool
    verdict: Verdict


@dataclass(frozen=True)
class Node:
    host: str
    passed: bool
    verdict: Verdict
    reasons: list[Reason]
    devices: list[Device]

    def reasons_for(self, device: Device) -> list[Reason]:
        return [one for one in self.reasons if one.applies_to(device.device, device.workload)]


def judge(
    fleet: Sequence[NodeRuns],
    yardsticks: Sequence[Yardstick],
    terms: Terms,
    known: dict[str, list[Reason]] | None = None,
) -> list[Node]:
    """`known` has, by host, what its runs cannot tell, such as why it has none."""
    judges = [_WorkloadJudge(one, fleet, terms) for one in yardsticks]
    shared = _shared_gpus(fleet)
    return [
        _node(runs, judges, [*(known or {}).get(runs.label, ()), *shared.get(runs.label, ())])
        for runs in fleet
    ]


def _node(runs: NodeRuns, judges: Sequence["_WorkloadJudge"], reasons: list[Reason]) -> Node:
    if runs.only_joined:
        text = "it only joined a run whose rate stands under another node: run it by itself"
        reasons.append(Reason(Kind.NO_YARDSTICK, None, text))
    if not (runs.gpus or reasons):
        reasons.append(Reason(Kind.MISSING_NODE, None, "it has no run"))
    if runs.is_stale:
        text = f"its latest run, of {runs.latest:%Y-%m-%d}, is over a week older than the fleet's"
        reasons.append(Reason(Kind.STALE, None, text))
    own = {one: runs.under(one.yardstick.workload) for one in judges}
    judged = {gpu for gpus in own.values() for gpu in gpus}
    strays = grouped((x for x in runs.gpus if x not in judged), lambda gpu: _in_place_of(gpu, own))
    places: list[tuple[Gpu, str, float | None]] = []
    for one in judges:
        name, in_place = one.yardstick.name, strays.get(one, [])
        places += [(x, name, one.yardstick.rate) for x in own[one]]
        places += [(x, name, None) for x in in_place if all(x.label != y.label for y in own[one])]
        found = [reason for gpu in own[one] + in_place for reason in _faults(gpu)]
        if runs.gpus and not runs.is_stale:  # The fleet may have been upgraded since.
            found += one.reasons(runs, own[one], in_place)
        reasons += (replace(reason, workload=name) for reason in found)
    for gpu in strays.get(None, ()):
        places.append((gpu, f"{gpu.rows[0].benchmark} (not judged)", None))
        # Beside the fleet's own workloads, an extra run can only tell of a fault.
        reasons += (x for x in _faults(gpu) if not judges or verdict_of([x.kind]) == Verdict.FAIL)
    reasons = list(dict.fromkeys(reasons))
    verdict = verdict_of(reason.kind for reason in reasons)
    devices = [_device(*place, reasons) for place in places]
    return Node(runs.label, verdict == Verdict.PASS, verdict, reasons, devices)


def _in_place_of(stray: Gpu, own: dict["_WorkloadJudge", list[Gpu]]) -> "_WorkloadJudge | None":
    """The workload that its siblings ran, or one that its node lacks. None for an extra run."""
    runs = {(row.run, row.benchmark) for row in stray.rows}
    for one, gpus in own.items():
        if any((row.run, row.benchmark) in runs for gpu in gpus for row in gpu.rows):
            return one
    name = stray.rows[0].benchmark
    if stray.workload is None:
        return next((one for one in own if one.yardstick.name == name), None)
    lacking = [one for one, gpus in own.items() if not gpus]
    return max(lacking, key=lambda one: one.yardstick.name == name, default=None)


def _faults(gpu: Gpu) -> Iterator[Reason]:
    """Those that need no yardstick."""
    for row, kind, text in gpu.findings:
        place = f" (in {row.run})" if row.failure and str(row.run) not in text else ""
        yield Reason(kind, gpu.label, text + place)
    if text := unstable_repeats(gpu.pooled.rows) or "":
        yield Reason(Kind.UNSTABLE, gpu.label, text)


def _shared_gpus(fleet: Sequence[NodeRuns]) -> dict[str, list[Reason]]:
    rows = [row for node in fleet if not node.is_stale for row in node.rows]
    found = list(twins(rows))
    # Of ranks' GPUs, only the first is sure to be this host's.
    by_uuid = grouped(rows, lambda row: row.uuid or next((x.uuid for x in row.result.gpus), None))
    for uuid, same in by_uuid.items():
        if uuid and len(hosts := sorted({row.host or "" for row in same})) > 1:
            found += ((row, f"GPU {uuid} is in runs of {' and '.join(hosts)}") for row in same)
    return {
        host or "": [Reason(Kind.SAME_GPU_TWICE, row.device, text) for row, text in own]
        for host, own in grouped(found, lambda pair: pair[0].host).items()
    }


def _device(gpu: Gpu, workload: str, usual_rate: float | None, reasons: list[Reason]) -> Device:
    # An inconclusive GPU's rate is shown, though it is not judged.
    shown = (
        gpu.pooled if gpu.pooled.rows else pool((x for x in gpu.rows if not x.failure), IDENTITIES)
    )
    rate, energy = shown.rate_per_gpu, shown.energy
    verdict = verdict_of(one.kind for one in reasons if one.applies_to(gpu.label, workload))
    return Device(
        device=gpu.label,
        workload=workload,
        name=gpu.rows[-1].model,
        uuid=" ".join(one.uuid for one in gpu.rows[-1].result.gpus) or gpu.rows[-1].uuid,
        rate=rate,
        of_yardstick=rate / usual_rate if rate and usual_rate else None,
        joules_per_step=energy.joules_per_step if energy else None,
        mean_watts=energy.mean_watts if energy else None,
        runs=len(gpu.rows),
        passed=verdict == Verdict.PASS,
        verdict=verdict,
    )


class _WorkloadJudge:
    def __init__(self, yardstick: Yardstick, fleet: Sequence[NodeRuns], terms: Terms) -> None:
        self.yardstick, self._terms = yardstick, terms
        hosts = [own for x in fleet if not x.is_stale and (own := x.under(yardstick.workload))]
        gpus = [gpu for own in hosts for gpu in own]
        self._was_run = bool(gpus)
        self._health_was_read = any(x.was_read for gpu in gpus for x in gpu.rows[-1].result.gpus)
        self._health_was_read |= "power_limit_watts" in yardstick.hardware
        labels = Counter(gpu.label for gpu in gpus)
        self._usual_labels = {label for label, count in labels.items() if 2 * count >= len(hosts)}
        # So many standard errors keep the chance of a false alarm among all GPUs to 1 - LEVEL.
        self._errors = NormalDist().inv_cdf(1 - (1 - LEVEL) / max(1, len(gpus)))
        self._voters = sum(
            any(gpu.pooled.rows and self._is_its_model(gpu) for gpu in own) for own in hosts
        )

    def reasons(self, runs: NodeRuns, own: list[Gpu], strays: list[Gpu]) -> Iterator[Reason]:
        """`strays` are the node's GPUs that ran something in place of this workload."""
        for gpu in own:
            # Of an inconclusive run that was replaced, the health is no longer in question.
            for row in dict.fromkeys([*gpu.pooled.rows, gpu.rows[-1]]):
                yield from self._inventory(row, gpu.label)
            yield from (Reason(kind, gpu.label, text) for kind, text in self._speed_of_jobs(gpu))
        for gpu in strays:
            if gpu.workload:
                yield self._other_workload(gpu, gpu.label if own else None)
        if own:
            yield from self._missing_devices([*own, *strays])
            yield from self._lack_of_a_yardstick()
        elif self._was_run and not any(gpu.workload for gpu in strays):
            had = any(row.workload == self.yardstick.workload for row in runs.history)
            text = f"it has no {'recent ' * had}run of {self.yardstick.name}"
            if had or not strays:
                yield Reason(Kind.STALE if had else Kind.MISSING_NODE, None, text)

    def _is_its_model(self, gpu: Gpu) -> bool:
        return len({self.yardstick.model, gpu.rows[-1].model} - {None, ""}) < 2

    def _lack_of_a_yardstick(self) -> Iterator[Reason]:
        terms = self._terms
        if terms.has_baseline and not (terms.min_rate or self.yardstick.rate):
            yield Reason(
                Kind.NO_YARDSTICK, None, "the baseline has no rate: add one, or --min-rate"
            )
        if not (terms.has_baseline or terms.min_rate) and self._voters < FEWEST_NODES:
            text = (
                f"only {counted(self._voters, 'node')} gave a rate: give --min-rate or --baseline"
            )
            yield Reason(Kind.NO_YARDSTICK, None, text)

    def _inventory(self, row: Measurement, device: str) -> Iterator[Reason]:
        yardstick = self.yardstick
        if row.model and yardstick.model and row.model != yardstick.model:
            text = f"it is {row.model}, and the yardstick is {yardstick.model}"
            yield Reason(Kind.OTHER_DEVICE, device, text)
        elif text := _unlike(row.hardware, yardstick.hardware):
            yield Reason(Kind.OTHER_HARDWARE, device, text)
        if text := _unlike(row.software, yardstick.software):
            yield Reason(Kind.OTHER_SOFTWARE, None, text)
        readings = row.result.gpus
        is_unread = not readings or not all(one.was_read or one.unread for one in readings)
        if self._health_was_read and is_unread and row.folder and not row.failure:
            yield Reason(Kind.HEALTH_UNREAD, device, "its health was not read, as the others' was")

    def _speed_of_jobs(self, gpu: Gpu) -> list[tuple[Kind, str]]:
        """A job that is slow by itself stays so, however many faster ones follow it."""
        found, jobs = list(self._speed(gpu)), grouped(gpu.pooled.rows, lambda row: row.run)
        if len(jobs) < 2 or Kind.SLOW in dict(found) or unstable_repeats(gpu.pooled.rows):
            return found
        for folder, rows in jobs.items():
            if text := dict(self._speed(replace(gpu, rows=rows))).get(Kind.SLOW):
                return [(Kind.SLOW, f"in {folder}, {text}")]
        return found

    def _speed(self, gpu: Gpu) -> _Found:
        pooled, yardstick, terms = gpu.pooled, self.yardstick, self._terms
        if not (rate := pooled.rate_per_gpu):
            return
        errors = self._errors / math.sqrt(len(pooled.rows))
        noise = max(errors * yardstick.noise, min(errors * gpu.noise, MOST_FOR_OWN_NOISE))
        found = list(self._shortfalls(gpu, noise)) if self._is_its_model(gpu) else []
        if found and any(reason.kind == Kind.UNSTABLE for reason in _faults(gpu)):
            found = []  # That fails it already, and is the cause.
        if terms.min_rate and round(rate, 6) < terms.min_rate:
            text = f"{rate:,.1f} steps/s is under the minimum of {terms.min_rate:,.10g}"
            found = [(Kind.SLOW, text + self._phase(gpu))]
        quota = cpu_quota(pooled.rows[0])
        if found and quota and quota < (yardstick.cpu_quota or math.inf):
            yield (
                Kind.THROTTLED,
                f"a cgroup quota held its CPU budget to {quota}, and {found[0][1]}",
            )
        elif found:
            yield max(found, key=lambda pair: pair[0] == Kind.SLOW)

    def _shortfalls(self, gpu: Gpu, noise: float) -> _Found:
        """The rate, and then what shows a slow GPU even where the CPUs set most of the rate."""
        pooled, yardstick, row = gpu.pooled, self.yardstick, gpu.pooled.rows[0]
        if not (pooled.rate_per_gpu and yardstick.rate):
            return
        share = pooled.rate_per_gpu / yardstick.rate
        text = f"{pooled.rate_per_gpu:,.1f} steps/s is {1 - share:.1%} under the yardstick of "
        gauges = [(share, noise, f"{text}{yardstick.rate:,.1f}{self._phase(gpu)}")]
        if row.result.machine.accelerator:
            # Whoever lowers a baseline's rate by hand allows its phases as much more time.
            whole = sum(yardstick.phases.values())
            allowed = max(1, 1e6 / yardstick.rate / whole) if whole > 0 else 1
            own, usual = pooled.phases.get("update"), yardstick.phases.get("update", 0)
            is_whole = row.flags and not row.flags.overlap
            if own and is_whole and usual > _TELLING_UPDATE * whole:
                text = f"its update takes {own:,.1f} ms for 1,000 steps, against {usual:,.1f}"
                gauges.append((allowed * usual / own, noise, f"{text}, which points to the GPU"))
            if pooled.gflops and yardstick.gflops:
                text = (
                    f"its probe gave {pooled.gflops:,.0f} GFLOP/s, against {yardstick.gflops:,.0f}"
                )
                share = allowed * pooled.gflops / yardstick.gflops
                gauges.append((share, PROBE_NOISE, f"{text}, which points to the GPU"))
        least = 1 - self._terms.tolerance
        for share, allowance, text in gauges:
            if share < least:
                is_sure = share * (1 + allowance) < least
                yield (Kind.SLOW, text) if is_sure else (Kind.WITHIN_NOISE, text)

    def _phase(self, gpu: Gpu) -> str:
        """The one that lost the most time against the yardstick's."""
        usual, own = self.yardstick.phases, gpu.pooled.phases
        if not (usual and own):
            return ""
        phase = max(usual, key=lambda name: own.get(name, 0) - usual[name])
        if own.get(phase, 0) - usual[phase] <= 0.01 * sum(usual.values()):
            return f"; as elsewhere, {max(own, key=own.__getitem__)} takes the most time"
        found = f"; {phase} takes {own[phase]:,.1f} ms for 1,000 steps, against {usual[phase]:,.1f}"
        suspect = _SUSPECTS.get(phase) if gpu.rows[-1].result.machine.accelerator else None
        return found + (f", which points to {suspect}" if suspect else "")

    def _other_workload(self, stray: Gpu, device: str | None) -> Reason:
        flags, engine = stray.workload or ((), None)
        unlike = differences(dict(flags), self.yardstick.flags)
        if not unlike:
            text = f"the engine {engine} in place of {self.yardstick.engine}"
            return Reason(Kind.OTHER_SOFTWARE, device, text)
        own, usual = unlike.get("world_size", (None, None))
        if len(unlike) == 1 and own and usual and own < usual:
            return Reason(Kind.MISSING_DEVICE, None, f"it ran on {own} of {usual} GPUs")
        return Reason(Kind.OTHER_WORKLOAD, device, describe_differences(unlike, "in place of"))

    def _missing_devices(self, gpus: Sequence[Gpu]) -> Iterator[Reason]:
        """Those that the node never had, or else that one of its last day's runs lacked."""
        rows, wanted = [row for gpu in gpus for row in gpu.rows], self.yardstick.devices or 0
        had = {gpu.label for gpu in gpus}
        runs = grouped(of_the_last_day(rows), lambda row: (row.run, row.repeat))
        labels = {run: {row.device or "" for row in own} for run, own in runs.items()}
        (folder, _), fewest = min(labels.items(), key=lambda pair: len(pair[1]))
        # A node's GPUs may each have had a job of their own, but then all of them had one.
        is_in_parts = (
            len({*map(len, labels.values())}) == 1 and set().union(*labels.values()) == had
        )
        if len(had) < wanted:
            absent, count, place = self._usual_labels - had, len(had), ""
        elif len(fewest) < wanted and not is_in_parts:
            absent, count, place = had - fewest, len(fewest), f" in {folder}"
        else:
            return
        text = f"it ran on {count} of {wanted} GPUs{place}"
        is_known = len(absent) == wanted - count
        for device in sorted(absent, key=natural_order) if is_known else [None]:
            yield Reason(Kind.MISSING_DEVICE, device, text)


def _unlike(own: dict[str, Any], usual: dict[str, Any]) -> str:
    def differs(name: str) -> bool:
        if {type(own[name]), type(usual[name])} <= {int, float}:
            is_wider = name == "pcie_width" and own[name] > usual[name]
            tolerance = 0 if name in ("logical_cpus", "physical_cores") else SAME_HARDWARE
            return not (is_wider or math.isclose(own[name], usual[name], rel_tol=tolerance))
        return own[name] != usual[name]

    names = (name for name in usual if name in own and differs(name))
    return ", ".join(f"{name} {own[name]} in place of {usual[name]}" for name in names)
