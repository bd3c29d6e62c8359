"""Our two networks, each with a policy head and a value head."""

import itertools
import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from ppo_atari.definitions.patches import remember_definitions

HIDDEN = 512
# Filters, kernel side and stride.
CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))


class NatureCnn(nn.Module):
    """The CNN of Mnih et al. (2015)."""

    def __init__(self, frame_shape: tuple[int, int, int], actions: int) -> None:
        super().__init__()
        first, second, third = CONVOLUTIONS
        with torch.random.fork_rng(devices=[]):  # What torch draws here is replaced below.
            self.conv1 = nn.Conv2d(frame_shape[0], *first)
            self.conv2 = nn.Conv2d(first[0], *second)
            self.conv3 = nn.Conv2d(second[0], *third)
            self.hidden = nn.Linear(math.prod(map_shapes(frame_shape)[-1]), HIDDEN)
            self.policy = nn.Linear(HIDDEN, actions)
            self.value = nn.Linear(HIDDEN, 1)
        for layer in (self.conv1, self.conv2, self.conv3, self.hidden):
            start_orthogonal(layer, gain=math.sqrt(2))
        start_orthogonal(self.policy, gain=0.01)
        start_orthogonal(self.value, gain=1)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        features = self.conv1(frames).relu()
        features = self.conv2(features).relu()
        features = self.conv3(features).relu()
        features = self.hidden(features.flatten(1)).relu()
        return heads_in_float32(self.policy, self.value, features)


def map_shapes(frame_shape: tuple[int, int, int]) -> list[tuple[int, int, int]]:
    """Channels, height and width of the frames, and after each convolution."""
    shapes = [frame_shape]
    for filters, side, stride in CONVOLUTIONS:
        _, height, width = shapes[-1]
        shapes.append((filters, (height - side) // stride + 1, (width - side) // stride + 1))
    return shapes


# IMPALA's ResNet without its LSTM (Espeholt et al. 2018).


CHANNELS = (16, 32, 32)  # Of the three stages, at width 1.
RESNET_HIDDEN = 256


class ResNet(nn.Module):
    def __init__(self, frame_shape: tuple[int, int, int], actions: int, width: int = 1) -> None:
        super().__init__()
        channels = [frame_shape[0], *(width * count for count in CHANNELS)]
        self.stages = nn.Sequential(*(Stage(*pair) for pair in itertools.pairwise(channels)))
        pixels = math.prod(math.ceil(side / 2 ** len(CHANNELS)) for side in frame_shape[1:])
        self.hidden = nn.Linear(channels[-1] * pixels, RESNET_HIDDEN)
        self.policy = nn.Linear(RESNET_HIDDEN, actions)
        self.value = nn.Linear(RESNET_HIDDEN, 1)
        start_orthogonal(self.hidden, gain=math.sqrt(2))
        start_orthogonal(self.policy, gain=0.01)
        start_orthogonal(self.value, gain=1)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        features = self.hidden(self.stages(frames).relu_().flatten(1)).relu_()
        return heads_in_float32(self.policy, self.value, features)


class Stage(nn.Module):
    """It halves the height and the width."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, channels, 3, padding=1)
        self.blocks = nn.Sequential(ResidualBlock(channels), ResidualBlock(channels))

    def forward(self, maps: Tensor) -> Tensor:
        return self.blocks(functional.max_pool2d(self.conv(maps), 3, stride=2, padding=1))


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        return self.conv2(self.conv1(maps.relu()).relu_()).add_(maps)


# Parts from which to build a network.


def start_orthogonal(layer: nn.Conv2d | nn.Linear, gain: float) -> None:
    """Orthogonal weights (Saxe et al. 2013) and zero biases."""
    if not layer.weight.is_meta:
        nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def heads_in_float32(
    policy: nn.Linear, value: nn.Linear, features: Tensor
) -> tuple[Tensor, Tensor]:
    """In any precision: bfloat16 logits would blur the ratio of two close policies."""
    is_autocast = features.dtype != torch.float32
    with torch.autocast(features.device.type, enabled=False) if is_autocast else nullcontext():
        features = features.float()
        return policy(features), value(features).squeeze(-1)


remember_definitions(__name__)
