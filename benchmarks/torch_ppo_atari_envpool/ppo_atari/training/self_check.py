"""The self-checks of one run, and their verdict, which all ranks share."""

import itertools
import math

import numpy as np

from ppo_atari.engines.base import Engine
from ppo_atari.errors import Diverged
from ppo_atari.results.records import SelfCheckOutcome
from ppo_atari.runtime.device import is_accelerator
from ppo_atari.training.check_inputs import (
    fresh_state,
)
from ppo_atari.training.check_tolerances import Comparisons, Error, largest
from ppo_atari.training.check_trial import Trial
from ppo_atari.training.whole_device import errors_of_every_element

# The checks of one run, and their verdict, which all ranks share.


# The first step is large enough for the second trial to notice an actor that keeps old weights.
FIRST_LEARNING_RATE, TRIALS = 4e-4, 2
_MOST_NAMED = 3


class SelfCheck:
    def __init__(self, engine: Engine, rank: int) -> None:
        self._engine, self._rank = engine, rank
        self._errors: list[Error] = []
        self._moments: list[str] = []

    def run(self, moment: str) -> None:
        """Raises Diverged on every rank if any has a mismatch."""
        by_rank = self._engine.ranks.gather(self._measure())
        self._moments.append(moment)
        self._errors += [error for errors in by_rank for error in errors]
        if mismatches := _describe_mismatches(by_rank):
            raise Diverged(
                f"the self-check {moment} the measurement failed. Against plain PyTorch on the "
                f"CPU, {mismatches}. Suspect the device, its driver, or --compile and "
                "--cudagraphs if given. To run without the check, give --no-self-check"
            )

    def outcome(self) -> SelfCheckOutcome | None:
        if not self._moments:
            return None
        errors = largest(self._errors)
        return SelfCheckOutcome(
            passed=all(error.excess <= 1 for error in errors.values()),
            checked=list(self._moments),
            errors={name: e.size if e.size < math.inf else None for name, e in errors.items()},
            tolerances={name: error.tolerance for name, error in errors.items()},
        )

    def _measure(self) -> list[Error]:
        """Leaves the engine's state as it was, and its envs untouched."""
        engine, comparisons = self._engine, Comparisons()
        # Not the run's seed: whether a machine passes should not depend on it.
        of_all_ranks = np.random.default_rng(len(self._moments))
        generator = of_all_ranks.spawn(self._rank + 1)[-1]
        saved = engine.state()
        engine.load(fresh_state(engine, saved, of_all_ranks))
        learning_rate = FIRST_LEARNING_RATE
        for _ in range(TRIALS):
            trial = Trial(engine, generator, comparisons)
            trial.act()
            learning_rate = trial.learn(learning_rate) / 4
        engine.load(saved)
        if not is_accelerator(engine.device):
            return comparisons.errors()
        whole = errors_of_every_element(engine, engine.ranks.check)
        return [*comparisons.errors(), *(Error(*one) for one in whole)]


def _describe_mismatches(by_rank: list[list[Error]]) -> str:
    """In the order of the computation, since the first wrong tensor spoils those after it."""
    found = [
        _describe(error) + (f" on rank {rank}" if len(by_rank) > 1 else "")
        for same_tensor in itertools.zip_longest(*by_rank)
        for rank, error in enumerate(same_tensor)
        if error and error.excess > 1
    ]
    more = f", and {len(found) - _MOST_NAMED} more differ" if len(found) > _MOST_NAMED else ""
    return ", ".join(found[:_MOST_NAMED]) + more


def _describe(error: Error) -> str:
    if error.size == math.inf:
        return f"'{error.tensor}' is not finite"
    return f"'{error.tensor}' is off by {error.size:.2g} (at most {error.tolerance:g} is allowed)"
