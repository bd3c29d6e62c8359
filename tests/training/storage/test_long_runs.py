import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest

from cutting import cut_short
from ppo_atari import RunFailed
from scenarios import BUILD_ENGINE
from support import ENDLESS, SHORT, has_iterations, lines_in, result_in, words

pytestmark = pytest.mark.toy_atari

AUTO = ["train", *words(SHORT, output_dir="out"), "--auto-resume"]


def files():
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path("out").iterdir()}


def test_one_command_serves_the_first_start_and_every_requeue(fork):
    for iterations in (2, 0):
        wanted = iterations or len(lines_in("out")) + 2
        child = fork("train", *words(ENDLESS, output_dir="out"), "--auto-resume")
        child.until(lambda: has_iterations("out", wanted))  # noqa: B023
        child.signal(signal.SIGTERM)
        assert child.wait() == 143
    numbers = [line["iteration"] for line in lines_in("out")]
    assert numbers == list(range(1, len(numbers) + 1))
    assert [line["warmup"] for line in lines_in("out")].count(True) == 2


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_on_a_finished_run_it_does_nothing(run, refused, has_checkpoint):
    run(*AUTO)
    if not has_checkpoint:
        Path("out/checkpoint.pt").unlink()
    before = files()
    assert "Nothing is left to train" in run(*AUTO).out
    refused(*AUTO, "--seed=2")
    assert files() == before


def test_a_run_that_ended_before_its_first_checkpoint_starts_again(run):
    with patch(BUILD_ENGINE, side_effect=RunFailed("the node was lost")):
        run(*AUTO, status=1)
    run(*AUTO)
    assert (result_in("out")["status"], len(lines_in("out"))) == ("ok", 3)


def test_it_writes_over_no_run_that_it_cannot_continue(refused):
    cut_short(after=3)
    Path("out/checkpoint.pt").unlink()
    before = files()
    assert "already holds a result" in refused(*AUTO)
    assert files() == before
    assert "give --output-dir" in refused("train", "--auto-resume")


@pytest.mark.parametrize("longer", ["--num-iterations=6", "--total-timesteps=100"])
def test_a_finished_run_is_lengthened_and_told_what_that_does_to_its_rate(run, refused, longer):
    run(*AUTO)
    shutil.copy("out/model.pt", "first.pt")
    assert "--num-iterations 2" in refused("train", "--resume=out", "--num-iterations=2")
    said = run("train", "--resume=out", longer).err
    assert "grows from 48 to 96 steps" in said
    assert "jumps from 8.33e-05 to 0.000125" in said
    rates = [line["learning_rate"] / 2.5e-4 for line in lines_in("out")]
    assert rates == pytest.approx([3 / 3, 2 / 3, 1 / 3, 3 / 6, 2 / 6, 1 / 6])
    result = result_in("out")
    assert (result["status"], result["steps"], result["earlier_lengths"]) == ("ok", 96, [48])
    assert Path("out/model.pt").read_bytes() != Path("first.pt").read_bytes()
    assert "Nothing is left to train" in run("train", "--resume=out", longer).out
    assert "Nothing is left to train after 96 steps" in run(*AUTO).out


def test_an_unfinished_run_is_lengthened_too(run):
    cut_short(after=3, anneal_lr=False)
    assert "stays as it is" in run("train", "--resume=out", "--num-iterations=7").err
    assert len(lines_in("out")) == 7
