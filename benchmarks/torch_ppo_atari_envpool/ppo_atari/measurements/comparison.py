"""Machines side by side under one workload, and whether the second is faster than the first."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ppo_atari.config.config import BatchShape
from ppo_atari.config.flags import UNROLLS_PER_STEP
from ppo_atari.errors import Refused
from ppo_atari.measurements import uncertainty
from ppo_atari.measurements.findings import POLICY, Finding, Kind, Verdict, findings_of_run, worst
from ppo_atari.measurements.loading import OUR_NAME, RETIRED_NAME
from ppo_atari.measurements.rows import (
    IDENTITIES,
    Differences,
    Measurement,
    Pooled,
    Unlike,
    describe_differences,
    differences,
    grouped,
    of_the_last_day,
    pool,
    uuids_in,
)
from ppo_atari.util.text import counted

# As the run's folder, as its CPU budget, and as its count of minibatches.
_SHOWN_OTHERWISE = ("output_dir", "resume", "cpus", "minibatch_size")
_LIKE_ENOUGH = 0.01  # Memory and clocks differ a little between two boots of one machine.


@dataclass(frozen=True)
class Side:
    """One machine's runs of one workload."""

    letter: str
    path: Path
    rows: list[Measurement]
    price: float | None = None
    older_runs: int = 0
    """How many were left out."""

    @cached_property
    def pooled(self) -> Pooled:
        """A node's GPUs may differ, and its runs may have other seeds and lengths."""
        last = (row for row in self.rows if row.is_last)
        return pool(last, across=("gpu", "hardware", "repeat", "seed", "experiment"))

    @cached_property
    def findings(self) -> list[Finding]:
        return findings_of_run(self.rows)

    @property
    def first(self) -> Measurement:
        return next(iter(self.pooled.rows), self.rows[0])

    @property
    def engine(self) -> str | None:
        return self.first.workload.engine if self.first.workload else None

    @property
    def fewest_gpus(self) -> int:
        return min((one.gpus for one in self.pooled.repeats), default=0)

    @property
    def work(self) -> dict[str, Any]:
        flags, engine = self.first.workload or ((), None)
        return dict(flags) | {
            "benchmark": OUR_NAME if engine else dict(flags).get("benchmark", RETIRED_NAME)
        }

    @property
    def work_of_a_step(self) -> dict[str, Any] | None:
        """Without the counts that follow the CPUs. None unless they were left to."""
        flags, work = self.first.flags, self.work
        if not (flags and self.first.result.resources.envs_follow_cpus):
            return None
        envs, minibatches = work.pop("num_envs") or 1, work.pop("num_minibatches")
        batch = BatchShape(envs, flags.num_steps, minibatches, flags.algorithm in UNROLLS_PER_STEP)
        return work | {"minibatch_size": batch.minibatch_size}

    @property
    def circumstances(self) -> dict[str, Any]:
        first, rows = self.first, self.pooled.rows or self.rows
        models = sorted({x for row in rows if (x := row.result.machine.accelerator)})
        facts = grouped((x for row in rows for x in row.hardware.items()), lambda fact: fact[0])
        return {
            "hostname": first.host,
            "accelerator": ", ".join(models) or None,
            **{name: min(value for _, value in own) for name, own in facts.items()},
            **(vars(first.flags) if first.flags else {}),
            **dict.fromkeys(_SHOWN_OTHERWISE),
            "device": first.result.resources.device or None,
            "cpu_budget": first.result.resources.cpu_budget or None,
            "convolution_precision": first.convolution_precision,
            "engine": self.engine,
            "launcher": first.launcher,
            "processes": self.pooled.gpus // first.ranks,
            **first.software,
        }


def sides_of(letter: str, path: Path, rows: Sequence[Measurement]) -> list[Side]:
    """One for each workload in a machine's folder. Several runs of one are its repeats."""
    by_run = grouped((row for row in rows if row.is_last), lambda row: (row.run, row.benchmark))
    try:
        for own in by_run.values():
            pool(own, IDENTITIES - {"workload", "engine"})
        # A run that failed before it said what it computes counts against others of its name.
        named = {row.benchmark: row.workload for row in rows if row.workload and row.is_last}
        groups = grouped(
            rows, lambda x: by_run[x.run, x.benchmark][0].workload or named.get(x.benchmark)
        )
        sides = [_side(letter, path, own) for own in groups.values()]
        return sorted(sides, key=lambda side: side.first.name)  # This pools each.
    except Unlike as unlike:
        raise Refused(f"{path} is not one machine's runs: {unlike}. Give each by itself") from None


def _side(letter: str, path: Path, rows: list[Measurement]) -> Side:
    runs = grouped(rows, lambda row: row.run)
    recent = {row.run for row in of_the_last_day(rows)}
    # Machines can share a name. One-GPU jobs on one machine have no GPU in common either.
    gpus = {run: uuids_in(runs[run]) for run in recent}
    for one, other in itertools.combinations(sorted(x for x in gpus if len(gpus[x]) > 1), 2):
        if not gpus[one] & gpus[other]:
            raise Unlike(f"{one} and {other} have no GPU in common")
    own = [row for row in rows if row.run in recent]
    return Side(letter, path, own, older_runs=len(runs) - len(recent))


def workload_differences(a: Side, b: Side) -> Differences:
    if not (a.first.workload and b.first.workload):
        return {}
    if a.work_of_a_step and b.work_of_a_step:
        return differences(a.work_of_a_step, b.work_of_a_step)
    return differences(a.work, b.work)


def refuse_other_workloads(unlike: Differences) -> None:
    advice = "Pass --allow-different-workloads to compare them anyway"
    if "num_envs" in unlike:
        advice = (
            "Env counts may differ only if both runs recorded that theirs followed the CPUs. Run "
            "the default workload on both, or the fixed one (`make fixed`, configs/fixed.yaml), or "
            "pass --allow-different-workloads to compare them anyway"
        )
    if unlike:
        raise Refused(f"the workloads differ: {describe_differences(unlike)}. {advice}")


@dataclass(frozen=True)
class Comparison:
    """Ratios are B's over A's."""

    a: Side
    b: Side

    @property
    def ratio(self) -> float | None:
        """For each GPU."""
        a, b = self.a.pooled.rate_per_gpu, self.b.pooled.rate_per_gpu
        return a and b and b / a

    @property
    def node_ratio(self) -> float | None:
        return self.ratio and self.ratio * self.b.pooled.gpus / self.a.pooled.gpus

    @property
    def lowest_device_ratio(self) -> float | None:
        """With each side's GPUs paired in the order of their rates. None if both have one."""
        a, b = (sorted(side.pooled.by_gpu.values()) for side in (self.a, self.b))
        ratios = (theirs / ours for ours, theirs in zip(a, b, strict=False))
        return min(ratios, default=None) if max(len(a), len(b)) > 1 else None

    @property
    def between_runs(self) -> bool:
        return any(side.pooled.rates_of_repeats[1:] for side in (self.a, self.b))

    @cached_property
    def margin(self) -> float | None:
        """The factor to within which a ratio is known. None with too few rates."""
        a, b = self.a.pooled, self.b.pooled
        return uncertainty.margin(_error(a, b), _error(b, a)) if a.interval and b.interval else None

    @property
    def interval(self) -> tuple[float, float] | None:
        ratio, margin = self.ratio, self.margin
        return (ratio / margin, ratio * margin) if ratio and margin else None

    @property
    def verdict(self) -> tuple[str, str]:
        """On B, with its reason."""
        for side in (self.a, self.b):
            if any(row.failure for row in side.rows):
                return "can't tell", f"run {side.letter} did not succeed"
        if not (self.ratio and self.node_ratio and self.margin):
            a, b = (min(len(row.rates) for row in x.pooled.rows) for x in (self.a, self.b))
            return "too few rates", f"A has {a}, B {b}, and {uncertainty.FEWEST_RATES} are needed"
        for side in (self.a, self.b):
            verdict, message = worst(side.findings)
            if verdict != Verdict.PASS:
                outcome = "fails" if verdict == Verdict.FAIL else "is inconclusive"
                return "can't tell", f"run {side.letter} {outcome}: {message}"
        each, node = (_in_words(ratio, self.margin) for ratio in (self.ratio, self.node_ratio))
        if each != node:
            return "mixed", f"for each GPU: {each}; for the node: {node}"
        return each, f"the interval {'holds' if each == _UNTOLD else 'leaves out'} 1"

    @property
    def phases(self) -> dict[str, dict[str, float | None]]:
        a, b = self.a.pooled.phases, self.b.pooled.phases
        pairs = {phase: (a.get(phase, 0), b.get(phase, 0)) for phase in (a | b if a and b else ())}
        return {
            phase: {"a": x, "b": y, "change": y / x - 1 if x > 1e-6 else None}
            for phase, (x, y) in pairs.items()
        }

    @property
    def other_differences(self) -> Differences:
        found = differences(self.a.circumstances, self.b.circumstances)
        unlike = workload_differences(self.a, self.b)
        return {
            name: pair
            for name, pair in found.items()
            if name not in unlike and not (name in self.a.first.hardware and _is_near(*pair))
        }

    def gate(self, least: float) -> tuple[Verdict, str]:
        """Whether B reaches this share of A, as a whole and on every GPU."""
        return worst(self._findings(least))

    def _findings(self, least: float) -> Iterator[Finding]:
        a, b = self.a, self.b
        unsound = [one for one in a.findings if POLICY[one.kind] != Verdict.PASS]
        for one in b.findings:
            yield replace(one, message=f"in run B, {one.message}")
        for one in unsound:  # Whatever is wrong with A says nothing against B.
            yield Finding(Kind.NO_YARDSTICK, one.process, f"in run A, {one.message}")
        if b.fewest_gpus < a.pooled.gpus and b.pooled.rows:
            text = f"B ran on {b.fewest_gpus} of the {counted(a.pooled.gpus, 'device')} that A had"
            yield Finding(Kind.MISSING_DEVICE, "", text)
        if unsound or not self.margin or worst(b.findings)[0] != Verdict.PASS:
            return
        rates = b.pooled.by_gpu
        slowest = next(row for row in b.pooled.rows if row.gpu == min(rates, key=rates.__getitem__))
        for ratio, text in (
            (self.ratio, "the ratio {:.3f} is below --fail-below {:g}"),
            (self.lowest_device_ratio, "the lowest ratio of a device, {:.3f}, is below {:g}"),
        ):
            if ratio and ratio < least:
                text = text.format(ratio, least) + f"; B's slowest is device {slowest.device}" * (
                    len(rates) > 1
                )
                if ratio * self.margin < least:
                    yield Finding(Kind.SLOW, slowest.process, text)
                else:
                    yield Finding(
                        Kind.WITHIN_NOISE, slowest.process, f"{text}, but within the noise"
                    )


_UNTOLD = "can't tell"


def _in_words(ratio: float, margin: float) -> str:
    return "faster" if ratio > margin else "slower" if ratio < 1 / margin else _UNTOLD


def _is_near(first: Any, second: Any) -> bool:
    are_numbers = {type(first), type(second)} <= {int, float}
    return are_numbers and math.isclose(first, second, rel_tol=_LIKE_ENOUGH)


def _error(own: Pooled, other: Pooled) -> uncertainty.Error:
    """A single run is taken to vary as much as one of the other side's repeats, if it has any."""
    if own.rates_of_repeats[1:] or not other.rates_of_repeats[1:]:
        return own.error
    of_one = other.error.relative * math.sqrt(len(other.rates_of_repeats))
    return max(own.error, uncertainty.Error(of_one, other.error.freedom), key=uncertainty.margin)
