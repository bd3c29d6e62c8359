"""How far the self-check lets a device's tensors be from the CPU's."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from ppo_atari.results.records import excess


class Tolerances(NamedTuple):
    """Relative errors. docs/self-check.md sets them beside those of healthy runs."""

    outputs: float
    gradient: float
    optimiser: float = 0.01


# Rounding moves a few ReLUs across zero, so a gradient is off by about the root of what the
# outputs are. fp32 leaves room for Winograd and FFT convolutions.
_FOR_FEW_LAYERS = {
    "fp32": Tolerances(outputs=0.005, gradient=0.08),
    "tf32": Tolerances(outputs=0.02, gradient=0.2),
    "bf16": Tolerances(outputs=0.05, gradient=0.5),
}
# The errors add up from layer to layer. The Nature CNN has 6, and the ResNet 18.
_FEW_LAYERS = 8
_FOR_MANY_LAYERS = {
    "fp32": Tolerances(outputs=0.01, gradient=0.25),
    "tf32": Tolerances(outputs=0.04, gradient=0.5),
    "bf16": Tolerances(outputs=0.08, gradient=0.7),
}


def tolerances_for(network: nn.Module, precision: str) -> Tolerances:
    """Return the tolerances for a network of this depth, in this precision."""
    layers = [module for module in network.modules() if list(module.parameters(recurse=False))]
    if len(layers) <= _FEW_LAYERS:
        return _FOR_FEW_LAYERS[precision]
    return _FOR_MANY_LAYERS[precision]


class TensorError(NamedTuple):
    tensor: str
    size: float
    """Infinite if the tensor was not finite."""
    tolerance: float

    @property
    def excess(self) -> float:
        return excess(self.size, self.tolerance)


class Comparisons:
    """Each tensor's error over all trials, so that none depends on one value that is near 0."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float, float]] = {}

    def add(
        self, tensor: str, actual: Tensor, expected: Tensor, tolerance: float, least_norm: float = 0
    ) -> None:
        """Add a trial's error, relative to the expected norm or `least_norm` if that is larger."""
        expected = expected.double()
        difference = float((actual.cpu().double() - expected).norm())
        norm = max(float(expected.norm()), least_norm, 1e-30)
        earlier_difference, earlier_norm, _ = self._sums.get(tensor, (0.0, 0.0, tolerance))
        total_difference = math.hypot(earlier_difference, difference)
        total_norm = math.hypot(earlier_norm, norm)
        self._sums[tensor] = (total_difference, total_norm, tolerance)

    def errors(self) -> list[TensorError]:
        errors = []
        for tensor, (difference, norm, tolerance) in self._sums.items():
            size = difference / norm if math.isfinite(difference) else math.inf
            errors.append(TensorError(tensor, size, tolerance))
        return errors


def largest(errors: Iterable[TensorError]) -> dict[str, TensorError]:
    """Return each tensor's largest error, in the order in which the tensors first come."""
    by_tensor: dict[str, TensorError] = {}
    for error in errors:
        by_tensor[error.tensor] = max(error, by_tensor.get(error.tensor, error))
    return by_tensor
