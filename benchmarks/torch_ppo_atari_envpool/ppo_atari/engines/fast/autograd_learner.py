"""The optimiser step on an accelerator, or compiled: autograd on the whole minibatch at once."""

from dataclasses import fields

import torch
from torch import Tensor

from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.graphs import compiled_if_asked, prepared
from ppo_atari.engines.fast.learner import Learner
from ppo_atari.engines.fast.network import ModuleNetwork

_Pass = tuple[Tensor, Tensor, Tensor | None]
"""The outputs; where the backward pass starts; and the gradient there, unless it is a scalar."""


class AutogradLearner(Learner):
    """The step is two graphs, so that the ranks can add up their gradients between them."""

    def __init__(self, spec: EngineSpec, network: ModuleNetwork, frames: Tensor) -> None:
        super().__init__(spec, network, frames)
        config, self._network = spec.config, network
        self._gradient = torch.zeros_like(network.weights)
        self._gradient_views = network.layout.views(self._gradient)
        self._step_outputs = torch.zeros_like(self._outputs[0])
        # A compiler fuses the loss. Without one, the algorithm's own derivative has fewer launches.
        forward = self._forward_to_objective if config.compile else self._forward_to_outputs
        self._forward = compiled_if_asked(forward, config)

        columns = len(fields(spec.algorithm.targets_type))
        samples = torch.zeros(spec.algorithm.minibatch_rows, dtype=torch.int64, device=spec.device)
        targets = torch.zeros((len(samples), columns), device=spec.device)
        self._differentiate = prepared(self._fill_gradient, (samples, targets), (), config)
        optimise = compiled_if_asked(self._apply_gradient, config)
        self._optimise = prepared(optimise, (), self.optimiser.changed_by_a_step, config)

    def step(self, samples: Tensor, targets: Tensor) -> Tensor:
        self._ranks.check()
        self._differentiate(samples, targets)
        self._ranks.sum_gradient([self._gradient])
        self._optimise()
        return self._step_outputs

    def clipped_gradient(self) -> Tensor:
        return self._gradient

    def _forward_to_objective(self, samples: Tensor, targets: Tensor) -> _Pass:
        rows = self._algorithm.targets_type.unpacked(targets)
        outputs = self._network.forward(self.frames.index_select(0, samples))
        losses = self._algorithm.losses(outputs[:, :-1], outputs[:, -1], rows)
        return outputs.detach(), self._algorithm.objective(losses, rows), None

    def _forward_to_outputs(self, samples: Tensor, targets: Tensor) -> _Pass:
        outputs = self._network.forward(self.frames.index_select(0, samples))
        return outputs.detach(), outputs, self._algorithm.output_gradient(outputs.detach(), targets)

    def _fill_gradient(self, samples: Tensor, targets: Tensor) -> None:
        with torch.enable_grad():
            outputs, end, its_gradient = self._forward(samples, targets)
        gradients = self._network.gradient(end, its_gradient)
        for name, gradient in zip(self._gradient_views, gradients, strict=True):
            self._gradient_views[name].copy_(gradient)
        self._step_outputs.copy_(outputs)

    def _apply_gradient(self) -> None:
        self.optimiser.begin_step(self._gradient.dot(self._gradient))
        self.optimiser.apply(slice(None), self._gradient)
