import re
import runpy
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from perf import gpu, modelled_queue, tables, timing
from perf.modelled_games import Workers
from perf.suites import OURS
from perf.timing import Trainer, Work, time_in_turns, time_trainer
from perf.trainers import NCHW, TICK, read_config
from ppo_atari import Config, RunFailed
from ppo_atari.envs.base import Spaces
from ppo_atari.networks import Architecture, find_architecture
from ppo_atari.util.folders import PACK
from support import ROOT, strict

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


def test_the_gpu_table_relates_each_column_to_the_reference_and_to_its_precisions_limit():
    rates = {"reference": [100], "fast": [300], "both": [], "bf16": [400]}
    rows = gpu.render(rates, {"fp32": [500], "bf16": [800]}).splitlines()
    assert rows[3].split()[-4:] == ["1.00", "3.00", "-", "4.00"]
    assert rows[5].split()[-4:] == ["20%", "60%", "-", "50%"]


def test_the_gpu_table_has_columns_for_kernel_picking_and_the_pool_count():
    def configs(kind, envs):
        return [
            Config(**given, num_envs=envs).with_defaults()
            for given in gpu.variants(torch.device(kind), envs).values()
        ]

    assert {config.torch_deterministic for config in configs("cuda", 128)} == {False, True}
    assert {config.env_pools for config in configs("cuda", 128)} == {None, 2, 4, 8, 16}
    assert {config.env_pools for config in configs("xpu", 4)} == {None, 2, 4}


def test_the_nchw_column_trains_with_channels_first(monkeypatch):
    layouts = []

    def train(config, **_):
        layouts.append(
            find_architecture(config.with_defaults(), Spaces((4, 84, 84), 4)).takes_channels_last
        )

    monkeypatch.setattr("ppo_atari.train", train)
    monkeypatch.setattr("ppo_atari.networks.Architecture", Architecture)  # To undo its patch.
    for words in ([], [NCHW]):
        monkeypatch.setattr("sys.argv", ["ours", *words])
        runpy.run_module("perf.trainers.ours", run_name="__main__")
    assert layouts == [True, False]


def test_modelled_pools_queue_for_the_workers_and_wait_for_their_slowest_env():
    workers = Workers(2)
    assert workers.schedule([1, 5, 1], threads=2, now=10) == 15
    assert workers.schedule([1, 1], threads=2, now=11) == 14
    assert workers.schedule([1, 1], threads=1, now=20) == 22
    assert workers.busy_seconds == 11


def test_the_model_ends_with_its_shares_as_json(spawn, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PACK))  # The model sleeps, and so needs the real clock.
    tiny = ["--num-envs=4", "--num-steps=4", "--workers=2", "--rounds=1"]
    said = spawn(sys.executable, "-m", "perf.model", *tiny, cwd=ROOT).succeeds()
    shares = strict(said.splitlines()[-1])
    assert 0 < shares["modelled_share"] <= 1
    printed = [int(share) / 100 for share in re.findall(r"(\d+)% +\d+% to", said)]
    assert printed == pytest.approx(list(shares.values())[:3], abs=0.006)
    assert shares["overlap_ratio"] >= 1  # An iteration waits for its update.
    cleanrl = [shares[f"forecast_cleanrl_{rows}_rows"] for rows in (256, 1024)]
    assert cleanrl == pytest.approx([6_620, 7_880], rel=0.15)
    assert shares["optimiser_step_launches"] <= 68
    assert int(re.search(r"ResNet in bf16 +(\d+)", said)[1]) <= 66  # It casts no weight.


def test_the_modelled_queue_blocks_the_host_only_when_it_is_full(monkeypatch):
    waits, queue = [], modelled_queue.Queue()
    monkeypatch.setattr(
        modelled_queue, "time", SimpleNamespace(perf_counter=lambda: 0, sleep=waits.append)
    )
    queue.launch(1000, seconds=1000)
    assert waits == []
    queue.launch(100, seconds=100)
    assert (waits, queue.free_at) == ([1100 - modelled_queue.MOST_LAUNCHES], 1100)
