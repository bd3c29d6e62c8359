"""Each process gets the GPU that the user named, or the node's runs say why there is none."""

import importlib
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import stand_in_nvml
from ppo_atari.config import RunConfig
from ppo_atari.errors import Refused
from ppo_atari.launch.commands import commands_for, find_gpus
from ppo_atari.launch.workloads import find_workload
from ppo_atari.runtime.device import convolution_precision
from ppo_atari.runtime.launcher_variables import read_launcher
from ppo_atari.runtime.torch_settings import MIOPEN_FOLDERS, torch_settings
from support import strict

VOIR = importlib.import_module("voir.instruments.gpu")
CUDA, ROCR, HIP = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "ROCR", "HIP"))


def selections():
    """The variables by which each process of `bench` gets its GPU."""
    commands = commands_for(find_workload(None, None), [], find_gpus(None, RunConfig()), Path())
    return [
        {name: value for name, value in command.environment.items() if "VISIBLE" in name}
        for command in commands
    ]


@pytest.mark.parametrize(
    ("given", "expected"),
    [("GPU-b,GPU-c", ["GPU-b", "GPU-c"]), ("0,2", ["0", "2"]), (None, ["GPU-a", "GPU-b", "GPU-c"])],
)
def test_a_process_sees_the_nvidia_gpu_that_was_named(monkeypatch, given, expected):
    monkeypatch.setenv("MILABENCH_GPU_ARCH", "cuda")
    monkeypatch.setattr(VOIR, "DEVICESMI", None)  # voir keeps its first backend.
    monkeypatch.setenv(CUDA, given) if given else monkeypatch.delenv(CUDA, raising=False)
    with stand_in_nvml.installed(*(stand_in_nvml.Gpu(f"GPU-{letter}") for letter in "abc")):
        assert selections() == [{CUDA: name} for name in expected]


@pytest.mark.parametrize(
    ("listed", "given", "expected"),
    [
        (range(8), {HIP: "2,3"}, [{ROCR: "2", HIP: "0"}, {ROCR: "3", HIP: "0"}]),
        ([4, 6], {ROCR: "4,6", HIP: "1"}, [{ROCR: "6", HIP: "0"}]),
    ],
)
def test_a_process_sees_the_amd_gpu_that_was_named(monkeypatch, listed, given, expected):
    gpus = {number: {"device": number, "selection_variable": ROCR} for number in listed}
    monkeypatch.setattr(VOIR, "get_gpu_info", lambda _: {"arch": "rocm", "gpus": gpus})
    for name in (CUDA, ROCR, HIP):
        monkeypatch.setenv(name, given[name]) if name in given else monkeypatch.delenv(name, False)
    assert selections() == expected


def test_a_node_whose_gpus_cannot_be_listed_leaves_a_run_that_says_why(run, monkeypatch):
    def lost(_arch):
        raise OSError("GPU is lost")

    monkeypatch.setattr(VOIR, "get_gpu_info", lost)
    monkeypatch.setenv("SLURMD_NODENAME", "node07")
    run("bench", status=1)
    found = strict(run("fleet", "base", "--json", status=1).out)
    assert found["failing_hosts"] == "node07"
    assert "cannot be listed: GPU is lost" in found["nodes"][0]["reasons"][0]["text"]


def test_miopen_gets_a_local_database_unless_the_user_chose_one(monkeypatch):
    database, kernels = MIOPEN_FOLDERS
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setenv(kernels, "chosen")
    with torch_settings(RunConfig(), torch.device("cpu"), 1):
        assert (Path(os.environ[database]).is_dir(), os.environ[kernels]) == (True, "chosen")
    assert database not in os.environ


@pytest.mark.parametrize(("hip", "searches"), [(None, True), ("6.4", False)])
def test_miopen_is_never_asked_for_an_exhaustive_search(monkeypatch, hip, searches):
    monkeypatch.setattr(torch.version, "hip", hip)
    with torch_settings(RunConfig(torch_deterministic=False), torch.device("cpu"), 1):
        cudnn = torch.backends.cudnn
        assert (cudnn.benchmark, cudnn.deterministic) == (searches, False)


@pytest.mark.parametrize(
    ("hip", "major", "expected"), [(None, 9, "tf32"), (None, 7, "fp32"), ("6.4", 9, "fp32")]
)
def test_convolutions_have_tf32_only_on_nvidias_ampere_and_later(monkeypatch, hip, major, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    assert convolution_precision(torch.device("cuda"), "tf32") == expected


def test_a_world_size_without_a_rank_takes_sruns_or_is_refused():
    in_a_batch_script = {"WORLD_SIZE": "2", "SLURM_PROCID": "1"}
    assert read_launcher(in_a_batch_script | {"SLURM_STEP_ID": "0"}).rank == 1
    with pytest.raises(Refused, match="has no RANK"):
        read_launcher(in_a_batch_script)
