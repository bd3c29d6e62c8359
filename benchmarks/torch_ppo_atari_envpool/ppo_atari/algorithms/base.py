"""What an engine needs of a learning algorithm, whichever it is.

A sample is a row of the rollout, numbered by step and then by env. The last observations follow as
one more step. The last dimension of a tensor holds a minibatch's rows, and any before it hold
further minibatches.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from ppo_atari.algorithms.optimisers import Optimiser
from ppo_atari.config import ResolvedConfig, RunConfig
from ppo_atari.definitions.patches import remember_definitions

# One rollout, as a value that an actor fills and a learner reads.


class Trajectory(NamedTuple):
    """Each tensor is by step and env. The frames stay in the engine."""

    logits: Tensor
    values: Tensor
    """One step more than the rest, for the last observation."""
    actions: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    mask: Tensor
    """False where the step only reset its env."""


PADDING = -1  # In place of a sample, in a minibatch that is shorter than the others.

SumOverRanks = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Targets:
    """What a loss needs to know of each row, beside its frames. An algorithm adds its columns."""

    action: Tensor
    weight: Tensor
    """The row's share of its minibatch's loss: 0 if the row is masked."""

    def columns(self) -> list[Tensor]:
        return list(vars(self).values())

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*map(function, self.columns()))

    def to(self, device: torch.device) -> Self:
        return self.map(lambda column: column.to(device))

    def select(self, samples: Tensor) -> Self:
        rows = self.map(lambda column: column[samples])
        return replace(rows, weight=rows.weight * (samples != PADDING))

    def packed(self) -> Tensor:
        """As the columns of one float tensor, which is cheap to slice and to copy."""
        return torch.stack([column.float() for column in self.columns()], dim=-1)

    @classmethod
    def unpacked(cls, packed: Tensor) -> Self:
        action, *others = packed.unbind(-1)
        return cls(action.long(), *others)


class Losses(NamedTuple):
    policy_loss: Tensor
    value_loss: Tensor
    entropy: Tensor
    approx_kl: Tensor
    old_approx_kl: Tensor
    clip_fraction: Tensor

    def total(self, config: RunConfig) -> Tensor:
        return self.policy_loss - config.ent_coef * self.entropy + config.vf_coef * self.value_loss


TargetsT = TypeVar("TargetsT", bound=Targets)


class Algorithm(ABC, Generic[TargetsT]):
    """It has no state: each method is a pure function of the flags and its arguments."""

    targets_type: type[TargetsT]
    optimiser: Optimiser
    inseparable_rows = 1
    """A minibatch is split among threads only at multiples of this, such as a whole unroll."""

    def __init__(self, config: ResolvedConfig) -> None:
        self.config = config
        self.batch_rows, self.minibatch_rows = config.batch_size, config.minibatch_size

    def learning_rate(self, iteration: int) -> float:
        """Return the learning rate of an iteration. Iterations count from 1."""
        config = self.config
        if not config.anneal_lr:
            return config.learning_rate
        fraction_left = 1 - (iteration - 1) / config.num_iterations
        return config.learning_rate * fraction_left

    @abstractmethod
    def minibatches(self, generator: Generator) -> NDArray[np.int64]:
        """The samples of an update, by epoch, minibatch and row."""

    @abstractmethod
    def targets(self, trajectory: Trajectory) -> TargetsT:
        """For every sample, with a weight of 1, or of 0 if it is masked."""

    @abstractmethod
    def normalised(self, rows: TargetsT, sum_over_ranks: SumOverRanks) -> TargetsT:
        """With all that depends on the whole minibatch done, so that the rows' losses add up."""

    @abstractmethod
    def losses(self, logits: Tensor, value: Tensor, rows: TargetsT) -> Losses:
        """These normalised rows' part of each loss."""

    @abstractmethod
    def statistics(self, batch: TargetsT, sum_over_ranks: SumOverRanks) -> dict[str, Tensor]:
        """Return figures of the whole rollout, which are logged and plotted beside the losses."""

    @abstractmethod
    def check_targets(
        self, logits: Tensor, value: Tensor, places: Tensor, generator: Generator
    ) -> TargetsT:
        """Made-up targets for the self-check, far from every kink of the loss.

        The rows are at these places of a minibatch, and their loss must depend on no other row.
        """

    def objective(self, losses: Losses, rows: TargetsT) -> Tensor:
        """What the optimiser minimises."""
        return losses.total(self.config)

    def output_gradient(self, outputs: Tensor, packed: Tensor) -> Tensor:
        """That of the objective, for rows of logits with the value as a last column."""
        with torch.enable_grad():
            outputs = outputs.detach().requires_grad_()
            rows = self.targets_type.unpacked(packed)
            loss = self.objective(self.losses(outputs[:, :-1], outputs[:, -1], rows), rows)
        return torch.autograd.grad(loss, outputs)[0]


def log_prob(logits: Tensor, action: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, action.unsqueeze(-1)).squeeze(-1)


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def explained_variance(
    returns: Tensor, values: Tensor, weight: Tensor, sum_over_ranks: SumOverRanks
) -> Tensor:
    """The share of the returns' variance that the values foresaw: 0 if the returns don't vary."""
    series = torch.stack([returns, returns - values, torch.ones_like(weight)])
    sums, squares = sum_over_ranks((torch.stack([series, series.square()]) * weight).sum(-1))
    spread, unexplained, _ = squares - sums.square() / sums[2].clamp(min=1)
    return torch.where(spread > 1e-8, 1 - unexplained / spread, 0)


remember_definitions(__name__)
