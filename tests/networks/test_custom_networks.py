from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn

import ppo_atari
import scenarios
from ppo_atari.config import Config
from ppo_atari.envs.base import Spaces
from ppo_atari.errors import Refused
from ppo_atari.networks import NETWORKS, find_architecture
from ppo_atari.networks.base import Architecture
from ppo_atari.networks.models import NatureCnn, ResNet
from ppo_atari.networks.screening import screened
from scenarios import CAPTURED, SIMULATED, TOY
from support import FORMAT_1
from toys import Cue, cues

SPACES = Spaces((1, 36, 36), 2)


class Mine(nn.Module):
    """With what callers' modules have: a buffer, frozen, shared and unused layers, and `view`."""

    def __init__(self, frame_shape, actions, middle=None, finish=lambda *outputs: outputs):
        super().__init__()
        self.register_buffer("mean", torch.rand(1))
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)
        self.conv = nn.Conv2d(frame_shape[0], 4, 12, stride=12)
        self.middle = middle or nn.GroupNorm(2, 4)
        self.frozen = nn.Linear(36, 16).requires_grad_(False)
        self.twice = self.again = nn.Linear(16, 16)
        self.unused = nn.Linear(2, 2)
        self.policy, self.value, self.finish = nn.Linear(16, actions), nn.Linear(16, 1), finish

    def forward(self, frames):
        maps = self.middle(self.conv((frames - self.mean) * self.scale))
        features = self.again(self.twice(self.frozen(maps.view(len(maps), -1))).tanh())
        return self.finish(self.policy(features), self.value(features))


def masked(logits, value, number=-1e8):
    return logits.index_fill(1, torch.tensor([1]), number), value


def centred_and_masked(logits, value):
    return masked(logits - logits.mean(0), value)


def test_both_engines_and_an_accelerator_train_it_alike(simulator):
    flags = TOY | {"self_check": True, "cpus": 2}
    expected = scenarios.train(flags | {"engine": "reference"}, toys=2, network=Mine)
    first = Architecture(Mine, SPACES).initial(seed=1).state_dict()
    for trained in (
        scenarios.train(flags, toys=2, network=Mine),
        simulator(scenarios.train, flags | SIMULATED | CAPTURED, toys=2, network=Mine),
    ):
        torch.testing.assert_close(trained.state.weights, expected.state.weights, atol=2e-5, rtol=0)
        moved = {
            name.split(".")[0]
            for name, w in trained.state.weights.items()
            if not w.equal(first[name])
        }
        assert moved == {"conv", "middle", "twice", "again", "policy", "value"}


def test_it_is_resumed_evaluated_and_loaded_only_with_its_factory():
    flags = TOY | {"output_dir": "out", "checkpoint_every": 1}
    with pytest.raises(scenarios.Stop):
        scenarios.train(flags, toys=2, network=Mine, stop_after=2)
    for use in (
        lambda **given: ppo_atari.load_policy("out", **given),
        lambda **given: ppo_atari.evaluate("out", episodes=1, envs=cues(1), **given),
        lambda **given: ppo_atari.train(Config(resume="out"), envs=cues(2), **given),
    ):
        with pytest.raises(Refused, match="pass network="):
            use()
        with pytest.raises(Refused, match="is for another network"):
            use(network=NatureCnn)
        use(network=Mine)
    stored = torch.load("out/model.pt", weights_only=True)["weights"]
    torch.testing.assert_close(dict(ppo_atari.load_policy("out", Mine).state_dict()), stored)


def test_a_loaded_policy_takes_frames_from_0_to_1():
    policy, env = ppo_atari.load_policy(FORMAT_1 / "train"), Cue()
    for seed in range(4):
        logits, value = policy(torch.from_numpy(env.reset(seed=seed)[0])[None] / 255)
        assert (logits.argmax(1).tolist(), value.shape) == ([env.cue], (1,))


@pytest.mark.parametrize(
    ("network", "said"),
    [
        (partial(Mine, finish=lambda logits, _: logits), r"Mine gave \(3, 2\) for 3 frames"),
        (
            partial(Mine, finish=lambda logits, value: (value, logits)),
            r"gave \(3, 1\) and \(3, 2\)",
        ),
        (partial(Mine, finish=lambda logits, value: (logits.squeeze(), value)), r"gave \(2,\) and"),
        (partial(Mine, middle=nn.BatchNorm2d(4)), r"depend on the batch \(BatchNorm2d\)"),
        (partial(Mine, middle=nn.Dropout()), r"depend on chance \(Dropout\)"),
        (partial(Mine, middle=nn.Softmax(dim=0)), "depend on the batch"),
        (partial(Mine, finish=centred_and_masked), "depend on the batch"),
        (partial(Mine, finish=partial(masked, number=-torch.inf)), "infinite logit for action 1"),
        (partial(Mine, middle=nn.Conv2d(5, 4, 1)), "cannot take frames"),
        (lambda *shapes: Mine(*shapes).double(), "torch.float64"),
        (lambda *_: nn.Flatten(), "no parameter to train"),
        (lambda *_: "a model", "gave a str"),
        (nn.Flatten(), "network is a Flatten: give a class or a function"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_one_that_cannot_train_is_refused_by_name(network, said):
    with pytest.raises(Refused, match=said):
        ppo_atari.train(Config(**TOY), envs=cues(2), network=network)
    if not isinstance(network, nn.Module):  # Only the API can be given a module by mistake.
        with patch.dict(NETWORKS, nature=lambda _: network), pytest.raises(Refused, match=said):
            ppo_atari.train(Config(**TOY), envs=cues(2))
    assert not Path("runs").exists()


def test_a_network_that_masks_an_action_as_advised_trains(engine):
    flags = TOY | {"engine": engine, "self_check": True}
    trained = scenarios.train(flags, toys=2, network=partial(Mine, finish=masked))
    assert trained.result.status == "ok"
    assert trained.iterations[-1].losses["entropy"] == 0


@pytest.mark.parametrize("network", [NatureCnn, ResNet])
def test_the_shipped_networks_pass_the_screening_that_a_run_skips(network):
    assert screened(Architecture(network, SPACES)).takes_channels_last


class Activated(nn.Module):
    """Neither its printed layers nor its `forward` show which activation it has."""

    def __init__(self, frame_shape, actions, activation=torch.relu):
        super().__init__()
        self.hidden = nn.Linear(36 * 36, 8)
        self.heads = nn.Linear(8, actions + 1)
        self.activation = activation

    def forward(self, frames):
        outputs = self.heads(self.activation(self.hidden(frames.flatten(1))))
        return outputs[:, :-1], outputs[:, -1]


def own_network(factory, **settings):
    return find_architecture(Config(), SPACES, partial(factory, **settings))


def test_networks_are_told_apart_by_what_they_compute():
    stored = own_network(Activated).describe()
    for same in (nn.ReLU(), nn.ReLU(inplace=True), lambda units: units.clamp(min=0)):
        assert own_network(Activated, activation=same).describe() == stored
        assert own_network(Activated, activation=same).could_be(stored)
    for other in (torch.tanh, nn.LeakyReLU(), nn.GELU()):
        assert not own_network(Activated, activation=other).could_be(stored)
    assert own_network(NatureCnn).could_be(own_network(NatureCnn).describe())


def test_a_description_that_version_0_1_stored_still_fits():
    stored = "Activated 01d08413"
    assert own_network(Activated).could_be(stored)
    assert not own_network(Activated, activation=nn.Tanh()).could_be(stored)


def test_a_model_is_not_played_by_another_network_with_the_same_tensors():
    folder = scenarios.train(TOY, toys=2, network=Activated).result.output_dir
    with_tanh = partial(Activated, activation=torch.tanh)
    with pytest.raises(Refused, match="is for another network: its tensors fit"):
        ppo_atari.evaluate(folder, episodes=1, envs=cues(1), network=with_tanh)
    with pytest.raises(Refused, match="is for another network: its tensors fit"):
        ppo_atari.load_policy(folder / "model.pt", with_tanh)
