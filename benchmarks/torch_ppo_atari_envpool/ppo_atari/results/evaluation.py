"""The outcome of an evaluation."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from ppo_atari.results.human_scores import human_normalised
from ppo_atari.results.records import SCHEMA


@dataclass(frozen=True)
class Evaluation:
    env_id: str
    returns: list[float]
    """The unclipped score of each game."""
    lengths: list[int]
    truncated: int
    """How many of the games were cut short by the time limit."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The game's protocol, its time limit, and how the actions were chosen."""
    file: str | None = None
    steps: int | None = None
    """How many steps the weights in `file` were trained for, if the file says."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.returns)

    def as_json(self) -> dict[str, Any]:
        cut_at = self.settings.get("max_episode_steps") if self.truncated else None
        return {
            "schema": SCHEMA,
            "mean": self.mean,
            "std": self.std,
            "count": len(self.returns),
            "human_normalised": human_normalised(self.env_id, self.mean, cut_at),
            **vars(self),
        }
