import signal
from functools import partial
from pathlib import Path

import pytest

from folders import output_folder, steady, write_lines
from ppo_atari.config import Config, command_line
from ppo_atari.results.sweep import Point, Sweep
from support import SHORT, at_a_call, has_iterations, lines_in, result_in, strict, words

pytestmark = pytest.mark.toy_atari


def test_the_smallest_budget_within_5_percent_of_the_best():
    rates = {1: 500, 2: 940, 4: 960, 8: 1000}
    points = [Point(8, cpus, "ok", rate) for cpus, rate in rates.items()]
    assert Sweep([], [*points, Point(16, 1, "failed")]).smallest_budget.cpus == 4


def for_ever(train, flags, *arguments):
    return train([*flags, "--num-iterations=1e9"], *arguments)


@pytest.mark.two_cpus
def test_an_interrupted_sweep_continues_and_a_failed_point_is_marked(fork, run, refused):
    # One env has too few samples for the minibatches.
    command = ["sweep", *words(SHORT, num_envs="1,2", num_minibatches=9), "--cpus", "1", "2"]
    child = fork(
        *command, first=partial(at_a_call, "ppo_atari.commands.sweep.train_afresh", 4, for_ever)
    )
    child.until(lambda: has_iterations(next(Path("runs").glob("*/envs2-cpus2"), "none"), 1))
    assert "in use by a running process" in refused(*command)
    child.signal(signal.SIGINT)
    assert child.wait() == 130
    assert not child.survivors()
    (folder,) = Path("runs").iterdir()
    before = strict((folder / "sweep.json").read_text())["points"]
    assert [point["status"] for point in before] == ["failed", "failed", "ok", "waiting"]

    after = strict(run(*command, "--json").out)["points"]
    assert after[2] == before[2]
    assert [point["status"] for point in after] == ["failed", "failed", "ok", "ok"]
    assert "--num-minibatches 9" in after[0]["error"]
    assert len(result_in(folder / after[2]["folder"])["resources"]["cpus"]) == 1
    assert (folder / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert "The smallest budget within 5%" in run(*command, "--output-dir", folder).out
    assert "other flags" in refused(*command, "--output-dir", folder, "--seed", "2")


def test_a_sweep_over_widths_names_the_one_from_which_the_device_is_waited_for(run, monkeypatch):
    def train_on_a_gpu(flags, *_):
        config = Config(**command_line.read(Config, flags))
        folder = output_folder(config.output_dir, steady(1000 / config.network_width), status="ok")
        busy = {1: 0.2, 2: 0.45, 4: 0.8, 8: 0.95}[config.network_width]
        lines = [line | {"device_seconds": busy * line["seconds"]} for line in lines_in(folder)]
        write_lines(folder / "iterations.jsonl", lines)
        assert (config.network, config.num_minibatches, config.checkpoint_every) == (
            "resnet",
            None,
            0,
        )
        return 0, ""

    monkeypatch.setattr("ppo_atari.commands.sweep.train_afresh", train_on_a_gpu)
    command = ["sweep", "--cpus=1", "--num-envs=8", "--output-dir=out", "--network-width"]
    assert "at every width measured, it waits mostly for the CPUs" in run(*command, 1, 2).out
    found = strict(run(*command, 4, 8, "--json").out)
    assert found["turning_points"] == [{"num_envs": 8, "cpus": 1, "network_width": 4}]
