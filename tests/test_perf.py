import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from perf import gpu, tables, timing
from perf.suites import OURS
from perf.timing import Trainer, Work, time_in_turns, time_trainer
from perf.trainers import TICK, read_config
from ppo_atari import Config, RunFailed
from ppo_atari.results.records import Limit, Machine
from support import strict

pytestmark = pytest.mark.slow

TINY = Work(envs=1, minibatches=1, measured=2, steps=4)


@pytest.mark.parametrize(
    ("now", "shown"),
    [([110, 111, 112], "+11.0% *"), ([100, 111, 112], "+11.0%"), ([103, 104, 105], "+4.0%")],
)
def test_a_change_is_marked_if_it_is_over_5_percent_and_beyond_the_noise(now, shown):
    text = tables.render({"ms": {"update": now}}, {"ms": {"update": [99, 100, 101]}})
    assert text.splitlines()[1].endswith(shown)


def test_a_rate_is_the_measured_steps_over_the_time_between_the_ticks(monkeypatch):
    # Neither the warm-up counts, nor the time between its turns.
    monkeypatch.setattr(
        timing, "time", SimpleNamespace(perf_counter=iter([50, 51, 60, 61]).__next__)
    )
    assert time_trainer(OURS, TINY).steps_per_second == 2 * 4 / 2


def test_trainers_take_turns_and_none_outlives_one_that_fails(tmp_path):
    """Each waits for its SIGCONT, so that the order does not depend on the machine's pace."""
    log = tmp_path / "log"

    def trainer(name, iterations):
        script = f"""
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
for number in range({iterations}):
    if number:
        signal.sigwait([signal.SIGCONT])
    print("{name}", end="", file=open({str(log)!r}, "a"), flush=True)
    print("{TICK}")
"""
        return Trainer(["-c", script])

    assert list(time_in_turns({x: trainer(x, 3) for x in "ab"}, TINY)) == ["a", "b"]
    assert log.read_text() == "ababba"
    before = psutil.Process().children()
    with pytest.raises(RunFailed, match="ended after 2 iterations"):
        time_in_turns({"a": trainer("a", 3), "b": trainer("b", 2)}, TINY)
    assert psutil.Process().children() == before


def test_the_torchrl_peer_does_the_same_work(monkeypatch, capsys):
    from perf.trainers import torch_rl

    rows = []

    def note_rows(layer, inputs, _output):
        if isinstance(layer, nn.Conv2d) and layer.in_channels == 4 and torch.is_grad_enabled():
            rows.append(len(inputs[0]))

    monkeypatch.setattr(sys, "argv", ["torch_rl", *replace(TINY, minibatches=2).flags])
    with nn.modules.module.register_module_forward_hook(note_rows):
        torch_rl.train(read_config())
    assert capsys.readouterr().out.count(TICK) == 3
    assert rows == [2] * (3 * Config().with_defaults().update_epochs * 2)


def test_a_contender_that_fails_gives_no_figure():
    with pytest.raises(RunFailed, match=r"ended after 0 iterations: it must print .* SPS:"):
        time_trainer(["-c", "pass"], TINY)


def test_the_gpu_table_takes_each_ratio_within_a_round():
    contenders = {"default": [100, 300, 200], "peer": [50, 100, 200], "cut short": [25]}
    figures = gpu.Figures(Machine(), {}, 16, Limit(400, 500), contenders, {"fixed": 7})
    rows = [row.split() for row in gpu.render(figures).splitlines()]
    assert [row[-2:] for row in rows[3:6]] == [["50%", "1.00x"], ["25%", "2.00x"], ["6%", "4.00x"]]
    assert rows[-1] == ["fixed", "7"]


def test_each_gpu_figure_is_saved_as_it_comes_and_a_failed_peer_loses_no_other(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "limit_for", lambda *_: Limit(400, 500))
    monkeypatch.setattr(gpu, "installed_peers", dict)
    Path("broken.py").write_text("raise SystemExit('no such flag')")
    options = gpu.GpuOptions(num_envs=1, iterations=1, rounds=2, scripts=("broken.py --compile",))
    gpu.Measuring(options, torch.device("cpu"), Path("gpu.json")).time_contenders()
    saved = strict(Path("gpu.json").read_text())
    rounds = {name: len(rates) for name, rates in saved["contenders"].items()}
    assert rounds == {"default": 2, "--engine reference": 2}
    assert "no such flag" in saved["failures"]["broken.py --compile"]
    turns = re.findall(r"Round \d, (.*):", capsys.readouterr().out)
    assert turns == ["default", "--engine reference", "--engine reference", "default"]
