import io
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cutting import cut_short
from ppo_atari.algorithms.ppo import Ppo
from ppo_atari.util.progress_bar import ProgressBar
from support import SHORT, lines_in, words

pytestmark = pytest.mark.toy_atari

CLEANRL_TAGS = {
    *(f"charts/{n}" for n in ("episodic_return", "episodic_length", "avg_episodic_return")),
    *("charts/learning_rate", "charts/SPS", "losses/value_loss", "losses/policy_loss"),
    *(f"losses/{n}" for n in ("entropy", "old_approx_kl", "approx_kl", "clipfrac")),
    "losses/explained_variance",
}


def test_tensorboard_reads_cleanrls_tags(run):
    run("train", *words(SHORT, output_dir="out", max_episode_steps=10))
    events = EventAccumulator("out").Reload()
    assert set(events.Tags()["scalars"]) == CLEANRL_TAGS
    assert [(event.step, event.value) for event in events.Scalars("losses/value_loss")] == [
        (line["total_steps"], pytest.approx(line["value_loss"])) for line in lines_in("out")
    ]


def test_an_algorithms_own_statistic_is_plotted(run, monkeypatch):
    monkeypatch.setattr(Ppo, "statistics", lambda _, batch, __: {"live": batch.weight.mean()})
    run("train", *words(SHORT, output_dir="out"))
    plotted = [event.value for event in EventAccumulator("out").Reload().Scalars("losses/live")]
    assert plotted == [line["live"] for line in lines_in("out")]


def test_a_tensorboard_that_stays_open_follows_a_run_that_went_back_to_its_checkpoint(run):
    cut_short(after=4)
    events = EventAccumulator("out").Reload()
    run("train", "--resume=out")
    assert [(x.step, x.value) for x in events.Reload().Scalars("losses/value_loss")] == [
        (line["total_steps"], pytest.approx(line["value_loss"])) for line in lines_in("out")
    ]


def test_a_resumed_run_is_one_run_for_wandb(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    cut_short(after=4, track=True)
    run("train", "--resume=out")
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert (second["id"], second["resume"]) == (first["id"], "allow")


def test_track_logs_to_wandb_offline(fork, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    flags = words(SHORT, output_dir="out", track=True, wandb_project_name="a-project")
    fork("train", *flags).succeeds()
    (log,) = Path("out/wandb").glob("offline-run-*/*.wandb")
    assert b"a-project" in log.read_bytes()
    assert log.read_bytes().count(b"losses/value_loss") >= 3


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_bar_on_a_terminal_and_plain_lines_elsewhere(monkeypatch, on_terminal):
    monkeypatch.setenv("TERM", "xterm")
    stream = io.StringIO()
    stream.isatty = lambda: on_terminal
    bar = ProgressBar("iteration", 10, stream)
    for done in (1, 5):
        bar.show(done, "[red]300 steps/s", always=True)
    bar.close()
    assert "iteration 5/10: [red]300 steps/s, 0:00:00 left" in stream.getvalue()
    assert ("\x1b[" in stream.getvalue()) == on_terminal
