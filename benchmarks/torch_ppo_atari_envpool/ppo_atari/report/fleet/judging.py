"""Samples and yardsticks, to a verdict for each node and GPU. Each workload is judged by itself."""

import math
import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ppo_atari.report.comparison import differences, name_of_flag
from ppo_atari.report.figures import mean_energy
from ppo_atari.report.fleet.hosts import HOST_NAME, compress_hosts
from ppo_atari.report.fleet.samples import Sample, by_device, mean_rate, rated
from ppo_atari.report.fleet.verdicts import Device, Fleet, Kind, Node, Reason, applies_to
from ppo_atari.report.fleet.yardstick import Hosts, Yardstick, allowance
from ppo_atari.util.text import natural_order

# Whether a GPU is slow, and in which phase.


_SUSPECTS = {
    "emulation": "the CPUs",
    "inference": "the GPU or its link",
    "transfer": "the host's memory",
    "update": "the GPU",
    "communication": "a link or another rank",
    "other": "the disk",
}


@dataclass(frozen=True)
class SpeedCheck:
    yardstick: Yardstick
    gpus: int
    """All that are judged against it."""
    tolerance: float
    min_rate: float | None

    def findings(self, rated: Sequence[Sample]) -> Iterator[tuple[Kind, str]]:
        rate, usual, shortfalls = mean_rate(rated), self.yardstick.rate, []
        if not rate:
            return
        is_another_model = len({self.yardstick.model, rated[0].model} - {None, ""}) > 1
        at_best = rate * (1 + allowance(rated, self.yardstick.noise, self.gpus))
        if usual and at_best < usual * (1 - self.tolerance) and not is_another_model:
            shortfalls.append(f"{1 - rate / usual:.1%} under the yardstick of {usual:,.1f}")
        if self.min_rate and rate < self.min_rate:
            shortfalls.append(f"under the minimum of {self.min_rate:,.10g}")
        if shortfalls:
            text = f"{rate:,.1f} steps/s is {' and '.join(shortfalls)}"
            yield Kind.SLOW, text + self._phase(rated)
            if trouble := self._cpu_trouble(rated[0]):
                yield Kind.CONTENDED, f"{trouble}; run it again before any repair"

    def _phase(self, rated: Sequence[Sample]) -> str:
        """The one that lost the most time against the yardstick's."""
        usual, timed = self.yardstick.phases, [sample.phases for sample in rated if sample.phases]
        if not (usual and timed):
            return ""
        own = {phase: statistics.fmean(one.get(phase, 0) for one in timed) for phase in usual}
        phase = max(usual, key=lambda name: own[name] - usual[name])
        if own[phase] - usual[phase] < 0.01 * sum(usual.values()):
            return f"; as elsewhere, {max(own, key=own.__getitem__)} takes the most time"
        found = f"; {phase} takes {own[phase]:,.1f} ms for 1,000 steps, against {usual[phase]:,.1f}"
        suspect = _SUSPECTS.get(phase) if rated[0].is_accelerated else None
        return found + (f", which points to {suspect}" if suspect else "")

    def _cpu_trouble(self, sample: Sample) -> str | None:
        if sample.cpu_quota and sample.cpu_quota < (self.yardstick.cpu_quota or math.inf):
            return f"a cgroup quota held its CPU budget to {sample.cpu_quota}"
        return sample.contention


# What can be wrong with a node under one workload, apart from its speed.


def faults(sample: Sample) -> Iterator[Reason]:
    """Those that need no yardstick."""
    if sample.failure:
        place = "" if str(sample.folder) in sample.failure else f" (in {sample.folder})"
        yield Reason(Kind.FAILED, sample.device, sample.failure + place)
    for kind in (Kind.STALLED, Kind.GPU_THROTTLED, Kind.HARDWARE_ERROR):
        if kind in sample.warnings:
            yield Reason(kind, sample.device, sample.warnings[kind])


def other_hardware_or_software(sample: Sample, yardstick: Yardstick) -> Iterator[Reason]:
    if sample.model and yardstick.model and sample.model != yardstick.model:
        text = f"it is {sample.model}, and the yardstick is {yardstick.model}"
        yield Reason(Kind.OTHER_DEVICE, sample.device, text)
    others = [
        f"{name} {sample.software[name]} in place of {usual}"
        for name, usual in yardstick.software.items()
        if sample.software.get(name, usual) != usual
    ]
    if others:
        yield Reason(Kind.OTHER_SOFTWARE, None, ", ".join(others))


def other_workload(sample: Sample, yardstick: Yardstick, device: str | None) -> Reason:
    """For a sample that ran in place of the yardstick's workload."""
    flags, engine = sample.workload or ((), None)
    unlike = differences(dict(flags), yardstick.flags)
    if not unlike:
        text = f"the engine {engine} in place of {yardstick.engine}"
        return Reason(Kind.OTHER_SOFTWARE, device, text)
    own, usual = unlike.get("world_size", (None, None))
    if len(unlike) == 1 and own and usual and own < usual:
        return Reason(Kind.MISSING_DEVICE, None, f"it ran on {own} of {usual} GPUs")
    text = ", ".join(f"{name_of_flag(x)} {a} in place of {b}" for x, (a, b) in unlike.items())
    return Reason(Kind.OTHER_WORKLOAD, device, text)


def missing_devices(
    samples: Sequence[Sample], yardstick: Yardstick, usual_devices: Collection[str]
) -> Iterator[Reason]:
    """Those that the node never had, or else that one of its runs lacked."""
    runs: dict[tuple[Path, int], set[str]] = defaultdict(set)
    for sample in samples:
        runs[sample.folder, sample.repeat].add(sample.device or "")
    had, wanted = set[str]().union(*runs.values()), yardstick.devices or 0
    fullest = max(runs.values(), key=len)
    folder, least = min(runs.items(), key=lambda run: len(run[1]))
    if len(had) < wanted:
        absent, count, place = set(usual_devices) - had, len(had), ""
    elif len(least) < min(wanted, len(fullest)):
        absent, count, place = fullest - least, len(least), f" in {folder[0]}"
    else:
        return
    text = f"it ran on {count} of {wanted} GPUs{place}"
    is_known = len(absent) == wanted - count
    for device in sorted(absent, key=natural_order) if is_known else [None]:
        yield Reason(Kind.MISSING_DEVICE, device, text)


def judge(
    hosts: Hosts, yardsticks: Sequence[Yardstick], tolerance: float, min_rate: float | None
) -> Fleet:
    judges = [_WorkloadJudge(one, hosts, tolerance, min_rate) for one in yardsticks]
    nodes = [_node(host, samples, judges) for host, samples in hosts.items()]
    failing = [node.host for node in nodes if not node.passed]
    return Fleet(
        passed=not failing,
        nodes=nodes,
        yardsticks=list(yardsticks),
        tolerance=tolerance,
        min_rate=min_rate,
        failing_hosts=_for_slurm(failing),
        notes=list(_notes(nodes, judges, tolerance)),
    )


class _WorkloadJudge:
    def __init__(
        self, yardstick: Yardstick, hosts: Hosts, tolerance: float, min_rate: float | None
    ) -> None:
        self.yardstick, self.workload = yardstick, yardstick.workload
        own = {
            host: [sample for sample in samples if sample.workload == self.workload]
            for host, samples in hosts.items()
        }
        self.was_run = any(own.values())
        self._software = {name for x in own.values() for sample in x for name in sample.software}
        devices = Counter(device for samples in own.values() for device in by_device(samples))
        self._speed = SpeedCheck(yardstick, devices.total(), tolerance, min_rate)
        self._usual_devices = [device for device, _ in devices.most_common(yardstick.devices)]

    def notes(self) -> Iterator[str]:
        """On what a baseline asks for, and nothing could be held to."""
        if not self.was_run:
            yield f"No host ran the baseline's workload {self.yardstick.name}."
        elif unseen := [name for name in self.yardstick.software if name not in self._software]:
            yield f"No run recorded a version of {', '.join(unseen)}, so that is not checked."

    def verdict(
        self, own: Sequence[Sample], strays: Sequence[Sample]
    ) -> tuple[list[Reason], list[Device]]:
        """`strays` are the node's samples that ran in place of this workload."""
        yardstick, reasons = self.yardstick, []
        for sample in own:
            reasons += [
                *faults(sample),
                *other_hardware_or_software(sample, yardstick),
            ]
        for sample in strays:
            reasons += faults(sample)
            if sample.workload:
                reasons.append(other_workload(sample, yardstick, sample.device if own else None))
        if own:
            reasons += missing_devices([*own, *strays], yardstick, self._usual_devices)
        elif not strays and self.was_run:
            reasons.append(Reason(Kind.MISSING_NODE, None, f"it has no run of {yardstick.name}"))
        for device, samples in by_device(own).items():
            findings = self._speed.findings(rated(samples))
            reasons += [Reason(kind, device, text) for kind, text in findings]
        reasons = [replace(one, workload=yardstick.name) for one in dict.fromkeys(reasons)]
        devices = [
            _device(samples, yardstick.name, yardstick.rate, reasons)
            for samples in by_device(own).values()
        ]
        return reasons, devices + _unrated_devices(strays, yardstick.name, reasons)


def _node(host: str, samples: Sequence[Sample], judges: Sequence[_WorkloadJudge]) -> Node:
    if not samples:
        return Node(host, False, [Reason(Kind.MISSING_NODE, None, "it has no run")], [])
    own = {one: [x for x in samples if x.workload == one.workload] for one in judges}
    strays: dict[_WorkloadJudge | None, list[Sample]] = defaultdict(list)
    for sample in samples:
        if not any(sample.workload == one.workload for one in judges):
            strays[_in_place_of(sample, own)].append(sample)
    reasons = list(dict.fromkeys(one for x in strays[None] for one in faults(x)))
    devices = []
    for one in judges:
        its_reasons, its_devices = one.verdict(own[one], strays[one])
        reasons += its_reasons
        devices += its_devices
    for name in dict.fromkeys(sample.benchmark for sample in strays[None]):
        extra = [sample for sample in strays[None] if sample.benchmark == name]
        devices += _unrated_devices(extra, f"{name} (not judged)", reasons)
    return Node(host, not reasons, reasons, devices)


def _in_place_of(stray: Sample, own: dict[_WorkloadJudge, list[Sample]]) -> _WorkloadJudge | None:
    """The workload that its siblings ran, or one that its node lacks. None for an extra run."""
    for one, samples in own.items():
        if any((x.folder, x.benchmark) == (stray.folder, stray.benchmark) for x in samples):
            return one
    lacking = [one for one, samples in own.items() if not samples]
    return max(lacking, key=lambda one: one.yardstick.name == stray.benchmark, default=None)


def _unrated_devices(
    samples: Sequence[Sample], workload: str, reasons: Sequence[Reason]
) -> list[Device]:
    """Their rates are given, and held to no yardstick."""
    return [_device(own, workload, None, reasons) for own in by_device(samples).values()]


def _device(
    samples: Sequence[Sample],
    workload: str,
    usual_rate: float | None,
    reasons: Sequence[Reason],
) -> Device:
    label, rate = samples[0].device or "", mean_rate(rated(samples))
    energy = mean_energy(sample.energy for sample in rated(samples))
    return Device(
        device=label,
        name=next((sample.model for sample in samples if sample.model), None),
        rate=rate,
        joules_per_step=energy.joules_per_step if energy else None,
        mean_watts=energy.mean_watts if energy else None,
        of_yardstick=rate / usual_rate if rate and usual_rate else None,
        passed=not any(applies_to(reason, label, workload) for reason in reasons),
        workload=workload,
        runs=len(samples),
        uuid=next((sample.uuid for sample in samples if sample.uuid), None),
    )


def _for_slurm(hosts: Sequence[str]) -> str:
    """A name that no host could have is quoted, so that pasting it into a shell is safe."""
    plain = [host for host in hosts if HOST_NAME.fullmatch(host)]
    odd = [
        shlex.quote(x) for x in dict.fromkeys(hosts) if not HOST_NAME.fullmatch(x) and x[-1] != "/"
    ]
    return ",".join(filter(None, [compress_hosts(plain), *odd]))


def _notes(
    nodes: Sequence[Node], judges: Sequence[_WorkloadJudge], tolerance: float
) -> Iterator[str]:
    for one in judges:
        yield from one.notes()
    judged, extra, excused = {one.yardstick.name for one in judges}, defaultdict(list), []
    for node in nodes:
        for device in node.devices:
            if device.workload not in judged and device.rate:
                extra[device.workload].append(node.host)
            elif device.passed and (device.of_yardstick or 1) < 1 - tolerance:
                excused.append(node.host)
    for workload, hosts in extra.items():
        yield f"{workload} ran only on {_for_slurm(hosts)}. To judge it, give those runs alone."
    if excused:
        yield f"Beyond the tolerance but within the noise, so run again: {_for_slurm(excused)}"
    if unnamed := [node.host for node in nodes if node.host.endswith("/")]:
        yield f"These runs do not say which host they are from: {', '.join(unnamed)}"
