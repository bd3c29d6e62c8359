import csv
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from fleets import CONTENDED, NAME, RATE, node, write_lines
from folders import data_file, output_folder, steady
from ppo_atari.analysis.statistics import uncertainty
from support import lines_in, strict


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


def test_each_machines_time_to_a_score_is_shown(run):
    reached = {"return": 6, "reached": True, "steps": 2000, "seconds": 31}
    folder("a", steady(100), target=reached)
    folder("b", steady(100), target={"return": 6, "reached": False})
    said = run("compare", "a", "b").out
    assert "A: a mean score of 6 over 20 games was reached after 2,000 steps and 31.0 s." in said
    assert "B: a mean score of 6 over 20 games was not reached." in said


def test_a_failed_run_passes_no_acceptance_test(run):
    pair = folder("a", steady(100)), folder("b", steady(200), status="failed")
    assert (
        "B's device 0, the process did not succeed"
        in run("compare", *pair, "--fail-below", "0.9", status=1).err
    )


def test_what_differs_in_machine_and_versions_is_listed(run):
    changes = {"machine": {"cpu": "other"}, "versions": {"torch": "9"}}
    pair = folder("a", steady(100)), folder("b", steady(100), **changes)
    assert set(strict(run("compare", *pair, "--json").out)["differences"]) == {"cpu", "torch"}


def test_every_flag_that_differs_is_listed(run):
    flags = {"gamma": 0.9, "torch_deterministic": False, "seed": 7, "output_dir": "b"}
    pair = folder("a", steady(100)), folder("b", steady(100), config=flags)
    listed = run("compare", *pair).out.partition("differs")[2].split("\n\n")[0].splitlines()[1:]
    assert [line.split()[0] for line in listed] == ["--seed", "--gamma", "--torch-deterministic"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({}, ""),
        ({"gpus": 7}, "7 of the 8 devices"),
        ({"odd": {5: {"speed": 0.7}}}, "on B's device 5"),
        ({"odd": {5: {"gpu": {"corrected_ecc_errors": 1}}}}, ""),
        ({"odd": {5: {"gpu": {"uncorrected_ecc_errors": 1}}}}, "new ECC errors"),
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
    a, b = repeated("a", [0.98, 1.0, 1.02]), repeated("b", [1.01, 1.03, 1.05])
    report = strict(run("report", a, "--json").out)
    assert report["repeats"]["rates"] == pytest.approx([19_600, 20_000, 20_400])
    factor = math.exp(4.303 * 0.02 / math.sqrt(3))  # Student's t for two degrees of freedom.
    assert report["repeats"]["interval"] == pytest.approx([20_000 / factor, 20_000 * factor], 1e-4)
    assert report["warnings"] == []  # A slower repeat is no slow sibling.
    for other in (b, node("single", 2, 1.03, noise=0)):
        found = strict(run("compare", a, other, "--json").out)
        assert (found["verdict"], found["between_runs"]) == ("can't tell", True)
    assert "B (c) is the fastest" in run("compare", a, repeated("c", [1.95, 2.0])).out


@pytest.mark.parametrize(("freedom", "quantile"), [(1, 12.706), (3, 3.182), (10, 2.228)])
def test_students_quantiles(freedom, quantile):
    found = math.log(uncertainty.factor_either_way(uncertainty.Error(1, freedom)))
    assert found == pytest.approx(quantile, abs=1e-3)


def test_different_workloads_are_refused_or_labelled(run, refused):
    changes = {"config": {"num_envs": 64, "precision": "bf16"}, "resources": {"cpu_budget": 8}}
    pair = folder("a", steady(100)), folder("b", steady(100), **changes)
    line = refused("compare", *pair)
    assert "--num-envs 8 and 64, --precision fp32 and bf16" in line
    assert "make fixed" in line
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
            abs(math.log(sum(b) / sum(a)))
            > math.log(
                uncertainty.factor_either_way(
                    uncertainty.combined(*map(uncertainty.error_of_mean, (a, b)))
                )
            )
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


@pytest.fixture
def compare(run):
    return lambda *words, status=0: strict(run("compare", *words, "--json", status=status).out)


def test_a_pause_makes_a_run_slower_and_is_charged_to_its_own_phase(compare):
    paused = [*steady(1.1 * RATE, 29), 16_384 / 5.7]
    a, b = node("a", 1, rates=steady(RATE)), node("b", 1, rates=paused)
    assert compare(a, b)["ratio"] == pytest.approx(0.9, abs=0.005)
    late = node("c", 1, rates=[RATE] * 29 + [16_384 / 60.8192], slow_phase="update")
    assert compare(a, late)["phases"]["emulation"]["change"] == pytest.approx(0, abs=1e-3)


def test_ranks_have_the_same_milliseconds_in_compare_and_in_fleet(run, compare):
    ranks = folder("a", steady(400), resources={"world_size": 4})
    (yardstick,) = strict(run("fleet", ranks, "--json", "--min-rate=1").out)["yardsticks"]
    assert compare(ranks, ranks)["phases"]["update"]["a"] == pytest.approx(4000, rel=1e-3)
    assert yardstick["phases"]["update"] == pytest.approx(4000, rel=1e-3)


@pytest.mark.parametrize(
    "trouble", [{"contention": CONTENDED}, {"gpu": {"throttled": True}}, {"count": 1}], ids=str
)
def test_an_invalid_a_is_no_baseline(compare, trouble):
    for repeat in (0, 1):
        a, b = node("a", 2, 0.5, repeat=repeat, **trouble), node("b", 2, repeat=repeat)
    assert compare(a, b, "--fail-below=0.9", status=1)["gate"] == "inconclusive"


def test_a_loss_within_the_noise_is_inconclusive_and_does_not_pass(compare):
    a, b = repeated("a", [0.98, 1.0, 1.02]), repeated("b", [0.92, 0.94, 0.96])
    found = compare(a, b, "--fail-below=0.95", status=1)
    assert (found["gate"], found["a"]["warnings"]) == ("inconclusive", [])


def test_unlike_things_are_refused(run, refused):
    mixed, plain = node("a", 2, odd={1: {"config": {"num_envs": 9}}}), node("b", 2)
    assert "unlike the others" in run("compare", plain, mixed, "--allow-different-workloads").out
    assert "not one machine's runs" in refused("compare", plain, node("c", 2).parent.parent)
    data_file("old", 0, steady(7000))
    fixed = {"num_envs": 128, "num_steps": 128, "num_minibatches": 16, "precision": "tf32"}
    assert "torchatari" in refused("compare", "old", node("d", 1, config=fixed))
    assert "one for each" in refused("compare", plain, plain, "--price=1")
    assert "give two" in refused("compare", plain, plain, plain, "--fail-below=1")


def test_fewer_and_faster_gpus_are_faster_each_and_slower_as_a_node(compare):
    found = compare(node("a", 8, noise=0), node("b", 4, 1.2, noise=0, gpu={"pcie_width": 8}))
    assert (found["ratio"], found["node_ratio"]) == pytest.approx((1.2, 0.6))
    assert (found["verdict"], found["differences"]["pcie_width"]) == ("mixed", [16, 8])


def test_three_machines_with_two_workloads_on_one_page(run, compare):
    for host, gpus, speed, watts in (("a", 8, 1, 600), ("b", 4, 1.5, 450), ("c", 8, 0.5, 100)):
        common = {"gpus": gpus, "noise": 0, "watts": watts}
        node(host, speed=speed, name=f"{NAME}-fixed", **common)
        wide = {"run": "wide", "config": {"network": "resnet"}}
        node(host, speed=speed / 5, name=f"{NAME}-resnet", **wide, **common)
    words = ["fleet/a", "fleet/b", "fleet/c", "--price", 400, 200, 160]
    found = compare(*words, "--csv=a.csv", "--html=a.html")
    keys = ("gpus", "rate_per_gpu", "rate_per_node", "joules_per_step", "rate_per_price")
    second = [found["machines"][1][key] for key in (*keys, "seconds_for_10m_steps")]
    assert second == pytest.approx([4, 30_000, 120_000, 0.015, 600, 1e7 / 30_000])
    assert [one["machines"][0]["rate_per_gpu"] for one in found["workloads"]] == pytest.approx(
        [20e3, 4e3]
    )
    assert len(list(csv.DictReader(Path("a.csv").read_text().splitlines()))) == 6
    answer = run("compare", *words).out.splitlines()[0]
    assert answer.startswith("fixed: A (a) is the fastest, at 160,000 steps/s for the node")
    assert "B (b) gives the most for its price. C (c) uses the least energy" in answer
    assert "a, b, c: fixed and resnet, 2026-06-01" in Path("a.html").read_text()


def test_the_estimate_for_twice_the_cpus_foretells_a_real_nodes_rate(compare):
    """Mila's runs on an L40S gave 5,937, 8,982 and 10,735 steps/s on 6, 12 and 24 cores."""
    made = folder("a", [8982] * 12, resources={"device": "cuda:0", "cpu_budget": 12})
    emulation = 1000 / 5937 - 1000 / 8982  # What doubles on half of the cores.
    phases = {"emulation": emulation, "update": 1000 / 8982 - emulation}
    write_lines(made / "iterations.jsonl", [line | {"phases": phases} for line in lines_in(made)])
    found = compare(made, made)["machines"][0]
    assert found["estimate_half_cpus"] == pytest.approx(5937)
    assert found["estimate_twice_cpus"] == pytest.approx(10_735, rel=0.15)


def test_a_run_with_a_fault_is_neither_faster_nor_slower(compare):
    found = compare(node("a"), node("b", speed=1.2, odd={0: {"gpu": {"throttled": True}}}))
    assert (found["verdict"], "run B fails" in found["reason"]) == ("can't tell", True)


def test_engines_differ_only_between_two_runs_and_the_answer_says_so(run, refused):
    machines = node("a"), node("b", speed=0.5, config={"engine": "reference"}), node("c")
    assert "A has fast, B has reference" in run("compare", *machines[:2]).out.splitlines()[0]
    assert "The engines differ" in refused("compare", *machines)


def test_a_machines_older_runs_are_no_repeats(compare):
    node("a", noise=0), node("b", noise=0), node("b", speed=2, run="old", day=-30)
    found = compare("fleet/a", "fleet/b")
    assert (found["ratio"], "replaces 1 earlier attempt" in found["notes"][0]) == (
        pytest.approx(1),
        True,
    )


def test_a_copy_of_a_run_is_no_repeat(compare):
    node("a"), shutil.copytree(node("b"), "fleet/b/a copy")
    Path("fleet/b/a copy", f"{NAME}.D0.data").unlink()
    shutil.rmtree(f"fleet/b/a copy/{NAME}/D0")
    found = compare("fleet/a", "fleet/b")
    assert (found["b"]["runs"], found["between_runs"], found["b"]["warnings"]) == (1, False, [])


def test_two_machines_of_one_name_are_not_pooled(refused):
    others = {n: {"gpu": {"uuid": f"GPU-other-{n}"}} for n in range(8)}
    node("a"), node("b"), node("b", run="other", odd=others)
    assert "not one machine's runs" in refused("compare", "fleet/a", "fleet/b")


def test_a_gpu_that_one_repeat_lacks_fails_the_run(run):
    node("a", repeat=0)
    assert "7 of the 8 devices" in run("report", node("a", 7, repeat=1), "--check", status=1).err


def test_a_leader_is_named_only_if_it_beats_every_rival(run):
    node("a", 1, 1.04, noise=0), node("b", 1, 1.01, noise=0)
    for repeat, speed in enumerate((0.98, 1.0, 1.02)):
        node("c", 1, speed, noise=0, repeat=repeat)
    answer = run("compare", "fleet/a", "fleet/b", "fleet/c").out
    assert answer.startswith("single: We cannot tell A (a) and C (c) apart")


@pytest.mark.parametrize("lost", ["a log", "a repeat's logs", "the slow rates"])
def test_a_file_that_was_lost_in_a_copy_hides_no_slow_gpu(run, lost):
    node("a"), node("b", repeat=0)
    made = node("b", repeat=1, odd={3: {"rates": [RATE] * 12 + [0.8 * RATE] * 12}})
    if lost == "the slow rates":
        output = made / f"{NAME}.R1/D3"
        write_lines(output / "iterations.jsonl", lines_in(output)[:12])
    for log in made.glob({"a log": "*R1.D3.data", "a repeat's logs": "*R1.*.data"}.get(lost, "-")):
        log.unlink()
    cause = "has 12 of 24 rates" if lost == "the slow rates" else ".data file is missing"
    assert cause in run("report", made, "--check", status=1).err
    assert cause in run("compare", "fleet/a", made, "--fail-below=0.9", status=1).err
    assert cause in run("fleet", "fleet", "--min-rate=1", status=1).out
