"""The learning algorithms, by the names that --algorithm takes."""

from collections.abc import Callable
from inspect import isabstract, signature
from typing import Any

from ppo_atari.algorithms.base import Algorithm, Targets
from ppo_atari.algorithms.impala import Impala
from ppo_atari.algorithms.optimisers import Optimiser
from ppo_atari.algorithms.ppo import Ppo
from ppo_atari.config import ResolvedConfig
from ppo_atari.errors import Refused

AlgorithmFactory = Callable[[ResolvedConfig], Algorithm[Any]]
"""A subclass of Algorithm, or a function that makes an algorithm from a run's flags."""

ALGORITHMS: dict[str, type[Algorithm[Any]]] = {"ppo": Ppo, "impala": Impala}


def check_factory(factory: object) -> None:
    """Refuse what cannot make an algorithm, as far as that shows without calling it."""
    is_another_class = isinstance(factory, type) and not issubclass(factory, Algorithm)
    if is_another_class or not callable(factory):
        raise Refused(
            f"algorithm is {factory!r}: give a subclass of Algorithm, or a function that makes one "
            "from the flags. A name such as 'impala' goes in the Config"
        )
    if isabstract(factory):
        missing = ", ".join(sorted(factory.__abstractmethods__))  # type: ignore[attr-defined]
        raise Refused(f"algorithm lacks {missing}: define those, or inherit them from Ppo")


def make_algorithm(config: ResolvedConfig, own: AlgorithmFactory | None = None) -> Algorithm[Any]:
    """Make the algorithm that the flags name, or a caller's own in its place."""
    if own is None:
        return ALGORITHMS[config.algorithm](config)
    try:
        signature(own).bind(config)
    except TypeError as error:
        raise Refused(f"algorithm cannot be made from the flags alone: {error}") from None
    algorithm = own(config)
    name = type(algorithm).__name__
    if not isinstance(algorithm, Algorithm):
        raise Refused(f"algorithm gave a {name}: make it return an Algorithm")
    if getattr(algorithm, "config", None) != config:
        raise Refused(f"{name} must pass the flags that it is given, unchanged, to Algorithm")
    has_targets = issubclass(getattr(algorithm, "targets_type", object), Targets)
    if not (has_targets and isinstance(getattr(algorithm, "optimiser", None), Optimiser)):
        raise Refused(
            f"{name} needs a targets_type, and as its optimiser an instance of "
            "ppo_atari.algorithms.optimisers.Optimiser, such as Adam(epsilon=1e-5)"
        )
    # The flag decides how the batch is cut, and which other flags there are.
    for flag_value, shipped in (("ppo", Ppo), ("impala", Impala)):
        if isinstance(algorithm, shipped) and config.algorithm != flag_value:
            raise Refused(
                f"{name} is built on {shipped.__name__}: give Config(algorithm={flag_value!r})"
            )
    return algorithm
