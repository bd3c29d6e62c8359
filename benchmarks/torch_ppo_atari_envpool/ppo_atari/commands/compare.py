"""`ppo-atari compare`: which machine is fastest, for the money and for the power."""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional

from ppo_atari.analysis import explanation
from ppo_atari.analysis.documents.document import (
    Block,
    Chart,
    Charts,
    Document,
    Heading,
    LabelledValues,
    Note,
    Table,
    Text,
)
from ppo_atari.analysis.documents.writing import Outputs
from ppo_atari.analysis.reading.milabench_columns import columns_of
from ppo_atari.analysis.reading.rows import grouped
from ppo_atari.analysis.reading.workload_names import QUESTIONS, short_name
from ppo_atari.analysis.statistics import noise
from ppo_atari.analysis.statistics.uncertainty import LEVEL
from ppo_atari.analysis.verdicts.comparison import (
    LEAST_LEAD,
    LEVEL_WITHIN,
    Comparison,
    Ranking,
    Side,
    assess_one_machine,
    differences_between,
    rank,
    workload_differences,
)
from ppo_atari.analysis.verdicts.findings import (
    Finding,
    Kind,
    Verdict,
    deciding_finding,
    failures,
    verdict_of,
)
from ppo_atari.commands.report import warning_data, warning_notes
from ppo_atari.config import command_line
from ppo_atari.config.options import Options, Positive
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.results.facts import describe_differences, label, readable
from ppo_atari.util.text import figure, listed
from ppo_atari.util.validation import Range

EXPERIMENT_STEPS = 10_000_000
_COLUMNS = (
    *("workload", "machine", "run", "hostname", "accelerator", "verdict", "gpus", "rate_per_gpu"),
    *("rate_per_node", "interval_low", "interval_high", "joules_per_step", "price"),
    *("rate_per_price", "seconds_for_10m_steps", "estimate_half_cpus", "estimate_twice_cpus"),
    "differences",
)
_FOOTNOTES = (
    f"Intervals are at {LEVEL:.0%}. A lead must be beyond the noise, and over "
    f"{LEAST_LEAD - 1:.0%}. Machines are level if the interval of their ratio lies within "
    f"{LEVEL_WITHIN - 1:.0%}. Joules are the GPUs' own, and leave out the CPUs'.",
    "The rates with other CPUs are estimates from the run's phases. `ppo-atari sweep` measures "
    "them.",
)

Group = Sequence[Side]
"""The machines that ran one workload."""


@dataclass(frozen=True)
class CompareOptions(Options):
    """Set machines side by side, and list what differs. Only --fail-below can make it fail."""

    run: Positional[tuple[Path, ...]]
    """Two or more, one for each machine: a run's folder, or a folder that holds its runs."""
    price: tuple[Positive, ...] = ()
    """One for each machine, in any one unit."""
    fail_below: Annotated[float, Range(0, 10, excludes_low=True)] | None = None
    """For two machines: exit 1 unless B reaches this share of A on every GPU, in valid runs."""
    allow_different_workloads: bool = False
    """Compare runs that computed different things. The output says so."""
    select: str | None = None
    """Compare only the benchmark of this name."""
    json: bool = False
    """Print JSON."""
    html: Path | None = None
    """Also write a page with charts to this file."""
    csv: Path | None = None
    """Also write a row for each machine and workload to this file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        count = len(self.run)
        if not 2 <= count <= len(string.ascii_uppercase):
            raise Refused(f"compare takes from 2 to 26 machines' runs, and not {count}: see --help")
        if self.price and len(self.price) != count:
            raise Refused(
                f"--price has {len(self.price)} values: give one for each of {count} runs"
            )
        if self.fail_below and count > 2:
            raise Refused("--fail-below holds one machine to another: give two, or use `fleet`")


def run(words: Sequence[str]) -> None:
    options = command_line.parse(CompareOptions, words, "ppo-atari compare")
    outputs = Outputs("compare", options.json, options.html, options.csv, _COLUMNS)
    sides = []
    for place, path in enumerate(options.run):
        price = options.price[place] if options.price else None
        for assessment in assess_one_machine(path, options.select).values():
            sides.append(Side(string.ascii_uppercase[place], path, assessment, price))

    groups = _by_workload(sides, len(options.run))
    if not options.allow_different_workloads:
        for group in groups:
            _refuse_other_work(group)
    gate = _gate(groups, options.fail_below) if options.fail_below else None
    outputs.write(document(groups, gate))
    problem = deciding_finding(gate or [])
    if problem:
        outcome = "is not met" if problem.verdict == Verdict.FAIL else "is inconclusive"
        raise RunFailed(f"--fail-below {options.fail_below:g} {outcome}: {_on_b(problem)}")


def _by_workload(sides: list[Side], machines: int) -> list[Group]:
    """Group by the workloads' names. If each machine ran only one, its name does not matter."""
    if len(sides) == machines:
        return [sides]
    groups = grouped(sides, lambda side: side.assessment.history.workload).values()
    if all(len(group) == 1 for group in groups):
        raise Refused("the workloads differ: no two of these folders hold the same one")
    return sorted(groups, key=lambda group: (-len(group), _name(group)))


def _refuse_other_work(group: Group) -> None:
    """Two runs may differ in their engine, which is how one is timed against another."""
    allow = "pass --allow-different-workloads to compare them anyway"
    for side in group[1:]:
        unlike = workload_differences(group[0], side)
        advice = f"Run the same on both, or {allow}"
        if "num_envs" in unlike:
            advice = (
                "Env counts may differ only if both runs recorded that theirs followed the CPUs. "
                f"Run `make single` on both, or `make fixed`, or {allow}"
            )
        if unlike:
            raise Refused(
                f"the workloads differ between {group[0].first.run} and {side.first.run}: "
                f"{describe_differences(unlike)}. {advice}"
            )
    if len(group) > 2 and _other_engines(group):
        raise Refused(f"{_other_engines(group)} Run all with one, or {allow}")


def _other_engines(group: Group) -> str | None:
    engines = {side.letter: side.engine for side in group if side.engine}
    if len(set(engines.values())) < 2:
        return None
    each = ", ".join(f"{letter} has {engine}" for letter, engine in engines.items())
    return f"The engines differ: {each}."


def _gate(groups: list[Group], least: float) -> list[Finding]:
    findings = []
    for group in groups:
        if len(group) == 2:
            findings += Comparison(*group).gate(least)
        elif group[0].letter == "A":
            findings.append(Finding(Kind.NO_YARDSTICK, f"B has no run of {_name(group)}"))
        else:  # A workload that only B ran can only tell of a fault.
            findings += failures(group[0].assessment.findings)
    return findings


def _on_b(finding: Finding) -> str:
    return f"on B's device {finding.device}, {finding.text}" if finding.device else finding.text


def document(groups: list[Group], gate: list[Finding] | None = None) -> Document:
    """`gate` has the findings of --fail-below, if that was given."""
    shared = [group for group in groups if len(group) > 1]
    by_letter = grouped((side for group in groups for side in group), lambda side: side.letter)
    machines = [by_letter[letter][0] for letter in sorted(by_letter)]

    blocks: list[Block] = [Text(f"{_name(group)}: {_answer(group)}", "answer") for group in shared]
    if gate is not None:
        problem = deciding_finding(gate)
        reason = f" ({_on_b(problem)})" if problem else ""
        blocks.append(Text(f"--fail-below: {verdict_of(gate)}{reason}", verdict_of(gate)))
    for group in groups:
        if len(group) == 1:
            blocks.append(Note(f"Only {group[0].letter} ran {_name(group)}."))
            continue
        for side in group:
            blocks += warning_notes(side.assessment, f" for {side.letter} in {_name(group)}")
    blocks.append(LabelledValues([(side.letter, _describe(side)) for side in machines]))
    for group in shared:
        blocks += _section(group)
    blocks += map(Note, _FOOTNOTES)

    hosts = ", ".join(side.first.host or side.letter for side in machines)
    rows = [row for group in shared for side in group for row in side.assessment.rows]
    title = f"{hosts}: {' and '.join(map(_name, shared))}, {explanation.describe_dates(rows)}"
    workloads = [_data(group) for group in shared]
    gate_verdict = None if gate is None else verdict_of(gate)
    data = workloads[0] | {"workloads": workloads, "gate": gate_verdict}
    sheet = [row for group in shared for row in _sheet_rows(group)]
    return Document(title, blocks, data, [_COLUMNS, *sheet])


def _name(group: Group) -> str:
    return short_name(group[0].assessment.history.workload)


def _describe(side: Side) -> str:
    return f"{explanation.describe_machine(side.first, side.measured.gpus or 1)} ({side.path})"


def _named(sides: Sequence[Side]) -> str:
    names = []
    for side in sides:
        names.append(f"{side.letter} ({side.first.host})" if side.first.host else side.letter)
    return listed(sorted(names))


def _answer(group: Group) -> str:
    invalid = [side for side in group if side.assessment.verdict != Verdict.PASS]
    if invalid:
        sentences = [
            f"Inconclusive: the runs of {_named(invalid)} are not valid, so none is ranked."
        ]
    else:
        sentences = [*_fastest(group), *_cheapest(group)]
    return " ".join(filter(None, [*sentences, _other_engines(group)]))


def _standing(ranking: Ranking, praise: str, respect: str) -> str:
    """Say who leads, or that several are level in this respect, or that we cannot tell."""
    names = _named(ranking.leaders)
    if len(ranking.leaders) == 1:
        return f"{names} {praise}"
    if ranking.are_level:
        return f"{names} are level{respect}"
    return f"We cannot tell {names} apart{respect}"


def _fastest(group: Group) -> Iterator[str]:
    rates = [side.measured.rate_per_node or 0 for side in group]
    best, second = sorted(rates, reverse=True)[:2]
    nodes = rank(group, rates)
    standing = _standing(nodes, "is the fastest", "")
    rate = f"{best:,.0f} steps/s for the node"
    if len(nodes.leaders) == 1:
        yield f"{standing}, at {rate}: {best / second:.2f} times the next."
    elif nodes.are_level:
        yield f"{standing}, at about {rate}."
    else:
        yield f"{standing}: the best gave {rate}, but the runs are too noisy. Add repeats."

    gpus = rank(group, [side.measured.rate_per_gpu or 0 for side in group])
    if gpus != nodes and len({side.measured.gpus for side in group}) > 1:
        each = f" for each {_unit(group)}"
        yield f"{_standing(gpus, f'leads{each}', each)}."
    # A mean can hide one slow GPU, for which --fail-below would fail the machine.
    if len(group) == 2 and gpus.leaders != [group[0]]:
        slow_gpu = Comparison(*group).slow_gpu
        if slow_gpu:
            yield f"But B's device {slow_gpu.device} is slower than its match in A."


def _cheapest(group: Group) -> Iterator[str]:
    figures = [_figures(side) for side in group]
    rates_per_price = [machine["rate_per_price"] for machine in figures]
    if all(rates_per_price):
        ranking = rank(group, rates_per_price)
        yield f"{_standing(ranking, 'gives the most for its price', ' for their price')}."
    if all(machine["joules_per_step"] for machine in figures):
        ranking = rank(group, [1 / machine["joules_per_step"] for machine in figures])
        yield f"{_standing(ranking, 'uses the least energy for a step', ' in energy')}."


def _figures(side: Side) -> dict[str, Any]:
    measured, first = side.measured, side.first
    rate, node_rate = measured.rate_per_gpu, measured.rate_per_node
    low, high = noise.interval(measured) or (None, None)
    return {
        "workload": first.name,
        "machine": side.letter,
        "run": side.path,
        "hostname": first.host,
        "accelerator": first.result.machine.accelerator,
        "verdict": side.assessment.verdict,
        "warnings": warning_data(side.assessment),
        "gpus": measured.gpus,
        "rate_per_gpu": rate,
        "rate_per_node": node_rate,
        "interval_low": low,  # As factors of either rate.
        "interval_high": high,
        "joules_per_step": measured.energy and measured.energy.joules_per_step,
        "price": side.price,
        "rate_per_price": node_rate and side.price and node_rate / side.price,
        "seconds_for_10m_steps": rate and EXPERIMENT_STEPS / rate,
        "cpus_per_gpu": first.result.resources.cpu_budget or None,
        "estimate_half_cpus": explanation.rate_with_cpus(measured, 0.5),
        "estimate_twice_cpus": explanation.rate_with_cpus(measured, 2),
    }


def _section(group: Group) -> Iterator[Block]:
    name = _name(group)
    yield Heading(f"{name}: {QUESTIONS[name]}" if name in QUESTIONS else name)
    yield Text(explanation.describe_workload(group[0].first), "quiet")
    yield from _caveats(group)
    yield _speed_table(group)
    yield _cost_table(group)
    yield _cpu_table(group)
    for side in group:
        for row in side.assessment.rows:
            if row.result.target:
                yield Text(f"{side.letter}: {row.result.target}.")
    yield Charts(partial(_charts, group))
    yield from _phase_table(group)
    yield _difference_table(group)


def _caveats(group: Group) -> Iterator[Block]:
    precisions = {side.first.convolution_precision for side in group} - {None}
    if len(precisions) > 1:
        each = [f"{side.letter} ran {explanation.describe_precision(side.first)}" for side in group]
        yield Note(f"The arithmetic differs: {'; '.join(each)}.", Verdict.INCONCLUSIVE)
    for side in group[1:]:
        unlike = workload_differences(group[0], side)
        if unlike:
            text = (
                f"DIFFERENT WORKLOADS, so {group[0].letter} and {side.letter} are not like for "
                f"like: {describe_differences(unlike)}"
            )
            yield Note(text, Verdict.INCONCLUSIVE)


def _unit(group: Group) -> str:
    """Return what a rate is for: a GPU, or a process where no machine has one."""
    return "GPU" if any(side.first.result.machine.accelerator for side in group) else "process"


def _speed_table(group: Group) -> Table:
    first = group[0]
    unit = _unit(group)
    count = "GPUs" if unit == "GPU" else "processes"
    head = ["", count, f"steps/s for each {unit}", "for the node", f"ratio to {first.letter}"]
    rows: list[list[object]] = []
    for side in group:
        measured, comparison = side.measured, Comparison(first, side)
        factors = noise.interval(measured)
        rates = [_with_interval(measured.rate_per_gpu, factors, ",.0f")]
        rates.append(_with_interval(measured.rate_per_node, factors, ",.0f"))
        margin = comparison.margin if side is not first else None
        ratio = _with_interval(comparison.ratio, (1 / margin, margin) if margin else None, ".3f")
        rows.append([side.letter, measured.gpus, *rates, ratio])
    return Table([head, *rows])


def _with_interval(value: float | None, factors: tuple[float, float] | None, form: str) -> str:
    if not (value and factors):
        return figure(value, form)
    low, high = factors
    return f"{value:{form}} ({value * low:{form}} to {value * high:{form}})"


def _cost_table(group: Group) -> Table:
    time = f"10M steps on one {_unit(group)}"
    rows = [["", "joules a step", "price", "node's steps/s / price", time]]
    for machine in map(_figures, group):
        seconds = machine["seconds_for_10m_steps"]
        rows.append(
            [
                machine["machine"],
                figure(machine["joules_per_step"], ".3g"),
                figure(machine["price"], ",.10g"),
                figure(machine["rate_per_price"], ",.6g"),
                str(timedelta(seconds=round(min(seconds, 1e12)))) if seconds else "-",
            ]
        )
    return Table(rows)


def _cpu_table(group: Group) -> Table:
    cpus = f"CPUs for each {_unit(group)}"
    rows = [["", cpus, "estimated steps/s: half the CPUs", "twice the CPUs"]]
    keys = ("cpus_per_gpu", "estimate_half_cpus", "estimate_twice_cpus")
    for machine in map(_figures, group):
        rows.append([machine["machine"], *(figure(machine[key], ",.0f") for key in keys)])
    return Table(rows)


def _phase_table(group: Group) -> Iterator[Table]:
    times = [side.measured.phases for side in group]
    phases = dict.fromkeys(phase for spent in times for phase in spent if spent[phase])
    rows = [[phase, *(figure(spent.get(phase)) for spent in times)] for phase in phases]
    if rows:
        yield Table([["ms for 1,000 steps", *(side.letter for side in group)], *rows])


def _difference_table(group: Group) -> Block:
    unlike = differences_between(group)
    if not unlike:
        return Text(
            "All that they recorded of the machine, the versions and the flags is the same."
        )
    rows: list[list[object]] = [["what differs", *(side.letter for side in group)]]
    for name, values in unlike.items():
        cells = ["-" if value is None else readable(name, value) for value in values]
        rows.append([label(name), *cells])
    return Table(rows, left=len(group) + 1)


def _charts(group: Group) -> Iterator[Chart]:
    machines = {_named([side]): _figures(side) for side in group}
    for key, title, unit in (
        ("rate_per_node", "Speed of the node", "steps/s"),
        ("rate_per_price", "Speed for the price", "steps/s for 1 of the price"),
        ("joules_per_step", "Energy (less is better)", "the GPUs' joules for a step"),
    ):
        bars = {name: figures[key] for name, figures in machines.items() if figures[key]}
        yield Chart(title, unit, bars=bars)


def _sheet_rows(group: Group) -> Iterator[list[object]]:
    unlike = differences_between(group)
    for place, side in enumerate(group):
        facts = [f"{label(name)} {readable(name, unlike[name][place])}" for name in unlike]
        figures = _figures(side) | {"differences": "; ".join(facts)}
        yield [figures[column] for column in _COLUMNS]


def _data(group: Group) -> dict[str, Any]:
    data: dict[str, Any] = {
        "name": group[0].first.name,
        "machines": [_figures(side) for side in group],
        "differences": differences_between(group),
    }
    if len(group) > 2:
        return data
    comparison = Comparison(*group)
    verdict, reason = comparison.verdict
    return data | {
        "a": _side_data(comparison.a),
        "b": _side_data(comparison.b),
        "verdict": verdict,
        "reason": reason,
        "ratio": comparison.ratio,
        "node_ratio": comparison.node_ratio,
        "interval": comparison.interval,
        "confidence": LEVEL,
        "between_runs": comparison.between_runs,
        "lowest_device_ratio": comparison.lowest_device_ratio,
        "phases": _phase_data(comparison.a.measured.phases, comparison.b.measured.phases),
        "workload_differences": workload_differences(*group),
    }


def _phase_data(a: dict[str, float], b: dict[str, float]) -> dict[str, dict[str, float | None]]:
    if not (a and b):
        return {}
    phases: dict[str, dict[str, float | None]] = {}
    for phase in a | b:
        before, after = a.get(phase, 0), b.get(phase, 0)
        change = after / before - 1 if before > 1e-6 else None
        phases[phase] = {"a": before, "b": after, "change": change}
    return phases


def _side_data(side: Side) -> dict[str, Any]:
    processes = [row.for_milabench for row in side.assessment.rows]
    columns, measured = columns_of(processes), side.measured
    fewest_gpus = min((repeat.gpus for repeat in measured.repeats), default=0)
    return {
        "run": side.path,
        "steps_per_second": measured.rate,
        "perf": columns.perf,
        "std%": columns.std_percent,
        "fail": columns.fail,
        "rates": sum(len(process.rates) for process in processes),
        "num_envs": side.work.get("num_envs"),
        "devices": {row.device: measured.by_gpu[row.gpu] for row in measured.rows if row.device},
        "fewest_devices": fewest_gpus // side.first.ranks,
        "runs": len(measured.repeats),
        "warnings": warning_data(side.assessment),
    }
