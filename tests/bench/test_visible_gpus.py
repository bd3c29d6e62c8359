"""Each process gets the GPU that the user named, or the node's runs say why there is none."""

import importlib
import os
from pathlib import Path

import pytest
import torch

from ppo_atari import Config
from ppo_atari.bench.processes import commands_for, find_gpus
from ppo_atari.bench.workloads import find_workload
from ppo_atari.errors import Refused
from ppo_atari.runtime.device import MIOPEN_FOLDERS, torch_settings
from ppo_atari.runtime.launcher import read_launcher
from support import strict

VOIR = importlib.import_module("voir.instruments.gpu")
CUDA, ROCR, HIP = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "ROCR", "HIP"))


@pytest.mark.parametrize(
    ("arch", "listed", "given", "expected"),
    [
        ("cuda", [2, 5], {CUDA: "GPU-2,GPU-5"}, [{CUDA: "GPU-2"}, {CUDA: "GPU-5"}]),
        ("cuda", [2, 5], {CUDA: "2,5"}, [{CUDA: "2"}, {CUDA: "5"}]),
        ("cuda", [0], {}, [{CUDA: "GPU-0"}]),
        ("rocm", range(8), {HIP: "2,3"}, [{ROCR: "2", HIP: "0"}, {ROCR: "3", HIP: "0"}]),
        ("rocm", [4, 6], {ROCR: "4,6", HIP: "1"}, [{ROCR: "6", HIP: "0"}]),
    ],
)
def test_a_process_sees_the_gpu_that_was_named(monkeypatch, arch, listed, given, expected):
    key, variable = ("GPU-{}".format, CUDA) if arch == "cuda" else (int, ROCR)
    gpus = {key(n): {"device": n, "selection_variable": variable} for n in listed}
    monkeypatch.setattr(VOIR, "get_gpu_info", lambda _: {"arch": arch, "gpus": gpus})
    for name in (CUDA, ROCR, HIP):
        monkeypatch.setenv(name, given[name]) if name in given else monkeypatch.delenv(name, False)
    commands = commands_for(find_workload(None, None), [], find_gpus(None, Config()), Path())
    found = [{x: y for x, y in one.environment.items() if "VISIBLE" in x} for one in commands]
    assert found == expected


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
    with torch_settings(Config(), torch.device("cpu"), 1):
        assert (Path(os.environ[database]).is_dir(), os.environ[kernels]) == (True, "chosen")
    assert database not in os.environ


def test_a_world_size_without_a_rank_takes_sruns_or_is_refused():
    in_a_batch_script = {"WORLD_SIZE": "2", "SLURM_PROCID": "1"}
    assert read_launcher(in_a_batch_script | {"SLURM_STEP_ID": "0"}).rank == 1
    with pytest.raises(Refused, match="has no RANK"):
        read_launcher(in_a_batch_script)
