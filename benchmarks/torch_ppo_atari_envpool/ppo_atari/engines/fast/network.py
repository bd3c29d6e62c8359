"""A network whose parameters are views of one flat buffer, and its form for any nn.Module."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.graphs import compiled_if_asked
from ppo_atari.networks.base import Weights, forward, on_host, trainable, weights_of

_HEADS = ("policy", "value")  # They compute in float32.
_ALIGNMENT = 64  # Floats. A GPU's fastest kernels need their operands on such a boundary.


class Layout(ABC):
    """All parameters in one flat buffer, so that the optimiser and the ranks each need one call."""

    size: int

    def __init__(self, weights: Weights) -> None:
        self.shapes = {name: weight.shape for name, weight in weights.items()}

    @abstractmethod
    def views(self, flat: Tensor) -> Weights:
        """Return a view for each of the module's parameters, with its elements in order."""

    def pack(self, weights: Weights) -> Tensor:
        flat = torch.zeros(self.size)
        for name, view in self.views(flat).items():
            view.copy_(weights[name].reshape(view.shape))
        return flat

    def unpack(self, flat: Tensor) -> Weights:
        weights = {}
        for name, view in self.views(flat.cpu()).items():
            contiguous = view.clone(memory_format=torch.contiguous_format)
            weights[name] = contiguous.view(self.shapes[name])
        return weights


class ModuleLayout(Layout):
    """Each parameter in its own shape, with convolutions channels-last if the module allows."""

    def __init__(self, weights: Weights, channels_last: bool) -> None:
        super().__init__(weights)
        self._channels_last = channels_last
        self._sizes = [
            math.ceil(shape.numel() / _ALIGNMENT) * _ALIGNMENT for shape in self.shapes.values()
        ]
        self.size = sum(self._sizes)

    def views(self, flat: Tensor) -> Weights:
        views = {}
        for (name, shape), padded in zip(self.shapes.items(), flat.split(self._sizes), strict=True):
            elements = padded[: shape.numel()]
            if len(shape) == 4 and self._channels_last:
                filters, channels, height, width = shape
                views[name] = elements.view(filters, height, width, channels).permute(0, 3, 1, 2)
            else:
                views[name] = elements.view(shape)
        return views


class Network(ABC):
    """Maps uint8 channels-last frames to logits, with the value as a last column."""

    def __init__(self, layout: Layout, weights: Weights, device: torch.device) -> None:
        self.layout = layout
        self.weights = layout.pack(weights).to(device)

    def load(self, weights: Weights) -> None:
        self.weights.copy_(self.layout.pack(weights))

    def snapshot(self) -> Callable[[], Weights]:
        return partial(self.layout.unpack, self.weights.clone())

    def freeze(self, rows: int) -> None:  # noqa: B027
        """Prepare for batches of this size. Until the next call, `infer` may keep these weights."""

    @abstractmethod
    def infer(self, frames: Tensor) -> Tensor: ...


class ModuleNetwork(Network):
    """The ordinary module, for autograd and the kernels that torch picks."""

    def __init__(self, spec: EngineSpec, module: nn.Module) -> None:
        self._precision = spec.config.precision
        self._is_channels_last = spec.architecture.takes_channels_last
        weights = {name: parameter.detach() for name, parameter in trainable(module).items()}
        layout = ModuleLayout(weights, self._is_channels_last)
        super().__init__(layout, weights, spec.device)
        self._parameters = _replace_parameters(module, layout.views(self.weights))
        self._module = module.to(spec.device)  # This moves its buffers and frozen parameters.

        # Autocast would cast each weight again at each step of a rollout.
        self._rounded: Tensor | None = None
        actor = module
        if self._precision == "bf16" and spec.architecture.is_shipped:
            self._rounded = self.weights.bfloat16()
            actor = self._on_rounded_weights(self._rounded)
        self._infer = compiled_if_asked(partial(self._outputs_of, actor), spec.config)

    def load(self, weights: Weights) -> None:
        self._module.load_state_dict(weights)

    def snapshot(self) -> Callable[[], Weights]:
        return partial(on_host, weights_of(self._module))

    def freeze(self, rows: int) -> None:
        if self._rounded is not None:
            self._rounded.copy_(self.weights)

    def forward(self, frames: Tensor) -> Tensor:
        return self._outputs_of(self._module, frames)

    def _on_rounded_weights(self, rounded: Tensor) -> nn.Module:
        """Copy the module, with views of `rounded` in the layers that autocast runs in bfloat16."""
        # deepcopy uses what this holds for an object's id, instead of copying the object.
        tensors = [*self._module.parameters(), *self._module.buffers()]
        substitutes = {id(tensor): tensor for tensor in tensors}
        for name, view in self.layout.views(rounded).items():
            layer = name.rpartition(".")[0]
            is_cast = isinstance(self._module.get_submodule(layer), nn.Conv2d | nn.Linear)
            if is_cast and layer not in _HEADS:
                parameter = self._module.get_parameter(name)
                substitutes[id(parameter)] = nn.Parameter(view, requires_grad=False)
        return copy.deepcopy(self._module, substitutes)

    def _outputs_of(self, module: nn.Module, frames: Tensor) -> Tensor:
        frames = frames.permute(0, 3, 1, 2)
        if not self._is_channels_last:
            frames = frames.clone(memory_format=torch.contiguous_format)
        logits, value = forward(module, frames, self._precision)
        return torch.cat([logits, value[:, None]], dim=1)

    def gradient(self, root: Tensor, root_gradient: Tensor | None = None) -> tuple[Tensor, ...]:
        """Backpropagate from `root`. Return each parameter's gradient, in the layout's order."""
        return torch.autograd.grad(root, self._parameters, root_gradient, materialize_grads=True)

    def infer(self, frames: Tensor) -> Tensor:
        return self._infer(frames)


def _replace_parameters(module: nn.Module, views: Weights) -> list[nn.Parameter]:
    """Make these views the module's trainable parameters, and return them. Tied ones stay tied."""
    replacements = {old: nn.Parameter(views[name]) for name, old in trainable(module).items()}
    for layer in module.modules():
        for name, old in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(layer, name, replacements.get(old, old))
    return list(replacements.values())
