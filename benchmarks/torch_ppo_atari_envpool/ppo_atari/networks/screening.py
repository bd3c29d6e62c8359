"""Trying a network on a few frames, so that one which cannot train is refused by name."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ppo_atari.errors import Refused
from ppo_atari.networks.base import Architecture, trainable, weights_of
from ppo_atari.util.text import counted, first_line

MASKING_ADVICE = "mask an action with a finite number, such as -1e8"

_ROWS = 3
_UNSTEADY_LAYERS = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


def screened(architecture: Architecture) -> Architecture:
    """Return the architecture with the memory layout that it takes, or refuse it."""
    spaces = architecture.spaces
    network = architecture.initial(seed=0)
    if not isinstance(network, nn.Module):
        raise Refused(f"network gave a {type(network).__name__}: make it return a torch.nn.Module")
    _check_parameters(network)
    generator = torch.Generator().manual_seed(0)
    frames = torch.rand((_ROWS, *spaces.frame_shape), generator=generator)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        outputs = _outputs(network, frames, spaces.actions)
        _check_finite(network, outputs)
        _check_steady(network, frames, outputs)
        takes_channels_last = _takes_channels_last(network, frames, outputs)
    return replace(architecture, takes_channels_last=takes_channels_last)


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
        if not stored.isfinite().all():  # A checkpoint with it would be taken for a damaged one.
            raise _refusal(network, f"has {name!r} infinite or NaN: for a logit, {MASKING_ADVICE}")


def _outputs(network: nn.Module, frames: Tensor, actions: int) -> Tensor:
    """Return the logits, with the value as a last column."""
    try:
        outputs = network(frames)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        cause = first_line(error)
        raise _refusal(
            network, f"cannot take frames of the shape {tuple(frames.shape)}: {cause}"
        ) from error
    rows = len(frames)
    _check_shapes(network, outputs, rows, actions)
    logits, value = outputs
    return torch.cat([logits, value.reshape(rows, 1)], dim=1)


def _check_shapes(network: nn.Module, outputs: object, rows: int, actions: int) -> None:
    parts = outputs if isinstance(outputs, tuple | list) else [outputs]
    shapes = [_shape_or_type(part) for part in parts]
    value_shapes: list[tuple[int, ...]] = [(rows,), (rows, 1)]
    if rows == 1:
        value_shapes.append(())  # As `squeeze()` leaves it.
    if len(shapes) == 2 and shapes[0] == (rows, actions) and shapes[1] in value_shapes:
        return
    raise _refusal(
        network,
        f"gave {' and '.join(map(str, shapes))} for {counted(rows, 'frame')}: it must give "
        f"(logits, value), of the shapes {(rows, actions)} and {(rows,)}",
    )


def _shape_or_type(output: object) -> tuple[int, ...] | str:
    return tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__


def _check_finite(network: nn.Module, outputs: Tensor) -> None:
    """An infinite logit makes the entropy NaN, as 0 times infinity."""
    infinite_logits = outputs[:, :-1].isinf().nonzero()
    if len(infinite_logits) > 0:
        action = int(infinite_logits[0, 1])
        raise _refusal(network, f"gave an infinite logit for action {action}: {MASKING_ADVICE}")
    if not outputs.isfinite().all():
        raise _refusal(network, "gave a logit or a value that is not finite")


def _check_steady(network: nn.Module, frames: Tensor, outputs: Tensor) -> None:
    """The rollout, the minibatches and the workers' pieces are batches of different sizes."""
    actions = outputs.shape[1] - 1
    weights_before = weights_of(network)
    tensors_before = _kept_tensors(network)
    if not torch.equal(_outputs(network, frames, actions), outputs):
        for name, tensors in _kept_tensors(network).items():
            if tensors != tensors_before.get(name):
                raise _refusal(
                    network,
                    f"keeps a state in {name!r} from one call to the next: a recurrent policy "
                    "cannot be trained, so make its outputs depend on its frames alone",
                )
        raise _unsteady(network, "chance")
    for rows in (slice(1, None), slice(0, 1)):
        if not _is_close(_outputs(network, frames[rows], actions), outputs[rows]):
            raise _unsteady(network, "the batch")
        for name, weight in network.state_dict().items():
            if not torch.equal(weight, weights_before[name]):  # It keeps running statistics.
                raise _unsteady(network, "the batch")


def _kept_tensors(network: nn.Module) -> dict[str, list[object]]:
    """Return the values in the tensors that the modules hold, apart from weights and statistics."""
    kept: dict[str, list[object]] = {}
    for path, module in network.named_modules():
        if isinstance(module, _UNSTEADY_LAYERS):
            continue
        attributes = {name: value for name, value in vars(module).items() if name != "_parameters"}
        for name, value in (attributes.pop("_buffers") | attributes).items():
            tensors = [leaf for leaf in tree_leaves(value) if type(leaf) is Tensor]
            kept[f"{path}.{name}".lstrip(".")] = [tensor.tolist() for tensor in tensors]
    return kept


def _unsteady(network: nn.Module, cause: str) -> Refused:
    suspects = set()
    for layer in network.modules():
        if isinstance(layer, _UNSTEADY_LAYERS) and layer.training:
            suspects.add(type(layer).__name__)
    if suspects:
        cause += f" ({', '.join(sorted(suspects))})"
    advice = "use LayerNorm or GroupNorm and no dropout, or return the module in eval() mode"
    return _refusal(network, f"has outputs that depend on {cause}: {advice}")


def _takes_channels_last(network: nn.Module, frames: Tensor, outputs: Tensor) -> bool:
    for parameter in network.parameters():
        if parameter.dim() == 4:
            parameter.data = _channels_last(parameter)
    actions = outputs.shape[1] - 1
    try:
        return _is_close(_outputs(network, _channels_last(frames), actions), outputs)
    except Refused:
        return False


def _channels_last(maps: Tensor) -> Tensor:
    """Unlike `contiguous`, a clone also sets the strides of maps that have one channel."""
    return maps.clone(memory_format=torch.channels_last)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Compare each output by itself, so that a masked logit's size excuses no other's error."""
    best_logits = expected[:, :-1].amax(1)  # These are never masked.
    values = expected[:, -1]
    typical_size = float(torch.cat([best_logits, values]).abs().max())
    return torch.allclose(actual, expected, rtol=1e-3, atol=1e-3 * typical_size + 1e-6)
