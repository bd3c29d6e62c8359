"""Reading the output folder of one training process."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, TypeVar

from ppo_atari.results.records import (
    EPISODES_FILE,
    ITERATIONS_FILE,
    RESULT_FILE,
    SCHEMA,
    StoredResult,
)
from ppo_atari.util.files import read_json_lines, read_record
from ppo_atari.util.records import Range, parsed, stored_as

T = TypeVar("T")


@dataclass(slots=True)
class LoggedIteration:
    """What readers need of a line of iterations.jsonl."""

    steps: Annotated[int, Range(1, 10**15)]
    seconds: Annotated[float, Range(1e-9, 1e100)]
    warmup: bool
    iteration: int = 0
    phases: dict[str, float] = field(default_factory=dict)
    cpu_seconds: float | None = None
    device_seconds: float | None = None
    learner_seconds: float | None = None

    @property
    def rate(self) -> float:
        return self.steps / self.seconds


@dataclass(slots=True)
class LoggedGame:
    step: float
    score: Annotated[float, stored_as("return")]


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    result: StoredResult
    iterations: list[LoggedIteration]

    @cached_property
    def games(self) -> list[LoggedGame]:
        """Read when first asked for: they are most of a folder's lines."""
        return list(read_log(self.path / EPISODES_FILE, LoggedGame))

    @cached_property
    def measured(self) -> list[LoggedIteration]:
        """Under the conditions that the result names."""
        return list(filter(self._counts, self.iterations))

    @property
    def measured_at(self) -> list[float]:
        """The seconds of training at the end of each measured iteration."""
        ends = itertools.accumulate(iteration.seconds for iteration in self.iterations)
        return [end for end, one in zip(ends, self.iterations, strict=True) if self._counts(one)]

    def _counts(self, iteration: LoggedIteration) -> bool:
        earlier = self.result.earlier_rates
        return not iteration.warmup and not (
            earlier and iteration.iteration <= earlier[-1].last_iteration
        )


def read_output_folder(folder: Path) -> OutputFolder:
    return OutputFolder(
        folder, read_result(folder), list(read_log(folder / ITERATIONS_FILE, LoggedIteration))
    )


def read_result(folder: Path) -> StoredResult:
    return read_record(folder / RESULT_FILE, StoredResult, SCHEMA)


def read_log(path: Path, record: type[T]) -> Iterator[T]:
    """A run that was killed as it began may have no log yet."""
    lines = read_json_lines(path) if path.exists() else ()
    return (parsed(line, record, where) for where, line in lines)
