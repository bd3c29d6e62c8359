"""Reading the output folder of one training process."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Annotated, TypeVar

from ppo_atari.errors import Refused
from ppo_atari.results.records import ITERATIONS_FILE, RESULT_FILE, SCHEMA, StoredResult
from ppo_atari.util.reading import read_json_lines, read_record, whole_lines
from ppo_atari.util.validation import Range, parsed, stored_as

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
    rank_phases: list[dict[str, float]] = field(default_factory=list)
    checkpoint_seconds: float = 0.0

    @property
    def rate(self) -> float:
        return self.steps / self.seconds


@dataclass(slots=True)
class LoggedGame:
    step: float
    score: Annotated[float, stored_as("return")]
    truncated: bool = False


def read_result(folder: Path) -> StoredResult:
    return read_record(folder / RESULT_FILE, StoredResult, SCHEMA)


def read_iterations(folder: Path, last: int | None = None) -> list[LoggedIteration]:
    """Return the logged iterations. With `last`, what a crash left after that one is not read."""
    path = folder / ITERATIONS_FILE
    count = None if last is None else whole_lines(path, "iteration", last).records
    iterations: list[LoggedIteration] = []
    for logged in islice(read_log(path, LoggedIteration), count):
        if iterations and logged.iteration <= iterations[-1].iteration:
            raise Refused(
                f"{path} is damaged: iteration {logged.iteration} follows iteration "
                f"{iterations[-1].iteration}, as if two processes had written to it"
            )
        iterations.append(logged)
    return iterations


def read_log(path: Path, record: type[T]) -> Iterator[T]:
    """Yield each line of a log as a record."""
    if not path.exists():  # A run that was killed as it began may have no log yet.
        return
    for where, line in read_json_lines(path):
        yield parsed(line, record, where)
