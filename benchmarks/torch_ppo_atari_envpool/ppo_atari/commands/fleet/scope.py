"""The scope of a verdict: what was held to what, what the nodes have, and what is not tested."""

from collections.abc import Iterator
from statistics import median

from ppo_atari.analysis.documents.document import Block, Heading, LabelledValues, Note, Table, Text
from ppo_atari.analysis.explanation import describe_dates
from ppo_atari.analysis.reading.rows import Measurement, grouped
from ppo_atari.analysis.reading.workload_names import short_name
from ppo_atari.analysis.verdicts.fleet import Fleet, WorkloadJudge
from ppo_atari.analysis.verdicts.run_checks import NOTABLE_CHANGE
from ppo_atari.results.facts import differences, label, readable
from ppo_atari.results.records import GpuHealth
from ppo_atari.util.hostlist import compress_hosts
from ppo_atari.util.text import counted, figure, listed

_NOT_TESTED = (
    "Not tested: the links between GPUs and between nodes, storage, most of each GPU's memory, "
    "and load that lasts for hours. Use NCCL's tests and DCGM for those."
)
_COLUMN_MEANINGS = (
    "The change is that of the median GPU against the baseline, or else the minimum. The spread is "
    "the standard deviation between GPUs, without outliers and the differences between slots."
)
_MOST_HOSTS_NAMED = 40  # In characters. A longer list becomes a count.


def terms_section(fleet: Fleet) -> Iterator[Block]:
    yield Heading("The terms of this verdict")
    yield Note(_rule(fleet), "")
    if fleet.judges:
        yield _rate_table(fleet)
        yield Text(_COLUMN_MEANINGS, "quiet")
    for judge in fleet.judges.values():
        yield from _spread_warning(judge)
        yield from map(Note, _notes_on_slots(judge))
    notes = [note for judge in fleet.judges.values() for note in _notes_on_the_file(judge)]
    yield from map(Note, dict.fromkeys(notes))
    yield from map(Note, _notes_on_other_runs(fleet))
    yield Note(_NOT_TESTED)


def _rule(fleet: Fleet) -> str:
    terms = fleet.terms
    baselines = [judge.baseline for judge in fleet.judges.values()]
    source = "the fleet's own baseline, which is the median of its nodes"
    if terms.baseline_file:
        source = f"the baseline in {terms.baseline_file}"
    dated = [row for row in _rows(fleet) if row.started]
    runs = f"The runs of {describe_dates(dated)}" if dated else "The nodes"
    sentences = [f"{runs} were held to {source}."]
    limits = []
    if any(baseline.rate for baseline in baselines):
        limits.append(f"over {100 * terms.tolerance:g}% under the baseline's rate")
    if any(baseline.min_rate for baseline in baselines):
        limits.append("under the minimum")
    if limits:
        sentences.append(f"A GPU is slow if it is {', or '.join(limits)}.")
    if not terms.are_written:
        sentences.append(
            "A fleet that is slow throughout passes unless you give --min-rate or --baseline."
        )
    if terms.since:
        sentences.append(f"Runs from before {terms.since:%Y-%m-%d %H:%M} do not count.")
    return " ".join(sentences)


def _rate_table(fleet: Fleet) -> Table:
    head = ["steps/s for each GPU", "baseline", "minimum", "median", "change", "lowest", "highest"]
    rows = [[*head, "spread"]]
    for name, judge in fleet.judges.items():
        baseline, rates = judge.baseline, judge.valid_rates
        middle = median(rates) if rates else None
        held_to = baseline.rate or baseline.min_rate
        change = middle / held_to - 1 if middle and held_to else None
        rows.append(
            [
                short_name(name),
                figure(baseline.rate, ",.0f"),
                figure(baseline.min_rate, ",.0f"),
                figure(middle, ",.0f"),
                figure(change, "+z.1%"),
                figure(min(rates, default=None), ",.0f"),
                figure(max(rates, default=None), ",.0f"),
                figure(judge.spread, ".1%"),
            ]
        )
    return Table(rows)


def _spread_warning(judge: WorkloadJudge) -> Iterator[Note]:
    if judge.spread_is_too_wide:
        text = (
            f"In {short_name(judge.name)}, the spread of {judge.spread:.1%} between GPUs is too "
            f"wide for a tolerance of {100 * judge.requirement.tolerance:g}%: some healthy GPUs "
            "are beyond it. Agree on a wider --tolerance, or on a min_rate."
        )
        yield Note(text, "inconclusive")


def _notes_on_slots(judge: WorkloadJudge) -> Iterator[str]:
    today = judge.fleets_own
    slow = [slot for slot in today.slots if today.shortfall_of(slot) > NOTABLE_CHANGE]
    if not slow:
        return
    most = max(map(today.shortfall_of, slow))
    slots = f"slots {listed(slow)}" if len(slow) > 1 else f"slot {slow[0]}"
    rule = "its slot's rate" if judge.baseline.slots else "the baseline's one rate"
    yield (
        f"In {short_name(judge.name)}, the GPUs in {slots} are usually up to "
        f"{most:.0%} slower than those in the fastest slot. Each is held to {rule}."
    )


def _notes_on_the_file(judge: WorkloadJudge) -> Iterator[str]:
    if not judge.contract:
        return
    if not judge.voters:
        yield f"No run of the baseline's workload {short_name(judge.name)} counts."
        return
    stated, today = judge.contract.stated, judge.fleets_own
    changes = [
        f"{label(name)} from {before} to {now}"
        for name, (before, now) in differences(stated.measured_with, today.measured_with).items()
    ]
    if changes:
        yield f"The software has changed since the baseline: {', '.join(changes)}."


def _notes_on_other_runs(fleet: Fleet) -> Iterator[str]:
    extras = [(name, node) for node in fleet.nodes for name in node.assessments]
    for name, pairs in grouped(extras, lambda pair: pair[0]).items():
        if name not in fleet.judges:
            hosts = compress_hosts(node.machine.label for _, node in pairs)
            yield f"{short_name(name)} ran on {hosts}, and is not required: only its faults count."
    unnamed = [node.machine.label for node in fleet.nodes if not node.machine.host]
    if unnamed:
        yield f"These runs do not say which host they are from: {', '.join(unnamed)}"


def inventory_section(fleet: Fleet) -> Iterator[Block]:
    """List the hardware and the software that the nodes have."""
    hosts_by_fact: dict[str, dict[str, set[str]]] = {}
    for node in fleet.nodes:
        for assessment in node.assessments.values():
            gpu_count = sum(gpu.latest.ranks for gpu in assessment.gpus)
            for gpu in assessment.gpus:
                for name, value in _facts(gpu.latest, gpu_count).items():
                    hosts = hosts_by_fact.setdefault(name, {}).setdefault(value, set())
                    hosts.add(node.machine.label)
    if hosts_by_fact:
        yield Heading("What the nodes have")
        yield LabelledValues([(name, _values(hosts)) for name, hosts in hosts_by_fact.items()])
        yield from map(Note, _notes_on_the_gpus(_rows(fleet)))


def _facts(row: Measurement, gpu_count: int) -> dict[str, str]:
    facts = {}
    if row.result.machine.accelerator:
        facts["GPUs"] = f"{gpu_count} x {row.result.machine.accelerator}"
    for name, value in (row.hardware | row.software).items():
        facts[label(name)] = readable(name, value)
    return facts


def _values(hosts_by_value: dict[str, set[str]]) -> str:
    """Give the commonest value first, and where there are several, who has each."""
    if len(hosts_by_value) == 1:
        return next(iter(hosts_by_value))
    in_order = sorted(hosts_by_value, key=lambda value: (-len(hosts_by_value[value]), value))
    return "; ".join(f"{value} ({name_hosts(hosts_by_value[value])})" for value in in_order)


def name_hosts(hosts: set[str]) -> str:
    """Return the list of these hosts, or their count if the list is long."""
    names = compress_hosts(hosts)
    return names if 0 < len(names) <= _MOST_HOSTS_NAMED else counted(len(hosts), "node")


def _notes_on_the_gpus(rows: list[Measurement]) -> Iterator[str]:
    """Say what no comparison can find, because every node has it."""
    rows = [row for row in rows if row.result.machine.accelerator]
    if not rows:
        return
    nodes = []
    for host_rows in grouped(rows, lambda row: row.host).values():
        nodes.append([gpu for row in host_rows for gpu in row.result.gpus if gpu.was_read])
    if not any(nodes):
        yield "No GPU's health could be read, so throttling and memory errors are not checked."
    if all(any(gpu.ecc_enabled is False for gpu in gpus) for gpus in nodes):
        yield "ECC is off on every node, so errors in the GPUs' memory go unseen."
    narrow = [[gpu for gpu in gpus if _has_a_narrow_link(gpu)] for gpus in nodes]
    if all(narrow):
        gpu = narrow[0][0]
        yield (
            "Every node has a GPU whose link is narrower than it could be, such as "
            f"{gpu.pcie_width} of {gpu.max_pcie_width} PCIe lanes."
        )


def _has_a_narrow_link(gpu: GpuHealth) -> bool:
    return bool(gpu.pcie_width and gpu.max_pcie_width and gpu.pcie_width < gpu.max_pcie_width)


def _rows(fleet: Fleet) -> list[Measurement]:
    return [row for node in fleet.nodes for row in node.rows]
