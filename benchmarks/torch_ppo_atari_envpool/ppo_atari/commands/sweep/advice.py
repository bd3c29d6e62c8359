"""What a sweep's points show: how many CPUs are enough, or that they cannot tell."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppo_atari.analysis import explanation
from ppo_atari.analysis.documents.document import (
    Block,
    Chart,
    Charts,
    Document,
    LabelledValues,
    Line,
    Note,
    Table,
    Text,
)
from ppo_atari.analysis.reading.loading import load_run
from ppo_atari.analysis.reading.milabench_columns import columns_of
from ppo_atari.analysis.reading.rows import Measurement, grouped
from ppo_atari.analysis.statistics import noise
from ppo_atari.analysis.statistics.aggregate import Aggregate, aggregate
from ppo_atari.analysis.statistics.uncertainty import factor_either_way
from ppo_atari.analysis.verdicts.comparison import CANNOT_TELL
from ppo_atari.analysis.verdicts.findings import Finding, Verdict, verdict_of
from ppo_atari.analysis.verdicts.node_assessment import assess_run
from ppo_atari.results.facts import CONDITIONS, Exemption, describe_differences, differences, select
from ppo_atari.results.records import SCHEMA, SWEEP_FILE
from ppo_atari.results.sweep import Point, Sweep
from ppo_atari.util.reading import read_record
from ppo_atari.util.text import counted, figure
from ppo_atari.util.validation import to_json

GOOD_ENOUGH = 0.95

# One run's rates cannot show the noise between runs, so a sweep starts from two votes for 3%.
_ASSUMED_NOISE = (0.03, 0.03)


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
    """What a sweep shows, from its points' own folders where those still exist."""

    def __init__(self, sweep: Sweep, folder: Path) -> None:
        self._folder = folder
        rows = {point.place: rows_of(point, folder) for point in sweep.points}
        self._rows = [row for point_rows in rows.values() for row in point_rows]
        self._assessments = {place: assess_run(rows[place]) for place in rows if rows[place]}
        self.sweep = replace(sweep, points=[self._refreshed(point) for point in sweep.points])
        self.measured = [point for point in self.sweep.points if point.steps_per_second]
        self._run_noise = noise.usual_noise(map(self._runs, self.measured), _ASSUMED_NOISE)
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
            network_share=explanation.gpu_load(runs) or in_the_network,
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
        # The points differ in their budgets.
        conditions = select(*CONDITIONS, unless=Exemption.QUOTA)
        machines = [row.facts_among(conditions) for row in self._rows if row.iterations]
        for machine in machines:
            unlike = differences(machines[0], machine)
            if unlike:
                return describe_differences(unlike)
        return None

    def _is_surely_short(self, point: Point, best: Point) -> bool:
        error = noise.error_of_ratio(self._runs(point), self._runs(best), self._run_noise)
        # The noise is that of all the points, and so is known better than these two would show.
        error = error._replace(freedom=error.freedom * len(self.measured))
        return _rate(point) * factor_either_way(error) < GOOD_ENOUGH * _rate(best)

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
        conclusions = {
            "best": self.best,
            "smallest_budget": self.enough,
            "outcome": self.outcome,
            "turning_points": self._turning_points(),
        }
        return {"schema": SCHEMA, **to_json(self.sweep), **to_json(conclusions)}

    def chart(self) -> Chart:
        with_widths = [point for point in self.measured if point.network_width]
        if with_widths:
            return _chart_of_widths(with_widths)
        lines = []
        for envs, points in grouped(self.measured, lambda point: point.num_envs).items():
            cpus = [point.cpus for point in points]
            lines.append(Line(counted(envs, "env"), cpus, [_rate(point) for point in points]))
        mark = ("enough", self.enough.cpus, _rate(self.enough)) if self.enough else None
        title = "Rate by CPU budget"
        return Chart(title, "CPUs (hardware threads)", "steps/s", lines, point=mark, doubling=True)

    def document(self) -> Document:
        blocks: list[Block] = [Text(text, "answer") for text in self._answers()]
        if self.best:
            text = f"The best rate is {_rate(self.best):,.1f} steps/s, with {self.best}."
            blocks.append(Text(text))
        for point in self.sweep.points:
            if point.status == "failed":
                blocks.append(Note(f"{point} failed: {point.error}", "fail"))
            for finding in self._findings(point):
                style = "quiet" if finding.verdict == Verdict.PASS else finding.verdict
                blocks.append(Note(f"Warning, {point}: {finding.text}.", style))

        title = "A sweep"
        facts = [("Flags", " ".join(self.sweep.flags)), ("Folder", str(self._folder))]
        first = next((row for row in self._rows if row.flags), None)
        if first and first.flags:
            dates = explanation.describe_dates(self._rows)
            title = f"{first.host}: a sweep of {first.flags.env_id}, {dates}"
            facts.insert(0, ("Machine", explanation.describe_machine(first, 1)))
        blocks += [Charts(lambda: [self.chart()]), self._table(), LabelledValues(facts)]
        return Document(title, blocks, self.data())

    def _answers(self) -> Iterator[str]:
        turns = self._turning_points()
        has_several_budgets = len({point.cpus for point in self.sweep.points}) > 1
        if has_several_budgets or not turns:
            yield self._advice
        for turn in turns:
            width = turn["network_width"]
            waits = "at every width measured, it waits mostly for the CPUs' emulators"
            if width:
                waits = f"from width {width} on, it waits mostly for the device that trains"
            yield f"With {Point(turn['num_envs'], turn['cpus'])}, {waits}."

    def _table(self) -> Table:
        has_widths = any(point.network_width for point in self.sweep.points)
        rows = []
        for point in self.sweep.points:
            verdict = verdict_of(self._findings(point))
            row = {
                "envs": point.num_envs,
                "CPUs": point.cpus,
                "cores": figure(point.cores, "d"),
                "width": figure(point.network_width, "d"),
                "steps/s": figure(point.steps_per_second),
                "std%": figure(point.std_percent),
                "runs": len(point.folders),
                "in the network": figure(point.network_share, ".0%"),
                "status": point.status if verdict == Verdict.PASS else verdict,
            }
            if not has_widths:
                del row["width"]
            rows.append(row)
        head = list(rows[0]) if rows else []
        return Table([head, *(list(row.values()) for row in rows)], left=0)


def _chart_of_widths(points: list[Point]) -> Chart:
    lines = []
    for (envs, cpus), line_points in grouped(points, lambda point: point.place[:2]).items():
        widths = [point.network_width or 0 for point in line_points]
        shares = [point.network_share or 0 for point in line_points]
        lines.append(Line(f"{envs} envs, {cpus} CPUs", widths, shares))
    title = "Time in the network"
    return Chart(title, "ResNet width", "share of the time", lines, in_percent=True, doubling=True)


def _rate(point: Point) -> float:
    return point.steps_per_second or 0
