"""`ppo-atari report`: one run's rate, what limited it, and whether it is valid."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tyro.conf import Positional

from ppo_atari.analysis import explanation
from ppo_atari.analysis.documents.document import (
    Block,
    Chart,
    Charts,
    Document,
    Heading,
    LabelledValues,
    Line,
    Note,
    Table,
    Text,
)
from ppo_atari.analysis.documents.writing import Outputs
from ppo_atari.analysis.reading.loading import is_a_run, load_run
from ppo_atari.analysis.reading.milabench_columns import columns_of
from ppo_atari.analysis.reading.rows import Measurement, grouped
from ppo_atari.analysis.reading.workload_names import TRAIN, short_name
from ppo_atari.analysis.statistics import noise
from ppo_atari.analysis.statistics.aggregate import LAST_GAMES, aggregate
from ppo_atari.analysis.statistics.uncertainty import LEVEL, factor_either_way, running_mean
from ppo_atari.analysis.verdicts.comparison import assess_one_machine
from ppo_atari.analysis.verdicts.findings import (
    BUSY_CPUS,
    DISTURBANCES,
    Verdict,
    refuse_a_failed_run,
)
from ppo_atari.analysis.verdicts.node_assessment import Assessment, assess_run
from ppo_atari.commands.sweep.advice import stored_document
from ppo_atari.config import command_line
from ppo_atari.config.config import FRAMES_PER_STEP
from ppo_atari.config.options import Options
from ppo_atari.errors import Refused
from ppo_atari.results.iterations import RECENT_GAMES
from ppo_atari.results.records import SWEEP_FILE, GpuHealth, SelfCheckOutcome, excess, merged_checks
from ppo_atari.util.text import counted, figure
from ppo_atari.util.validation import to_json

_VERDICTS = {
    Verdict.PASS: "The run is valid.",
    Verdict.INCONCLUSIVE: "The run is inconclusive, so its rate may not be the machine's:",
    Verdict.FAIL: "The run fails, so its rate must not be relied on:",
}
_FEWEST_GAMES_FOR_A_CURVE = 5 * RECENT_GAMES  # A shorter one shows the noise of its window.


@dataclass(frozen=True)
class ReportOptions(Options):
    """Print a run's rate, what limited it, and whether it is valid."""

    run: Positional[Path]
    """A run folder, an output folder of `train`, a sweep, or a folder of one machine's runs."""
    json: bool = False
    """Print JSON."""
    html: Path | None = None
    """Also write a page with charts to this file."""
    short: bool = False
    """Only the rate, what limited it, and the verdict."""
    check: bool = False
    """Exit with status 1 if the run's verdict is fail."""
    select: str | None = None
    """The benchmark to read, if the folder holds several."""


def run(words: Sequence[str]) -> None:
    options = command_line.parse(ReportOptions, words, "ppo-atari report")
    outputs = Outputs("report", options.json, options.html)
    if (options.run / SWEEP_FILE).exists():
        if options.check:
            raise Refused(f"{options.run} is a sweep, and --check is for one run: drop --check")
        outputs.write(stored_document(options.run))
        return
    assessment = _assess(options.run, options.select)
    outputs.write(Report(assessment).document(options.short))
    if options.check:
        refuse_a_failed_run(assessment.findings)


def _assess(path: Path, select: str | None) -> Assessment:
    if is_a_run(path):
        return assess_run(load_run(path, select))
    assessments = assess_one_machine(path, select)
    if len(assessments) > 1:
        names = ", ".join(map(short_name, assessments))
        raise Refused(f"{path} holds {names}: --select one of them")
    (assessment,) = assessments.values()
    return assessment


def warning_notes(assessment: Assessment, where: str = "") -> list[Note]:
    """Return a note for each finding, and one that says how many attempts were replaced."""
    notes = []
    for finding in assessment.findings:
        message = assessment.message(finding)
        if finding.verdict == Verdict.PASS:
            notes.append(Note(f"Note{where}: {message}."))
        else:
            notes.append(Note(f"Warning{where}: {message}.", finding.verdict))
    for attempt in assessment.history.set_aside:
        text = f"{attempt.folder} is newer, but its workload was changed, so it does not count"
        notes.append(Note(f"Note{where}: {text}."))
    earlier = assessment.history.earlier
    if earlier:
        folders = ", ".join(str(attempt.folder) for attempt in earlier)
        attempts = counted(len(earlier), "earlier attempt")
        notes.append(Note(f"Note{where}: the newest attempt replaces {attempts} ({folders})."))
    return notes


def warning_data(assessment: Assessment) -> list[dict[str, Any]]:
    return [
        {
            "kind": finding.kind,
            "process": finding.process,
            "message": assessment.message(finding),
            "verdict": finding.verdict,
        }
        for finding in assessment.findings
    ]


class Report:
    def __init__(self, assessment: Assessment) -> None:
        self._assessment = assessment
        self._rows = assessment.rows
        self._measured = assessment.measured
        self._first = next((row for row in self._rows if row.flags), self._rows[0])
        self._columns = columns_of([row.for_milabench for row in self._rows])
        self._check = self._merged_self_check()
        self._limit = self._share_of_the_limit()
        self._arithmetic = self._achieved_arithmetic()

    def document(self, short: bool = False) -> Document:
        first, verdict = self._first, self._assessment.verdict
        figures: list[Block] = [Text(self._rate(), "answer"), Text(self._limits())]
        for row in self._rows:
            if row.result.target:
                figures.append(Text(f"{str(row.result.target).capitalize()}."))

        sentence = _VERDICTS[verdict]
        if self._check and verdict == Verdict.PASS:
            sentence += f" Its self-check {_outcome(self._check)}."
        judgement: list[Block] = [Text(sentence, verdict), *warning_notes(self._assessment)]
        blocks = figures + judgement if verdict == Verdict.PASS else judgement + figures

        facts = [("Earlier", str(rates)) for rates in self._earlier_rates()]
        facts.append(("Workload", explanation.describe_workload(first)))
        if not short:
            facts += [*self._machine_facts(), *self._speed_facts(), *self._other_facts()]
        facts.append(("Folder", str(first.run)))
        blocks.append(LabelledValues(facts))
        if not short:
            blocks += [Charts(self._charts), *self._process_table(), *self._milabench_table()]
        title = f"{first.host or 'A run'}: {first.name}, {explanation.describe_dates(self._rows)}"
        return Document(title, blocks, self._data())

    def _merged_self_check(self) -> SelfCheckOutcome | None:
        rows = [row for attempt in self._assessment.history.current for row in attempt.rows]
        checks = [row.result.self_check for row in rows if row.result.self_check]
        moments = min((check.checked for check in checks), key=len, default=[])
        return merged_checks(checks, moments)

    def _earlier_rates(self) -> list[object]:
        return [rates for row in self._rows for rates in row.result.earlier_rates]

    def _share_of_the_limit(self) -> dict[str, Any] | None:
        def mean(name: str) -> float | None:
            return self._measured.mean(lambda row: getattr(row.result.limit, name, None))

        limit = mean("steps_per_second")
        if not limit:
            return None
        rate = self._measured.rate if self._does_all_epochs else None
        if rate and rate > limit:  # Something that the machine could not see slowed the probe.
            return None
        return {
            "steps_per_second": limit,
            "emulator_steps_per_second": mean("emulator_steps_per_second"),
            "gflops": mean("gflops"),
            "share": rate and rate / limit,
        }

    def _achieved_arithmetic(self) -> dict[str, Any] | None:
        flop, rate = self._first.result.flop_per_step, self._measured.rate
        if not (flop and rate and self._does_all_epochs):
            return None
        gflops = rate * flop / 1e9
        best = self._limit and self._limit["gflops"]
        return {"flop_per_step": flop, "gflops": gflops, "share": gflops / best if best else None}

    @property
    def _does_all_epochs(self) -> bool:
        return bool(self._first.flags and not self._first.flags.target_kl)

    def _game_score(self) -> dict[str, Any] | None:
        games = min((len(row.games) for row in self._measured.rows), default=0)
        if games < RECENT_GAMES:
            return None
        return {
            "mean": self._measured.score,
            "games": min(games, LAST_GAMES),
            "human_normalised": explanation.normalised_score(self._measured),
        }

    def _repeats(self) -> dict[str, Any] | None:
        rates = self._measured.rates_of_repeats
        if len(rates) < 2:
            return None
        mean, factor = fmean(rates), factor_either_way(noise.standard_error(self._measured))
        interval = mean / factor, mean * factor
        return {"rates": rates, "mean": mean, "interval": interval, "confidence": LEVEL}

    def _data(self) -> dict[str, Any]:
        first, measured = self._first, self._measured
        return to_json(self._columns) | {
            "run": first.run,
            "name": first.name,
            "launcher": first.launcher,
            "started_at": first.started and first.started.isoformat(timespec="seconds"),
            "verdict": self._assessment.verdict,
            "warnings": warning_data(self._assessment),
            "steps_per_second": measured.rate,
            "frames_per_second": measured.rate and measured.rate * FRAMES_PER_STEP,
            "rates": sum(len(row.for_milabench.rates) for row in self._rows),
            "repeats": self._repeats(),
            "phases": measured.shares,
            "gpu_load": explanation.gpu_load(measured),
            "cpu_load": explanation.cpu_load(measured),
            "device_busy": explanation.device_busy(measured),
            "waiting": explanation.waiting(measured),
            "bottleneck": explanation.bottleneck(measured),
            "limit": self._limit,
            "arithmetic": self._arithmetic,
            "energy": measured.energy,
            "game_score": self._game_score(),
            "self_check": self._check,
            "slurm_job": first.result.slurm_job,
            "processes": [_process_data(row) for row in self._rows if row.gives_rates],
            "earlier_rates": self._earlier_rates(),
            "workload": dict(first.workload.flags) if first.flags and first.workload else {},
            "engine": first.workload and first.workload.engine,
            "machine": first.result.machine,
            "versions": first.versions,
            "resources": first.result.resources if first.folder else {},
        }

    def _rate(self) -> str:
        measured, first = self._measured, self._first
        if not measured.rate:
            return "No rate was measured."
        text = f"{measured.rate:,.1f} steps/s"
        processes = measured.gpus // first.ranks
        if processes > 1:
            noun = "GPU" if first.result.machine.accelerator else "process"
            text += f" for each of {counted(processes, noun)}"
        elif first.ranks > 1:
            text += f" over {first.ranks} ranks"
        interval = noise.interval(measured)
        if interval:
            low, high = interval
            repeats = len(measured.rates_of_repeats)
            basis = f"between {repeats} runs" if repeats > 1 else "within the run"
            text += f" ({LEVEL:.0%} interval {basis}: {low - 1:+.1%} to {high - 1:+.1%})"
        return text

    def _limits(self) -> str:
        kinds = {finding.kind for finding in self._assessment.findings}
        was_disturbed = kinds & (BUSY_CPUS | DISTURBANCES)
        if was_disturbed or not self._measured.rows:  # Its phases say nothing of the hardware.
            return ""
        bottleneck = explanation.bottleneck(self._measured)
        share = self._limit and self._limit["share"]
        return f"That is {share:.0%} of the hardware's limit. {bottleneck}" if share else bottleneck

    def _machine_facts(self) -> Iterator[tuple[str, str]]:
        first, resources = self._first, self._first.result.resources
        yield "Machine", explanation.describe_machine(first, self._measured.gpus or 1)
        if first.folder:
            reason = resources.cpu_reason or resources.cpu_source
            yield "CPU budget", f"{resources.cpu_budget} ({reason or 'no reason recorded'})"

    def _speed_facts(self) -> Iterator[tuple[str, str]]:
        flags, measured = self._first.flags, self._measured
        shares = [f"{phase} {share:.0%}" for phase, share in measured.shares.items() if share > 0]
        yield "Time", ", ".join(shares)
        if flags and flags.overlap and shares:
            yield "Overlap", _overlap(explanation.waiting(measured))
        gpu_load = explanation.gpu_load(measured)
        if gpu_load is not None:
            yield "GPU load", f"{gpu_load:.0%}, the mean over the measured iterations"
        cpu_load = explanation.cpu_load(measured)
        if cpu_load is not None:
            yield "CPU load", f"{cpu_load:.0%} of the budget"
        if self._limit:
            parts = f"the emulator alone {self._limit['emulator_steps_per_second']:,.0f}"
            if self._limit["gflops"]:
                parts += f", {self._limit['gflops']:,.0f} GFLOP/s"
            yield "Limit", f"{self._limit['steps_per_second']:,.0f} steps/s ({parts})"
        if self._arithmetic:
            text = f"{self._arithmetic['gflops']:,.1f} GFLOP/s"
            if self._arithmetic["share"]:
                text += f", which is {self._arithmetic['share']:.0%} of the device's best"
            megaflop = self._arithmetic["flop_per_step"] / 1e6
            yield "Arithmetic", f"{text} ({megaflop:,.1f} MFLOP a step)"

    def _other_facts(self) -> Iterator[tuple[str, str]]:
        energy = self._measured.energy
        if energy:
            power = f"at {energy.mean_watts:,.0f} W for each GPU"
            yield "Energy", f"{energy.joules_per_step:.3g} J a step, {power}, without the CPUs"
        if self._check:
            yield "Self-check", _outcome(self._check) + _largest_error(self._check)
        score = self._game_score()
        if score:
            text = f"{score['mean']:,.1f}"
            if score["human_normalised"] is not None:
                text += f" ({score['human_normalised']:.2f} human-normalised)"
            yield "Game score", f"{text}, the mean of the last {score['games']} games"
        latest_health = {gpu.uuid: gpu for row in self._rows for gpu in row.result.gpus}
        for gpu in latest_health.values():
            yield "GPU", _health(gpu)
        versions = [f"{name} {number}" for name, number in self._first.versions.items()]
        yield "Versions", ", ".join(versions)
        yield "Slurm job", self._first.result.slurm_job or ""

    def _process_table(self) -> Iterator[Block]:
        table: list[list[object]] = []
        for row in self._rows:
            if row.gives_rates:
                cpus, rate = _spans(row.result.resources.cpus or []), aggregate([row]).rate
                table.append([row.process, cpus, figure(rate), len(row.rates), row.ending])
        if len(table) > 1:
            yield Heading("Processes")
            yield Table([["process", "CPUs", "steps/s", "rates", "ended"], *table], left=2)

    def _milabench_table(self) -> Iterator[Block]:
        forms = {"fail": "d", "n": "d", "sem%": ".1f", "std%": ".1f", "peak_memory": ".0f"}
        columns = to_json(self._columns)
        cells = [figure(value, forms.get(name, ".2f")) for name, value in columns.items()]
        yield Heading("milabench's columns")
        yield Table([list(columns), cells], left=0)
        text = "perf is a trimmed mean of the iterations' rates, so it can hide a pause."
        if self._first.launcher != TRAIN:
            text += f" This run of {self._first.name} was started by {self._first.launcher}."
        yield Text(text, "quiet")

    def _charts(self) -> Iterator[Chart]:
        rates: list[Line] = []
        loads: list[Line] = []
        scores: list[Line] = []
        for row in self._measured.rows:
            label = row.process if row.device is None else f"device {row.device}"
            ends = list(itertools.accumulate(iteration.seconds for iteration in row.iterations))
            rates.append(Line(label, ends, row.rates))
            loads += _load_lines(row, ends)
            if len(row.games) >= _FEWEST_GAMES_FOR_A_CURVE:
                means = running_mean([game.score for game in row.games], RECENT_GAMES)
                scores.append(Line(label, [game.step for game in row.games], means))
        shares = self._measured.shares
        yield Chart("Rate over time", "measured seconds", "steps/s", rates)
        yield Chart("Where the time went", "share of the time", bars=shares, in_percent=True)
        yield Chart("Utilisation", "measured seconds", "busy", loads, in_percent=True)
        yield Chart("Learning curve", "steps", f"mean of the last {RECENT_GAMES} games", scores)


def _load_lines(row: Measurement, ends: list[float]) -> Iterator[Line]:
    budget = row.result.resources.cpu_budget
    if budget:
        used = [(it.cpu_seconds or 0) / it.seconds / budget for it in row.iterations]
        yield Line("CPU budget", ends, used)
    start = row.log.last_rate_at - row.seconds if row.log else 0
    for readings in grouped(row.measured_readings, lambda reading: reading.device).values():
        times = [reading.time - start for reading in readings]
        yield Line("GPU", times, [reading.load or 0 for reading in readings])


def _process_data(row: Measurement) -> dict[str, Any]:
    return {
        "label": row.process,
        "steps_per_second": aggregate([row]).rate,
        "perf": columns_of([row.for_milabench]).perf,
        "rates": len(row.for_milabench.rates),
        "failure": row.failure,
        "cpus": row.result.resources.cpus,
        "target": row.result.target,
        "energy": row.result.energy,
        "gpus": row.result.gpus,
    }


def _overlap(waiting: explanation.Waiting | None) -> str:
    if waiting is None:
        return "the actor and the learner ran in turn, so each waited for the other"
    actor, learner = f"{waiting.actor:.0%}", f"{waiting.learner:.0%}"
    if waiting.actor > waiting.learner:
        return f"the actor waited for the learner {actor} of the time (the reverse: {learner})"
    return f"the learner waited for the actor {learner} of the time (the reverse: {actor})"


def _outcome(check: SelfCheckOutcome) -> str:
    return f"passed {' and '.join(check.checked)} the measurement" if check.passed else "failed"


def _largest_error(check: SelfCheckOutcome) -> str:
    errors, allowed = check.errors, check.tolerances
    if not errors:
        return ""
    tensor = max(errors, key=lambda name: excess(errors[name], allowed.get(name, 0)))
    size = "not finite" if errors[tensor] is None else f"off by {errors[tensor]:.2g}"
    return f"; at worst, '{tensor}' is {size}, of {allowed.get(tensor, 0):g} allowed"


def _health(gpu: GpuHealth) -> str:
    parts = [gpu.uuid]
    if not gpu.was_read:
        parts.append("its health could not be read")
    if gpu.clock_mhz:
        highest = f" of {gpu.max_clock_mhz:,.0f}" if gpu.max_clock_mhz else ""
        parts.append(f"{gpu.clock_mhz:,.0f}{highest} MHz")
    if gpu.memory_clock_mhz:
        parts.append(f"memory {gpu.memory_clock_mhz:,.0f} MHz")
    if gpu.power_limit_watts:
        parts.append(f"power limit {gpu.power_limit_watts:,.0f} W")
    if gpu.max_temperature:
        parts.append(f"at most {gpu.max_temperature:.0f} C")
    if gpu.pcie_width:
        parts.append(f"{gpu.pcie_width} of {figure(gpu.max_pcie_width, 'd')} PCIe lanes")
    if gpu.ecc_enabled is not None:
        parts.append("ECC on" if gpu.ecc_enabled else "ECC off")
    return ", ".join(parts)


def _spans(cpus: list[int]) -> str:
    """Return CPU ids in the kernel's form, such as 0-3,8."""
    ids = set(cpus)
    firsts = [cpu for cpu in sorted(ids) if cpu - 1 not in ids]
    lasts = [cpu for cpu in sorted(ids) if cpu + 1 not in ids]
    spans = zip(firsts, lasts, strict=True)
    return ",".join(f"{first}-{last}" if first < last else str(first) for first, last in spans)
