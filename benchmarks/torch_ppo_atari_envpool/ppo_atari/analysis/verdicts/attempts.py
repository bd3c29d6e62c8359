"""Which runs count. The newest unchanged attempt decides, and the earlier ones are history.

An attempt is one run folder of one workload on one host, with all its GPUs and its repeats.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

from ppo_atari.analysis.reading.rows import Measurement, grouped
from ppo_atari.analysis.verdicts.findings import Finding
from ppo_atari.config.launch_protocol import unchanged_name
from ppo_atari.util.hostlist import HostNames
from ppo_atari.util.text import natural_order

ACCEPT_LOGS = "logs"  # `accept` keeps the logs of its jobs here, beside the folder of its runs.
CLOCK_SKEW = timedelta(hours=1)

STALE_AFTER = timedelta(weeks=1)
UNDATED = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True, eq=False)
class Attempt:
    folder: Path
    workload: str
    host: str | None
    started: datetime | None
    rows: list[Measurement]
    """It has none if its job ended before it could begin."""
    was_submitted: bool = False
    """Whether `accept` submitted it, and so gave it the whole node."""
    job_problem: Finding | None = None

    @cached_property
    def uuids(self) -> set[str]:
        return {uuid for row in self.rows if row.is_last for uuid in row.uuids}

    @property
    def is_changed(self) -> bool:
        """Whether flags or edits changed its workload. Without a result, its name tells."""
        return any(
            row.result.workload_changes if row.folder else row.name != unchanged_name(row.name)
            for row in self.rows
        )

    def leaves_standing(self, older: "Attempt") -> bool:
        """Tell whether that ran on other GPUs that week, as one-GPU jobs and namesakes do."""
        if self.was_submitted or not (self.uuids and older.uuids):
            return False
        if not (self.started and older.started):
            return False
        return self.uuids.isdisjoint(older.uuids) and self.started - older.started <= STALE_AFTER

    def counts_beside(self, older: "Attempt") -> bool:
        """Tell whether both count for one machine, which has only one model of GPU."""
        models = {row.model for row in [*self.rows, *older.rows]} - {None}
        return self.leaves_standing(older) and len(models) <= 1


@dataclass(frozen=True)
class History:
    """One machine's attempts of one workload. Each list starts with its newest."""

    workload: str
    current: list[Attempt]
    earlier: list[Attempt] = field(default_factory=list)
    misdated: list[Attempt] = field(default_factory=list)
    """Those whose place in the order is unknown. One is also current if there is no other."""
    set_aside: list[Attempt] = field(default_factory=list)
    """Changed attempts that no unchanged one has replaced. Only their hardware faults count."""

    @property
    def has_only_misdated(self) -> bool:
        return bool(self.current) and self.current[0] in self.misdated

    @property
    def attempts(self) -> list[Attempt]:
        return list(dict.fromkeys([*self.current, *self.earlier, *self.misdated, *self.set_aside]))

    def before(self, attempt: Attempt) -> Attempt | None:
        """Return the attempt that this current one has replaced."""
        replaced = (older for older in self.earlier if not attempt.counts_beside(older))
        return next(replaced, None)


@dataclass(frozen=True)
class HostRuns:
    label: str
    host: str | None
    """None if its run does not say."""
    histories: dict[str, History] = field(default_factory=dict)
    """By workload."""


def attempts_in(rows: Iterable[Measurement]) -> list[Attempt]:
    by_attempt = grouped(rows, lambda row: (row.run, row.benchmark))
    return [attempt_of(attempt_rows) for attempt_rows in by_attempt.values()]


def attempt_of(rows: Sequence[Measurement]) -> Attempt:
    """Make one attempt of these rows. A run on several nodes stands under the first."""
    rows = sorted(rows, key=lambda row: (row.repeat, natural_order(row.process), row.is_last))
    last_rows = [row for row in rows if row.is_last]
    first = next((row for row in last_rows if row.gives_rates), last_rows[0])
    job = first.run.absolute().name.rpartition(".")[0]
    job_log = first.run.absolute().parent.parent / ACCEPT_LOGS / f"{job}.log"
    return Attempt(
        folder=first.run,
        workload=first.benchmark,
        host=first.host,
        started=min((row.started for row in last_rows if row.started), default=None),
        rows=rows,
        was_submitted=job_log.exists(),
    )


def history_of(attempts: Sequence[Attempt], since: datetime | None = None) -> History:
    """Sort one machine's attempts of one workload. None from before `since` is current."""
    history = History(attempts[0].workload, [])
    latest_possible = datetime.now(UTC) + CLOCK_SKEW
    recent = [attempt for attempt in attempts if (attempt.started or UNDATED) >= (since or UNDATED)]
    has_an_unchanged_run = any(attempt.rows and not attempt.is_changed for attempt in recent)
    newer: list[Attempt] = []
    for attempt in sorted(attempts, key=_start_order, reverse=True):
        started = attempt.started or UNDATED
        is_standing = all(other.leaves_standing(attempt) for other in newer)
        fits_the_machine = all(other.counts_beside(attempt) for other in history.current)
        is_replaced = not (is_standing and fits_the_machine)
        # What `accept` submitted always counts, or an older pass could stand in for it.
        if has_an_unchanged_run and attempt.is_changed and not attempt.was_submitted:
            (history.earlier if is_replaced else history.set_aside).append(attempt)
            continue
        is_undated = not (attempt.started or attempt.was_submitted)
        if started > latest_possible or (is_undated and len(attempts) > 1 and not since):
            history.misdated.append(attempt)
            continue
        is_too_old = since is not None and started < since
        if is_replaced or is_too_old:
            history.earlier.append(attempt)
        else:
            history.current.append(attempt)
        newer.append(attempt)
    if not newer:
        history.current.append(history.misdated[0])
    return history


def _start_order(attempt: Attempt) -> tuple[datetime, list[tuple[int, str]]]:
    return attempt.started or UNDATED, natural_order(str(attempt.folder.absolute()))


def find_machines(
    attempts: Sequence[Attempt], listed: Sequence[str] = (), since: datetime | None = None
) -> list[HostRuns]:
    """Group attempts by machine. Each listed host is one too, even if it has no attempt."""
    names = _host_names(attempts, listed)
    by_host: dict[str, list[Attempt]] = {names.known_as(host): [] for host in listed}
    machines = []
    # Short names come first, so that they become the labels.
    for attempt in sorted(attempts, key=lambda attempt: "." in (attempt.host or "")):
        if attempt.host:
            by_host.setdefault(names.known_as(attempt.host), []).append(attempt)
    for host, host_attempts in by_host.items():
        for label, machine_attempts in _split_by_gpus(host, host_attempts, since).items():
            machines.append(HostRuns(label, host, _histories(machine_attempts, since)))

    unnamed = [attempt for attempt in attempts if not attempt.host]
    for folder, folder_attempts in grouped(unnamed, lambda attempt: attempt.folder).items():
        machines.append(HostRuns(f"{folder}/", None, _histories(folder_attempts, since)))
    return sorted(machines, key=lambda machine: natural_order(machine.label))


def _host_names(attempts: Sequence[Attempt], listed: Sequence[str]) -> HostNames:
    """Slurm's spelling comes before the user's, so that `scontrol` takes the lists of hosts."""
    of_slurm = {attempt.host for attempt in attempts if attempt.host and _ran_under_slurm(attempt)}
    if of_slurm and not any("." in host for host in of_slurm):
        listed = [host.partition(".")[0] for host in listed]
    return HostNames([*sorted(of_slurm), *listed])


def _ran_under_slurm(attempt: Attempt) -> bool:
    return attempt.was_submitted or any(row.result.slurm_job for row in attempt.rows)


def _histories(attempts: Sequence[Attempt], since: datetime | None) -> dict[str, History]:
    by_workload = grouped(attempts, lambda attempt: attempt.workload)
    return {name: history_of(by_workload[name], since) for name in sorted(by_workload)}


def _split_by_gpus(
    host: str, attempts: list[Attempt], since: datetime | None
) -> dict[str, list[Attempt]]:
    """Return a host's attempts by machine. Outside Slurm, several machines can share a name."""
    histories = _histories(attempts, since).values()
    current = [attempt for history in histories for attempt in history.current]
    # An attempt on another model does not count beside these, but may be of another machine.
    of_other_models = []
    for history in histories:
        for attempt in history.earlier:
            is_recent_enough = (attempt.started or UNDATED) >= (since or UNDATED)
            if is_recent_enough and all(new.leaves_standing(attempt) for new in history.current):
                of_other_models.append(attempt)
    newest = max((attempt.started or UNDATED for attempt in current), default=UNDATED)
    gpu_sets = _separate_sets(
        attempt.uuids
        for attempt in [*current, *of_other_models]
        if len(attempt.uuids) > 1 and newest - (attempt.started or newest) <= STALE_AFTER
    )
    if len(gpu_sets) < 2 or any(map(_ran_under_slurm, current)):
        return {host: attempts}

    def label_of(attempt: Attempt) -> str:
        for gpus in gpu_sets:
            if gpus & attempt.uuids:
                return f"{host} ({min(gpus)})"
        return host if attempt in current else f"{host} ({min(gpu_sets[0])})"

    return grouped(attempts, label_of)


def _separate_sets(sets: Iterable[set[str]]) -> list[set[str]]:
    """Join the sets that overlap."""
    separate: list[set[str]] = []
    for members in sets:
        overlapping = [other for other in separate if other & members]
        separate = [other for other in separate if not other & members]
        separate.append(members.union(*overlapping))
    return sorted(separate, key=min)
