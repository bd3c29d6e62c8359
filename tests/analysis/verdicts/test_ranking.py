"""Which run stands for a machine in `compare`, and what its headline may say."""

import tempfile
from contextlib import chdir

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleets import NAME, RATE, kinds, node
from ppo_atari.analysis.statistics.uncertainty import Error, margin
from support import FORMAT_1, strict

FIXED = {"gpus": 1, "name": f"{NAME}-fixed"}
ON_THE_REFERENCE_ENGINE = {
    "workload_changes": {"engine": ["fast", "reference"]},
    "config": {"engine": "reference"},
    "speed": 0.5,
    "run": "later",
    "day": 1,
}


def test_a_later_run_with_changed_flags_does_not_replace_the_real_one(run):
    node("fast", **FIXED)
    node("fast", **FIXED | ON_THE_REFERENCE_ENGINE)
    node("slow", speed=0.8, **FIXED)
    said = run("compare", "fleet/fast", "fleet/slow", "--fail-below=0.95", status=1).out
    assert "A (fast) is the fastest" in said
    assert "later is newer, but its workload was changed, so it does not count" in said


def test_a_changed_run_stands_in_where_there_is_no_other(run):
    node("a", **FIXED | ON_THE_REFERENCE_ENGINE)
    assert strict(run("report", "fleet/a", "--json").out)["engine"] == "reference"


def test_a_later_changed_run_still_tells_of_a_hardware_fault(fleet):
    node("a", **FIXED)
    node("a", gpu={"uncorrected_ecc_errors": 1}, **FIXED | ON_THE_REFERENCE_ENGINE)
    assert kinds(fleet("--min-rate=1")) == {"a": {"hardware_error"}}


@pytest.mark.parametrize(
    ("model", "days_before", "gpus", "rate"),
    [
        ("RTX 3090", 90, 1, RATE),
        ("RTX 3090", 0, 1, RATE),
        ("RTX 4090", 90, 1, RATE),
        ("RTX 4090", 2, 1, 0.9 * RATE),  # It counts, but did not run at the same time.
        ("RTX 4090", 0, 2, 0.9 * RATE),
    ],
)
def test_which_earlier_gpus_count_and_add_up(run, model, days_before, gpus, rate):
    earlier = {"machine": {"accelerator": model}, "gpu": {"uuid": "old"}, "day": -days_before}
    node("desk", run="first", speed=0.8, noise=0, **earlier, **FIXED)
    node("desk", run="second", machine={"accelerator": "RTX 4090"}, noise=0, **FIXED)
    other = node("other", **FIXED)
    desk, _ = strict(run("compare", "fleet/desk", other, "--json").out)["machines"]
    assert (desk["gpus"], desk["accelerator"]) == (gpus, "RTX 4090")
    assert desk["rate_per_node"] == pytest.approx(gpus * rate)


def test_two_noisy_runs_on_an_h100_are_not_called_level(run):
    h100 = FORMAT_1.with_name("2ff2731") / "h100"
    said = run("compare", h100 / "single", h100 / "single-milabench").out
    assert said.startswith("single: We cannot tell A (vm) and B (vm) apart")


def test_two_steady_machines_are_level(run):
    said = run("compare", node("a", **FIXED), node("b", **FIXED)).out
    assert "A (a) and B (b) are level" in said


@pytest.mark.parametrize(
    ("freedom", "judged", "quantile"),
    [(1, 2, 12.706), (2, 100, 31.599), (10, 1, 1.812), (30, 50, 3.385), (1e6, 500, 3.719)],
)
def test_the_margin_is_students_quantile_for_so_many_rates(freedom, judged, quantile):
    assert margin(Error(0.01, freedom), judged) == pytest.approx(quantile / 100, rel=1e-3)


@settings(max_examples=60)
@given(
    speed=st.integers(80, 110),
    slow_gpu=st.sampled_from([100, 93, 85]),
    noise=st.sampled_from([0.003, 0.03, 0.1]),
    repeats=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    gpus=st.integers(1, 3),
)
def test_the_headline_never_contradicts_the_gate(run, speed, slow_gpu, noise, repeats, gpus):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        of_b = {"speed": speed / 100, "odd": {0: {"speed": speed * slow_gpu / 100**2}}}
        for host, count, options in zip("ab", repeats, ({}, of_b), strict=True):
            for repeat in range(count):
                node(host, gpus=gpus, noise=noise, repeat=repeat, **options)
        words = ["compare", "fleet/a", "fleet/b", "--fail-below=0.95"]
        headline = run(*words, status=None).out.splitlines()[0]
        compared = strict(run(*words, "--json", status=None).out)

    calls_b_slower = "A (a) is the fastest" in headline or "is slower than its match" in headline
    if compared["gate"] == "fail" and "not valid" not in headline:
        assert calls_b_slower
        assert compared["verdict"] in ("slower", "mixed")
    if "are level" in headline:
        low, high = compared["interval"]
        assert 1 / 1.05 <= low <= high <= 1.05
    if "is slower than its match" in headline:
        assert compared["gate"] == "fail"
