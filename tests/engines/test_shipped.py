"""The shipped definitions: how they are recognised, and that the hand-written code equals them."""

import shutil
from functools import partial

import pytest
import torch

from ppo_atari.algorithms import ALGORITHMS, base, optimisers, ppo
from ppo_atari.algorithms.base import log_prob
from ppo_atari.algorithms.impala import Impala
from ppo_atari.algorithms.optimisers import Adam, PlainOptimiser, RmsProp, clip_divisor
from ppo_atari.algorithms.ppo import Ppo, PpoTargets
from ppo_atari.config import Config
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.definitions import source
from ppo_atari.definitions.shipped import DIGESTS, describe_edit, is_shipped, source_of
from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.hand_written import (
    StepScalars,
    flat_step,
    has_flat_step,
    ppo_output_gradient,
)
from ppo_atari.engines.fast.obstacles import find_obstacle_in_loss
from ppo_atari.engines.fast.tuned_cnn import TunedNetwork
from ppo_atari.envs.vector import VectorEnvFactory
from ppo_atari.launch.changes import workload_changes
from ppo_atari.networks import models
from ppo_atari.networks.base import forward, trainable
from ppo_atari.networks.models import NatureCnn, ResNet
from ppo_atari.util.folders import PACK
from support import SMALL, relative_error
from toys import cues

CLASSES = (Ppo, Impala, Adam, RmsProp, NatureCnn, ResNet)
FIRST_UPDATE = "make {} in engines/fast/ compute what the definition does"


def resolved(**flags):
    return Config(**SMALL | flags).resolved(1, accelerated=False, world_size=1)


@pytest.mark.parametrize("definition", CLASSES)
def test_the_digests_are_those_of_the_definitions(definition):
    name = definition.__name__
    assert is_shipped(definition), (
        f"{describe_edit(name, definition)}. To ship this change, first make the other tests of "
        "this file pass, by updating the hand-written code in engines/fast/. Then set "
        f'DIGESTS["{name}"] to "{source_of(name).digest}" in definitions/shipped.py. If the work '
        "or the speed has changed, raise the version too."
    )


# The hand-written code against the definitions


def spread_numbers(generator, *shape, decades):
    """Return numbers whose rows differ widely in size, so that they reach any clip or epsilon."""
    sizes = torch.empty(shape[0], *[1] * len(shape[1:]), dtype=torch.float64)
    sizes = 10 ** sizes.uniform_(*decades, generator=generator)
    return sizes * torch.randn(shape, dtype=torch.float64, generator=generator)


@pytest.mark.parametrize("flags", [{}, {"clip_vloss": False, "ent_coef": 0, "clip_coef": 5}])
def test_the_hand_written_derivative_is_autograds(flags):
    generator = torch.Generator().manual_seed(0)
    draw = partial(spread_numbers, generator, 256)
    logits = draw(6, decades=(-2, 1))
    value = draw(decades=(-2, 2))
    action = torch.randint(6, (256,), generator=generator)
    rows = PpoTargets(
        action=action,
        weight=draw(decades=(0, 0)).abs(),
        old_log_prob=log_prob(logits, action) + draw(decades=(-2, 1)).clamp(-4, 4),
        old_value=value + draw(decades=(-2, 1)),
        returns=value + draw(decades=(-2, 2)),
        advantage=draw(decades=(-2, 2)),
    )
    outputs = torch.column_stack([logits, value])
    packed = torch.stack(rows.columns(), dim=1)
    algorithm = Ppo(resolved(**flags))
    by_hand = ppo_output_gradient(algorithm.config, outputs, packed)
    error = relative_error(by_hand, algorithm.output_gradient(outputs, packed))
    assert error < 1e-6, FIRST_UPDATE.format("ppo_output_gradient")


@pytest.mark.parametrize("rule", [Ppo.optimiser, Impala.optimiser], ids=["Adam", "RmsProp"])
def test_the_flat_step_is_torchs(rule):
    """An optimiser may treat filters, matrices and biases apart. Every third step clips."""
    generator = torch.Generator().manual_seed(0)
    rate, max_norm = 0.125, 0.5
    first = spread_numbers(generator, 3 * 36, decades=(0, 1))
    defined, flat = first.clone(), first.clone()
    filters, matrix, bias = defined.split(36)
    parameters = {"filters": filters.view(2, 2, 3, 3), "matrix": matrix.view(6, 6), "bias": bias}
    plain = PlainOptimiser(rule, parameters, max_norm)
    state = [torch.zeros_like(flat) for _ in rule.state_names]
    for step, largest in enumerate((1, -2, -1) * 4, start=1):
        gradient = spread_numbers(generator, len(flat), decades=(-8, largest))
        for parameter, part in zip(parameters.values(), gradient.split(36), strict=True):
            parameter.grad = part.view_as(parameter).clone()
        plain.step(rate)
        divisor = clip_divisor(gradient.norm(), max_norm).float()
        scalars = StepScalars(torch.tensor(float(step)), torch.tensor(rate), divisor)
        flat_step(rule, flat, gradient, state, scalars)
    assert relative_error(flat - first, defined - first) < 1e-6, FIRST_UPDATE.format("flat_step")


def test_the_tuned_network_is_the_nature_cnn():
    """The weights are so large, and the biases so uneven, that any edit shows."""
    generator = torch.Generator().manual_seed(0)
    module = NatureCnn((4, 44, 44), actions=2)
    for parameter in module.parameters():
        parameter.data.normal_(std=3 / parameter[0].numel() ** 0.5, generator=generator)
    frames = torch.randint(256, (4, 44, 44, 4), dtype=torch.uint8, generator=generator)
    output_gradient = torch.randn(4, 3, generator=generator)
    envs = VectorEnvFactory(cues(2, shape=(4, 44, 44)))
    spec = EngineSpec(resolved(precision="fp32"), envs, [1, 2], torch.device("cpu"), 1)
    advice = FIRST_UPDATE.format("TunedNetwork")

    tuned = TunedNetwork(spec, module.state_dict())
    outputs, inputs = tuned.forward(frames)
    defined = torch.column_stack(forward(module, frames.permute(0, 3, 1, 2)))
    assert relative_error(outputs, defined.detach()) < 1e-4, advice

    small, *factors = tuned.backward(output_gradient, inputs)
    hidden = tuned.hidden_weight_gradient(*factors)
    gradients = tuned.layout.unpack(torch.cat([hidden.flatten(), small]))
    defined.backward(output_gradient)
    for name, parameter in trainable(module).items():
        # A ReLU that rounds to the other side of zero moves a gradient far more than an output.
        assert relative_error(gradients[name], parameter.grad) < 0.05, advice


@pytest.mark.parametrize("name", ["ppo", "impala"])
def test_the_shipped_losses_are_sums_over_their_rows(name):
    algorithm = ALGORITHMS[name](resolved(algorithm=name, num_envs=4))
    assert find_obstacle_in_loss(algorithm, actions=4) is None


# Edits to the files


@pytest.fixture
def edited_after(tmp_path, monkeypatch):
    """Replace a text in a copy of a file, and return the definitions that then count as edited."""

    def forget_the_sources():
        source.read_module.cache_clear()
        source_of.cache_clear()

    def edited_after(file, old, new):
        for package in ("algorithms", "networks"):
            shutil.copytree(PACK / "ppo_atari" / package, tmp_path / "ppo_atari" / package)
        path = tmp_path / "ppo_atari" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        monkeypatch.setattr(source, "_IMPORT_ROOT", tmp_path)
        forget_the_sources()
        return {name for name, digest in DIGESTS.items() if source_of(name).digest != digest}

    yield edited_after
    forget_the_sources()


LAST_LINE = "remember_definitions(__name__)\n"


@pytest.mark.parametrize(
    ("file", "old", "new", "edited"),
    [
        ("algorithms/ppo.py", "mean(-gain)", "mean(gain)", {"Ppo"}),
        ("algorithms/ppo.py", "* config.gae_lambda", "", {"Ppo"}),
        ("algorithms/ppo.py", LAST_LINE, f"Ppo.objective = None\n{LAST_LINE}", {"Ppo"}),
        ("algorithms/base.py", "-(logits.softmax", "(logits.softmax", {"Ppo", "Impala"}),
        ("algorithms/optimisers.py", "optim.Adam(", "optim.AdamW(", {"Adam"}),
        ("algorithms/optimisers.py", "EPSILON = 1e-6", "EPSILON = 1e-5", {"Adam", "RmsProp"}),
        ("networks/models.py", "\nHIDDEN = 512", "\nHIDDEN = 256", {"NatureCnn"}),
        ("networks/models.py", "import functional", "import quantized as functional", {"ResNet"}),
        ("networks/base.py", "frames / 255", "frames / 256", {"NatureCnn", "ResNet"}),
        ("algorithms/ppo.py", "the paper's clipped", "the clipped", set()),
        ("algorithms/ppo.py", "mean(-gain),", "mean(\n-gain  # A comment.\n),", set()),
        ("algorithms/ppo.py", "config: RunConfig", "config: object", set()),
        ("networks/models.py", LAST_LINE, f"A, B = 1, 2\nclass New: ...\n{LAST_LINE}", set()),
    ],
)
def test_an_edit_counts_for_the_definitions_that_use_it(edited_after, file, old, new, edited):
    assert edited_after(file, old, new) == edited


@pytest.mark.parametrize(("algorithm", "is_changed"), [("ppo", True), ("impala", False)])
def test_an_edit_changes_the_workloads_that_train_it(edited_after, algorithm, is_changed):
    edited_after("algorithms/ppo.py", "mean(-gain)", "mean(gain)")
    changes = workload_changes(LauncherInfo(workload_flags=["--algorithm", algorithm]))
    edit = f"Ppo edited ({source_of('Ppo').digest})"
    assert changes == ({"definitions": ["shipped", edit]} if is_changed else {})


# Patches at run time


def other_function(*_):
    pass


@pytest.mark.parametrize(
    ("holder", "name", "value", "patched"),
    [
        (Ppo, "losses", other_function, {Ppo}),
        (Ppo, "objective", other_function, {Ppo}),  # It inherits this one.
        (Ppo.losses, "__code__", other_function.__code__, {Ppo}),
        (Ppo.optimiser, "epsilon", 1e-8, {Ppo}),
        (ppo, "entropy", other_function, {Ppo}),
        (base.Losses, "total", other_function, {Ppo, Impala}),
        (optimisers, "NORM_EPSILON", 1.0, {Adam, RmsProp}),
        (Adam, "in_torch", other_function, {Adam}),
        (models, "HIDDEN", 64, {NatureCnn}),
        (models, "heads_in_float32", other_function, {NatureCnn, ResNet}),
        (NatureCnn, "__call__", other_function, {NatureCnn}),
        (models.Stage, "forward", other_function, {ResNet}),
    ],
)
def test_a_patch_counts_until_it_is_undone(holder, name, value, patched):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(holder, name, value)
        assert {definition for definition in CLASSES if not is_shipped(definition)} == patched
    assert all(map(is_shipped, CLASSES))


def test_only_a_shipped_optimiser_has_a_flat_step():
    rule = Adam(epsilon=1e-8)
    assert has_flat_step(rule)
    rule.in_torch = torch.optim.AdamW
    assert not has_flat_step(rule)
    assert not has_flat_step(type("Adam", (Adam,), {})(epsilon=1e-8))
