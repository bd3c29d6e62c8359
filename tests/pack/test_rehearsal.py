"""Our users' main route, from end to end, on a pretend node with two NVIDIA GPUs."""

import shlex
from pathlib import Path

import pytest

import pretend_node
from ppo_atari.util.folders import PACK
from support import MILABENCH, PPO_ATARI, ROOT, SMALL, result_in, strict, words

pytestmark = [pytest.mark.toy_atari, pytest.mark.two_cpus, pytest.mark.slow]

NAME = "torch_ppo_atari_envpool"
SIZES = [*words(SMALL, device=None, num_iterations=11, warmup_iterations=1), "--no-probe"]
GPUS = [{"uuid": "GPU-first"}, {"uuid": "GPU-second"}]


@pytest.fixture
def launchers(request, spawn, monkeypatch):
    """Each runs the default workload, made small, and returns its run folder."""

    def bench(name):
        spawn(*PPO_ATARI, "bench", "--base=.", f"--run-name={name}", *SIZES).succeeds()
        return Path("runs", name)

    def milabench(name):
        request.getfixturevalue("through_milabench")
        monkeypatch.setenv("PPO_ATARI_ARGS", shlex.join(SIZES))
        selection = ["--config", "dev.yaml", "--select", NAME, "--run-name", name]
        said = spawn(MILABENCH, "run", *selection, "--validations", "all", cwd=PACK).succeeds()
        assert "below threshold" not in said  # The GPUs have only an eighth of their memory in use.
        return request.getfixturevalue("base") / "runs" / name

    return {"bench": bench, "milabench": milabench}


MILABENCH_MARKS = [pytest.mark.milabench, pytest.mark.xdist_group("milabench")]


@pytest.mark.parametrize("launcher", ["bench", pytest.param("milabench", marks=MILABENCH_MARKS)])
def test_a_node_is_measured_reported_compared_and_accepted(run, launchers, monkeypatch, launcher):
    pretend_node.describe(monkeypatch, {pretend_node.ANY_HOST: GPUS})
    first = launchers["bench"]("first")
    run("fleet", first, "--min-rate=1", "--save-baseline=baseline.json")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-first,GPU-second")
    second = launchers[launcher]("second")
    for folder in (first, second):
        results = [result_in(folder / NAME / device) for device in ("D0", "D1")]
        assert [result["gpus"][0]["uuid"] for result in results] == ["first", "second"]
        assert [result["resources"]["cudagraphs"] for result in results] == [True, True]
        cpus = [set(result["resources"]["cpus"]) for result in results]
        assert cpus[0].isdisjoint(cpus[1])

    report = strict(run("report", second, "--json", "--check").out)
    assert (report["verdict"], report["n"], report["rates"]) == ("pass", 2, 20)
    assert (report["peak_memory"], report["self_check"]["checked"]) == (1000, ["before", "after"])

    comparison = strict(run("compare", first, second, "--fail-below=0.95", "--json").out)
    assert comparison["ratio"] == pytest.approx(1, abs=0.03)
    assert set(comparison["differences"]) <= {"launcher", "milabench"}

    (node,) = strict(run("fleet", second, "--baseline=baseline.json", "--json").out)["nodes"]
    assert [device["verdict"] for device in node["devices"]] == ["pass", "pass"]


@pytest.mark.milabench
@pytest.mark.xdist_group("milabench")
def test_a_milabench_that_cannot_list_the_gpus_says_what_to_install(
    through_milabench, spawn, monkeypatch
):
    pretend_node.describe(monkeypatch, {pretend_node.ANY_HOST: GPUS})
    monkeypatch.setenv("MILABENCH_GPU_ARCH", "cpu")  # As if it had no NVML bindings.
    child = spawn("make", "single", f"ARGS={shlex.join(SIZES)}", cwd=ROOT)
    assert child.wait() != 0
    assert "pip install nvidia-ml-py" in child.output


@pytest.mark.milabench
@pytest.mark.xdist_group("milabench")
def test_make_single_runs_on_graphs_through_milabench(through_milabench, spawn, monkeypatch):
    pretend_node.describe(monkeypatch, {pretend_node.ANY_HOST: GPUS[:1]})
    spawn("make", "install", cwd=ROOT).succeeds()
    said = spawn("make", "single", f"ARGS={shlex.join(SIZES)}", cwd=ROOT).succeeds()
    assert "engine fast on cudasim:0, CUDA graphs" in " ".join(said.split())
    assert "The run is valid." in said
