"""All parameters in one flat buffer, laid out as the kernels want them.

Convolution weights are channels-last. The hidden layer's columns follow the channels-last feature
map, so that flattening it is free. The two heads are one matrix, with the value in the last row.
The hidden layer's weights come first, and all the small parameters after them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..envs import Spaces
from ..model import CONVOLUTIONS, HIDDEN, Weights, map_shapes

_TRUNK = ("conv1", "conv2", "conv3", "hidden")


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor


class Layout:
    def __init__(self, spaces: Spaces) -> None:
        *self.input_shapes, self._feature_map = map_shapes(spaces)
        self.features = math.prod(self._feature_map)
        self._shapes: list[tuple[int, ...]] = [(HIDDEN, self.features)]
        for (filters, side, _), (channels, _, _) in zip(
            CONVOLUTIONS, self.input_shapes, strict=True
        ):
            self._shapes += [(filters, side, side, channels), (filters,)]
        self._shapes += [(HIDDEN,), (spaces.actions + 1, HIDDEN), (spaces.actions + 1,)]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self.size = sum(self._sizes)

    def layers(self, flat: Tensor) -> list[Layer]:
        """Views of the three convolutions, the hidden layer and the head."""
        parts = zip(flat.split(self._sizes), self._shapes, strict=True)
        hidden, *trunk, hidden_bias, head, head_bias = (part.view(shape) for part, shape in parts)
        convolutions = [
            Layer(weight.permute(0, 3, 1, 2), bias)
            for weight, bias in zip(trunk[::2], trunk[1::2], strict=True)
        ]
        return [*convolutions, Layer(hidden, hidden_bias), Layer(head, head_bias)]

    def pack(self, weights: Weights) -> Tensor:
        flat = torch.empty(self.size)
        for name, view in self._named_views(flat).items():
            view.copy_(weights[name].view(view.shape))
        return flat

    def unpack(self, flat: Tensor) -> Weights:
        weights = {
            name: view.clone(memory_format=torch.contiguous_format)
            for name, view in self._named_views(flat.cpu()).items()
        }
        return weights | {"hidden.weight": weights["hidden.weight"].flatten(1)}

    def _named_views(self, flat: Tensor) -> Weights:
        """Views whose elements come in the order of Agent's parameters."""
        *trunk, head = self.layers(flat)
        layers = dict(zip(_TRUNK, trunk, strict=True))
        channels, height, width = self._feature_map
        hidden = layers["hidden"].weight.view(HIDDEN, height, width, channels).permute(0, 3, 1, 2)
        layers["hidden"] = layers["hidden"]._replace(weight=hidden)
        layers["policy"] = Layer(head.weight[:-1], head.bias[:-1])
        layers["value"] = Layer(head.weight[-1:], head.bias[-1:])
        return {
            f"{name}.{kind}": view
            for name, layer in layers.items()
            for kind, view in layer._asdict().items()
        }
