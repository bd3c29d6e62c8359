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
    layers = sum(any(True for _ in one.parameters(recurse=False)) for one in network.modules())
    return (_FOR_FEW_LAYERS if layers <= _FEW_LAYERS else _FOR_MANY_LAYERS)[precision]


class Error(NamedTuple):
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
        """The error is relative to the expected norm, or to `least_norm` if that is larger."""
        expected = expected.double()
        difference = float((actual.cpu().double() - expected).norm())
        norm = max(float(expected.norm()), least_norm, 1e-30)
        differences, norms, _ = self._sums.get(tensor, (0.0, 0.0, tolerance))
        self._sums[tensor] = math.hypot(differences, difference), math.hypot(norms, norm), tolerance

    def errors(self) -> list[Error]:
        return [
            Error(tensor, difference / norm if math.isfinite(difference) else math.inf, tolerance)
            for tensor, (difference, norm, tolerance) in self._sums.items()
        ]


def largest(errors: Iterable[Error]) -> dict[str, Error]:
    """By tensor, in the order in which the tensors first come."""
    found: dict[str, Error] = {}
    for error in errors:
        found[error.tensor] = max(error, found.get(error.tensor, error))
    return found
