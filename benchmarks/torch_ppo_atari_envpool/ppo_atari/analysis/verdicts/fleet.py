"""The verdict on every node of a fleet. Each workload is judged by itself."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from statistics import NormalDist, median, median_high

from ppo_atari.analysis.reading.rows import Measurement, describe_gpu, grouped
from ppo_atari.analysis.reading.workload_names import is_selected, short_name
from ppo_atari.analysis.verdicts.against_baseline import Requirement
from ppo_atari.analysis.verdicts.attempts import (
    STALE_AFTER,
    Attempt,
    History,
    HostRuns,
    find_machines,
)
from ppo_atari.analysis.verdicts.baseline import Baseline, Contract
from ppo_atari.analysis.verdicts.findings import (
    DEFAULT_TOLERANCE,
    Finding,
    Kind,
    Verdict,
    failures,
    verdict_of,
    worst_verdict,
)
from ppo_atari.analysis.verdicts.fleet_baseline import FEWEST_NODES, elect_baseline
from ppo_atari.analysis.verdicts.node_assessment import (
    Assessment,
    Gpu,
    assess,
    gpus_with_wrong_results,
)
from ppo_atari.errors import Refused
from ppo_atari.results.facts import (
    Exemption,
    describe_differences,
    differences,
    exempt,
    flags_of,
)
from ppo_atari.util.hostlist import HostNames
from ppo_atari.util.text import counted, listed

VERY_SLOW_SLOT = 0.15
LEAST_SPREADS_IN_A_TOLERANCE = 2.5  # With fewer, over 0.6% of healthy GPUs are beyond it.
FEWEST_GPUS_FOR_A_SPREAD = 8

_COUNT_SETTERS = flags_of(exempt(Exemption.SETS_A_COUNT))


@dataclass(frozen=True)
class Terms:
    """What a fleet is held to."""

    contracts: Sequence[Contract] = ()
    """The workloads of a baseline file. Without them, the fleet elects its own baseline."""
    baseline_file: str | None = None
    min_rate: float | None = None
    """--min-rate, which is for the one workload that is judged."""
    floors: Mapping[str, float] = field(default_factory=dict)
    """The floors that a folder of `accept` remembers, by workload."""
    tolerance: float = DEFAULT_TOLERANCE
    since: datetime | None = None
    select: str | None = None

    def workloads_of_the_file(self) -> list[str]:
        """Return those of the baseline file that are selected. It must have the selected one."""
        stated = [contract.stated for contract in self.contracts]
        selected = [baseline for baseline in stated if is_selected(baseline.name, self.select)]
        if stated and not selected and not self.workloads_with_floors():
            names = listed([short_name(baseline.name) for baseline in stated])
            raise Refused(f"--select {self.select}: {self.baseline_file} has only {names}")
        for baseline in selected:
            if not (baseline.rate or baseline.min_rate or self.floor_of(baseline.name)):
                name = short_name(baseline.name)
                raise Refused(f"{self.baseline_file}: give {name} a rate or a min_rate")
        return [baseline.name for baseline in selected]

    def workloads_with_floors(self) -> list[str]:
        return [name for name in self.floors if is_selected(name, self.select)]

    def floor_of(self, workload: str) -> float | None:
        return self.min_rate or self.floors.get(workload)

    @property
    def are_written(self) -> bool:
        """Whether the nodes are held to anything but each other."""
        return bool(self.contracts or self.min_rate or self.workloads_with_floors())


@dataclass(frozen=True)
class EarlierFailure:
    attempt: Attempt
    finding: Finding


@dataclass(frozen=True, eq=False)
class Node:
    machine: HostRuns
    assessments: dict[str, Assessment]
    """By workload, for those of which it has an attempt that counts."""
    findings: list[Finding] = field(default_factory=list)
    earlier_failures: list[EarlierFailure] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    @property
    def measured_at(self) -> datetime | None:
        dates = [assessment.started for assessment in self.assessments.values()]
        return max(filter(None, dates), default=None)

    @property
    def rows(self) -> list[Measurement]:
        return [row for assessment in self.assessments.values() for row in assessment.rows]

    @property
    def removed_gpus(self) -> list[str]:
        """The UUIDs that only its earlier attempts have, if those that count name any."""
        current, earlier = self._uuids()
        return sorted(earlier - current) if current else []

    @property
    def added_gpus(self) -> list[str]:
        """The UUIDs that none of its earlier attempts has."""
        current, earlier = self._uuids()
        return sorted(current - earlier)

    def _uuids(self) -> tuple[set[str], set[str]]:
        current: set[str] = set()
        earlier: set[str] = set()
        for history in self.machine.histories.values():
            current.update(*(attempt.uuids for attempt in history.current))
            earlier.update(*(attempt.uuids for attempt in history.earlier))
        return current, earlier

    def findings_on(self, gpu: Gpu, workload: str) -> list[Finding]:
        """Return the findings that bear on one GPU, which does not fail for another's absence."""
        relevant = []
        for finding in self.findings:
            is_about_the_node = finding.device is None and finding.kind != Kind.MISSING_DEVICE
            is_about_the_gpu = is_about_the_node or finding.device == gpu.label
            if is_about_the_gpu and finding.workload in (None, workload):
                relevant.append(finding)
        return relevant


class WorkloadJudge:
    """Holds every node to the baseline of one workload."""

    def __init__(
        self,
        name: str,
        voters: Sequence[Assessment],
        stale: Sequence[Assessment],
        fleet_size: int,
        terms: Terms,
    ) -> None:
        """`voters` are recent enough to be judged. The `stale` still know the fleet's hardware."""
        self.name = name
        self.voters = voters
        self.fleets_own = elect_baseline(name, voters)
        if stale:
            usual = elect_baseline(name, [*voters, *stale])
            self.fleets_own = replace(
                self.fleets_own, devices=usual.devices, model=usual.model, hardware=usual.hardware
            )
        contracts = {contract.stated.name: contract for contract in terms.contracts}
        self.contract = contracts.get(name)
        baseline = self.contract.completed_by(self.fleets_own) if self.contract else self.fleets_own
        floors = filter(None, [baseline.min_rate, terms.floor_of(name)])
        baseline = replace(baseline, min_rate=max(floors, default=None))
        self.baseline = baseline
        gpus = sum(len(voter.gpus) for voter in voters)
        self.requirement = Requirement(baseline, terms.tolerance, gpus, self.contract)
        if not self.contract and len(self._rated_voters) < FEWEST_NODES:
            self.requirement = replace(self.requirement, can_fail_by_the_rate=False)

        of_the_fleet = self.fleets_own.measured_with if fleet_size >= FEWEST_NODES else {}
        self.software = of_the_fleet | baseline.software

    def check(self, node: Assessment) -> list[Finding]:
        findings = [
            *self._check_software(node),
            *self._check_slots(node),
            *self._check_the_baseline(node),
        ]
        findings = [replace(finding, workload=self.name) for finding in findings]
        return self.requirement.check(node) + findings

    def _shares(self, node: Assessment) -> dict[Gpu, float]:
        """Return the valid rate of each of the node's GPUs, as a share of the fleet's own."""
        if self.requirement.check_flags(node):
            return {}
        shares = {}
        for gpu in node.gpus:
            rate, expected = gpu.valid.rate_per_gpu, self.fleets_own.rate_of(gpu.slot)
            if rate and expected and gpu.latest.model in (self.fleets_own.model, None):
                shares[gpu] = rate / expected
        return shares

    @cached_property
    def valid_rates(self) -> list[float]:
        """The rate of each GPU that ran this workload's flags, in its valid runs."""
        nodes = [node for node in self.voters if not self.requirement.check_flags(node)]
        rates = [gpu.valid.rate_per_gpu for node in nodes for gpu in node.gpus]
        return [rate for rate in rates if rate]

    @cached_property
    def spread(self) -> float | None:
        """The standard deviation of the GPUs, estimated so that a few bad ones do not widen it."""
        shares = [share for node in self.voters for share in self._shares(node).values()]
        if len(shares) < FEWEST_GPUS_FOR_A_SPREAD:
            return None
        middle = median(shares)
        return median(abs(share - middle) for share in shares) / NormalDist().inv_cdf(0.75)

    @property
    def spread_is_too_wide(self) -> bool:
        if not (self.spread and self.baseline.rate):
            return False
        return LEAST_SPREADS_IN_A_TOLERANCE * self.spread > self.requirement.tolerance

    @cached_property
    def nodes_above(self) -> set[Assessment]:
        """If the fleet does not agree: the nodes that are well above its own baseline."""
        requirement = replace(self.requirement, baseline=self.fleets_own)
        above = set()
        for node in self._rated_voters:
            shares = self._shares(node)
            least_shares = [share / requirement.margin(gpu.valid) for gpu, share in shares.items()]
            if median_high(least_shares) > 1 + requirement.tolerance:
                above.add(node)
        is_split = len(above) >= max(2, len(self._rated_voters) / 4)
        return above if is_split else set()

    @cached_property
    def _rated_voters(self) -> list[Assessment]:
        return [node for node in self.voters if self._shares(node)]

    def _check_software(self, node: Assessment) -> Iterator[Finding]:
        """Hold the node's software and its method to the file's, and else to the fleet's."""
        if self.requirement.check_flags(node):
            return
        texts = []
        for row in node.rows:
            unlike = differences(row.software, self.software)
            if unlike:
                texts.append(f"it has {describe_differences(unlike, 'in place of')}")
        for text in dict.fromkeys(texts):
            yield Finding(Kind.OTHER_SOFTWARE, text)

    def _check_slots(self, node: Assessment) -> Iterator[Finding]:
        for gpu in node.gpus:
            shortfall = self.baseline.shortfall_of(gpu.slot)
            if shortfall > VERY_SLOW_SLOT:
                text = f"slot {gpu.slot} is usually {shortfall:.0%} slower than the fastest slot"
                yield Finding(Kind.VERY_SLOW_SLOT, text, gpu.label)

    def _check_the_baseline(self, node: Assessment) -> Iterator[Finding]:
        """Say so if the baseline is no evidence that this node is fast enough."""
        if self.contract or not node.measured.rows or self.requirement.check_flags(node):
            return
        if self.nodes_above and node not in self.nodes_above:
            text = (
                f"the fleet does not agree: {len(self.nodes_above)} nodes are well above its usual "
                "rate, so that rate may be a fault's. Find the cause, or give --baseline"
            )
            yield Finding(Kind.NO_YARDSTICK, text)
        elif len(self._rated_voters) < FEWEST_NODES and not self.baseline.min_rate:
            nodes = counted(len(self._rated_voters), "node")
            text = f"only {nodes} gave a valid rate: give --min-rate or --baseline"
            yield Finding(Kind.NO_YARDSTICK, text)


class Fleet:
    """Making one judges the attempts. `hosts` are those that should have run."""

    def __init__(
        self, attempts: Sequence[Attempt], terms: Terms, hosts: Sequence[str] = ()
    ) -> None:
        self.terms = terms
        self._suspects = gpus_with_wrong_results(attempts)
        attempts = [attempt for attempt in attempts if is_selected(attempt.workload, terms.select)]
        machines = find_machines(attempts, hosts, terms.since)
        self.nodes = [Node(machine, self._assessments(machine)) for machine in machines]
        self._stale = self._stale_attempts()
        self.judges = {name: self._judge_of(name, self.nodes) for name in self._required()}
        if terms.min_rate:
            refuse_one_floor_for_several(list(self.judges), terms.min_rate)

        rows = [row for attempt in attempts for row in attempt.rows]
        self._joined = HostNames(row.host for row in rows if row.host)
        for node in self.nodes:
            node.findings.extend(self._check(node))
            node.earlier_failures.extend(self._earlier_failures(node))
        self._find_gpus_under_two_hosts()

    @property
    def verdict(self) -> Verdict:
        return worst_verdict(node.verdict for node in self.nodes)

    def hosts(self, verdict: Verdict) -> list[str]:
        """Return the hosts with this verdict. Machines of one name have that of the worst."""
        by_host = grouped(self.nodes, lambda node: node.machine.host)
        return [
            host
            for host, nodes in by_host.items()
            if host and worst_verdict(node.verdict for node in nodes) == verdict
        ]

    def baselines_to_save(self) -> list[Baseline]:
        """Elect baselines among the nodes that did not fail. Raise ValueError if that is unsafe."""
        standing = [node for node in self.nodes if node.verdict != Verdict.FAIL]
        if not (standing and self.judges):
            raise ValueError("every node failed")
        baselines = []
        for name in self.judges:
            judge = self._judge_of(name, standing)
            baseline, workload = judge.fleets_own, short_name(name)
            if not baseline.rate:
                raise ValueError(f"no node gave a valid rate for {workload}")
            if judge.nodes_above:
                raise ValueError(f"the fleet does not agree on the rate of {workload}")
            if any(baseline.shortfall_of(slot) > VERY_SLOW_SLOT for slot in baseline.slots):
                raise ValueError(f"a slot is over {VERY_SLOW_SLOT:.0%} slower in {workload}")
            # A file must state what its runs changed, or such runs would not meet it.
            voter = next(node for node in judge.voters if node.measured.rows)
            changes = voter.measured.rows[0].result.workload_changes
            changed = {
                flag: values[-1] for flag, values in changes.items() if flag not in _COUNT_SETTERS
            }
            baselines.append(replace(baseline, flags=changed | baseline.flags))
        return baselines

    def _assessments(self, machine: HostRuns) -> dict[str, Assessment]:
        return {
            name: assess(history, self.terms.tolerance, self._suspects)
            for name, history in machine.histories.items()
            if history.current
        }

    def _dated_assessments(self, nodes: Iterable[Node]) -> list[Assessment]:
        assessments = [assessment for node in nodes for assessment in node.assessments.values()]
        return [
            assessment for assessment in assessments if not assessment.history.has_only_misdated
        ]

    def _stale_attempts(self) -> dict[Assessment, datetime]:
        """Return the start of each attempt that is over a week older than the newest.

        With --since, none is stale.
        """
        oldest_starts, all_starts = {}, []
        for assessment in self._dated_assessments(self.nodes):
            starts = [attempt.started for attempt in assessment.history.current if attempt.started]
            if starts:
                oldest_starts[assessment] = min(starts)
                all_starts += starts
        if self.terms.since or not all_starts:
            return {}
        limit = max(all_starts) - STALE_AFTER
        return {assessment: start for assessment, start in oldest_starts.items() if start < limit}

    def _required(self) -> list[str]:
        """Return the workloads that have terms. Without a file, add those that most nodes ran."""
        required = self.terms.workloads_of_the_file()
        if not self.terms.contracts:
            nodes = [node for node in self.nodes if node.assessments]
            counts = Counter(name for node in nodes for name in node.assessments)
            fewest = min(len(nodes) / 2, max(counts.values(), default=0))
            required = sorted(name for name, count in counts.items() if count >= fewest)
        return list(dict.fromkeys(required + self.terms.workloads_with_floors()))

    def _judge_of(self, name: str, nodes: Iterable[Node]) -> WorkloadJudge:
        dated = self._dated_assessments(nodes)
        of_the_workload = [
            assessment for assessment in dated if assessment.history.workload == name
        ]
        voters = [assessment for assessment in of_the_workload if assessment not in self._stale]
        stale = [assessment for assessment in of_the_workload if assessment in self._stale]
        return WorkloadJudge(name, voters, stale, len(self.nodes), self.terms)

    def _check(self, node: Node) -> Iterator[Finding]:
        if not node.assessments:
            yield self._absence(node, list(node.machine.histories.values()), None)
            return
        for name, judge in self.judges.items():
            assessment, history = node.assessments.get(name), node.machine.histories.get(name)
            if assessment is None:
                yield self._absence(node, [history] if history else [], name)
            elif assessment in self._stale:
                yield from assessment.findings
                yield self._staleness(assessment)
            elif assessment.history.has_only_misdated:
                yield from assessment.findings
            else:
                yield from judge.check(assessment)
        for name, assessment in node.assessments.items():
            # An extra workload can only tell of a fault, and only while it is recent.
            if name not in self.judges and assessment not in self._stale:
                yield from failures(assessment.findings)

    def _absence(self, node: Node, histories: Sequence[History], workload: str | None) -> Finding:
        """Say why a node has no attempt that counts, of this workload or of any."""
        what = f"run of {short_name(workload)}" if workload else "run"
        if histories:
            since = f"{self.terms.since:%Y-%m-%d %H:%M}"
            text = f"it has no {what} since {since}. {_how_to_drop(histories[0])}"
            return Finding(Kind.STALE, text, workload=workload)
        if not workload and self._joined.knows(node.machine.label):
            text = "it only joined a run whose rate stands under another node: run it by itself"
            return Finding(Kind.NO_YARDSTICK, text)
        return Finding(Kind.MISSING_NODE, f"it has no {what}", workload=workload)

    def _staleness(self, assessment: Assessment) -> Finding:
        day = self._stale[assessment].astimezone().date()
        text = (
            f"its run of {day} is over a week older than the fleet's newest. "
            f"{_how_to_drop(assessment.history)}. Otherwise run it again, or accept it with "
            f"--since {day}"
        )
        return Finding(Kind.STALE, text, workload=assessment.history.workload)

    def _earlier_failures(self, node: Node) -> Iterator[EarlierFailure]:
        """Hold each earlier attempt to today's baseline. Its software may since have changed."""
        for name, history in node.machine.histories.items():
            for place, attempt in enumerate(history.earlier):
                then = History(name, [attempt], history.earlier[place + 1 :])
                assessment = assess(then, self.terms.tolerance, suspects={})
                findings = assessment.findings
                judge = self.judges.get(name)
                if judge and not judge.requirement.check_flags(assessment):
                    findings = judge.requirement.check(assessment)
                for finding in failures(findings):
                    yield EarlierFailure(attempt, finding)

    def _find_gpus_under_two_hosts(self) -> None:
        places: dict[str, list[tuple[Node, Gpu]]] = {}
        for node in self.nodes:
            for assessment in node.assessments.values():
                if assessment in self._stale:
                    continue
                for gpu in assessment.gpus:
                    # Of the ranks' GPUs, only the first is sure to be this host's.
                    for uuid in gpu.latest.uuids[:1]:
                        places.setdefault(uuid, []).append((node, gpu))
        for uuid, uses in places.items():
            hosts = sorted({node.machine.label for node, _ in uses})
            if len(hosts) > 1:
                text = (
                    f"{describe_gpu(uuid)} is in runs of {listed(hosts)}. If those are containers "
                    "on one node, each needs that node's fixed host name"
                )
                for node, label in {(node, gpu.label) for node, gpu in uses}:
                    node.findings.append(Finding(Kind.SAME_GPU_TWICE, text, label))


def _how_to_drop(history: History) -> str:
    if any(attempt.was_submitted for attempt in history.attempts):
        return "If it is retired, give `accept` the other hosts and a new --base"
    return "If it is retired, leave out its runs"


def refuse_one_floor_for_several(workloads: Sequence[str], min_rate: float) -> None:
    if len(workloads) < 2:
        return
    names = [short_name(name) for name in workloads]
    floor = int(min_rate) if min_rate.is_integer() else min_rate
    example = json.dumps({"workloads": [{"name": name, "min_rate": floor} for name in names]})
    raise Refused(
        f"--min-rate is one floor, and {listed(names)} each need their own: --select one of "
        f"them, or give --baseline a file such as {example}"
    )
