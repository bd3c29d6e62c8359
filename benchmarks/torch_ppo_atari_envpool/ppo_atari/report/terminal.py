"""A report, a comparison or a sweep as plain text."""

from pathlib import Path

from ppo_atari.config.flags import TrainingFlags
from ppo_atari.config.options import describe, flag
from ppo_atari.report import sections
from ppo_atari.report.comparison import Comparison, Differences, describe_differences
from ppo_atari.report.summary import Summary
from ppo_atari.results.records import SWEEP_PLOT_FILE
from ppo_atari.results.sweep import Point, Sweep
from ppo_atari.util.text import counted, figure, printable, table


def short(summary: Summary) -> str:
    return _join(summary, sections.main_facts(summary), details="")


def full(summary: Summary) -> str:
    facts = sections.main_facts(summary) + sections.background_facts(summary)
    several = len(summary.processes) > 1
    return _join(summary, facts, table(sections.process_table(summary), left=2) if several else "")


def _join(summary: Summary, facts: list[tuple[str, str]], details: str) -> str:
    findings = [summary.bottleneck] if summary.rates else []
    findings += [f"Warning: {warning.message}." for warning in summary.warnings]
    blocks = [
        table(sections.milabench_table(summary)),
        details,
        table([*facts, ("Folder", summary.run)], left=2),
        "\n".join(map(printable, [*findings, sections.provenance(summary)])),
    ]
    return "\n\n".join(filter(None, blocks))


def of_comparison(found: Comparison) -> str:
    sides = {"A": found.a, "B": found.b}
    runs = [["", "run", "steps/s", "std%", "rates", "envs"]] + [
        [
            name,
            side.run,
            figure(side.perf),
            figure(side.std_percent),
            side.rates,
            side.num_envs or "-",
        ]
        for name, side in sides.items()
    ]
    ratio = f"B / A = {figure(found.ratio, '.3f')}"
    if interval := found.interval:
        basis = "between runs" if found.between_runs else "within these runs"
        ratio += (
            f" ({found.confidence:.0%} interval {interval[0]:.3f} to {interval[1]:.3f}, {basis})"
        )
    lines = [ratio, f"Verdict on B: {found.verdict} ({found.reason})"]
    if lowest := found.lowest_device_ratio:
        counts = f"A has {counted(found.a.fewest_devices, 'device')} and B {found.b.fewest_devices}"
        lines.append(f"{counts}; the lowest ratio of a device is {lowest:.3f}")
    if unlike := found.workload_differences:
        lines.insert(
            0, f"DIFFERENT WORKLOADS, so not like for like: {describe_differences(unlike)}"
        )
    for name, side in sides.items():
        lines += [f"Warning, {name}: {warning.message}." for warning in side.warnings]

    blocks = [table(runs, left=2), "\n".join(map(printable, lines))]
    phases = [
        [phase, figure(times.a), figure(times.b), figure(times.change, "+.0%")]
        for phase, times in found.phases.items()
        if times.a or times.b
    ]
    if phases:
        blocks.append(table([["ms per 1,000 steps", "A", "B", "change"], *phases]))
    return "\n\n".join([*blocks, of_differences(found.differences, "A", "B")])


def of_differences(differences: Differences, first: str, second: str) -> str:
    flags = describe(TrainingFlags)
    rows = [
        [flag(name) if name in flags else name, *("-" if x is None else x for x in pair)]
        for name, pair in differences.items()
    ]
    same = "The machine, the versions and the flags are the same."
    return table([["differs", first, second], *rows], left=3) if rows else same


def of_sweep(found: Sweep, folder: Path) -> str:
    rows = [["envs", "CPUs", "width", "steps/s", "std%", "in the network", "status"]] + [
        [
            *(str(point.num_envs), str(point.cpus), figure(point.network_width, "d")),
            *(figure(point.steps_per_second), figure(point.std_percent)),
            *(figure(point.network_share, ".0%"), point.status),
        ]
        for point in found.points
    ]
    if not any(point.network_width for point in found.points):
        rows = [row[:2] + row[3:] for row in rows]
    lines = [f"{point} failed: {point.error}" for point in found.points if point.status == "failed"]
    if (best := found.best) and (enough := found.smallest_budget):
        lines += [
            f"The best rate is {figure(best.steps_per_second)} steps/s, with {best}.",
            f"The smallest budget within 5% of it is {counted(enough.cpus, 'CPU')}: "
            f"{figure(enough.steps_per_second)} steps/s with {counted(enough.num_envs, 'env')}.",
        ]
    for turn in found.turning_points:
        waits = "at every width measured, it waits mostly for the CPUs' emulators"
        if turn.network_width:
            waits = (
                f"from width {turn.network_width} on, it waits mostly for the device that trains"
            )
        lines.append(f"With {Point(turn.num_envs, turn.cpus)}, {waits}.")
    lines.append(f"Plot: {folder / SWEEP_PLOT_FILE}")
    return "\n".join([table(rows, left=0), "", *map(printable, lines)])
