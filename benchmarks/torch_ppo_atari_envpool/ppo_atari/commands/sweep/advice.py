"""What a sweep's points show: how many CPUs are enough, or that they cannot tell."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppo_atari.measurements import explanation
from ppo_atari.measurements.aggregate import Aggregate, aggregate
from ppo_atari.measurements.loading import load_run
from ppo_atari.measurements.milabench_columns import columns_of
from ppo_atari.measurements.rows import Measurement, describe_differences, differences, grouped
from ppo_atari.output.document import Block, Chart, Charts, Document, Facts, Line, Note, Table, Text
from ppo_atari.results.records import SCHEMA, SWEEP_FILE
from ppo_atari.results.sweep import Point, Sweep
from ppo_atari.util.reading import read_record
from ppo_atari.util.records import to_json
from ppo_atari.util.text import counted, figure
from ppo_atari.verdicts import noise
from ppo_atari.verdicts.assessment import assess_run
from ppo_atari.verdicts.comparison import CANNOT_TELL
from ppo_atari.verdicts.conformity import is_same_hardware
from ppo_atari.verdicts.policy import Finding, Verdict, verdict_of

GOOD_ENOUGH = 0.95


def stored_document(folder: Path) -> Document:
    return Reading(read_record(folder / SWEEP_FILE, Sweep, SCHEMA), folder).document()


def rows_of(point: Point, folder: Path) -> list[Measurement]:
    """Return the rows of a point's folders, which are its repeats. Some may be gone."""
    rows = []
    for repeat, name in enumerate(point.folders):
        if (folder / name).is_dir():
            rows += [replace(row, repeat=repeat) for row in load_run(folder / name)]
    return rows


class Reading:
    def __init__(self, sweep: Sweep, folder: Path) -> None:
        self._folder = folder
        rows = {point.place: rows_of(point, folder) for point in sweep.points}
        self._rows = [row for point_rows in rows.values() for row in point_rows]
        self._assessments = {place: assess_run(rows[place]) for place in rows if rows[place]}
        self.sweep = replace(sweep, points=[self._refreshed(point) for point in sweep.points])
        self.measured = [point for point in self.sweep.points if point.steps_per_second]
        self._run_noise = noise.expected_noise_between_runs(map(self._runs, self.measured))
        self.best = max(self.measured, key=_rate, default=None)
        self.outcome, self.enough, self._advice = self._advise()

    def _runs(self, point: Point) -> Aggregate:
        assessment = self._assessments.get(point.place)
        return assessment.measured if assessment else aggregate([])

    def _findings(self, point: Point) -> list[Finding]:
        assessment = self._assessments.get(point.place)
        return assessment.findings if assessment else []

    def _refreshed(self, point: Point) -> Point:
        """A point whose folders are gone keeps the figures that sweep.json has."""
        runs = self._runs(point)
        if not runs.rows:
            return point
        in_the_network = sum(runs.shares.get(phase, 0) for phase in ("inference", "update"))
        return replace(
            point,
            steps_per_second=runs.rate,
            std_percent=columns_of([row.for_milabench for row in runs.rows]).std_percent,
            network_share=explanation.device_busy(runs) or in_the_network,
        )

    def _advise(self) -> tuple[str, Point | None, str]:
        """A budget is named only if it is near the best, and every smaller one surely is not."""
        best = self.best
        if not best:
            return CANNOT_TELL, None, "No point was measured."
        rivals = [point for point in self.measured if point.network_width == best.network_width]
        by_cpus = grouped(rivals, lambda point: point.cpus)
        budgets = [max(by_cpus[cpus], key=_rate) for cpus in sorted(by_cpus)]
        doubt = self._doubt(rivals, budgets)
        if doubt:
            return CANNOT_TELL, None, f"It cannot tell how many CPUs are enough: {doubt}."

        enough = next(point for point in budgets if _rate(point) >= GOOD_ENOUGH * _rate(best))
        least = next(point for point in budgets if not self._is_surely_short(point, best))
        if least is not enough:
            text = (
                f"It cannot tell whether {least.budget} or {enough.budget} are needed: add "
                f"--repeat {self.sweep.repeat + 2}."
            )
            return CANNOT_TELL, None, text
        if enough is budgets[-1]:
            text = f"The rate is still rising at {enough.budget}, the most that were tried"
            return "still rising", None, f"{text}: more would help."
        text = (
            f"The smallest budget within 5% of the best rate is {enough.budget}: "
            f"{_rate(enough):,.1f} steps/s with {counted(enough.num_envs, 'env')}."
        )
        return "enough", enough, text

    def _doubt(self, rivals: list[Point], budgets: list[Point]) -> str | None:
        other_machine = self._other_machine()
        if other_machine:
            return f"its points are not of one machine, as they differ in {other_machine}"
        if any(verdict_of(self._findings(point)) != Verdict.PASS for point in rivals):
            return "some points are not valid"
        if self.sweep.is_unfinished:
            return "some points are still waiting"
        width = rivals[0].network_width
        tried = {point.cpus for point in self.sweep.points if point.network_width == width}
        lost = tried - {point.cpus for point in budgets}
        if lost:
            return f"every point with {counted(min(lost), 'CPU')} failed"
        return None if len(budgets) > 1 else "only one budget was measured"

    def _other_machine(self) -> str | None:
        """Describe what differs between the machines of the points, if anything does."""
        machines = [
            {"host": row.host, "model": row.model} | row.hardware | row.software
            for row in self._rows
            if row.iterations
        ]
        for machine in machines:
            unlike = differences(machines[0], machine)
            unlike = {
                name: pair for name, pair in unlike.items() if not is_same_hardware(name, *pair)
            }
            if unlike:
                return describe_differences(unlike)
        return None

    def _is_surely_short(self, point: Point, best: Point) -> bool:
        errors = [noise.standard_error(self._runs(own), self._run_noise) for own in (point, best)]
        error = math.hypot(*(error.relative for error in errors))
        return _rate(point) * (1 + noise.allowance(error, chances=2)) < GOOD_ENOUGH * _rate(best)

    def _turning_points(self) -> list[dict[str, Any]]:
        """For each env count and budget, the least width at which the network takes most time."""
        with_widths = [point for point in self.measured if point.network_width]
        turns = []
        for (envs, cpus), points in grouped(with_widths, lambda point: point.place[:2]).items():
            widths = [point.place[2] for point in points if (point.network_share or 0) > 0.5]
            turns.append(
                {"num_envs": envs, "cpus": cpus, "network_width": min(widths, default=None)}
            )
        return turns

    def data(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "best": self.best,
            "smallest_budget": self.enough,
            "outcome": self.outcome,
        }
        found |= {"turning_points": self._turning_points()}
        return {"schema": SCHEMA, **to_json(self.sweep), **to_json(found)}

    def chart(self) -> Chart:
        if widths := [point for point in self.measured if point.network_width]:
            by_place = grouped(widths, lambda x: f"{x.num_envs} envs, {x.cpus} CPUs").items()
            lines = [
                Line(x, [p.place[2] for p in own], [p.network_share or 0 for p in own])
                for x, own in by_place
            ]
            return Chart(
                "Time in the network",
                "ResNet width",
                "share of the time",
                lines,
                in_percent=True,
                doubling=True,
            )
        by_envs = grouped(self.measured, lambda point: counted(point.num_envs, "env")).items()
        lines = [Line(x, [point.cpus for point in own], [*map(_rate, own)]) for x, own in by_envs]
        point = ("enough", self.enough.cpus, _rate(self.enough)) if self.enough else None
        return Chart(
            "Rate by CPU budget",
            "CPUs (hardware threads)",
            "steps/s",
            lines,
            point=point,
            doubling=True,
        )

    def document(self) -> Document:
        first = next(iter(self._rows), None)
        blocks: list[Block] = [Text(text, "answer") for text in self._answers()]
        if self.best:
            blocks.append(
                Text(f"The best rate is {_rate(self.best):,.1f} steps/s, with {self.best}.")
            )
        for point in self.sweep.points:
            if point.status == "failed":
                blocks.append(Note(f"{point} failed: {point.error}", "fail"))
            for finding in self._findings(point):
                style = "quiet" if finding.verdict == Verdict.PASS else finding.verdict
                blocks.append(Note(f"Warning, {point}: {finding.text}.", style))
        facts = [("Machine", explanation.describe_machine(first, 1) if first else "")]
        facts += [("Flags", " ".join(self.sweep.flags)), ("Folder", str(self._folder))]
        blocks += [Charts(lambda: [self.chart()]), self._table(), Facts(facts)]
        game = first.flags.env_id if first and first.flags else "no game"
        title = (
            f"{first and first.host}: a sweep of {game}, {explanation.describe_dates(self._rows)}"
        )
        return Document(title, blocks, self.data())

    def _answers(self) -> Iterator[str]:
        turns = self._turning_points()
        if not turns or len({point.cpus for point in self.sweep.points}) > 1:
            yield self._advice
        for turn in turns:
            waits = "at every width measured, it waits mostly for the CPUs' emulators"
            if width := turn["network_width"]:
                waits = f"from width {width} on, it waits mostly for the device that trains"
            yield f"With {Point(turn['num_envs'], turn['cpus'])}, {waits}."

    def _table(self) -> Table:
        head = [
            "envs",
            "CPUs",
            "cores",
            "width",
            "steps/s",
            "std%",
            "runs",
            "in the network",
            "status",
        ]
        rows: list[list[Any]] = [
            [
                *(x.num_envs, x.cpus, figure(x.cores, "d"), figure(x.network_width, "d")),
                *(figure(x.steps_per_second), figure(x.std_percent), len(x.folders)),
                figure(x.network_share, ".0%"),
                verdict_of(self._findings(x)).replace("pass", x.status),
            ]
            for x in self.sweep.points
        ]
        has_widths = any(point.network_width for point in self.sweep.points)
        return Table([row if has_widths else row[:3] + row[4:] for row in [head, *rows]], left=0)


def _rate(point: Point) -> float:
    return point.steps_per_second or 0
