"""One run over its whole life: no resume loses what an earlier part found."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

import ppo_atari
from cutting import AUTO, cut_short, life
from ppo_atari import Config, RunFailed
from ppo_atari.errors import Diverged
from ppo_atari.results.parts import Part
from ppo_atari.results.records import GpuHealth, Resources
from ppo_atari.results.segments import read_parts, result_of
from ppo_atari.training.storage import opening
from ppo_atari.training.storage.checkpoint import load_checkpoint
from support import FORMAT_1, lines_in, result_in, strict, words
from toys import Steady, cues, vector

pytestmark = pytest.mark.toy_atari


def test_ok_implies_the_final_check_and_the_rates_keep_their_labels():
    with pytest.raises(RunFailed):
        life(AUTO | {"engine": "reference"}, last_check=RunFailed("the device was lost"))
    before = result_in("out")
    assert life(AUTO | {"engine": "fast"}) == ["after"]
    checks = before["self_check"] | {"checked": ["before", "after"]}
    assert result_in("out") == before | {"status": "ok", "error": None, "self_check": checks}
    assert life(AUTO) == []


def test_a_run_that_diverged_is_not_continued_but_its_weights_are_not_lost(refused):
    with pytest.raises(Diverged):
        life(AUTO, last_check=Diverged("it differs"))
    for has_parts in (True, False):  # Without them it is as an earlier release left it.
        if not has_parts:
            Path("out/parts.jsonl").unlink()
        assert "it failed: it differs" in refused("train", "--resume=out", "--num-iterations=9")
    Path("copy").mkdir()
    shutil.copy("out/checkpoint.pt", "copy")
    assert ppo_atari.train(Config(resume="copy", num_iterations=5), envs=cues(2)).steps == 80


def test_each_gpus_faults_stay_with_the_run():
    def part(number, *gpus):
        resources = Resources(cpu_budget=1, device="cuda:0", world_size=1)
        return Part(number=number, config={}, resources=resources, gpus=list(gpus))

    parts = [
        part(0, GpuHealth("sound")),
        part(1, GpuHealth("faulty", uncorrected_ecc_errors=1)),
        part(2, GpuHealth("last", throttled=True, corrected_ecc_errors=2)),
        part(3, GpuHealth("last", corrected_ecc_errors=3)),
    ]
    assert result_of(parts).gpus == [
        GpuHealth("last", throttled=True, corrected_ecc_errors=5),
        GpuHealth("faulty", uncorrected_ecc_errors=1),
    ]


def test_the_findings_of_an_earlier_release_outlive_a_resume():
    shutil.copytree(FORMAT_1.with_name("62312ea") / "resumed", "out")
    faults = {"gpus": [{"uuid": "a", "uncorrected_ecc_errors": 1}]}
    Path("out/result.json").write_text(json.dumps(result_in("out") | faults))
    result = ppo_atari.train(Config(resume="out", self_check=False), envs=cues(4))
    assert (result.gpus[0]["uncorrected_ecc_errors"], result.started_at) == (1, None)
    assert [part.number for part in read_parts(Path("out"))] == [0, 1]


def test_a_folder_is_locked_before_it_is_read(run, refused):
    cut_short(after=3)
    lines = []

    def load_while_another_tries(path):
        lines.append(refused("train", "--resume=out"))
        return load_checkpoint(path)

    with patch.object(opening, "load_checkpoint", load_while_another_tries):
        run("train", "--resume=out")
    assert "in use by a running process" in lines[0]


def test_auto_resume_refuses_a_command_that_has_lost_a_flag(run, refused):
    run("train", *words(AUTO, gamma=0.5, seed=1))
    assert "started with --gamma 0.5, which is now left out" in refused("train", *words(AUTO))
    longer = {name: x for name, x in AUTO.items() if name != "num_iterations"}
    assert "--num-iterations 3" in refused("train", *words(longer, gamma=0.5))
    run("train", *words(longer, gamma=0.5, total_timesteps=64))
    assert "--gamma 0.5" in refused("train", *words(AUTO))
    run("train", "--resume=out", "--num-iterations=5")


def empty_result(folder):
    (folder / "result.json").write_text("")


def cut_log(folder):
    log = folder / "iterations.jsonl"
    os.truncate(log, log.stat().st_size - 900)


@pytest.mark.parametrize("has_parts", [True, False])
@pytest.mark.parametrize("damage", [empty_result, cut_log])
def test_what_a_crash_does_to_the_files_does_not_stop_a_resume(run, damage, has_parts):
    cut_short(after=4)
    damage(Path("out"))
    if not has_parts:
        Path("out/parts.jsonl").unlink()
    run("train", "--resume=out")
    numbers = [line["iteration"] for line in lines_in("out")]
    assert (numbers[-3:], len(set(numbers))) == ([4, 5, 6], len(numbers))
    assert (
        strict(run("report", "out", "--check", "--json").out)["rates"] == result_in("out")["rates"]
    )


def test_a_finished_runs_result_and_model_are_written_again(run):
    run("train", *words(AUTO))
    whole = result_in("out")
    for damage in (empty_result, lambda out: (out / "model.pt").unlink()):
        damage(Path("out"))
        run("train", *words(AUTO))
        assert (result_in("out"), Path("out/model.pt").exists()) == (whole, True)


def test_the_most_trained_weights_are_played_whatever_the_dates(run):
    run("train", *words(AUTO))
    shutil.copy("out/model.pt", "first.pt")
    run("train", "--resume=out", "--num-iterations=5")
    shutil.copy("first.pt", "out/model.pt")
    said = run("eval", "out", "--episodes=1").out
    assert "Played with out/checkpoint.pt, after 80 steps of training." in said
    older = ppo_atari.evaluate(FORMAT_1.with_name("62312ea") / "resumed", episodes=1, envs=cues(1))
    assert (Path(older.file).name, older.steps) == ("checkpoint.pt", 640)


class Coin(Steady):
    """A game gives 10 points in 6 steps, or none in 40."""

    def __init__(self):
        super().__init__(6)

    def reset(self, **options):
        first = super().reset(**options)
        self.length = self.np_random.choice([6, 40])
        return first

    def reward(self, action):
        return 10.0 * (self.steps == 5 and self.length == 6)


@pytest.mark.parametrize(("target", "reached"), [(9, False), (3, True)])
def test_the_games_that_end_first_do_not_reach_a_target(target, reached):
    flags = AUTO | {"num_envs": 48, "num_minibatches": 1, "target_return": target}
    for iterations in (3, 20):
        config = Config(**flags | {"num_iterations": iterations})
        result = ppo_atari.train(config, envs=vector(*(Coin() for _ in range(48))))
        assert result.target["reached"] == (reached and iterations == 20)


def test_a_checkpoint_leaves_to_the_next_machine_what_was_left_to_this_one(run):
    run("train", *words(AUTO, device=None, cuda=False, cpus=None))
    stored = load_checkpoint(Path("out/checkpoint.pt")).config
    assert (stored.cpus, stored.device, stored.self_check) == (None, None, None)
