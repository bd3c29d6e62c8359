"""The fleet's own baseline. Each node has one vote, so a few bad ones do not move it."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median_low
from typing import Any

from ppo_atari.analysis.reading.rows import grouped, usual
from ppo_atari.analysis.statistics import noise
from ppo_atari.analysis.verdicts.baseline import Baseline
from ppo_atari.analysis.verdicts.node_assessment import Assessment, Gpu

FEWEST_NODES = 3

Ballots = Sequence[Sequence[Gpu]]
"""The GPUs of each node that votes."""


def elect_baseline(name: str, nodes: Sequence[Assessment]) -> Baseline:
    workload = usual(node.workload for node in nodes)
    if workload is None:
        return Baseline(name=name)
    voters = [node.gpus for node in nodes if node.workload == workload]
    model = _vote(voters, lambda gpu: gpu.latest.model)
    alike = [[gpu for gpu in gpus if gpu.latest.model in (model, None)] for gpus in voters]
    rated = [[gpu for gpu in gpus if gpu.valid.rows] for gpus in alike]

    rate = _vote(rated, lambda gpu: gpu.valid.rate_per_gpu)
    noise_within = _vote(rated, lambda gpu: noise.noise_within_runs(gpu.valid), median_low)
    noise_between = _vote(rated, lambda gpu: noise.noise_between_runs(gpu.valid), median_low)
    run_noise = max(noise_within or 0.0, noise_between or 0.0)
    phases = _vote_on_each(rated, lambda gpu: gpu.valid.phases, median_low)
    gflops = _vote(rated, lambda gpu: gpu.valid.gflops)
    # Having no quota votes as infinity, because None would not count as a vote.
    quota = _vote(rated, lambda gpu: gpu.latest.cpu_quota or math.inf)
    return Baseline(
        name=name,
        rate=None if rate is None else _rounded(rate, 6),
        slots=_slots(rated, rate) if rate else {},
        noise=min(1.0, round(run_noise, 5)),
        devices=usual(len(gpus) for gpus in voters) or None,
        model=model,
        hardware=_hardware(alike),
        flags=dict(workload.flags),
        engine=workload.engine,
        phases={phase: _rounded(time, 4) for phase, time in phases.items()},
        gflops=None if gflops is None else _rounded(gflops, 6),
        measured_with=_vote_on_each([node.gpus for node in nodes], lambda gpu: gpu.latest.software),
        cpu_quota=None if quota == math.inf else quota,
    )


def _slots(rated: Ballots, rate: float) -> dict[str, float]:
    """A board can make some of its GPUs slower by design, as on a far socket."""
    gpus = [gpu for node_gpus in rated for gpu in node_gpus]
    slots = {}
    for slot, slot_gpus in grouped(gpus, lambda gpu: gpu.slot).items():
        if slot is not None and len(slot_gpus) >= FEWEST_NODES:
            slot_rate = usual(gpu.valid.rate_per_gpu for gpu in slot_gpus)
            slots[slot] = _rounded(slot_rate / rate, 5)
    return slots


def _hardware(ballots: Ballots) -> dict[str, Any]:
    hardware = _vote_on_each(ballots, lambda gpu: gpu.latest.hardware)
    # A board may give some of its GPUs fewer lanes by design, so a node votes its narrowest link.
    narrowest_links = []
    for gpus in ballots:
        widths = [gpu.latest.hardware.get("pcie_width") for gpu in gpus]
        narrowest_links.append(min(filter(None, widths), default=None))
    if "pcie_width" in hardware:
        hardware["pcie_width"] = usual(narrowest_links)
    return hardware


def _vote(
    ballots: Ballots, fact: Callable[[Gpu], Any], middle: Callable[[list[Any]], Any] = usual
) -> Any:
    """Each node's GPUs settle its vote, and then the nodes vote. None is no vote."""
    votes = []
    for gpus in ballots:
        values = [value for value in map(fact, gpus) if value is not None]
        if values:
            votes.append(middle(values))
    return middle(votes) if votes else None


def _vote_on_each(
    ballots: Ballots,
    facts: Callable[[Gpu], Mapping[str, Any]],
    middle: Callable[[list[Any]], Any] = usual,
) -> dict[str, Any]:
    def vote_on(name: str) -> Any:
        return _vote(ballots, lambda gpu: facts(gpu).get(name), middle)

    names = dict.fromkeys(name for gpus in ballots for gpu in gpus for name in facts(gpu))
    return {name: vote_on(name) for name in names}


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
