import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ppo_atari
import scenarios
from ppo_atari import Config
from ppo_atari.algorithms.base import PADDING, Trajectory
from ppo_atari.algorithms.impala import Impala, v_trace
from scenarios import TOY
from support import flat, relative_error, words
from toys import Delayed, cues, vector

pytestmark = pytest.mark.toy_atari

GAMMA = 0.9


def impala(envs=1, **flags):
    config = Config(algorithm="impala", num_envs=envs, gamma=GAMMA, **flags)
    return Impala(config.resolved(1, accelerated=False, world_size=1))


def one_unroll(rewards, values, ends, seed=0):
    """`ends` has a letter for each step: T for a real end, L for a time limit."""
    terminated, truncated = (torch.tensor([[end == kind] for end in ends]) for kind in "TL")
    mask = torch.cat([torch.tensor([[True]]), ~(terminated | truncated)[:-1]])
    logits = torch.randn(len(ends), 1, 3, generator=torch.Generator().manual_seed(seed))
    columns = (torch.tensor(column, dtype=torch.float32)[:, None] for column in (values, rewards))
    values, rewards = columns
    actions = torch.zeros_like(mask, dtype=torch.int64)
    return Trajectory(logits, values, actions, rewards, terminated, truncated, mask)


def traced(rewards, values, ends, ratios, decay=1.0):
    rows = impala(num_steps=len(ends)).targets(one_unroll(rewards, values, ends))
    found = v_trace(torch.tensor([*ratios, 1.0]).log(), rows.old_value, rows, decay)
    return [column[:-1].tolist() for column in found]


def by_definition(rewards, values, ends, ratios, decay):
    """Equation 1 of the paper, as a plain sum up to the episode's end."""

    def next_value(t):
        return 0 if ends[t] == "T" else values[t + 1]

    def target(start):
        total = values[start]
        for t in range(start, len(ends)):
            trace = math.prod(decay * min(1, ratio) for ratio in ratios[start:t])
            delta = min(1, ratios[t]) * (rewards[t] + GAMMA * next_value(t) - values[t])
            total += GAMMA ** (t - start) * trace * delta
            if ends[t] != ".":
                break
        return total

    def advantage(t):
        ahead = target(t + 1) if ends[t] == "." else next_value(t)
        return min(1, ratios[t]) * (rewards[t] + GAMMA * ahead - values[t])

    return [[function(t) for t in range(len(ends))] for function in (target, advantage)]


def random_unroll(seed, steps):
    generator = np.random.default_rng(seed)
    return (
        generator.normal(size=steps).tolist(),
        generator.normal(size=steps + 1).tolist(),
        np.exp(generator.normal(size=steps)).tolist(),
    )


@settings(max_examples=60)
@given(
    st.from_regex(r"(\.|[TL]\.){0,16}[.TL]", fullmatch=True),
    st.integers(0, 99),
    st.sampled_from([0, 0.7, 1]),
)
def test_v_trace_is_its_definition(ends, seed, decay):
    rewards, values, ratios = random_unroll(seed, len(ends))
    live = [t for t in range(len(ends)) if t == 0 or ends[t - 1] == "."]
    arguments = rewards, values, ends, ratios, decay
    for ours, plain in zip(traced(*arguments), by_definition(*arguments), strict=True):
        assert [ours[t] for t in live] == pytest.approx([plain[t] for t in live], abs=1e-4)


def test_on_policy_it_is_the_n_step_return():
    rewards, values, _ = random_unroll(0, 20)
    returns = [
        sum(GAMMA**k * reward for k, reward in enumerate([*rewards[t:], values[-1]]))
        for t in range(20)
    ]
    assert traced(rewards, values, "." * 20, [1] * 20)[0] == pytest.approx(returns, abs=1e-5)


@pytest.mark.parametrize(("end", "target"), [("L", 1 + GAMMA * 10), ("T", 1)])
def test_a_time_limit_keeps_the_final_value_and_a_real_end_does_not(end, target):
    targets, advantages = traced([1, 0, 99], [2, 10, 5, 77], end + "..", [1] * 3)
    assert (targets[0], advantages[0]) == pytest.approx((target, target - 2))


@pytest.mark.toy_atari(False)
def test_it_agrees_with_torchrl_where_no_time_limit_is_inside():
    from torchrl.objectives.value.functional import vtrace_advantage_estimate

    ends = "...T......T."
    rewards, values, ratios = random_unroll(1, len(ends))
    log_ratio, now, then, reward = (
        torch.tensor(x)[:, None]
        for x in (np.log(ratios).tolist(), values[:-1], values[1:], rewards)
    )
    done = torch.tensor([[end == "T"] for end in ends])
    advantages, targets = vtrace_advantage_estimate(
        GAMMA, log_ratio, torch.zeros_like(log_ratio), now, then, reward, done, done
    )
    live = [t for t in range(len(ends)) if ends[t - 1] != "T"]
    for ours, theirs in zip(
        traced(rewards, values, ends, ratios), (targets, advantages), strict=True
    ):
        assert [ours[t] for t in live] == pytest.approx(theirs[live, 0].tolist(), abs=1e-5)


def gradient_for(trajectory, outputs, ranks=1):
    algorithm = impala(num_steps=len(trajectory.mask))
    rows = algorithm.normalised(algorithm.targets(trajectory), lambda own: own * ranks)
    return algorithm.output_gradient(outputs, rows.packed())


def test_the_loss_is_the_papers_sum_on_the_learners_values_and_ranks_average_it():
    rewards, stale_values, _ = random_unroll(2, 5)
    trajectory = one_unroll(rewards, stale_values, ends := "..L..")
    outputs = torch.randn(6, 4, generator=torch.Generator().manual_seed(1), requires_grad=True)
    log_probs, values = outputs[:5, :3].log_softmax(1), outputs[:, 3]
    ratios = (log_probs - trajectory.logits[:, 0].log_softmax(1))[:, 0].exp().tolist()
    assert min(ratios) < 1 < max(ratios)
    targets, advantages = by_definition(rewards, values.tolist(), ends, ratios, 1)
    sum(
        -advantages[t] * log_probs[t, 0]
        + 0.5 * (values[t] - targets[t]) ** 2 / 2
        + 0.01 * (log_probs[t].exp() * log_probs[t]).sum()
        for t in (0, 1, 2, 4)
    ).backward()
    assert torch.allclose(gradient_for(trajectory, outputs), outputs.grad, atol=1e-5)
    assert torch.allclose(gradient_for(trajectory, outputs, ranks=4), outputs.grad / 4, atol=1e-5)


def test_nothing_is_learnt_from_the_step_after_a_done():
    rewards, values, _ = random_unroll(3, 4)
    trajectory, outputs = one_unroll(rewards, values, ".L.."), torch.randn(5, 4)
    before = gradient_for(trajectory, outputs)
    trajectory.actions[2], trajectory.logits[2, 0, 1], trajectory.rewards[2] = 1, -1e4, 50
    assert torch.equal(gradient_for(trajectory, outputs), before)


@pytest.mark.parametrize(
    ("envs", "sizes"),
    [(1, [1]), (32, [32]), (33, [17, 16]), (70, [24, 23, 23]), (128, [32] * 4)],
)
def test_envs_are_dealt_evenly_into_the_fewest_steps_of_whole_unrolls(envs, sizes):
    (epoch,) = impala(envs).minibatches(None)
    unrolls = [[x for x in own.reshape(-1, 21).tolist() if x[0] != PADDING] for own in epoch]
    assert list(map(len, unrolls)) == sizes
    whole = [list(range(env, 21 * envs, envs)) for env in range(envs)]
    assert sorted(unroll for own in unrolls for unroll in own) == whole


def test_flags_that_are_left_out_take_impalas_values():
    for flags in (Config(algorithm="impala", seed=2), replace(Config(seed=2), algorithm="impala")):
        config = flags.with_defaults()
        found = [config.num_steps, config.update_epochs, config.learning_rate, config.gae_lambda]
        assert (found, config.max_grad_norm, config.overlap) == ([20, 1, 6e-4, 1], 40, True)


@pytest.mark.parametrize(
    "given",
    ["--clip-coef=0.1", "--no-clip-vloss", "--norm-adv", "--target-kl=0.1", "--num-minibatches=3"],
)
def test_what_impala_cannot_do_is_refused_by_name(refused, given):
    name = given.partition("=")[0].replace("no-", "")
    assert name in refused("train", "--algorithm=impala", "--num-envs=2", given)


@pytest.mark.parametrize("network", ["nature", "resnet"])
def test_the_engines_agree_and_pass_the_self_check(network):
    flags = TOY | {"algorithm": "impala", "network": network, "cpus": 2, "num_envs": 5}
    flags |= {"num_steps": 12, "num_iterations": 3, "self_check": True}
    fast, reference = (
        scenarios.train(flags | {"engine": x}, toys=5) for x in ("fast", "reference")
    )
    assert fast.result.self_check["passed"]
    assert fast.iterations[-1].losses == pytest.approx(
        reference.iterations[-1].losses, rel=0.02, abs=1e-3
    )
    for part in ("weights", "second_moments"):
        assert relative_error(*(flat(x.state.tensors[part]) for x in (fast, reference))) < 0.02


def test_it_resumes_with_its_own_flags_and_is_evaluated(run):
    flags = {"algorithm": "impala", "num_envs": 2, "num_steps": 4, "num_iterations": 4}
    flags |= {"device": "cpu", "checkpoint_every": 1, "output_dir": "out"}
    with pytest.raises(scenarios.Stop):
        scenarios.train(flags, stop_after=3)
    rest = scenarios.train({"resume": "out", "engine": "reference"})
    assert [(x.iteration, x.policy_lag) for x in rest.iterations] == [(3, 0), (4, 1)]
    assert rest.state.optimiser.steps == 4
    assert "over 1 game" in run("eval", "out", *words({"episodes": 1, "max_episode_steps": 5})).out
    assert "IMPALA with overlap" in run("report", "out").out


@pytest.mark.parametrize("task", ["cues", "delayed"])
def test_it_learns(engine, task):
    flags = {"algorithm": "impala", "num_steps": 8, "num_iterations": 120, "anneal_lr": False}
    envs = cues(8) if task == "cues" else vector(*(Delayed() for _ in range(8)))
    config = Config(
        **flags,
        gamma=0.9 * (task != "cues"),
        engine=engine,
        device="cpu",
        cpus=1,
        target_return=9 if task == "cues" else 0.9,
    )
    assert ppo_atari.train(config, envs=envs).target["reached"]
