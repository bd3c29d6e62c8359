import math
import re

import numpy as np
import pytest

from fleets import node
from folders import output_folder, steady
from ppo_atari.report import uncertainty
from ppo_atari.report.figures import perf
from support import strict


def folder(name, rates, **changes):
    return output_folder(name, rates, **{"status": "ok"} | changes)


@pytest.mark.parametrize(
    ("rates", "verdict", "gate"),
    [
        (steady(120), "faster", 0),
        (steady(80), "slower", 1),
        (steady(100), "can't tell", 0),
        (steady(120, 3), "too few rates", 1),
    ],
)
def test_verdicts_exit_0_unless_a_ratio_is_demanded(run, rates, verdict, gate):
    pair = folder("a", steady(100)), folder("b", rates)
    found = strict(run("compare", *pair, "--json").out)
    assert (found["verdict"], found["ratio"]) == (verdict, pytest.approx(rates[1] / 100))
    assert found["phases"]["update"]["change"] == pytest.approx(100 / rates[1] - 1)
    run("compare", *pair, "--fail-below", "0.9", status=gate)


def test_a_failed_run_passes_no_acceptance_test(run):
    pair = folder("a", steady(100)), folder("b", steady(200), status="failed")
    assert "run B did not succeed" in run("compare", *pair, "--fail-below", "0.9", status=1).err


def test_what_differs_in_machine_and_versions_is_listed(run):
    changes = {"machine": {"cpu": "other"}, "versions": {"torch": "9"}}
    pair = folder("a", steady(100)), folder("b", steady(100), **changes)
    assert set(strict(run("compare", *pair, "--json").out)["differences"]) == {"cpu", "torch"}


def test_every_flag_that_differs_is_listed(run):
    flags = {"gamma": 0.9, "torch_deterministic": False, "seed": 7, "output_dir": "b"}
    pair = folder("a", steady(100)), folder("b", steady(100), config=flags)
    listed = run("compare", *pair).out.partition("differs")[2].splitlines()[1:]
    assert [line.split()[0] for line in listed] == ["--seed", "--gamma", "--torch-deterministic"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({}, ""),
        ({"gpus": 7}, "7 of the 8 devices"),
        ({"odd": {5: {"speed": 0.7}}}, "B's slowest is device 5"),
        ({"odd": {5: {"gpus": [{"uuid": "a", "corrected_ecc_errors": 1}]}}}, "new ECC errors"),
    ],
)
def test_the_gate_holds_every_gpu(run, fault, cause):
    pair = node("a"), node("b", **fault)
    assert cause in run("compare", *pair, "--fail-below", "0.95", status=int(bool(cause))).err


def test_a_gpu_that_one_repeat_lacks_fails_the_gate(run):
    pair = node("a", 2), node("b", 2, repeat=0)
    node("b", 1, repeat=1)
    assert "1 of the 2 devices" in run("compare", *pair, "--fail-below", "0.9", status=1).err


def repeated(host, speeds):
    for repeat, speed in enumerate(speeds):
        made = node(host, 2, speed, noise=0, repeat=repeat)
    return made


def test_repeats_give_the_interval_between_runs(run):
    a, b = repeated("a", [0.9, 1.0, 1.1]), repeated("b", [0.95, 1.05, 1.15])
    report = strict(run("report", a, "--json").out)
    assert report["repeats"]["rates"] == pytest.approx([18_000, 20_000, 22_000])
    factor = math.exp(4.303 * 0.1 / math.sqrt(3))  # Student's t for two degrees of freedom.
    assert report["repeats"]["interval"] == pytest.approx([20_000 / factor, 20_000 * factor], 1e-4)
    assert report["warnings"] == []  # A slower repeat is no slow sibling.
    for other in (b, node("single", 2, 1.05, noise=0)):
        found = strict(run("compare", a, other, "--json").out)
        assert (found["verdict"], found["between_runs"]) == ("can't tell", True)
    assert "Verdict on B: faster" in run("compare", a, repeated("c", [1.9, 2.0])).out


@pytest.mark.parametrize(("freedom", "quantile"), [(1, 12.706), (3, 3.182), (10, 2.228)])
def test_students_quantiles(freedom, quantile):
    found = math.log(uncertainty.margin(uncertainty.Error(1, freedom)))
    assert found == pytest.approx(quantile, abs=1e-3)


def test_different_workloads_are_refused_or_labelled(run, refused):
    changes = {"config": {"num_envs": 64, "precision": "bf16"}, "resources": {"cpu_budget": 8}}
    pair = folder("a", steady(100)), folder("b", steady(100), **changes)
    line = refused("compare", *pair)
    assert "--num-envs 8 and 64, --precision fp32 and bf16" in line
    assert "configs/fixed.yaml" in line
    assert "DIFFERENT WORKLOADS" in run("compare", *pair, "--allow-different-workloads").out


def default_run(name, cpus, follows=True, **flags):
    config = {"num_envs": 4 * cpus, "num_steps": 128, "num_minibatches": 2 * cpus} | flags
    resources = {"cpu_budget": cpus, "envs_follow_cpus": follows}
    return folder(name, steady(100 * cpus), config=config, resources=resources)


def test_env_counts_that_followed_the_cpus_compare_and_are_shown(run, refused):
    small, large = default_run("small", 2), default_run("large", 64)
    found = strict(run("compare", small, large, "--json", "--fail-below=1").out)
    assert (found["verdict"], found["workload_differences"]) == ("faster", {})
    assert (found["a"]["num_envs"], found["b"]["num_envs"]) == (8, 256)
    assert re.search(r"--num-envs +8 +256", run("compare", small, large).out)
    assert "--minibatch-size 256 and 2048" in refused(
        "compare", small, default_run("rows", 64, num_minibatches=16)
    )
    assert "--update-epochs" in refused("compare", small, default_run("less", 64, update_epochs=3))
    assert "--num-envs 8 and 256" in refused("compare", small, default_run("typed", 64, False))


def share_called_different(correlation, count, gain, pairs=1500):
    shocks = np.random.default_rng(0).normal(size=(count, pairs, 2))
    for step in range(1, count):
        shocks[step] = correlation * shocks[step - 1] + math.sqrt(1 - correlation**2) * shocks[step]
    series = (1000 * (1 + 0.05 * shocks) * [1, gain]).transpose(1, 2, 0).tolist()
    return np.mean(
        [
            abs(math.log(perf(b) / perf(a))) > math.log(uncertainty.margin_of_ratio(a, b))
            for a, b in series
        ]
    )


@pytest.mark.parametrize(
    ("correlation", "count"),
    [(0, 10), (0, 30), (0.4, 30), (0.71, 10), (0.71, 30), (0.85, 30), (0.9, 100)],
)
def test_like_runs_are_called_different_no_more_often_than_stated(correlation, count):
    assert share_called_different(correlation, count, gain=1) <= 1 - uncertainty.LEVEL


def test_a_real_difference_is_found():
    assert share_called_different(0.4, 30, gain=1.1) > 0.8
