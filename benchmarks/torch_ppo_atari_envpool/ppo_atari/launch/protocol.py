"""How a launcher starts a training process, and what it tells that process.

benchfile.py loads this file by its path, in milabench's interpreter. So it needs nothing but the
standard library, and NVML's bindings once voir has listed NVIDIA's GPUs through them.
"""

import dataclasses
import hashlib
import json
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

VARIABLE = "PPO_ATARI_LAUNCH"
MILABENCH, BENCH = "milabench", "ppo-atari bench"
# torchrun's TCP stores listen on every interface. So it keeps its own state in a file, and leaves
# the ranks' store to the first of them.
ONE_NODE = ("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1")
_NO_SHARED_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
HIP_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_VISIBLE_GPUS = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)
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
    listed_gpus: int | None = None
    """How many the launcher found, if the run is meant to use all of the node's."""
    slurm_gpus: int = 0
    output_dir: str | None = None
    caller_dir: str | None = None
    """Where the user typed the command. voir has to run in the pack."""
    typed_flags: list[str] = field(default_factory=list)
    """The user's flags, which override the workload's."""
    workload_flags: list[str] | None = None
    """The named workload's own, so that the result can say what the user changed."""
    launcher_pid: int | None = None
    torchrun_pid: int | None = None
    """The end of either of these processes also ends this one."""
    variables: list[str] = field(default_factory=list)
    """The names in the workload's `env:`."""
    warnings: list[str] = field(default_factory=list)
    """About the launcher's settings that cannot be honoured."""
    name: str | None = None
    """MILABENCH or BENCH. None for a process that was started directly."""
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1

    @property
    def local_index(self) -> int:
        """This process's place in `devices`."""
        return self.devices.index(self.device) if self.device in self.devices else self.local_rank

    @property
    def is_on_one_node(self) -> bool:
        return len(self.devices) >= self.world_size

    @property
    def stream(self) -> int:
        """A number that no sibling or other rank has."""
        return self.rank if self.world_size > 1 else self.local_index

    def as_variables(self) -> dict[str, str]:
        """Percent-encoded JSON, which crosses ssh and milabench's placeholders unchanged."""
        return {VARIABLE: urllib.parse.quote(json.dumps(dataclasses.asdict(self)))}


def decoded(text: str) -> dict[str, Any]:
    return dict(json.loads(urllib.parse.unquote(text)))


def slurm_gpus(environ: Mapping[str, str]) -> int:
    """How many Slurm gave the job on this node, less those that a visibility variable hides."""

    def listed_in(name: str) -> int:
        return len({*environ.get(name, "").replace(" ", "").split(",")} - {"", "-1"})

    count = environ.get("SLURM_GPUS_ON_NODE", "")
    given = (
        int(count)
        if count.isdecimal()
        else listed_in("SLURM_STEP_GPUS") or listed_in("SLURM_JOB_GPUS")
    )
    return min([given, *(listed_in(name) for name in _VISIBLE_GPUS if name in environ)])


def selects_a_device(variable: str) -> bool:
    """Tell whether this variable only chooses a process's device, as a launcher's does."""
    return variable in (*_VISIBLE_GPUS, "CPU_VISIBLE_DEVICE")


def only_these(gpus: Sequence[Mapping[str, Any]], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that show a process just these of voir's GPUs."""
    variable = gpus[0].get("selection_variable") if gpus else None
    if not variable:
        return {}
    names = [str(gpu["device"]) for gpu in gpus]
    if variable == "CUDA_VISIBLE_DEVICES":
        # voir numbers them as NVML does, and CUDA may not. So only the user's numbers are kept.
        named = environ.get(variable, "").split(",")
        names = [name if name in named else _nvidia_uuid(int(name)) for name in names]
    found = {variable: ",".join(names)}
    for name in HIP_VARIABLES if variable == "ROCR_VISIBLE_DEVICES" else ():
        if name in environ:  # It counts among those that are left.
            found[name] = ",".join(map(str, range(len(gpus))))
    return found


def _nvidia_uuid(number: int) -> str:
    import pynvml

    return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(number)))


def changed_name(name: str, changes: Mapping[str, Any]) -> str:
    """milabench pools runs by name, so a workload with other flags must not keep its own."""
    digest = hashlib.sha256(json.dumps(changes, sort_keys=True).encode()).hexdigest()
    return f"{name}-changed-{digest[:6]}" if changes else name


def unchanged_name(name: str) -> str:
    return re.sub(r"-changed-[0-9a-f]{6}$", "", name)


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
    settings = ["env", _NO_SHARED_STORE] if rendezvous == ONE_NODE else []
    return [*settings, python, "-m", "torch.distributed.run", *options, "--"]
