"""Everything that `report` says of a run."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_atari.config.config import FRAMES_PER_STEP
from ppo_atari.config.flags import TrainingFlags
from ppo_atari.errors import RunFailed
from ppo_atari.report.figures import (
    Columns,
    GameScore,
    Repeats,
    columns_of,
    energy_of,
    game_score,
    mean_energy,
    perf,
    repeats_of,
)
from ppo_atari.report.runs import Process, Run
from ppo_atari.report.settings import Settings, settings_of
from ppo_atari.report.warnings import RunWarning, refuse_stalls, warnings_about
from ppo_atari.results.records import (
    PHASES,
    EarlierRates,
    Energy,
    GpuHealth,
    Limit,
    SelfCheckOutcome,
    Target,
    merged_checks,
)
from ppo_atari.util.records import to_json

# One sentence on what limited a run, and what would help.


_ANYWHERE = {
    "emulation": "more or faster CPUs for each process would help",
    "communication": "more envs for each rank, fewer minibatches or a faster link would help",
    "other": "fewer checkpoints, a faster disk or longer iterations would help",
}
_ON_A_CPU = {
    "inference": "more envs would help, as each forward pass is small",
    "transfer": "faster memory would help",
    "update": "more CPUs or an accelerator would help, as this is dense arithmetic",
}
_IDLE_GPU = 0.5
_LEARNERS_PHASES = ("update", "communication")


@dataclass(frozen=True)
class Waiting:
    """The shares of the time in which each side had no work, where the two ran at once."""

    actor: float
    learner: float


def bottleneck_sentence(
    shares: dict[str, float],
    settings: Settings,
    gpu_load: float | None,
    waiting: Waiting | None = None,
) -> str:
    if shares and settings.flags and settings.resources:
        phase = max(_of_the_slower_side(shares, waiting), key=lambda name: shares[name])
        on_cpu = settings.resources.device == "cpu"
        advice = (_ANYWHERE | (_ON_A_CPU if on_cpu else _on_an_accelerator(settings.flags))).get(
            phase
        )
        if settings.flags.engine == "reference":
            advice = "--engine fast would help"
        beyond = " after the rollout" if waiting and phase in _LEARNERS_PHASES else ""
        found = f"The bottleneck is {phase}, with {shares[phase]:.0%} of the time{beyond}"
        return f"{found}: {advice}." if advice else f"{found}."
    if gpu_load is None:
        return "The bottleneck is unknown: the run recorded no phases."
    found = f"The run recorded no phases, but its median GPU load was {gpu_load:.0%}"
    if gpu_load < _IDLE_GPU:
        return f"{found}: the bottleneck is on the CPU side, and faster CPUs would help."
    return f"{found}: the bottleneck is the GPU, and a faster one would help."


def _of_the_slower_side(shares: dict[str, float], waiting: Waiting | None) -> list[str]:
    """Beside a rollout, the learner's phases show only the time by which it is the longer."""
    if waiting is None:
        return list(shares)
    learner_is_slower = waiting.actor > waiting.learner
    return [x for x in shares if (x in _LEARNERS_PHASES) == learner_is_slower] or list(shares)


def _on_an_accelerator(flags: TrainingFlags) -> dict[str, str]:
    """Names only the switches that the run did not have."""
    switches = [f"--{name}" for name in ("compile", "cudagraphs") if not getattr(flags, name)]
    lower = [] if flags.precision == "bf16" else ["a lower --precision"]
    for_inference = _any_of(["more envs", *switches])
    return {
        "inference": f"{for_inference} would help, as each forward pass is small",
        "transfer": "CPUs on the GPU's own NUMA node, or faster memory, would help",
        "update": f"{_any_of(['a faster GPU', *lower, *switches])} would help",
    }


def _any_of(options: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(options[:-1]), options[-1]]))


@dataclass(frozen=True, kw_only=True)
class ShareOfLimit(Limit):
    share: float | None


@dataclass(frozen=True)
class Arithmetic:
    flop_per_step: int
    gflops: float
    """Achieved over the whole iteration, by each process."""
    share: float | None
    """Of G, where that was probed."""


@dataclass(frozen=True)
class ProcessSummary:
    label: str
    perf: float | None
    rates: int
    failure: str | None
    cpus: list[int] | None
    target: Target | None
    energy: Energy | None
    gpus: list[GpuHealth]


@dataclass(frozen=True)
class Summary:
    run: Path
    name: str
    launcher: str
    columns: Columns
    frames_per_second: float | None
    rates: int
    steps_per_second: float | None
    """All measured steps over their time, as a mean over the processes."""
    repeats: Repeats | None
    settings: Settings
    phases: dict[str, float]
    """Shares of the measured time."""
    gpu_load: float | None
    device_busy: float | None
    waiting: Waiting | None
    bottleneck: str
    limit: ShareOfLimit | None
    arithmetic: Arithmetic | None
    energy: Energy | None
    game_score: GameScore | None
    self_check: SelfCheckOutcome | None
    slurm_job: str | None
    processes: list[ProcessSummary]
    warnings: list[RunWarning]
    earlier_rates: list[EarlierRates]

    def check(self) -> None:
        """Raises unless the run's figure can be taken as the machine's."""
        if self.columns.fail:
            raise RunFailed(f"{self.columns.fail} of {self.columns.n} processes failed")
        for process in self.processes:
            if process.target and not process.target.reached:
                raise RunFailed(f"{process.label} missed its target: {process.target}")
        refuse_stalls(self.warnings)

    def as_json(self) -> dict[str, Any]:
        """The columns and the settings are spread out among the rest."""
        content, settings = to_json(self), self.settings
        columns, stored = content.pop("columns"), content.pop("settings")
        return (
            columns
            | content
            | {
                "workload": settings.workload,
                "engine": settings.engine,
                "machine": stored["machine"],
                "versions": stored["versions"],
                "resources": stored["resources"] or {},
            }
        )


def summarise(run: Run) -> Summary:
    settings, columns, shares = settings_of(run), columns_of(run), phase_shares(run)
    loads = [reading.load for process in run.processes for reading in process.gpu]
    gpu_load = statistics.median(loads) if loads else None
    limit = _share_of_limit(run, columns.perf, settings)
    processes, waiting = [_summarise_process(one) for one in run.reporting], _waiting(run)
    return Summary(
        run=run.folder,
        name=run.name,
        launcher=run.launcher,
        columns=columns,
        frames_per_second=columns.perf and columns.perf * FRAMES_PER_STEP,
        rates=len(run.rates),
        steps_per_second=_steps_over_time(run),
        repeats=repeats_of(run),
        settings=settings,
        phases=shares,
        gpu_load=gpu_load,
        device_busy=_device_busy(run),
        waiting=waiting,
        bottleneck=bottleneck_sentence(shares, settings, gpu_load, waiting),
        limit=limit,
        arithmetic=_arithmetic(settings, columns.perf, limit),
        energy=mean_energy(process.energy for process in processes),
        game_score=game_score(settings.flags.env_id, run.outputs) if settings.flags else None,
        self_check=_self_check(run),
        slurm_job=run.outputs[0].result.slurm_job if run.outputs else None,
        processes=processes,
        warnings=warnings_about(run),
        earlier_rates=[one for output in run.outputs for one in output.result.earlier_rates],
    )


def phase_shares(run: Run) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for output in run.outputs:
        for iteration in output.measured:
            for phase, spent in iteration.phases.items():
                seconds[phase] += max(0.0, spent)
    total = sum(seconds.values())
    in_order = [phase for phase in dict.fromkeys([*PHASES, *seconds]) if phase in seconds]
    return {phase: seconds[phase] / total for phase in in_order} if total else {}


def _steps_over_time(run: Run) -> float | None:
    logs = filter(None, (output.measured for output in run.outputs))
    rates = [sum(x.steps for x in log) / sum(x.seconds for x in log) for log in logs]
    return statistics.fmean(rates) if rates else None


def _share_of_limit(run: Run, rate: float | None, settings: Settings) -> ShareOfLimit | None:
    limits = [output.result.limit for output in run.outputs if output.result.limit]
    if not limits or settings.flags is None:
        return None
    most = statistics.fmean(limit.steps_per_second for limit in limits)
    applies = settings.flags.target_kl is None  # It skips epochs, which the limit counts.
    return ShareOfLimit(
        steps_per_second=most,
        emulator_steps_per_second=statistics.fmean(x.emulator_steps_per_second for x in limits),
        gflops=statistics.fmean(limit.gflops or 0 for limit in limits) or None,
        share=rate / most if rate and most and applies else None,
    )


def _arithmetic(settings: Settings, rate: float | None, limit: Limit | None) -> Arithmetic | None:
    if not (rate and settings.flop_per_step and settings.flags) or settings.flags.target_kl:
        return None
    gflops = rate * settings.flop_per_step / 1e9
    return Arithmetic(
        settings.flop_per_step, gflops, gflops / limit.gflops if limit and limit.gflops else None
    )


def _device_busy(run: Run) -> float | None:
    timed = [x for output in run.outputs for x in output.measured if x.device_seconds is not None]
    busy, seconds = sum(x.device_seconds or 0 for x in timed), sum(x.seconds for x in timed)
    return busy / seconds if timed else None


def _waiting(run: Run) -> Waiting | None:
    both = [x for output in run.outputs for x in output.measured if x.learner_seconds is not None]
    if not both:
        return None
    seconds = sum(x.seconds for x in both)
    idle = sum(x.phases.get("update", 0) + x.phases.get("communication", 0) for x in both)
    learning = sum(x.learner_seconds or 0 for x in both)
    return Waiting(actor=idle / seconds, learner=max(0.0, 1 - learning / seconds))


def _self_check(run: Run) -> SelfCheckOutcome | None:
    checks = [output.result.self_check for output in run.outputs if output.result.self_check]
    return merged_checks(checks, min((check.checked for check in checks), key=len, default=[]))


def _summarise_process(process: Process) -> ProcessSummary:
    output = process.output
    return ProcessSummary(
        label=process.label,
        perf=perf(process.rates),
        rates=len(process.rates),
        failure=process.failure.text if process.failure else None,
        cpus=output.result.resources.cpus if output else None,
        target=output.result.target if output else None,
        energy=energy_of(process),
        gpus=output.result.gpus if output else [],
    )
