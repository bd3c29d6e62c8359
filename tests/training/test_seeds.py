import numpy as np
import pytest

from ppo_atari.training.loop import Seeds


def test_action_noise_samples_the_policy():
    probabilities = np.array([0.7, 0.2, 0.1])
    actions = (np.log(probabilities) + Seeds(1, 100).action_noise(1, 200, 3)).argmax(-1)
    assert np.bincount(actions.ravel()) / actions.size == pytest.approx(probabilities, abs=0.01)


def test_seeds_ranks_and_restarts_share_no_env_stream():
    pools = [Seeds(s, 128, rank).games(n) for s in (1, 2, 3) for rank in range(8) for n in (0, 1)]
    assert len({seed for pool in pools for seed in pool}) == 128 * len(pools)
