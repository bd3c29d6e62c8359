"""A network and an algorithm that the product has never seen, added as the manual says."""

import math
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

import ppo_atari
import scenarios
from ppo_atari.algorithms import ALGORITHMS
from ppo_atari.algorithms.base import Algorithm, Losses, Targets, log_prob
from ppo_atari.algorithms.optimisers import Adam
from ppo_atari.engines.fast import tuned_cnn_learner
from ppo_atari.networks import NETWORKS
from ppo_atari.networks.models import heads_in_float32
from ppo_atari.training.storage.checkpoint import load_checkpoint
from scenarios import TOY
from support import flat, relative_error
from toys import cues


class Perceptron(nn.Module):
    def __init__(self, frame_shape, actions):
        super().__init__()
        self.trunk = nn.Linear(math.prod(frame_shape), 16)
        self.policy, self.value = nn.Linear(16, actions), nn.Linear(16, 1)

    def forward(self, frames):
        return heads_in_float32(self.policy, self.value, self.trunk(frames.flatten(1)).relu())


@dataclass(frozen=True)
class Rewards(Targets):
    reward: torch.Tensor


class Reinforce(Algorithm):
    """One step on whole unrolls, with a loss that needs pairs of rows together."""

    targets_type, optimiser, inseparable_rows = Rewards, Adam(epsilon=1e-5), 2

    def minibatches(self, generator):
        by_env = np.arange(self.config.batch_size).reshape(self.config.num_steps, -1).T
        return by_env.reshape(1, self.config.num_minibatches, -1).copy()

    def targets(self, trajectory):
        return Rewards(trajectory.actions, trajectory.mask.float(), trajectory.rewards).map(
            torch.flatten
        )

    def normalised(self, rows, sum_over_ranks):
        return rows

    def losses(self, logits, value, rows):
        baseline = value.detach().unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        gain = log_prob(logits, rows.action) * (rows.reward - baseline)
        parts = [(part * rows.weight).sum(-1) for part in (-gain, (value - rows.reward).square())]
        return Losses(*parts, *[torch.zeros_like(parts[0])] * 4)

    def statistics(self, batch, sum_over_ranks):
        return {"mean_reward": batch.reward.mean()}

    def check_targets(self, logits, value, places, generator):
        return Rewards(logits.argmin(1), torch.ones_like(value), value + 1)


@pytest.mark.parametrize(
    ("listing", "entry", "stored"),
    [
        (NETWORKS, {"nature": lambda _: Perceptron}, "second_moments"),
        (ALGORITHMS, {"ppo": Reinforce}, "first_moments"),
    ],
    ids=["network", "algorithm"],
)
def test_both_engines_train_check_and_store_it(monkeypatch, listing, entry, stored):
    monkeypatch.setattr(tuned_cnn_learner, "ROWS_PER_THREAD", 5)
    flags = TOY | {"self_check": True, "checkpoint_every": 1, "cpus": 3, "num_steps": 14}
    with patch.dict(listing, entry):
        fast, reference = (
            scenarios.train(flags | {"engine": engine}, toys=2) for engine in ("fast", "reference")
        )
        checkpoint = load_checkpoint(fast.result.output_dir / "checkpoint.pt")
        assert (
            len(ppo_atari.evaluate(fast.result.output_dir, episodes=2, envs=cues(2)).returns) == 2
        )
    assert (fast.result.config["engine"], fast.result.self_check["passed"]) == ("fast", True)
    assert fast.iterations[-1].losses == pytest.approx(
        reference.iterations[-1].losses, rel=0.01, abs=1e-4
    )
    assert (
        relative_error(
            flat(checkpoint.engine.tensors[stored]), flat(reference.state.tensors[stored])
        )
        < 0.01
    )
