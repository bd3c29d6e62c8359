"""A run's parts, and result.json as a view of them.

A part is one life of the process, from a start or a resume to its end. A process changes only its
own part, so a resume cannot erase what an earlier one found.
"""

import itertools
import math
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from ppo_atari.results.output_folder import LoggedIteration, read_log, read_result
from ppo_atari.results.records import (
    ITERATIONS_FILE,
    PARTS_FILE,
    RESULT_FILE,
    Contention,
    EarlierRates,
    GpuHealth,
    Outcome,
    RunCounters,
    SelfCheckOutcome,
    StoredResult,
    Target,
    merged_checks,
)

_SPEED_FLAGS = ("engine", "torch_deterministic", "compile", "cudagraphs", "env_pools")


@dataclass(kw_only=True)
class Part(Outcome):
    """A line of parts.jsonl. A later line with the same number replaces it."""

    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    number: int = 0
    after_iteration: int = 0
    trains: bool = True
    """False if nothing was left but to finish the run."""
    counters: RunCounters = field(default_factory=RunCounters)
    """The whole run's."""
    given: dict[str, Any] | None = None
    """The flags by which its command chose what is learned. None if a checkpoint chose."""
    variables: dict[str, str | None] = field(default_factory=dict)
    """Those of the workload's `env:`. None stands for a value that may be a secret."""

    @property
    def conditions(self) -> dict[str, Any]:
        """Rates are pooled only where these are equal."""
        return {
            **{name: self.config.get(name) for name in _SPEED_FLAGS},
            "device": self.resources.device,
            "cpu_budget": self.resources.cpu_budget,
            "hostname": self.machine.hostname,
            "cpu": self.machine.cpu,
            "accelerator": self.machine.accelerator,
            "versions": self.versions,
        }

    @property
    def went_wrong(self) -> bool:
        return self.diverged or bool(self.self_check and not self.self_check.passed)


def read_parts(folder: Path) -> list[Part]:
    latest = {part.number: part for part in read_log(folder / PARTS_FILE, Part)}
    return [latest[number] for number in sorted(latest)] or _from_before_parts(folder)


def _from_before_parts(folder: Path) -> list[Part]:
    """Earlier releases kept only result.json, which stands for one part. A crash can empty it."""
    if not ((folder / RESULT_FILE).exists() and (folder / RESULT_FILE).stat().st_size):
        return []
    stored = read_result(folder)
    after = stored.earlier_rates[-1].last_iteration if stored.earlier_rates else 0
    counters = RunCounters(steps=stored.steps, seconds=stored.seconds)
    return [Part(**_outcome_in(stored), after_iteration=after, counters=counters)]


class Stretch(NamedTuple):
    """Parts that follow each other under the same conditions, so that their rates are pooled."""

    result: StoredResult
    variables: dict[str, str | None] | None
    after_iteration: int
    last_iteration: float


def read_stretches(folder: Path) -> list[Stretch]:
    if not ((folder / PARTS_FILE).exists() and (parts := read_parts(folder))):
        stored = read_result(folder)
        return [Stretch(stored, None, _last_set_aside(stored), math.inf)]
    groups = [parts[:1]]
    for part in parts[1:]:
        if part.trains and part.conditions != groups[-1][0].conditions:
            groups.append([])
        groups[-1].append(part)
    starts = [_last_set_aside(_last_that_trained(own)) for own in groups]
    ends = [min(starts[at + 1 :], default=math.inf) for at in range(len(groups))]
    return [
        Stretch(result_of(own), _last_that_trained(own).variables, start, end)
        for own, start, end in zip(groups, starts, ends, strict=True)
    ]


def carry_on(part: Part, earlier: Sequence[Part], folder: Path) -> None:
    """Gives a new part what it takes over. Its counters are those of the checkpoint.

    A rate keeps the conditions that it was measured under. So the logged rates go on counting only
    under the same ones, and are otherwise set aside with their own labels.
    """
    counters, previous = part.counters, _last_that_trained(earlier) if earlier else None
    set_aside = previous.earlier_rates if previous else []
    part.earlier_rates = [one for one in set_aside if one.last_iteration <= counters.iterations]
    if previous:
        part.run, part.number = previous.run, earlier[-1].number + 1
    if not part.trains:
        return
    before = previous.conditions if previous else {}
    if len(part.earlier_rates) < len(set_aside):  # The checkpoint is older than those.
        before = set_aside[len(part.earlier_rates)].conditions
    measured = _measured(folder, _last_set_aside(part), counters.iterations)
    steps, seconds = sum(x.steps for x in measured), sum(x.seconds for x in measured)
    if measured and before != part.conditions:
        rates = EarlierRates(counters.iterations, len(measured), steps / seconds, before)
        part.earlier_rates.append(rates)
        measured, steps, seconds = [], 0, 0.0
    counters.rates = len(measured)
    counters.measured_steps, counters.measured_seconds = steps, seconds


def _measured(folder: Path, after: int, last: int) -> list[LoggedIteration]:
    """What a crash left after the checkpoint's last line is not read."""
    found = []
    for logged in read_log(folder / ITERATIONS_FILE, LoggedIteration) if last else ():
        if after < logged.iteration <= last and not logged.warmup:
            found.append(logged)
        if logged.iteration >= last:
            break
    return found


def result_of(parts: Sequence[Part]) -> StoredResult:
    """The labels are those of the rates, the ending is the last, and each finding is the worst."""
    last, labelled = parts[-1], _last_that_trained(parts)
    counters, target = last.counters, labelled.config.get("target_return")
    pooled = [
        part
        for part in parts
        if part.after_iteration >= _last_set_aside(labelled)
        and part.conditions == labelled.conditions
    ]
    reached = counters.target_steps is not None, counters.target_steps, counters.target_seconds
    return replace(
        StoredResult(**_outcome_in(labelled)),
        started_at=parts[0].started_at,
        status=last.status,
        error=last.error,
        diverged=any(part.diverged for part in parts),
        steps=counters.steps,
        seconds=counters.seconds,
        rates=counters.rates,
        steps_per_second=counters.steps_per_second,
        recent_return=counters.recent_return,
        target=None if target is None else Target(target, *reached),
        limit=next((part.limit for part in reversed(pooled) if part.limit), None),
        energy=next((part.energy for part in reversed(pooled) if part.energy), None),
        contention=_worst_contention([part.contention for part in pooled if part.contention]),
        self_check=_all_checks(parts, labelled),
        gpus=_worst_health(parts, labelled),
    )


def _outcome_in(record: Outcome) -> dict[str, Any]:
    return {one.name: getattr(record, one.name) for one in fields(Outcome)}


def _last_that_trained(parts: Sequence[Part]) -> Part:
    return next((part for part in reversed(parts) if part.trains), parts[-1])


def _last_set_aside(part: Outcome) -> int:
    return part.earlier_rates[-1].last_iteration if part.earlier_rates else 0


def _worst_contention(found: Sequence[Contention]) -> Contention | None:
    worst = {
        one.name: max(getattr(x, one.name) for x in found) for one in fields(Contention) if found
    }
    return Contention(**worst) if found else None


def _all_checks(parts: Sequence[Part], labelled: Part) -> SelfCheckOutcome | None:
    """A check after an earlier part's training says nothing of what was trained since."""
    checks = [(part.number, part.self_check) for part in parts if part.self_check]
    moments = (x for number, check in checks if number >= labelled.number for x in check.checked)
    return merged_checks([check for _, check in checks], [*dict.fromkeys(moments)] or ["before"])


def _worst_health(parts: Sequence[Part], labelled: Part) -> list[GpuHealth]:
    """The GPUs of the rates, and then any other that had a fault while it trained this run."""
    by_uuid: dict[str, list[GpuHealth]] = {gpu.uuid: [] for gpu in labelled.gpus}
    own = set(by_uuid)
    for gpu in itertools.chain.from_iterable(part.gpus for part in parts):
        by_uuid.setdefault(gpu.uuid, []).append(gpu)
    gpus = [
        replace(
            max(reversed(lives), key=lambda life: (life.throttled, len(life.faults))),
            corrected_ecc_errors=_total(life.corrected_ecc_errors for life in lives),
            uncorrected_ecc_errors=_total(life.uncorrected_ecc_errors for life in lives),
        )
        for lives in by_uuid.values()
    ]
    return [gpu for gpu in gpus if gpu.uuid in own or gpu.throttled or gpu.faults]


def _total(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
