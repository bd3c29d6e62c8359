import csv
from pathlib import Path

import numpy as np
import pytest

from folders import output_folder, steady, write_lines
from ppo_atari.envs.atari import atari_ids
from ppo_atari.report.finding import find_runs
from ppo_atari.report.scores.grouping import (
    bootstrap_interval,
    interquartile_mean,
    read_training_runs,
)
from ppo_atari.report.scores.page import curves
from ppo_atari.results.human_scores import RANDOM_AND_HUMAN, human_normalised
from support import strict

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
        ({"earlier_lengths": [1280], "config": {"anneal_lr": True}}, "lengthened from 1,280 steps"),
        ({"resources": {"world_size": 2}}, "2 ranks"),
    ],
)
def test_other_settings_or_lengths_are_never_pooled(run, scores, other, label):
    trained("Pong", 1, 10), trained("Pong", 2, 20, config={"engine": "reference"})
    trained("Pong", 3, -20, **other)
    assert [(x["seeds"], x["mean"]) for x in scores()["games"]] == [([1, 2], 15), ([3], -20)]
    assert label in run("scores", "runs").out.partition("Group 2 of 2")[2]


def test_runs_of_one_seed_count_once_and_runs_that_reach_a_target_are_pooled(scores):
    reached = {"target": {"return": 18, "reached": True}, "config": {"target_return": 18}}
    trained("Pong", 1, 10, steps=1000, **reached), trained("Pong", 1, 12, "again", **reached)
    trained("Pong", 2, 21, steps=2000, **reached)
    (game,) = scores()["games"]
    assert (game["seeds"], game["mean"]) == ([1, 2], 16)
    runs = [x for place in find_runs([Path("runs")]) for x in read_training_runs(place)]
    steps, by_seed = curves(runs)
    assert (steps[-1], by_seed[:, 0].tolist(), by_seed[:, -1].tolist()) == (STEPS, [0, 0], [11, 21])


def test_a_run_without_games_is_left_out_with_a_warning(run, refused):
    trained("Pong", 1, 0, games=0)
    assert "no run logged a whole game" in refused("scores", "runs")
    trained("Pong", 2, 5, games=7)
    said = run("scores", "runs")
    assert "Pong1 logged no whole game" in said.err
    assert "an interval needs two seeds" in said.out


@pytest.mark.parametrize(
    ("scores", "expected"), [([5], 5), ([1, 2, 9], 4), ([-99, 1, 2, 3, 4, 5, 6, 99, 999], 4)]
)
def test_the_interquartile_mean(scores, expected):
    assert interquartile_mean(scores) == expected


def test_the_bootstrap_draws_within_each_game():
    assert bootstrap_interval([[0, 0, 0], [9, 9, 9]]) == (4.5, 4.5)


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
