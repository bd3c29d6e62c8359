"""How often `fleet` is wrong, on made-up fleets: `python -m perf.verdicts [FLEETS]`."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ppo_atari.commands.fleet.judging import Node, Terms, judge
from ppo_atari.commands.fleet.nodes import nodes_of
from ppo_atari.commands.fleet.yardstick import yardsticks_of
from ppo_atari.config.flags import TrainingFlags
from ppo_atari.measurements.findings import Verdict
from ppo_atari.measurements.rows import Measurement, Workload
from ppo_atari.results.output_folder import LoggedIteration
from ppo_atari.results.records import GpuHealth, Machine, Resources, StoredResult
from ppo_atari.util.text import table

NODES, GPUS, REPEATS, RATES = 64, 8, 3, 30
STEPS, SECONDS, SPREAD, LOSS = 16_384, 0.82, 0.005, 0.12
_UPDATE_SHARE = 0.4
_FLAGS, _START = TrainingFlags(), datetime(2026, 6, 1, tzinfo=UTC)


class Noise(NamedTuple):
    """Between iterations."""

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


def _series(generator: Generator, noise: Noise) -> NDArray[np.float64]:
    shocks = generator.normal(size=(RATES, REPEATS))
    for at in range(1, RATES):
        fresh = np.sqrt(1 - noise.correlation**2) * shocks[at]
        shocks[at] = noise.correlation * shocks[at - 1] + fresh
    return np.asarray(noise.size * shocks.T)


def _gpu(
    host: str, device: int, generator: Generator, noise: Noise, fault: str | None
) -> Iterator[Measurement]:
    seconds = SECONDS * np.exp(SPREAD * generator.normal() + _series(generator, noise))
    if fault:
        seconds += FAULTS[fault] / FAULTS[fault].sum() * seconds.sum() * LOSS / (1 - LOSS)
    # The phases also move against each other.
    update = _UPDATE_SHARE * np.exp(_series(generator, noise) / 2)
    uuid = f"GPU-{host}-{device}"
    result = StoredResult(
        config={},
        resources=Resources(cpu_budget=12, device="cuda:0", world_size=1),
        machine=Machine(host, accelerator="a GPU"),
        gpus=[GpuHealth(uuid)],
    )
    for repeat in range(REPEATS):
        yield Measurement(
            run=Path(host),
            name="fixed",
            launcher="a simulation",
            process=f"R{repeat}.D{device}",
            repeat=repeat,
            host=host,
            device=str(device),
            uuid=uuid,
            started=_START + timedelta(minutes=repeat),
            workload=Workload.of({}, "fast"),
            flags=_FLAGS,
            result=result,
            iterations=[
                LoggedIteration(STEPS, x, False, phases={"emulation": x * (1 - y), "update": x * y})
                for x, y in zip(seconds[repeat].tolist(), update[repeat].tolist(), strict=True)
            ],
        )


def judged_fleet(generator: Generator, noise: Noise, faults: Mapping[int, str]) -> list[Node]:
    """`faults` gives some nodes, by number, one bad GPU."""
    rows = [
        row
        for node in range(NODES)
        for device in range(GPUS)
        for row in _gpu(
            f"node{node}", device, generator, noise, None if device else faults.get(node)
        )
    ]
    fleet = nodes_of(rows)
    return judge(fleet, yardsticks_of(fleet), Terms())


def error_rates(noise: Noise, fleets: int, bad_fleets: int) -> dict[str, float]:
    """Each bad fleet has a GPU with each fault, on four of its nodes."""
    generator, counts = np.random.default_rng(0), Counter[str]()
    for _ in range(fleets):
        verdicts = Counter(node.verdict for node in judged_fleet(generator, noise, {}))
        counts["fail"] += verdicts[Verdict.FAIL] > 0
        counts["inconclusive"] += verdicts[Verdict.INCONCLUSIVE]
    faults = dict(enumerate([*FAULTS] * 4))
    for _ in range(bad_fleets):
        for node, fault in zip(
            judged_fleet(generator, noise, faults), faults.values(), strict=False
        ):
            counts[fault] += node.passed
            counts["bad and inconclusive"] += node.verdict == Verdict.INCONCLUSIVE
    return {
        "healthy fleets with a node that fails": counts["fail"] / fleets,
        "healthy nodes that are inconclusive": counts["inconclusive"] / fleets / NODES,
        **{f"bad GPUs that pass, slow {x}": counts[x] / bad_fleets / 4 for x in FAULTS},
        "bad GPUs that are inconclusive": counts["bad and inconclusive"] / bad_fleets / len(faults),
    }


def main(fleets: int = 200) -> None:
    found = [error_rates(noise, fleets, max(1, fleets // 4)) for noise in NOISES.values()]
    rows = ([name, *(f"{own[name]:.2%}" for own in found)] for name in found[0])
    print(table([["noise between iterations", *NOISES], *rows]))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
