"""Slurm's own commands, and what their answers mean. No word is passed through a shell."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from ppo_atari.errors import Refused, RunFailed
from ppo_atari.launch.protocol import selects_a_device

_ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"),
    *("OUT_OF_MEMORY", "PREEMPTED"),
)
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


class Node(NamedTuple):
    state: str
    reason: str

    @property
    def is_down(self) -> bool:
        """Whether it is down or drained, and not just for a reboot."""
        return bool(_DOWN.fullmatch(self.state))


class Job(NamedTuple):
    id: str
    state: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def is_pending(self) -> bool:
        return self.state == "PENDING"

    def is_stuck(self, node: Node | None) -> bool:
        """Tell whether it is pending for a reason that waiting will not remove."""
        if not self.is_pending or self.reason in _PASSING_REASONS:
            return False
        if node and self.reason.startswith(_REASONS_OF_THE_NODE):
            return not _BUSY_OR_CHANGING.search(node.state)
        return True


def require() -> None:
    for name in ("sbatch", "squeue", "sinfo", "scancel"):
        if not shutil.which(name):
            raise Refused(
                f"Slurm's {name} is not on the PATH: run this on a login node. Without Slurm, run "
                "`ppo-atari bench` on each node, and `ppo-atari fleet` on their runs"
            )


def nodes() -> dict[str, Node]:
    by_name = {}
    for line in _call("sinfo", "--all", "--Node", "--noheader", "--format=%N|%T|%E"):
        name, state, reason = line.split("|", 2)
        by_name[name] = Node(state, reason)
    return by_name


def jobs(prefix: str) -> dict[str, Job]:
    """Return this user's jobs whose names start so, by the rest. Slurm soon forgets ended ones."""
    user = f"--user={os.getuid()}"
    by_name = {}
    for line in _call(
        "squeue", "--all", user, "--states=all", "--noheader", "--format=%j|%i|%T|%r"
    ):
        if line.startswith(prefix):
            name, job_id, state, reason = line.removeprefix(prefix).split("|", 3)
            by_name[name] = Job(job_id, state, reason)
    return by_name


def submit(options: Sequence[str], script: str) -> None:
    """Raise RunFailed, with Slurm's words, if it does not take the job."""
    _call("sbatch", *options, script=script)


def cancel(job: Job) -> None:
    _call("scancel", "--quiet", job.id)


def _call(*words: str, script: str = "") -> list[str]:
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
    return done.stdout.splitlines()


def _is_passed_on(variable: str) -> bool:
    if variable in _VARIABLES_OF_THE_CLUSTER:
        return True
    return not (variable.startswith(_HIDDEN_VARIABLES) or selects_a_device(variable))
