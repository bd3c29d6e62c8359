"""What a run computed, what limited it, and what other CPUs would give."""

from dataclasses import dataclass
from statistics import median

from ppo_atari.config.flags import PROTOCOL, TrainingFlags
from ppo_atari.config.options import as_typed
from ppo_atari.measurements.findings import slow_rank
from ppo_atari.measurements.rows import LAST_GAMES, Measurement, Pooled
from ppo_atari.results.human_scores import human_normalised
from ppo_atari.util.text import counted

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
_IDLE_GPU, _BUSY_GPU = 0.5, 0.9
_LEARNERS_PHASES = ("update", "communication")


@dataclass(frozen=True)
class Waiting:
    """The shares of the time in which each side had no work, where the two ran at once."""

    actor: float
    learner: float


def waiting(pooled: Pooled) -> Waiting | None:
    if (learning := pooled.share_of_time(lambda one: one.learner_seconds)) is None:
        return None
    idle = sum(pooled.shares.get(phase, 0) for phase in _LEARNERS_PHASES)
    return Waiting(actor=idle, learner=max(0.0, 1 - learning))


def device_busy(pooled: Pooled) -> float | None:
    return pooled.share_of_time(lambda one: one.device_seconds)


def gpu_load(pooled: Pooled) -> float | None:
    """The driver's own reading."""
    loads = [reading.load for row in pooled.rows for reading in row.readings]
    return median(loads) if loads else None


def bottleneck(pooled: Pooled) -> str:
    shares, sides = pooled.shares, waiting(pooled)
    if not shares or not (flags := pooled.rows[0].flags):
        return _without_phases(gpu_load(pooled))
    if late := next(filter(None, map(slow_rank, pooled.rows)), None):
        return f"The bottleneck is one slow rank: {late}. Check that rank's CPUs and GPU."
    # Beside a rollout, the learner's phases show only the time by which it is the longer.
    slower = [
        x for x in shares if sides and (x in _LEARNERS_PHASES) == (sides.actor > sides.learner)
    ]
    phase = max(slower or shares, key=shares.__getitem__)
    if pooled.rows[0].result.resources.device == "cpu":
        advice = (_ANYWHERE | _ON_A_CPU).get(phase)
    else:
        advice = _on_an_accelerator(flags, phase, device_busy(pooled))
    if flags.engine == "reference":
        advice = "--engine fast would help"
    beyond = " after the rollout" if sides and phase in _LEARNERS_PHASES else ""
    found = f"The bottleneck is {phase}, with {shares[phase]:.0%} of the time{beyond}"
    return f"{found}: {advice}." if advice else f"{found}."


def _without_phases(load: float | None) -> str:
    if load is None:
        return "The bottleneck is unknown: the run recorded no phases."
    found = f"The run recorded no phases, but its median GPU load was {load:.0%}"
    if load < _IDLE_GPU:
        return f"{found}: the bottleneck is on the CPU side, and faster CPUs would help."
    return f"{found}: the bottleneck is the GPU, and a faster one would help."


def _on_an_accelerator(flags: TrainingFlags, phase: str, busy: float | None) -> str | None:
    """Pools overlap, so the longest phase may be a wait. It names only switches that were off."""
    switches = [f"--{name}" for name in ("compile", "cudagraphs") if not getattr(flags, name)]
    lower = [] if flags.precision == "bf16" else ["a lower --precision"]
    faster_gpu = f"{_any_of(['a faster GPU', *lower, *switches])} would help"
    if busy is not None and phase not in ("communication", "other"):
        if busy >= _BUSY_GPU:
            return f"the GPU was busy for {busy:.0%} of it, so {faster_gpu}"
        if busy < _IDLE_GPU:
            return (
                f"the GPU was busy for only {busy:.0%} of it, so more CPUs for each GPU would help"
            )
    return (
        _ANYWHERE
        | {
            "inference": f"{_any_of(['more envs', *switches])} would help, as each pass is small",
            "transfer": "CPUs on the GPU's own NUMA node, or faster memory, would help",
            "update": faster_gpu,
        }
    ).get(phase)


def _any_of(options: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(options[:-1]), options[-1]]))


def rate_with_cpus(pooled: Pooled, factor: float) -> float | None:
    """An estimate for one GPU, by Amdahl's law: the phases that CPUs share take 1 / factor."""
    if not (pooled.shares and pooled.rate_per_gpu):
        return None
    on_cpu = pooled.rows[0].result.resources.device == "cpu"
    shared = ("emulation", *(_ON_A_CPU if on_cpu else ()))
    times = {x: share / (factor if x in shared else 1) for x, share in pooled.shares.items()}
    if sides := waiting(pooled):  # The longer of the two sides sets the pace.
        acting = sum(time for phase, time in times.items() if phase not in _LEARNERS_PHASES)
        now = max(1 - sides.actor, 1 - sides.learner)
        return pooled.rate_per_gpu * now / max(acting, 1 - sides.learner, 1e-9)
    # No number of CPUs takes an iteration below the time for which its GPU works.
    return pooled.rate_per_gpu / max(sum(times.values()), min(1.0, device_busy(pooled) or 0))


def normalised_score(pooled: Pooled) -> float | None:
    """Human play had the whole time limit, so games that a shorter one cut have no such score."""
    flags, score = pooled.rows[0].flags, pooled.score
    if flags is None or score is None:
        return None
    were_cut = any(game.truncated for row in pooled.rows for game in row.games[-LAST_GAMES:])
    return human_normalised(flags.env_id, score, flags.max_episode_steps if were_cut else None)


def describe_workload(row: Measurement) -> str:
    if not (work := row.flags):
        return ""
    protocol = (x for x in PROTOCOL if getattr(work, x) != getattr(TrainingFlags, x))
    engine = row.workload and row.workload.engine
    parts = [
        f"{work.env_id}, {work.algorithm_name}, {work.num_envs} envs x {work.num_steps} steps",
        counted(work.num_minibatches or 0, "minibatch"),
        counted(work.update_epochs, "epoch"),
        *(as_typed(name, getattr(work, name)) for name in protocol),
        work.network_name,
        describe_precision(row),
        work.target_kl and f"target KL {work.target_kl}",
        row.ranks > 1 and f"{row.ranks} ranks",
        engine and f"engine {engine} on {row.result.resources.device}",
    ]
    return ", ".join(str(part) for part in parts if part)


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


def describe_dates(rows: list[Measurement]) -> str:
    days = sorted({row.started.date().isoformat() for row in rows if row.started})
    return " to ".join(dict.fromkeys(days[:1] + days[-1:])) or "undated"
