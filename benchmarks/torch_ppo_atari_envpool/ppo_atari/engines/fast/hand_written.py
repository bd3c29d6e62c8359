"""Hand-written versions of PPO's derivative and of the optimisers.

`algorithms/` holds the definitions. These versions run only in place of the shipped ones, with
which the tests compare them. So an edit to a definition is what gets trained.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from ppo_atari.algorithms.base import Algorithm
from ppo_atari.algorithms.optimisers import Adam, Optimiser, RmsProp
from ppo_atari.algorithms.ppo import Ppo, PpoTargets
from ppo_atari.config import RunConfig
from ppo_atari.definitions.shipped import is_shipped

aten = torch.ops.aten

OutputGradient = Callable[[Tensor, Tensor], Tensor]
"""Computes what `Algorithm.output_gradient` does."""


def is_as_shipped(algorithm: Algorithm[Any]) -> bool:
    """Tell whether the algorithm is of a shipped class, and has no method of its own."""
    return is_shipped(type(algorithm)) and not any(map(callable, vars(algorithm).values()))


def has_hand_written_derivative(algorithm: Algorithm[Any]) -> bool:
    return type(algorithm) is Ppo and is_as_shipped(algorithm)


def output_gradient_of(algorithm: Algorithm[Any]) -> OutputGradient:
    if has_hand_written_derivative(algorithm):
        return partial(ppo_output_gradient, algorithm.config)
    return algorithm.output_gradient


def ppo_output_gradient(config: RunConfig, outputs: Tensor, packed: Tensor) -> Tensor:
    """Return the loss's gradient in far fewer kernels than autograd, since a GPU waits for each."""
    rows = PpoTargets(*packed.split(1, dim=1))
    log_probs = outputs[:, :-1].log_softmax(1)
    value = outputs[:, -1:]
    action = rows.action.long()
    cost = -rows.advantage
    beyond_the_clip = partial(functional.softshrink, lambd=config.clip_coef)

    ratio_less_1 = (log_probs.gather(1, action) - rows.old_log_prob).expm1_()
    # The gradient for the action's log-probability is cost * ratio, unless the clip holds it.
    action_gradient = _unless_negative(
        sign=cost * beyond_the_clip(ratio_less_1), gradient=cost.addcmul(cost, ratio_less_1)
    )
    # The entropy's part is ent_coef * p * log p, which ELU's derivative gives in one kernel.
    gradient = aten.elu_backward.default(log_probs, config.ent_coef, 1, 1, False, log_probs)
    gradient.scatter_add_(1, action, action_gradient)
    gradient = torch._log_softmax_backward_data(gradient, log_probs, 1, outputs.dtype)

    error = value - rows.returns
    if config.clip_vloss:  # The clipped value's error is `error - excess`, and the larger counts.
        excess = beyond_the_clip(value - rows.old_value)
        error = _unless_negative(excess * error.sub(excess, alpha=0.5), error)
    return torch.cat([gradient, config.vf_coef * error], dim=1).mul_(rows.weight)


def _unless_negative(sign: Tensor, gradient: Tensor) -> Tensor:
    """Return the gradient with zeros where `sign` is negative, in one kernel."""
    return aten.threshold_backward.default(gradient, sign, -1e-30)


class StepScalars(NamedTuple):
    steps: Tensor
    """The count of steps, including this one."""
    learning_rate: Tensor
    clip_divisor: Tensor


def has_flat_step(rule: Optimiser) -> bool:
    """Return whether `flat_step` computes what this optimiser does. Its settings may be any."""
    has_its_own_method = "in_torch" in vars(rule)
    return is_shipped(type(rule)) and not has_its_own_method


def flat_step(
    rule: Optimiser, weights: Tensor, gradient: Tensor, state: Sequence[Tensor], now: StepScalars
) -> None:
    """Clip the gradient and take one step, in place on flat buffers, with no read from a device."""
    _FLAT_STEPS[type(rule)](rule, weights, gradient, state, now)


def _adam_step(
    rule: Adam, weights: Tensor, gradient: Tensor, state: Sequence[Tensor], now: StepScalars
) -> None:
    first, second = state
    steps, rate, divisor = now
    # torch.compile cannot trace the fused kernel, and fuses the formula itself.
    if (
        torch.compiler.is_compiling()
        or weights.device.type not in _get_fused_kernels_supported_devices()
    ):
        gradient /= divisor
        first.lerp_(gradient, 1 - rule.betas[0])
        second.lerp_(gradient.square(), 1 - rule.betas[1])
        first_bias = 1 - rule.betas[0] ** steps
        second_bias = 1 - rule.betas[1] ** steps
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
