"""The accelerator path on the simulated device and, marked gpu, on a real one."""

import functools
import gc
import os
import sys
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest
import torch

import ppo_atari
import scenarios
import stand_in_clock
from ppo_atari import Config, RunFailed
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.runtime import device
from ppo_atari.runtime.torch_settings import MIOPEN_CHANNELS_LAST, torch_settings
from ppo_atari.training import limit
from ppo_atari.training.self_check.check import SelfCheck
from ppo_atari.training.self_check.inputs import ScriptedPool
from scenarios import CAPTURED, EAGER, GAME, SIMULATED, TOLERANCES, TOY, assert_alike
from simulated_accelerator import arithmetic, streams
from simulated_accelerator.graphs import Graph
from support import ROOT, SHORT, Trainee, lines_in, result_in, strict, words
from toys import LEARNS_CUES, cues

pytestmark = pytest.mark.toy_atari

gpu = pytest.mark.gpu


@functools.cache
def on_the_cpu(precision):
    return scenarios.train(GAME | {"engine": "reference", "precision": precision})


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    "how", [EAGER, CAPTURED, {"engine": "reference"}], ids=["eager", "captured", "reference"]
)
def test_a_run_is_the_cpus(accelerator, how, precision):
    trained = accelerator(scenarios.train, GAME | how | {"precision": precision})
    assert trained.result.resources["device"] != "cpu"
    assert_alike(trained, on_the_cpu(precision), TOLERANCES[precision])


SYMPTOMS = {
    "actions read without waiting": "pinned buffer changed",
    "two pools sharing a staging slice": "differ|pinned buffer changed|no longer finite",
    "transposed frames": "differ",
    "graph inputs not copied": "differ",
    "a missing stream wait": "neither waits",
    "a host read inside a capture": "waits for the device during a capture",
    "a lost gradient": "differ",
    "a rebound learning rate": "memory that has been freed",
}


@pytest.mark.parametrize("fault", SYMPTOMS)
def test_a_planted_fault_fails_that_comparison_without_the_self_check(simulator, fault):
    expected = on_the_cpu("fp32")
    with pytest.raises((AssertionError, RunFailed), match=SYMPTOMS[fault]):
        trained = simulator(scenarios.train, GAME | SIMULATED | CAPTURED, fault)
        assert_alike(trained, expected, TOLERANCES["fp32"])


@pytest.mark.parametrize("how", [EAGER, CAPTURED], ids=["eager", "captured"])
def test_a_pools_step_is_one_wait_and_an_update_reads_once(simulator, how):
    flags = GAME | SIMULATED | how | {"update_epochs": 2}
    rollout, update = simulator(scenarios.traffic_of_an_iteration, flags)
    pool_steps = 2 * (GAME["num_steps"] + 1)
    if how == CAPTURED:
        assert rollout == {"replays": pool_steps, "waits": pool_steps}
        assert update["replays"] == 2 * 2 * GAME["num_minibatches"]
    assert rollout["waits"] == pool_steps
    assert not any("blocking" in kind for kind in rollout)
    assert update["blocking downloads"] == 1
    assert update["waits"] == 1 + update["blocking uploads"] == 8


def test_target_kl_adds_a_read_for_each_epoch(simulator):
    flags = GAME | SIMULATED | {"num_envs": 1, "update_epochs": 3, "target_kl": 10}
    assert simulator(scenarios.traffic_of_an_iteration, flags)[1]["waits"] == 8 + 3


def downloads_in_each_iteration(flags):
    counts = []

    def note(_):
        counts.append(streams.traffic["blocking downloads"])
        streams.traffic.clear()

    ppo_atari.train(Config(**flags), envs=cues(2), on_iteration=note)
    return counts[1:]


def test_being_ready_for_a_checkpoint_copies_nothing_to_the_host(simulator):
    flags = TOY | SIMULATED | {"self_check": False, "num_iterations": 3, "checkpoint_every": None}
    assert simulator(downloads_in_each_iteration, flags) == [1, 1]  # The losses.


def resume_after_one_iteration(flags, first_on, then_on):
    with pytest.raises(scenarios.Stop):
        stopped = {"output_dir": first_on, "device": first_on, "checkpoint_every": 1}
        scenarios.train(flags | stopped, stop_after=2)
    resumed = {"resume": first_on, "device": then_on}
    return scenarios.train(resumed)


def test_a_run_resumes_from_the_cpu_on_the_device_as_it_does_the_other_way(simulator):
    flags = GAME | {"self_check": None}
    on_device = simulator(resume_after_one_iteration, flags, "cpu", "cudasim")
    on_cpu = simulator(resume_after_one_iteration, flags, "cudasim", "cpu")
    assert [iteration.iteration for iteration in on_device.iterations] == [2]
    assert_alike(on_device, on_cpu, TOLERANCES["fp32"])
    assert on_device.result.self_check["passed"]
    assert [x.result.config["self_check"] for x in (on_device, on_cpu)] == [True, False]
    assert [x.result.resources["cudagraphs"] for x in (on_device, on_cpu)] == [True, False]


def behaviour_once_prepared(flags):
    """Cases that compiling or capturing could break, each as its name and whether it holds."""
    on = device.choose(Config(**flags).with_defaults(), LauncherInfo())
    with torch_settings(Config().with_defaults(), on, 1):
        eager, random_state = Trainee(cues(2), 1, on, device=str(on)), torch.get_rng_state()
        made = Trainee(cues(2), 1, on, **flags)
        with closing(eager.engine), closing(made.engine):
            yield "random state kept", torch.equal(torch.get_rng_state(), random_state)
            yield "no step counted", made.engine.state().optimiser.steps == 0
            for part in ("weights", "first_moments", "second_moments"):
                yield f"{part} kept", torch.equal(made.flat(part), eager.flat(part))
            with torch.compiler.set_stance("fail_on_recompile"):
                yield "losses", made.iterate() == pytest.approx(eager.iterate(), rel=0.01, abs=1e-4)
                earlier = made.trajectory
                logits, before = earlier.logits.clone(), made.flat()
                made.iterate(2, learning_rate=0)
                yield "a learning rate of 0 stops the weights", torch.equal(made.flat(), before)
                made.iterate(3)
                yield "another moves them", not torch.equal(made.flat(), before)
                yield "earlier outputs kept", torch.equal(earlier.logits, logits)
                yield "actions vary", actions_for_one_observation(made) == {0, 1}
            if flags.get("compile"):
                SelfCheck(made.engine, 0).run("after")


def actions_for_one_observation(made):
    (pool,) = made.engine.pools
    still = ScriptedPool(pool.envs, np.stack([pool.frames] * 9))
    trajectory, _ = made.engine.play([still], made.seeds.action_noise(9, 8, made.actions))
    return set(trajectory.actions[:, 0].tolist())


def broken_once_prepared(flags):
    return [name for name, holds in behaviour_once_prepared(flags) if not holds]


def test_capturing_changes_nothing(accelerator):
    assert accelerator(broken_once_prepared, CAPTURED) == []


@pytest.mark.parametrize(
    "flags",
    [
        {"device": "cpu"},
        pytest.param({"device": None} | EAGER, marks=gpu),
        pytest.param({"device": None} | CAPTURED, marks=gpu),
    ],
    ids=["cpu", "accelerator", "captured"],
)
def test_compiling_changes_nothing(flags):
    if flags.get("cudagraphs") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    assert broken_once_prepared(flags | {"compile": True}) == []


def collector_during_captures(flags):
    seen, record = set(), Graph.record

    def noted(*arguments):
        seen.add(gc.isenabled())
        record(*arguments)

    with patch.object(Graph, "record", noted):
        scenarios.train(flags, toys=2)
    return seen, gc.isenabled()


def test_no_garbage_is_collected_during_a_capture(simulator):
    flags = TOY | SIMULATED | CAPTURED | {"self_check": False}
    assert simulator(collector_during_captures, flags) == ({False}, True)


def convolutions_of(flags):
    """The weight's shape, the strides, and whether all is channels-last, for each convolution."""
    seen, compute = set(), arithmetic.compute

    def noted(op, args, kwargs):
        if op is torch.ops.aten.convolution.default:
            is_last = all(x.is_contiguous(memory_format=torch.channels_last) for x in args[:2])
            seen.add((tuple(args[1].shape), tuple(args[3]), is_last))
        return compute(op, args, kwargs)

    with patch.object(arithmetic, "compute", noted):
        scenarios.train(flags)
    return seen


def test_an_accelerator_gets_the_ordinary_convolutions_channels_last(simulator):
    assert simulator(convolutions_of, GAME | SIMULATED | EAGER) == {
        ((32, 4, 8, 8), (4, 4), True),
        ((64, 32, 4, 4), (2, 2), True),
        ((64, 64, 3, 3), (1, 1), True),
    }


def products_of_the_probe(precision):
    seen, compute = set(), arithmetic.compute

    def noted(op, args, kwargs):
        seen.add((op.__name__, args[0].dtype))
        return compute(op, args, kwargs)

    with (
        patch.object(arithmetic, "compute", noted),
        patch.multiple(limit, _ROUND_SECONDS=1e-3, _CALL_SECONDS=0),
    ):
        limit.arithmetic_rate(torch.device("cudasim"), precision, 1, lambda: None)
    return seen


def test_g_is_measured_on_the_device_in_the_runs_precision_and_without_convolutions(simulator):
    """On an H100, a convolution that saves multiplications gave 1.5 times the GPU's peak."""
    seen = simulator(products_of_the_probe, "bf16")
    assert ("mm.default", torch.bfloat16) in seen
    assert "convolution.default" not in dict(seen)


def test_the_report_gives_the_devices_share_of_busy_time(accelerator, run):
    stand_in_clock.remove()  # A real device has a real clock. The simulator keeps its own.
    trained = accelerator(scenarios.train, TOY | {"self_check": False}, toys=2)
    lines = lines_in(trained.result.output_dir)
    for line in lines:
        assert line["phases"]["update"] < line["device_seconds"] < line["seconds"]
    share = sum(x["device_seconds"] for x in lines) / sum(x["seconds"] for x in lines)
    report = ["report", trained.result.output_dir]
    assert strict(run(*report, "--json").out)["device_busy"] == pytest.approx(share)


def test_the_simulator_runs_the_command_line(spawn, tmp_path):
    flags = words(SHORT, device="cudasim", cudagraphs=True, output_dir=tmp_path / "out")
    spawn(sys.executable, "-m", "tests.simulated_accelerator", "train", *flags, cwd=ROOT).succeeds()
    result = result_in("out")
    assert (result["resources"]["device"], result["self_check"]["passed"]) == ("cudasim:0", True)
    assert ppo_atari.evaluate("out", episodes=1, max_episode_steps=5, device="cpu").lengths == [5]


def test_cudagraphs_without_cuda_is_refused(refused):
    assert "--cudagraphs needs CUDA" in refused("train", *words(SHORT), "--cudagraphs")


@pytest.mark.parametrize(("precision", "expected"), [("fp32", "ieee"), ("tf32", "tf32")])
def test_fp32_turns_tf32_off(engine, precision, expected):
    seen, backends = set(), (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    ppo_atari.train(
        Config(**SHORT, engine=engine, precision=precision),
        envs=cues(2),
        on_iteration=lambda _: seen.update(backend.fp32_precision for backend in backends),
    )
    assert seen == {expected}


@pytest.mark.parametrize(
    ("hip", "set_by_user", "during"), [(None, None, None), ("6.4", None, "1"), ("6.4", "0", "0")]
)
def test_rocm_gets_channels_last_unless_the_user_chose(monkeypatch, hip, set_by_user, during):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.delenv(MIOPEN_CHANNELS_LAST, raising=False)
    if set_by_user:
        monkeypatch.setenv(MIOPEN_CHANNELS_LAST, set_by_user)
    with torch_settings(Config().with_defaults(), torch.device("cpu"), 1):
        assert os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == during
    assert os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == set_by_user


@gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_the_accelerator_learns_and_its_checkpoint_plays_on_a_cpu(engine, precision):
    flags = {"device": None, "engine": engine, "precision": precision, "checkpoint_every": 10}
    result = ppo_atari.train(Config(**LEARNS_CUES | flags), envs=cues())
    assert (
        ppo_atari.evaluate(result.output_dir / "checkpoint.pt", envs=cues(), device="cpu").mean > 9
    )
