"""A rate keeps the engine, device and machine that it was measured on."""

import platform
import shutil
from pathlib import Path

import pytest

import ppo_atari
from cutting import cut_short, files_of
from ppo_atari.config import Config
from support import SHORT, lines_in, result_in, strict, words

pytestmark = pytest.mark.toy_atari

FINISHED = SHORT | {"engine": "reference", "cpus": 1, "checkpoint_every": 5, "output_dir": "out"}


def test_a_run_with_nothing_left_is_left_as_it_is(run):
    run("train", *words(FINISHED))
    before = files_of("out")
    assert "Nothing is left" in run("train", "--resume=out", "--engine=fast", "--cpus=2").out
    assert ppo_atari.train(Config(resume="out", engine="fast")).as_json() == result_in("out")
    assert files_of("out") == before


@pytest.mark.parametrize("change", ["--engine=fast", "--cpus=2", "another host", None])
def test_rates_are_pooled_only_under_the_same_conditions(run, monkeypatch, change):
    cut_short(after=4, engine="reference", cpus=1)
    if change == "another host":
        monkeypatch.setattr(platform, "node", lambda: "another")
    run("train", "--resume=out", *[change] * str(change).startswith("--"))

    def rate_of(*numbers):
        return 16 * len(numbers) / sum(lines_in("out")[n - 1]["seconds"] for n in numbers)

    result, report = result_in("out"), strict(run("report", "out", "--json").out)
    counted = (5, 6) if change else (2, 3, 5, 6)
    assert result["rates"] == report["rates"] == len(counted)
    assert (
        result["steps_per_second"] == report["steps_per_second"] == pytest.approx(rate_of(*counted))
    )
    if change:
        (earlier,) = result["earlier_rates"]
        assert earlier["steps_per_second"] == pytest.approx(rate_of(2, 3))
        assert "with engine reference, device cpu, cpu_budget 1" in run("report", "out").out


def test_a_folder_with_only_a_checkpoint_ends_with_a_rate_or_is_refused(run, refused):
    cut_short(after=6)
    for name in ("unfinished", "finished"):
        Path(name).mkdir()
    shutil.copy("out/checkpoint.pt", "unfinished")
    run("train", "--resume=unfinished")
    assert strict(run("report", "unfinished", "--check", "--json").out)["rates"] == 1
    shutil.copy("unfinished/checkpoint.pt", "finished")
    assert "nothing left to train" in refused("train", "--resume=finished")


def test_what_a_crash_left_after_the_checkpoint_does_not_stop_a_resume(run):
    cut_short(after=4)
    with Path("out/iterations.jsonl").open("ab") as log:
        log.write(b"\0\0\0\n\0\0\n")
    run("train", "--resume=out")
    assert len(lines_in("out")) == 6
