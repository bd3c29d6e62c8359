"""Telling one caller's network from another, since a checkpoint holds no code.

A network is known by what it computes: its outputs for fixed weights and frames, summed to one
number. That number follows an activation or a constant wherever it is written, and does not follow
the way that the code is spelled, or the version of Python or torch.
"""

import math
import re
import zlib

import numpy as np
import torch
from torch import Tensor, nn

from ppo_atari.envs.base import Spaces

_FRAMES = 3
_TOLERANCE = 2e-4  # Above the stored number's last digit, and float32's rounding.
_DESCRIPTION = re.compile(r".* \(checksum (?P<checksum>-?\d+\.\d+)\)")


def describe_network(network: nn.Module, spaces: Spaces) -> str:
    """Return the network's class and checksum. Its weights are overwritten."""
    return f"{type(network).__name__} (checksum {_checksum(network, spaces):.4f})"


def is_network_described_by(description: str, network: nn.Module, spaces: Spaces) -> bool:
    """Return whether a stored description fits this network. Its weights are overwritten."""
    stored = _DESCRIPTION.fullmatch(description)
    if stored is None:
        return _fits_description_of_0_1(description, network)
    return abs(float(stored["checksum"]) - _checksum(network, spaces)) <= _TOLERANCE


def _fits_description_of_0_1(description: str, network: nn.Module) -> bool:
    """Version 0.1.0 stored a digest of the printed layers, and of the names in `forward`."""
    layers = str(network)
    if " at 0x" in layers:  # An address is new in every process, so the digest tells nothing.
        return True
    code = getattr(network.forward, "__code__", None)
    names = code.co_names if code else ()
    digest = zlib.crc32(f"{layers}{names}".encode())
    return description == f"{type(network).__name__} {digest:08x}"


@torch.no_grad()
def _checksum(network: nn.Module, spaces: Spaces) -> float:
    random = np.random.RandomState(0)  # numpy never changes this generator's numbers.
    _set_fixed_weights(network, random)
    frames = torch.from_numpy(random.uniform(size=(_FRAMES, *spaces.frame_shape)))
    try:
        logits, value = network.double()(frames)  # So that all machines get the same digits.
    except RuntimeError:  # It casts to float32 itself.
        logits, value = network.float()(frames.float())
    outputs = torch.cat([logits.flatten(), value.flatten()]).double()
    # A masked logit must not drown the others.
    outputs = outputs.nan_to_num(nan=0, posinf=0, neginf=0).asinh()
    factors = torch.from_numpy(random.standard_normal(len(outputs)))
    return float(outputs.dot(factors))


def _set_fixed_weights(network: nn.Module, random: np.random.RandomState) -> None:
    """Overwrite every float that a checkpoint would, so that the first weights do not count."""
    tensors: dict[str, Tensor] = network.state_dict(keep_vars=True)
    for name in sorted(tensors):
        tensor = tensors[name]
        if isinstance(tensor, nn.Parameter):
            spread = 1 / math.sqrt(max(1, tensor.shape[1:].numel()))
            tensor.copy_(torch.as_tensor(random.normal(0, spread, tuple(tensor.shape))))
        elif tensor.is_floating_point():
            tensor.fill_(0.5)  # It may be a variance, which must be positive.
