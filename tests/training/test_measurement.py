import time
from pathlib import Path

import psutil
import pytest
import torch

import ppo_atari
import stand_in_clock
from ppo_atari import Config, RunFailed
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.host import limits
from ppo_atari.host.contention import LoadMeter
from ppo_atari.host.cpus import find_budget
from ppo_atari.networks.base import Costs
from ppo_atari.results.iterations import RunCounters
from ppo_atari.results.records import Contention, Limit
from ppo_atari.training import limit
from ppo_atari.training.loop import Loop
from support import ENDLESS, SHORT, SMALL, lines_in, result_in, words
from toys import LEARNS_CUES, cues

pytestmark = pytest.mark.toy_atari

without_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="torch sees a GPU")


def slowed_loop(made, counters):
    """A rollout and an update take one second each, on a clock that nothing else moves."""
    clock = stand_in_clock.install(tick=0)

    def slowed(work):
        def call(*arguments):
            clock.skip(1)
            return work(*arguments)

        return call

    made.engine.play, made.engine.learn = map(slowed, (made.engine.play, made.engine.learn))
    return Loop(made.engine, made.seeds, counters), clock


@pytest.mark.parametrize("done_before", [0, 50], ids=["fresh", "resumed"])
def test_1024_steps_in_two_seconds_are_512_a_second(trainee, done_before):
    made = trainee(cues(8), num_steps=128, num_iterations=done_before + 3, warmup_iterations=1)
    steps, seconds = 1024 * done_before, 2.0 * done_before
    counters = RunCounters(done_before, steps, seconds, done_before, steps, seconds)
    loop, clock = slowed_loop(made, counters)
    clock.skip(1e6)
    assert [iteration.warmup for iteration in loop.iterations(warmup=True)] == [True]
    clock.skip(30)  # Waiting for siblings.
    assert [iteration.steps_per_second for iteration in loop.iterations(warmup=False)] == [512, 512]
    assert (counters.steps_per_second, counters.steps) == (512, steps + 3072)


def test_recording_is_inside_the_clock(trainee):
    made = trainee(cues(2), num_iterations=3, warmup_iterations=0)
    (loop, clock), seconds = slowed_loop(made, RunCounters()), []
    for iteration in loop.iterations(warmup=False):
        seconds.append(iteration.seconds)
        clock.skip(0.5)
    assert seconds == [2, 2.5, 2.5]


def test_the_rates_agree_with_an_outside_stopwatch():
    """An iteration ends after its envs' last step, and before its callback."""
    stand_in_clock.remove()
    envs, stepped, marks, seconds = cues(2), [], [], []
    step = envs.step

    def timed_step(actions):
        stepped.append(time.monotonic())
        return step(actions)

    def note(iteration):
        marks.append((stepped[-1], time.monotonic()))
        seconds.append(iteration.seconds)

    envs.step = timed_step
    config = Config(**SHORT | {"num_iterations": 42})
    result = ppo_atari.train(config, envs=envs, on_iteration=note)
    (earliest_start, latest_start), (earliest_end, latest_end) = marks[1], marks[-1]
    assert earliest_end - latest_start < sum(seconds[2:]) < latest_end - earliest_start
    assert result.steps_per_second == pytest.approx(41 * 16 / sum(seconds[1:]))


def test_the_files_have_their_keys(run):
    run("train", *words(SHORT, output_dir="out", max_episode_steps=10))
    result, lines = result_in("out"), lines_in("out")
    assert (result["schema"], result["status"], result["steps"]) == (1, "ok", 48)
    assert set(vars(Config())) <= set(result["config"])
    assert result["steps_per_second"] == pytest.approx(32 / sum(x["seconds"] for x in lines[1:]))
    assert [(x["iteration"], x["warmup"]) for x in lines] == [(1, True), (2, False), (3, False)]
    for line in lines:
        assert sum(line["phases"].values()) == pytest.approx(line["seconds"], rel=0.01)
        assert {"policy_loss", "value_loss", "entropy", "approx_kl"} <= set(line)
    assert [game["length"] for game in lines_in("out", "episodes.jsonl")] == [10] * 4


@pytest.mark.parametrize("length", [{"num_iterations": 3}, {"total_timesteps": 60}])
def test_settings_that_leave_nothing_to_measure_are_refused(refused, length):
    assert "no iteration to measure" in refused(
        "train", *words(SMALL | length, warmup_iterations=3)
    )
    assert not Path("runs").exists()


def test_max_seconds_ends_a_run_and_it_says_how_many_rates_it_has(run):
    said = run("train", *words(ENDLESS, max_seconds=1e-6, warmup_iterations=0)).out
    assert "over 1 measured iteration," in said
    assert "0 rates" in run("train", *words(ENDLESS, max_seconds=1e-6), status=1).err


def test_a_loss_that_is_not_finite_fails_the_run(run, engine):
    flags = words(SHORT, engine=engine, learning_rate=1e9, update_epochs=4, output_dir="out")
    assert "no longer finite" in run("train", *flags, status=1).err
    assert result_in("out")["status"] == "failed"
    assert not Path("out/model.pt").exists()


def test_a_weight_that_is_not_finite_fails_the_run(trainee, engine):
    with pytest.raises(RunFailed, match=r"\(weights nan\)"):
        trainee(engine=engine, num_minibatches=1).iterate(learning_rate=float("inf"))


@without_gpu
@pytest.mark.parametrize("command", ["train", "prepare"])
def test_a_missing_gpu_is_an_error_and_never_a_cpu_figure(run, refused, monkeypatch, command):
    assert "PPO_ATARI_TORCH" in refused(command, *words(SHORT, device="cuda"))
    monkeypatch.setenv(*LauncherInfo(gpu_assigned=True).as_variables().popitem())
    assert "assigned a GPU" in refused(command, *words(SHORT, device=None))
    assert "on cpu" in run(command, *words(SHORT, device="cpu")).out


def test_busy_neighbours_are_noticed(spawn, clock):
    budget = find_budget()
    meter = LoadMeter(budget)
    neighbour = spawn("sh", "-c", "while :; do :; done")
    used = psutil.Process(neighbour.popen.pid).cpu_times
    neighbour.until(lambda: used().user > 0.2 * len(budget.cpus))
    clock.skip(1)
    assert meter.read().contended


@pytest.mark.parametrize(("busy", "contended"), [((8, 10, 12, 14), False), ((4, 6), True)])
def test_offline_cpus_do_not_shift_a_siblings_load_onto_ours(tmp_path, clock, busy, contended):
    def write_counts(ticks):
        lines = [f"cpu{cpu} {ticks * (cpu in busy)} 0 0 0 0 0 0 0 0 0" for cpu in range(0, 16, 2)]
        (tmp_path / "proc/stat").write_text("\n".join(["cpu  0 0 0 0 0 0 0 0", *lines, "ctxt 9"]))

    (tmp_path / "proc").mkdir()
    write_counts(0)
    meter = LoadMeter(find_budget(mask=[0, 2, 4, 6], root=tmp_path), tmp_path)
    write_counts(1000)
    clock.skip(10)
    assert meter.read().contended == contended


@pytest.mark.toy_atari
def test_a_contended_run_warns_and_derives_nothing_from_its_probe(run, monkeypatch):
    busy = Contention(cpus_used_by_others=1.5, contended=True, throttled_share=0)
    monkeypatch.setattr(LoadMeter, "read", lambda _: busy)
    monkeypatch.setattr(limit, "measure", lambda *_: Limit(1e9, 1e9, 1))
    said = run("train", *words(SHORT, output_dir="out"), "--probe")
    assert "disturbed the probe" in said.err
    assert "may not be the machine's: the CPUs were contended" in said.err
    assert "would take" not in said.out
    report = run("report", "out", "--short").out
    assert report.startswith("The run is inconclusive")
    assert "limit" not in report
    assert "would help" not in report


def test_throttling_is_noticed(monkeypatch):
    counters = iter([{"job": (5, 100)}, {"job": (45, 200)}])
    monkeypatch.setattr(limits, "throttling", lambda: next(counters))
    assert LoadMeter(find_budget()).read().throttled_share == 0.4


@pytest.mark.parametrize("on", ["cpu", "cuda"])
def test_the_limit_joins_arithmetic_and_emulation_on_any_device(monkeypatch, on):
    monkeypatch.setattr(limit, "arithmetic_rate", lambda *_: 216.8e9)
    monkeypatch.setattr(limit, "rate_of_random_play", lambda _, envs, *__: 100 * envs)
    found = limit.measure(
        Config().resolved(10, False, 1), Costs(18.7e6, 30.825e6, 0), torch.device(on), 10, None
    )
    assert vars(found) == pytest.approx(
        {"steps_per_second": 800, "emulator_steps_per_second": 4000, "gflops": 216.8}, rel=1e-3
    )


@pytest.mark.parametrize("rates", [{32: 900, 8: 700}, {32: 700, 8: 900}], ids=["sync", "async"])
def test_e_is_the_better_of_envpools_two_modes(monkeypatch, rates):
    monkeypatch.setattr(limit, "rate_of_random_play", lambda _, envs, batch, *__: rates[batch])
    assert limit.emulator_rate(None, 2, 2, None) == 900


@pytest.mark.parametrize(("target", "reached"), [(8, True), (11, False)])
def test_target_return(run, target, reached):
    result = ppo_atari.train(Config(**LEARNS_CUES, target_return=target), envs=cues())
    scores = [game["return"] for game in lines_in(result.output_dir, "episodes.jsonl")]
    assert result.target["reached"] == (sum(scores[-20:]) >= 20 * target) == reached
    assert (result.steps < 20 * 128) == reached
    assert result.target["steps"] == (result.steps if reached else None)
    said = f"reached after {result.steps:,} steps" if reached else "was not reached"
    assert said in run("report", result.output_dir).out
