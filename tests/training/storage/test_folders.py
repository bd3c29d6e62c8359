"""A folder that is not as its run left it, or whose disk is small or slow."""

import errno
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import ppo_atari
from cutting import AUTO, cut_short, files_of, life
from ppo_atari import Config, Refused
from ppo_atari.results.segments import read_segments
from scenarios import BUILD_ENGINE
from support import FORMAT_1, SHORT, lines_in, result_in, strict, words
from toys import Steady, cues, vector

pytestmark = pytest.mark.toy_atari

LOGS = ("parts.jsonl", "iterations.jsonl", "episodes.jsonl")
RESAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "torn last line": lambda text: (text + text[:20] + "\n").encode(),
}


def resave(change, names=LOGS):
    for name in names:
        path = Path("out", name)
        path.write_bytes(change(path.read_text()))


@pytest.mark.parametrize("how", RESAVED)
def test_logs_that_were_saved_again_go_on_whole(how):
    life(AUTO)
    games = lines_in("out", "episodes.jsonl")
    resave(RESAVED[how])
    life({"resume": "out", "num_iterations": 5})
    (segment,) = read_segments(Path("out"))
    assert [line.iteration for line in segment.iterations] == [2, 3, 5]
    assert (segment.result.status, segment.result.rates) == ("ok", 3)
    lines = Path("out/episodes.jsonl").read_text("utf-8-sig").splitlines()
    logged = [strict(line) for line in lines if line]
    assert (logged[: len(games)], len(logged)) == (games, len(games) + 2)


@pytest.mark.parametrize(
    ("cause", "name", "change"),
    [
        ("save it as UTF-8", "episodes.jsonl", lambda text: text.encode("utf-16")),
        ("line 1, is damaged", "episodes.jsonl", lambda text: text[5:].encode()),
        ("iteration 1 follows iteration 3", "iterations.jsonl", lambda text: 2 * text.encode()),
    ],
)
def test_a_log_that_cannot_go_on_is_refused_before_anything_changes(cause, name, change):
    life(AUTO)
    resave(change, [name])
    before = files_of("out")
    with pytest.raises(Refused, match=cause):
        life({"resume": "out", "num_iterations": 5})
    assert files_of("out") == before


def test_a_log_with_repeated_iterations_is_damaged(refused):
    life(AUTO)
    resave(lambda text: 2 * text.encode(), ["iterations.jsonl"])
    assert "iterations.jsonl is damaged" in refused("report", "out")


def test_another_runs_checkpoint_is_refused_before_anything_changes():
    life(AUTO)
    shutil.copytree("out", "longer")
    life({"resume": "longer", "num_iterations": 4})
    life(AUTO | {"output_dir": "alike"})
    before = files_of("out")
    foreign = {"more iterations": "longer", "another id": "alike", "--gamma": FORMAT_1 / "train"}
    for cause, folder in foreign.items():
        shutil.copy(Path(folder, "checkpoint.pt"), "out")
        with pytest.raises(Refused, match=f"is not of the run in that folder.*{cause}"):
            life({"resume": "out", "num_iterations": 9})
        assert files_of("out") | {"checkpoint.pt": before["checkpoint.pt"]} == before


def interrupted_while_the_envs_are_made(flags, host="first"):
    with patch(BUILD_ENGINE, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        life(flags, host=host)


def test_a_copied_checkpoint_stays_its_new_folders_own():
    life(AUTO)
    Path("copy").mkdir()
    shutil.copy("out/checkpoint.pt", "copy")
    interrupted_while_the_envs_are_made({"resume": "copy", "num_iterations": 5})
    life({"resume": "copy", "num_iterations": 5})
    assert result_in("copy")["earlier_lengths"] == [48]


def test_a_lengthening_that_is_interrupted_before_any_work_changes_nothing(run):
    life(AUTO)
    before, report = files_of("out"), run("report", "out", "--json").out
    interrupted_while_the_envs_are_made({"resume": "out", "num_iterations": 600}, host="second")
    assert life({"resume": "out"}) == []
    assert files_of("out") | {"parts.jsonl": before["parts.jsonl"]} == before
    assert run("report", "out", "--json").out == report


@pytest.mark.parametrize(
    ("stored", "envs"), [("format-1/train", 8), ("62312ea/resumed", 4), ("e8e3888/resumed", 4)]
)
def test_such_a_resume_leaves_an_earlier_releases_run_as_it_was_too(run, stored, envs):
    def facts():
        report = strict(run("report", "out", "--json").out)
        return [report[key] for key in ("rates", "steps_per_second", "earlier_rates", "warnings")]

    shutil.copytree(FORMAT_1.parent / stored, "out")
    before = facts()
    with patch(BUILD_ENGINE, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        ppo_atari.train(Config(resume="out"), envs=cues(envs))
    assert facts() == before


def test_parts_grow_in_proportion_to_the_resumes():
    sizes = []
    for number in range(8):
        life(AUTO | {"num_iterations": 2 * number + 2}, host=f"node{number}")
        sizes.append(Path("out/parts.jsonl").stat().st_size)
    assert len(result_in("out")["earlier_rates"]) == len(result_in("out")["earlier_lengths"]) == 7
    # Only the list of the last 20 scores is longer in later lines.
    assert sizes[-1] - sizes[-2] < 1.1 * (sizes[1] - sizes[0])


def test_a_disk_without_room_for_two_checkpoints_is_refused_at_the_start(monkeypatch):
    def allocate(_descriptor, _offset, size):
        if size > room:
            raise OSError(errno.ENOSPC, "No space left on device")

    life(AUTO | {"output_dir": "sized"})
    checkpoint, model = (Path("sized", x).stat().st_size for x in ("checkpoint.pt", "model.pt"))
    monkeypatch.setattr(os, "posix_fallocate", allocate)
    room = 1.9 * checkpoint + model
    with pytest.raises(Refused, match=r"out has no room for the [\d.]+ MB"):
        life(AUTO)
    assert files_of("out") == {}
    room = 2 * checkpoint + model
    life(AUTO)


def test_a_slow_checkpoint_counts_against_the_rate_and_is_no_stall(run, clock, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: clock.skip(2))
    run("train", *words(SHORT, num_iterations=8, checkpoint_every=5, output_dir="out"))
    assert [line["iteration"] for line in lines_in("out") if line["seconds"] > 5] == [6]
    assert "stall" not in run("report", "out").out


class Small(torch.nn.Module):
    def __init__(self, frame_shape, actions, activation=torch.nn.ReLU):
        super().__init__()
        hidden = torch.nn.Linear(frame_shape[1] * frame_shape[2], actions + 1)
        self.layers = torch.nn.Sequential(torch.nn.Flatten(), hidden, activation())

    def forward(self, frames):
        outputs = self.layers(frames)
        return outputs[:, 1:], outputs[:, 0]


@pytest.mark.parametrize("iterations", [3, 4], ids=["finished", "lengthened"])
def test_a_resume_with_other_envs_or_another_network_is_refused(iterations):
    ppo_atari.train(Config(**SHORT, env_id="cues", output_dir="out"), envs=cues(2), network=Small)
    before, config = files_of("out"), Config(resume="out", num_iterations=iterations)
    with pytest.raises(Refused, match=r"envs= is .*Steady"):
        ppo_atari.train(config, envs=vector(Steady(5), Steady(5)), network=Small)
    with pytest.raises(Refused, match="network= is Small"):
        ppo_atari.train(config, envs=cues(2), network=lambda *sizes: Small(*sizes, torch.nn.Tanh))
    assert files_of("out") == before
    assert ppo_atari.train(config, envs=cues(2), network=Small).config["env_id"] == "custom/cues"


def test_a_run_on_envpool_is_not_resumed_on_other_envs():
    cut_short(after=3)
    with pytest.raises(Refused, match="drop envs="):
        ppo_atari.train(Config(resume="out"), envs=cues(2))
