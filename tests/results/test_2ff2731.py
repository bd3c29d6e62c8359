"""What release 0.2.0 stored must open in every later one. Never regenerate these fixtures."""

import shutil
from pathlib import Path

import pytest

import scenarios
from support import FORMAT_1, lines_in, result_in, strict

STORED = FORMAT_1.with_name("2ff2731")
H100 = STORED / "h100"


@pytest.mark.parametrize("folder", sorted(H100.iterdir()), ids=lambda folder: folder.name)
def test_a_run_on_an_h100_gives_its_stored_rate_and_is_valid(run, folder):
    (output,) = folder.glob("*/D0")
    report = strict(run("report", folder, "--json").out)
    assert report["steps_per_second"] == pytest.approx(result_in(output)["steps_per_second"])
    assert report["verdict"] == ("inconclusive" if folder.name == "resnet" else "pass")  # 4 rates.


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("impala", "only 40%, and the host's launching of kernels limits it, so --cudagraphs or a"),
        ("single", "only 40%, and the host's launching of kernels limits it"),
        ("resnet", "the GPU's load was 84%, so a faster GPU or --compile would help"),
        ("breakout", "the GPU's load was only 18%, so more CPUs for each GPU would help"),
    ],
)
def test_the_advice_follows_from_what_was_busy(run, name, advice):
    said = run("report", H100 / name).out
    assert advice in said
    assert ("a faster GPU" in said) == (name == "resnet")


@pytest.mark.parametrize(
    ("name", "gpu", "cpus"), [("single", 40, 48), ("single-milabench", 38, 47)]
)
def test_the_report_has_one_load_for_the_gpu_and_one_for_the_cpus(run, name, gpu, cpus):
    said = " ".join(run("report", H100 / name).out.split())
    assert f"GPU load {gpu}%, the mean over the measured iterations CPU load {cpus}%" in said
    assert "busy for" not in said


@pytest.mark.parametrize("device", ["cudasim", "cpu"])
def test_a_stopped_run_goes_on_without_graphs_as_it_began(simulator, device):
    shutil.copytree(STORED / "stopped", "out")
    kept = lines_in("out")[:4]
    result = simulator(scenarios.train, {"resume": Path("out"), "device": device}, toys=4).result
    assert lines_in("out")[:4] == kept
    assert [line["iteration"] for line in lines_in("out")] == list(range(1, 9))
    assert (result.status, result.resources["cudagraphs"]) == ("ok", False)
    assert result.earlier_rates[0]["last_iteration"] == 4


def test_a_folder_of_accept_gives_the_verdict_that_it_gave_then(run):
    verdict = strict(run("fleet", STORED / "accept", "--json", status=1).out)
    assert [node["verdict"] for node in verdict["nodes"]] == ["pass", "pass", "fail"]
    assert (verdict["min_rate"], verdict["tolerance"]) == (1000, 0.1)


def test_a_saved_baseline_holds_runs_like_its_own(run):
    words = [STORED / "accept", "--baseline", STORED / "baseline.json", "--json"]
    assert strict(run("fleet", *words, status=1).out)["failing_hosts"] == "node03"
