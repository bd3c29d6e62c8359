"""The Nature CNN's forward and backward passes, written out for a CPU.

Without autograd a pass is a dozen calls, needs no gradient for the input, and can give the hidden
layer to oneDNN, whose products torch has no derivative for.

A convolution of stride s sees each s neighbouring pixels of a row as one pixel with s times the
channels. In channels-last memory that is only a view, and the sums are the same, but the
backward kernels are faster.
"""

import math
import platform
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.network import Layout, Network
from ppo_atari.envs.base import Spaces
from ppo_atari.networks.base import Weights
from ppo_atari.networks.models import CONVOLUTIONS, HIDDEN, map_shapes

_NO_PADDING = [0, 0]
_NO_DILATION = [1, 1]
_PIXEL_SCALE = 1 / 255  # Applied to the first layer's weights, which are far fewer than the pixels.
# Which gradients a convolution's backward pass gives: the input's, the weight's and the bias's.
_FOR_INPUT = [True, False, False]
_FOR_WEIGHT = [False, True, False]
_FOR_BOTH = [True, True, False]
_ROWS_OF_PATCHES = 4  # For each thread: about what its cache holds.
_FEW_ROWS = 32
_TRUNK = ("conv1", "conv2", "conv3", "hidden")
_onednn = torch.ops.mkldnn


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor


class TunedLayout(Layout):
    """The Nature CNN as oneDNN's kernels want it.

    Convolution weights are channels-last. The hidden layer's columns follow the channels-last
    feature map, so that flattening it is free. The two heads are one matrix, with the value in the
    last row. The hidden layer's weights come first, and all the small parameters after them.
    """

    def __init__(self, weights: Weights, spaces: Spaces) -> None:
        super().__init__(weights)
        *self.input_shapes, self._feature_map = map_shapes(spaces.frame_shape)
        self.features = math.prod(self._feature_map)
        self._parts: list[tuple[int, ...]] = [(HIDDEN, self.features)]
        for (filters, side, _), (channels, _, _) in zip(
            CONVOLUTIONS, self.input_shapes, strict=True
        ):
            self._parts += [(filters, side, side, channels), (filters,)]
        self._parts += [(HIDDEN,), (spaces.actions + 1, HIDDEN), (spaces.actions + 1,)]
        self._sizes = [math.prod(shape) for shape in self._parts]
        self.size = sum(self._sizes)

    def layers(self, flat: Tensor) -> list[Layer]:
        """Return views of the three convolutions, the hidden layer and the head."""
        parts = zip(flat.split(self._sizes), self._parts, strict=True)
        hidden, *trunk, hidden_bias, head, head_bias = (part.view(shape) for part, shape in parts)
        convolutions = [
            Layer(weight.permute(0, 3, 1, 2), bias)
            for weight, bias in zip(trunk[::2], trunk[1::2], strict=True)
        ]
        return [*convolutions, Layer(hidden, hidden_bias), Layer(head, head_bias)]

    def views(self, flat: Tensor) -> Weights:
        *trunk, head = self.layers(flat)
        layers = dict(zip(_TRUNK, trunk, strict=True))
        channels, height, width = self._feature_map
        hidden = layers["hidden"].weight.view(HIDDEN, height, width, channels).permute(0, 3, 1, 2)
        layers["hidden"] = layers["hidden"]._replace(weight=hidden)
        layers["policy"] = Layer(head.weight[:-1], head.bias[:-1])
        layers["value"] = Layer(head.weight[-1:], head.bias[-1:])
        views = {}
        for name, layer in layers.items():
            views[f"{name}.weight"] = layer.weight
            views[f"{name}.bias"] = layer.bias
        return views


class Convolution(NamedTuple):
    weight: Tensor
    bias: Tensor
    stride: list[int]

    @property
    def channels(self) -> int:
        return self.weight.shape[1]


class Gradients(NamedTuple):
    """The hidden weights are 95% of all, so their gradient is left as the two factors of it."""

    small: Tensor
    """Every other gradient, flat, in the layout's order."""
    hidden_gradient: Tensor
    features: Tensor


class TunedNetwork(Network):
    layout: TunedLayout

    def __init__(self, spec: EngineSpec, weights: Weights) -> None:
        layout = TunedLayout(weights, spec.envs.spaces)
        super().__init__(layout, weights, spec.device)
        self.dtype = torch.bfloat16 if spec.config.precision == "bf16" else torch.float32
        # What the trunk computes with: the weights themselves, or their bfloat16 copy.
        self._working_weights = self.weights.to(self.dtype)
        *trunk, self._hidden, _ = layout.layers(self._working_weights)
        self._head = layout.layers(self.weights)[-1]
        self._convolutions = []
        for (weight, bias), (_, _, stride), (channels, _, width) in zip(
            trunk, CONVOLUTIONS, layout.input_shapes, strict=True
        ):
            fold = 1 if width % stride else stride
            folded = _regroup(weight, channels * fold)
            self._convolutions.append(Convolution(folded, bias, [stride, stride // fold]))
        self.uses_onednn = _has_onednn(self.dtype)
        # With AVX2, torch's own products beat oneDNN's, and its weight gradients on small maps.
        self.prefers_blas = (
            self.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"
        )
        self._frozen: list[Convolution] | None = None
        self._frozen_hidden: Tensor | None = None

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.refresh(slice(None))

    def refresh(self, weight_slice: slice) -> None:
        """Bring the bfloat16 copy of these weights up to date, after they have changed."""
        if self.dtype != self.weights.dtype:
            self._working_weights[weight_slice] = self.weights[weight_slice]

    def forward(self, frames: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the logits with the value as a last column, and each layer's input."""
        inputs = []
        features = frames.permute(0, 3, 1, 2).to(self.dtype)
        for layer in self._scaled_convolutions():
            inputs.append(_regroup(features, layer.channels))
            features = self._convolve(inputs[-1], layer)
        hidden = self._hidden_layer(_flatten(features))
        return functional.linear(hidden, *self._head), [*inputs, features, hidden]

    def freeze(self, rows: int) -> None:
        """Pack the weights for oneDNN, which then need not reorder them at each call."""
        if not self.uses_onednn:
            return
        convolutions = []
        for layer, (channels, height, width) in zip(
            self._scaled_convolutions(), self.layout.input_shapes, strict=True
        ):
            stride = [layer.stride[0], layer.stride[0]]
            size = [rows, channels, height, width]
            packed = _onednn._reorder_convolution_weight(
                _regroup(layer.weight, channels), _NO_PADDING, stride, _NO_DILATION, 1, size
            )
            convolutions.append(Convolution(packed, layer.bias, stride))
        self._frozen = convolutions
        if not self.prefers_blas and rows > 1:
            self._frozen_hidden = _onednn._reorder_linear_weight(self._hidden.weight, rows)

    def infer(self, frames: Tensor) -> Tensor:
        if self._frozen is None:
            return self.forward(frames)[0]
        features = frames.permute(0, 3, 1, 2).to(self.dtype)
        for layer in self._frozen:
            features = self._convolve(features, layer)
        if self._frozen_hidden is None:
            hidden = self._hidden_layer(_flatten(features))
        else:
            hidden = _onednn._linear_pointwise.default(
                _flatten(features), self._frozen_hidden, self._hidden.bias, "relu", [], ""
            ).float()
        return functional.linear(hidden, *self._head)

    def backward(self, gradient: Tensor, inputs: Sequence[Tensor]) -> Gradients:
        """Return the weights' gradients, given the gradient of `forward`'s outputs."""
        *_, features, hidden = inputs
        hidden_gradient = _through_relu(gradient @ self._head.weight, hidden).to(self.dtype)
        small = [hidden_gradient.sum(0), gradient.T @ hidden, gradient.sum(0)]

        gradient = self._linear(hidden_gradient, self._hidden.weight.T)
        gradient = gradient.view(features.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
        for depth in reversed(range(len(self._convolutions))):
            layer = self._convolutions[depth]
            maps = inputs[depth]
            gradient = _regroup(_through_relu(gradient, inputs[depth + 1]), len(layer.bias))
            by_pixel = gradient.permute(0, 2, 3, 1).flatten(0, 2)
            if depth == 0:
                weight_gradient = _backward(gradient, maps, layer, _FOR_WEIGHT)[1] * _PIXEL_SCALE
            elif self.prefers_blas:
                weight_gradient = _weight_gradient_from_patches(gradient, maps, layer)
                gradient = _backward(gradient, maps, layer, _FOR_INPUT)[0]
            else:
                gradient, weight_gradient, _ = _backward(gradient, maps, layer, _FOR_BOTH)
            # oneDNN's own sum for the bias is slower.
            small = [weight_gradient.permute(0, 2, 3, 1), by_pixel.sum(0), *small]
        flat = torch.cat([part.flatten() for part in small])
        return Gradients(flat, hidden_gradient, _flatten(features))

    def hidden_weight_gradient(self, hidden_gradient: Tensor, features: Tensor) -> Tensor:
        product = functional.linear if self.prefers_blas else self._linear
        return product(hidden_gradient.T, features.T).float()

    def _hidden_layer(self, features: Tensor) -> Tensor:
        weight, bias = self._hidden
        if len(features) == 1 or (self.prefers_blas and len(features) > _FEW_ROWS):
            return functional.linear(features, weight, bias).relu_().float()
        # The factors change places, because oneDNN reorders its second one at each call.
        return self._linear(weight, features).T.contiguous().add_(bias).relu_().float()

    def _scaled_convolutions(self) -> list[Convolution]:
        first, *others = self._convolutions
        return [first._replace(weight=first.weight * _PIXEL_SCALE), *others]

    def _convolve(self, maps: Tensor, layer: Convolution) -> Tensor:
        if not self.uses_onednn:
            return torch.conv2d(maps, *layer).relu_()
        return _onednn._convolution_pointwise.default(
            maps,
            layer.weight,
            layer.bias,
            _NO_PADDING,
            layer.stride,
            _NO_DILATION,
            1,
            "relu",
            [],
            "",
        )

    def _linear(self, rows: Tensor, weight: Tensor) -> Tensor:
        if self.uses_onednn:
            return _onednn._linear_pointwise.default(rows, weight, None, "none", [], "")
        return functional.linear(rows, weight)


def _backward(
    gradient: Tensor, maps: Tensor, layer: Convolution, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.aten.convolution_backward.default(
        gradient,
        maps,
        layer.weight,
        bias_sizes=layer.bias.shape,
        stride=layer.stride,
        padding=_NO_PADDING,
        dilation=_NO_DILATION,
        transposed=False,
        output_padding=_NO_PADDING,
        groups=1,
        output_mask=wanted,
    )


def _weight_gradient_from_patches(gradient: Tensor, maps: Tensor, layer: Convolution) -> Tensor:
    """Sum each output pixel's gradient times the patch that it saw, a few rows at a time."""
    filters, channels, height, width = layer.weight.shape
    patches = maps.unfold(2, height, layer.stride[0]).unfold(3, width, layer.stride[1])
    patches = patches.permute(0, 2, 3, 4, 5, 1)
    gradient = gradient.permute(0, 2, 3, 1)
    total = maps.new_zeros(filters, height * width * channels)
    rows = _ROWS_OF_PATCHES * torch.get_num_threads()
    for piece_gradient, piece_patches in zip(
        gradient.split(rows), patches.split(rows), strict=True
    ):
        total.addmm_(
            piece_gradient.reshape(-1, filters).T, piece_patches.reshape(-1, total.shape[1])
        )
    return total.view(filters, height, width, channels).permute(0, 3, 1, 2)


def _regroup(maps: Tensor, channels: int) -> Tensor:
    """Return the same channels-last rows, cut into pixels of this many channels."""
    count, present, height, _ = maps.shape
    if present == channels:
        return maps
    return maps.permute(0, 2, 3, 1).reshape(count, height, -1, channels).permute(0, 3, 1, 2)


def _flatten(features: Tensor) -> Tensor:
    return features.permute(0, 2, 3, 1).flatten(1)


def _through_relu(gradient: Tensor, output: Tensor) -> Tensor:
    """Zero the gradient in place where the ReLU's output was zero, and return it."""
    return torch.ops.aten.threshold_backward.grad_input(gradient, output, 0, grad_input=gradient)


def _has_onednn(dtype: torch.dtype) -> bool:
    return (
        platform.machine() == "x86_64"
        and torch.backends.mkldnn.is_available()
        and (dtype == torch.float32 or _onednn._is_mkldnn_bf16_supported())
    )
