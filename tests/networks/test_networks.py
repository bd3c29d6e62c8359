import re

import pytest
import torch
from torch import nn

from ppo_atari.config import RunConfig
from ppo_atari.envs.base import Spaces
from ppo_atari.networks import find_architecture
from ppo_atari.networks.base import Architecture, count_costs, forward
from ppo_atari.networks.models import NatureCnn, ResNet
from support import words

ATARI = Architecture(NatureCnn, Spaces((4, 84, 84), 4))


def test_weights_start_orthogonal_and_biases_at_zero():
    weights = ATARI.initial(seed=1).state_dict()
    assert sum(tensor.numel() for tensor in weights.values()) == 1_686_693
    for name, tensor in weights.items():
        if name.endswith("bias"):
            assert not tensor.any()
            continue
        gain, rows = {"policy.weight": 0.01, "value.weight": 1}.get(name, 2**0.5), tensor.flatten(1)
        torch.testing.assert_close(rows @ rows.T / gain**2, torch.eye(len(rows)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("network", "width", "weights", "forward_mflop", "mflop"),
    [
        ("nature", 1, 1.69, 18.7, 216.8),
        ("resnet", 1, 1.09, 108.4, 1377),
        ("resnet", 2, 2.37, 413.6, 5312),
        ("resnet", 4, 5.52, 1613.8, 20849),
    ],
)
def test_the_sizes_are_the_manuals(network, width, weights, forward_mflop, mflop):
    architecture = find_architecture(RunConfig(network=network, network_width=width), ATARI.spaces)
    costs, count = (
        count_costs(architecture),
        sum(p.numel() for p in architecture.skeleton().parameters()),
    )
    assert (round(count / 1e6, 2), round(costs.forward_flops / 1e6, 1)) == (weights, forward_mflop)
    assert costs.flop_per_step(epochs=4) / 1e6 == pytest.approx(mflop, rel=4e-4)


def test_a_wide_resnet_is_refused_where_its_minibatch_cannot_fit(refused):
    flags = words({"network": "resnet", "network_width": 8, "num_envs": 4096, "num_minibatches": 1})
    needed = re.search(
        r"needs ([\d,]+)", refused("train", *flags, "--engine=reference", "--device=cpu")
    )
    # The first convolution's outputs alone: 128 maps of 84 x 84 floats for each of 524,288 rows.
    assert 1894 < int(needed[1].replace(",", "")) < 10 * 1894


def test_the_resnet_is_the_papers():
    network, frames = ResNet((4, 45, 51), 3).double(), torch.rand(2, 4, 45, 51).double()
    maps = frames
    for stage in network.stages:
        maps = nn.MaxPool2d(3, stride=2, padding=1)(stage.conv(maps))
        for block in stage.blocks:
            maps = maps + nn.Sequential(nn.ReLU(), block.conv1, nn.ReLU(), block.conv2)(maps)
    features = network.hidden(maps.relu().flatten(1)).relu()
    expected = network.policy(features), network.value(features)[:, 0]
    torch.testing.assert_close(network.float()(frames.float()), tuple(x.float() for x in expected))


def test_the_heads_are_float32_in_bf16():
    frames = torch.randint(256, (2, 4, 84, 84), generator=torch.Generator().manual_seed(0))
    for output in forward(ATARI.initial(seed=1), frames, "bf16"):
        assert not torch.equal(output, output.bfloat16().float())
