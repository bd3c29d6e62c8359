"""Trying a caller's network on a few frames, so that one which cannot train is refused by name."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ppo_atari.envs.base import Spaces
from ppo_atari.errors import Refused
from ppo_atari.networks.base import Architecture, NetworkFactory, trainable, weights_of
from ppo_atari.util.text import counted

_ROWS = 3
_UNSTEADY_LAYERS = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


def screened(factory: NetworkFactory, spaces: Spaces) -> Architecture:
    architecture = Architecture(factory, spaces, is_custom=True)
    network = architecture.initial(seed=0)
    if not isinstance(network, nn.Module):
        raise Refused(f"network gave a {type(network).__name__}: make it return a torch.nn.Module")
    generator = torch.Generator().manual_seed(0)
    frames = torch.rand((_ROWS, *spaces.frame_shape), generator=generator)
    _check_parameters(network)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        outputs = _outputs(network, frames, spaces.actions)
        _check_steady(network, frames, outputs)
        return replace(
            architecture, takes_channels_last=_takes_channels_last(network, frames, outputs)
        )


def _refusal(network: nn.Module, fault: str) -> Refused:
    return Refused(f"the network {type(network).__name__} {fault}")


def _check_parameters(network: nn.Module) -> None:
    if not trainable(network):
        raise _refusal(network, "has no parameter to train")
    for name, parameter in trainable(network).items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise _refusal(network, f"has the lazy parameter {name!r}: call it once in the factory")
        if parameter.dtype != torch.float32:
            raise _refusal(
                network, f"has {name!r} in {parameter.dtype}: give float32, and set precision"
            )
    for name, stored in network.state_dict().items():
        if not isinstance(stored, Tensor):
            raise _refusal(network, f"has {name!r} in its state dict, which may hold only tensors")


def _outputs(network: nn.Module, frames: Tensor, actions: int) -> Tensor:
    """Logits, with the value as a last column."""
    try:
        outputs = network(frames)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        cause = str(error).partition("\n")[0]
        raise _refusal(
            network, f"cannot take frames of the shape {tuple(frames.shape)}: {cause}"
        ) from error
    rows, parts = len(frames), outputs if isinstance(outputs, tuple | list) else [outputs]
    found = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in parts]
    values = [(rows,), (rows, 1), *([()] if rows == 1 else [])]
    if found not in [[(rows, actions), value] for value in values]:
        raise _refusal(
            network,
            f"gave {' and '.join(map(str, found))} for {counted(rows, 'frame')}: it must give "
            f"(logits, value), of the shapes {(rows, actions)} and {(rows,)}",
        )
    return torch.cat([outputs[0], outputs[1].reshape(rows, 1)], dim=1)


def _check_steady(network: nn.Module, frames: Tensor, outputs: Tensor) -> None:
    """The rollout, the minibatches and the workers' pieces are batches of different sizes."""
    layers = {
        type(x).__name__
        for x in network.modules()
        if isinstance(x, _UNSTEADY_LAYERS) and x.training
    }
    named = f" ({', '.join(sorted(layers))})" if layers else ""
    advice = "use LayerNorm or GroupNorm and no dropout, or return the module in eval() mode"
    actions, before = outputs.shape[1] - 1, weights_of(network)
    if not torch.equal(_outputs(network, frames, actions), outputs):
        raise _refusal(network, f"has outputs that depend on chance{named}: {advice}")
    pair = _outputs(network, frames[1:], actions)
    unchanged = all(map(torch.equal, before.values(), weights_of(network).values()))
    if not (
        unchanged
        and _is_close(pair, outputs[1:])
        and _is_close(_outputs(network, frames[:1], actions), outputs[:1])
    ):
        raise _refusal(network, f"has outputs that depend on the batch{named}: {advice}")


def _takes_channels_last(network: nn.Module, frames: Tensor, outputs: Tensor) -> bool:
    for parameter in network.parameters():
        if parameter.dim() == 4:
            parameter.data = _channels_last(parameter)
    try:
        return _is_close(_outputs(network, _channels_last(frames), outputs.shape[1] - 1), outputs)
    except Refused:
        return False


def _channels_last(maps: Tensor) -> Tensor:
    """Unlike `contiguous`, a clone also sets the strides of maps that have one channel."""
    return maps.clone(memory_format=torch.channels_last)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= 1e-3 * expected.abs().max() + 1e-6)
