"""A folder of `accept`: the terms and the jobs in accept.json, and what they mean for a verdict.

The job HOST.N has the log logs/HOST.N.log, and its Kth workload has the run folder runs/HOST.N.K.
A job that ends badly is an attempt too, so that an older pass cannot stand in for it.
"""

import glob
import os
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from ppo_atari.analysis.reading.loading import folders_below, load
from ppo_atari.analysis.reading.rows import Measurement, grouped
from ppo_atari.analysis.reading.workload_names import full_name, is_selected
from ppo_atari.analysis.verdicts.attempts import ACCEPT_LOGS, Attempt, attempts_in
from ppo_atari.analysis.verdicts.findings import Finding, Kind, Verdict
from ppo_atari.analysis.verdicts.node_assessment import assess_run
from ppo_atari.errors import Refused
from ppo_atari.launch.workloads import find_workload
from ppo_atari.results.records import SCHEMA
from ppo_atari.util.reading import check_version, read_json
from ppo_atari.util.text import listed
from ppo_atari.util.validation import Range, parsed, to_json
from ppo_atari.util.writing import json_bytes

RECORD_FILE, RUNS = "accept.json", "runs"
STATUS_LINE = "The job's status is"

# A job's ending is Slurm's state, or one of these.
WITHDRAWN = "WITHDRAWN"  # Ctrl-C cancelled it before it started, so it changes nothing.
STOPPED = "STOPPED"  # Ctrl-C cancelled it while it ran.
NOT_STARTED = "NOT_STARTED"
NODE_DOWN = "NODE_DOWN"
NO_SUCH_NODE = "NO_SUCH_NODE"  # It is forgotten when the next call begins.
CUT_SHORT = "CUT_SHORT"  # Slurm called it a time-out, but it may not have had all of its time.
UNKNOWN = "UNKNOWN"  # Slurm has forgotten it, and its log does not say how it ended.

_FAULTS_OF_THE_NODE = ("FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY")
_CANCELLATION_LINE = re.compile(
    r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]+?))?[ ,]+[*S]"
)
_ENDINGS_BY_CAUSE = {
    "TIME LIMIT": CUT_SHORT,  # Slurm says the same when a reservation ends.
    "NODE FAILURE": "NODE_FAIL",
    "PREEMPTION": "PREEMPTED",
}
_LOG_LINES = 3


@dataclass
class Job:
    host: str
    number: int
    workloads: list[str]
    """In the order in which it runs them."""
    submitted_at: Annotated[float, Range(0, 1e11)] | None = None
    """In seconds since 1970."""
    ending: str | None = None
    """None until it is seen to end."""
    reason: str = ""
    """Why it never started, or was cut short."""

    @property
    def name(self) -> str:
        return f"{self.host}.{self.number}"


@dataclass
class Call:
    """A call of `accept` that has not yet reached its verdict."""

    hosts: list[str]
    commands: list[list[str]]
    workloads: list[str]
    started_at: float
    jobs: list[str] = field(default_factory=list)


@dataclass
class StoredTerms:
    """Each holds until a later call gives another. A baseline and a floor do so by workload."""

    baseline: dict[str, Any] | None = None
    """The content of the file."""
    baseline_file: str | None = None
    min_rates: dict[str, float] = field(default_factory=dict)
    tolerance: float | None = None
    since: str | None = None


@dataclass
class Record:
    """The content of accept.json."""

    commands: list[list[str]] = field(default_factory=list)
    """`bench`'s words for each workload: --config, --repeat and then the others."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    """It is part of the jobs' names in Slurm."""
    jobs: dict[str, Job] = field(default_factory=dict)
    """By name."""
    terms: StoredTerms = field(default_factory=StoredTerms)
    unfinished_call: Call | None = None

    @property
    def workload_files(self) -> list[Path]:
        return [Path(words[0].removeprefix("--config=")) for words in self.commands if words]

    def as_bytes(self) -> bytes:
        return json_bytes({"schema": SCHEMA} | to_json(self))


class AcceptFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = Record()
        endings: dict[str, str] = {}
        file = path / RECORD_FILE
        if file.exists():
            content = parsed(read_json(file), dict, file)
            check_version(content.get("schema"), SCHEMA, file)
            self.record = parsed(content, Record, file)
            # Release 0.2.0 kept one floor.
            terms = content.get("terms", {})
            if terms.get("min_rate"):
                floor = {terms.get("min_rate_workload"): terms["min_rate"]}
                self.record.terms.min_rates = parsed(floor, dict[str, float], file, "'min_rate'")
            # Release 0.1.0 kept only each job's ending, by its name.
            endings = parsed(content.get("endings", {}), dict[str, str], file)
        logs = sorted(log.stem for log in (path / ACCEPT_LOGS).glob("*.log"))
        for name in [*endings, *logs]:
            job = self.find_or_add_job(name)
            if job and name in endings:
                job.ending = endings[name]

    def find_or_add_job(self, name: str) -> Job | None:
        """Return the job, which is added if a call was killed before it could record it."""
        jobs, call = self.record.jobs, self.record.unfinished_call
        host, _, number = name.rpartition(".")
        if name not in jobs and host and number.isdecimal():
            jobs[name] = Job(host, int(number), call.workloads if call else self._workloads)
            if call:
                call.jobs.append(name)
        return jobs.get(name)

    @cached_property
    def _workloads(self) -> list[str]:
        """The names of the commands' workloads, which release 0.1.0 did not store with a job."""
        names = []
        for file in self.record.workload_files:
            try:
                names.append(full_name(find_workload(file, None).name))
            except Refused:  # The file is gone.
                names.append(file.stem)
        return names

    def log_of(self, job: Job) -> Path:
        return self.path / ACCEPT_LOGS / f"{job.name}.log"

    def ending_in_log(self, job: Job) -> str:
        """Return how a job ended that Slurm was not asked about, or has forgotten."""
        text = self._read_log(job)
        if text is None:
            return NOT_STARTED
        by_slurm = _CANCELLATION_LINE.search(text)
        if by_slurm:
            return _ENDINGS_BY_CAUSE.get(by_slurm[1], "CANCELLED")
        status = re.search(rf"^{STATUS_LINE} (\d+)$", text, re.MULTILINE)
        if status:
            return "COMPLETED" if status[1] == "0" else "FAILED"
        return UNKNOWN

    def with_jobs(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Add to the attempts in this folder what only its jobs can tell."""
        by_job = grouped(attempts, lambda attempt: attempt.folder.name.rpartition(".")[0])
        completed: list[Attempt] = []
        jobs = [job for job in self.record.jobs.values() if job.ending != WITHDRAWN]
        jobs += self._jobs_to_come(jobs)
        for host_jobs in grouped(jobs, lambda job: job.host).values():
            in_order = []
            for job in sorted(host_jobs, key=lambda job: job.number):
                in_order += self._attempts_of(job, by_job.pop(job.name, []))
            completed += _dated_in_order(in_order)
        return completed + [attempt for others in by_job.values() for attempt in others]

    def _jobs_to_come(self, jobs: Sequence[Job]) -> list[Job]:
        """An unfinished call must not pass because some of its hosts have no job yet."""
        call, hosts = self.record.unfinished_call, {job.host for job in jobs}
        if not call:
            return []
        reason = "accept ended before its verdict"
        waiting = [host for host in call.hosts if host not in hosts]
        return [Job(host, 0, call.workloads, None, NOT_STARTED, reason) for host in waiting]

    def _attempts_of(self, job: Job, made: list[Attempt]) -> list[Attempt]:
        """Return an attempt for each of the job's workloads, whether or not it made a run."""
        ending = job.ending or self.ending_in_log(job)
        problem = self._problem(job, ending)
        attempts = [replace(attempt, host=job.host, was_submitted=True) for attempt in made]
        attempts.sort(key=lambda attempt: attempt.folder.name)
        verdicts = (assess_run(attempt.rows).verdict for attempt in attempts)
        runs_say_why = ending == "FAILED" and Verdict.FAIL in verdicts
        # The job's ending belongs to its last run, which may not be among those that were given.
        if problem and attempts and not runs_say_why and self._is_last_run(job, attempts[-1]):
            attempts[-1] = _cut_short(attempts[-1], problem)

        submitted = datetime.fromtimestamp(job.submitted_at, UTC) if job.submitted_at else None
        folders = {attempt.folder.name for attempt in attempts}
        for place, workload in enumerate(job.workloads, start=1):
            folder = self.path / RUNS / f"{job.name}.{place}"
            if folder.name not in folders:
                why = problem or Finding(Kind.INTERRUPTED, f"its run {folder} is gone")
                attempts.append(Attempt(folder, workload, job.host, submitted, [], True, why))
        return attempts

    def _is_last_run(self, job: Job, attempt: Attempt) -> bool:
        logs = (self.path / RUNS).glob(f"{glob.escape(job.name)}.*/*.data")
        return all(log.parent.name <= attempt.folder.name for log in logs)

    def _problem(self, job: Job, ending: str) -> Finding | None:
        if ending == "COMPLETED":
            return None
        if ending in (NODE_DOWN, NO_SUCH_NODE):
            return Finding(Kind.MISSING_NODE, job.reason)
        if ending == NOT_STARTED:
            reason = f" ({job.reason})" if job.reason else ""
            return Finding(Kind.INTERRUPTED, f"its job did not start{reason}")
        if ending == CUT_SHORT:
            reason = job.reason or "Slurm no longer knows whether it had all of its time"
            return Finding(Kind.INTERRUPTED, f"its job ended as TIMEOUT, but {reason}")
        if ending == UNKNOWN:
            return Finding(Kind.INTERRUPTED, f"its job {job.name} was not seen to end")
        if ending not in _FAULTS_OF_THE_NODE:
            state = "CANCELLED" if ending == STOPPED else ending
            return Finding(Kind.INTERRUPTED, f"its job ended as {state}")
        text = self._read_log(job)
        if text is None:
            return Finding(Kind.FAILED, f"its job ended as {ending}: can the node write to --base?")
        last_lines = [line.strip() for line in text.splitlines() if line.strip()][-_LOG_LINES:]
        log = f"{ACCEPT_LOGS}/{job.name}.log"
        return Finding(
            Kind.FAILED, f"its job ended as {ending}, and {log} ends: {' / '.join(last_lines)}"
        )

    def _read_log(self, job: Job) -> str | None:
        with suppress(OSError):
            return self.log_of(job).read_text(errors="replace")
        return None


def _dated_in_order(attempts: list[Attempt]) -> list[Attempt]:
    """Date each attempt without a dated run between its neighbours, even if two clocks disagree."""
    dated: list[Attempt] = []
    for place, attempt in enumerate(attempts):
        if not (attempt.rows and attempt.started):
            earlier = [other.started for other in [*dated, attempt] if other.started]
            later = [other.started for other in attempts[place:] if other.rows and other.started]
            not_before = max(earlier, default=None)
            not_after = min(later, default=None)
            started = min(filter(None, [not_before, not_after]), default=None)
            attempt = replace(attempt, started=started)
        dated.append(attempt)
    return dated


def _cut_short(attempt: Attempt, problem: Finding) -> Attempt:
    """A process that Slurm killed, through no fault of the node's, has not failed."""
    rows = attempt.rows
    if problem.kind == Kind.INTERRUPTED:
        rows = [replace(row, ending="interrupted") if _was_killed(row) else row for row in rows]
    return replace(attempt, rows=rows, job_problem=problem)


def _was_killed(row: Measurement) -> bool:
    if not (row.failure and row.log):
        return False
    has_stored_a_failure = row.folder and row.result.status == "failed"
    return not has_stored_a_failure and (not row.log.has_ended or (row.log.return_code or 0) < 0)


def coverage_by_accept_folder(
    paths: Sequence[Path], attempts: Sequence[Attempt] = ()
) -> dict[Path, bool]:
    """Find each folder of `accept` in or around these paths and attempts, by its real path.

    The value is True if the paths cover all of its runs.
    """
    is_covered = {}
    for place in {*paths, *(attempt.folder for attempt in attempts)}:
        for folder in [place.resolve(), *place.resolve().parents]:
            if os.path.exists(folder / RECORD_FILE):  # noqa: PTH110  (Path's can raise.)
                is_covered[folder] = False
                break
    for path in paths:
        top = path.resolve()
        if top.name == RUNS and top.parent in is_covered:
            is_covered[top.parent] = True
        for folder in folders_below(top) if top.is_dir() else ():
            if os.path.exists(folder / RECORD_FILE):  # noqa: PTH110
                is_covered[folder.resolve()] = True
    return dict(sorted(is_covered.items()))


def load_attempts(paths: Sequence[Path], select: str | None) -> list[Attempt]:
    """Return the attempts in and below these folders, with the jobs of any folder of `accept`.

    Those of other workloads than the selected one are included, since they can tell of a bad GPU.
    """
    # A folder of `accept` has attempts even if no job made a run.
    with_runs = []
    for path in paths:
        if any(path.glob("**/*.data")) or not any(coverage_by_accept_folder([path]).values()):
            with_runs.append(path)
    loaded = attempts_in(load(with_runs, also=select))
    by_real_path = grouped(loaded, lambda attempt: attempt.folder.resolve())
    attempts = []
    for folder, is_covered in coverage_by_accept_folder(paths, loaded).items():
        given = []
        # A link may have led to a run, and only its own name tells which job made it.
        for run_folder in sorted((folder / RUNS).glob("*")):
            found = by_real_path.pop(run_folder.resolve(), [])
            given += [replace(attempt, folder=run_folder) for attempt in found]
        with_jobs = AcceptFolder(folder).with_jobs(given)
        attempts += [attempt for attempt in with_jobs if is_covered or attempt.rows]
    attempts += [attempt for others in by_real_path.values() for attempt in others]
    if not any(is_selected(attempt.workload, select) for attempt in attempts):
        places = listed([str(path) for path in paths])
        raise Refused(f"{places} holds no run of {select or 'this benchmark'}")
    return attempts
