"""A cluster's whole life, from the manual's own text, under a real Slurm and on pretend GPUs."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import cluster
import pretend_node
from ppo_atari.util.folders import PACK
from support import STAND_INS

pytestmark = [*cluster.MARKS, pytest.mark.toy_atari]

SIZES = {
    "--num-envs": 2,
    "--num-steps": 2,
    "--num-minibatches": 1,
    "--update-epochs": 1,
    "--num-iterations": 11,
    "--warmup-iterations": 1,
    "--probe": None,
    "--self-check": None,
}
TICK = 2e-6  # At this pace a healthy GPU is well above the contract's floors.


@pytest.fixture
def follow(slurm, spawn, monkeypatch):
    """Run a block of the manual, on three nodes and with small workloads of one repeat."""
    pack = Path("pack").absolute()
    shutil.copytree(PACK, pack, ignore=shutil.ignore_patterns("base", ".*"))
    for name, sizes in (("fixed", SIZES), ("resnet", SIZES | {"--network-width": 1})):
        file = pack / "configs" / f"{name}.yaml"
        entries = yaml.safe_load(file.read_text())
        entries[f"{PACK.name}-{name}"]["argv"].update(sizes)
        file.write_text(yaml.safe_dump(entries))
    Path("bin").mkdir()
    Path("bin/ppo-atari").write_text(f'#!/bin/sh\nexec {sys.executable} -m ppo_atari "$@"\n')
    Path("bin/ppo-atari").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", f"{STAND_INS}:{pack}")
    monkeypatch.setenv("STAND_IN_TICK", str(TICK))

    def follow(phrase, status=0):
        block = cluster.in_the_manual(phrase).replace("node[01-64]", "node[01-03]")
        child = spawn("sh", "-c", block.replace(" accept ", " accept --repeat 1 "))
        assert child.wait(300) == status, child.output
        return child.output

    return follow


@pytest.mark.timeout(600)
def test_delivery_a_repair_and_the_monthly_check(slurm, follow, monkeypatch):
    gpus = {host: [{"uuid": f"GPU-{host}"}] for host in cluster.NODES}
    pretend_node.describe(monkeypatch, gpus | {"node03": [{"uuid": "GPU-bad", "speed": 0.1}]})
    slurm.reserve("delivery", "node[01-03]")
    follow("cat > contract.json")
    said = follow("--baseline contract.json", status=1)
    assert "2 of 3 nodes passed; 1 failed (1 slow)" in said
    assert said.splitlines()[-1] == "node03"

    pretend_node.describe(monkeypatch, gpus)
    follow("--hosts node03")
    page = Path("acceptance/fleet.html").read_text()
    assert "3 of 3 nodes passed, 1 of them after an earlier failure." in page
    assert "under the minimum of 19,000" in page
    assert "node03 no longer has GPU bad, and now has GPU node03" in page
    assert len(list(Path("acceptance/logs").iterdir())) == 4

    follow("--save-baseline")
    slurm.restore()
    pretend_node.describe(monkeypatch, gpus, driver="590.10")
    follow("--base monthly")
    said = Path("monthly.txt").read_text()
    assert said.startswith("3 of 3 nodes passed.")
    assert said.count("driver from 580.65.06 to 590.10") == 1

    slurm.set_state("node02", "down")
    said = follow("--base monthly", status=1)
    assert "2 of 3 nodes passed; 1 failed (1 missing_node)" in said
    assert "a broken fan" in said
