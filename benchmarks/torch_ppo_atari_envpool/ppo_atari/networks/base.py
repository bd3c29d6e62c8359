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
    """Each once. A state dict may also hold buffers, frozen parameters and second names."""
    return {name: p for name, p in network.named_parameters() if p.requires_grad}


def on_host(weights: Weights) -> Weights:
    """A contiguous copy on the CPU."""
    return {
        name: w.cpu().clone(memory_format=torch.contiguous_format) for name, w in weights.items()
    }


def weights_of(network: nn.Module) -> Weights:
    """A copy, on the network's device."""
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


def forward(network: nn.Module, frames: Tensor, precision: str = "fp32") -> tuple[Tensor, Tensor]:
    """Logits and values in float32, for pixels from 0 to 255."""
    in_bfloat16 = precision == "bf16"
    with torch.autocast(frames.device.type, torch.bfloat16) if in_bfloat16 else nullcontext():
        logits, value = network(frames / 255)
    return logits.float(), value.float().flatten()


# What one frame costs a network in arithmetic and in memory, counted from one pass of it.


class Costs(NamedTuple):
    forward_flops: int
    """Of convolutions and matrix products."""
    backward_flops: int
    """Without a gradient for the frame."""
    activation_bytes: int
    """For one row of a minibatch under autograd, in float32."""

    def flop_per_step(self, epochs: int) -> int:
        """One pass to act, and both passes in each epoch."""
        return self.forward_flops + epochs * (self.forward_flops + self.backward_flops)


@torch.enable_grad()
def count_costs(architecture: Architecture) -> Costs:
    """On the CPU: the meta device's kernels take longer to load than one frame takes."""
    network = architecture.skeleton()
    if architecture.is_shipped:
        network.to_empty(device="cpu")
        for tensor in network.state_dict().values():
            tensor.zero_()
    weights, kept = {tensor.data_ptr() for tensor in network.parameters()}, {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.untyped_storage().data_ptr() not in weights:
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with _FlopCounter() as counter:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            logits, value = forward(network, torch.zeros(1, *architecture.spaces.frame_shape))
        forward_flops = counter.flops
        torch.autograd.grad(
            logits.sum() + value.sum(), list(trainable(network).values()), allow_unused=True
        )
    # The backward pass holds a layer's gradients beside what was kept for it.
    activations = sum(kept.values()) + 2 * max(kept.values(), default=0)
    return Costs(forward_flops, counter.flops - forward_flops, activations)


class _FlopCounter(TorchDispatchMode):
    """With torch's own formulas. Its FlopCounterMode takes seconds to load the compiler."""

    flops = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if formula := flop_registry.get(op.overloadpacket):
            self.flops += formula(*args, **kwargs or {}, out_val=result)
        return result


remember_definitions(__name__)
