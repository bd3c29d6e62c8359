"""When a run replays CUDA graphs without being asked to, and what it stores of that."""

import warnings
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch

import ppo_atari
import scenarios
from ppo_atari import RunFailed
from ppo_atari.algorithms.impala import Impala
from ppo_atari.algorithms.ppo import Ppo
from ppo_atari.networks.models import NatureCnn
from scenarios import CAPTURED, EAGER, SIMULATED, TOY
from simulated_accelerator import streams
from simulated_accelerator.graphs import Graph
from toys import cues

ON_A_GPU = TOY | SIMULATED | {"self_check": False}


class Wider(NatureCnn):
    pass


def graphs_of(flags, hip=None, network=None, patches_the_loss=False):
    """Return the stored flag, what the run says that it did, and whether it replayed a graph."""
    real = Ppo.losses
    losses = (lambda *arguments: real(*arguments)) if patches_the_loss else real
    streams.traffic.clear()
    with patch.object(torch.version, "hip", hip), patch.object(Ppo, "losses", losses):
        result = scenarios.train(flags, toys=2, network=network).result
    stored = result.config["cudagraphs"], result.resources["cudagraphs"]
    return *stored, streams.traffic["replays"] > 0


@pytest.mark.parametrize(
    ("flags", "how", "expected"),
    [
        ({}, {}, (None, True, True)),
        ({"algorithm": "impala", "network": "resnet"}, {}, (None, True, True)),
        (EAGER, {}, (False, False, False)),
        ({"device": "cpu"}, {}, (None, False, False)),
        ({"engine": "reference"}, {}, (None, False, False)),
        ({}, {"hip": "7.1"}, (None, False, False)),
        ({}, {"network": Wider}, (None, False, False)),
        ({}, {"patches_the_loss": True}, (None, False, False)),
        (CAPTURED, {"network": Wider}, (True, True, True)),
    ],
    ids=str,
)
def test_only_shipped_code_on_an_nvidia_gpu_is_captured_unasked(simulator, flags, how, expected):
    assert simulator(graphs_of, ON_A_GPU | flags, **how) == expected


def stop_and_resume(first, then):
    with pytest.raises(scenarios.Stop):
        scenarios.train(ON_A_GPU | first | {"output_dir": "out"}, stop_after=1, toys=2)
    return graphs_of({"resume": "out"} | then)[1]


@pytest.mark.parametrize(
    ("first", "then", "has_graphs"),
    [
        (EAGER, {}, False),
        (EAGER, {"device": "cudasim:0"}, False),
        (CAPTURED, {"device": "cudasim:0"}, True),
        (CAPTURED, {"device": "cpu"}, False),
        (CAPTURED, {"engine": "reference"}, False),
        ({}, EAGER, False),
    ],
    ids=str,
)
def test_a_resume_keeps_the_choice_where_it_can(simulator, first, then, has_graphs):
    assert simulator(stop_and_resume, first, then) == has_graphs


def test_a_run_that_asked_for_graphs_resumes_on_a_machine_without_a_gpu(simulator, monkeypatch):
    flags = ON_A_GPU | CAPTURED | {"device": None, "output_dir": "out"}
    with pytest.raises(scenarios.Stop):
        simulator(scenarios.train, flags, stop_after=1, toys=2)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    result = scenarios.train({"resume": "out"}, toys=2).result
    assert (result.status, result.resources["device"]) == ("ok", "cpu")


def train_with_a_failing_capture(cause):
    with patch.object(Graph, "record", side_effect=RuntimeError(cause)):
        scenarios.train(ON_A_GPU, toys=2)


@pytest.mark.parametrize("cause", ["operation not permitted", "CUDA out of memory"])
def test_a_capture_that_fails_names_the_way_out(simulator, cause):
    with pytest.raises(RunFailed, match=f"{cause}.*--no-cudagraphs"):
        simulator(train_with_a_failing_capture, cause)


def patch_the_loss_during_the_run():
    def patch_it(_):
        stack.enter_context(patch.object(Impala, "losses", lambda *_: None))

    with ExitStack() as stack:
        config = ppo_atari.Config(**ON_A_GPU, algorithm="impala")
        ppo_atari.train(config, envs=cues(2), on_iteration=patch_it)


def test_a_patch_that_a_graph_would_hide_fails_the_run(simulator):
    with pytest.raises(RunFailed, match="Impala was patched during the run"):
        simulator(patch_the_loss_during_the_run)


def warnings_of_a_run():
    """torch warns so in the first backward pass on a GPU."""

    def warn(_):
        text = "Attempting to run cuBLAS, but there was no current CUDA context! Attempting to set"
        warnings.warn(text, stacklevel=1)
        warnings.warn("another warning", stacklevel=1)

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        ppo_atari.train(ppo_atari.Config(**ON_A_GPU), envs=cues(2), on_iteration=warn)
    return {str(warning.message) for warning in shown}


def test_torchs_warning_of_a_context_that_it_sets_itself_is_not_shown(simulator):
    assert simulator(warnings_of_a_run) == {"another warning"}
