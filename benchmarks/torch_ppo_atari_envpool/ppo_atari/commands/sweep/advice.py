"""What a sweep's points show: how many CPUs are enough, or that they cannot tell."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from ppo_atari.measurements import explanation
from ppo_atari.measurements.findings import POLICY, Verdict, findings_of_run, worst
from ppo_atari.measurements.loading import load_run
from ppo_atari.measurements.milabench_log import columns_of
from ppo_atari.measurements.rows import IDENTITIES, Measurement, Unlike, grouped, pool
from ppo_atari.output.document import Block, Chart, Charts, Document, Facts, Line, Note, Table, Text
from ppo_atari.results.records import SCHEMA, SWEEP_FILE
from ppo_atari.results.sweep import Point, Sweep
from ppo_atari.util.files import read_record
from ppo_atari.util.records import to_json
from ppo_atari.util.text import counted, figure

GOOD_ENOUGH = 0.95
NOISE_BETWEEN_RUNS = 0.03  # Assumed until repeats measure it. One run's rates cannot show it.
_ASSUMED_FREEDOM = 2  # The weight of that assumption beside the repeats.
_SURE = NormalDist().inv_cdf(0.975)


def stored_document(folder: Path) -> Document:
    return Reading(read_record(folder / SWEEP_FILE, Sweep, SCHEMA), folder).document()


def rows_of(point: Point, folder: Path) -> list[Measurement]:
    """A point whose folders are gone has only the figures in sweep.json."""
    return [row for x in point.folders if (folder / x).is_dir() for row in load_run(folder / x)]


class Reading:
    def __init__(self, sweep: Sweep, folder: Path) -> None:
        self._folder = folder
        rows = {point.place: rows_of(point, folder) for point in sweep.points}
        self._rows = [row for own in rows.values() for row in own]
        self._findings = {place: findings_of_run(own) for place, own in rows.items() if own}
        self._pooled = {
            place: pool(own, across=IDENTITIES - {"workload", "engine"})
            for place, own in rows.items()
        }
        self.sweep = replace(sweep, points=[self._refreshed(point) for point in sweep.points])
        self.measured = [point for point in self.sweep.points if point.steps_per_second]
        self.best = max(self.measured, key=_rate, default=None)
        self.outcome, self.enough, self._advice = self._advise()

    def _refreshed(self, point: Point) -> Point:
        if not (pooled := self._pooled[point.place]).rows:
            return point
        in_the_network = sum(pooled.shares.get(phase, 0) for phase in ("inference", "update"))
        return replace(
            point,
            steps_per_second=pooled.rate,
            std_percent=columns_of([row.for_milabench for row in pooled.rows]).std_percent,
            network_share=explanation.device_busy(pooled) or in_the_network,
        )

    def _advise(self) -> tuple[str, Point | None, str]:
        """A budget is named only if it is near the best, and every smaller one surely is not."""
        if not (best := self.best):
            return "can't tell", None, "No point was measured."
        rivals = [x for x in self.measured if x.network_width == best.network_width]
        budgets = [
            max(own, key=_rate) for _, own in sorted(grouped(rivals, lambda x: x.cpus).items())
        ]
        enough = next(point for point in budgets if _rate(point) >= GOOD_ENOUGH * _rate(best))
        least = next(point for point in budgets if not self._is_surely_short(point, best))
        if reason := self._doubt(rivals, budgets):
            return "can't tell", None, f"It cannot tell how many CPUs are enough: {reason}."
        if least is not enough:
            span = f"whether {least.budget} or {enough.budget} are needed"
            return (
                "can't tell",
                None,
                f"It cannot tell {span}: add --repeat {self.sweep.repeat + 2}.",
            )
        if enough is budgets[-1]:
            text = f"The rate is still rising at {enough.budget}, the most that were tried"
            return "still rising", None, f"{text}: more would help."
        text = f"The smallest budget within 5% of the best rate is {enough.budget}"
        return (
            "enough",
            enough,
            f"{text}: {_rate(enough):,.1f} steps/s with {counted(enough.num_envs, 'env')}.",
        )

    def _doubt(self, rivals: list[Point], budgets: list[Point]) -> str | None:
        try:
            pool(self._rows, across=IDENTITIES - {"host", "hardware", "software"})
        except Unlike as unlike:
            return f"its points are not of one machine, as {unlike}"
        if any(worst(self._findings.get(x.place, ()))[0] != Verdict.PASS for x in rivals):
            return "some points are not sound"
        if self.sweep.is_unfinished:
            return "some points are still waiting"
        tried = {x.cpus for x in self.sweep.points if x.network_width == rivals[0].network_width}
        if lost := tried - {point.cpus for point in budgets}:
            return f"every point with {counted(min(lost), 'CPU')} failed"
        return None if budgets[1:] else "only one budget was measured"

    def _is_surely_short(self, point: Point, best: Point) -> bool:
        error = math.hypot(self._error(point), self._error(best))
        return _rate(point) * math.exp(min(_SURE * error, 100)) < GOOD_ENOUGH * _rate(best)

    def _error(self, point: Point) -> float:
        """The noise between runs is taken to be the same at every point."""
        repeated = (x for x in self._pooled.values() if x.rates_of_repeats[1:])
        squares = [NOISE_BETWEEN_RUNS**2] * _ASSUMED_FREEDOM
        for pooled in repeated:
            count = len(pooled.rates_of_repeats)
            squares += [pooled.error.relative**2 * count] * (count - 1)
        own = self._pooled[point.place]
        within = own.error.relative if len(own.rows) == 1 else 0
        return max(within, math.sqrt(fmean(squares) / max(1, len(own.rows))))

    def _turning_points(self) -> list[dict[str, Any]]:
        """For each env count and budget, the least width at which the network takes most time."""
        lines = grouped((x for x in self.measured if x.network_width), lambda x: x.place[:2])
        return [
            {
                "num_envs": envs,
                "cpus": cpus,
                "network_width": min(
                    (x.place[2] for x in own if (x.network_share or 0) > 0.5), default=None
                ),
            }
            for (envs, cpus), own in lines.items()
        ]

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
            for one in self._findings.get(point.place, ()):
                blocks.append(
                    Note(f"Warning, {point}: {one.message}.", POLICY[one.kind].replace("pass", ""))
                )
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
                worst(self._findings.get(x.place, ()))[0].replace("pass", x.status),
            ]
            for x in self.sweep.points
        ]
        has_widths = any(point.network_width for point in self.sweep.points)
        return Table([row if has_widths else row[:3] + row[4:] for row in [head, *rows]], left=0)


def _rate(point: Point) -> float:
    return point.steps_per_second or 0
