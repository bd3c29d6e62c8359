from pathlib import Path

import pytest
import torch

import ppo_atari
from ppo_atari.errors import Refused
from ppo_atari.training.storage.checkpoint import load_model, model_bytes
from support import FORMAT_1, SHORT, strict, words
from toys import Blank, Steady, cues, vector


def test_eval_plays_whole_games_and_records_one(run):
    import imageio_ffmpeg

    run("train", *words(SHORT, output_dir="out", capture_video=True, max_episode_steps=30))
    flags = ["--episodes", "3", "--max-episode-steps", "2000", "--video", "a b.mp4", "--json"]
    played = strict(run("eval", "out", *flags).out)
    assert (played["count"], played["truncated"]) == (3, 0)
    assert played["mean"] == pytest.approx(sum(played["returns"]) / 3)
    assert min(played["lengths"]) > 100  # Five lives, not one.
    assert imageio_ffmpeg.count_frames_and_secs("a b.mp4")[0] >= min(played["lengths"])
    assert imageio_ffmpeg.count_frames_and_secs("out/game.mp4")[0] >= 30


def test_eval_has_no_bias_toward_short_games():
    played = ppo_atari.evaluate(FORMAT_1 / "train", episodes=4, envs=vector(Steady(2), Steady(50)))
    assert (sorted(played.returns), played.mean, played.std) == ([2, 2, 50, 50], 26, 24)


def test_greedy_evaluation_always_takes_the_likeliest_action():
    model = load_model(FORMAT_1 / "train/checkpoint.pt")
    model.weights["policy.weight"].zero_()
    model.weights["policy.bias"].copy_(torch.tensor([0, 0.1]))
    Path("model.pt").write_bytes(model_bytes(model))
    greedy, sampled = (
        ppo_atari.evaluate(
            "model.pt", episodes=2, envs=vector(Blank(100)), greedy=is_greedy
        ).returns
        for is_greedy in (True, False)
    )
    assert greedy == [100, 100]
    assert all(35 < score < 70 for score in sampled)


def test_a_policy_for_other_envs_is_refused():
    with pytest.raises(Refused, match="the checkpoint is for"):
        ppo_atari.evaluate(FORMAT_1 / "train", envs=cues(shape=(4, 84, 84)))


def test_a_callers_envs_that_never_end_give_games_of_the_time_limit():
    envs = vector(Steady(10**9), Steady(7), Steady(10**9))
    played = ppo_atari.evaluate(FORMAT_1 / "train", episodes=8, envs=envs, max_episode_steps=20)
    assert sorted(played.lengths) == sorted(played.returns) == [7] * 3 + [20] * 5
    assert played.truncated == 5
