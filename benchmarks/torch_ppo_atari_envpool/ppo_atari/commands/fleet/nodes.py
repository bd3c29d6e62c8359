"""Which machine and GPU each row is of, and which of a GPU's rows still count."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property

from ppo_atari.commands.fleet.hosts import HostNames
from ppo_atari.measurements import uncertainty
from ppo_atari.measurements.findings import POLICY, Kind, Verdict, findings_of, is_clean
from ppo_atari.measurements.rows import (
    REPEATS_WITHIN,
    Measurement,
    Pooled,
    Workload,
    grouped,
    is_older,
    latest_start,
    pool,
    usual,
    uuids_in,
)
from ppo_atari.util.text import natural_order

ALL_RANKS = "all"  # In place of a device.
STALE_AFTER = timedelta(weeks=1)
_UNDATED = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True, eq=False)
class Gpu:
    """One GPU's repeats of one workload."""

    label: str
    workload: Workload | None
    rows: list[Measurement]

    @cached_property
    def findings(self) -> list[tuple[Measurement, Kind, str]]:
        """A later clean run replaces an inconclusive one, and never a failed one."""
        return [
            (row, kind, text)
            for row, own in self._found.items()
            for kind, text in own.items()
            if POLICY[kind] == Verdict.FAIL
            or (POLICY[kind] != Verdict.PASS and not any(_follows(x, row) for x in self._clean))
        ]

    @cached_property
    def _found(self) -> dict[Measurement, dict[Kind, str]]:
        return {row: findings_of(row) for row in self.rows}

    @cached_property
    def _clean(self) -> list[Measurement]:
        return [row for row in self.rows if is_clean(self._found[row])]

    @cached_property
    def pooled(self) -> Pooled:
        """The rows that give its rate. Of those under a quota, only the ones with the largest."""
        by_quota = grouped(self._clean, lambda row: cpu_quota(row) or math.inf)
        best = by_quota[max(by_quota)] if by_quota else []
        # Each row's hardware and software are held to the yardstick's by themselves.
        return pool(best, across=("repeat", "seed", "experiment", "hardware", "software"))

    @cached_property
    def noise(self) -> float:
        """The relative standard error of one run: within its runs, or between them if larger."""
        rows = self.pooled.rows
        within = [
            uncertainty.error_around_trend([1 / x for x in row.rates]).relative for row in rows
        ]
        between = self.pooled.error.relative * len(rows) ** 0.5 if rows[1:] else 0
        return max(between, sum(within) / len(rows))


def _follows(row: Measurement, other: Measurement) -> bool:
    if row.run == other.run and row.repeat != other.repeat:
        return row.repeat > other.repeat
    return not (row.started and other.started) or row.started > other.started


def cpu_quota(row: Measurement) -> int | None:
    """The CPU budget, if a cgroup's quota set it."""
    resources = row.result.resources
    return resources.cpu_budget if resources.cpu_source == "cgroup" else None


@dataclass(frozen=True, eq=False)
class NodeRuns:
    label: str
    host: str | None
    """None for a run that does not say."""
    gpus: list[Gpu] = field(default_factory=list)
    history: list[Measurement] = field(default_factory=list)
    """Rows that later ones have outdated."""
    is_stale: bool = False
    only_joined: bool = False
    """It ran only as a further node of a multi-node run."""

    @cached_property
    def rows(self) -> list[Measurement]:
        return [row for gpu in self.gpus for row in gpu.rows]

    @cached_property
    def latest(self) -> datetime | None:
        return latest_start(self.rows)

    def under(self, workload: Workload | None) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.workload == workload]


def nodes_of(rows: Sequence[Measurement], listed: Sequence[str] = ()) -> list[NodeRuns]:
    """A listed host keeps its listed name. A run that names no host stands under its folder."""
    names = HostNames(listed)
    spelt = sorted({row.host for row in rows if row.host}, key=lambda host: ("." in host, host))
    known_as = {host: names.known_as(host) for host in spelt}
    telling = (row for row in rows if row.gives_rates or row.failure)
    by_host = grouped(telling, lambda row: known_as.get(row.host or "", row.run))
    seen = set(known_as.values())
    nodes = [NodeRuns(x, x, only_joined=x in seen) for x in names.listed if x not in by_host]
    for place, own in by_host.items():
        if isinstance(place, str):
            nodes += (_node(label, place, its_rows) for label, its_rows in _machines(place, own))
        else:
            nodes.append(_node(f"{place}/", None, own))
    fleets_latest = usual(node.latest for node in nodes)
    return [
        replace(node, is_stale=is_older(node.latest, fleets_latest, STALE_AFTER))
        for node in sorted(nodes, key=lambda node: natural_order(node.label))
    ]


def _machines(host: str, rows: list[Measurement]) -> Iterator[tuple[str, list[Measurement]]]:
    """Machines can share a name. Their runs on several GPUs then have no GPU in common."""
    runs = grouped(rows, lambda row: row.run)
    uuids = {run: uuids_in(own) for run, own in runs.items()}
    sets: list[set[str]] = []
    for own in (own for own in uuids.values() if len(own) > 1):
        sets = [x for x in sets if not x & own] + [own.union(*(x for x in sets if x & own))]
    # Slurm's names are unique, and a node whose GPUs were all changed is still one node.
    by_set = [[row for run in runs if uuids[run] & own for row in runs[run]] for own in sets]
    latest = latest_start(rows)
    recent = [own for own in by_set if not is_older(latest_start(own), latest, STALE_AFTER)]
    if len(recent) < 2 or any(row.result.slurm_job for row in rows):
        yield host, rows
        return
    for own, its_rows in zip(sets, by_set, strict=True):
        yield f"{host} ({min(own)})", its_rows
    if rest := [row for run in runs if not any(uuids[run] & x for x in sets) for row in runs[run]]:
        yield host, rest


def _node(label: str, host: str | None, rows: list[Measurement]) -> NodeRuns:
    rows = sorted(rows, key=lambda row: (row.started or _UNDATED, row.repeat, row.process, row.run))
    latest = latest_start(rows)
    recent = [row for row in rows if not is_older(row.started, latest, STALE_AFTER)]
    gpus, history = [], [row for row in rows if is_older(row.started, latest, STALE_AFTER)]
    for (device, workload), own in grouped(_relabelled(label, recent), _place).items():
        # A run that failed before it said what it computes ages with others of its name.
        peers = own if workload else [row for row in recent if row.benchmark == own[-1].benchmark]
        last = latest_start(peers)
        repeats = [row for row in own if not is_older(row.started, last, REPEATS_WITHIN)]
        if not workload:  # The next run replaces one that was stopped before it began.
            repeats = [
                x
                for x in repeats
                if x.ending != "interrupted" or not is_older(x.started, last, timedelta())
            ]
        gpus += [Gpu(device, workload, repeats)] if repeats else []
        history += (row for row in own if row not in repeats)
    return NodeRuns(label, host, sorted(gpus, key=lambda gpu: natural_order(gpu.label)), history)


def _place(row: Measurement) -> tuple[str, Workload | None]:
    return row.device or "", row.workload


def _relabelled(host: str, rows: list[Measurement]) -> Iterator[Measurement]:
    """A GPU is known by its number, or by its UUID where two had one number, as in one-GPU jobs."""
    numbers = {row.uuid: row.device or "0" for row in rows if row.uuid and row.ranks == 1}
    uses = Counter(numbers.values())
    labels = {uuid: number if uses[number] == 1 else uuid for uuid, number in numbers.items()}
    uuids = {label: uuid for uuid, label in labels.items()}
    for row in rows:
        if row.ranks > 1 or not row.gives_rates:
            yield replace(row, host=host, device=ALL_RANKS, uuid=None)
        else:
            label = labels.get(row.uuid or "", row.device or "0")
            yield replace(row, host=host, device=label, uuid=uuids.get(label))
