"""What the rest of the code needs of a network, whichever it is."""

import copy
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ppo_atari.envs.base import Spaces

NetworkFactory = Callable[[tuple[int, int, int], int], nn.Module]
"""From a frame's shape and the number of actions, to a module.

The module maps float frames from 0 to 1, channels first, to `(logits, value)`. It draws its first
weights from torch's global generator.
"""
Weights = dict[str, Tensor]
"""A module's state dict: the form in which engines exchange weights and checkpoints store them."""

_global_generator = threading.Lock()


@dataclass(frozen=True)
class Architecture:
    """A kind of network, for one run's frames and actions."""

    factory: NetworkFactory
    spaces: Spaces
    is_custom: bool = False
    takes_channels_last: bool = True
    """False for a module that works only on contiguous tensors, as `view` does."""

    def initial(self, seed: int) -> nn.Module:
        """torch's global generator is left as it was."""
        with _global_generator, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = self.factory(self.spaces.frame_shape, self.spaces.actions)
        # A caller's factory may give the same module each time.
        return (
            copy.deepcopy(network).cpu()
            if self.is_custom and isinstance(network, nn.Module)
            else network
        )

    def skeleton(self) -> nn.Module:
        """For its shapes. One of ours is on the meta device, where it takes no time to build."""
        if self.is_custom:
            return self.initial(seed=0)
        with _global_generator, torch.device("meta"):
            return self.factory(self.spaces.frame_shape, self.spaces.actions)

    def with_weights(self, weights: Weights) -> nn.Module:
        network = self.skeleton()
        if self.is_custom:  # Assigning would untie parameters that it shares between layers.
            network.load_state_dict(weights)
        else:
            network.load_state_dict({name: w.clone() for name, w in weights.items()}, assign=True)
        return network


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
