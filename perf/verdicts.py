"""How often `fleet` is wrong, on made-up fleets: `python -m perf.verdicts [FLEETS]`.

A healthy fleet has a spread between its GPUs, a slower slot on every node, a few corrected ECC
errors, and one pause that all nodes share in their first attempt. It is judged after one more
attempt of its inconclusive nodes, in which a bad GPU keeps its fault.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ppo_atari.analysis.reading.rows import Measurement, Workload
from ppo_atari.analysis.verdicts.attempts import Attempt, attempt_of
from ppo_atari.analysis.verdicts.findings import Verdict
from ppo_atari.analysis.verdicts.fleet import Fleet, Terms
from ppo_atari.config.flags import TrainingFlags
from ppo_atari.results.output_folder import LoggedIteration
from ppo_atari.results.records import GpuHealth, Machine, Resources, StoredResult
from ppo_atari.util.text import table

NODES, GPUS, REPEATS, RATES = 64, 8, 3, 30
STEPS, SECONDS = 16_384, 0.82
SPREAD, WIDE_SPREAD = 0.01, 0.03
SLOW_SLOT, SLOT_LOSS = 7, 0.08
PAUSE_SECONDS = 6
CHANCE_OF_CORRECTED_ERRORS = 0.005  # In one run of one GPU.
LOSS = 0.12
NODES_WITH_EACH_FAULT = 6

_UPDATE_SHARE = 0.4
_FLAGS = TrainingFlags()
_START = datetime(2026, 6, 1, tzinfo=UTC)


class Noise(NamedTuple):
    """The noise between iterations."""

    size: float
    correlation: float


NOISES = {"1.5%": Noise(0.015, 0.0), "5%, correlated by 0.7": Noise(0.05, 0.7)}
# Where a bad GPU loses its time, by repeat and iteration.
_REPEAT, _ITERATION = np.indices((REPEATS, RATES))
FAULTS: dict[str, NDArray[Any]] = {
    "steadily": np.ones((REPEATS, RATES)),
    "by pauses": _ITERATION % 15 == 7,
    "in one repeat": _REPEAT == 1,
    "by fading": _ITERATION,
}


class MadeUpFleet:
    """`faults` gives some nodes, by number, one bad GPU."""

    def __init__(
        self, generator: Generator, noise: Noise, faults: Mapping[int, str], spread: float = SPREAD
    ) -> None:
        self._generator, self._noise, self._faults = generator, noise, faults
        self._seconds = SECONDS * np.exp(spread * generator.normal(size=(NODES, GPUS)))
        self._seconds[:, SLOW_SLOT] /= 1 - SLOT_LOSS
        self._bad_slots = generator.integers(GPUS, size=NODES)
        self._pause = np.zeros((REPEATS, RATES))
        self._pause[generator.integers(REPEATS), generator.integers(RATES)] = PAUSE_SECONDS

    def judged(self) -> Fleet:
        attempts = [self._attempt(node, number=0) for node in range(NODES)]
        for node, judged in enumerate(Fleet(attempts, Terms()).nodes):
            if judged.verdict == Verdict.INCONCLUSIVE:
                attempts.append(self._attempt(node, number=1))
        return Fleet(attempts, Terms())

    def _attempt(self, node: int, number: int) -> Attempt:
        return attempt_of([row for slot in range(GPUS) for row in self._runs(node, slot, number)])

    def _series(self) -> NDArray[np.float64]:
        """Return AR(1) noise, by repeat and iteration."""
        size, correlation = self._noise
        shocks = self._generator.normal(size=(RATES, REPEATS))
        for step in range(1, RATES):
            fresh = np.sqrt(1 - correlation**2) * shocks[step]
            shocks[step] = correlation * shocks[step - 1] + fresh
        return np.asarray(size * shocks.T)

    def _runs(self, node: int, slot: int, attempt: int) -> Iterator[Measurement]:
        seconds = self._seconds[node, slot] * np.exp(self._series())
        if node in self._faults and slot == self._bad_slots[node]:
            where = FAULTS[self._faults[node]]
            seconds += where / where.sum() * seconds.sum() * LOSS / (1 - LOSS)
        # The phases also move against each other.
        update = seconds * _UPDATE_SHARE * np.exp(self._series() / 2)
        if attempt == 0:
            seconds += self._pause

        host, uuid = f"node{node}", f"GPU-{node}-{slot}"
        for repeat in range(REPEATS):
            errors = int(self._generator.random() < CHANCE_OF_CORRECTED_ERRORS)
            iterations = []
            for whole, part in zip(seconds[repeat].tolist(), update[repeat].tolist(), strict=True):
                phases = {"emulation": whole - part, "update": part}
                iterations.append(LoggedIteration(STEPS, whole, False, phases=phases))
            yield Measurement(
                run=Path(f"{host}.{attempt}"),
                name="fixed",
                launcher="a simulation",
                process=f"R{repeat}.D{slot}",
                repeat=repeat,
                host=host,
                device=str(slot),
                uuid=uuid,
                started=_START + timedelta(hours=attempt, minutes=repeat),
                workload=Workload.of({}, "fast"),
                flags=_FLAGS,
                result=StoredResult(
                    config={},
                    resources=Resources(cpu_budget=12, device="cuda:0", world_size=1),
                    machine=Machine(host, accelerator="a GPU"),
                    gpus=[GpuHealth(uuid, corrected_ecc_errors=errors)],
                ),
                iterations=iterations,
            )


def _says_too_wide(fleet: Fleet) -> bool:
    return any(judge.spread_is_too_wide for judge in fleet.judges.values())


def error_rates(noise: Noise, fleets: int, bad_fleets: int, wide_fleets: int) -> dict[str, float]:
    """Judge so many healthy fleets, fleets with bad GPUs, and fleets with a wide spread."""
    generator = np.random.default_rng(0)
    counts: Counter[object] = Counter()
    for _ in range(fleets):
        fleet = MadeUpFleet(generator, noise, {}).judged()
        counts["fail"] += fleet.verdict == Verdict.FAIL
        counts["inconclusive"] += len(fleet.hosts(Verdict.INCONCLUSIVE))
        counts["false warning"] += _says_too_wide(fleet)
    faults = dict(enumerate([*FAULTS] * NODES_WITH_EACH_FAULT))
    for _ in range(bad_fleets):
        nodes = MadeUpFleet(generator, noise, faults).judged().nodes
        counts.update((fault, nodes[node].verdict) for node, fault in faults.items())
    for _ in range(wide_fleets):
        counts["warning"] += _says_too_wide(MadeUpFleet(generator, noise, {}, WIDE_SPREAD).judged())

    bad_gpus = NODES_WITH_EACH_FAULT * bad_fleets
    rates = {
        "healthy fleets with a node that fails": counts["fail"] / fleets,
        "healthy nodes that are inconclusive": counts["inconclusive"] / (fleets * NODES),
        "healthy fleets whose spread is called too wide": counts["false warning"] / fleets,
        "fleets with 3% of spread that are told so": counts["warning"] / wide_fleets,
    }
    for fault in FAULTS:
        rates[f"bad GPUs that pass, slow {fault}"] = counts[fault, Verdict.PASS] / bad_gpus
        rates[f"bad GPUs that fail, slow {fault}"] = counts[fault, Verdict.FAIL] / bad_gpus
    return rates


def main(fleets: int = 80) -> None:
    counts = fleets, max(1, fleets // 2), max(1, fleets // 8)
    columns = [error_rates(noise, *counts) for noise in NOISES.values()]
    rows = [[name, *(f"{column[name]:.2%}" for column in columns)] for name in columns[0]]
    print(table([["noise between iterations", *NOISES], *rows]))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
