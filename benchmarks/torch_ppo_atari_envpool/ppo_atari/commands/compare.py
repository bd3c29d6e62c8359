"""`ppo-atari compare`: which machine is fastest, for the money and for the power."""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from ppo_atari.config import command_line
from ppo_atari.config.options import Options, Positive
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.measurements import explanation
from ppo_atari.measurements.comparison import (
    Comparison,
    Side,
    refuse_other_workloads,
    sides_of,
    workload_differences,
)
from ppo_atari.measurements.findings import Verdict, worst
from ppo_atari.measurements.loading import OUR_NAME, load, undamaged
from ppo_atari.measurements.milabench_log import columns_of
from ppo_atari.measurements.rows import describe_differences, label
from ppo_atari.measurements.uncertainty import LEVEL
from ppo_atari.output.document import (
    Block,
    Chart,
    Charts,
    Document,
    Facts,
    Heading,
    Note,
    Table,
    Text,
)
from ppo_atari.output.writing import Outputs
from ppo_atari.util.text import counted, figure

EXPERIMENT_STEPS = 10_000_000
_COLUMNS = (
    *("workload", "machine", "run", "hostname", "accelerator", "verdict", "gpus", "rate_per_gpu"),
    *("rate_per_node", "interval_low", "interval_high", "joules_per_step", "price"),
    *("rate_per_price", "seconds_for_10m_steps", "estimate_half_cpus", "estimate_twice_cpus"),
)


@dataclass(frozen=True)
class CompareOptions(Options):
    """Set machines side by side. Of two, is B faster than A? Only --fail-below can make it fail."""

    run: Positional[tuple[Path, ...]]
    """Two or more, one for each machine: a run's folder, or a folder that holds its runs."""
    price: tuple[Positive, ...] = ()
    """One for each machine, in any one unit."""
    fail_below: Positive | None = None
    """For two machines: exit 1 unless B reaches this share of A on every GPU, in sound runs."""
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
    machines = [
        [
            replace(side, price=price)
            for side in sides_of(letter, path, undamaged(load([path], options.select)))
        ]
        for letter, path, price in zip(
            string.ascii_uppercase,
            options.run,
            options.price or [None] * len(options.run),
            strict=False,
        )
    ]
    groups = _by_workload(machines, options.allow_different_workloads)
    gate = _gate(groups, options.fail_below) if options.fail_below else None
    outputs.write(document(groups, gate))
    if gate and gate[0] != Verdict.PASS:
        outcome = "is not met" if gate[0] == Verdict.FAIL else "is inconclusive"
        raise RunFailed(f"--fail-below {options.fail_below:g} {outcome}: {gate[1]}")


def _by_workload(machines: list[list[Side]], allow_different: bool) -> list[list[Side]]:
    """Two runs may differ in their engine, which is how one is timed against another."""
    sides = [side for own in machines for side in own]
    if len(sides) == len(machines):
        for side in () if allow_different else sides[1:]:
            refuse_other_workloads(workload_differences(sides[0], side))
        if sides[2:] and not allow_different and (engines := _engines(sides)):
            raise Refused(f"{engines} Run all with one, or pass --allow-different-workloads")
        return [sides]
    groups: list[list[Side]] = []
    for side in sides:
        for group in groups:
            is_new = group[-1].letter != side.letter
            if (
                is_new
                and side.engine == group[0].engine
                and not workload_differences(group[0], side)
            ):
                group.append(side)
                break
        else:
            groups.append([side])
    if not any(group[1:] for group in groups):
        raise Refused("the workloads differ: no two of these folders hold the same one")
    return sorted(groups, key=lambda group: -len(group))


def _engines(group: Sequence[Side]) -> str:
    known = {side.letter: side.engine for side in group if side.engine}
    each = ", ".join(f"{letter} has {engine}" for letter, engine in known.items())
    return f"The engines differ: {each}." * (len(set(known.values())) > 1)


def _gate(groups: list[list[Side]], least: float) -> tuple[Verdict, str]:
    gates = [Comparison(*group).gate(least) for group in groups if group[1:]]
    for only in (group[0] for group in groups if len(group) == 1):
        if only.letter == "A":
            gates.append((Verdict.INCONCLUSIVE, f"B has no run of {only.first.name}"))
        elif (found := worst(only.findings))[0] == Verdict.FAIL:
            gates.append(found)
    return max(gates, key=lambda gate: list(Verdict).index(gate[0]))


def document(groups: list[list[Side]], gate: tuple[Verdict, str] | None = None) -> Document:
    shared = [group for group in groups if group[1:]]
    machines = sorted({x.letter: x for group in groups[::-1] for x in group}.items())
    blocks: list[Block] = [
        Text(f"{_name(group)}: " * bool(shared[1:]) + _answer(group), "answer") for group in shared
    ]
    if gate:
        blocks.append(
            Text(f"--fail-below: {gate[0]}" + f" ({gate[1]})" * (gate[0] != "pass"), gate[0])
        )
    for side in (side for group in shared for side in group):
        where = f"{side.letter}, {_name([side])}" if shared[1:] else side.letter
        if older := side.older_runs:
            text = f"{counted(older, 'run')} from over a day before its latest"
            blocks.append(Note(f"Left out of {where}: {text}."))
        for one in side.findings:
            blocks.append(
                Note(f"Warning, {where}: {one.message}.", one.verdict.replace("pass", ""))
            )
    for (only,) in (group for group in groups if len(group) == 1):
        blocks.append(
            Note(f"Only {only.letter} ran {only.first.name} with those flags ({only.first.run}).")
        )
    blocks.append(Facts([(letter, _describe(side)) for letter, side in machines]))
    if shared[1:]:
        rates = [
            {side.letter: figure(side.pooled.rate_per_node, ",.0f") for side in x} for x in shared
        ]
        rows = [[letter, *(own.get(letter, "-") for own in rates)] for letter, _ in machines]
        blocks.append(Table([["steps/s for the node", *map(_name, shared)], *rows]))
    for group in shared:
        blocks += _section(group)
    blocks += [
        Note(f"Intervals are at {LEVEL:.0%}. Joules are the GPUs' own, and leave out the CPUs'."),
        Note(
            "The rates with other CPUs are estimates from the run's phases. `ppo-atari sweep` "
            "measures them."
        ),
    ]
    rows_of_all = [row for group in shared for side in group for row in side.rows]
    hosts = ", ".join(side.first.host or letter for letter, side in machines)
    title = (
        f"{hosts}: {' and '.join(map(_name, shared))}, {explanation.describe_dates(rows_of_all)}"
    )
    each = [_data(group) for group in shared]
    sheet = [[one[key] for key in _COLUMNS] for own in each for one in own["machines"]]
    data = each[0] | {"workloads": each, "gate": gate and gate[0]}
    return Document(title, blocks, data, [_COLUMNS, *sheet])


def _name(group: Sequence[Side]) -> str:
    return group[0].first.name.removeprefix(f"{OUR_NAME}-")


def _describe(side: Side) -> str:
    return f"{explanation.describe_machine(side.first, side.pooled.gpus or 1)} ({side.path})"


def _answer(group: Sequence[Side]) -> str:
    unsound = [side for side in group if worst(side.findings)[0] != Verdict.PASS]
    if len(group) == 2:
        speed = _verdict(Comparison(*group))
    elif unsound:
        speed = f"Inconclusive: the runs of {_named(unsound)} are not sound, so none is ranked."
    else:
        speed = _fastest(group)
    return " ".join(filter(None, [speed, _engines(group), *(() if unsound else _cheapest(group))]))


def _verdict(found: Comparison) -> str:
    a, b, (verdict, reason) = found.a.letter, found.b.letter, found.verdict
    ratio = f"{b} / {a} = {figure(found.ratio, '.3f')}"
    if interval := found.interval:
        basis = "between runs" if found.between_runs else "within these runs"
        ratio += f" (interval {interval[0]:.3f} to {interval[1]:.3f}, {basis})"
    if found.node_ratio != found.ratio:
        ratio += f" for each GPU, and {figure(found.node_ratio, '.3f')} for the node"
    return f"Verdict on {b}: {verdict} ({reason}). {ratio}."


def _fastest(group: Sequence[Side]) -> str:
    rates = [side.pooled.rate_per_node or 0 for side in group]
    leaders, (best, second, *_) = _leaders(group, rates), sorted(rates, reverse=True)
    rate = f"{best:,.0f} steps/s for the node"
    if leaders[1:]:
        return f"{_named(leaders)} lead, at about {rate}, and cannot be told apart."
    return f"{_named(leaders)} is the fastest, at {rate}: {best / second:.2f} times the next."


def _cheapest(group: Sequence[Side]) -> Iterator[str]:
    for key, power, praise in (
        ("rate_per_price", 1, "gives the most for its price"),
        ("joules_per_step", -1, "uses the least energy for a step"),
    ):
        if all(values := [_machine(side)[key] for side in group]):
            yield f"{_named(_leaders(group, [x**power for x in values]), 'or')} {praise}."


def _leaders(group: Sequence[Side], merits: Sequence[float]) -> list[Side]:
    """The best, and each that it does not beat by more than the noise."""
    (most, best), *rest = sorted(zip(merits, group, strict=True), key=lambda pair: -pair[0])
    near = (x for merit, x in rest if most <= merit * (Comparison(x, best).margin or 1))
    return [best, *near]


def _named(sides: Sequence[Side], word: str = "and") -> str:
    return f" {word} ".join(x.letter + f" ({x.first.host})" * bool(x.first.host) for x in sides)


def _machine(side: Side) -> dict[str, Any]:
    pooled, first = side.pooled, side.first
    rate, node, (low, high) = pooled.rate_per_gpu, pooled.rate_per_node, pooled.interval or (0, 0)
    return {
        "workload": first.name,
        "machine": side.letter,
        "run": side.path,
        "hostname": first.host,
        "accelerator": first.result.machine.accelerator,
        "verdict": worst(side.findings)[0],
        "gpus": pooled.gpus,
        "rate_per_gpu": rate,
        "rate_per_node": node,
        "interval_low": low or None,  # As factors of either rate.
        "interval_high": high or None,
        "joules_per_step": pooled.energy and pooled.energy.joules_per_step,
        "price": side.price,
        "rate_per_price": node and side.price and node / side.price,
        "seconds_for_10m_steps": rate and EXPERIMENT_STEPS / rate,
        "cpus_per_gpu": first.result.resources.cpu_budget or None,
        "estimate_half_cpus": explanation.rate_with_cpus(pooled, 0.5),
        "estimate_twice_cpus": explanation.rate_with_cpus(pooled, 2),
    }


def _section(group: Sequence[Side]) -> Iterator[Block]:
    machines = [_machine(side) for side in group]
    yield Heading(_name(group))
    yield Text(explanation.describe_workload(group[0].first), "quiet")
    precisions = {side.letter: explanation.describe_precision(side.first) for side in group}
    if len({side.first.convolution_precision for side in group} - {None}) > 1:
        each = "; ".join(f"{letter} ran {text}" for letter, text in precisions.items())
        yield Note(f"The arithmetic differs: {each}.", "inconclusive")
    for side in group[1:]:
        if unlike := workload_differences(group[0], side):
            text = (
                f"DIFFERENT WORKLOADS, so {group[0].letter} and {side.letter} are not like for like"
            )
            yield Note(f"{text}: {describe_differences(unlike)}", "inconclusive")

    def rate(one: dict[str, Any], key: str) -> str:
        ends = (one[key] * one[end] for end in ("interval_low", "interval_high") if one[end])
        span = " to ".join(f"{end:,.0f}" for end in ends)
        return figure(one[key], ",.0f") + f" ({span})" * bool(span)

    yield Table(
        [["", "GPUs", "steps/s for each GPU", "steps/s for the node"]]
        + [
            [x["machine"], x["gpus"], rate(x, "rate_per_gpu"), rate(x, "rate_per_node")]
            for x in machines
        ]
    )
    yield Table(
        [["", "joules a step", "price", "node's steps/s / price", "10M steps on one GPU"]]
        + [
            [
                *(x["machine"], figure(x["joules_per_step"], ".3g"), figure(x["price"], ",.10g")),
                figure(x["rate_per_price"], ",.4g"),
                timedelta(seconds=round(min(x["seconds_for_10m_steps"], 1e12)))
                if x["gpus"]
                else "-",
            ]
            for x in machines
        ]
    )
    keys = ("cpus_per_gpu", "estimate_half_cpus", "estimate_twice_cpus")
    yield Table(
        [["", "CPUs for each GPU", "estimated steps/s: half the CPUs", "twice the CPUs"]]
        + [[x["machine"], *(figure(x[key], ",.0f") for key in keys)] for x in machines]
    )
    for side in group:
        targets = (row.result.target for row in side.rows if row.is_last and row.result.target)
        yield from (Text(f"{side.letter}: {target}.") for target in targets)
    yield Charts(partial(_charts, machines))
    if len(group) == 2:
        yield from _details(Comparison(*group))


def _charts(machines: Sequence[dict[str, Any]]) -> Iterator[Chart]:
    for key, title, unit in (
        ("rate_per_node", "Speed of the node", "steps/s"),
        ("rate_per_price", "Speed for the price", "steps/s for 1 of the price"),
        ("joules_per_step", "Energy (less is better)", "the GPUs' joules for a step"),
    ):
        bars = {f"{x['machine']} {x['hostname'] or ''}": x[key] for x in machines if x[key]}
        yield Chart(title, unit, bars=bars)


def _details(found: Comparison) -> Iterator[Block]:
    letters = found.a.letter, found.b.letter
    if lowest := found.lowest_device_ratio:
        yield Text(
            f"With the GPUs paired in the order of their rates, the lowest ratio is {lowest:.3f}."
        )
    if phases := [
        [phase, figure(times["a"]), figure(times["b"]), figure(times["change"], "+.0%")]
        for phase, times in found.phases.items()
        if times["a"] or times["b"]
    ]:
        yield Table([["ms for 1,000 steps", *letters, "change"], *phases])
    if unlike := found.other_differences:
        rows = (
            [label(name), *("-" if x is None else x for x in pair)] for name, pair in unlike.items()
        )
        yield Table([["differs", *letters], *rows], left=3)
    else:
        yield Text("All that they recorded of the machine, the versions and the flags is the same.")


def _data(group: Sequence[Side]) -> dict[str, Any]:
    data: dict[str, Any] = {"name": group[0].first.name, "machines": [*map(_machine, group)]}
    if len(group) > 2:
        return data
    found = Comparison(*group)
    names = ("ratio", "node_ratio", "interval", "between_runs", "lowest_device_ratio", "phases")
    return data | {
        **dict(zip("ab", map(_side_data, group), strict=True)),
        **dict(zip(("verdict", "reason"), found.verdict, strict=True)),
        **{name: getattr(found, name) for name in names},
        "confidence": LEVEL,
        "workload_differences": workload_differences(*group),
        "differences": found.other_differences,
    }


def _side_data(side: Side) -> dict[str, Any]:
    processes = [row.for_milabench for row in side.rows if row.is_last]
    columns, pooled = columns_of(processes), side.pooled
    return {
        "run": side.path,
        "steps_per_second": pooled.rate,
        "perf": columns.perf,
        "std%": columns.std_percent,
        "fail": columns.fail,
        "rates": sum(len(one.rates) for one in processes),
        "num_envs": side.work.get("num_envs"),
        "devices": {x.device: pooled.by_gpu[x.gpu] for x in pooled.rows if x.device is not None},
        "fewest_devices": side.fewest_gpus // side.first.ranks,
        "runs": len(pooled.repeats),
        "warnings": side.findings,
    }
