"""A summary as table rows and labelled facts, for the terminal and the page alike."""

from ppo_atari.config.flags import PROTOCOL, TrainingFlags
from ppo_atari.config.options import as_typed
from ppo_atari.report.figures import GameScore, Repeats
from ppo_atari.report.runs import OUTPUT_FOLDER
from ppo_atari.report.settings import Settings
from ppo_atari.report.summary import Arithmetic, ShareOfLimit, Summary
from ppo_atari.results.records import Energy, GpuHealth, SelfCheckOutcome, excess
from ppo_atari.util.text import counted, figure


def milabench_table(summary: Summary) -> list[list[str]]:
    def percent(value: float | None) -> str:
        return "-" if value is None else f"{value:.1f}%"

    cells = {
        "bench": summary.name,
        "fail": str(summary.columns.fail),
        "n": str(summary.columns.n),
        "perf": figure(summary.columns.perf, ".2f"),
        "sem%": percent(summary.columns.sem_percent),
        "std%": percent(summary.columns.std_percent),
        "peak_memory": figure(summary.columns.peak_memory, ".0f"),
        "score": figure(summary.columns.score, ".2f"),
    }
    return [list(cells), list(cells.values())]


def process_table(summary: Summary) -> list[list[str]]:
    return [["process", "CPUs", "steps/s", "rates", "ended"]] + [
        [
            process.label,
            _spans(process.cpus),
            figure(process.perf),
            str(process.rates),
            "badly" if process.failure else "ok",
        ]
        for process in summary.processes
    ]


def main_facts(summary: Summary) -> list[tuple[str, str]]:
    facts = [("Rate", _rate(summary)), ("Over time", _over_time(summary))]
    facts.append(("Repeats", _repeats(summary.repeats)))
    facts += [("Earlier", str(earlier)) for earlier in summary.earlier_rates]
    facts.append(("Workload", _workload(summary.settings)))
    if resources := summary.settings.resources:
        why = resources.cpu_reason or resources.cpu_source
        facts.append(("CPU budget", f"{resources.cpu_budget} ({why})"))
    shares = [f"{name} {share:.0%}" for name, share in summary.phases.items() if share > 0]
    facts += [
        ("Time", ", ".join(shares)),
        ("Overlap", _overlap(summary)),
        ("Device", _device(summary.device_busy)),
        ("Limit", _limit(summary.limit)),
        ("Arithmetic", _arithmetic(summary.arithmetic)),
        ("Energy", _energy(summary.energy)),
        ("Self-check", _self_check(summary.self_check)),
        ("Game score", _game_score(summary.game_score)),
    ]
    for process in summary.processes:
        if process.target:
            label = f"Target, {process.label}" if len(summary.processes) > 1 else "Target"
            facts.append((label, str(process.target)))
    return [(label, text) for label, text in facts if text]


def background_facts(summary: Summary) -> list[tuple[str, str]]:
    machine = summary.settings.machine
    cpus = machine.logical_cpus and f"{machine.logical_cpus} CPUs"
    parts = (machine.hostname, machine.cpu, cpus, machine.accelerator)
    facts = [
        ("Machine", ", ".join(str(part) for part in parts if part)),
        (
            "Versions",
            ", ".join(f"{name} {number}" for name, number in summary.settings.versions.items()),
        ),
        ("GPU load", "" if summary.gpu_load is None else f"median {summary.gpu_load:.0%}"),
        ("Slurm job", summary.slurm_job or ""),
    ]
    gpus = {gpu.uuid: gpu for process in summary.processes for gpu in process.gpus}
    facts += [("GPU", _gpu(gpu)) for gpu in gpus.values()]
    return [(label, text) for label, text in facts if text]


def provenance(summary: Summary) -> str:
    if summary.launcher == "milabench":
        return "Run by milabench."
    if summary.launcher == OUTPUT_FOLDER:
        return "Read from the output of train. The formulas are milabench's."
    return f"milabench did not run this: {summary.launcher} did. The formulas are milabench's."


def _rate(summary: Summary) -> str:
    if summary.columns.perf is None:
        return "none was measured"
    each = " for each process" if len(summary.processes) > 1 else ""
    doubt = ", in a run that did not succeed" if summary.columns.fail else ""
    return (
        f"{summary.columns.perf:,.1f} steps/s ({summary.frames_per_second:,.0f} frames/s){each}, "
        f"from {counted(summary.rates, 'rate')}{doubt}"
    )


def _over_time(summary: Summary) -> str:
    if summary.steps_per_second is None:
        return ""
    return (
        f"{summary.steps_per_second:,.1f} steps/s is the measured steps over their time; perf is "
        "milabench's trimmed mean of the rates"
    )


def _repeats(repeats: Repeats | None) -> str:
    if not repeats:
        return ""
    low, high = repeats.interval
    return (
        f"{repeats.mean:,.1f} steps/s is the mean of {len(repeats.rates)} runs "
        f"({repeats.confidence:.0%} interval between runs {low:,.1f} to {high:,.1f})"
    )


def _energy(energy: Energy | None) -> str:
    if not energy:
        return ""
    return f"{energy.joules_per_step:.3g} J a step, at {energy.mean_watts:,.0f} W for each GPU"


def _game_score(score: GameScore | None) -> str:
    if not score:
        return ""
    share = score.human_normalised
    normalised = "" if share is None else f" ({share:.2f} human-normalised)"
    return f"{score.mean:,.1f}{normalised}, the mean of the last {score.games} games"


def _gpu(gpu: GpuHealth) -> str:
    parts = [
        gpu.uuid,
        gpu.clock_mhz and f"{gpu.clock_mhz:,.0f} of {figure(gpu.max_clock_mhz, ',.0f')} MHz",
        gpu.memory_clock_mhz and f"memory {gpu.memory_clock_mhz:,.0f} MHz",
        gpu.power_limit_watts and f"power limit {gpu.power_limit_watts:,.0f} W",
    ]
    return ", ".join(str(part) for part in parts if part)


def _workload(settings: Settings) -> str:
    if not (work := settings.flags):
        return ""
    parts = [
        f"{work.env_id}, {work.algorithm_name}, {work.num_envs} envs x {work.num_steps} steps",
        counted(work.num_minibatches or 0, "minibatch"),
        counted(work.update_epochs, "epoch"),
        *(
            as_typed(x, getattr(work, x))
            for x in PROTOCOL
            if getattr(work, x) != getattr(TrainingFlags, x)
        ),
        work.network_name,
        work.precision,
        work.target_kl and f"target KL {work.target_kl}",
        settings.world_size > 1 and f"{settings.world_size} ranks",
        settings.resources and f"engine {settings.engine} on {settings.resources.device}",
    ]
    return ", ".join(str(part) for part in parts if part)


def _limit(limit: ShareOfLimit | None) -> str:
    if not limit:
        return ""
    share = "" if limit.share is None else f"{limit.share:.0%} of "
    arithmetic = f", {limit.gflops:,.0f} GFLOP/s" if limit.gflops else ""
    return (
        f"{share}{figure(limit.steps_per_second, ',.0f')} steps/s "
        f"(the emulator alone {figure(limit.emulator_steps_per_second, ',.0f')}{arithmetic})"
    )


def _arithmetic(achieved: Arithmetic | None) -> str:
    if not achieved:
        return ""
    share = (
        "" if achieved.share is None else f", which is {achieved.share:.0%} of the device's best"
    )
    return (
        f"{achieved.gflops:,.1f} GFLOP/s{share} ({achieved.flop_per_step / 1e6:,.1f} MFLOP a step)"
    )


def _overlap(summary: Summary) -> str:
    if not (summary.settings.flags and summary.settings.flags.overlap and summary.phases):
        return ""
    if (waiting := summary.waiting) is None:
        return "the actor and the learner ran in turn, so each waited for the other"
    actor, learner = f"{waiting.actor:.0%}", f"{waiting.learner:.0%}"
    if waiting.actor > waiting.learner:
        return f"the actor waited for the learner {actor} of the time (the reverse: {learner})"
    return f"the learner waited for the actor {learner} of the time (the reverse: {actor})"


def _device(busy: float | None) -> str:
    if busy is None:
        return ""
    return f"busy for {busy:.0%} of the time, counting the gaps between its kernels"


def _self_check(check: SelfCheckOutcome | None) -> str:
    if not check:
        return ""
    verdict = "failed"
    if check.passed:
        verdict = f"passed {' and '.join(check.checked)} the measurement"
    errors, tolerances = check.errors, check.tolerances
    if not errors:
        return verdict
    tensor = max(errors, key=lambda name: excess(errors[name], tolerances.get(name, 0)))
    size = "not finite" if errors[tensor] is None else f"off by {errors[tensor]:.2g}"
    return f"{verdict}; at worst, '{tensor}' is {size}, of {tolerances.get(tensor, 0):g} allowed"


def _spans(cpus: list[int] | None) -> str:
    """CPU ids in the kernel's form, such as 0-3,8."""
    if cpus is None:
        return "-"
    ids = set(cpus)
    firsts, lasts = ([cpu for cpu in sorted(ids) if cpu + side not in ids] for side in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
