"""A fleet's verdict as a document: the totals, what did not pass, the history and every GPU."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from ppo_atari.analysis.documents.document import (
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
from ppo_atari.analysis.explanation import describe_dates
from ppo_atari.analysis.reading.rows import describe_gpu, grouped
from ppo_atari.analysis.reading.workload_names import short_name
from ppo_atari.analysis.verdicts.findings import Finding, Kind, Verdict, problems, verdict_of
from ppo_atari.analysis.verdicts.fleet import EarlierFailure, Fleet, Node
from ppo_atari.analysis.verdicts.node_assessment import ALL_RANKS
from ppo_atari.commands.fleet.exports import (
    JudgedGpu,
    fleet_data,
    fleet_sheet,
    judged_gpus,
)
from ppo_atari.commands.fleet.scope import inventory_section, name_hosts, terms_section
from ppo_atari.util.hostlist import compress_hosts
from ppo_atari.util.text import counted, figure, listed, natural_order

_WITHOUT_A_RATE = (Kind.FAILED, Kind.MISSING_DEVICE, Kind.MISSING_NODE)
_LEGEND = (
    "Each GPU's rate, in % of the baseline. A red X crashed or is missing, a solid frame fails, "
    "and a dotted one is inconclusive."
)
_LONGEST_NUMBER = 3  # A longer label of a GPU is its UUID.

Found = tuple[Node, Finding]


def fleet_document(fleet: Fleet, notes: Sequence[str] = ()) -> Document:
    data = fleet_data(fleet)
    blocks: list[Block] = [
        Text(_headline(fleet), f"answer {fleet.verdict}"),
        *_findings_section(fleet, "Failures", Verdict.FAIL),
        *_findings_section(fleet, "Inconclusive", Verdict.INCONCLUSIVE),
        *_history_section(fleet),
        *terms_section(fleet),
        *_notes_section(fleet),
        *inventory_section(fleet),
        *(_heat_map(fleet, workload) for workload in fleet.judges),
        Charts(partial(_distributions, fleet)),
        *map(Note, notes),
    ]
    if data["rerun_hosts"]:
        blocks.append(ToPaste("Run again:", data["rerun_hosts"]))
    if data["failing_hosts"]:
        blocks.append(ToPaste("Failing hosts:", data["failing_hosts"]))

    hosts = name_hosts({node.machine.label for node in fleet.nodes})
    workloads = " and ".join(map(short_name, fleet.judges)) or "no workload"
    dates = describe_dates(row for node in fleet.nodes for row in node.rows)
    return Document(f"{hosts}: {workloads}, {dates}", blocks, data, fleet_sheet(fleet))


def _headline(fleet: Fleet) -> str:
    nodes = grouped(fleet.nodes, lambda node: node.verdict)
    passed = nodes.get(Verdict.PASS, [])
    headline = f"{len(passed):,} of {counted(len(fleet.nodes), 'node')} passed"
    recovered = sum(bool(node.earlier_failures) for node in passed)
    if recovered:
        headline += f", {recovered:,} of them after an earlier failure"
    for verdict, word in ((Verdict.FAIL, "failed"), (Verdict.INCONCLUSIVE, "inconclusive")):
        if verdict in nodes:
            headline += f"; {len(nodes[verdict]):,} {word} ({_causes(nodes[verdict])})"
    if passed and not fleet.terms.are_written:
        return f"{headline}. The nodes were compared only with each other."
    return f"{headline}."


def _causes(nodes: Sequence[Node]) -> str:
    counts: Counter[Kind] = Counter()
    for node in nodes:
        counts.update(
            {finding.kind for finding in node.findings if finding.verdict == node.verdict}
        )
    return ", ".join(f"{counts[kind]} {kind}" for kind in Kind if counts[kind])


def _findings_section(fleet: Fleet, title: str, verdict: Verdict) -> Iterator[Block]:
    """List the problems of the nodes with this verdict. One that all nodes share stands once."""
    nodes = [node for node in fleet.nodes if node.verdict == verdict]
    found = [(node, finding) for node in nodes for finding in problems(node.findings)]
    rows = []
    for of_a_kind in _by_kind(found):
        by_node = grouped(of_a_kind, lambda pair: pair[0])
        places = {frozenset(map(_place, of_a_node)) for of_a_node in by_node.values()}
        if len(by_node) == len(fleet.nodes) and len(places) == 1:
            rows.append(_row(fleet, of_a_kind))
        else:
            rows += [_row(fleet, of_a_node) for of_a_node in by_node.values()]
    if rows:
        rows.sort(key=lambda row: natural_order(row[0]))
        yield Heading(title)
        yield Table([["host", "GPU", "kind", "reason"], *rows], left=4)


def _place(found: Found) -> tuple[str | None, str | None]:
    _, finding = found
    return finding.workload, finding.device


def _by_kind(found: Sequence[Found]) -> Iterable[list[Found]]:
    return grouped(found, lambda pair: pair[1].kind).values()


def _row(fleet: Fleet, found: Sequence[Found]) -> list[str]:
    """Return one row for findings of one kind, with the text of the slowest GPU's."""
    shown = _on_the_slowest_gpu(fleet, found)
    text = shown.text
    others = len({finding.text for _, finding in found}) - 1
    if others:
        text += f" (and {others:,} more of this kind)"
    workloads = {finding.workload for _, finding in found if finding.text == shown.text}
    is_of_one_workload = len(workloads) == 1
    if shown.workload and is_of_one_workload and len(fleet.judges) > 1:
        text = f"in {short_name(shown.workload)}, {text}"
    hosts = compress_hosts(node.machine.label for node, _ in found)
    devices = compress_hosts(finding.device for _, finding in found if finding.device)
    return [hosts, devices.strip("[]") or "-", shown.kind, text]


def _on_the_slowest_gpu(fleet: Fleet, found: Sequence[Found]) -> Finding:
    """Return the finding whose GPU has the least share of the baseline's rate."""
    shares: dict[tuple[Node, str | None, str | None], float] = {}
    for node in {node for node, _ in found}:
        for judged in judged_gpus(fleet, node):
            shares.setdefault((node, judged.workload, judged.gpu.label), judged.share or 0)
    _, slowest = min(found, key=lambda pair: shares.get((pair[0], *_place(pair)), 0))
    return slowest


def _notes_section(fleet: Fleet) -> Iterator[Block]:
    """Give one note for each kind of finding that does not change a verdict."""
    found = []
    for node in fleet.nodes:
        for finding in node.findings:
            # The baseline says which GPUs are slow, and the section above which slots are.
            is_known = finding.kind == Kind.SLOW_SIBLING and finding.device != ALL_RANKS
            if finding.verdict == Verdict.PASS and not is_known:
                found.append((node, finding))
    if found:
        yield Heading("Notes")
    for of_a_kind in _by_kind(found):
        hosts, _, kind, text = _row(fleet, of_a_kind)
        yield Note(f"{hosts} ({kind}): {text}.", "")


def _history_section(fleet: Fleet) -> Iterator[Block]:
    rows, changes = [], []
    for node in fleet.nodes:
        for day, failures in grouped(node.earlier_failures, _day_of).items():
            for of_a_kind in _by_kind([(node, failure.finding) for failure in failures]):
                host, *finding = _row(fleet, of_a_kind)
                rows.append([host, day, *finding])
        if node.removed_gpus:
            text = f"{node.machine.label} no longer has {_name_gpus(node.removed_gpus)}"
            if node.added_gpus:
                text += f", and now has {_name_gpus(node.added_gpus)}"
            changes.append(Note(f"{text}.", ""))
    if rows or changes:
        yield Heading("Earlier failures and changed GPUs")
    if rows:
        yield Table([["host", "date", "GPU", "kind", "reason"], *rows], left=5)
    yield from changes


def _name_gpus(uuids: Sequence[str]) -> str:
    return listed([describe_gpu(uuid) for uuid in uuids])


def _day_of(failure: EarlierFailure) -> str:
    started = failure.attempt.started
    return started.date().isoformat() if started else "undated"


def _heat_map(fleet: Fleet, workload: str) -> HeatMap:
    by_node = {node: _by_column(fleet, node, workload) for node in fleet.nodes}
    labels = {label for gpus in by_node.values() for label in gpus}
    columns = sorted(labels, key=natural_order) or ["-"]
    rows = []
    for node, gpus in by_node.items():
        findings = [finding for finding in node.findings if finding.workload in (None, workload)]
        absences = [finding.text for finding in findings if finding.kind in _WITHOUT_A_RATE]
        absent = Cell("X", None, "absent", "; ".join(absences)) if absences else Cell("")
        cells = [_cell(gpus[column]) if column in gpus else absent for column in columns]
        rows.append([Cell(node.machine.label, None, verdict_of(findings)), *cells])
    return HeatMap(f"Every GPU: {short_name(workload)}", _LEGEND, columns, rows)


def _by_column(fleet: Fleet, node: Node, workload: str) -> dict[str, JudgedGpu]:
    """A GPU that is known only by its UUID stands under its place among the node's."""
    gpus = [judged for judged in judged_gpus(fleet, node) if judged.workload == workload]
    columns = {}
    for place, judged in enumerate(gpus, start=1):
        label = judged.gpu.label
        columns[label if len(label) <= _LONGEST_NUMBER else f"#{place}"] = judged
    return columns


def _cell(judged: JudgedGpu) -> Cell:
    reasons = [f"{finding.kind}: {finding.text}" for finding in judged.findings]
    tooltip = "; ".join(dict.fromkeys([f"{figure(judged.rate)} steps/s", *reasons]))
    if any(finding.kind in _WITHOUT_A_RATE for finding in judged.findings):
        return Cell("X", None, "absent", tooltip)
    share = judged.share
    return Cell(figure(share and 100 * share, ".0f"), share, judged.verdict, tooltip)


def _distributions(fleet: Fleet) -> Iterator[Chart]:
    for name, judge in fleet.judges.items():
        baseline = judge.baseline
        marks = {}
        if baseline.rate:
            marks["baseline"] = baseline.rate
            marks["tolerance"] = baseline.rate * (1 - fleet.terms.tolerance)
        if baseline.min_rate:
            marks["minimum"] = baseline.min_rate
        title = f"Rates: {short_name(name)}"
        yield Chart(title, "steps/s", "GPUs", histogram=judge.valid_rates, marks=marks)
