"""Proximal policy optimisation (Schulman et al. 2017)."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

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
from ppo_atari.algorithms.optimisers import Adam
from ppo_atari.config import RunConfig
from ppo_atari.definitions.patches import remember_definitions

_WIDE_CLIP = 0.3


@dataclass(frozen=True)
class PpoTargets(Targets):
    old_log_prob: Tensor
    old_value: Tensor
    returns: Tensor
    advantage: Tensor


class Ppo(Algorithm[PpoTargets]):
    targets_type = PpoTargets
    optimiser = Adam(epsilon=1e-5)

    def minibatches(self, generator: Generator) -> NDArray[np.int64]:
        """Each epoch shuffles the samples, and deals them out like cards."""
        config = self.config
        dealt = np.full(
            (config.update_epochs, config.minibatch_size, config.num_minibatches), PADDING
        )
        for epoch in dealt:
            epoch.flat[: config.batch_size] = generator.permutation(config.batch_size)
        return np.ascontiguousarray(dealt.transpose(0, 2, 1))

    def targets(self, trajectory: Trajectory) -> PpoTargets:
        ends = trajectory.terminated, trajectory.truncated
        advantage = advantages(trajectory.rewards, trajectory.values, *ends, self.config)
        return PpoTargets(
            action=trajectory.actions,
            weight=trajectory.mask.float(),
            old_log_prob=log_prob(trajectory.logits, trajectory.actions),
            old_value=trajectory.values[:-1],
            returns=trajectory.values[:-1] + advantage,
            advantage=advantage,
        ).map(torch.flatten)

    def normalised(self, rows: PpoTargets, sum_over_ranks: SumOverRanks) -> PpoTargets:
        """The weights become shares of a mean, and the advantages are standardised."""
        mask = rows.weight > 0
        advantage = rows.advantage.where(mask, 0)
        count, total = sum_over_ranks(torch.stack([rows.weight, advantage]).sum(-1, keepdim=True))
        if self.config.norm_adv:
            centred = (advantage - total / count.clamp(min=1)).where(mask, 0)
            squares = sum_over_ranks(centred.square().sum(-1, keepdim=True))
            advantage = centred / ((squares / (count - 1).clamp(min=1)).sqrt() + 1e-8)
        return replace(
            rows,
            old_log_prob=rows.old_log_prob.where(mask, 0),  # Or its ratio could overflow: 0 x inf.
            advantage=advantage,
            weight=rows.weight / count.clamp(min=1),
        )

    def losses(self, logits: Tensor, value: Tensor, rows: PpoTargets) -> Losses:
        """`gain` is the paper's clipped surrogate objective."""
        clip = self.config.clip_coef
        log_ratio = log_prob(logits, rows.action) - rows.old_log_prob
        ratio = log_ratio.exp()
        clipped_ratio = ratio.clamp(1 - clip, 1 + clip)
        gain = torch.minimum(rows.advantage * ratio, rows.advantage * clipped_ratio)

        squared_error = (value - rows.returns).square()
        if self.config.clip_vloss:
            clipped_value = rows.old_value + (value - rows.old_value).clamp(-clip, clip)
            squared_error = torch.maximum(squared_error, (clipped_value - rows.returns).square())

        def mean(per_row: Tensor) -> Tensor:
            return (per_row * rows.weight).sum(-1)

        return Losses(
            policy_loss=mean(-gain),
            value_loss=mean(squared_error / 2),
            entropy=mean(entropy(logits)),
            approx_kl=mean(ratio - 1 - log_ratio),
            old_approx_kl=mean(-log_ratio),
            clip_fraction=mean((ratio - 1).abs() > clip),
        )

    def statistics(self, batch: PpoTargets, sum_over_ranks: SumOverRanks) -> dict[str, Tensor]:
        found = explained_variance(batch.returns, batch.old_value, batch.weight, sum_over_ranks)
        return {"explained_variance": found}

    def check_targets(
        self, logits: Tensor, value: Tensor, places: Tensor, generator: Generator
    ) -> PpoTargets:
        """Rows on both sides of the clips, and so far from them that rounding takes none across."""
        rows = torch.arange(len(value))
        action = torch.from_numpy(generator.integers(logits.shape[1], size=len(rows)))
        advantage = torch.where(rows % 2 == 0, 1.0, -1.0)
        value_error = torch.where(rows % 4 < 2, 1.0, -1.0)
        clipped = rows % 5 == 4
        ratio, value_change = torch.ones_like(value), torch.zeros_like(value)
        if (clip := self.config.clip_coef) < _WIDE_CLIP:  # Inside a wide clip there is room enough.
            ratio = torch.where((advantage > 0) == clipped, (1 + clip) * 1.5, (1 - clip) / 1.5)
            value_change = (clip + 0.5) * value_error.where(~clipped, -value_error)
        return PpoTargets(
            action=action,
            weight=torch.ones_like(value),
            old_log_prob=log_prob(logits, action) - ratio.log(),
            old_value=value - value_change,
            returns=value - value_error,
            advantage=advantage,
        )


def advantages(
    rewards: Tensor, values: Tensor, terminated: Tensor, truncated: Tensor, config: RunConfig
) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2015), by step and env.

    `values` has one more step than the rest. After a time limit the next value is that of the
    final observation, so it is kept. After a real end it is dropped. Neither lets a later
    advantage through.
    """
    errors = rewards + config.gamma * values[1:] * ~terminated - values[:-1]
    carried = config.gamma * config.gae_lambda * ~(terminated | truncated)
    estimates = [errors[-1]]
    for error, carry in zip(errors.unbind()[-2::-1], carried.unbind()[-2::-1], strict=True):
        estimates.append(torch.addcmul(error, carry, estimates[-1]))
    return torch.stack(estimates[::-1])


remember_definitions(__name__)
