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

TUNING_VARIABLES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "ONEDNN_", "DNNL_", "ATEN_", "MALLOC_", "MILABENCH_CPU_"),
    *("CUDA_", "CUBLAS_", "CUDNN_", "NVIDIA_TF32_", "NCCL_", "GLOO_", "HIP_", "HSA_", "MIOPEN_"),
    *("TORCH_", "PYTORCH_"),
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


def variables_to_store(names: Iterable[str]) -> dict[str, str | None]:
    """Return these variables, with values only if they tune a library. Others may be secrets."""
    variables: dict[str, str | None] = {}
    for name in names:
        is_tuning = name.startswith(TUNING_VARIABLES)
        variables[name] = os.environ.get(name) if is_tuning else None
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
