import statistics

import pytest
import torch

import ppo_atari
from ppo_atari import Config
from ppo_atari.algorithms import ppo
from ppo_atari.engines.fast import tuned_cnn_learner
from support import SHORT, lines_in, relative_error
from toys import LEARNS_CUES, Delayed, cues, vector

pytestmark = pytest.mark.toy_atari

LOSSES = ("policy_loss", "value_loss", "entropy", "approx_kl")
FLAG_CHANGES = {
    "gamma": 0.5,
    "gae_lambda": 0.5,
    "norm_adv": False,
    "clip_coef": 0.01,
    "clip_vloss": False,
    "ent_coef": 0.5,
    "vf_coef": 0.05,
    "max_grad_norm": 100,
    "target_kl": 1e-9,
    "update_epochs": 4,
    "num_minibatches": 3,
    "seed": 2,
}


@pytest.mark.parametrize("game", ["Breakout-v5", "Pong-v5", "Seaquest-v5"])
@pytest.mark.toy_atari(False)
def test_the_engines_give_the_same_first_losses(trainee, game):
    fast, reference = (
        trainee(engine=engine, env_id=game, num_steps=128, num_minibatches=16).iterate()
        for engine in ("fast", "reference")
    )
    for name in LOSSES:
        assert abs(fast[name] - reference[name]) <= 0.01 * abs(reference[name]) + 1e-4, name


@pytest.mark.parametrize(("cpus", "shape"), [(1, (4, 84, 84)), (3, (45, 51, 3)), (16, (40, 44))])
@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_the_fast_gradient_is_autograds_however_it_is_split(
    trainee, monkeypatch, cpus, shape, capability
):
    monkeypatch.setattr(tuned_cnn_learner, "ROWS_PER_THREAD", 6)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    fast, reference = (
        trainee(cues(5, shape=shape), cpus, engine=engine, num_minibatches=1)
        for engine in ("fast", "reference")
    )
    fast.iterate()
    reference.iterate()
    for part in ("first_moments", "second_moments", "weights"):
        for name, expected in reference.engine.state().tensors[part].items():
            assert relative_error(fast.engine.state().tensors[part][name], expected) < 2e-3, (
                part,
                name,
            )


@pytest.mark.parametrize("flag", FLAG_CHANGES)
def test_each_flag_has_its_effect_and_the_same_in_both_engines(trainee, flag):
    def moments(engine, **changes):
        made = trainee(cues(4), engine=engine, **{"update_epochs": 3} | changes)
        made.iterate(learning_rate=1e-3)
        return made.flat("first_moments")

    change = {flag: FLAG_CHANGES[flag]}
    changed = moments("fast", **change)
    disagreement = relative_error(changed, moments("reference", **change))
    assert disagreement < 0.01
    assert relative_error(changed, moments("fast")) > max(0.01, 3 * disagreement)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_the_first_minibatch_has_a_ratio_of_one(trainee, engine, precision):
    made = trainee(engine=engine, precision=precision, num_minibatches=1)
    made.iterate(1, learning_rate=3e-3)
    losses = made.iterate(2)
    assert losses["clip_fraction"] == 0
    assert abs(losses["old_approx_kl"]) < (2e-3 if precision == "bf16" else 1e-5)


def test_bf16_changes_the_arithmetic_a_little(trainee, engine):
    exact, rough = (trainee(engine=engine, precision=p).iterate() for p in ("fp32", "bf16"))
    assert rough["value_loss"] != exact["value_loss"]
    assert rough["value_loss"] == pytest.approx(exact["value_loss"], rel=0.2)


def losses_of(**changes):
    seen = []
    ppo_atari.train(Config(**SHORT | changes), on_iteration=seen.append)
    return [(iteration.losses, iteration.learning_rate) for iteration in seen]


@pytest.mark.toy_atari(False)
def test_a_seed_gives_the_same_losses_twice(engine):
    first = losses_of(engine=engine)
    assert first == losses_of(engine=engine)
    assert first != losses_of(engine=engine, seed=2)


@pytest.mark.parametrize(("anneal", "rates"), [(True, [3e-4, 2e-4, 1e-4]), (False, [3e-4] * 3)])
def test_the_learning_rate_follows_its_flags(anneal, rates):
    seen = losses_of(anneal_lr=anneal, learning_rate=3e-4)
    assert [rate for _, rate in seen] == pytest.approx(rates)


def cue_score(**changes):
    return ppo_atari.train(Config(**LEARNS_CUES | changes), envs=cues()).recent_return


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_learns_a_small_image_task(engine, precision):
    assert cue_score(engine=engine, precision=precision, target_return=9.1) > 9


@pytest.mark.parametrize(
    "spoil",
    [torch.neg, lambda a: a.roll(1, 0), lambda a: a.roll(-1, 0)],
    ids=["sign", "late", "early"],
)
def test_the_small_task_is_not_learned_from_wrong_advantages(monkeypatch, spoil):
    right = ppo.advantages
    monkeypatch.setattr(ppo, "advantages", lambda *arguments: spoil(right(*arguments)))
    assert cue_score() < 7.5


@pytest.mark.parametrize(
    ("flags", "learns"),
    [
        ({}, True),
        ({"engine": "reference"}, True),
        ({"gamma": 0}, False),
        ({"gae_lambda": 0}, False),
    ],
    ids=["fast", "reference", "no discount", "no trace"],
)
def test_a_delayed_reward_is_learned_only_by_assigning_credit(flags, learns):
    config = Config(**LEARNS_CUES | {"gamma": 0.99, "num_iterations": 15} | flags)
    result = ppo_atari.train(config, envs=vector(*(Delayed() for _ in range(8))))
    scores = [game["return"] for game in lines_in(result.output_dir, "episodes.jsonl")]
    assert (statistics.fmean(scores[-100:]) > 0.8) == learns


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_the_moments_of_dead_units_never_go_subnormal(trainee, monkeypatch, engine, algorithm):
    """They start where a long run leaves them, and on each worker's part of the weights."""
    flags = {"num_steps": 35, "num_minibatches": 70} if algorithm == "ppo" else {}
    made = trainee(cues(2), engine=engine, algorithm=algorithm, **flags)
    state, smallest, seen = made.engine.state(), torch.finfo(torch.float32).tiny, []
    state.weights["hidden.bias"][::2] = -1e4
    for tensors in state.optimiser.tensors.values():
        dead = tensors["hidden.weight"][::2]
        dead.copy_(torch.logspace(-35 if flags else -39, -20, dead.numel()).view_as(dead))
    made.engine.load(state)

    def count_subnormals(*_):
        moments = [made.flat(part) for part in state.optimiser.tensors]
        seen.append(sum(int(((x != 0) & (x.abs() < smallest)).sum()) for x in moments))

    monkeypatch.setattr(made.engine.ranks, "sum_gradient", count_subnormals)
    made.iterate()
    count_subnormals()
    assert set(seen if flags else seen[-1:]) == {0}
    kept = made.engine.state().optimiser.tensors["second_moments"]["hidden.weight"][::2]
    assert (kept[0, 0], kept[-1, -1] > 9e-21) == (0, True)
    assert torch.tensor(smallest) / 2 > 0  # The caller's floating-point mode is as it was.
