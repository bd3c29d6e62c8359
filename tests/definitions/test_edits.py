"""An edit to a definition is trained by the fast engine as it is by the reference engine."""

import itertools
import subprocess
import sys
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch

import ppo_atari
import scenarios
from ppo_atari import Refused, RunFailed
from ppo_atari.algorithms import ALGORITHMS, ppo
from ppo_atari.algorithms.optimisers import Adam, PlainOptimiser
from ppo_atari.algorithms.ppo import Ppo, PpoTargets
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.engines.fast.tuned_cnn_learner import TunedLearner
from ppo_atari.networks.models import NatureCnn, heads_in_float32
from scenarios import TOY
from support import flat, relative_error
from toys import cues

FLAGS = TOY | {"num_iterations": 2, "warmup_iterations": 0, "cpus": 2}


def loss_with(change):
    real = Ppo.losses
    return lambda: patch.object(Ppo, "losses", lambda *given: change(real(*given), *given[1:]))


def network_with(activation=torch.relu, for_the_value=lambda features: features):
    def forward(self, features):
        for layer in (self.conv1, self.conv2, self.conv3):
            features = activation(layer(features))
        features = activation(self.hidden(features.flatten(1)))
        logits, _ = heads_in_float32(self.policy, self.value, features)
        return logits, self.value(for_the_value(features))[:, 0]

    return lambda: patch.object(NatureCnn, "forward", forward)


def optimiser(kind, **settings):
    return lambda: patch.object(Adam, "in_torch", lambda _, given: kind(given, **settings))


def with_decay_for_filters(_, given):
    by_rank = [{"params": [one], "weight_decay": 1e-2 * (one.dim() == 4)} for one in given]
    return torch.optim.AdamW(by_rank, eps=1e-5)


EDITS = {
    "the opposite gain": loss_with(lambda x, *_: x._replace(policy_loss=-x.policy_loss)),
    "a mean over the rows": loss_with(
        lambda x, _logits, value, _rows: x._replace(value_loss=(value - 1).square().mean(-1))
    ),
    "tanh": network_with(torch.tanh),
    "a detached value": network_with(for_the_value=torch.detach),
    "AdamW": optimiser(torch.optim.AdamW, eps=1e-5, weight_decay=3.0),
}


def weights(**flags):
    return flat(scenarios.train(FLAGS | flags, toys=2).state.weights)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_trained(edit):
    unedited = weights()
    with EDITS[edit]():
        fast, defined = weights(), weights(engine="reference")
    assert relative_error(fast - unedited, defined - unedited) < 0.1


def test_an_edit_that_acts_only_later_is_trained_and_said(caplog):
    calls = itertools.count(1)

    def from_the_sixth_call(losses, *_):
        return losses._replace(policy_loss=-losses.policy_loss) if next(calls) >= 6 else losses

    with loss_with(from_the_sixth_call)():
        edited = weights()
    assert relative_error(edited, weights()) > 1e-4
    assert "trains your changes (Ppo patched at Ppo.losses)" in caplog.text


@pytest.mark.parametrize(
    "flags", [{}, {"clip_vloss": False, "clip_coef": 5}, {"algorithm": "impala"}]
)
def test_unedited_code_runs_as_written_by_hand(flags, trainee, caplog):
    assert scenarios.train(FLAGS | flags, toys=2).result.workload_changes == {}
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    assert isinstance(trainee(cues(2), **flags).engine.learner, TunedLearner)


def test_an_edit_is_stored_with_the_result():
    with EDITS["tanh"]():
        changes = scenarios.train(FLAGS, toys=2).result.workload_changes
    assert changes == {"definitions": ["shipped", "NatureCnn patched at NatureCnn.forward"]}


def test_a_patch_during_the_run_is_not_ignored(monkeypatch):
    def patch_the_loss(_iteration):
        monkeypatch.setattr(ppo, "entropy", lambda logits: logits.sum(-1))

    with pytest.raises(RunFailed, match="Ppo was patched during the run"):
        ppo_atari.train(ppo_atari.Config(**FLAGS), envs=cues(2), on_iteration=patch_the_loss)


def test_a_patch_is_refused_under_the_name_that_a_launcher_has_given(monkeypatch):
    for name, value in LauncherInfo(workload_flags=[]).as_variables().items():
        monkeypatch.setenv(name, value)
    with EDITS["tanh"](), pytest.raises(Refused, match="name with NatureCnn patched"):
        weights()


@dataclass(frozen=True)
class WithLogits(PpoTargets):
    old_logits: torch.Tensor


class KlPenalty(Ppo):
    targets_type = WithLogits

    def targets(self, trajectory):
        return WithLogits(*super().targets(trajectory).columns(), trajectory.logits.flatten(0, 1))

    def losses(self, logits, value, rows):
        losses = super().losses(logits, value, rows)
        penalty = ((logits - rows.old_logits).square().sum(-1) * rows.weight).sum(-1)
        return losses._replace(policy_loss=losses.policy_loss + penalty)


def test_the_reference_engine_takes_over_for_the_true_reason(caplog):
    with patch.dict(ALGORITHMS, ppo=KlPenalty):
        assert scenarios.train(FLAGS, toys=2).result.config["engine"] == "reference"
    assert "the target column 'old_logits' has several values for each row" in caplog.text
    assert "Ppo replaced by KlPenalty" in caplog.text
    with EDITS["a mean over the rows"]():
        weights()
    assert "the loss is not a sum over its rows" in caplog.text


@pytest.mark.toy_atari
def test_an_ordinary_run_does_not_load_torchs_compiler():
    program = (
        f"import sys, ppo_atari; ppo_atari.train(ppo_atari.Config(**{FLAGS})); "
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_optimiser_that_cannot_run_as_asked_is_refused_by_name():
    with EDITS["AdamW"](), pytest.raises(Refused, match=r"Adam .* --engine reference"):
        weights(compile=True)
    with optimiser(torch.optim.Adam, amsgrad=True)(), pytest.raises(Refused, match="max_exp_avg"):
        weights()


def test_every_parameter_group_follows_the_learning_rate():
    parameters = {name: torch.zeros(2) for name in "ab"}
    for one in parameters.values():
        one.grad = torch.ones(2)
    with patch.object(Adam, "in_torch", with_decay_for_filters):
        PlainOptimiser(Adam(1e-5), parameters, max_norm=9).step(0.5)
    assert torch.cat([*parameters.values()]).tolist() == pytest.approx([-0.5] * 4, rel=1e-3)


def train_into_out(**flags):
    config = ppo_atari.Config(**FLAGS | {"output_dir": "out", "auto_resume": True} | flags)
    return ppo_atari.train(config, envs=cues(2))


def test_a_run_is_not_continued_with_other_code():
    with EDITS["the opposite gain"]():
        train_into_out(num_iterations=2)
    with pytest.raises(Refused, match=r"has the shipped code.*had Ppo patched at Ppo\.losses"):
        train_into_out(num_iterations=3)
    with EDITS["the opposite gain"]():
        assert train_into_out(num_iterations=3).rates == 3


def test_a_finished_run_does_not_stand_for_other_code():
    shipped = train_into_out()
    with EDITS["tanh"]():
        with pytest.raises(Refused, match=r"has NatureCnn patched .* had the shipped code"):
            train_into_out()
        edited = train_into_out(output_dir="edited")
        assert train_into_out(output_dir="edited") == edited
    assert train_into_out() == shipped
    with pytest.raises(Refused, match=r"has the shipped code, .* had NatureCnn patched"):
        train_into_out(output_dir="edited")
