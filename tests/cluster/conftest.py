import pytest

import cluster


@pytest.fixture(scope="session")
def running():
    with cluster.running() as started:
        yield started


@pytest.fixture
def slurm(running, monkeypatch):
    for name, value in running.variables.items():
        monkeypatch.setenv(name, value)
    yield running
    running.clear()
    running.restore()
