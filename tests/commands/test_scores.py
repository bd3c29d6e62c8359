import csv
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import ppo_atari
from fleets import write_lines
from folders import output_folder, steady
from ppo_atari.analysis.statistics.interquartile import bootstrap_interval, interquartile_mean
from ppo_atari.envs.game_names import atari_ids
from ppo_atari.results.human_scores import RANDOM_AND_HUMAN, human_normalised
from support import SHORT, lines_in, strict
from toys import Cue, vector

STEPS = 2560  # The length of the run that these folders are made from.


def trained(game, seed, score, name=None, games=150, config=None, **changes):
    """Its last 100 games have this score, and the earlier ones 0."""
    flags = {"env_id": f"{game}-v5", "seed": seed} | (config or {})
    changes = {"status": "ok", "steps": STEPS, "config": flags} | changes
    folder = output_folder(f"runs/{name or f'{game}{seed}'}", steady(100), **changes)
    played = [
        {"step": changes["steps"] * (n + 1) // games, "return": score * (n >= games - 100)}
        for n in range(games)
    ]
    write_lines(folder / "episodes.jsonl", played)
    return folder


@pytest.fixture
def scores(run):
    return lambda *words: strict(run("scores", "runs", "--json", *words).out)


def test_the_57_games_are_envpools_and_no_other_is_normalised():
    assert len(set(RANDOM_AND_HUMAN) & set(atari_ids())) == len(RANDOM_AND_HUMAN) == 57
    assert (human_normalised("Pong-v5", -20.7), human_normalised("Pong-v5", 14.6)) == (0, 1)
    assert human_normalised("Pooyan-v5", 100) is None


def test_games_and_seeds_are_grouped_and_normalised(run, scores):
    for seed, (breakout, pong) in enumerate([(1.7, 14.6), (30.5, 49.9)], start=1):
        trained("Breakout", seed, breakout), trained("Pong", seed, pong)
    trained("Pooyan", 1, 5000)
    found = scores("--csv=a.csv", "--html=a.html")
    games = [
        [x[key] for key in ("env_id", "seeds", "mean", "human_normalised")] for x in found["games"]
    ]
    assert games == [
        ["Breakout-v5", [1, 2], pytest.approx(16.1), pytest.approx(0.5)],
        ["Pong-v5", [1, 2], pytest.approx(32.25), pytest.approx(1.5)],
        ["Pooyan-v5", [1], 5000, None],
    ]
    # Of 0, 1, 1 and 2.
    assert (found["iqm"], found["iqm_interval"]) == (pytest.approx(1), pytest.approx([0.5, 1.5]))
    rows = list(csv.DictReader(Path("a.csv").read_text().splitlines()))
    assert [(row["env_id"], row["human_normalised"]) for row in rows][4:] == [("Pooyan-v5", "")]
    assert Path("a.html").read_text().count("<img") == 3
    assert "1.000 (95% interval 0.500 to 1.500)" in run("scores", "runs").out


@pytest.mark.parametrize(
    ("other", "label"),
    [
        ({"config": {"learning_rate": 0.5}}, "--learning-rate 0.5"),
        ({"config": {"repeat_action_probability": 0.25}}, "--repeat-action-probability 0.25"),
        ({"config": {"total_timesteps": 9000}, "steps": 9000}, "--total-timesteps 9000"),
        ({"steps": 1000, "status": "interrupted"}, "stopped at 1,000 steps"),
        ({"status": "failed"}, ", failed"),
        ({"config": {"exp_name": "other"}}, "--exp-name other"),
        ({"earlier_lengths": [1280], "config": {"anneal_lr": True}}, "lengthened from 1,280 steps"),
        ({"resources": {"world_size": 2}}, "2 ranks"),
    ],
)
def test_other_settings_or_lengths_are_never_pooled(run, scores, other, label):
    trained("Pong", 1, 10), trained("Pong", 2, 20, config={"engine": "reference"})
    trained("Pong", 3, -20, **other)
    assert [(x["seeds"], x["mean"]) for x in scores()["games"]] == [([1, 2], 15), ([3], -20)]
    assert label in run("scores", "runs").out.rpartition("Group 2 ")[2]


def test_runs_of_one_seed_count_once_and_it_says_so(scores):
    trained("Pong", 1, 10), trained("Pong", 1, 12, "again"), trained("Pong", 2, 21)
    found = scores()
    assert [(game["seeds"], game["mean"]) for game in found["games"]] == [([1, 2], 16)]
    assert "2 runs of Pong-v5 in ppo_atari have seed 1" in found["notes"][0]


def test_runs_that_stop_at_a_target_give_their_steps_and_no_interquartile_mean(run, scores):
    for seed, steps in ((1, 1000), (2, 2000), (3, None)):
        target = {"return": 18, "reached": bool(steps), "steps": steps}
        trained("Pong", seed, 18, steps=steps or STEPS, target=target, config={"target_return": 18})
    assert scores()["iqm"] is None
    assert "2 of 3 seeds reached 18 in Pong-v5, at a median of 2,000" in run("scores", "runs").out


def test_games_weigh_the_same_however_many_seeds_they_have(run, scores):
    for seed in range(10):
        trained("Pong", seed, 20)
    for game in ("Breakout", "Boxing", "Qbert"):
        trained(game, 1, RANDOM_AND_HUMAN[f"{game}-v5"][0])
    assert scores()["iqm"] == pytest.approx(0, abs=1e-9)
    assert "over 4 of 4 games" in run("scores", "runs").out


def test_games_that_were_cut_short_are_not_set_against_human_play(run, scores):
    folder = trained("Pong", 1, 0, config={"max_episode_steps": 30})
    games = [game | {"truncated": True} for game in lines_in(folder, "episodes.jsonl")]
    write_lines(folder / "episodes.jsonl", games)
    assert (scores()["games"][0]["human_normalised"], scores()["iqm"]) == (None, None)
    assert "human-normalised" not in run("report", folder).out


class Other(Cue):
    pass


def perceptron(activation):
    class Perceptron(nn.Module):
        def __init__(self, frame_shape, actions):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Linear(math.prod(frame_shape), actions + 1), activation()
            )

        def forward(self, frames):
            outputs = self.layers(frames.flatten(1))
            return outputs[:, :-1], outputs[:, -1]

    return Perceptron


def test_own_envs_and_own_networks_are_told_apart_and_their_seeds_pooled(scores):
    cases = [(Cue, nn.Tanh), (Cue, nn.Tanh), (Other, nn.Tanh), (Cue, nn.Softsign)]
    for seed, (env, activation) in enumerate(cases):
        config = ppo_atari.Config(**SHORT | {"num_steps": 32, "seed": seed})
        ppo_atari.train(config, envs=vector(env(), env()), network=perceptron(activation))
    assert sorted(game["seeds"] for game in scores()["games"]) == [[0, 1], [2], [3]]


def test_a_run_without_games_is_left_out_with_a_warning(run, refused):
    trained("Pong", 1, 0, games=0)
    assert "no run logged a whole game" in refused("scores", "runs")
    trained("Pong", 2, 5, games=7)
    said = run("scores", "runs")
    assert "Pong1 is left out: it logged no whole game" in said.out
    assert "an interval needs two seeds" in said.out


@pytest.mark.parametrize(
    ("scores", "expected"), [([5], 5), ([1, 2, 9], 4), ([-99, 1, 2, 3, 4, 5, 6, 99, 999], 4)]
)
def test_the_interquartile_mean(scores, expected):
    assert interquartile_mean([np.array(scores)]) == pytest.approx(expected)


def test_the_bootstrap_draws_within_each_game():
    assert bootstrap_interval([[0, 0, 0], [9, 9, 9]]) == pytest.approx((4.5, 4.5))


def test_the_interval_covers_the_truth_about_as_often_as_stated():
    generator, means = np.random.default_rng(0), np.arange(4)[:, None]
    intervals = [bootstrap_interval(generator.normal(means, 0.5, (4, 10))) for _ in range(60)]
    assert 0.85 <= np.mean([low <= 1.5 <= high for low, high in intervals]) < 1


@pytest.mark.parametrize(("games", "shown"), [(19, None), (20, 20), (150, 100)])
def test_the_report_shows_the_game_score_with_enough_games(run, games, shown):
    folder = trained("Pong", 1, 14.6, games=games)
    line = f"14.6 (1.00 human-normalised), the mean of the last {shown} games"
    assert (line in run("report", folder).out) == bool(shown)
    assert (strict(run("report", folder, "--json").out)["game_score"] or {}).get("games") == shown


def test_a_seed_that_ran_out_of_time_counts_as_one_that_missed_the_target(run):
    for seed, steps in ((1, 1000), (2, None), (3, None)):
        target = {"return": 18, "reached": bool(steps), "steps": steps}
        trained(
            "Pong", seed, 18, steps=500 + 500 * seed, target=target, config={"target_return": 18}
        )
    assert run("scores", "runs").out.startswith("1 of 3 seeds reached 18")


def test_a_group_of_survivors_is_pointed_out(scores):
    trained("Pong", 1, 20), trained("Pong", 2, -20, steps=1000, status="failed")
    assert "1 run did not succeed" in scores()["notes"][0]


def test_a_finished_run_is_shown_beside_its_lengthened_copy(scores):
    flags = SHORT | {"num_steps": 32}
    first = ppo_atari.Config(**flags | {"output_dir": Path("runs/first")})
    ppo_atari.train(first, envs=vector(Cue(), Cue()))
    shutil.copytree("runs/first", "runs/longer")
    longer = {"num_iterations": 2 * flags["num_iterations"], "cpus": 1, "output_dir": None}
    longer["resume"] = Path("runs/longer")
    ppo_atari.train(ppo_atari.Config(**flags | longer), envs=vector(Cue(), Cue()))
    folders = [seed["folders"] for game in scores()["games"] for seed in game["runs"]]
    assert sorted(folders) == [["runs/first"], ["runs/longer"]]


@pytest.mark.parametrize(
    ("configs", "names"),
    [
        ([{}], ["ppo_atari"]),
        ([{"exp_name": "a", "gamma": 0.5}, {"exp_name": "b"}], ["a", "b"]),
        ([{"gamma": 0.5, "ent_coef": 1}, {"ent_coef": 1}], ["--gamma 0.0", "--gamma 0.5"]),
        (
            [{"exp_name": "a", "gamma": 0.5}, {"exp_name": "a"}, {"exp_name": "b"}],
            ["a (--gamma 0.0)", "a (--gamma 0.5)", "b"],
        ),
    ],
)
def test_groups_are_named_by_exp_name_or_by_how_they_differ(run, scores, configs, names):
    for number, config in enumerate(configs):
        trained("Pong", 1, 10, f"run{number}", config=config)
    assert sorted(group["name"] for group in scores()["groups"]) == names
    assert "group 1" not in run("scores", "runs").out.lower()


def test_the_curves_are_saved_for_other_plots(run, refused):
    trained("Pong", 1, 10), trained("Pong", 2, 20)
    trained("Pong", 1, 5, "other", config={"exp_name": "mine"})
    run("scores", "runs", "--curves=curves.csv")
    points = list(csv.DictReader(Path("curves.csv").read_text().splitlines()))
    ends = {
        point["name"]: [float(point[key]) for key in ("step", "mean", "lowest", "highest")]
        for point in points
    }
    assert ends == {"ppo_atari": [STEPS, 15, 10, 20], "mine": [STEPS, 5, 5, 5]}
    Path("notes.csv").write_text("mine")
    assert "--curves" in refused("scores", "runs", "--curves=notes.csv")
    assert "--curves" in refused("scores", "runs", "--curves=a.csv", "--csv=a.csv")
