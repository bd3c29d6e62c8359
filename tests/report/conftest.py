import pytest

from ppo_atari.util.hostlist import expand_hosts
from support import strict


@pytest.fixture
def fleet(run):
    """Judge the folder `fleet`, and return each node's JSON by its host."""

    def fleet(*words, status=1):
        found = strict(run("fleet", "fleet", "--json", *words, status=status).out)
        assert found["passed"] == (found["verdict"] == "pass") == (status == 0)
        for key, verdict in (("failing_hosts", "fail"), ("rerun_hosts", "inconclusive")):
            labels = {node["host"] for node in found["nodes"] if node["verdict"] == verdict}
            hosts = {label.split(" (")[0] for label in labels if not label.endswith("/")}
            assert set(expand_hosts(found[key])) == hosts
        return {node["host"]: node for node in found["nodes"]}

    return fleet
