import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppo_atari.algorithms import ppo
from ppo_atari.algorithms.base import PADDING, explained_variance, log_prob
from ppo_atari.algorithms.ppo import Ppo, PpoTargets
from ppo_atari.config import Config
from ppo_atari.engines.fast.hand_written import ppo_output_gradient
from toys import Steady, cues, vector

NUMBERS = st.floats(-10, 10)
STEPS = st.tuples(NUMBERS, NUMBERS, st.sampled_from(["goes on", "goes on", "ends", "is cut"]))


def ppo_with(**flags):
    return Ppo(Config(**flags).resolved(1, accelerated=False, world_size=1))


def alone(tensor):
    return tensor


def episode_by_episode(steps, last_value, gamma, lambda_):
    """Each advantage as the discounted sum of the errors up to its episode's end."""
    values = [value for _, value, _ in steps] + [last_value]
    errors = [
        reward + (0 if fate == "ends" else gamma * values[t + 1]) - value
        for t, (reward, value, fate) in enumerate(steps)
    ]
    lasts = [t for t, step in enumerate(steps) if step[2] != "goes on"] + [len(steps) - 1]
    return [
        sum((gamma * lambda_) ** (u - t) * errors[u] for u in range(t, last + 1))
        for t in range(len(steps))
        for last in [min(last for last in lasts if last >= t)]
    ]


@given(st.lists(STEPS, min_size=1, max_size=20), NUMBERS, st.floats(0, 1), st.floats(0, 1))
def test_advantages_for_any_pattern_of_ends_and_time_limits(steps, last_value, gamma, lambda_):
    rewards, values, fates = zip(*steps, strict=True)
    found = ppo.advantages(
        torch.tensor(rewards),
        torch.tensor([*values, last_value]),
        torch.tensor([fate == "ends" for fate in fates]),
        torch.tensor([fate == "is cut" for fate in fates]),
        Config(gamma=gamma, gae_lambda=lambda_).with_defaults(),
    )
    expected = episode_by_episode(steps, last_value, gamma, lambda_)
    assert found.tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("num_steps", [1, 4])
def test_a_time_limit_keeps_the_final_value_and_a_real_end_drops_it(trainee, engine, num_steps):
    envs = vector(Steady(1, ends_by_time_limit=True), Steady(1))
    made = trainee(envs, engine=engine, num_steps=num_steps)
    state = made.engine.state()
    state.weights["value.weight"].zero_()
    state.weights["value.bias"].fill_(10)
    made.engine.load(state)
    made.collect()
    assert made.batch().returns[:2].tolist() == pytest.approx([10.9, 1])


@pytest.mark.parametrize("length", [3, 8], ids=["inside a rollout", "at a rollout's last step"])
def test_the_step_after_a_done_teaches_nothing(trainee, engine, length):
    def learn(change):
        made = trainee(vector(Steady(length), Steady(100)), engine=engine, num_minibatches=1)
        made.collect(1)
        made.collect(2)
        batch = made.batch()
        dead = batch.weight == 0
        resets = [step - 8 for step in range(8, 16) if step % (length + 1) == length]
        assert dead.nonzero().flatten().tolist() == [2 * step for step in resets]
        changed = replace(
            batch,
            action=batch.action.where(~dead, (batch.action + change) % 2),
            old_log_prob=batch.old_log_prob - 200 * change * dead,
            advantage=batch.advantage + 50 * change * dead,
            returns=batch.returns + 50 * change * dead,
        )
        made.engine.algorithm.targets = lambda _: changed
        return made.update(2), made.flat("first_moments")

    (losses, gradient), (other_losses, other_gradient) = learn(0), learn(1)
    assert losses == other_losses
    assert torch.equal(gradient, other_gradient)


def test_advantages_are_standardised_over_unmasked_rows():
    zeros = torch.zeros(4)
    rows = PpoTargets(
        zeros, torch.tensor([1.0, 1, 0, 1]), *[zeros] * 3, torch.tensor([1.0, 2, 99, 3])
    )
    normalised = ppo_with().normalised(rows, alone)
    assert normalised.advantage.tolist() == pytest.approx([-1, 0, 0, 1])
    assert normalised.weight.tolist() == pytest.approx([1 / 3, 1 / 3, 0, 1 / 3])


def test_losses_of_a_row_worked_out_by_hand():
    # The ratio is 0.5 / 0.25 = 2, and the value moved from 0 to 1 towards a return of 3.
    row = PpoTargets(*(torch.tensor([x]) for x in (0, 1.0, math.log(0.25), 0.0, 3.0, 2.0)))
    losses = ppo_with().losses(torch.zeros(1, 2), torch.ones(1), row)
    expected = [-2.2, 2.9**2 / 2, math.log(2), 1 - math.log(2), -math.log(2), 1]
    assert list(map(float, losses)) == pytest.approx(expected)


@given(st.integers(0, 1000), st.booleans())
def test_the_written_out_loss_gradient_is_autograds(seed, clip_vloss):
    torch.manual_seed(seed)
    algorithm, outputs = ppo_with(clip_vloss=clip_vloss), torch.randn(32, 7)
    logits, value, action = outputs[:, :-1], outputs[:, -1], torch.randint(6, (32,))
    near = [x + 0.15 * torch.randn(32) for x in (log_prob(logits, action), value)]
    packed = PpoTargets(action, torch.rand(32), *near, *torch.randn(2, 32)).packed()
    by_autograd = algorithm.output_gradient(outputs, packed)
    torch.testing.assert_close(ppo_output_gradient(algorithm.config, outputs, packed), by_autograd)


def test_minibatches_of_one_unmasked_row_or_none_give_finite_losses(trainee, engine):
    made = trainee(vector(Steady(1), Steady(1)), engine=engine, num_minibatches=16)
    assert np.isfinite(list(made.iterate().values())).all()
    assert made.batch().weight.sum() == 8


def test_a_batch_that_does_not_divide_uses_every_sample_once(trainee, engine):
    made = trainee(vector(Steady(100)), engine=engine, num_steps=7, num_minibatches=3)
    made.collect()
    errors = made.batch().advantage.square() / 2
    (minibatches,) = made.minibatches()
    assert sorted(minibatches.flat) == [PADDING, PADDING, *range(7)]
    expected = np.mean([errors[samples[samples != PADDING]].mean() for samples in minibatches])
    assert made.update(learning_rate=0)["value_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("returns", "values", "expected"),
    [
        ([1, 2, 3], [1, 2, 3], 1),
        ([1, 2, 3], [6, 7, 8], 1),
        ([1, 2, 3], [0, 0, 0], 0),
        ([1, 2, 3], [1.5, 2, 2.5], 0.75),
        ([1, 2, 3], [3, 2, 1], -3),
        ([2, 2, 2], [1, 2, 3], 0),
    ],
    ids=["exact", "shifted", "constant", "halved", "reversed", "returns that do not vary"],
)
def test_explained_variance_leaves_out_masked_rows(returns, values, expected):
    columns = [*returns, 50.0], [*values, -9.0], [1.0, 1, 1, 0]
    assert explained_variance(*map(torch.tensor, columns), alone) == pytest.approx(
        expected, abs=1e-5
    )


def test_an_update_reports_the_explained_variance_of_its_rollout(trainee, engine):
    made = trainee(cues(4), engine=engine)
    made.collect()
    batch = made.batch()
    returns, values = (column[batch.weight > 0] for column in (batch.returns, batch.old_value))
    expected = 1 - (returns - values).var() / returns.var()
    assert made.update()["explained_variance"] == pytest.approx(float(expected), abs=1e-4)
