import itertools
import os
import re
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from folders import output_folder, steady
from ppo_atari.commands.sweep.advice import Reading
from ppo_atari.commands.sweep.runner import train_afresh
from ppo_atari.config import Config, command_line
from ppo_atari.host.machine import describe_machine
from ppo_atari.results.sweep import Point, Sweep
from ppo_atari.runtime.stopping import StopRequest
from support import SHORT, at_a_call, has_iterations, result_in, strict, words

COMMAND = "ppo_atari.commands.sweep.command"
RUNNER = "ppo_atari.commands.sweep.runner"
pytestmark = pytest.mark.toy_atari


@pytest.fixture
def sweep(run, monkeypatch):
    """On a made-up node with 8 GPUs and 64 CPUs, whose rate is a function of a point's CPUs."""
    gpus = [{"device": number} for number in range(8)]
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr("os.sched_setaffinity", lambda *_: None)
    monkeypatch.setattr("ppo_atari.host.limits.cpu_quota", lambda _: None)
    monkeypatch.setattr(f"{COMMAND}.list_gpus", lambda: ("cuda", gpus))
    monkeypatch.setattr("ppo_atari.analysis.documents.charts.Figure.savefig", lambda *_, **__: None)

    def sweep(rate_of, *words, **changes):
        def train(flags, *_):
            config = Config(**command_line.read(Config, flags)).with_defaults()
            rate = rate_of(config)
            if rate is None:
                return 1, "it broke"
            own = {"status": "ok", "machine": vars(describe_machine())} | changes
            output_folder(config.output_dir, steady(rate, 10), **own)
            return 0, ""

        monkeypatch.setattr(f"{RUNNER}.train_afresh", train)
        return strict(run("sweep", "--output-dir=out", "--json", *words).out)

    return sweep


def levelling_off(config):
    return 1000 * min(config.cpus, 4)


def test_the_default_grid_is_around_one_gpus_cpus_and_the_smallest_enough_is_named(run, sweep):
    found = sweep(levelling_off, "--config=fixed", "--html=a.html")
    assert [(x["num_envs"], x["cpus"]) for x in found["points"]] == [
        (128, 2**n) for n in (1, 2, 3, 4)
    ]
    assert (found["outcome"], found["smallest_budget"]["cpus"]) == ("enough", 4)
    assert "--precision=tf32" in found["flags"]
    assert re.search(r"best rate is 4 CPUs \(\d cores\)", run("report", "out").out)
    assert "<img" in Path("a.html").read_text()


def test_a_rate_that_still_rises_names_no_budget(sweep):
    found = sweep(lambda config: 1000 * config.cpus, "--num-envs=8")
    assert (found["outcome"], found["smallest_budget"]) == ("still rising", None)


def test_repeats_settle_what_one_run_cannot(sweep):
    def nearly_flat(config):
        return 900 if config.cpus == 2 else 1000

    assert sweep(nearly_flat, "--num-envs=8")["outcome"] == "can't tell"
    assert sweep(nearly_flat, "--num-envs=8", "--repeat=3")["smallest_budget"]["cpus"] == 4


def test_contended_points_are_shown_decide_nothing_and_are_measured_again(sweep):
    contended = {"cpus_used_by_others": 9, "contended": True, "throttled_share": 0}
    found = sweep(levelling_off, "--num-envs=8", contention=contended)
    assert (found["outcome"], "were contended" in found["notes"][0]) == ("can't tell", True)
    assert sweep(levelling_off, "--num-envs=8")["outcome"] == "enough"


def test_a_failed_repeat_keeps_the_points_other_runs_and_is_made_up_for(sweep):
    rates, one_point = iter([1000, 1000, None]), ["--num-envs=8", "--cpus=2", "--repeat=3"]
    (point,) = sweep(lambda _: next(rates), *one_point)["points"]
    assert (point["status"], len(point["repeats"])) == ("ok", 1)
    assert point["steps_per_second"] == pytest.approx(1000, 0.01)
    (later,) = sweep(lambda _: 1000, *one_point)["points"]
    assert (later["folder"], later["repeats"][:-1]) == (point["folder"], point["repeats"])


@pytest.mark.parametrize("name", ["result.json", "iterations.jsonl"])
def test_a_point_whose_folder_is_damaged_is_measured_again(sweep, name):
    first, *others = sweep(levelling_off, "--num-envs=8")["points"]
    Path("out", first["folder"], name).write_text("{\n{\n")
    again, *kept = sweep(levelling_off, "--num-envs=8")["points"]
    assert (again, kept) == (first | {"folder": first["folder"] + ".2"}, others)


def test_another_hosts_sweep_is_not_continued(sweep, refused, monkeypatch):
    sweep(levelling_off, "--num-envs=8")
    monkeypatch.setenv("SLURMD_NODENAME", "another")
    assert "another machine" in refused("sweep", "--output-dir=out", "--num-envs=16")


def test_flat_rates_with_noise_are_seldom_given_a_wrong_count():
    generator, wrong = np.random.default_rng(0), 0
    for _ in range(400):
        places = itertools.product((8, 32, 128), (2, 4, 8, 16))
        points = [
            Point(*x, "ok", 1000 * (1 + 0.03 * generator.normal()), folder="gone") for x in places
        ]
        found = Reading(Sweep([], points), Path())
        wrong += found.outcome == "still rising" or (
            found.enough is not None and found.enough.cpus > 2
        )
    assert wrong <= 0.05 * 400


def test_a_killed_point_is_not_blamed_on_its_last_warning(monkeypatch):
    Path("main.py").write_text("import os; os.write(2, b'warning: a'); os.kill(os.getpid(), 9)")
    monkeypatch.setattr(f"{RUNNER}.PACK", Path.cwd())
    _, cause = train_afresh([], list(os.sched_getaffinity(0)), {}, StopRequest())
    assert "killed by signal 9" in cause


def for_ever(train, flags, *arguments):
    return train([*flags, "--num-iterations=1e9"], *arguments)


@pytest.mark.two_cpus
def test_an_interrupted_sweep_continues_and_a_failed_point_is_marked(fork, run, refused):
    # One env has too few samples for the minibatches.
    command = ["sweep", *words(SHORT, num_envs="1,2", num_minibatches=9), "--cpus", "1", "2"]
    child = fork(*command, first=partial(at_a_call, f"{RUNNER}.train_afresh", 4, for_ever))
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
    assert "too few rates" in run("report", folder).out
    assert "other flags" in refused(*command, "--output-dir", folder, "--seed", "2")


def test_a_sweep_over_widths_names_the_one_from_which_the_device_is_waited_for(run, monkeypatch):
    def train_on_a_gpu(flags, *_):
        config = Config(**command_line.read(Config, flags)).with_defaults()
        load = {1: 0.2, 2: 0.45, 4: 0.8, 8: 0.95}[config.network_width]
        output_folder(
            config.output_dir,
            steady(1000 / config.network_width),
            status="ok",
            resources={"device": "cuda:0"},
            gpus=[{"uuid": "0", "mean_load": load}],
            machine=vars(describe_machine()),
        )
        assert (config.network, config.num_minibatches, config.checkpoint_every) == (
            "resnet",
            None,
            0,
        )
        return 0, ""

    monkeypatch.setattr(f"{RUNNER}.train_afresh", train_on_a_gpu)
    command = ["sweep", "--cpus=1", "--num-envs=8", "--output-dir=out", "--network-width"]
    assert "at every width measured, it waits mostly for the CPUs" in run(*command, 1, 2).out
    found = strict(run(*command, 4, 8, "--json").out)
    assert found["turning_points"] == [{"num_envs": 8, "cpus": 1, "network_width": 4}]


def test_a_budget_whose_points_all_failed_could_have_been_enough():
    points = [Point(8, 2, "failed"), *(Point(8, x, "ok", 1000, folder="gone") for x in (4, 8))]
    assert Reading(Sweep([], points), Path()).outcome == "can't tell"


def test_a_sweep_has_no_verdict_to_check(sweep, refused):
    sweep(levelling_off, "--num-envs=8")
    assert "is a sweep" in refused("report", "out", "--check")
