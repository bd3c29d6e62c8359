"""What can be found in a measurement, and the verdict that each kind of finding gives.

A failure must be one that a vendor would accept. Where the evidence is short, the verdict is
inconclusive: noise can turn a fail into that, and never into a pass.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto

from ppo_atari.errors import RunFailed

DEFAULT_TOLERANCE = 0.05


class Verdict(StrEnum):
    """The verdicts, from the best to the worst. A finding that passes is only a note."""

    PASS = auto()
    INCONCLUSIVE = auto()
    FAIL = auto()


class Kind(StrEnum):
    SLOW = auto()
    FAILED = auto()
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
    STALLED = auto()
    UNSTABLE = auto()
    CONTENDED = auto()
    THROTTLED = auto()
    SHARED = auto()
    TOO_FEW_RATES = auto()
    INTERRUPTED = auto()
    STALE = auto()
    MISDATED = auto()
    NO_YARDSTICK = auto()
    VERY_SLOW_SLOT = auto()
    WRONG_RESULTS_BEFORE = auto()
    HEALTH_UNREAD = auto()
    UNCHECKED = auto()

    DRIFT = auto()
    SLOW_SIBLING = auto()
    SLOW_PROBE = auto()
    CORRECTED_ERRORS = auto()
    WORKLOAD_CHANGED = auto()
    CONTENTION_UNREAD = auto()


POLICY = {
    Kind.SLOW: Verdict.FAIL,
    Kind.FAILED: Verdict.FAIL,
    Kind.GPU_THROTTLED: Verdict.FAIL,
    Kind.HARDWARE_ERROR: Verdict.FAIL,
    Kind.MISSING_NODE: Verdict.FAIL,
    Kind.MISSING_DEVICE: Verdict.FAIL,
    Kind.SAME_GPU_TWICE: Verdict.FAIL,
    Kind.OTHER_DEVICE: Verdict.FAIL,
    Kind.OTHER_HARDWARE: Verdict.FAIL,
    Kind.OTHER_SOFTWARE: Verdict.FAIL,
    Kind.OTHER_WORKLOAD: Verdict.FAIL,
    Kind.WITHIN_NOISE: Verdict.INCONCLUSIVE,
    Kind.STALLED: Verdict.INCONCLUSIVE,
    Kind.UNSTABLE: Verdict.INCONCLUSIVE,
    Kind.CONTENDED: Verdict.INCONCLUSIVE,
    Kind.THROTTLED: Verdict.INCONCLUSIVE,
    Kind.SHARED: Verdict.INCONCLUSIVE,
    Kind.TOO_FEW_RATES: Verdict.INCONCLUSIVE,
    Kind.INTERRUPTED: Verdict.INCONCLUSIVE,
    Kind.STALE: Verdict.INCONCLUSIVE,
    Kind.MISDATED: Verdict.INCONCLUSIVE,
    Kind.NO_YARDSTICK: Verdict.INCONCLUSIVE,
    Kind.VERY_SLOW_SLOT: Verdict.INCONCLUSIVE,
    Kind.WRONG_RESULTS_BEFORE: Verdict.INCONCLUSIVE,
    Kind.HEALTH_UNREAD: Verdict.INCONCLUSIVE,
    Kind.UNCHECKED: Verdict.INCONCLUSIVE,
    Kind.DRIFT: Verdict.PASS,
    Kind.SLOW_SIBLING: Verdict.PASS,
    Kind.SLOW_PROBE: Verdict.PASS,
    Kind.CORRECTED_ERRORS: Verdict.PASS,
    Kind.WORKLOAD_CHANGED: Verdict.PASS,
    Kind.CONTENTION_UNREAD: Verdict.PASS,
}

BUSY_CPUS = frozenset({Kind.CONTENDED, Kind.THROTTLED, Kind.SHARED})
HARDWARE_FAULTS = frozenset({Kind.GPU_THROTTLED, Kind.HARDWARE_ERROR, Kind.HEALTH_UNREAD})
DISTURBANCES = frozenset({Kind.STALLED, Kind.UNSTABLE})


@dataclass(frozen=True)
class Finding:
    kind: Kind
    text: str
    device: str | None = None
    """The GPU that it is about. None if it is about the whole node."""
    process: str | None = None
    """The process in which it was found, such as R1.D0."""
    workload: str | None = None
    overruled: Verdict | None = None
    """It replaces the policy's verdict for a disturbance that recurs, or harmless contention."""

    @property
    def verdict(self) -> Verdict:
        return self.overruled or POLICY[self.kind]


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index, default=Verdict.PASS)


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    """Return the verdict of the worst finding."""
    return worst_verdict(finding.verdict for finding in findings)


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.verdict == Verdict.FAIL]


def problems(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings that are more than notes."""
    return [finding for finding in findings if finding.verdict != Verdict.PASS]


def deciding_finding(findings: Iterable[Finding]) -> Finding | None:
    """Return the first of the worst findings, or None if all are only notes."""
    return max(
        problems(findings), key=lambda finding: finding.verdict == Verdict.FAIL, default=None
    )


def refuse_a_failed_run(findings: Iterable[Finding]) -> None:
    """Raise if one run fails. An inconclusive one, such as a busy laptop's, is let through."""
    finding = deciding_finding(findings)
    if finding and finding.verdict == Verdict.FAIL:
        raise RunFailed(f"the run fails: {finding.text}")
