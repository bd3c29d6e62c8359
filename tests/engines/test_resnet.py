"""The ResNet wherever the Nature CNN works. The frames are the toys', which are small."""

import functools
from functools import partial

import pytest
import torch

import ppo_atari
import scenarios
from perf.engines import spec_for
from ppo_atari.engines.fast import learner
from ppo_atari.engines.fast.network import ModuleNetwork
from ppo_atari.envs.atari import AtariFactory
from ppo_atari.errors import RunFailed
from remote import as_ranks
from scenarios import CAPTURED, TOY
from support import flat, relative_error
from toys import cues

pytestmark = pytest.mark.toy_atari

RESNET = TOY | {"network": "resnet", "num_steps": 6}


@functools.cache
def by_the_reference(precision):
    return scenarios.train(RESNET | {"engine": "reference", "precision": precision}, toys=2)


def assert_trains_as_the_reference(trained, precision):
    expected = by_the_reference(precision)
    moments = (flat(one.state.tensors["first_moments"]) for one in (trained, expected))
    assert relative_error(*moments) < scenarios.TOLERANCES[precision]
    assert trained.result.self_check["passed"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_workers_pieces_add_up_to_the_references_update(monkeypatch, precision):
    monkeypatch.setattr(learner, "PIECE_BYTES_PER_THREAD", 1)
    monkeypatch.setattr(learner, "FEWEST_ROWS_PER_WORKER", 1)
    flags = RESNET | {"cpus": 2, "precision": precision, "self_check": True}
    assert_trains_as_the_reference(scenarios.train(flags, toys=2), precision)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_it_is_captured_on_an_accelerator(accelerator, precision):
    trained = accelerator(scenarios.train, RESNET | CAPTURED | {"precision": precision}, toys=2)
    assert_trains_as_the_reference(trained, precision)


def test_the_self_check_notices_a_lost_piece(monkeypatch):
    cut = learner.cut_into_pieces
    monkeypatch.setattr(learner, "cut_into_pieces", lambda spec, *_: [cut(spec, 1, 3)[0][:1]])
    with pytest.raises(RunFailed, match="self-check before"):
        scenarios.train(RESNET | {"self_check": True}, toys=2)


def test_two_ranks_resume_it_and_it_is_evaluated_and_reported(simulators, run):
    flags = RESNET | {"network_width": 2, "checkpoint_every": 1, "output_dir": "out"}
    call = partial(scenarios.train, flags, toys=2)
    as_ranks(simulators, partial(call, stop_after=2), call)
    first, second = as_ranks(simulators, *[partial(scenarios.train, {"resume": "out"}, toys=2)] * 2)
    assert torch.equal(flat(first.state.weights), flat(second.state.weights))
    assert len(ppo_atari.evaluate("out", episodes=2, envs=cues(2)).returns) == 2
    assert ppo_atari.load_policy("out").stages[0].conv.out_channels == 32
    assert "ResNet of width 2" in run("report", "out").out


@torch.no_grad()
def test_a_rollout_in_bfloat16_acts_as_autocast_does_with_the_latest_weights():
    config = ppo_atari.Config(network="resnet", precision="bf16").resolved(1, False, 1)
    spec = spec_for(config, AtariFactory(config), torch.device("cpu"), 1)
    network = ModuleNetwork(spec, spec.architecture.initial(seed=1))
    network.weights.mul_(1.5)
    network.freeze(rows=1)
    frames = torch.randint(256, (1, 84, 84, 4), generator=torch.Generator().manual_seed(0)).byte()
    assert torch.equal(network.infer(frames), network.forward(frames))
