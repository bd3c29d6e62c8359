"""The facts about hardware and software that are stored with a result."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

from ppo_atari.results.records import Machine
from ppo_atari.version import __version__

# A variable of a workload's `env:` is stored with its value if its name starts so.
TUNING_VARIABLES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "ONEDNN_", "DNNL_", "ATEN_", "MALLOC_", "MILABENCH_CPU_"),
    *("CUDA_", "CUBLAS_", "CUDNN_", "NVIDIA_TF32_", "NCCL_", "GLOO_", "HIP_", "HSA_", "MIOPEN_"),
    *("TORCH_", "PYTORCH_"),
)

# These are stored from the shell too. They are whole names, since a prefix could catch a secret or
# a path. A thread count is not among them: launchers set one for each process, and we ignore it.
SHELL_VARIABLES = (
    *("CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUBLAS_WORKSPACE_CONFIG"),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    *("TORCH_CUDNN_V8_API_DISABLED", "TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"),
    *("HIP_LAUNCH_BLOCKING", "HIP_FORCE_DEV_KERNARG", "AMD_SERIALIZE_KERNEL", "HSA_ENABLE_SDMA"),
    *("MIOPEN_FIND_MODE", "PYTORCH_MIOPEN_SUGGEST_NHWC", "PYTORCH_TUNABLEOP_ENABLED"),
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"),
    *("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"),
    *("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"),
    *("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "MALLOC_ARENA_MAX"),
)


def host_name() -> str:
    """Return this node's name. Under Slurm, it is the name that Slurm uses."""
    return os.environ.get("SLURMD_NODENAME") or platform.node()


def describe_machine(accelerator: str | None = None) -> Machine:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    return Machine(
        hostname=host_name(),
        cpu=_cpuinfo_value(cpuinfo, "model name") or platform.machine(),
        cpu_id=cpu_id(cpuinfo),
        architecture=platform.machine(),
        logical_cpus=os.cpu_count(),
        physical_cores=psutil.cpu_count(logical=False),
        memory_bytes=psutil.virtual_memory().total,
        kernel=platform.release(),
        accelerator=accelerator,
    )


def installed_versions() -> dict[str, str]:
    versions = {"ppo_atari": __version__, "python": platform.python_version()}
    for name in ("torch", "envpool", "numpy", "voir"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = "unknown"
    return versions


def slurm_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def variables_to_store(of_the_workload: Iterable[str]) -> dict[str, str | None]:
    """Return the workload's variables and the shell's tuning variables.

    One that does not tune a library may be a secret, so its value is left out.
    """
    variables: dict[str, str | None] = {}
    for name in of_the_workload:
        variables[name] = os.environ.get(name) if name.startswith(TUNING_VARIABLES) else None
    for name in SHELL_VARIABLES:
        if os.environ.get(name):
            variables[name] = os.environ[name]
    return variables


def cpu_id(cpuinfo: str) -> str | None:
    """Return the numbers of the CPU's kind, as in "family 6, model 143".

    A virtual machine often hides the model's name, and an ARM CPU has none.
    """
    numbers = []
    for key in ("cpu family", "model", "CPU implementer", "CPU part"):
        value = _cpuinfo_value(cpuinfo, key)
        if value:
            numbers.append(f"{key.split()[-1]} {value}")
    return ", ".join(numbers) or None


def _cpuinfo_value(cpuinfo: str, key: str) -> str:
    """Return the value under this key, or all of them where the cores are of several kinds."""
    values = re.findall(rf"(?m)^{key}\s*:[ \t]*(.*\S)", cpuinfo)
    return " and ".join(sorted(set(values)))
