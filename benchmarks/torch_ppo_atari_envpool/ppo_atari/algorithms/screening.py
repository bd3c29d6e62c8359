"""Trying an algorithm on a made-up rollout, so that one which cannot train is refused by name."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_atari.algorithms.base import Algorithm, Losses, Targets, Trajectory
from ppo_atari.errors import Refused


def refuse_malformed_results(algorithm: Algorithm[Any], actions: int) -> None:
    """Refuse an algorithm whose losses or statistics are not each one number in a tensor."""
    generator = torch.Generator().manual_seed(0)
    batch, rows = made_up_targets(algorithm, actions, generator)
    outputs = torch.randn(len(rows.weight), actions + 1, generator=generator)
    name = type(algorithm).__name__
    losses = algorithm.losses(outputs[:, :-1], outputs[:, -1], rows)
    if not isinstance(losses, Losses):
        raise Refused(f"{name}.losses gave a {type(losses).__name__}: make it return Losses")
    statistics = algorithm.statistics(batch, lambda tensor: tensor)
    for method, figures in (("losses", losses._asdict()), ("statistics", statistics)):
        for key, figure in figures.items():
            if not (isinstance(figure, Tensor) and figure.dim() == 0):
                raise Refused(
                    f"{name}.{method} must give {key!r} as a tensor of one number: add up its "
                    "rows with sum(-1), and do not call item()"
                )


def made_up_targets(
    algorithm: Algorithm[Any], actions: int, generator: torch.Generator
) -> tuple[Targets, Targets]:
    """Return the targets of a random rollout, and the normalised ones of its first minibatch."""
    steps = algorithm.config.num_steps
    envs = algorithm.config.num_envs
    never = torch.zeros(steps, envs, dtype=torch.bool)
    trajectory = Trajectory(
        logits=torch.randn(steps, envs, actions, generator=generator),
        values=torch.randn(steps + 1, envs, generator=generator),
        actions=torch.randint(actions, (steps, envs), generator=generator),
        rewards=torch.randn(steps, envs, generator=generator),
        terminated=never,
        truncated=never,
        mask=~never,
    )
    batch = algorithm.targets(trajectory)
    samples = algorithm.minibatches(np.random.default_rng(0))[0, 0]
    rows = batch.select(torch.from_numpy(samples))
    return batch, algorithm.normalised(rows, sum_over_ranks=lambda tensor: tensor)
