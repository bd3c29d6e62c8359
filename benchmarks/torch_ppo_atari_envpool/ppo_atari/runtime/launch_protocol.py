"""How a launcher starts a training process, and what it tells that process.

benchfile.py loads this file by its path, in milabench's interpreter. So it imports nothing but the
standard library.
"""

import dataclasses
import json
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

VARIABLE = "PPO_ATARI_LAUNCH"
# A free port on loopback. torchrun's own --standalone needs the host's name to resolve.
ONE_NODE = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
# The first flag of each pair gives way when the user types the second. A test holds this to the
# flags' own declarations, which cannot be imported here.
HIDING = {
    "--num-iterations": "--total-timesteps",
    "--num-envs": "--envs-per-cpu",
    "--num-minibatches": "--minibatch-size",
    "--minibatch-size": "--num-minibatches",
}


@dataclass(frozen=True)
class LauncherInfo:
    device: str | None = None
    """This process's device under the per-GPU plan. A label, not a rank: GPUs 1 and 2 give 1, 2."""
    devices: list[str] = field(default_factory=list)
    """The devices of all the processes that share this machine."""
    meeting: str | None = None
    """A new folder, if these processes were started together and are to wait for each other."""
    gpu_assigned: bool = False
    output_dir: str | None = None
    caller_dir: str | None = None
    """Where the user typed the command. voir has to run in the pack."""
    typed_flags: list[str] = field(default_factory=list)
    """The user's flags, which override the workload's."""
    workload_flags: list[str] | None = None
    """The named workload's own, so that the result can say what the user changed."""
    launcher_pid: int | None = None
    """A process whose end also ends this one."""
    warnings: list[str] = field(default_factory=list)
    """About the launcher's settings that cannot be honoured."""
    shows_progress: bool = False
    """Whether the launcher draws the progress from our events, so that we need not."""
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1

    @property
    def local_index(self) -> int:
        """This process's place in `devices`."""
        return self.devices.index(self.device) if self.device in self.devices else self.local_rank

    @property
    def stream(self) -> int:
        """A number that no sibling or other rank has."""
        return self.rank if self.world_size > 1 else self.local_index

    def as_variables(self) -> dict[str, str]:
        """Percent-encoded JSON, which crosses ssh and milabench's placeholders unchanged."""
        return {VARIABLE: urllib.parse.quote(json.dumps(dataclasses.asdict(self)))}


def decoded(text: str) -> dict[str, Any]:
    return dict(json.loads(urllib.parse.unquote(text)))


def by_flag(words: Sequence[str]) -> dict[str, list[str]]:
    """Each flag's last words, under its name with dashes and without --no-."""
    groups: dict[str, list[str]] = {}
    name = ""
    for word in words:
        if word.startswith("--"):
            name = word.partition("=")[0].replace("_", "-").replace("--no-", "--", 1)
            groups.pop(name, None)
        groups.setdefault(name, []).append(word)
    return groups


def overridden(workload: Sequence[str], typed: Sequence[str]) -> list[str]:
    """The words that really run, which the launcher's log must show."""
    changed = by_flag(typed)
    kept = [
        words
        for name, words in by_flag(workload).items()
        if not {name, HIDING.get(name)} & set(changed)
    ]
    return [*(word for words in kept for word in words), *typed]


def torchrun(python: str, ranks: int, rendezvous: Sequence[str] = ONE_NODE) -> list[str]:
    """The words to put before a command, so that this node runs it as so many ranks."""
    options = ["--no-python", f"--nproc-per-node={ranks}", *rendezvous]
    return [python, "-m", "torch.distributed.run", *options, "--"]
