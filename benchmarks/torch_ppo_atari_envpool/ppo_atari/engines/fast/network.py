"""A network whose parameters are views of one flat buffer, and its form for any nn.Module."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.graphs import compiled_if_asked
from ppo_atari.engines.fast.layout import Layout, ModuleLayout
from ppo_atari.networks.architecture import Weights, forward, on_host, trainable, weights_of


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
        self._infer = compiled_if_asked(self.forward, spec.config)

    def load(self, weights: Weights) -> None:
        self._module.load_state_dict(weights)

    def snapshot(self) -> Callable[[], Weights]:
        return partial(on_host, weights_of(self._module))

    def forward(self, frames: Tensor) -> Tensor:
        frames = frames.permute(0, 3, 1, 2)
        if not self._is_channels_last:
            frames = frames.clone(memory_format=torch.contiguous_format)
        logits, value = forward(self._module, frames, self._precision)
        return torch.cat([logits, value[:, None]], dim=1)

    def gradient(self, result: Tensor, its_gradient: Tensor | None = None) -> tuple[Tensor, ...]:
        """For each parameter, in the layout's order."""
        return torch.autograd.grad(result, self._parameters, its_gradient, materialize_grads=True)

    def infer(self, frames: Tensor) -> Tensor:
        return self._infer(frames)
