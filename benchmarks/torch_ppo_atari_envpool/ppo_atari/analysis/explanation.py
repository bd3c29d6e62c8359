"""What a run computed, what limited it, and what other CPUs would give."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median

from ppo_atari.analysis.reading.rows import Measurement
from ppo_atari.analysis.statistics.aggregate import LAST_GAMES, Aggregate
from ppo_atari.config.flags import PROTOCOL, TrainingFlags
from ppo_atari.config.options import as_typed
from ppo_atari.results.human_scores import human_normalised
from ppo_atari.util.text import counted, listed

_MORE_CPUS = "more or faster CPUs for each process would help"
_ANYWHERE = {
    "emulation": _MORE_CPUS,
    "communication": "more envs for each rank, fewer minibatches or a faster link would help",
    "other": "fewer checkpoints, a faster disk or longer iterations would help",
}
_ON_A_CPU = {
    "inference": "more envs would help, as each forward pass is small",
    "transfer": "faster memory would help",
    "update": "more CPUs or an accelerator would help, as this is dense arithmetic",
}
_BUSY_GPU = 0.8
_MUCH_LAUNCHING = 0.25
_LEARNERS_PHASES = ("update", "communication")
_NOTABLE_WAIT = 0.1


@dataclass(frozen=True)
class Waiting:
    """The shares of the time in which each side had no work, where the two ran at once."""

    actor: float
    learner: float


def waiting(measured: Aggregate) -> Waiting | None:
    learning = measured.share_of_time(lambda iteration: iteration.learner_seconds)
    if learning is None:
        return None
    idle = sum(measured.shares.get(phase, 0) for phase in _LEARNERS_PHASES)
    return Waiting(actor=idle, learner=max(0.0, 1 - learning))


def device_busy(measured: Aggregate) -> float | None:
    """Return the share of the time in which the device had work, with the gaps between kernels."""
    return measured.share_of_time(lambda iteration: iteration.device_seconds)


def gpu_load(measured: Aggregate) -> float | None:
    return measured.mean(lambda row: row.gpu_load)


def cpu_load(measured: Aggregate) -> float | None:
    return measured.mean(lambda row: row.cpu_load)


def slow_rank(row: Measurement) -> str | None:
    """Name the rank for which the others wait, if that costs a tenth of the time."""
    logged = [iteration.rank_phases for iteration in row.iterations]
    logged = [rank_phases for rank_phases in logged if len(rank_phases) == row.ranks]
    if row.ranks == 1 or not logged:
        return None
    phases = [phase for phase in logged[0][0] if phase != "communication"]
    by_rank = []
    for iterations in zip(*logged, strict=True):
        by_rank.append({phase: fmean(it.get(phase, 0) for it in iterations) for phase in phases})
    rank = max(range(row.ranks), key=lambda rank: sum(by_rank[rank].values()))
    slowest = by_rank.pop(rank)
    excess = {phase: slowest[phase] - median(other[phase] for other in by_rank) for phase in phases}
    share = sum(excess.values()) * len(row.iterations) / row.seconds
    if share < _NOTABLE_WAIT:
        return None
    phase = max(excess, key=excess.__getitem__)
    return f"the other ranks wait for rank {rank} for {share:.0%} of the time, most for its {phase}"


def bottleneck(measured: Aggregate) -> str:
    """Say what took the most time, and what would help."""
    shares = measured.shares
    flags = measured.rows[0].flags if shares else None
    if not flags:
        return _without_phases(gpu_load(measured))
    for row in measured.rows:
        late_rank = slow_rank(row)
        if late_rank:
            return f"The bottleneck is one slow rank: {late_rank}. Check that rank's CPUs and GPU."

    sides = waiting(measured)
    phase = _longest_phase(shares, sides)
    sentence = f"The bottleneck is {phase}, with {shares[phase]:.0%} of the time"
    if sides and phase in _LEARNERS_PHASES:
        sentence += " after the rollout"
    if flags.engine == "reference":
        advice: str | None = "--engine fast would help"
    elif measured.rows[0].result.resources.device == "cpu":
        advice = (_ANYWHERE | _ON_A_CPU).get(phase)
    else:
        advice = _on_an_accelerator(measured, flags, phase)
    return f"{sentence}: {advice}." if advice else f"{sentence}."


def _longest_phase(shares: dict[str, float], sides: Waiting | None) -> str:
    """Beside a rollout, the learner's phases show only the time by which it is the longer."""
    phases = list(shares)
    if sides:
        learner_is_slower = sides.actor > sides.learner
        phases = [phase for phase in shares if (phase in _LEARNERS_PHASES) == learner_is_slower]
    return max(phases or shares, key=shares.__getitem__)


def _without_phases(load: float | None) -> str:
    if load is None:
        return "The bottleneck is unknown: the run recorded no phases."
    start = f"The run recorded no phases, but its mean GPU load was {load:.0%}"
    if load < _BUSY_GPU:
        return f"{start}: the bottleneck is on the CPU side, and faster CPUs would help."
    return f"{start}: the bottleneck is the GPU, and a faster one would help."


def _on_an_accelerator(measured: Aggregate, flags: TrainingFlags, phase: str) -> str | None:
    """Advise by what was busy. Pools overlap, so the longest phase may be only a wait."""
    load = gpu_load(measured)
    if load is None or phase in ("communication", "other"):
        return _ANYWHERE.get(phase)

    if load >= _BUSY_GPU:
        remedies = ["a faster GPU"]
        if flags.precision != "bf16":
            remedies.append("a lower --precision")
        if not flags.compile:
            remedies.append("--compile")
        return f"the GPU's load was {load:.0%}, so {listed(remedies, 'or')} would help"

    # While the device has work and runs no kernel, it waits for the host to launch the next.
    launching = (device_busy(measured) or 0) - load
    if launching < _MUCH_LAUNCHING:
        return f"the GPU's load was only {load:.0%}, so more CPUs for each GPU would help"
    result = measured.rows[0].result
    remedies = ["a faster CPU core"]
    if result.resources.device.startswith("cuda") and not result.resources.cudagraphs:
        remedies.insert(0, "--cudagraphs")
    return (
        f"the GPU's load was only {load:.0%}, and the host's launching of kernels limits it, so "
        f"{listed(remedies, 'or')} would help"
    )


def rate_with_cpus(measured: Aggregate, factor: float) -> float | None:
    """Estimate one GPU's rate by Amdahl's law: the phases that CPUs share take 1 / factor."""
    rate, times = measured.rate_per_gpu, dict(measured.shares)
    if not (rate and times):
        return None
    on_cpu = measured.rows[0].result.resources.device == "cpu"
    for phase in times:
        if phase == "emulation" or (on_cpu and phase in _ON_A_CPU):
            times[phase] /= factor
    sides = waiting(measured)
    if sides:  # The longer of the two sides sets the pace.
        acting = sum(time for phase, time in times.items() if phase not in _LEARNERS_PHASES)
        pace_now = max(1 - sides.actor, 1 - sides.learner)
        return rate * pace_now / max(acting, 1 - sides.learner, 1e-9)
    # No number of CPUs takes an iteration below the time for which its GPU works.
    return rate / max(sum(times.values()), min(1.0, device_busy(measured) or 0))


def normalised_score(measured: Aggregate) -> float | None:
    """Human play had the whole time limit, so games that a shorter one cut have no such score."""
    flags, score = measured.rows[0].flags, measured.score
    if flags is None or score is None:
        return None
    were_cut = any(game.truncated for row in measured.rows for game in row.games[-LAST_GAMES:])
    return human_normalised(flags.env_id, score, flags.max_episode_steps if were_cut else None)


def describe_workload(row: Measurement) -> str:
    flags = row.flags
    if not flags:
        return ""
    parts = [
        f"{flags.env_id}, {flags.algorithm_name}, {flags.num_envs} envs x {flags.num_steps} steps",
        counted(flags.num_minibatches or 0, "minibatch"),
        counted(flags.update_epochs, "epoch"),
    ]
    for name in PROTOCOL:
        if getattr(flags, name) != getattr(TrainingFlags, name):
            parts.append(as_typed(name, getattr(flags, name)))
    parts += [flags.network_name, describe_precision(row)]
    if flags.target_kl:
        parts.append(f"target KL {flags.target_kl}")
    if row.ranks > 1:
        parts.append(f"{row.ranks} ranks")
    if row.workload and row.workload.engine:
        parts.append(f"engine {row.workload.engine} on {row.result.resources.device}")
    # The engine names the graphs if they were given.
    if row.result.resources.cudagraphs and not flags.cudagraphs:
        parts.append("CUDA graphs")
    if row.result.edits:
        parts.append(row.result.edits)
    return ", ".join(parts)


def describe_precision(row: Measurement) -> str:
    asked = row.flags.precision if row.flags else ""
    if row.convolution_precision in (None, asked):
        return asked
    return f"{asked} with convolutions in {row.convolution_precision}"


def describe_machine(row: Measurement, gpus: int) -> str:
    machine = row.result.machine
    cpus = machine.logical_cpus and counted(machine.logical_cpus, "CPU")
    parts = (row.host, machine.accelerator and f"{gpus} x {machine.accelerator}", machine.cpu, cpus)
    return ", ".join(str(part) for part in parts if part)


def describe_dates(rows: Iterable[Measurement]) -> str:
    days = sorted({row.started.date().isoformat() for row in rows if row.started})
    if len(days) > 1:
        return f"{days[0]} to {days[-1]}"
    return days[0] if days else "undated"
