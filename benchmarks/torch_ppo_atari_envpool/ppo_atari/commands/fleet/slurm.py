"""Slurm's own commands. Their words are passed as a list, and never through a shell."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from ppo_atari.errors import Refused, RunFailed

_UNAVAILABLE = re.compile(r"down|drain|fail|future|inval|maint|unknown|\*")
_ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"),
    *("OUT_OF_MEMORY", "PREEMPTED"),
)


class Job(NamedTuple):
    id: str
    state: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def require() -> None:
    for name in ("sbatch", "squeue", "sinfo", "scancel"):
        if not shutil.which(name):
            raise Refused(
                f"Slurm's {name} is not on the PATH: run this on a login node. Without Slurm, run "
                "`ppo-atari bench` on each node, and `ppo-atari fleet` on their runs"
            )


def nodes() -> dict[str, str | None]:
    """By name, why each cannot run a job, or None if it can."""
    lines = _call("sinfo", "--all", "--Node", "--noheader", "--format=%N|%T|%E")
    rows = (line.split("|", 2) for line in lines)
    return {
        name: f"{state} ({why})" if _UNAVAILABLE.search(state) else None
        for name, state, why in rows
    }


def jobs(prefix: str) -> dict[str, Job]:
    """This user's whose names start so, by the rest of the name. Slurm soon forgets ended ones."""
    own = f"--user={os.getuid()}"
    lines = _call("squeue", "--all", own, "--states=all", "--noheader", "--format=%j|%i|%T|%r")
    rows = (line.removeprefix(prefix).split("|", 3) for line in lines if line.startswith(prefix))
    return {name: Job(*facts) for name, *facts in rows}


def submit(options: Sequence[str], script: str) -> None:
    _call("sbatch", *options, script=script)


def cancel(ids: Sequence[str]) -> None:
    if ids:
        _call("scancel", "--quiet", *ids)


def _call(*words: str, script: str = "") -> list[str]:
    # A user's own variables could hide some of the jobs or nodes, or make a job an array.
    filters = ("SQUEUE_", "SINFO_", "SCANCEL_", "SBATCH_ARRAY_INX", "SBATCH_WAIT")
    done = subprocess.run(
        words,
        input=script,
        capture_output=True,
        text=True,
        errors="surrogateescape",
        env={name: value for name, value in os.environ.items() if not name.startswith(filters)},
        start_new_session=True,  # Ctrl-C must not leave us unsure whether a job was submitted.
    )
    if done.returncode:
        raise RunFailed(f"{words[0]} failed: {'; '.join(done.stderr.strip().splitlines()[:3])}")
    return done.stdout.splitlines()
