"""What a run logs as it goes: its iterations, its games and its running totals."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Annotated, Any

from ppo_atari.errors import Refused
from ppo_atari.util.validation import stored_as, to_json

if TYPE_CHECKING:
    from torch import nn

PHASES = ("emulation", "inference", "transfer", "update", "communication", "other")
RECENT_GAMES = 20


@dataclass(frozen=True)
class Episode:
    """A whole game, over all its lives, with its unclipped score."""

    step: int
    env: int
    score: Annotated[float, stored_as("return")]
    length: int
    truncated: bool

    def as_json(self) -> dict[str, Any]:
        return dict(to_json(self))


@dataclass(frozen=True)
class Iteration:
    """One rollout and its update. Steps and games are those of all ranks."""

    iteration: int
    steps: int
    seconds: float
    warmup: bool
    phases: dict[str, float]
    total_steps: int
    cpu_seconds: float
    """Processor time of this process, over all its threads."""
    learning_rate: float
    losses: dict[str, float]
    episodes: list[Episode]
    recent_return: float | None
    """The mean score of the last 20 games, or of all while there are fewer."""
    device_seconds: float | None = None
    """For how long the accelerator had work, the gaps between its kernels included."""
    loss: float | None = None
    """The sum of the losses, each multiplied by its coefficient."""
    policy_lag: int = 0
    """How many updates the weights had between this iteration's rollout and its update."""
    learner_seconds: float | None = None
    """For how long the accelerator worked on an update that ran beside a rollout."""
    rank_phases: list[dict[str, float]] = field(default_factory=list)
    """The phases of each rank, if there are several ranks."""
    checkpoint_seconds: float = 0.0
    """The part of `seconds` that went to saving a checkpoint."""

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds

    def policy(self) -> "nn.Module":
        """Return a copy of the present network, on the CPU. Call this inside `on_iteration`."""
        copy_policy = vars(self).get("_copy_policy")
        if copy_policy is None:
            raise Refused(
                f"the weights of iteration {self.iteration} are gone: call policy() inside "
                "on_iteration, and keep what it returns"
            )
        return copy_policy()

    @contextmanager
    def lending(self, copy_policy: Callable[[], "nn.Module"]) -> Iterator[None]:
        """Make `policy` work inside this context. Afterwards the iteration is plain data again."""
        vars(self)["_copy_policy"] = copy_policy
        try:
            yield
        finally:
            del vars(self)["_copy_policy"]

    def as_json(self) -> dict[str, Any]:
        """Return the line of iterations.jsonl. The games have a log of their own."""
        values = {declared.name: getattr(self, declared.name) for declared in fields(self)}
        del values["episodes"]
        del values["losses"]
        return values | self.losses


@dataclass
class RunCounters:
    """A run's running totals, which a checkpoint stores."""

    iterations: int = 0
    steps: int = 0
    seconds: float = 0.0
    rates: int = 0
    measured_steps: int = 0
    measured_seconds: float = 0.0
    restarts: int = 0
    recent_scores: list[float] = field(default_factory=list)
    target_steps: int | None = None
    target_seconds: float | None = None

    @property
    def steps_per_second(self) -> float | None:
        return self.measured_steps / self.measured_seconds if self.rates else None

    @property
    def recent_return(self) -> float | None:
        return statistics.fmean(self.recent_scores) if self.recent_scores else None

    @property
    def has_ended_at_its_target(self) -> bool:
        """Whether the run has reached its target score, and has the rate that it needs to end."""
        return self.target_steps is not None and self.rates > 0

    def add(self, steps: int, seconds: float, warmup: bool, episodes: list[Episode]) -> None:
        self.iterations += 1
        self.steps += steps
        self.seconds += seconds
        if not warmup:
            self.add_rate(steps, seconds)
        scores = self.recent_scores + [episode.score for episode in episodes]
        self.recent_scores = scores[-RECENT_GAMES:]

    def add_rate(self, steps: int, seconds: float) -> None:
        self.rates += 1
        self.measured_steps += steps
        self.measured_seconds += seconds

    def note_target(self, target: float) -> None:
        """Note the steps and the time at which the recent games first reach the target score."""
        if self.target_steps is not None or len(self.recent_scores) != RECENT_GAMES:
            return
        if statistics.fmean(self.recent_scores) >= target:
            self.target_steps = self.steps
            self.target_seconds = self.seconds
