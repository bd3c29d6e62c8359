"""A fleet's verdicts as a document: the totals, what did not pass, and then every GPU."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

from ppo_atari.commands.fleet.hosts import compress_hosts, for_slurm
from ppo_atari.commands.fleet.judging import Device, Node, Reason, Terms
from ppo_atari.commands.fleet.nodes import NodeRuns
from ppo_atari.commands.fleet.yardstick import Yardstick
from ppo_atari.measurements.explanation import describe_dates
from ppo_atari.measurements.findings import POLICY, Kind, Verdict, findings_of, verdict_of
from ppo_atari.measurements.loading import OUR_NAME
from ppo_atari.measurements.rows import grouped
from ppo_atari.output.document import (
    Block,
    Cell,
    Chart,
    Charts,
    Document,
    Heading,
    HeatMap,
    Note,
    Table,
    Text,
    ToPaste,
)
from ppo_atari.util.text import counted, figure, natural_order

_DEVICE_COLUMNS = (
    *("device", "workload", "name", "uuid", "rate", "of_yardstick", "joules_per_step"),
    *("mean_watts", "runs"),
)
CSV_COLUMNS = (
    *("host", *_DEVICE_COLUMNS),
    *("passed", "node_passed", "kinds", "reasons", "verdict", "node_verdict"),
)
_WITHOUT_A_RATE = (Kind.FAILED, Kind.MISSING_DEVICE, Kind.MISSING_NODE)
_LEGEND = (
    "Each GPU's rate, in % of the yardstick. A red X crashed or is missing, a solid frame fails, "
    "and a dotted one is inconclusive."
)


@dataclass(frozen=True)
class Fleet:
    runs: Sequence[NodeRuns]
    nodes: Sequence[Node]
    """The verdict on each of `runs`."""
    yardsticks: Sequence[Yardstick]
    terms: Terms

    @property
    def verdict(self) -> Verdict:
        return verdict_of(reason.kind for node in self.nodes for reason in node.reasons)

    def hosts(self, verdict: Verdict) -> list[str]:
        pairs = list(zip(self.runs, self.nodes, strict=True))
        failing = {runs.host for runs, node in pairs if node.verdict == Verdict.FAIL}
        own = {runs.host for runs, node in pairs if runs.host and node.verdict == verdict}
        return sorted(own if verdict == Verdict.FAIL else own - failing)

    def devices_under(self, workload: str) -> list[Device]:
        return [one for node in self.nodes for one in node.devices if one.workload == workload]

    def document(self, notes: Sequence[str] = ()) -> Document:
        failing, again = (for_slurm(self.hosts(x)) for x in (Verdict.FAIL, Verdict.INCONCLUSIVE))
        blocks: list[Block] = [
            Text(self._headline(), f"answer {self.verdict}"),
            *map(Note, [*self._notes(), *notes]),
            *self._reasons("Failures", Verdict.FAIL),
            *self._reasons("Inconclusive", Verdict.INCONCLUSIVE),
            *self._workloads(),
            *([ToPaste("Run again:", again)] if again else []),
            *([ToPaste("Failing hosts:", failing)] if failing else []),
            *(self._heat_map(one.name) for one in self.yardsticks),
            Charts(self._distributions),
        ]
        data = {
            "passed": self.verdict == Verdict.PASS,
            "verdict": self.verdict,
            "failing_hosts": failing,
            "rerun_hosts": again,
            "nodes": self.nodes,
            "yardsticks": self.yardsticks,
            "tolerance": self.terms.tolerance,
            "min_rate": self.terms.min_rate,
        }
        hosts = for_slurm(runs.host for runs in self.runs if runs.host)
        cluster = hosts if 0 < len(hosts) < 60 else counted(len(self.nodes), "node")
        workloads = " and ".join(_short(one.name) for one in self.yardsticks) or "no workload"
        dates = describe_dates([row for runs in self.runs for row in runs.rows])
        return Document(f"{cluster}: {workloads}, {dates}", blocks, data, list(self._sheet()))

    def _headline(self) -> str:
        passed = sum(node.passed for node in self.nodes)
        parts = [f"{passed:,} of {counted(len(self.nodes), 'node')} passed"]
        for verdict, word in ((Verdict.FAIL, "failed"), (Verdict.INCONCLUSIVE, "inconclusive")):
            own = [{x.kind for x in node.reasons} for node in self.nodes if node.verdict == verdict]
            kinds = Counter(kind for kinds in own for kind in kinds if POLICY[kind] == verdict)
            causes = ", ".join(f"{kinds[kind]} {kind}" for kind in Kind if kinds[kind])
            parts += [f"{len(own):,} {word} ({causes})"] if own else []
        if passed and not (self.terms.has_baseline or self.terms.min_rate):
            return f"{'; '.join(parts)}. Those that passed only agree with each other."
        return f"{'; '.join(parts)}."

    def _notes(self) -> Iterator[str]:
        terms = self.terms
        source = "the baseline's" if terms.has_baseline else "the fleet's usual"
        floor = f", or under {terms.min_rate:,.10g} steps/s" if terms.min_rate else ""
        yield f"A GPU is slow if it is over {100 * terms.tolerance:g}% under {source} rate{floor}."
        if not (terms.has_baseline or terms.min_rate):
            yield "A fleet that is slow throughout passes unless you give --min-rate or --baseline."
        for one in self.yardsticks:
            gpus = [gpu for runs in self.runs for gpu in runs.under(one.workload)]
            seen = {name for gpu in gpus for name in gpu.rows[-1].software | gpu.rows[-1].hardware}
            if not gpus:
                yield f"No host ran the baseline's workload {one.name}."
            elif unseen := [name for name in one.software | one.hardware if name not in seen]:
                yield f"No run recorded {', '.join(unseen)}, so that is not checked."
        rows = [row for runs in self.runs for row in runs.rows if row.result.machine.accelerator]
        if rows and not any(gpu.was_read for row in rows for gpu in row.result.gpus):
            yield "No GPU's health could be read, so throttling and memory errors are not checked."
        judged = {one.name for one in self.yardsticks}
        extras = ((x.workload, node.host) for node in self.nodes for x in node.devices if x.rate)
        for name, own in grouped(extras, lambda pair: pair[0]).items():
            if name not in judged:
                hosts = for_slurm(host for _, host in own)
                yield f"{name} ran only on {hosts}. To judge it, give those runs alone."
        earlier = ((runs.label, findings_of(row)) for runs in self.runs for row in runs.history)
        if faulty := {host for host, found in earlier if verdict_of(found) == Verdict.FAIL}:
            yield f"Older runs of {for_slurm(faulty)} had faults. Later runs are judged instead."
        if unnamed := [runs.label for runs in self.runs if not runs.host]:
            yield f"These runs do not say which host they are from: {', '.join(unnamed)}"

    def _reasons(self, title: str, verdict: Verdict) -> Iterator[Block]:
        """The GPUs of a node that have one kind of finding share a row, with the slowest's text."""
        rows = []
        for node in (node for node in self.nodes if node.verdict == verdict):
            rates = {(one.workload, one.device): one.rate or 0 for one in node.devices}
            for own in grouped(node.reasons, lambda one: (one.workload, one.kind)).values():
                shown = min(own, key=lambda x: rates.get((x.workload or "", x.device or ""), 0))
                devices = compress_hosts(one.device for one in own if one.device).strip("[]")
                more = len({one.text for one in own}) - 1
                text = shown.text + f" (and {more} more of this kind)" * bool(more)
                if shown.workload and self.yardsticks[1:]:
                    text = f"in {_short(shown.workload)}, {text}"
                rows.append([node.host, devices or "-", shown.kind, text])
        if rows:
            yield Heading(title)
            yield Table([["host", "GPU", "kind", "reason"], *rows], left=4)

    def _workloads(self) -> Iterator[Block]:
        rows = [["workload", "passed", "yardstick", "lowest", "highest", "J a step"]]
        for yardstick in self.yardsticks:
            devices = self.devices_under(yardstick.name)
            rates = [one.rate for one in devices if one.rate and one.of_yardstick]
            joules = [one.joules_per_step for one in devices if one.joules_per_step]
            ends = (yardstick.rate, min(rates, default=None), max(rates, default=None))
            rows.append(
                [
                    _short(yardstick.name),
                    f"{sum(one.passed for one in devices):,} of {len(devices):,}",
                    *(figure(rate, ",.0f") for rate in ends),
                    figure(median(joules) if joules else None, ".3g"),
                ]
            )
        if self.yardsticks:
            yield Heading("Rates for each GPU, in steps/s")
            yield Table(rows)
            models = (f"{x.devices or 'any'} x {x.model or 'any device'}" for x in self.yardsticks)
            yield Text(f"A node should have {' or '.join(dict.fromkeys(models))}.", "quiet")

    def _heat_map(self, workload: str) -> HeatMap:
        by_node = [_by_column(node, workload) for node in self.nodes]
        columns = sorted({label for own in by_node for label in own}, key=natural_order) or ["-"]
        rows = []
        for node, own in zip(self.nodes, by_node, strict=True):
            reasons = [one for one in node.reasons if one.workload in (None, workload)]
            lacks = "; ".join(x.text for x in reasons if x.kind in _WITHOUT_A_RATE)
            absent = Cell("X", None, "absent", lacks) if lacks else Cell("")
            cells = (_cell(node, own[label]) if label in own else absent for label in columns)
            rows.append([Cell(node.host, None, verdict_of(x.kind for x in reasons)), *cells])
        return HeatMap(f"Every GPU: {_short(workload)}", _LEGEND, columns, rows)

    def _distributions(self) -> Iterator[Chart]:
        for one in (one for one in self.yardsticks if one.rate):
            rates = [x.rate for x in self.devices_under(one.name) if x.rate and x.of_yardstick]
            usual = one.rate or 0
            marks = {"yardstick": usual, "tolerance": usual * (1 - self.terms.tolerance)}
            marks |= {"minimum": self.terms.min_rate} if self.terms.min_rate else {}
            yield Chart(
                f"Rates: {_short(one.name)}", "steps/s", "GPUs", histogram=rates, marks=marks
            )

    def _sheet(self) -> Iterator[list[object]]:
        """A row for each GPU and workload, and for each reason that has no GPU to stand under."""
        yield [*CSV_COLUMNS]
        for node in self.nodes:
            shown: set[Reason] = set()
            for device in node.devices:
                shown.update(reasons := node.reasons_for(device))
                yield [
                    node.host,
                    *map(partial(getattr, device), _DEVICE_COLUMNS),
                    *_ends(node, reasons),
                ]
            for one in (reason for reason in node.reasons if reason not in shown):
                blank = [None] * (len(_DEVICE_COLUMNS) - 2)
                yield [node.host, one.device, one.workload, *blank, *_ends(node, [one])]


def _short(name: str) -> str:
    return name.removeprefix(f"{OUR_NAME}-")


def _by_column(node: Node, workload: str) -> dict[str, Device]:
    """A GPU that is known only by its UUID stands under its place among the node's."""
    own = (one for one in node.devices if one.workload == workload)
    return {x.device if len(x.device) < 4 else f"#{at}": x for at, x in enumerate(own, start=1)}


def _cell(node: Node, device: Device) -> Cell:
    reasons = node.reasons_for(device)
    tooltip = "; ".join(
        [f"{figure(device.rate)} steps/s", *(f"{x.kind}: {x.text}" for x in reasons)]
    )
    if any(reason.kind in _WITHOUT_A_RATE for reason in reasons):
        return Cell("X", None, "absent", tooltip)
    share = device.of_yardstick
    return Cell(figure(share and 100 * share, ".0f"), share, device.verdict, tooltip)


def _ends(node: Node, reasons: Sequence[Reason]) -> list[object]:
    kinds = list(dict.fromkeys(reason.kind for reason in reasons))
    texts = "; ".join(reason.text for reason in reasons)
    return [not reasons, node.passed, " ".join(kinds), texts, verdict_of(kinds), node.verdict]
