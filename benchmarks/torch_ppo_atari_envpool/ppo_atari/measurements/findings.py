"""What can be wrong with a measurement, and the one policy that turns findings into a verdict.

Findings are taken from each row before any pooling, so that a repeat cannot dilute one. Noise can
turn a fail into inconclusive, and never into a pass.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import pairwise
from statistics import fmean, median, median_low, pstdev

from ppo_atari.config.options import flag
from ppo_atari.errors import RunFailed
from ppo_atari.measurements import uncertainty
from ppo_atari.measurements.rows import (
    IDENTITIES,
    Measurement,
    Unlike,
    grouped,
    pool,
)
from ppo_atari.measurements.uncertainty import FEWEST_RATES
from ppo_atari.util.text import counted, figure


class Verdict(StrEnum):
    """From the best to the worst."""

    PASS = auto()
    INCONCLUSIVE = auto()
    FAIL = auto()


class Kind(StrEnum):
    SLOW = auto()
    UNSTABLE = auto()
    FAILED = auto()
    STALLED = auto()
    GPU_THROTTLED = auto()
    HARDWARE_ERROR = auto()
    MISSING_NODE = auto()
    MISSING_DEVICE = auto()
    SAME_GPU_TWICE = auto()
    OTHER_DEVICE = auto()
    OTHER_HARDWARE = auto()
    OTHER_SOFTWARE = auto()
    OTHER_WORKLOAD = auto()
    WITHIN_NOISE = auto()
    CONTENDED = auto()
    THROTTLED = auto()
    SHARED = auto()
    TOO_FEW_RATES = auto()
    INTERRUPTED = auto()
    STALE = auto()
    NO_YARDSTICK = auto()
    HEALTH_UNREAD = auto()
    DRIFT = auto()
    SLOW_SIBLING = auto()
    WORKLOAD_CHANGED = auto()


POLICY = {
    Kind(kind): verdict
    for verdict, kinds in {
        Verdict.FAIL: (
            "slow unstable failed stalled gpu_throttled hardware_error missing_node missing_device "
            "same_gpu_twice other_device other_hardware other_software other_workload"
        ),
        Verdict.INCONCLUSIVE: (
            "within_noise contended throttled shared too_few_rates interrupted stale no_yardstick "
            "health_unread"
        ),
        Verdict.PASS: "drift slow_sibling workload_changed",
    }.items()
    for kind in kinds.split()
}


def verdict_of(kinds: Iterable[Kind]) -> Verdict:
    return max(map(POLICY.__getitem__, kinds), key=list(Verdict).index, default=Verdict.PASS)


@dataclass(frozen=True)
class Finding:
    kind: Kind
    process: str
    message: str
    is_isolated: bool = False
    """Whether it is a disturbance of one run alone, which says nothing certain of the machine."""

    @property
    def verdict(self) -> Verdict:
        return Verdict.INCONCLUSIVE if self.is_isolated else POLICY[self.kind]


def worst(findings: Iterable[Finding]) -> tuple[Verdict, str]:
    """The verdict, and the first message that leads to it."""
    found = list(findings)
    verdicts = [finding.verdict for finding in found]
    verdict = max(verdicts, key=list(Verdict).index, default=Verdict.PASS)
    return verdict, next((one.message for one in found if one.verdict == verdict), "")


def refuse_a_failed_run(findings: Iterable[Finding]) -> None:
    """The gate of one run. It lets an inconclusive one through, such as a busy laptop's."""
    verdict, message = worst(findings)
    if verdict == Verdict.FAIL:
        raise RunFailed(f"the run fails: {message}")


NOTABLE_CHANGE = 0.05
STALL_FACTOR, STALL_SECONDS = 5, 5.0
UNSTABLE_DROP = 0.22  # Over five times what a real node's noise does to a quarter of a run.
DISTURBANCES = {Kind.STALLED, Kind.UNSTABLE}
BUSY_CPUS = (Kind.CONTENDED, Kind.THROTTLED, Kind.SHARED)

_Found = Iterator[tuple[Kind, str]]


def findings_of(row: Measurement) -> dict[Kind, str]:
    """Those that need no other row."""
    found = dict([*_about_the_ending(row), *_about_rates(row), *_about_cpus(row)])
    if any(kind in found for kind in BUSY_CPUS):  # Other work explains it.
        found.pop(Kind.UNSTABLE, None)
    for kind, texts in grouped(_about_gpus(row), lambda pair: pair[0]).items():
        found[kind] = "; ".join(text for _, text in texts)
    return found


def _about_the_ending(row: Measurement) -> _Found:
    if row.failure:
        kind = Kind.INTERRUPTED if row.ending == "interrupted" else Kind.FAILED
        yield kind, f"the process did not succeed ({row.failure})"
    elif row.is_last and row.result.target and not row.result.target.reached:
        yield Kind.FAILED, f"it missed its target: {row.result.target}"


def _about_rates(row: Measurement) -> _Found:
    seconds, rates = [one.seconds for one in row.iterations], row.rates
    typical = median_low(seconds or [0])
    if long := [x for x in seconds if x >= max(STALL_FACTOR * typical, typical + STALL_SECONDS)]:
        text = f"the process stalled in {counted(len(long), 'iteration')}: the longest took "
        yield Kind.STALLED, f"{text}{max(long):,.1f} s, against a median of {typical:,.2f} s"
    if len(rates) < FEWEST_RATES:
        if row.gives_rates and not row.failure:
            yield (
                Kind.TOO_FEW_RATES,
                f"too few rates: {len(rates)}, where {FEWEST_RATES} are needed",
            )
        return
    # --target-kl skips epochs, so its iterations differ by design.
    if not (row.flags and row.flags.target_kl) and (jump := _largest_jump(rates)):
        yield Kind.UNSTABLE, "the rate went at once from {:,.0f} to {:,.0f} steps/s".format(*jump)
        return
    early, late = rates[: len(rates) // 3], rates[-(len(rates) // 3) :]
    before, after = median(early), median(late)
    change = abs(after - before)
    if change > NOTABLE_CHANGE * before and change > pstdev(early) + pstdev(late):
        text = f"the rate drifted by {after / before - 1:+.0%}, from {before:,.0f} steps/s in the "
        yield Kind.DRIFT, f"{text}first third to {after:,.0f} in the last"


def _largest_jump(rates: Sequence[float]) -> tuple[float, float] | None:
    """Between the medians of two quarters of the run that follow each other, if it is too large."""
    quarter = max(3, len(rates) // 4)
    places = range(quarter, len(rates) - quarter + 1, max(1, quarter // 4))
    pairs = [(median(rates[at - quarter : at]), median(rates[at : at + quarter])) for at in places]
    pair = min(pairs, key=lambda pair: min(pair) / max(pair))
    swing = median(abs(a - b) for a, b in pairwise(rates))
    return pair if max(pair) - min(pair) > max(UNSTABLE_DROP * max(pair), 3 * swing) else None


def _about_cpus(row: Measurement) -> _Found:
    resources, load = row.result.resources, row.result.contention
    if resources.cpus_shared:
        yield Kind.SHARED, "there were more processes than CPUs, so they shared them"
    if load and load.contended:
        text = f"the CPUs were contended: other work took {load.cpus_used_by_others:.1f} of them"
        yield Kind.CONTENDED, f"{text}, against a budget of {resources.cpu_budget}"
    if load and load.throttled:
        text = f"the CPUs were throttled by a cgroup quota in {load.throttled_share:.0%}"
        yield Kind.THROTTLED, f"{text} of its periods"


def _about_gpus(row: Measurement) -> _Found:
    for gpu in row.result.gpus:
        if gpu.throttled:
            text = f"GPU {gpu.uuid} was throttled in {figure(gpu.throttled_share, '.0%')}"
            yield Kind.GPU_THROTTLED, f"{text} of the readings ({', '.join(gpu.throttle_reasons)})"
        for fault in gpu.faults:
            yield Kind.HARDWARE_ERROR, f"GPU {gpu.uuid} {fault}"
        if gpu.unread:
            yield (
                Kind.HEALTH_UNREAD,
                f"the health of GPU {gpu.uuid} could not be read: {gpu.unread}",
            )


# Findings between rows.


def unstable_repeats(rows: Sequence[Measurement]) -> str | None:
    """Of one GPU's runs that had their CPUs to themselves."""
    slowest, *others = sorted(row.steps / row.seconds / row.ranks for row in rows) or [0]
    if others and slowest < (1 - UNSTABLE_DROP) * median(others):
        return f"one of its runs gave {slowest:,.1f} steps/s, and the others {median(others):,.1f}"
    return None


def is_clean(found: Iterable[Kind]) -> bool:
    """Whether a row with these findings gives a rate that can be judged."""
    return not any(kind == Kind.FAILED or POLICY[kind] == Verdict.INCONCLUSIVE for kind in found)


def twins(rows: Iterable[Measurement]) -> Iterator[tuple[Measurement, str]]:
    """Siblings that were given one GPU between them."""
    with_uuids = (row for row in rows if row.uuid and row.is_last)
    for same in grouped(with_uuids, lambda row: (row.run, row.name, row.repeat, row.uuid)).values():
        if same[1:]:
            yield same[1], f"{' and '.join(row.process for row in same)} used GPU {same[0].uuid}"


def findings_of_run(rows: Sequence[Measurement]) -> list[Finding]:
    """Of one machine's rows for one workload. Of an earlier part only a fault counts."""
    own = {row: findings_of(row) for row in rows}
    current = [row for row in rows if row.is_last]
    disturbed_runs = {(row.run, row.repeat) for row in rows if own[row].keys() & DISTURBANCES}
    isolated = DISTURBANCES if len(disturbed_runs) == 1 else set()
    for together in grouped(current, lambda row: (row.run, row.repeat)).values():
        for row in together:
            own[row] |= _about_siblings(row, [x for x in together if x is not row and x.iterations])
    for repeats in grouped((x for x in current if is_clean(own[x])), lambda row: row.gpu).values():
        if text := unstable_repeats([row for row in repeats if row.iterations]):
            own[repeats[0]][Kind.UNSTABLE] = text
    for row, text in twins(current):
        own[row][Kind.SAME_GPU_TWICE] = text
    found = [
        Finding(
            kind, row.process, f"{row.process}: {text}" if current[1:] else text, kind in isolated
        )
        for row in rows
        for kind, text in own[row].items()
        if row.is_last or POLICY[kind] == Verdict.FAIL
    ]
    first = current[0]
    if text := _unequal_repeats(current):
        found.append(Finding(Kind.MISSING_DEVICE, first.process, text))
    try:
        pool(current, IDENTITIES - {"workload", "engine"})
    except Unlike as unlike:
        found.append(Finding(Kind.OTHER_WORKLOAD, first.process, str(unlike)))
    if changes := first.result.workload_changes:
        each = (f"{flag(x)} from {' to '.join(map(str, both))}" for x, both in changes.items())
        text = f"the workload {first.benchmark} was changed: {', '.join(each)}"
        found.append(Finding(Kind.WORKLOAD_CHANGED, first.process, text))
    return found


def _unequal_repeats(rows: Sequence[Measurement]) -> str | None:
    repeats = grouped(rows, lambda row: (row.run, row.repeat)).values()
    counts = [len(own) for own in repeats if not any(row.failure for row in own)]
    fewest, most = min(counts, default=0), max(counts, default=0)
    return f"one of its runs had {fewest} of the {most} devices" if fewest < most else None


def _about_siblings(row: Measurement, others: Sequence[Measurement]) -> dict[Kind, str]:
    if text := slow_rank(row):
        return {Kind.SLOW_SIBLING: text}
    if not (others and row.iterations):
        return {}
    own = pool([row])
    typical = sorted((pool([x]) for x in others), key=lambda x: x.rate or 0)[len(others) // 2]
    share = (own.rate or 0) / (typical.rate or 1)
    if share >= min(1 - NOTABLE_CHANGE, 1 / uncertainty.margin(own.error, typical.error)):
        return {}
    text = f"{1 - share:.0%} slower than its siblings: {own.rate:,.0f} steps/s"
    return {Kind.SLOW_SIBLING: f"{text}, against a median of {typical.rate:,.0f} for the others"}


def slow_rank(row: Measurement) -> str | None:
    """The one for which the others wait, if its own work is longer by a tenth of an iteration."""
    logged = [one.rank_phases for one in row.iterations if len(one.rank_phases) == row.ranks > 1]
    if not logged:
        return None
    phases = [phase for phase in logged[0][0] if phase != "communication"]
    by_rank = [
        {phase: fmean(one.get(phase, 0) for one in own) for phase in phases}
        for own in zip(*logged, strict=True)
    ]
    rank = max(range(row.ranks), key=lambda rank: sum(by_rank[rank].values()))
    own = by_rank.pop(rank)
    excess = {phase: own[phase] - median(other[phase] for other in by_rank) for phase in phases}
    if (share := sum(excess.values()) * len(row.iterations) / row.seconds) < 2 * NOTABLE_CHANGE:
        return None
    phase = max(excess, key=excess.__getitem__)
    return f"the other ranks wait for rank {rank} for {share:.0%} of the time, most for its {phase}"
