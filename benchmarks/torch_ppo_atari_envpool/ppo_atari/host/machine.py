"""The facts about hardware and software that are stored with a result."""

import importlib.metadata
import os
import platform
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
    """Under Slurm, the name by which Slurm knows this node."""
    return os.environ.get("SLURMD_NODENAME") or platform.node()


def describe_machine(accelerator: str | None = None) -> Machine:
    return Machine(
        hostname=host_name(),
        cpu=_cpu_model(),
        architecture=platform.machine(),
        logical_cpus=os.cpu_count(),
        physical_cores=psutil.cpu_count(logical=False),
        memory_bytes=psutil.virtual_memory().total,
        kernel=platform.release(),
        accelerator=accelerator,
    )


def installed_versions() -> dict[str, str]:
    found = {"ppo_atari": __version__, "python": platform.python_version()}
    for name in ("torch", "envpool", "numpy", "voir"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = "unknown"
    return found


def slurm_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def variables_to_store(names: Iterable[str]) -> dict[str, str | None]:
    """With a value only for those that tune a library. Any other may be a secret."""
    return {
        name: os.environ.get(name) if name.startswith(TUNING_VARIABLES) else None for name in names
    }


def _cpu_model() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
