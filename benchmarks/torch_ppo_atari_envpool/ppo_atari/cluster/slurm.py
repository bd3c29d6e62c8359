"""Slurm's own commands, and what their answers mean. No word is passed through a shell."""

import math
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from ppo_atari.config.launch_protocol import selects_a_device
from ppo_atari.errors import Refused, RunFailed

TIME_LIMIT = "2:00:00"
_NOT_FOR_SBATCH = (
    *("--array", "-a", "--clusters", "-M", "--wait", "-W", "--wrap", "--test-only"),
    *("--help", "-h", "--usage", "--version", "-V"),
)

_ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"),
    *("OUT_OF_MEMORY", "PREEMPTED"),
)
# From these states, and from PENDING, a job goes on by itself. From any other it may not.
_UNDER_WAY = ("RUNNING", "CONFIGURING", "COMPLETING", "SUSPENDED", "SIGNALING", "STAGE_OUT")
# A pending job's reasons that end without anyone's help, and those that depend on its node.
_PASSING_REASONS = (
    *("None", "Priority", "Resources", "BeginTime", "Dependency", "Reservation", "Licenses"),
    *("Prolog", "Cleaning", "WaitingForScheduling"),
)
_REASONS_OF_THE_NODE = ("ReqNodeNotAvail", "Nodes required", "NodeDown")

# After a node's state, sinfo marks a reboot with @ or ^, a change of power with #, %, ! or ~, and a
# node that does not respond with *. Slurm itself sets such a node down if it does not come back.
_DOWN = re.compile(r"(down|drain|fail|inval)[^@^]*")
_BUSY_OR_CHANGING = re.compile(r"alloc|mix|comp|plan|reboot|[@^#%!~*]")

# A user's own variables could hide jobs or nodes, or make a job an array. Those of a job in which
# the caller runs would give each new job the caller's CPUs.
_HIDDEN_VARIABLES = (
    *("SQUEUE_", "SINFO_", "SCANCEL_", "SBATCH_ARRAY_INX", "SBATCH_WAIT"),
    *("SLURM_", "SLURMD_", "SRUN_"),
)
_VARIABLES_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")

_NEW_RECORD = "<ppo-atari>"


class NodeState(NamedTuple):
    state: str
    reason: str

    @property
    def is_down(self) -> bool:
        """Whether it is down or drained, and not just for a reboot."""
        return bool(_DOWN.fullmatch(self.state))


class QueuedJob(NamedTuple):
    id: str
    state: str
    reason: str
    nodes: str = ""
    """It is empty if the job never started."""
    time_used: str = ""
    time_limit: str = ""

    @property
    def had_all_its_time(self) -> bool:
        return _seconds(self.time_used) >= _seconds(self.time_limit)

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def is_pending(self) -> bool:
        return self.state == "PENDING"

    @property
    def state_and_reason(self) -> str:
        return f"{self.state}, for Slurm's reason: {self.reason}"

    def is_stuck(self, node: NodeState | None) -> bool:
        """Tell whether it is held up by something that waiting will not remove."""
        if not self.is_pending:
            return self.state not in _UNDER_WAY
        if self.reason in _PASSING_REASONS:
            return False
        if node and self.reason.startswith(_REASONS_OF_THE_NODE):
            return not _BUSY_OR_CHANGING.search(node.state)
        return True


def _seconds(duration: str) -> float:
    """Read a duration such as 1-02:03:04 or 3:04. Any other, such as UNLIMITED, is not a number."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", duration)
    if not match:
        return math.nan
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()


def require() -> None:
    for name in ("sbatch", "squeue", "sinfo", "scancel"):
        if not shutil.which(name):
            raise Refused(
                f"Slurm's {name} is not on the PATH: run this on a login node. Without Slurm, run "
                "`ppo-atari bench` on each node, and `ppo-atari fleet` on their runs"
            )


def sbatch_options(text: str | None) -> list[str]:
    """Return the options of --sbatch after our defaults, or refuse them."""
    try:
        given = shlex.split(text or "")
    except ValueError as error:
        raise Refused(f"--sbatch {text!r} cannot be split into words: {error}") from None
    for word in given:
        # sbatch takes any start of a long option, and a short one's value may follow at once.
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        if len(name) > 1 and any(refused.startswith(name) for refused in _NOT_FOR_SBATCH):
            raise Refused(
                f"--sbatch {word}: accept submits and follows one job for each host; drop it"
            )
    all_memory = [] if any(word.startswith("--mem") for word in given) else ["--mem=0"]
    return [f"--time={TIME_LIMIT}", *all_memory, *given]


def nodes() -> dict[str, NodeState]:
    by_name = {}
    # A reason can have several lines, so each node's record starts with a mark.
    output = _call("sinfo", "--all", "--Node", "--noheader", f"--format={_NEW_RECORD}%N|%T|%E")
    for record in output.split(_NEW_RECORD)[1:]:
        name, state, reason = record.split("|", 2)
        by_name[name] = NodeState(state, " ".join(reason.split()))
    return by_name


def jobs(prefix: str) -> dict[str, QueuedJob]:
    """Return this user's jobs whose names start so, by the rest. Slurm soon forgets ended ones."""
    options = ["--all", f"--user={os.getuid()}", "--states=all", "--noheader"]
    by_name = {}
    for line in _call("squeue", *options, "--format=%j|%i|%T|%N|%M|%l|%r").splitlines():
        if line.startswith(prefix):
            fields = line.removeprefix(prefix).split("|", 6)
            name, job_id, state, on_nodes, used, limit, reason = fields
            by_name[name] = QueuedJob(job_id, state, reason, on_nodes, used, limit)
    return by_name


def submit(options: Sequence[str], script: str) -> None:
    """Raise RunFailed, with Slurm's words, if it does not take the job."""
    _call("sbatch", *options, script=script)


def cancel(job: QueuedJob) -> None:
    _call("scancel", "--quiet", job.id)


def _call(*words: str, script: str = "") -> str:
    done = subprocess.run(
        words,
        input=script,
        capture_output=True,
        text=True,
        errors="surrogateescape",
        env={name: value for name, value in os.environ.items() if _is_passed_on(name)},
        start_new_session=True,  # Ctrl-C must not leave us unsure whether a job was submitted.
    )
    if done.returncode:
        raise RunFailed(f"{words[0]} failed: {'; '.join(done.stderr.strip().splitlines()[:3])}")
    return done.stdout


def _is_passed_on(variable: str) -> bool:
    if variable in _VARIABLES_OF_THE_CLUSTER:
        return True
    return not (variable.startswith(_HIDDEN_VARIABLES) or selects_a_device(variable))
