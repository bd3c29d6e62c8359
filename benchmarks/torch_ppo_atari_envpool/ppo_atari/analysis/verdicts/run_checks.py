"""What one process's run shows by itself: how it ended, its rates, its CPUs and its GPUs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median, median_low, pstdev

from ppo_atari.analysis.explanation import slow_rank
from ppo_atari.analysis.reading.rows import Measurement, describe_gpu
from ppo_atari.analysis.statistics.uncertainty import FEWEST_RATES
from ppo_atari.analysis.verdicts.findings import Finding, Kind, problems
from ppo_atari.results.records import GpuHealth
from ppo_atari.util.text import counted, figure

NOTABLE_CHANGE = 0.05
STALL_FACTOR, STALL_SECONDS = 5, 5.0
SUDDEN_CHANGE = 0.22  # Over five times what a real node's noise does to a quarter of a run.
MOST_CORRECTED_ERRORS = 1000


def check_run(row: Measurement) -> list[Finding]:
    """Return the findings that one measurement shows by itself."""
    other_work = list(_check_for_other_work(row))
    findings = [*_check_ending(row), *other_work]
    if not problems(other_work):  # Other work would explain a stall or a change of rate.
        findings += _check_for_stalls(row)
        findings += _check_for_a_change_of_rate(row)
    for gpu in row.result.gpus:
        findings += _check_health(gpu)
    late_rank = slow_rank(row)
    if late_rank:
        findings.append(Finding(Kind.SLOW_SIBLING, late_rank))
    return findings


def _check_ending(row: Measurement) -> Iterator[Finding]:
    if row.failure:
        kind = Kind.INTERRUPTED if row.ending == "interrupted" else Kind.FAILED
        yield Finding(kind, f"the process did not succeed ({row.failure})")
        return
    target = row.result.target
    if row.is_last and target and not target.reached:
        yield Finding(Kind.FAILED, f"it missed its target: {target}")
    if row.gives_rates and len(row.rates) < FEWEST_RATES:
        text = f"too few rates: {len(row.rates)}, where {FEWEST_RATES} are needed"
        yield Finding(Kind.TOO_FEW_RATES, text)
    is_on_a_gpu = row.folder and row.result.resources.device != "cpu"
    if is_on_a_gpu and not row.result.self_check:
        text = "it had no self-check, so its GPU may have computed wrong results"
        yield Finding(Kind.UNCHECKED, text)


def _check_for_other_work(row: Measurement) -> Iterator[Finding]:
    resources, load = row.result.resources, row.result.contention
    if resources.cpus_shared:
        yield Finding(Kind.SHARED, "there were more processes than CPUs, so they shared them")
    if load and load.contended:
        text = (
            f"the CPUs were contended: other work used {load.cpus_used_by_others:.1f} CPUs, and "
            f"this process's budget was {resources.cpu_budget}"
        )
        yield Finding(Kind.CONTENDED, text)
    if load and load.unread:
        text = "contention could not be read, since /proc/stat says nothing of this process's CPUs"
        yield Finding(Kind.CONTENTION_UNREAD, text)
    if load and load.throttled:
        text = (
            f"the CPUs were throttled by a cgroup quota in {load.throttled_share:.0%} of its "
            "periods"
        )
        yield Finding(Kind.THROTTLED, text)
    for gpu in row.result.gpus:
        name = describe_gpu(gpu.uuid)
        if gpu.other_processes:
            others = counted(gpu.other_processes, "other process")
            yield Finding(Kind.CONTENDED, f"{name} was contended: it had {others}")
        elif gpu.processes_unread and gpu.was_read:
            text = f"other work on {name} would not be seen, since {gpu.processes_unread}"
            yield Finding(Kind.CONTENTION_UNREAD, text)


def _check_for_stalls(row: Measurement) -> Iterator[Finding]:
    # Saving a checkpoint on slow storage is work that was asked for.
    seconds = [iteration.seconds - iteration.checkpoint_seconds for iteration in row.iterations]
    if not seconds:
        return
    typical = median_low(seconds)
    shortest_stall = max(STALL_FACTOR * typical, typical + STALL_SECONDS)
    stalls = [duration for duration in seconds if duration >= shortest_stall]
    if stalls:
        text = (
            f"the process stalled in {counted(len(stalls), 'iteration')}: the longest took "
            f"{max(stalls):,.1f} s, against a median of {typical:,.2f} s"
        )
        yield Finding(Kind.STALLED, text)


def _check_for_a_change_of_rate(row: Measurement) -> Iterator[Finding]:
    rates = row.rates
    if len(rates) < FEWEST_RATES:
        return
    skips_epochs = row.flags and row.flags.target_kl  # Its iterations differ by design.
    before, after = _largest_jump(rates)
    usual_swing = median(abs(first - second) for first, second in pairwise(rates))
    least_jump = max(SUDDEN_CHANGE * max(before, after), 3 * usual_swing)
    if abs(after - before) > least_jump and not skips_epochs:
        text = f"the rate went at once from {before:,.0f} to {after:,.0f} steps/s"
        yield Finding(Kind.UNSTABLE, text)
        return

    third = len(rates) // 3
    early, late = rates[:third], rates[-third:]
    before, after = median(early), median(late)
    change = abs(after - before)
    if change > NOTABLE_CHANGE * before and change > pstdev(early) + pstdev(late):
        text = (
            f"the rate drifted by {after / before - 1:+.0%}, from {before:,.0f} steps/s in the "
            f"first third to {after:,.0f} in the last"
        )
        yield Finding(Kind.DRIFT, text)


def _largest_jump(rates: Sequence[float]) -> tuple[float, float]:
    """Return the median rates of the two neighbouring quarters of the run that differ the most."""
    quarter = max(3, len(rates) // 4)
    jumps = []
    for middle in range(quarter, len(rates) - quarter + 1, max(1, quarter // 4)):
        before = median(rates[middle - quarter : middle])
        after = median(rates[middle : middle + quarter])
        jumps.append((before, after))
    return min(jumps, key=lambda jump: min(jump) / max(jump))


def _check_health(gpu: GpuHealth) -> Iterator[Finding]:
    name = describe_gpu(gpu.uuid)
    if gpu.throttled:
        share, causes = figure(gpu.throttled_share, ".0%"), ", ".join(gpu.throttle_reasons)
        text = f"{name} was throttled in {share} of the readings ({causes})"
        yield Finding(Kind.GPU_THROTTLED, text)
    corrected, uncorrected = gpu.corrected_ecc_errors or 0, gpu.uncorrected_ecc_errors or 0
    if corrected or uncorrected:
        is_a_fault = uncorrected or corrected > MOST_CORRECTED_ERRORS
        text = f"{name} had new ECC errors: {uncorrected:,} uncorrected and {corrected:,} corrected"
        yield Finding(Kind.HARDWARE_ERROR if is_a_fault else Kind.CORRECTED_ERRORS, text)
    if gpu.earlier_uncorrected_ecc_errors:
        errors = counted(gpu.earlier_uncorrected_ecc_errors, "uncorrected ECC error")
        yield Finding(Kind.HARDWARE_ERROR, f"{name} had {errors} before the run")
    if gpu.row_remap_pending:
        yield Finding(Kind.HARDWARE_ERROR, f"{name} has a row remap pending, and needs a reset")
    if gpu.row_remap_failed:
        yield Finding(Kind.HARDWARE_ERROR, f"{name} has failed to remap a row of its memory")
    if gpu.unread:
        yield Finding(Kind.HEALTH_UNREAD, f"the health of {name} could not be read: {gpu.unread}")
