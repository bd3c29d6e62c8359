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
MILABENCH = "milabench"
BENCH = "ppo-atari bench"
# torchrun's TCP stores listen on every interface. So it keeps its own state in a file, and leaves
# the ranks' store to the first of them.
ONE_NODE = (
    *("--nnodes=1", "--node-rank=0"),
    *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
)
_NO_SHARED_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
HIP_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_VISIBLE_GPUS = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)


@dataclass(frozen=True)
class LauncherInfo:
    """What a launcher tells a training process, through one environment variable."""

    device: str | None = None
    """This process's device under the per-GPU plan. A label, not a rank: GPUs 1 and 2 give 1, 2."""
    devices: list[str] = field(default_factory=list)
    """The devices of all the processes that share this machine."""
    meeting: str | None = None
    """A new folder, if these processes were started together and are to wait for each other."""
    starts_ranks: bool = False
    """Whether the workload's plan has ranks. If not, an inherited RANK is only a pod's."""
    gpu_assigned: bool = False
    listed_gpus: int | None = None
    """How many GPUs the launcher found, if the run is meant to use all of the node's."""
    slurm_gpus: int = 0
    output_dir: str | None = None
    caller_dir: str | None = None
    """Where the user typed the command. voir has to run in the pack."""
    typed_flags: list[str] = field(default_factory=list)
    """The user's flags. They follow the workload's on the command line, and override them."""
    workload_flags: list[str] | None = None
    """The named workload's flags, so that the result can say what the user changed."""
    launcher_pid: int | None = None
    torchrun_pid: int | None = None
    """The end of either of these processes also ends this one."""
    variables: list[str] = field(default_factory=list)
    """The names in the workload's `env:`."""
    warnings: list[str] = field(default_factory=list)
    """Warnings about the launcher's settings that cannot be honoured."""
    name: str | None = None
    """MILABENCH or BENCH. None for a process that was started directly."""
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1

    @property
    def local_index(self) -> int:
        """Return this process's place in `devices`."""
        if self.device in self.devices:
            return self.devices.index(self.device)
        return self.local_rank

    @property
    def is_on_one_node(self) -> bool:
        return len(self.devices) >= self.world_size

    @property
    def stream(self) -> int:
        """Return a number that no sibling or other rank has."""
        return self.rank if self.world_size > 1 else self.local_index

    def as_variables(self) -> dict[str, str]:
        """Return the variable that carries this information to a process."""
        text = json.dumps(dataclasses.asdict(self))
        # Percent-encoded text passes unchanged through ssh and milabench's placeholders.
        return {VARIABLE: urllib.parse.quote(text)}


def decoded(text: str) -> dict[str, Any]:
    return dict(json.loads(urllib.parse.unquote(text)))


def slurm_gpus(environ: Mapping[str, str]) -> int:
    """Count the GPUs that Slurm gave the job on this node, less those that a variable hides."""
    on_node = environ.get("SLURM_GPUS_ON_NODE", "")
    if on_node.isdecimal():
        count = int(on_node)
    else:
        in_step = _count_gpus(environ.get("SLURM_STEP_GPUS", ""))
        count = in_step or _count_gpus(environ.get("SLURM_JOB_GPUS", ""))
    for variable in _VISIBLE_GPUS:
        if variable in environ:
            count = min(count, _count_gpus(environ[variable]))
    return count


def _count_gpus(gpu_list: str) -> int:
    names = set(gpu_list.replace(" ", "").split(","))
    return len(names - {"", "-1"})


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
    variables = {variable: ",".join(names)}
    if variable == "ROCR_VISIBLE_DEVICES":
        # HIP's variables number the GPUs that ROCR's leaves visible, from 0.
        renumbered = ",".join(str(number) for number in range(len(gpus)))
        for hip_variable in HIP_VARIABLES:
            if hip_variable in environ:
                variables[hip_variable] = renumbered
    return variables


def _nvidia_uuid(number: int) -> str:
    import pynvml

    return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(number)))


def changed_name(name: str, changes: Mapping[str, Any]) -> str:
    """Return the name to report. milabench groups runs by name, so a change needs another one."""
    if not changes:
        return name
    digest = hashlib.sha256(json.dumps(changes, sort_keys=True).encode()).hexdigest()
    return f"{name}-changed-{digest[:6]}"


def unchanged_name(name: str) -> str:
    return re.sub(r"-changed-[0-9a-f]{6}$", "", name)


def torchrun(python: str, ranks: int, rendezvous: Sequence[str] = ONE_NODE) -> list[str]:
    """Return the words to put before a command, so that this node runs it as so many ranks."""
    # torchrun takes an option that is left out from a PET_ variable, which a pod may have.
    options = ["--no-python", f"--nproc-per-node={ranks}", "--rdzv-endpoint=", *rendezvous]
    settings = ["env", _NO_SHARED_STORE] if rendezvous == ONE_NODE else []
    return [*settings, python, "-m", "torch.distributed.run", *options, "--"]
