"""The network's forward and backward passes, written out.

Without autograd a pass is a dozen calls, needs no gradient for the input, and can give the hidden
layer to oneDNN, whose products torch has no derivative for.
"""

import platform
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..model import CONVOLUTIONS
from .layout import Layer, Layout

_STRIDES = [[stride, stride] for _, _, stride in CONVOLUTIONS]
_PIXEL_SCALE = 1 / 255  # Applied to the first layer's weights, which are far fewer than the pixels.


class Network:
    def __init__(self, layout: Layout, weights: Tensor, precision: str, compiled: bool) -> None:
        self.layout = layout
        self.weights = weights
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.working_weights = weights.to(self.dtype)
        """What the trunk computes with: the weights themselves, or their bfloat16 copy."""
        *self._convolutions, self._hidden, _ = layout.layers(self.working_weights)
        self._head = layout.layers(weights)[-1]
        self._onednn = not compiled and _has_onednn(weights.device, self.dtype)

    def packed_hidden_weight(self, rows: int) -> Tensor | None:
        """The hidden layer in oneDNN's own order, for a rollout, over which it doesn't change."""
        if not self._onednn:
            return None
        return torch.ops.mkldnn._reorder_linear_weight(self._hidden.weight, rows)

    def forward(
        self, frames: Tensor, packed_hidden_weight: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Logits with the value as a last column, and each layer's input, for uint8 NHWC frames."""
        inputs = [frames.permute(0, 3, 1, 2).to(self.dtype)]
        for depth, (weight, bias) in enumerate(self._convolutions):
            weight = weight * _PIXEL_SCALE if depth == 0 else weight
            inputs.append(torch.conv2d(inputs[-1], weight, bias, _STRIDES[depth]).relu_())
        weight = self._hidden.weight if packed_hidden_weight is None else packed_hidden_weight
        inputs.append(self._linear(_flatten(inputs[-1]), weight, self._hidden.bias).relu_().float())
        return functional.linear(inputs[-1], *self._head), inputs

    def backward(self, gradient: Tensor, inputs: Sequence[Tensor]) -> list[Layer]:
        """Each layer's gradients, from the gradient of forward's outputs."""
        *_, features, hidden = inputs
        layers = [Layer(gradient.T @ hidden, gradient.sum(0))]

        gradient = _through_relu(gradient @ self._head.weight, hidden).to(self.dtype)
        layers.append(Layer(self._linear(gradient.T, _flatten(features).T), gradient.sum(0)))
        gradient = self._linear(gradient, self._hidden.weight.T)
        gradient = gradient.view(features.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)

        for depth in reversed(range(len(self._convolutions))):
            weight, bias = self._convolutions[depth]
            gradient, of_weight, of_bias = torch.ops.aten.convolution_backward.default(
                _through_relu(gradient, inputs[depth + 1]),
                inputs[depth],
                weight,
                bias_sizes=bias.shape,
                stride=_STRIDES[depth],
                padding=[0, 0],
                dilation=[1, 1],
                transposed=False,
                output_padding=[0, 0],
                groups=1,
                output_mask=[depth > 0, True, True],
            )
            layers.append(Layer(of_weight * _PIXEL_SCALE if depth == 0 else of_weight, of_bias))
        return layers[::-1]

    def _linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._onednn:
            return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
        return functional.linear(rows, weight, bias)


def _flatten(features: Tensor) -> Tensor:
    return features.permute(0, 2, 3, 1).flatten(1)


def _through_relu(gradient: Tensor, output: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward.default(gradient, output, 0)


def _has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cpu"
        and platform.machine() == "x86_64"
        and torch.backends.mkldnn.is_available()
        and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )
