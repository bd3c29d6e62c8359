"""A run's parts: the set-up, the findings and the ending of each process that worked on it.

A part is one life of the process, from a start or a resume to its end. It holds plain facts about
that process, which no other changes. results/segments.py puts them together when they are read.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ppo_atari.results.facts import CONDITIONS, Exemption, Facts, read_facts, select
from ppo_atari.results.iterations import RunCounters
from ppo_atari.results.records import Outcome


@dataclass(kw_only=True)
class Part(Outcome):
    """A line of parts.jsonl. A later line with the same number replaces it."""

    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    copied_from: str | None = None
    """The id of another run, if the part went on from a copy of that run's checkpoint."""
    number: int = 0
    after_iteration: int = 0
    trains: bool = True
    """False if nothing was left but to finish the run."""
    counters: RunCounters = field(default_factory=RunCounters)
    """The totals of the whole run, except that the rates are only those of this part's segment."""
    given: dict[str, Any] | None = None
    """The flags of its command that decide what is learned. None if it resumed a checkpoint."""
    starts_a_segment: bool | None = None
    """Whether its conditions differ from those of the last part that trained."""

    @property
    def conditions(self) -> Facts:
        """What its rates were measured on. Rates are averaged only where these do not differ."""
        return read_facts(select(*CONDITIONS, unless=Exemption.READ_LATE), self, self.config)

    @property
    def went_wrong(self) -> bool:
        """Whether its weights cannot be trusted."""
        return self.diverged or bool(self.self_check and not self.self_check.passed)

    @property
    def has_trained(self) -> bool:
        return self.counters.iterations > self.after_iteration

    @property
    def is_in_effect(self) -> bool:
        """Whether the part counts towards the run's length, labels and verdict.

        A part that starts the run always counts. One that resumes it counts once it has trained an
        iteration, so a resume that fails at its start leaves the run as it was. One that had
        nothing left to train counts once it has finished the run, or found the weights to be bad.
        """
        if self.number == 0 or self.after_iteration == 0:
            return True
        if self.trains:
            return self.has_trained
        return self.status == "ok" or self.went_wrong


def in_effect(parts: Sequence[Part]) -> list[Part]:
    """Return the parts that make up the run."""
    return [part for part in parts if part.is_in_effect]


def outcome_of(record: Outcome) -> dict[str, Any]:
    """Return, by name, the fields that a part and a result have in common."""
    return {declared.name: getattr(record, declared.name) for declared in fields(Outcome)}
