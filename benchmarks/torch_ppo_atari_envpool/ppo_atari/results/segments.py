"""A run as its parts make it: which rates belong together, and the content of result.json.

A segment is made of consecutive parts that ran under the same conditions. Its rates are averaged.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

from ppo_atari.results import older_runs
from ppo_atari.results.output_folder import LoggedIteration, read_iterations, read_log
from ppo_atari.results.parts import Part, in_effect, outcome_of
from ppo_atari.results.records import (
    PARTS_FILE,
    Contention,
    EarlierRates,
    GpuHealth,
    SelfCheckOutcome,
    StoredResult,
    Target,
    merged_checks,
)


class Segment(NamedTuple):
    result: StoredResult
    """Its labels and findings are those of its own parts."""
    iterations: list[LoggedIteration]
    """The measured iterations, without the warm-up."""


def read_parts(folder: Path) -> list[Part]:
    """Return every part that the folder holds, in order, whether or not it is in effect."""
    latest = {part.number: part for part in read_log(folder / PARTS_FILE, Part)}
    return older_runs.completed_parts([latest[number] for number in sorted(latest)], folder)


def read_segments(folder: Path) -> list[Segment]:
    """Return a folder's segments, oldest first. The last has the run's rate and its ending."""
    parts = in_effect(read_parts(folder)) if (folder / PARTS_FILE).exists() else []
    if not parts:
        return [Segment(*older_runs.read_lone_result(folder))]
    return split_into_segments(parts, read_iterations(folder))


def split_into_segments(parts: Sequence[Part], logged: Sequence[LoggedIteration]) -> list[Segment]:
    """Group these parts, and give each group its iterations and the rates that came before it."""
    groups = _grouped_by_conditions(parts)
    starts = [min(part.after_iteration for part in group) for group in groups]
    # A segment ends at the earliest start of any later one, because a resume goes back to its
    # checkpoint and replaces all that was logged after it.
    ends: list[float] = [min(starts[index + 1 :]) for index in range(len(groups) - 1)]
    # A part that is still running may have logged more iterations than its counters say.
    ends.append(math.inf if parts[-1].status == "running" else parts[-1].counters.iterations)

    measured = [line for line in logged if not line.warmup]
    numbers = [line.iteration for line in measured]
    # The first part may stand for an old result.json, whose own earlier parts are not stored.
    inherited = parts[0].earlier_rates
    earlier_rates = [rates for rates in inherited if rates.last_iteration <= min(starts)]
    lengths: set[int] = set()
    segments = []
    for group, start, end in zip(groups, starts, ends, strict=True):
        iterations = measured[bisect_right(numbers, start) : bisect_right(numbers, end)]
        lengths |= lengths_of(group)
        last_trained = _last_that_trains(group)
        result = result_of(group, earlier_rates)
        result.earlier_lengths = _shorter_lengths(lengths, last_trained)
        segments.append(Segment(result, iterations))
        if iterations and group is not groups[-1]:
            earlier_rates.append(_as_earlier_rates(iterations, int(end), last_trained))
    return segments


def result_of(parts: Sequence[Part], earlier_rates: Sequence[EarlierRates] = ()) -> StoredResult:
    """Return the result of these parts: the last one's ending, and the worst of their findings.

    The flags, the machine and the other labels come from the last part that trained, because the
    rate was measured there.
    """
    last = parts[-1]
    counters = last.counters
    last_trained = _last_that_trains(parts)
    result = replace(
        StoredResult(**outcome_of(last_trained)),
        started_at=parts[0].started_at,
        status=last.status,
        error=last.error,
        diverged=any(part.diverged for part in parts),
        steps=counters.steps,
        seconds=counters.seconds,
        rates=counters.rates,
        steps_per_second=counters.steps_per_second,
        recent_return=counters.recent_return,
        earlier_rates=list(earlier_rates),
        earlier_lengths=_shorter_lengths(lengths_of(parts), last_trained),
        self_check=_all_checks(parts, last_trained),
        gpus=_worst_health(parts, last_trained),
    )
    score = last_trained.config.get("target_return")
    if score is not None:
        is_reached = counters.target_steps is not None
        result.target = Target(score, is_reached, counters.target_steps, counters.target_seconds)

    last_segment = _grouped_by_conditions(parts)[-1]
    for part in last_segment:
        result.limit = part.limit or result.limit
        result.energy = part.energy or result.energy
    result.contention = _worst_contention(last_segment)
    return result


def lengths_of(parts: Sequence[Part]) -> set[int]:
    """Return the lengths, in steps, that the run has had under these parts."""
    lengths = set()
    for part in parts:
        lengths.update(part.earlier_lengths)
        if part.has_trained:
            lengths.add(_length_of(part))
    return lengths


def _length_of(part: Part) -> int:
    steps = part.config.get("total_timesteps")
    if isinstance(steps, int | float) and math.isfinite(steps):
        return int(steps)
    return 0  # The stored flags are damaged.


def _shorter_lengths(lengths: set[int], last_trained: Part) -> list[int]:
    return sorted(steps for steps in lengths if steps < _length_of(last_trained))


def _grouped_by_conditions(parts: Sequence[Part]) -> list[list[Part]]:
    groups = [[parts[0]]]
    for part in parts[1:]:
        if part.starts_a_segment:
            groups.append([])
        groups[-1].append(part)
    return groups


def _last_that_trains(parts: Sequence[Part]) -> Part:
    training = [part for part in parts if part.trains]
    return training[-1] if training else parts[-1]


def _as_earlier_rates(iterations: Sequence[LoggedIteration], end: int, part: Part) -> EarlierRates:
    steps = sum(line.steps for line in iterations)
    seconds = sum(line.seconds for line in iterations)
    conditions = {
        name: value for name, value in part.conditions.items() if name not in part.versions
    }
    conditions["versions"] = part.versions
    if part.edits:  # Before 0.3.0 a resume could change them.
        conditions["definitions"] = part.edits
    return EarlierRates(end, len(iterations), steps / seconds, conditions)


def _worst_contention(parts: Sequence[Part]) -> Contention | None:
    readings = [part.contention for part in parts if part.contention]
    if not readings:
        return None
    worst = {}
    for field in fields(Contention):
        worst[field.name] = max(getattr(reading, field.name) for reading in readings)
    return Contention(**worst)


def _all_checks(parts: Sequence[Part], last_trained: Part) -> SelfCheckOutcome | None:
    checks = []
    moments: list[str] = []
    for part in parts:
        if part.self_check is None:
            continue
        checks.append(part.self_check)
        # A check after an earlier part's training says nothing of what was trained since.
        if part.number >= last_trained.number:
            moments += [moment for moment in part.self_check.checked if moment not in moments]
    return merged_checks(checks, moments or ["before"])


def _worst_health(parts: Sequence[Part], last_trained: Part) -> list[GpuHealth]:
    """Return each GPU's worst reading. A GPU of earlier parts is kept only if it had a fault."""
    current_uuids = [gpu.uuid for gpu in last_trained.gpus]
    readings_by_uuid: dict[str, list[GpuHealth]] = {uuid: [] for uuid in current_uuids}
    for part in parts:
        for gpu in part.gpus:
            readings_by_uuid.setdefault(gpu.uuid, []).append(gpu)

    gpus = []
    for uuid, readings in readings_by_uuid.items():
        # Of readings that are equally bad, the newest is kept.
        worst = max(reversed(readings), key=lambda gpu: (gpu.throttled, _count_faults(gpu)))
        worst = replace(
            worst,
            corrected_ecc_errors=_total(gpu.corrected_ecc_errors for gpu in readings),
            uncorrected_ecc_errors=_total(gpu.uncorrected_ecc_errors for gpu in readings),
            other_processes=max(readings, key=lambda gpu: gpu.other_processes or 0).other_processes,
        )
        if uuid in current_uuids or worst.throttled or _count_faults(worst):
            gpus.append(worst)
    return gpus


def _count_faults(gpu: GpuHealth) -> int:
    """Return how many kinds of memory fault a reading shows."""
    faults = (
        gpu.corrected_ecc_errors or gpu.uncorrected_ecc_errors,
        gpu.earlier_uncorrected_ecc_errors,
        gpu.row_remap_pending,
        gpu.row_remap_failed,
    )
    return sum(1 for fault in faults if fault)


def _total(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
