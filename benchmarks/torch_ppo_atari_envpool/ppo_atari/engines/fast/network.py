"""A network whose parameters are views of one flat buffer, and its form for any nn.Module."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.streams import compiled_if_asked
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
        """A view for each of the module's parameters, with its elements in the same order."""

    def pack(self, weights: Weights) -> Tensor:
        flat = torch.zeros(self.size)
        for name, view in self.views(flat).items():
            view.copy_(weights[name].reshape(view.shape))
        return flat

    def unpack(self, flat: Tensor) -> Weights:
        return {
            name: view.clone(memory_format=torch.contiguous_format).view(self.shapes[name])
            for name, view in self.views(flat.cpu()).items()
        }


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
        def view(part: Tensor, shape: torch.Size) -> Tensor:
            if len(shape) != 4 or not self._channels_last:
                return part.view(shape)
            filters, channels, height, width = shape
            return part.view(filters, height, width, channels).permute(0, 3, 1, 2)

        parts = zip(self.shapes.items(), flat.split(self._sizes), strict=True)
        return {name: view(part[: shape.numel()], shape) for (name, shape), part in parts}


class Network(ABC):
    """It takes uint8 channels-last frames, and gives logits with the value as a last column."""

    def __init__(self, layout: Layout, weights: Weights, device: torch.device) -> None:
        self.layout = layout
        self.weights = layout.pack(weights).to(device)

    def load(self, weights: Weights) -> None:
        self.weights.copy_(self.layout.pack(weights))

    def snapshot(self) -> Callable[[], Weights]:
        return partial(self.layout.unpack, self.weights.clone())

    def freeze(self, rows: int) -> None:  # noqa: B027
        """Until the next call, `infer` may keep to the present weights, for about so many rows."""

    @abstractmethod
    def infer(self, frames: Tensor) -> Tensor: ...


class ModuleNetwork(Network):
    """The ordinary module, for autograd and the kernels that torch picks."""

    def __init__(self, spec: EngineSpec, module: nn.Module) -> None:
        self._precision = spec.config.precision
        self._is_channels_last = spec.architecture.takes_channels_last
        first = {name: parameter.detach() for name, parameter in trainable(module).items()}
        super().__init__(ModuleLayout(first, self._is_channels_last), first, spec.device)
        views = self.layout.views(self.weights)
        in_place_of = {old: nn.Parameter(views[name]) for name, old in trainable(module).items()}
        for layer in module.modules():
            for name, old in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(layer, name, in_place_of.get(old, old))
        self._module = module.to(spec.device)  # Its buffers, and its frozen parameters.
        self._parameters = list(in_place_of.values())
        # Autocast would cast each weight again at each step of a rollout.
        is_rounded = self._precision == "bf16" and spec.architecture.is_shipped
        self._rounded = self.weights.bfloat16() if is_rounded else None
        actor = module if self._rounded is None else self._on_rounded_weights(self._rounded)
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
        """The module, with views of `rounded` in the layers that autocast runs in bfloat16."""
        tensors = {id(x): x for x in (*self._module.parameters(), *self._module.buffers())}
        for name, view in self.layout.views(rounded).items():
            layer = name.rpartition(".")[0]
            is_cast = isinstance(self._module.get_submodule(layer), nn.Conv2d | nn.Linear)
            if is_cast and layer not in _HEADS:
                tensors[id(self._module.get_parameter(name))] = nn.Parameter(view, False)
        return copy.deepcopy(self._module, tensors)

    def _outputs_of(self, module: nn.Module, frames: Tensor) -> Tensor:
        frames = frames.permute(0, 3, 1, 2)
        if not self._is_channels_last:
            frames = frames.clone(memory_format=torch.contiguous_format)
        logits, value = forward(module, frames, self._precision)
        return torch.cat([logits, value[:, None]], dim=1)

    def gradient(self, result: Tensor, its_gradient: Tensor | None = None) -> tuple[Tensor, ...]:
        """For each parameter, in the layout's order."""
        return torch.autograd.grad(result, self._parameters, its_gradient, materialize_grads=True)

    def infer(self, frames: Tensor) -> Tensor:
        return self._infer(frames)
