"""What the rest of the code needs of a network, whichever it is, and what a frame costs it."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from ppo_atari.definitions.patches import remember_definitions
from ppo_atari.envs.base import Spaces
from ppo_atari.networks.description import describe_network, is_network_described_by

NetworkFactory = Callable[[tuple[int, int, int], int], nn.Module]
"""From a frame's shape and the number of actions, to a module.

The module maps float frames from 0 to 1, channels first, to `(logits, value)`. It draws its first
weights from torch's global generator.
"""
Weights = dict[str, Tensor]
"""A module's state dict: the form in which engines exchange weights and checkpoints store them."""


@dataclass(frozen=True)
class Architecture:
    """A kind of network, for one run's frames and actions."""

    factory: NetworkFactory
    spaces: Spaces
    is_custom: bool = False
    """True for a factory that a caller passed to the API."""
    is_shipped: bool = False
    """True for one of our networks, unedited. Nothing is assumed about any other."""
    takes_channels_last: bool = True
    """False for a module that works only on contiguous tensors, as `view` does."""

    @cached_property
    def costs(self) -> "Costs":
        return count_costs(self)

    def initial(self, seed: int) -> nn.Module:
        """Build the network with its first weights. torch's generator is left as it was."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = self.factory(self.spaces.frame_shape, self.spaces.actions)
        if self.is_shipped or not isinstance(network, nn.Module):
            return network
        return copy.deepcopy(network).cpu()  # A factory may give the same module each time.

    def skeleton(self) -> nn.Module:
        """Build the network for its shapes. A shipped one is on the meta device, to save time."""
        if not self.is_shipped:
            return self.initial(seed=0)
        with torch.device("meta"):
            return self.factory(self.spaces.frame_shape, self.spaces.actions)

    def describe(self) -> str | None:
        """Return the text by which a run tells a caller's own network from another."""
        if not self.is_custom:
            return None
        return describe_network(self.skeleton(), self.spaces)

    def could_be(self, description: str | None) -> bool:
        """Return False if a run that stored this description had another network."""
        if description is None or not self.is_custom:
            return True
        return is_network_described_by(description, self.skeleton(), self.spaces)

    def with_weights(self, weights: Weights) -> nn.Module:
        network = self.skeleton()
        if self.is_shipped:
            copies = {name: weight.clone() for name, weight in weights.items()}
            network.load_state_dict(copies, assign=True)
        else:  # Assigning would untie parameters that it shares between layers.
            network.load_state_dict(weights)
        return network


def constructor_of(factory: NetworkFactory) -> object:
    """Return the class or function that a factory calls, without the settings bound to it."""
    return factory.func if isinstance(factory, partial) else factory


def trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    """Return each trainable parameter once. A state dict also has buffers, and second names."""
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}


def on_host(weights: Weights) -> Weights:
    """Return a contiguous copy of the weights, on the CPU."""
    copies = {}
    for name, weight in weights.items():
        copies[name] = weight.cpu().clone(memory_format=torch.contiguous_format)
    return copies


def weights_of(network: nn.Module) -> Weights:
    """Return a copy of the network's weights, on its device."""
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


def forward(network: nn.Module, frames: Tensor, precision: str = "fp32") -> tuple[Tensor, Tensor]:
    """Logits and values in float32, for pixels from 0 to 255."""
    in_bfloat16 = precision == "bf16"
    with torch.autocast(frames.device.type, torch.bfloat16) if in_bfloat16 else nullcontext():
        logits, value = network(frames / 255)
    return logits.float(), value.float().flatten()


class Costs(NamedTuple):
    """What one frame costs a network in arithmetic and in memory."""

    forward_flops: int
    """Of convolutions and matrix products."""
    backward_flops: int
    """Without a gradient for the frame."""
    activation_bytes: int
    """For one row of a minibatch under autograd, in float32."""

    def flop_per_step(self, epochs: int) -> int:
        """Return the cost of an env step: one pass to act, and both passes in each epoch."""
        return self.forward_flops + epochs * (self.forward_flops + self.backward_flops)


@torch.enable_grad()
def count_costs(architecture: Architecture) -> Costs:
    """Count the costs of one pass. It runs on the CPU, as the meta device is slower to load."""
    network = architecture.skeleton()
    if architecture.is_shipped:
        network.to_empty(device="cpu")
        for tensor in network.state_dict().values():
            tensor.zero_()
    weight_addresses = {tensor.data_ptr() for tensor in network.parameters()}
    saved_bytes: dict[int, int] = {}

    def note_saved(tensor: Tensor) -> Tensor:
        if tensor.untyped_storage().data_ptr() not in weight_addresses:
            saved_bytes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with _FlopCounter() as counter:
        with torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor):
            logits, value = forward(network, torch.zeros(1, *architecture.spaces.frame_shape))
        forward_flops = counter.flops
        parameters = list(trainable(network).values())
        torch.autograd.grad(logits.sum() + value.sum(), parameters, allow_unused=True)
    # The backward pass holds a layer's gradients beside what was saved for it.
    activations = sum(saved_bytes.values()) + 2 * max(saved_bytes.values(), default=0)
    return Costs(forward_flops, counter.flops - forward_flops, activations)


class _FlopCounter(TorchDispatchMode):
    """Counts with torch's own formulas. Its FlopCounterMode takes seconds to load the compiler."""

    flops = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        formula = flop_registry.get(op.overloadpacket)
        if formula:
            self.flops += formula(*args, **kwargs, out_val=result)
        return result


remember_definitions(__name__)
