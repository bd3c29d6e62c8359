"""IMPALA's actor-critic with V-trace (Espeholt et al. 2018).

An unroll is one env's steps in a rollout. Its last observation follows as a row without weight,
since V-trace needs the learner's present value of that too.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ppo_atari.algorithms.base import (
    PADDING,
    Algorithm,
    Losses,
    SumOverRanks,
    Targets,
    Trajectory,
    entropy,
    explained_variance,
    log_prob,
)
from ppo_atari.algorithms.optimisers import RmsProp
from ppo_atari.config import ResolvedConfig
from ppo_atari.definitions.patches import remember_definitions

_ROUNDING = 0.01  # A log-ratio below this is not logged as clipped.
_LARGEST_LOG_RATIO = 20.0  # So that a logged figure cannot overflow, and fail the run.


@dataclass(frozen=True)
class ImpalaTargets(Targets):
    old_log_prob: Tensor
    old_value: Tensor
    reward: Tensor
    discount: Tensor
    """Gamma, or 0 after a real end."""
    continues: Tensor
    """0 after a real end or a time limit."""
    scale: Tensor
    """It turns the minibatch's mean loss into the ranks' average sum."""


class VTrace(NamedTuple):
    targets: Tensor
    advantages: Tensor


class Impala(Algorithm[ImpalaTargets]):
    targets_type = ImpalaTargets
    optimiser = RmsProp(decay=0.99, epsilon=0.01)

    def __init__(self, config: ResolvedConfig) -> None:
        super().__init__(config)
        self.inseparable_rows = config.num_steps + 1
        self.batch_rows = config.num_envs * self.inseparable_rows
        self.minibatch_rows = config.minibatch_size // config.num_steps * self.inseparable_rows

    def minibatches(self, generator: Generator) -> NDArray[np.int64]:
        """The envs are dealt out like cards, in the same order each time."""
        config, length = self.config, self.inseparable_rows
        dealt = np.full((self.minibatch_rows // length * config.num_minibatches, length), PADDING)
        dealt[: config.num_envs] = np.arange(self.batch_rows).reshape(length, -1).T
        epoch = dealt.reshape(-1, config.num_minibatches, length).transpose(1, 0, 2)
        return np.tile(epoch.reshape(config.num_minibatches, -1), (config.update_epochs, 1, 1))

    def targets(self, trajectory: Trajectory) -> ImpalaTargets:
        def with_last_row(column: Tensor) -> Tensor:
            return torch.cat([column, torch.zeros_like(column[:1])])

        return ImpalaTargets(
            action=with_last_row(trajectory.actions),
            weight=with_last_row(trajectory.mask.float()),
            old_log_prob=with_last_row(log_prob(trajectory.logits, trajectory.actions)),
            old_value=trajectory.values,
            reward=with_last_row(trajectory.rewards),
            discount=with_last_row(self.config.gamma * ~trajectory.terminated),
            continues=with_last_row((~(trajectory.terminated | trajectory.truncated)).float()),
            scale=torch.ones_like(trajectory.values),
        ).map(torch.flatten)

    def normalised(self, rows: ImpalaTargets, sum_over_ranks: SumOverRanks) -> ImpalaTargets:
        """The weights become shares of a mean, so that the logged losses compare with PPO's."""
        own_count = rows.weight.sum(-1, keepdim=True)
        count, ranks = sum_over_ranks(torch.stack([own_count, torch.ones_like(own_count)]))
        return replace(
            rows,
            weight=rows.weight / count.clamp(min=1),
            scale=(count / ranks).expand_as(rows.weight),
        )

    def losses(self, logits: Tensor, value: Tensor, rows: ImpalaTargets) -> Losses:
        new_log_prob = log_prob(logits, rows.action)
        log_ratio = (new_log_prob.detach() - rows.old_log_prob).where(rows.weight > 0, 0)

        def by_unroll(column: Tensor) -> Tensor:
            return column.unflatten(-1, (-1, self.inseparable_rows))

        found = v_trace(
            by_unroll(log_ratio),
            by_unroll(value.detach()),
            rows.map(by_unroll),
            self.config.gae_lambda,
        )
        targets, advantages = (column.flatten(-2) for column in found)

        def mean(per_row: Tensor) -> Tensor:
            return (per_row * rows.weight).sum(-1)

        return Losses(
            policy_loss=mean(-advantages * new_log_prob),
            value_loss=mean((value - targets).square() / 2),
            entropy=mean(entropy(logits)),
            approx_kl=mean(log_ratio.clamp(max=_LARGEST_LOG_RATIO).expm1() - log_ratio),
            old_approx_kl=mean(-log_ratio),
            clip_fraction=mean(log_ratio > _ROUNDING),
        )

    def objective(self, losses: Losses, rows: ImpalaTargets) -> Tensor:
        """The paper's step sizes are for losses that are summed over the batch."""
        return losses.total(self.config) * rows.scale[0]

    def statistics(self, batch: ImpalaTargets, sum_over_ranks: SumOverRanks) -> dict[str, Tensor]:
        """With the actor's own values and policy."""
        rows = batch.map(lambda column: column.view(self.inseparable_rows, -1).T)
        on_policy = torch.zeros_like(rows.weight)
        returns = v_trace(on_policy, rows.old_value, rows, self.config.gae_lambda).targets
        found = explained_variance(
            returns.T.flatten(), batch.old_value, batch.weight, sum_over_ranks
        )
        return {"explained_variance": found}

    def check_targets(
        self, logits: Tensor, value: Tensor, places: Tensor, generator: Generator
    ) -> ImpalaTargets:
        """Ratios on both sides of the clip, and rewards that make each advantage about 1 or -1.

        With larger ones a few rows would be most of the gradient, and their rounding with it.
        """
        rows = torch.arange(len(value))
        action = torch.from_numpy(generator.integers(logits.shape[1], size=len(rows)))
        has_next = (_later(places, 1) == places + 1) & ((places + 1) % self.inseparable_rows > 0)
        continues, log_ratio = rows % 7 != 5, torch.where(rows % 3 == 0, 0.5, -0.5)
        advantage = torch.where(rows % 5 == 1, -1.0, 1.0) * has_next
        ahead = self.config.gamma * continues * _later(value + advantage, 1)
        return ImpalaTargets(
            action=action,
            weight=has_next.float(),
            old_log_prob=log_prob(logits, action) - log_ratio,
            old_value=value,
            reward=advantage / log_ratio.clamp(max=0).exp() + value - ahead,
            discount=self.config.gamma * continues,
            continues=continues.float(),
            scale=torch.ones_like(value),
        )


def v_trace(log_ratio: Tensor, values: Tensor, rows: ImpalaTargets, trace_decay: float) -> VTrace:
    """Section 4 of the paper, with both clips at 1. The last dimension holds an unroll.

    `log_ratio` is the learner's log-probability less the actor's. After a time limit the next value
    is that of the final observation, so it is kept, but no later correction comes through.
    """
    rho = log_ratio.clamp(max=0).exp() * (rows.weight > 0)
    errors = rows.reward + rows.discount * _later(values, 1) - values
    carried = rows.discount * rows.continues
    corrections = _discounted_sums(rho * errors, carried * trace_decay * rho)
    return VTrace(values + corrections, rho * (errors + carried * _later(corrections, 1)))


def _discounted_sums(terms: Tensor, factors: Tensor) -> Tensor:
    """Return x, where x[t] = terms[t] + factors[t] x[t + 1].

    This is a parallel scan (Hillis and Steele 1986). Each pass doubles the steps that a sum covers,
    so 20 steps take 5 passes, where a loop over time would launch 20 kernels.
    """
    covered = 1
    while covered < terms.shape[-1]:
        terms = torch.addcmul(terms, factors, _later(terms, covered))
        factors = factors * _later(factors, covered)
        covered *= 2
    return terms


def _later(column: Tensor, steps: int) -> Tensor:
    """Each row's value from so many steps on, or 0 past the end."""
    return functional.pad(column[..., steps:], (0, steps))


remember_definitions(__name__)
