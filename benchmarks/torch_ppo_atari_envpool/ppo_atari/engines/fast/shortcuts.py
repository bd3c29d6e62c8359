"""Hand-written twins of PPO's derivative and of the optimisers, and the gate before them.

`algorithms/` holds the definitions. At every start a twin is compared with its definition on
made-up numbers, and runs only if the two agree. So an edit to a definition is what gets trained.
The Nature CNN's twin, in tuned.py, passes the same gate.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from ppo_atari.algorithms.base import Algorithm, log_prob
from ppo_atari.algorithms.optimisers import Adam, Optimiser, PlainOptimiser, RmsProp, clip_divisor
from ppo_atari.algorithms.ppo import Ppo, PpoTargets
from ppo_atari.config import RunConfig

log = logging.getLogger(__name__)
aten = torch.ops.aten

OutputGradient = Callable[[Tensor, Tensor], Tensor]
"""As `Algorithm.output_gradient`."""

_TRIAL_ROWS = 256
_TOLERANCE = 1e-6  # These trials are in float64, so even a slight edit shows.


def agree(pairs: Callable[[], Sequence[tuple[Tensor, Tensor]]], tolerance: float) -> bool:
    """Whether each twin's result, first in its pair, is within this share of the definition's."""
    try:
        return all(bool((x - true).norm() <= tolerance * true.norm()) for x, true in pairs())
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return False  # An edit has left the twin with parts that do not fit.


def _spread(generator: torch.Generator, *shape: int, decades: tuple[int, int]) -> Tensor:
    """Numbers whose rows differ widely in size, so that they reach any clip or epsilon."""
    sizes = torch.empty(shape[0], *[1] * len(shape[1:]), dtype=torch.float64)
    sizes = 10 ** sizes.uniform_(*decades, generator=generator)
    return sizes * torch.randn(shape, dtype=torch.float64, generator=generator)


# The derivative of the loss


def output_gradient_of(algorithm: Algorithm[Any], actions: int) -> OutputGradient:
    if type(algorithm) is Ppo:
        if agree(partial(_both_derivatives, algorithm, actions), _TOLERANCE):
            return partial(ppo_output_gradient, algorithm.config)
        log.warning("PPO's loss differs from its hand-written derivative, so autograd derives it")
    return algorithm.output_gradient


def ppo_output_gradient(config: RunConfig, outputs: Tensor, packed: Tensor) -> Tensor:
    """It makes far fewer kernel calls than autograd does, and a GPU waits for each."""
    rows = PpoTargets(*packed.split(1, dim=1))
    log_probs, value = outputs[:, :-1].log_softmax(1), outputs[:, -1:]
    action, cost = rows.action.long(), -rows.advantage
    beyond_the_clip = partial(functional.softshrink, lambd=config.clip_coef)

    change = (log_probs.gather(1, action) - rows.old_log_prob).expm1_()  # The ratio, less 1.
    pull = _unless_negative(cost * beyond_the_clip(change), cost.addcmul(cost, change))
    # The entropy's part is ent_coef * p * log p, which ELU's derivative gives in one kernel.
    gradient = aten.elu_backward.default(log_probs, config.ent_coef, 1, 1, False, log_probs)
    gradient.scatter_add_(1, action, pull)
    gradient = torch._log_softmax_backward_data(gradient, log_probs, 1, outputs.dtype)

    error = value - rows.returns
    if config.clip_vloss:  # The clipped value's error is `error - excess`, and the larger counts.
        excess = beyond_the_clip(value - rows.old_value)
        error = _unless_negative(excess * error.sub(excess, alpha=0.5), error)
    return torch.cat([gradient, config.vf_coef * error], dim=1).mul_(rows.weight)


def _unless_negative(sign: Tensor, gradient: Tensor) -> Tensor:
    """Zero where `sign` is negative, in one kernel."""
    return aten.threshold_backward.default(gradient, sign, -1e-30)


def _both_derivatives(algorithm: Ppo, actions: int) -> list[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    draw = partial(_spread, generator, _TRIAL_ROWS)
    logits, value = draw(actions, decades=(-2, 1)), draw(decades=(-2, 2))
    action = torch.randint(actions, (_TRIAL_ROWS,), generator=generator)
    rows = PpoTargets(
        action=action,
        weight=draw(decades=(0, 0)).abs(),
        old_log_prob=log_prob(logits, action) + draw(decades=(-2, 1)).clamp(-4, 4),
        old_value=value + draw(decades=(-2, 1)),
        returns=value + draw(decades=(-2, 2)),
        advantage=draw(decades=(-2, 2)),
    )
    given = torch.cat([logits, value[:, None]], dim=1), torch.stack(rows.columns(), dim=1)
    return [(ppo_output_gradient(algorithm.config, *given), algorithm.output_gradient(*given))]


# The optimisers, on flat buffers and with no read from the device


class StepScalars(NamedTuple):
    steps: Tensor
    """It already counts this step."""
    learning_rate: Tensor
    clip_divisor: Tensor


def flat_step(
    rule: Optimiser, weights: Tensor, gradient: Tensor, state: Sequence[Tensor], now: StepScalars
) -> None:
    """It clips the gradient, and changes it, the weights and the state in place."""
    _FLAT_STEPS[type(rule)](rule, weights, gradient, state, now)


def _adam_step(
    rule: Adam, weights: Tensor, gradient: Tensor, state: Sequence[Tensor], now: StepScalars
) -> None:
    (first, second), (steps, rate, divisor) = state, now
    # torch.compile cannot trace the fused kernel, and fuses the formula itself.
    if (
        torch.compiler.is_compiling()
        or weights.device.type not in _get_fused_kernels_supported_devices()
    ):
        gradient /= divisor
        first.lerp_(gradient, 1 - rule.betas[0])
        second.lerp_(gradient.square(), 1 - rule.betas[1])
        first_bias, second_bias = (1 - beta**steps for beta in rule.betas)
        weights -= rate / first_bias * first / ((second / second_bias).sqrt() + rule.epsilon)
        return
    # The kernel behind torch.optim.Adam(fused=True), without that class's Python.
    torch._fused_adam_(
        [weights],
        [gradient],
        [first],
        [second],
        [],
        [steps],
        lr=rate,
        beta1=rule.betas[0],
        beta2=rule.betas[1],
        weight_decay=0.0,
        eps=rule.epsilon,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
    )


def _rms_prop_step(
    rule: RmsProp, weights: Tensor, gradient: Tensor, state: Sequence[Tensor], now: StepScalars
) -> None:
    (second,) = state
    gradient /= now.clip_divisor
    second.mul_(rule.decay).addcmul_(gradient, gradient, value=1 - rule.decay)
    step_size = second.sqrt().add_(rule.epsilon).reciprocal_().mul_(now.learning_rate)
    weights.addcmul_(gradient, step_size, value=-1)


_FLAT_STEPS: dict[type[Optimiser], Callable[..., None]] = {
    Adam: _adam_step,
    RmsProp: _rms_prop_step,
}


def _both_optimisers(rule: Optimiser) -> list[tuple[Tensor, Tensor]]:
    """An optimiser may treat filters, matrices and biases apart. Every third step clips."""
    generator, rate, max_norm = torch.Generator().manual_seed(0), 0.125, 0.5
    shapes = {"filters": (2, 2, 3, 3), "matrix": (6, 6), "bias": (36,)}
    first = _spread(generator, 36 * len(shapes), decades=(0, 1))
    defined, flat = first.clone(), first.clone()
    parameters = {x: own.view(shapes[x]) for x, own in zip(shapes, defined.split(36), strict=True)}
    plain = PlainOptimiser(rule, parameters, max_norm)
    state = [torch.zeros_like(flat) for _ in rule.state_names]
    for step, largest in enumerate((1, -2, -1) * 4, start=1):
        gradient = _spread(generator, len(flat), decades=(-8, largest))
        for parameter, own in zip(parameters.values(), gradient.split(36), strict=True):
            parameter.grad = own.view_as(parameter).clone()
        plain.step(rate)
        divisor = clip_divisor(gradient.norm(), max_norm).float()
        now = StepScalars(torch.tensor(float(step)), torch.tensor(rate), divisor)
        flat_step(rule, flat, gradient, state, now)
    return [(flat - first, defined - first)]


# What the fast engine cannot run at all


def obstacle(algorithm: Algorithm[Any], actions: int) -> str | None:
    """Why only the reference engine can train this algorithm as it is defined, if that is so."""
    if not agree(partial(_both_optimisers, algorithm.optimiser), _TOLERANCE):
        name = type(algorithm.optimiser).__name__
        return f"the optimiser {name} has no equal twin in engines/fast/shortcuts.py"
    if not agree(partial(_in_halves_and_whole, algorithm, actions), 1e-4):
        return "the loss is not a sum over its rows, so threads cannot share a minibatch"
    return None


def _in_halves_and_whole(algorithm: Algorithm[Any], actions: int) -> list[tuple[Tensor, Tensor]]:
    half = 2 * algorithm.inseparable_rows
    outputs = torch.randn(2 * half, actions + 1, generator=torch.Generator().manual_seed(0))
    places, generator = torch.arange(2 * half), np.random.default_rng(0)
    rows = algorithm.check_targets(outputs[:, :-1], outputs[:, -1], places, generator)
    packed = algorithm.normalised(rows, lambda own: own).packed()
    halves = map(algorithm.output_gradient, outputs.split(half), packed.split(half))
    return [(torch.cat(list(halves)), algorithm.output_gradient(outputs, packed))]
