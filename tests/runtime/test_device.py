"""Which device a process takes, given what Slurm, its launcher and torch say."""

from functools import partial

import pytest
import torch
import voir.instruments.gpu  # noqa: F401  (A test patches it by name.)

import stand_in_nvml
from ppo_atari import Refused
from ppo_atari.config import RunConfig
from ppo_atari.launch.commands import commands_for, find_gpus
from ppo_atari.launch.workloads import find_workload
from ppo_atari.runtime import device
from ppo_atari.runtime.launcher_variables import read_launcher
from ppo_atari.runtime.torch_settings import torch_settings

ONE, FOUR = {"SLURM_JOB_GPUS": "0"}, {"SLURM_JOB_GPUS": "0,1,2,3"}


@pytest.fixture
def chosen(monkeypatch):
    """The device, or the refusal, where torch sees so many GPUs."""

    def chosen(count, variables, **flags):
        accelerator = torch.device("cuda") if count else None
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
        try:
            return str(device.choose(RunConfig(**flags), read_launcher(variables)))
        except Refused as refusal:
            return str(refusal)

    return chosen


@pytest.mark.parametrize(
    ("count", "variables", "asked", "expected"),
    [
        (0, {}, None, "cpu"),
        (0, ONE, None, "this process was assigned a GPU"),
        (0, {"SLURM_GPUS_ON_NODE": "1"}, None, "this process was assigned a GPU"),
        (0, ONE | {"CUDA_VISIBLE_DEVICES": "0"}, None, "this process was assigned a GPU"),
        (0, ONE, "cpu", "cpu"),
        (0, ONE | {"CUDA_VISIBLE_DEVICES": ""}, None, "cpu"),
        (0, ONE | {"CUDA_VISIBLE_DEVICES": "-1"}, None, "cpu"),
        (3, FOUR, None, "Slurm assigned 4 GPUs, but torch sees only 3"),
        (3, FOUR | {"ROCR_VISIBLE_DEVICES": "0,1,2,3"}, "cuda", "Slurm assigned 4 GPUs"),
        (3, FOUR, "cuda:1", "cuda:1"),
        (1, FOUR | {"CUDA_VISIBLE_DEVICES": "2"}, None, "cuda:0"),
        (1, FOUR | {"SLURM_STEP_GPUS": "2"}, None, "cuda:0"),
        (4, FOUR, None, "cuda:0"),
    ],
)
def test_a_job_uses_the_gpus_that_slurm_gave_it(chosen, count, variables, asked, expected):
    assert chosen(count, variables, device=asked).startswith(expected)


def test_a_driver_that_is_too_old_is_named_with_both_versions(chosen, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with stand_in_nvml.installed():
        assert "built for CUDA 13.0, and driver 580.65.06 supports CUDA up to 12.4" in chosen(
            0, ONE
        )


@pytest.mark.parametrize(
    ("listed", "seen", "job", "processes", "expected"),
    [
        (0, 8, {}, None, ["torch sees 8 GPUs, but voir lists none"]),
        (0, 1, ONE, None, ["cuda:0"]),
        (0, 8, {}, 2, ["cuda:0", "cuda:1"]),
        (0, 1, {}, 2, ["cuda:0", "--device cuda:1: torch sees 1 device"]),
        (2, 1, FOUR, None, ["Slurm assigned 4 GPUs, but voir lists only 2"] * 2),
        (2, 1, FOUR, 2, ["cuda:0"] * 2),
        (4, 1, FOUR, None, ["cuda:0"] * 4),
    ],
)
def test_bench_measures_every_gpu_or_refuses(
    chosen, monkeypatch, tmp_path, listed, seen, job, processes, expected
):
    monkeypatch.setattr("voir.instruments.gpu.DEVICESMI", None)  # voir keeps its first backend.
    monkeypatch.setattr("os.environ", job | {"MILABENCH_GPU_ARCH": "cuda" if listed else "cpu"})
    with stand_in_nvml.installed(*(stand_in_nvml.Gpu(f"GPU-{n}") for n in range(listed))):
        gpus = find_gpus(processes, RunConfig())
        commands = commands_for(find_workload(None, None), [], gpus, tmp_path)
    for command, start in zip(commands, expected, strict=True):
        assert chosen(seen, job | command.environment).startswith(start)


def float32_switches():
    backends = torch.backends
    owners = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    return [owner.fp32_precision for owner in owners]


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
@pytest.mark.parametrize("callers", ["none", "tf32"])
def test_torchs_older_switches_agree_with_the_newer(request, precision, callers):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = callers  # After "tf32" alone, the older switch's getter raises.
    before, is_tf32 = float32_switches(), precision == "tf32"
    with torch_settings(RunConfig(precision=precision), torch.device("cpu"), 1):
        assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == is_tf32
        assert torch.get_float32_matmul_precision() == ("high" if is_tf32 else "highest")
        assert float32_switches() == ["tf32" if is_tf32 else "ieee"] * 3 + ["ieee"]
    assert float32_switches() == before
