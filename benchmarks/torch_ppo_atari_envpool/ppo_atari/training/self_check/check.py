"""The self-checks of one run, and their verdict, which all ranks share."""

import itertools
import math

import numpy as np

from ppo_atari.engines.base import Engine
from ppo_atari.errors import Diverged
from ppo_atari.results.records import SelfCheckOutcome
from ppo_atari.runtime.device import is_accelerator
from ppo_atari.training.self_check.inputs import fresh_state
from ppo_atari.training.self_check.tolerances import Comparisons, TensorError, largest
from ppo_atari.training.self_check.trial import Trial
from ppo_atari.training.self_check.whole_device import errors_of_every_element

# The first step is large enough for the second trial to notice an actor that keeps old weights.
FIRST_LEARNING_RATE = 4e-4
TRIALS = 2
_MOST_NAMED = 3


class SelfCheck:
    """Compares an engine with plain PyTorch on the CPU, and keeps the errors of each check."""

    def __init__(self, engine: Engine, rank: int) -> None:
        self._engine = engine
        self._rank = rank
        self._errors: list[TensorError] = []
        self._moments: list[str] = []

    def run(self, moment: str) -> None:
        """Check the engine, and raise Diverged on every rank if any rank has a mismatch."""
        by_rank = self._engine.ranks.gather(self._measure())
        self._moments.append(moment)
        for errors in by_rank:
            self._errors += errors
        mismatches = _describe_mismatches(by_rank)
        if mismatches:
            raise Diverged(
                f"the self-check {moment} the measurement failed. Against plain PyTorch on the "
                f"CPU, {mismatches}. Suspect the device or its driver. To rule out torch's "
                "own features, run with --no-cudagraphs and without --compile"
            )

    def outcome(self) -> SelfCheckOutcome | None:
        if not self._moments:
            return None
        errors = largest(self._errors)
        sizes: dict[str, float | None] = {}
        for name, error in errors.items():
            sizes[name] = error.size if math.isfinite(error.size) else None
        return SelfCheckOutcome(
            passed=all(error.excess <= 1 for error in errors.values()),
            checked=list(self._moments),
            errors=sizes,
            tolerances={name: error.tolerance for name, error in errors.items()},
        )

    def _measure(self) -> list[TensorError]:
        """Return this rank's errors. The engine's state and its envs are left as they were."""
        engine = self._engine
        comparisons = Comparisons()
        # Not the run's seed: whether a machine passes should not depend on it.
        common_generator = np.random.default_rng(len(self._moments))
        rank_generator = common_generator.spawn(self._rank + 1)[-1]
        saved = engine.state()
        engine.load(fresh_state(engine, saved, common_generator))
        learning_rate = FIRST_LEARNING_RATE
        for _ in range(TRIALS):
            trial = Trial(engine, rank_generator, comparisons)
            trial.act()
            learning_rate = trial.learn(learning_rate) / 4
        engine.load(saved)
        errors = comparisons.errors()
        if is_accelerator(engine.device):
            errors += errors_of_every_element(engine, engine.ranks.check)
        return errors


def _describe_mismatches(by_rank: list[list[TensorError]]) -> str:
    """Name the first mismatches in the order of the computation, since one spoils the next."""
    mismatches = []
    for errors_of_a_tensor in itertools.zip_longest(*by_rank):
        for rank, error in enumerate(errors_of_a_tensor):
            if error and error.excess > 1:
                where = f" on rank {rank}" if len(by_rank) > 1 else ""
                mismatches.append(_describe(error) + where)
    text = ", ".join(mismatches[:_MOST_NAMED])
    if len(mismatches) > _MOST_NAMED:
        text += f", and {len(mismatches) - _MOST_NAMED} more differ"
    return text


def _describe(error: TensorError) -> str:
    if error.size == math.inf:
        return f"'{error.tensor}' is not finite"
    return f"'{error.tensor}' is off by {error.size:.2g} (at most {error.tolerance:g} is allowed)"
