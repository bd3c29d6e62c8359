"""Submitting a job for each host, and following every job of the folder to its end."""

import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import closing

from ppo_atari.analysis.verdicts.accept_folder import (
    CUT_SHORT,
    NO_SUCH_NODE,
    NODE_DOWN,
    NOT_STARTED,
    RECORD_FILE,
    STATUS_LINE,
    STOPPED,
    WITHDRAWN,
    AcceptFolder,
    Call,
    Job,
)
from ppo_atari.cluster import slurm
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.runtime.stopping import StopRequest
from ppo_atari.util.folders import LockedFolder
from ppo_atari.util.hostlist import for_slurm
from ppo_atari.util.progress_bar import ProgressBar
from ppo_atari.util.text import counted, printable

SECONDS_UNTIL_STUCK = 30.0  # Slurm can show a reason for a moment, until it next schedules.
_LONGEST_POLL = 15.0
_MOST_MISSED_POLLS = 20


class Jobs:
    def __init__(
        self, folder: AcceptFolder, lock: LockedFolder, sbatch: list[str], stop: StopRequest
    ) -> None:
        self._folder, self._lock = folder, lock
        self._sbatch = sbatch
        self._stop = stop
        self._prefix = f"ppo-atari.{folder.record.token}."
        self._nodes: dict[str, slurm.NodeState] = {}
        self._active: dict[str, slurm.QueuedJob] = {}
        self._stuck_since: float | None = None

    def measure(self, call: Call, hosts: Sequence[str]) -> None:
        """Give each host a job, and return when the folder has no job left in Slurm."""
        self.refresh()
        waiting = self._submit_all(call, hosts)
        total = len(waiting) + len(self._active)
        started = time.monotonic()
        with closing(ProgressBar("job", total, sys.stderr)) as bar:
            shown = None
            while self._active:
                progress = self._progress(waiting)
                if progress != shown:
                    bar.show(total - len(waiting) - len(self._active), progress, always=True)
                    shown = progress
                count_before = len(self._active)
                self._poll(pause=min(_LONGEST_POLL, 0.5 + (time.monotonic() - started) / 20))
                self._give_up_on_those_that_cannot_start()
                if len(self._active) < count_before:
                    waiting = self._submit_all(call, waiting)

    def refresh(self) -> None:
        """Ask Slurm about the nodes and the folder's jobs, and record the jobs that have ended."""
        self._nodes = slurm.nodes()
        in_slurm = slurm.jobs(self._prefix)
        self._active = {}
        for name in in_slurm:
            self._folder.find_or_add_job(name)
        for job in self._folder.record.jobs.values():
            state = in_slurm.get(job.name)
            if job.ending:
                continue
            if state is None:
                job.ending = self._folder.ending_in_log(job)
            elif state.has_ended:
                job.ending, job.reason = _ending_of(state)
            else:
                self._active[job.name] = state

    def save(self) -> None:
        self._lock.write(RECORD_FILE, self._folder.record.as_bytes())

    def cancel_all(self) -> None:
        self.refresh()
        active = list(self._active.items())
        for name, state in active:
            self._cancel(name, WITHDRAWN if state.is_pending else STOPPED)
        print(f"Cancelled {counted(len(active), 'job')}.", file=sys.stderr)

    def check_options(self, call: Call) -> None:
        """Refuse --sbatch if Slurm would take its job on no node, although some are up."""
        known_nodes = [self._nodes[host] for host in call.hosts if host in self._nodes]
        if all(node.is_down for node in known_nodes):
            return
        try:
            slurm.submit([*self._sbatch, "--test-only"], "#!/bin/sh\n")
        except RunFailed as refusal:
            raise Refused(f"{refusal}: correct --sbatch, or wait until Slurm can take it") from None

    def _submit_all(self, call: Call, hosts: Sequence[str]) -> list[str]:
        """Return the hosts to try again once a job has ended, as Slurm may limit their number."""
        refused = {}
        for host in hosts:
            self._stop.check()
            numbers = [job.number for job in self._folder.record.jobs.values() if job.host == host]
            job = Job(host, max(numbers, default=0) + 1, call.workloads, time.time())
            if host not in self._nodes:
                self._record(call, job, NO_SUCH_NODE, "Slurm knows no such node")
                continue
            try:
                slurm.submit(self._options(job), self._script(job, call))
                self._record(call, job)
            except RunFailed as error:
                refused[job.name] = job, str(error)
        self._poll(pause=0)

        waiting = []
        for name, (job, refusal) in refused.items():
            # Slurm has the job if sbatch only timed out. It also keeps some that it has refused.
            if name in call.jobs:
                kept = self._folder.record.jobs[name]
                if kept.ending != NOT_STARTED:
                    continue
                kept.ending = WITHDRAWN
                call.jobs.remove(name)
            if self._nodes[job.host].is_down:
                self._record(call, job, NODE_DOWN, self._describe_node(job.host))
            elif self._active:
                waiting.append(job.host)
            else:
                self._record(call, job, NOT_STARTED, refusal)
        return waiting

    def _record(self, call: Call, job: Job, ending: str | None = None, reason: str = "") -> None:
        job.ending, job.reason = ending, reason
        self._folder.record.jobs[job.name] = job
        call.jobs.append(job.name)
        self.save()
        if ending:
            print(printable(f"{job.host} is not measured: {reason}"), file=sys.stderr)

    def _options(self, job: Job) -> list[str]:
        log = str(self._folder.log_of(job)).replace("%", "%%")
        return [
            *self._sbatch,
            *("--exclusive", "--nodes=1", "--ntasks=1", "--no-requeue"),
            f"--nodelist={job.host}",
            f"--job-name={self._prefix}{job.name}",
            f"--output={log}",
        ]

    def _script(self, job: Job, call: Call) -> str:
        bench = [sys.executable, "-m", "ppo_atari", "bench", f"--base={self._folder.path}"]
        # With a trap, the shell outlives a signal until `bench` has stored what it measured.
        lines = ["#!/bin/sh", "trap 'exit 143' TERM", "status=0"]
        for place, words in enumerate(call.commands, start=1):
            command = shlex.join([*bench, f"--run-name={job.name}.{place}", *words])
            lines.append(f"{command} || status=$?")
        lines += [f'echo "{STATUS_LINE} $status"', "exit $status", ""]
        return "\n".join(lines)

    def _poll(self, pause: float) -> None:
        """Wait, and then refresh. A busy controller times out now and then, so it tries again."""
        for missed in range(_MOST_MISSED_POLLS + 1):
            wake_at = time.monotonic() + pause
            while time.monotonic() < wake_at:
                time.sleep(0.1)
                self._stop.check()
            try:
                self.refresh()
                break
            except RunFailed as error:
                if missed == _MOST_MISSED_POLLS:
                    raise RunFailed(f"{error}. The same command picks up its jobs") from None
                pause = _LONGEST_POLL
        self.save()

    def _give_up_on_those_that_cannot_start(self) -> None:
        for name, state in list(self._active.items()):
            node = self._nodes.get(_host_of(name))
            if state.is_pending and node and node.is_down:
                self._cancel(name, NODE_DOWN, self._describe_node(_host_of(name)))

        # One of our own jobs may be what holds back the others, under a limit for each user.
        stuck = [
            state.is_stuck(self._nodes.get(_host_of(name))) for name, state in self._active.items()
        ]
        if not (stuck and all(stuck)):
            self._stuck_since = None
            return
        self._stuck_since = self._stuck_since or time.monotonic()
        if time.monotonic() - self._stuck_since >= SECONDS_UNTIL_STUCK:
            for name, state in list(self._active.items()):
                self._cancel(name, NOT_STARTED, state.state_and_reason)
            self._stuck_since = None

    def _cancel(self, name: str, ending: str, reason: str = "") -> None:
        slurm.cancel(self._active.pop(name))
        job = self._folder.record.jobs[name]
        job.ending, job.reason = ending, reason
        self.save()

    def _describe_node(self, host: str) -> str:
        node = self._nodes[host]
        return f"Slurm has it as {node.state} ({node.reason})"

    def _progress(self, waiting: Sequence[str]) -> str:
        pending = {name: state for name, state in self._active.items() if state.is_pending}
        text = f"{len(self._active) - len(pending)} running"
        if pending:
            reasons = ", ".join(sorted({state.reason for state in pending.values()}))
            text += f", {for_slurm(map(_host_of, pending))} waiting ({reasons})"
        if waiting:
            text += f", {len(waiting)} not yet submitted"
        return text


def _host_of(job_name: str) -> str:
    return job_name.rpartition(".")[0]


def _ending_of(state: slurm.QueuedJob) -> tuple[str, str]:
    """Return a job's ending and its reason. A node answers only for a job that had its chance."""
    if not state.nodes and state.state not in ("BOOT_FAIL", "NODE_FAIL"):
        return NOT_STARTED, state.state_and_reason
    if state.state == "TIMEOUT" and not state.had_all_its_time:
        return CUT_SHORT, f"it had only {state.time_used} of its {state.time_limit}"
    return state.state, ""
