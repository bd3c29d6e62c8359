"""sweep.json: the rate across a grid of env counts and CPU budgets."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from ppo_atari.results.records import SCHEMA
from ppo_atari.util.records import to_json
from ppo_atari.util.text import counted

GOOD_ENOUGH = 0.95


@dataclass
class Point:
    num_envs: int
    cpus: int
    status: Literal["waiting", "ok", "failed"] = "waiting"
    steps_per_second: float | None = None
    std_percent: float | None = None
    error: str | None = None
    folder: str | None = None
    network_width: int | None = None
    """None where the sweep is not over widths."""
    network_share: float | None = None
    """The share of the time in which the device ran the network."""

    def __str__(self) -> str:
        width = f" at width {self.network_width}" if self.network_width else ""
        return f"{counted(self.num_envs, 'env')} on {counted(self.cpus, 'CPU')}{width}"


@dataclass(frozen=True)
class TurningPoint:
    num_envs: int
    cpus: int
    network_width: int | None
    """The least at which the network takes most of the time. None if the emulators always do."""


@dataclass(frozen=True)
class Sweep:
    flags: list[str]
    points: list[Point]
    sized_minibatches: bool = False
    """Whether PPO's minibatches have the default size, and not the unstated count, if `flags`
    name neither. A sweep is continued as it began."""

    @property
    def by_place(self) -> dict[tuple[int, int, int], Point]:
        return {(x.num_envs, x.cpus, x.network_width or 0): x for x in self.points}

    @property
    def measured(self) -> list[Point]:
        return [point for point in self.points if point.status == "ok"]

    @property
    def best(self) -> Point | None:
        return max(self.measured, key=_rate, default=None)

    @property
    def turning_points(self) -> list[TurningPoint]:
        """One for each env count and budget that was measured over widths."""
        found: dict[tuple[int, int], list[Point]] = defaultdict(list)
        for point in self.measured:
            if point.network_width:
                found[point.num_envs, point.cpus].append(point)
        return [
            TurningPoint(
                *place,
                min(
                    (x.network_width or 0 for x in line if (x.network_share or 0) > 0.5),
                    default=None,
                ),
            )
            for place, line in found.items()
        ]

    @property
    def smallest_budget(self) -> Point | None:
        """The best point of the smallest budget that comes within 5% of the best rate."""
        if (best := self.best) is None:
            return None
        close = [
            point
            for point in self.measured
            if _rate(point) >= GOOD_ENOUGH * _rate(best)
            and point.network_width == best.network_width
        ]
        return min(close, key=lambda point: (point.cpus, -_rate(point)))

    def as_json(self) -> dict[str, Any]:
        named = {
            "best": self.best,
            "smallest_budget": self.smallest_budget,
            "turning_points": self.turning_points,
        }
        return {"schema": SCHEMA, **to_json(self), **to_json(named)}


def _rate(point: Point) -> float:
    return point.steps_per_second or 0
