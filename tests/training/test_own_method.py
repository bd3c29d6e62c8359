"""A researcher's own algorithm, schedule, evaluation and first weights, through the API."""

import logging
import math
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from torch import nn

import ppo_atari
import scenarios
from ppo_atari import Config, Refused, RunFailed, StopTraining
from ppo_atari.algorithms.base import Algorithm, log_prob
from ppo_atari.algorithms.impala import Impala
from ppo_atari.algorithms.ppo import Ppo
from remote import as_ranks
from scenarios import SIMULATED, TOY
from support import ROOT, SHORT, flat, lines_in, relative_error, result_in, strict, words
from toys import LEARNS_CUES, Cue, cues

pytestmark = pytest.mark.toy_atari

FLAGS = TOY | {"num_iterations": 4, "max_episode_steps": 5, "self_check": False}


class A2c(Ppo):
    def losses(self, logits, value, rows):
        gain = rows.advantage * log_prob(logits, rows.action)
        policy_loss = -(gain * rows.weight).sum(-1)
        return super().losses(logits, value, rows)._replace(policy_loss=policy_loss)

    def learning_rate(self, iteration):
        return 1e-4 * iteration


class MeanLoss(Ppo):
    def losses(self, logits, value, rows):
        return super().losses(logits, value, rows)._replace(value_loss=value.square().mean(-1))


def weights_in(folder):
    return flat(torch.load(Path(folder, "model.pt"))["weights"])


def train_a_method(flags, algorithm=A2c, evaluates=False, stop_at=None):
    """Returns the result, and the weights of each policy that the callback saw."""
    seen = []

    def watch(iteration):
        if evaluates:
            policy = iteration.policy()
            seen.append(flat(policy.state_dict()))
            ppo_atari.evaluate(policy, episodes=2)
            for weight in policy.parameters():
                weight.data.zero_()
        if iteration.iteration == stop_at:
            raise StopTraining

    return ppo_atari.train(Config(**flags), algorithm=algorithm, on_iteration=watch), seen


def recipe(name):
    """Run the manual's example that defines this name, and return what it defined."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)
    (example,) = (text for text in examples if f"class {name}" in text)
    defined = {}
    exec(example, defined)
    return defined


# An algorithm and its schedule


@pytest.mark.parametrize("overlap", [False, True])
def test_both_engines_and_an_accelerator_train_the_callers_loss_and_schedule(simulator, overlap):
    flags = FLAGS | {"overlap": overlap}
    shipped, _ = train_a_method(flags, algorithm=None)
    reference, _ = train_a_method(flags | {"engine": "reference"})
    fast, _ = train_a_method(flags | {"self_check": True})
    simulated, _ = simulator(train_a_method, flags | SIMULATED)
    assert (fast.config["engine"], simulated.resources["cudagraphs"]) == ("fast", False)
    expected = weights_in(reference.output_dir)
    distance = relative_error(weights_in(shipped.output_dir), expected)
    for result in (reference, fast, simulated):
        rates = [line["learning_rate"] for line in lines_in(result.output_dir)]
        assert rates == pytest.approx([1e-4, 2e-4, 3e-4, 4e-4])
        assert relative_error(weights_in(result.output_dir), expected) < distance / 5
        assert "Ppo replaced by A2c" in result.workload_changes["definitions"][1]


def test_a_loss_that_the_fast_engine_cannot_split_trains_on_the_reference_engine(caplog):
    result, _ = train_a_method(FLAGS, algorithm=lambda flags: MeanLoss(flags))
    assert result.config["engine"] == "reference"
    assert "not a sum over its rows" in caplog.text


def test_a_subclass_of_impala_takes_impalas_flags():
    class Slower(Impala):
        def learning_rate(self, iteration):
            return 1e-5

    result = ppo_atari.train(Config(num_envs=2, num_iterations=2), algorithm=Slower)
    assert (result.config["algorithm"], result.config["num_steps"]) == ("impala", 20)


def test_the_manuals_a2c_learns_the_toy_game():
    flags = LEARNS_CUES | recipe("A2c")["one_step"] | {"num_iterations": 60, "num_steps": 8}
    result = ppo_atari.train(Config(**flags), envs=cues(), algorithm=recipe("A2c")["A2c"])
    assert ppo_atari.evaluate(result.output_dir, episodes=16, envs=cues()).mean > 9
    half_way = lines_in(result.output_dir)[30]
    assert half_way["learning_rate"] == pytest.approx(flags["learning_rate"] / 2)


class WithoutALoss(Algorithm):
    pass


class NeedsMore(Ppo):
    def __init__(self, config, beta):
        super().__init__(config)


def with_losses(change):
    return type("Changed", (Ppo,), {"losses": lambda *given: change(Ppo.losses(*given), given[2])})


def with_a_rate(rate):
    return type("Scheduled", (Ppo,), {"learning_rate": lambda _, iteration: rate(iteration)})


@pytest.mark.parametrize(
    ("algorithm", "cause"),
    [
        ("impala", "goes in the Config"),
        (nn.Linear, "give a subclass of Algorithm"),
        (WithoutALoss, "lacks .*losses"),
        (NeedsMore, "beta"),
        (lambda flags: 3, "gave a int"),
        (lambda flags: Impala(flags), "algorithm='impala'"),
        (with_losses(lambda losses, _: losses.policy_loss), "make it return Losses"),
        (with_losses(lambda losses, value: losses._replace(value_loss=value)), "'value_loss'"),
        (type("Logging", (Ppo,), {"statistics": lambda *_: {"mine": 1.0}}), "'mine'"),
        (type("Sgd", (Ppo,), {"optimiser": torch.optim.SGD}), "an instance of"),
        (with_a_rate(lambda _: None), "learning_rate"),
        (with_a_rate(lambda _: -1.0), "learning_rate"),
    ],
)
def test_what_is_no_algorithm_is_refused_before_training(algorithm, cause):
    with pytest.raises(Refused, match=cause):
        ppo_atari.train(Config(**FLAGS, output_dir="out"), algorithm=algorithm)
    assert not Path("out/result.json").exists()


def test_a_schedule_that_goes_wrong_later_fails_the_run():
    with pytest.raises(RunFailed, match="learning_rate"):
        train_a_method(FLAGS, with_a_rate(lambda number: math.nan if number == 3 else 1e-4))


def test_a_loss_that_adds_up_every_dimension_trains_on_the_reference_engine(caplog):
    summed = with_losses(lambda losses, _: losses._replace(entropy=losses.entropy.sum()))
    assert train_a_method(FLAGS, summed)[0].config["engine"] == "reference"
    assert "use sum(-1)" in caplog.text


@pytest.mark.parametrize(("old", "new"), [("SCALE = 1", "SCALE = 2"), ("return x", "return -x")])
def test_a_helper_and_a_number_in_the_callers_file_are_code_too(old, new):
    script = (
        "from ppo_atari.algorithms.ppo import Ppo\n"
        "SCALE = 1\n"
        "def shaped(x):\n    return x * SCALE\n"
        "class Mine(Ppo):\n"
        "    def objective(self, losses, rows):\n        return shaped(losses.policy_loss)\n"
    )
    Path("first.py").write_text(script)
    Path("second.py").write_text(script.replace(old, new))
    first, again, second = (runpy.run_path(f"{x}.py")["Mine"] for x in ("first", "first", "second"))
    train_a_method(FLAGS | {"output_dir": "out"}, first)
    train_a_method({"resume": "out"}, again)
    with pytest.raises(Refused, match="use the same code"):
        train_a_method({"resume": "out"}, second)


@pytest.mark.parametrize(("first", "second"), [(A2c, None), (None, A2c), (A2c, MeanLoss)])
@pytest.mark.parametrize("length", [4, 6], ids=["finished", "lengthened"])
def test_a_resume_with_other_code_is_refused(first, second, length):
    train_a_method(FLAGS | {"output_dir": "out"}, first)
    with pytest.raises(Refused, match="use the same code"):
        train_a_method({"resume": "out", "num_iterations": length}, second)
    assert result_in("out")["status"] == "ok"


class Scaled(Ppo):
    @property
    def scale(self):
        return 1.0


def with_a_property(flags):
    class Scaled(Ppo):
        @property
        def scale(self):
            return 50.0

    return Scaled(flags)


def with_a_method(kind, method):
    def make(flags):
        algorithm = kind(flags)
        algorithm.learning_rate = method
        return algorithm

    return make


SLOW = with_a_method(Ppo, lambda _: 1e-5)
FAST = with_a_method(Ppo, lambda _: 1e-3)
PATCHED_A2C = with_a_method(A2c, lambda _: 1e-3)


@pytest.mark.parametrize(
    ("first", "second"), [(Scaled, with_a_property), (PATCHED_A2C, A2c), (SLOW, FAST)]
)
def test_a_property_and_a_method_of_the_object_are_code_too(first, second):
    train_a_method(FLAGS | {"output_dir": "out"}, first)
    with pytest.raises(Refused, match="use the same code"):
        train_a_method({"resume": "out"}, second)
    train_a_method({"resume": "out"}, first)


def test_a_class_has_the_same_digest_in_every_process(spawn, monkeypatch):
    script = (
        "from ppo_atari.definitions.source import digest_of_class\n"
        "class A:\n"
        "    logged = [{'kl', 'entropy', 'value', 'clip'}]\n"
        "    def f(self, x): return x in {'kl', 'entropy', 'value', 'clip'}\n"
        "print(digest_of_class(A))"
    )
    digests = set()
    for seed in "123":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        digests.add(spawn(sys.executable, "-c", script).succeeds())
    assert len(digests) == 1


def test_a_mistake_inside_a_constructor_reaches_the_caller():
    with pytest.raises(TypeError, match="NoneType"):
        train_a_method(FLAGS, lambda flags: 1 + None)


def test_a_resume_goes_on_with_the_schedule_and_eval_needs_no_algorithm(run):
    train_a_method(FLAGS | {"output_dir": "out"})
    train_a_method({"resume": "out", "num_iterations": 6})
    assert lines_in("out")[-1]["learning_rate"] == pytest.approx(6e-4)
    run("eval", "out", "--episodes=1")
    run("report", "out")


def test_a_model_of_an_algorithm_that_this_checkout_lacks_plays(run):
    train_a_method(FLAGS | {"output_dir": "out"}, algorithm=None)
    for name in ("model.pt", "checkpoint.pt"):
        stored = torch.load(Path("out", name))
        stored["config"] |= {"algorithm": "a2c", "a2c_beta": 0.5}
        torch.save(stored, name)
        assert strict(run("eval", name, "--episodes=2", "--json").out)["count"] == 2


# Evaluating and stopping


@pytest.mark.parametrize(
    "how",
    [{}, {"engine": "reference"}, {"overlap": True}, SIMULATED, SIMULATED | {"overlap": True}],
    ids=str,
)
def test_evaluating_changes_nothing_and_sees_the_present_weights(simulator, how):
    plain, _ = simulator(train_a_method, FLAGS | how, None)
    watched, seen = simulator(train_a_method, FLAGS | how, None, evaluates=True)
    assert torch.equal(weights_in(watched.output_dir), weights_in(plain.output_dir))
    assert torch.equal(seen[-1], weights_in(plain.output_dir))
    assert len({float(weights.sum()) for weights in seen}) == 4


def test_the_policy_cannot_be_had_after_the_callback():
    kept = []
    ppo_atari.train(Config(**FLAGS), on_iteration=kept.append)
    with pytest.raises(Refused, match="on_iteration"):
        kept[0].policy()


def test_the_envs_in_training_cannot_be_played_and_others_can():
    envs, lengths = cues(2), []

    def watch(iteration):
        with pytest.raises(Refused, match="being trained on"):
            ppo_atari.evaluate(iteration.policy(), envs=envs)
        lengths.extend(ppo_atari.evaluate(iteration.policy(), episodes=1, envs=cues(1)).lengths)

    result = ppo_atari.train(Config(**TOY), envs=envs, on_iteration=watch)
    assert lengths == [10, 10]
    assert ppo_atari.evaluate(result.output_dir, episodes=2, envs=envs).lengths == [10, 10]


def test_a_module_from_elsewhere_is_refused():
    with pytest.raises(Refused, match=r"Iteration\.policy"):
        ppo_atari.evaluate(nn.Linear(1, 1))


def test_a_policy_with_other_weights_is_not_reported_as_its_file():
    result, _ = train_a_method(FLAGS)
    policy = ppo_atari.load_policy(result.output_dir)
    assert ppo_atari.evaluate(policy, episodes=1).steps == 64
    policy.value.bias.data += 1
    played = ppo_atari.evaluate(policy, episodes=1)
    assert (played.file, played.steps) == (None, None)


def test_the_weights_of_a_run_that_diverged_come_with_a_warning(run):
    run("train", *words(SHORT, learning_rate=1e9, output_dir="first"), status=1)
    assert "diverged" in run("train", *words(SHORT, init_from="first")).err


def test_a_folder_whose_run_is_ahead_of_its_weights_says_so(caplog):
    def watch(iteration):
        ppo_atari.evaluate("out", episodes=1)

    ppo_atari.train(Config(**FLAGS, output_dir="out"), algorithm=Ppo, on_iteration=watch)
    assert re.search(r"step 0, and its run has reached step 16\b.*Iteration.policy", caplog.text)
    caplog.clear()
    ppo_atari.evaluate("out", episodes=1)
    assert not caplog.text


@pytest.mark.parametrize("overlap", [False, True])
def test_a_stopped_run_ends_well_and_can_go_on(overlap):
    flags = FLAGS | {"overlap": overlap, "output_dir": "out", "self_check": True}
    result, seen = train_a_method(flags, evaluates=True, stop_at=2)
    assert (result.status, result.steps, result.self_check["passed"]) == ("ok", 32, True)
    assert torch.equal(seen[-1], weights_in("out"))
    assert train_a_method({"resume": "out"})[0].steps == 64


def test_a_run_that_is_stopped_in_its_warm_up_has_no_rate_and_has_not_failed(run):
    result, _ = train_a_method(FLAGS | {"warmup_iterations": 2}, stop_at=1)
    assert (result.status, result.steps_per_second) == ("ok", None)
    assert strict(run("report", result.output_dir, "--json").out)["verdict"] == "inconclusive"


def test_two_ranks_train_one_method_from_given_weights_and_stop_together(simulators):
    first, _ = train_a_method(FLAGS)
    flags = FLAGS | {"output_dir": "out", "init_from": first.output_dir}
    call = partial(train_a_method, flags, evaluates=True, stop_at=2)
    (result, seen), (other, seen_by_other) = as_ranks(simulators, call, call)
    assert (result.status, result.steps, other.status, other.steps) == ("ok", 64, "ok", 64)
    assert (len(seen), seen_by_other) == (2, [])
    assert torch.equal(seen[-1], weights_in("out"))


def test_ranks_with_different_algorithms_are_refused(simulators):
    calls = (partial(train_a_method, FLAGS, algorithm) for algorithm in (A2c, None))
    for outcome in as_ranks(simulators, *calls):
        assert "the code differs between the ranks" in str(outcome)


def test_the_manuals_callback_keeps_the_best_policy_and_stops_at_its_score(monkeypatch):
    class Generous(Cue):
        def reward(self, action):
            return 3.5 * super().reward(action)

    best, real = recipe("KeepBest")["KeepBest"](), ppo_atari.evaluate
    envs = gym.vector.SyncVectorEnv([Generous] * 2)
    monkeypatch.setattr(ppo_atari, "evaluate", partial(real, envs=envs))
    training_envs = gym.vector.SyncVectorEnv([Generous] * 8)
    result = ppo_atari.train(Config(**LEARNS_CUES), envs=training_envs, on_iteration=best)
    assert best.score >= 30
    assert len(lines_in(result.output_dir)) < LEARNS_CUES["num_iterations"]
    assert torch.equal(flat(torch.load(f"best-{result.steps}.pt")), weights_in(result.output_dir))


# Starting from earlier weights


@pytest.mark.parametrize("source", ["first", "first/model.pt", "first/checkpoint.pt"])
@pytest.mark.parametrize("how", [{}, {"engine": "reference"}, SIMULATED], ids=str)
def test_a_run_starts_from_the_weights_with_a_fresh_optimiser(simulator, source, how):
    train_a_method(FLAGS | {"output_dir": "first", "seed": 7}, None)
    flags = FLAGS | how | {"init_from": source, "learning_rate": 1e-12, "num_iterations": 1}
    result, _ = simulator(train_a_method, flags, None)
    assert relative_error(weights_in(result.output_dir), weights_in("first")) < 1e-6
    assert torch.load(result.output_dir / "checkpoint.pt")["optimizer_steps"] == 2
    assert (result.steps, result.own_network) == (16, None)


def test_a_resume_does_not_need_the_first_weights_again(run):
    run("train", *words(SHORT, output_dir="first"))
    command = ["train", *words(SHORT, output_dir="out", init_from="first", auto_resume=True)]
    run(*command)
    digest = result_in("out")["initial_weights"]
    Path("first").rename("gone")
    run(*command, "--num-iterations=4")
    assert digest and result_in("out")["initial_weights"] == digest


def test_a_resume_compares_the_first_weights_and_not_their_path(run, refused):
    run("train", *words(SHORT, output_dir="first"))
    command = ["train", *words(SHORT, output_dir="out", auto_resume=True)]
    run(*command, "--init-from=first")
    run(*command, f"--init-from={Path('first/model.pt').absolute()}")
    run("train", "--resume=first", "--num-iterations=4")
    assert "does not hold the weights" in refused(*command, "--init-from=first")


def test_weights_that_do_not_fit_are_refused_before_training(run, refused):
    run("train", *words(SHORT, output_dir="first"))
    train = ["train", *words(SHORT, output_dir="out")]
    assert "does not fit" in refused(*train, "--init-from=first", "--network=resnet")
    assert "nowhere" in refused(*train, "--init-from=nowhere")
    assert "result.json" in refused(*train, "--init-from=first/result.json")
    assert not Path("out/result.json").exists()


# What tells experiments apart


class Paying(Cue):
    def __init__(self, reward=1):
        super().__init__()
        self.pay = reward

    def reward(self, action):
        return float(self.pay)


gym.register("Paying-v0", entry_point=Paying)
PLAYED = TOY | {"num_steps": 12}


def paying(reward):
    return gym.make_vec("Paying-v0", 2, vectorization_mode="sync", reward=reward)


def test_envs_with_other_arguments_are_other_experiments(run):
    for reward in (1, 10):
        ppo_atari.train(Config(**PLAYED, output_dir=f"runs/{reward}"), envs=paying(reward))
    found = strict(run("scores", "runs", "--json").out)
    names = [group["name"] for group in found["groups"]]
    assert dict(zip(names, (game["mean"] for game in found["games"]), strict=True)) == {
        "reward=1": 10,
        "reward=10": 100,
    }
    with pytest.raises(Refused, match="reward=10"):
        ppo_atari.train(Config(resume="runs/1", num_iterations=3), envs=paying(10))
    assert ppo_atari.train(Config(resume="runs/1", num_iterations=3), envs=paying(1)).steps == 72


def test_first_weights_and_algorithms_are_other_experiments(run):
    for seed in (1, 2):
        flags = FLAGS | {"seed": seed}
        train_a_method(flags | {"output_dir": f"runs/scratch{seed}"}, None)
        train_a_method(flags | {"init_from": "runs/scratch1"}, None)
        train_a_method(flags)
    games = strict(run("scores", "runs", "--json").out)["games"]
    assert [game["seeds"] for game in games] == [[1, 2]] * 3


def test_one_seed_twice_with_parts_that_look_alike_asks_for_a_name(run, refused):
    for rate in (1e-4, 1e-3):
        algorithm = with_a_rate(lambda _, rate=rate: rate)
        train_a_method(FLAGS | {"output_dir": f"alike/{rate}"}, algorithm)
        train_a_method(FLAGS | {"exp_name": str(rate)}, algorithm)
    assert "--exp-name" in refused("scores", "alike")
    assert len(strict(run("scores", "runs", "--json").out)["groups"]) == 2


# What else a researcher meets


class Recurrent(nn.Module):
    def __init__(self, frame_shape, actions):
        super().__init__()
        self.head, self.memory = nn.Linear(1, actions + 1), torch.zeros(1)

    def forward(self, frames):
        self.memory = self.memory + 1
        outputs = self.head(frames.mean((1, 2, 3))[:, None] + self.memory)
        return outputs[:, 1:], outputs[:, 0]


def test_a_recurrent_state_is_named():
    with pytest.raises(Refused, match="keeps a state in 'memory'"):
        ppo_atari.train(Config(**FLAGS), network=Recurrent)


@pytest.mark.parametrize("program", ["/bin/false", "/bin/true", "/nowhere"])
def test_a_broken_ffmpeg_is_refused_before_training(refused, monkeypatch, program):
    pytest.importorskip("imageio_ffmpeg")
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", program)
    assert "ffmpeg" in refused("train", *words(SHORT, capture_video=True, output_dir="out"))
    assert not Path("out/result.json").exists()


def test_weights_that_failed_their_last_check_are_played_with_a_warning(run, caplog):
    flags = FLAGS | {"self_check": True, "output_dir": "out"}
    with pytest.raises(RunFailed, match="self-check"):
        scenarios.train(flags, "a CPU gradient 10% off", planted_after=4)
    assert "failed its self-check" in run("eval", "out", "--episodes=1").err
    with caplog.at_level(logging.WARNING):
        ppo_atari.load_policy("out")
    assert "failed its self-check" in caplog.text
