"""What that release stored must open in every later one. Never regenerate these fixtures."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import ppo_atari
from ppo_atari import Config
from ppo_atari.host.machine import describe_machine
from support import FORMAT_1, lines_in, result_in, strict
from toys import LEARNS_CUES, cues

STORED = FORMAT_1.with_name("62312ea")


def test_its_first_command_still_requeues_a_resumed_and_lengthened_run(run):
    shutil.copytree(STORED / "resumed", "out")
    stored, kept = result_in("out"), lines_in("out")[:10]
    report = strict(run("report", "out", "--json").out)
    assert (report["rates"], report["earlier_rates"]) == (stored["rates"], stored["earlier_rates"])

    flags = LEARNS_CUES | {"num_iterations": 6, "anneal_lr": True, "num_minibatches": None}
    first_command = replace(Config(**flags), output_dir=Path("out"), auto_resume=True)
    result = ppo_atari.train(first_command, envs=cues(4))
    assert lines_in("out")[:10] == kept
    assert [line["iteration"] for line in lines_in("out")] == list(range(1, 15))
    assert (result.status, result.config["num_minibatches"]) == ("ok", 16)
    assert result.earlier_lengths == [384]
    assert result.earlier_rates[0] == stored["earlier_rates"][0]


def test_repeats_open_and_meet_their_own_baseline(run):
    report = strict(run("report", STORED / "repeats", "--json").out)
    assert (report["fail"], report["rates"], len(report["repeats"]["rates"])) == (0, 20, 2)
    command = ["fleet", STORED / "repeats", "--baseline", STORED / "baseline.json", "--json"]
    verdict = strict(run(*command).out)
    (node,) = verdict["nodes"]
    assert any("contended" in note for note in verdict["notes"])  # As the runs recorded.
    # The baseline holds milabench's trimmed mean, and a rate is now steps over their time.
    assert node["devices"][0]["of_yardstick"] == pytest.approx(0.9893537)


@pytest.mark.toy_atari
def test_a_sweep_opens_and_its_machine_continues_it_with_the_minibatches_that_it_had(run):
    shutil.copytree(STORED / "sweep", "out")
    stored = strict(Path("out/sweep.json").read_text())
    for file in Path("out").glob("*/result.json"):
        file.write_text(json.dumps(result_in(file.parent) | {"machine": vars(describe_machine())}))
    command = ["sweep", "--cpus=1", "--num-envs=3", "--output-dir=out", *stored["flags"], "--json"]
    *old, new = strict(run(*command).out)["points"]
    assert old == strict(run("report", STORED / "sweep", "--json").out)["points"]
    for point, then in zip(old, stored["points"], strict=True):
        for key, value in then.items():
            assert point[key] == (pytest.approx(value, 1e-3) if type(value) is float else value)
    assert result_in(Path("out", new["folder"]))["config"]["num_minibatches"] == 16
