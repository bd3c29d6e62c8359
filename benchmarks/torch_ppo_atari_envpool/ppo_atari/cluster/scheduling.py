"""One call of `accept`: which hosts get a job, and which of them get a second one."""

from datetime import timedelta

from ppo_atari.analysis.verdicts.accept_folder import (
    NO_SUCH_NODE,
    NODE_DOWN,
    NOT_STARTED,
    STOPPED,
    WITHDRAWN,
    AcceptFolder,
    Call,
    Record,
    load_attempts,
)
from ppo_atari.analysis.verdicts.findings import Kind, Verdict, problems
from ppo_atari.analysis.verdicts.fleet import Fleet, Terms
from ppo_atari.cluster.jobs import Jobs

PICKED_UP_WITHIN = timedelta(weeks=1)
_NOT_CURED_BY_A_RERUN = {
    Kind.NO_YARDSTICK,
    Kind.VERY_SLOW_SLOT,
    Kind.WRONG_RESULTS_BEFORE,
    Kind.MISDATED,
    Kind.STALE,
    Kind.UNCHECKED,
}


def begin_or_pick_up(record: Record, call: Call) -> Call:
    """Return the unfinished call if it is this one and is recent, and otherwise begin this one."""
    earlier = record.unfinished_call
    if earlier and (set(earlier.hosts), earlier.commands) == (set(call.hosts), call.commands):
        age = timedelta(seconds=call.started_at - earlier.started_at)
        if age < PICKED_UP_WITHIN:
            # A host whose job could not start may be ready by now.
            never_started = (NOT_STARTED, NODE_DOWN, NO_SUCH_NODE)
            earlier.jobs = [
                name for name in earlier.jobs if record.jobs[name].ending not in never_started
            ]
            return earlier
    record.jobs = {name: job for name, job in record.jobs.items() if job.ending != NO_SUCH_NODE}
    # A job that is still in Slurm is about to measure its host.
    for job in record.jobs.values():
        if job.ending is None and job.host in call.hosts and job.workloads == call.workloads:
            call.jobs.append(job.name)
    record.unfinished_call = call
    return call


def measure_and_judge(folder: AcceptFolder, jobs: Jobs, call: Call, terms: Terms) -> Fleet:
    """Measure the call's hosts, and once more those of them that are inconclusive."""
    jobs.measure(call, [host for host in call.hosts if _job_count(folder, call, host) == 0])
    fleet = Fleet(load_attempts([folder.path], terms.select), terms)
    again = []
    for node in fleet.nodes:
        host = node.machine.host or ""
        kinds = {finding.kind for finding in problems(node.findings)}
        may_be_cured = node.verdict == Verdict.INCONCLUSIVE and kinds - _NOT_CURED_BY_A_RERUN
        if may_be_cured and _job_count(folder, call, host) == 1:
            again.append(host)
    if not again:
        return fleet
    jobs.measure(call, again)
    return Fleet(load_attempts([folder.path], terms.select), terms)


def _job_count(folder: AcceptFolder, call: Call, host: str) -> int:
    """Count the call's jobs for this host, without those that Ctrl-C cancelled."""
    jobs = [folder.record.jobs[name] for name in call.jobs]
    return sum(job.host == host and job.ending not in (WITHDRAWN, STOPPED) for job in jobs)
