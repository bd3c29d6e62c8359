"""What that release stored must open in every later one. Never regenerate these fixtures."""

import shutil
from pathlib import Path

import pytest

import ppo_atari
from support import FORMAT_1, lines_in, result_in, strict
from toys import cues

STORED = FORMAT_1.with_name("e8e3888")


def test_a_run_that_was_resumed_on_another_host_opens_and_goes_on(run):
    shutil.copytree(STORED / "resumed", "out")
    stored, kept = result_in("out"), lines_in("out")[:13]
    report = strict(run("report", "out", "--json").out)
    (earlier,), (as_stored,) = report["earlier_rates"], stored["earlier_rates"]
    conditions, stored_conditions = earlier.pop("conditions"), as_stored.pop("conditions")
    assert {name: conditions.get(name) for name in stored_conditions} == stored_conditions
    assert earlier == as_stored
    assert report["machine"]["hostname"] == "node02"

    result = ppo_atari.train(ppo_atari.Config(resume=Path("out")), envs=cues(4))
    assert lines_in("out")[:13] == kept
    assert [line["iteration"] for line in lines_in("out")] == list(range(1, 21))
    hosts = [rates["conditions"]["hostname"] for rates in result.earlier_rates]
    assert (result.status, hosts) == ("ok", ["node01", "node02"])


def test_milabenchs_choice_of_each_gpu_is_not_taken_for_a_difference_in_software(run):
    folder = STORED / "milabench"
    assert strict(run("compare", folder, folder, "--fail-below=0.95", "--json").out)["ratio"] == 1
    verdict = strict(run("fleet", folder, "--baseline", STORED / "baseline.json", "--json").out)
    (node,) = verdict["nodes"]
    assert [device["of_yardstick"] for device in node["devices"]] == pytest.approx([1, 1], 1e-4)


def test_a_folder_of_accept_fails_the_same_node_and_its_runs_had_no_self_check(run):
    verdict = strict(run("fleet", STORED / "accept", "--json", status=1).out)
    assert [node["verdict"] for node in verdict["nodes"]] == [*["inconclusive"] * 2, "fail"]
    assert {reason["kind"] for reason in verdict["nodes"][0]["reasons"]} == {"unchecked"}
    assert verdict["failing_hosts"] == "node03"
