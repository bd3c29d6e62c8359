"""Finding out whether the fast engine can train an algorithm as it is written.

The fast engine has its own optimisers. It also packs the targets into one float tensor, and lets
several threads each differentiate the loss on some of a minibatch's rows.
"""

from typing import Any

import torch
from torch import Tensor

from ppo_atari.algorithms.base import Algorithm
from ppo_atari.algorithms.screening import made_up_targets
from ppo_atari.engines.fast.hand_written import has_flat_step, is_as_shipped
from ppo_atari.util.text import first_line

_TOLERANCE = 1e-4  # Of the gradient's norm.


def find_obstacle(algorithm: Algorithm[Any], actions: int) -> str | None:
    """Say why only the reference engine can train this algorithm, if that is so."""
    if not has_flat_step(algorithm.optimiser):
        name = type(algorithm.optimiser).__name__
        return f"the optimiser {name} is new or edited, and the fast engine has only those shipped"
    if is_as_shipped(algorithm):
        return None
    return find_obstacle_in_loss(algorithm, actions)


def find_obstacle_in_loss(algorithm: Algorithm[Any], actions: int) -> str | None:
    """Try the loss on a made-up minibatch, whole and in two parts."""
    generator = torch.Generator().manual_seed(0)
    _, rows = made_up_targets(algorithm, actions, generator)
    for name, column in vars(rows).items():
        if column.shape != rows.weight.shape:
            return (
                f"the target column {name!r} has several values for each row, and the fast engine "
                "takes only one"
            )
    outputs = torch.randn(len(rows.weight), actions + 1, generator=generator)
    packed = rows.packed()
    try:
        whole = algorithm.output_gradient(outputs, packed)
        in_parts = _gradient_in_parts(algorithm, outputs, packed)
        # The losses of an epoch are logged from all of its minibatches at once.
        twice = outputs.expand(2, -1, -1)
        rows_twice = rows.map(lambda column: column.expand(2, -1))
        stacked = algorithm.losses(twice[..., :-1], twice[..., -1], rows_twice)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = first_line(error)
        return f"the loss fails on a part of a minibatch, with its targets as floats ({cause})"
    if any(loss.shape != (2,) for loss in stacked):
        return "the loss adds up more than the last dimension: use sum(-1) for the fast engine"
    if not whole.isfinite().all():
        return "the loss is not finite on made-up outputs, so it cannot be tried in parts"
    if (in_parts - whole).norm() > _TOLERANCE * whole.norm():
        return "the loss is not a sum over its rows, so threads cannot share a minibatch"
    return None


def _gradient_in_parts(algorithm: Algorithm[Any], outputs: Tensor, packed: Tensor) -> Tensor:
    groups = len(outputs) // algorithm.inseparable_rows
    part_rows = (groups + 1) // 2 * algorithm.inseparable_rows
    parts = zip(outputs.split(part_rows), packed.split(part_rows), strict=True)
    gradients = [algorithm.output_gradient(*part) for part in parts]
    return torch.cat(gradients)
