"""An edit to a definition is trained by the fast engine as it is by the reference engine."""

from unittest.mock import patch

import pytest
import torch
from torch.nn import functional

import scenarios
from ppo_atari.algorithms.optimisers import Adam, PlainOptimiser
from ppo_atari.algorithms.ppo import Ppo
from ppo_atari.errors import Refused
from ppo_atari.networks.models import NatureCnn, heads_in_float32
from scenarios import TOY
from support import flat, relative_error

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
SLIGHT_EDITS = {
    "a small penalty": loss_with(
        lambda x, logits, _value, rows: x._replace(
            policy_loss=x.policy_loss + 1e-4 * (logits.square().sum(-1) * rows.weight).sum(-1)
        )
    ),
    "a leak": network_with(functional.leaky_relu),
    "a ceiling": network_with(functional.relu6),
    "a slight decay": optimiser(torch.optim.AdamW, eps=1e-5, weight_decay=1e-5),
    "a decay for filters": lambda: patch.object(Adam, "in_torch", with_decay_for_filters),
    "another epsilon": optimiser(torch.optim.Adam, eps=1e-8),
}


def weights(**flags):
    return flat(scenarios.train(FLAGS | flags, toys=2).state.weights)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_trained(edit):
    unedited = weights()
    with EDITS[edit]():
        fast, defined = weights(), weights(engine="reference")
    assert relative_error(fast - unedited, defined - unedited) < 0.1


@pytest.mark.parametrize("edit", SLIGHT_EDITS)
def test_even_a_slight_edit_is_noticed_and_said(edit, caplog):
    with SLIGHT_EDITS[edit]():
        weights(num_iterations=1)
    assert "hand-written" in caplog.text or "--engine reference" in caplog.text


@pytest.mark.parametrize(
    "flags", [{}, {"clip_vloss": False, "ent_coef": 0, "clip_coef": 5}, {"algorithm": "impala"}]
)
def test_unedited_code_takes_every_shortcut(flags, caplog):
    weights(**flags, num_iterations=1)
    assert [one.message for one in caplog.records if one.levelname == "WARNING"] == []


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
