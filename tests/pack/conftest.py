import os
import shutil

import pytest

from children import executed
from ppo_atari.util.folders import PACK
from support import MILABENCH, STAND_INS


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """milabench's base, installed with `--base .` from a copy of the pack alone."""
    folder = tmp_path_factory.mktemp("base")
    pack = shutil.copytree(PACK, folder / "benchmarks" / PACK.name)
    install = [MILABENCH, "install", "--config", pack / "dev.yaml", "--base", "."]
    environment = os.environ | {"MILABENCH_GPU_ARCH": "cpu"}
    executed(install, folder / "install.log", cwd=folder, env=environment).succeeds(1800)
    return folder


@pytest.fixture
def through_milabench(clean_surroundings, base, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS))
    monkeypatch.setenv("MILABENCH", MILABENCH)
    monkeypatch.setenv("MILABENCH_BASE", str(base))
    monkeypatch.setenv("COLUMNS", "200")
