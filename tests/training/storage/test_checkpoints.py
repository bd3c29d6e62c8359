import os
import shutil
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

import ppo_atari
from cutting import cut_short
from ppo_atari import Config, Refused
from ppo_atari.training.storage.checkpoint import load_checkpoint, load_model
from support import FORMAT_1, SHORT, flat, lines_in, result_in, words
from toys import Blank, cues, vector

pytestmark = pytest.mark.toy_atari


def test_a_resumed_run_logs_each_iteration_once_and_keeps_its_schedule(run):
    cut_short(after=4, max_episode_steps=5)
    kept = lines_in("out")[:2]
    run("train", "--resume", "out")
    lines, result = lines_in("out"), result_in("out")
    assert [line["iteration"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert lines[:2] == kept
    assert lines[-1]["learning_rate"] == pytest.approx(2.5e-4 / 6)
    assert (result["status"], result["steps"]) == ("ok", 96)
    assert load_checkpoint(Path("out/checkpoint.pt")).engine.optimiser.steps == 12
    games = [(game["step"], game["env"]) for game in lines_in("out", "episodes.jsonl")]
    assert games == sorted(set(games))


def test_a_checkpoint_holds_the_whole_state_and_moves_between_engines(engine):
    def envs():
        return vector(Blank(1000), Blank(1000))

    whole = ppo_atari.train(Config(**SHORT | {"num_iterations": 6}), envs=envs())
    cut_short(3, envs(), engine="reference" if engine == "fast" else "fast")
    resumed = ppo_atari.train(Config(resume=Path("out"), engine=engine), envs=envs())
    assert resumed.config["engine"] == engine
    expected, found = (
        flat(load_model(r.output_dir / "model.pt").weights) for r in (whole, resumed)
    )
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def test_flags_that_conflict_with_the_checkpoint_are_refused(run, refused):
    cut_short(after=3)
    line = refused("train", "--resume", "out", "--num-envs", "4", "--gamma", "0.9")
    assert "--num-envs 4 (the checkpoint has 2), --gamma 0.9" in line
    assert "holds no checkpoint.pt" in refused("train", "--resume", ".")
    run(
        "train",
        "--resume",
        "out",
        "--num-envs",
        "2",
        "--env-id",
        "breakout",
        "--engine",
        "reference",
    )


def test_a_stored_count_of_minibatches_wins_and_envs_go_on_following_the_same_cpus(run, refused):
    cut_short(after=3, num_envs=None, cpus=1, num_minibatches=None, minibatch_size=11)
    line = refused("train", "--resume=out", "--minibatch-size=256")
    assert "--minibatch-size 256 (the checkpoint has --num-minibatches 3)" in line
    shutil.copytree("out", "moved")
    for folder, flags in (("out", ["--minibatch-size=10"]), ("moved", ["--cpus=2"])):
        run("train", "--resume", folder, *flags)
        result = result_in(folder)
        assert (result["config"]["num_envs"], result["config"]["num_minibatches"]) == (4, 3)
        assert result["resources"]["envs_follow_cpus"] == (folder == "out")


def test_by_default_a_run_that_is_out_of_time_can_be_continued(run):
    flags = SHORT | {"warmup_iterations": 0, "max_seconds": 1e-9, "output_dir": "out"}
    run("train", *words(flags))
    assert load_checkpoint(Path("out/checkpoint.pt")).counters.iterations == 1
    run("train", "--resume=out")
    assert [line["iteration"] for line in lines_in("out")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("every", "expected"), [(None, [0, 0, 0, 3, 3, 3, 6]), (2, [0, 0, 2, 2, 4, 4, 6]), (0, [])]
)
def test_checkpoints_come_every_ten_minutes_unless_a_count_is_given(clock, every, expected):
    path, saved = Path("out/checkpoint.pt"), []

    def note(_=None):
        if path.exists():
            saved.append(load_checkpoint(path).counters.iterations)
        clock.skip(250)

    flags = SHORT | {"num_iterations": 6, "checkpoint_every": every, "output_dir": "out"}
    ppo_atari.train(Config(**flags), envs=cues(2), on_iteration=note)
    note()
    assert saved == expected


def test_the_api_gives_a_value_that_equals_its_default_as_the_command_line_does():
    cut_short(after=3, engine="reference", seed=7)
    with pytest.raises(Refused, match=r"--seed 1 \(the checkpoint has 7\)"):
        ppo_atari.train(Config(resume=Path("out"), engine="fast", seed=1))
    for config in (replace(Config(), resume="out"), Config(**asdict(Config()) | {"resume": "out"})):
        shutil.copytree("out", "kept")
        assert ppo_atari.train(config).config["engine"] == "reference"
        shutil.rmtree("out")
        Path("kept").rename("out")
    assert ppo_atari.train(Config(resume=Path("out"), num_envs=None, engine="fast")).steps == 96


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def rewritten(**changes):
    return lambda path: torch.save(torch.load(path) | changes, path)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "cut short": lambda path: os.truncate(path, 100_000),
    "has changed": flip_a_byte,
    "another program wrote it": lambda path: torch.save({"a": torch.ones(1)}, path),
    "newer than this release's 1": rewritten(version=2),
    "none of it was run": rewritten(config=RunsCode()),
    "don't fit the network": rewritten(actions=9),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_checkpoint_gets_its_cause_and_runs_no_code(refused, cause):
    shutil.copytree(FORMAT_1 / "train", "out")
    DAMAGE[cause](Path("out/checkpoint.pt"))
    assert cause in refused("train", "--resume", "out")
    assert cause in refused("eval", "out/checkpoint.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("module", "typed"),
    [
        ("imageio_ffmpeg", "train --capture-video"),
        ("imageio_ffmpeg", "eval model.pt --video a.mp4"),
        ("wandb", "train --track"),
    ],
)
def test_a_missing_extra_is_reported_before_the_work(refused, monkeypatch, module, typed):
    monkeypatch.setitem(sys.modules, module, None)
    assert "extra, which is not installed" in refused(*typed.split())
    assert not list(Path().iterdir())


def test_a_flag_of_a_resume_is_checked_beside_the_stored_ones(run, refused):
    cut_short(after=3, algorithm="impala")
    assert "only PPO has this" in refused("train", "--resume=out", "--clip-coef=0.1")
    assert "--num-steps 128 (the" in refused("train", "--resume=out", "--num-steps=128")
    run("train", "--resume=out", "--overlap", "--update-epochs=1")
