"""sweep.json: the rate across a grid of env counts and CPU budgets."""

from dataclasses import dataclass, field
from typing import Literal

from ppo_atari.util.text import counted


@dataclass
class Point:
    """One combination of an env count, a CPU budget and a width, and what was measured there."""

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
    cores: int | None = None
    """How many physical cores its CPUs belonged to."""
    repeats: list[str] = field(default_factory=list)
    """The folders of its runs after the first."""

    @property
    def place(self) -> tuple[int, int, int]:
        """Its coordinates in the grid: envs, CPUs and width."""
        return self.num_envs, self.cpus, self.network_width or 0

    @property
    def folders(self) -> list[str]:
        """The folders of the runs that succeeded."""
        if self.folder and self.status == "ok":
            return [self.folder, *self.repeats]
        return []

    @property
    def budget(self) -> str:
        cpus = counted(self.cpus, "CPU")
        if self.cores:
            return f"{cpus} ({counted(self.cores, 'core')})"
        return cpus

    def keep_only(self, folders: list[str]) -> None:
        """Make these the point's runs. With none, it waits to be measured."""
        if folders and folders == self.folders:
            return
        self.status = "ok" if folders else "waiting"
        self.error = None
        self.steps_per_second = None
        self.folder = folders[0] if folders else None
        self.repeats = folders[1:]

    def __str__(self) -> str:
        width = f" at width {self.network_width}" if self.network_width else ""
        return f"{counted(self.num_envs, 'env')} on {self.budget}{width}"


@dataclass(frozen=True)
class Sweep:
    flags: list[str]
    points: list[Point]
    sized_minibatches: bool = False
    """Whether PPO's minibatches have the default size where `flags` give neither their size nor
    their count. Older sweeps had the default count, and a sweep is continued as it began."""
    repeat: int = 1

    @property
    def is_unfinished(self) -> bool:
        return any(
            point.status != "failed" and len(point.folders) < self.repeat for point in self.points
        )
