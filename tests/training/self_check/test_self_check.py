import itertools
import json
import re
import timeit
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import economies
import scenarios
from folders import output_folder, steady
from planted import plant
from ppo_atari import Config, RunFailed
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.runtime import device
from ppo_atari.runtime.torch_settings import torch_settings
from ppo_atari.training import limit
from ppo_atari.training.self_check import whole_device
from ppo_atari.training.self_check.check import SelfCheck
from scenarios import CAPTURED, GAME, SIMULATED, TOY
from support import SHORT, Trainee, flat, result_in, strict, words
from toys import cues

pytestmark = pytest.mark.toy_atari

CHECKED = {"self_check": True, "output_dir": "out"}


@pytest.mark.parametrize(
    ("flags", "accelerated", "expected"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"compile": True}, False, True),
        ({"self_check": False, "compile": True}, True, False),
        ({"self_check": True}, False, True),
    ],
)
def test_when_it_is_on(flags, accelerated, expected):
    assert Config(**flags).with_defaults().asks_for_self_check(accelerated) == expected


@pytest.mark.parametrize(
    ("fault", "flags", "tensor"),
    [
        ("always action 0", {}, "chosen actions"),
        ("frozen frames", CAPTURED, "stored frames"),
        ("transposed frames", {}, "stored frames"),
        ("a policy with frozen inputs", {"precision": "bf16"}, "logits"),
        ("graph inputs not copied", CAPTURED | {"precision": "bf16"}, "losses"),
        ("a frozen learning rate", {"precision": "bf16"}, "optimiser's step of conv1.weight"),
        ("all-zero logits", {"precision": "tf32"}, "logits"),
        ("no gradient for the first layer", {"precision": "bf16"}, "gradient of conv1.weight"),
        (
            "no gradient for the first layer",
            {"precision": "bf16", "network": "resnet", "algorithm": "impala"},
            "gradient of stages.0.conv.weight",
        ),
        ("outputs that are not finite", {}, "logits"),
        ("no clipping", {}, "gradient of conv1.weight"),
        ("a CPU gradient 10% off", {"device": "cpu"}, "gradient of conv1.weight"),
        ("stale bfloat16 weights", {"device": "cpu", "precision": "bf16"}, "logits|values"),
        (
            "a reference that keeps its gradient",
            {"engine": "reference", "max_grad_norm": 100},
            "gradient of conv1.weight",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_fault_fails_the_run_and_its_tensor_is_named_first(
    simulator, fault, flags, tensor
):
    with pytest.raises(
        RunFailed, match=f"before the measurement failed.* CPU, '({tensor})'"
    ) as error:
        simulator(scenarios.train, TOY | SIMULATED | CHECKED | flags, fault, toys=2)
    assert "--no-self-check" not in str(error.value)
    result = result_in("out")
    assert (result["status"], result["rates"], result["self_check"]["passed"]) == (
        "failed",
        0,
        False,
    )


def test_a_fault_that_appears_during_the_measurement_fails_the_run(simulator, run):
    with pytest.raises(RunFailed, match="after the measurement failed"):
        fault = "a frozen learning rate"
        simulator(scenarios.train, TOY | SIMULATED | CHECKED, fault, planted_after=1, toys=2)
    report = strict(run("report", "out", "--json").out)
    assert (report["fail"], report["rates"]) == (1, 2)
    assert report["self_check"]["errors"]["optimiser's step of conv1.weight"] > 0.5
    assert re.search(
        r"Self-check +failed; at worst, 'optimiser's step of ", run("report", "out").out
    )
    assert Path("out/model.pt").exists()


@pytest.mark.parametrize(
    "flags",
    [{"engine": "reference"}, {"precision": "bf16"}, SIMULATED | CAPTURED],
    ids=["reference", "bf16 on a CPU", "captured"],
)
def test_training_is_bit_for_bit_the_same_with_it_and_without(simulator, flags):
    checked, unchecked = (
        simulator(scenarios.train, TOY | flags | {"self_check": on}, toys=2) for on in (True, False)
    )
    assert [x.losses for x in checked.iterations] == [x.losses for x in unchecked.iterations]
    for part in ("weights", "first_moments", "second_moments"):
        assert torch.equal(flat(checked.state.tensors[part]), flat(unchecked.state.tensors[part]))
    assert checked.result.self_check["checked"] == ["before", "after"]
    assert unchecked.result.self_check is None


def errors_of_one_check(flags, fault, shape=None):
    config = Config(**flags).with_defaults()
    on = device.choose(config, LauncherInfo())
    with plant(fault), torch_settings(config, on, 1):
        made = Trainee(shape and cues(2, shape=shape), on=on, **flags)
        with closing(made.engine):
            return excesses(made)


def excesses(made, scale=1.0):
    """Each error over its tolerance, for an engine whose weights are `scale` times their size."""
    state = made.engine.state()
    made.engine.load(replace(state, weights={k: w * scale for k, w in state.weights.items()}))
    check = SelfCheck(made.engine, 0)
    check.run("before")
    found = check.outcome()
    return {name: error and error / found.tolerances[name] for name, error in found.errors.items()}


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_other_convolution_algorithms_pass_with_room_to_spare(accelerator, precision):
    flags = GAME | CAPTURED | {"precision": precision, "torch_deterministic": False, "num_envs": 3}
    errors = accelerator(errors_of_one_check, flags, "rough convolutions")
    assert 0 < max(errors.values()) < 0.5
    assert len([name for name in errors if name.startswith("gradient of")]) == 12


def check_with_all_its_passes(flags, fault):
    with patch.object(whole_device, "FEWEST_CALLS", economies.ALL_CALLS):
        return errors_of_one_check(flags, fault, (1, 36, 36))


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("where", ["", " in the last row", " in one call of fifty"])
def test_a_dead_sm_fails_in_every_precision(simulator, precision, where):
    flags = SIMULATED | {"precision": precision, "num_steps": 32, "num_minibatches": 1}
    check = (
        check_with_all_its_passes
        if "fifty" in where
        else partial(errors_of_one_check, shape=(1, 36, 36))
    )
    with pytest.raises(RunFailed, match="self-check"):
        simulator(check, flags, f"a dead SM{where}")


@pytest.mark.parametrize("parts", [128, 256])
def test_partial_sums_in_bfloat16_pass_with_room_to_spare(simulator, parts):
    flags = SIMULATED | {"precision": "bf16", "num_steps": 384, "num_minibatches": 1}
    errors = simulator(errors_of_one_check, flags, f"{parts} partial sums", (1, 36, 36))
    of_weights = [errors[f"worst element of the weight's gradient of conv{n}"] for n in (1, 2, 3)]
    assert max(of_weights) < 0.6


def test_a_convolution_must_repeat_its_bits(simulator):
    with pytest.raises(RunFailed, match="repeated bits of the output of conv"):
        simulator(check_with_all_its_passes, SIMULATED, "a flipped low bit")


def probe_under(fault):
    two_sizes = patch.object(timeit, "repeat", side_effect=itertools.cycle([[0], [1]]))
    with plant(fault), two_sizes:
        return limit.arithmetic_rate(torch.device("cudasim", 0), "bf16", 1, lambda: None)


def test_the_probes_tiles_must_agree(simulator):
    assert simulator(probe_under, "rough convolutions") > 0
    with pytest.raises(RunFailed, match="equal tiles"):
        simulator(probe_under, "products with a lost tile")


def test_a_wide_resnet_passes_with_room_to_spare(accelerator):
    flags = {"network": "resnet", "network_width": 4, "precision": "tf32", "num_minibatches": 8}
    errors = accelerator(errors_of_one_check, flags, "rough convolutions", (1, 36, 36))
    assert 0 < max(errors.values()) < 0.5


def test_what_training_did_to_the_weights_does_not_matter(trainee):
    """Not even if every unit has died, or the policy has become certain."""
    fresh, dead, certain = (excesses(trainee(cues(2)), scale) for scale in (1, 0, 1000))
    assert fresh == dead == certain


@pytest.mark.parametrize(
    "flags",
    [
        {"num_steps": 1, "num_minibatches": 3},
        {"num_steps": 200, "num_minibatches": 1},
        {"num_steps": 1, "num_minibatches": 3, "vf_coef": 0, "ent_coef": 0},
        {"clip_coef": 1e-9, "max_grad_norm": 1e-9, "norm_adv": False},
        {"clip_coef": 5, "max_grad_norm": 1e9, "ent_coef": 1e6, "clip_vloss": False},
    ],
    ids=["one row", "600 rows", "no gradient", "tiny clips", "no clips"],
)
def test_unusual_flags_raise_no_false_alarm(trainee, flags):
    assert max(excesses(trainee(cues(3), **flags)).values()) < 0.1


def test_the_report_names_the_tensor_that_is_worst_for_its_tolerance(run):
    check = {
        "passed": False,
        "checked": ["before"],
        "errors": {"stored frames": 0, "logits": 0.06, "gradient of conv1.bias": 0.1},
        "tolerances": {"stored frames": 0, "logits": 0.05, "gradient of conv1.bias": 0.5},
    }
    folder = output_folder("out", steady(100))
    (folder / "result.json").write_text(json.dumps(result_in(folder) | {"self_check": check}))
    assert "at worst, 'logits' is off by 0.06, of 0.05 allowed" in run("report", folder).out


def test_it_is_outside_the_clock_and_in_the_result(run, monkeypatch, clock):
    check = SelfCheck.run

    def an_hour_long(*arguments):
        clock.skip(3600)
        return check(*arguments)

    monkeypatch.setattr(SelfCheck, "run", an_hour_long)
    run("train", *words(SHORT, warmup_iterations=0, output_dir="out"), "--self-check")
    result = result_in("out")
    assert (clock() // 3600, result["config"]["self_check"]) == (2, True)
    assert result["seconds"] < 3600
    assert 0 < result["self_check"]["errors"]["logits"] < 1e-4
