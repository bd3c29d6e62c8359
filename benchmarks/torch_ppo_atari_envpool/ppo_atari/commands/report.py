"""`ppo-atari report`: one run's rate, what limited it, and whether it is sound."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from ppo_atari.commands.sweep.advice import stored_document
from ppo_atari.config import command_line
from ppo_atari.config.config import FRAMES_PER_STEP
from ppo_atari.config.options import Options
from ppo_atari.errors import Refused
from ppo_atari.measurements import explanation
from ppo_atari.measurements.findings import (
    BUSY_CPUS,
    DISTURBANCES,
    Verdict,
    findings_of_run,
    refuse_a_failed_run,
    worst,
)
from ppo_atari.measurements.loading import load_run
from ppo_atari.measurements.milabench_log import columns_of
from ppo_atari.measurements.rows import IDENTITIES, LAST_GAMES, Measurement, grouped, pool
from ppo_atari.measurements.uncertainty import LEVEL, margin, running_mean
from ppo_atari.output.document import (
    Block,
    Chart,
    Charts,
    Document,
    Facts,
    Heading,
    Line,
    Note,
    Table,
    Text,
)
from ppo_atari.output.writing import Outputs
from ppo_atari.results.records import (
    RECENT_GAMES,
    SWEEP_FILE,
    GpuHealth,
    SelfCheckOutcome,
    excess,
    merged_checks,
)
from ppo_atari.util.records import to_json
from ppo_atari.util.text import counted, figure


@dataclass(frozen=True)
class ReportOptions(Options):
    """Print a run's rate, what limited it, and whether it is sound."""

    run: Positional[Path]
    """A run folder of milabench or `bench`, an output folder of `train`, or a sweep."""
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
    report = Report(load_run(options.run, options.select))
    outputs.write(report.document(options.short))
    if options.check:
        refuse_a_failed_run(report.findings)


_SOUND = {
    Verdict.PASS: "The run is sound.",
    Verdict.INCONCLUSIVE: "The run is inconclusive, so its rate may not be the machine's:",
    Verdict.FAIL: "The run fails, so its rate must not be relied on:",
}
_FEWEST_GAMES_FOR_A_CURVE = 5 * RECENT_GAMES  # A shorter one shows the noise of its window.


class Report:
    def __init__(self, rows: Sequence[Measurement]) -> None:
        self.findings = findings_of_run(rows)
        self._verdict, _ = worst(self.findings)
        self._rows = [row for row in rows if row.is_last]
        self._first = next((row for row in self._rows if row.flags), self._rows[0])
        # One run's processes are averaged whatever they are. The findings say if they differ.
        self._pooled = pool(self._rows, across=IDENTITIES)
        self._columns = columns_of([row.for_milabench for row in self._rows])
        checks = [row.result.self_check for row in rows if row.result.self_check]
        self._check = merged_checks(checks, min((x.checked for x in checks), key=len, default=[]))
        self._limit = self._share_of_the_limit()
        self._arithmetic = self._achieved_arithmetic()

    def document(self, short: bool = False) -> Document:
        first, verdict, dates = self._first, self._verdict, explanation.describe_dates(self._rows)
        checked = f" Its self-check {_outcome(self._check)}." if self._check else ""
        figures: list[Block] = [
            Text(self._rate(), "answer"),
            *(Text(str(x.result.target).capitalize() + ".") for x in self._rows if x.result.target),
            Text(self._limits()),
        ]
        judgement: list[Block] = [
            Text(_SOUND[verdict] + checked * (verdict == Verdict.PASS), verdict),
            *(Note(f"Warning: {x.message}.", x.verdict.replace("pass", "")) for x in self.findings),
        ]
        blocks: list[Block] = [
            *(figures + judgement if verdict == Verdict.PASS else judgement + figures),
            Facts(
                [
                    *self._main_facts(),
                    *([] if short else self._details()),
                    ("Folder", str(first.run)),
                ]
            ),
        ]
        if not short:
            blocks += [Charts(self._charts), *self._process_table(), *self._milabench_table()]
        return Document(f"{first.host or 'A run'}: {first.name}, {dates}", blocks, self._data())

    # The figures

    def _share_of_the_limit(self) -> dict[str, Any] | None:
        def mean(name: str) -> float | None:
            return self._pooled.mean(lambda row: getattr(row.result.limit, name, None))

        if not (most := mean("steps_per_second")):
            return None
        rate = self._pooled.rate if self._does_all_epochs else None
        if rate and rate > most:  # Something that the machine could not see slowed the probe.
            return None
        others = {name: mean(name) for name in ("emulator_steps_per_second", "gflops")}
        return {"steps_per_second": most, **others, "share": rate and rate / most}

    def _achieved_arithmetic(self) -> dict[str, Any] | None:
        flop, rate = self._first.result.flop_per_step, self._pooled.rate
        if not (flop and rate and self._does_all_epochs):
            return None
        gflops, best = rate * flop / 1e9, self._limit and self._limit["gflops"]
        return {"flop_per_step": flop, "gflops": gflops, "share": gflops / best if best else None}

    @property
    def _does_all_epochs(self) -> bool:
        return bool(self._first.flags and not self._first.flags.target_kl)

    def _game_score(self) -> dict[str, Any] | None:
        games = min((len(row.games) for row in self._pooled.rows), default=0)
        if games < RECENT_GAMES:
            return None
        normalised = explanation.normalised_score(self._pooled)
        return {
            "mean": self._pooled.score,
            "games": min(games, LAST_GAMES),
            "human_normalised": normalised,
        }

    def _repeats(self) -> dict[str, Any] | None:
        if len(rates := self._pooled.rates_of_repeats) < 2:
            return None
        mean, factor = sum(rates) / len(rates), margin(self._pooled.error)
        interval = mean / factor, mean * factor
        return {"rates": rates, "mean": mean, "interval": interval, "confidence": LEVEL}

    def _data(self) -> dict[str, Any]:
        first, pooled = self._first, self._pooled
        return to_json(self._columns) | {
            "run": first.run,
            "name": first.name,
            "launcher": first.launcher,
            "started_at": first.started and first.started.isoformat(timespec="seconds"),
            "verdict": self._verdict,
            "warnings": self.findings,
            "steps_per_second": pooled.rate,
            "frames_per_second": pooled.rate and pooled.rate * FRAMES_PER_STEP,
            "rates": sum(len(row.for_milabench.rates) for row in self._rows),
            "repeats": self._repeats(),
            "phases": pooled.shares,
            "gpu_load": explanation.gpu_load(pooled),
            "device_busy": explanation.device_busy(pooled),
            "waiting": explanation.waiting(pooled),
            "bottleneck": explanation.bottleneck(pooled),
            "limit": self._limit,
            "arithmetic": self._arithmetic,
            "energy": pooled.energy,
            "game_score": self._game_score(),
            "self_check": self._check,
            "slurm_job": first.result.slurm_job,
            "processes": [_process_data(row) for row in self._rows if row.gives_rates],
            "earlier_rates": [one for row in self._rows for one in row.result.earlier_rates],
            "workload": dict(first.workload.flags) if first.flags and first.workload else {},
            "engine": first.workload and first.workload.engine,
            "machine": first.result.machine,
            "versions": first.software,
            "resources": first.result.resources if first.folder else {},
        }

    # The words

    def _rate(self) -> str:
        pooled, first = self._pooled, self._first
        if not pooled.rate:
            return "No rate was measured."
        found, processes = f"{pooled.rate:,.1f} steps/s", pooled.gpus // first.ranks
        if processes > 1:
            noun = "GPU" if first.result.machine.accelerator else "process"
            found += f" for each of {counted(processes, noun)}"
        elif first.ranks > 1:
            found += f" over {first.ranks} ranks"
        repeats = len(pooled.rates_of_repeats)
        if interval := pooled.interval:
            low, high = (f"{factor - 1:+.1%}" for factor in interval)
            basis = f"between {repeats} runs" if repeats > 1 else "within the run"
            found += f" ({LEVEL:.0%} interval {basis}: {low} to {high})"
        return found

    def _limits(self) -> str:
        was_disturbed = any(x.kind in (*BUSY_CPUS, *DISTURBANCES) for x in self.findings)
        if was_disturbed or not self._pooled.rows:  # Its phases then say nothing of the hardware.
            return ""
        share = self._limit and self._limit["share"]
        reached = f"That is {share:.0%} of the hardware's limit. " if share else ""
        return reached + explanation.bottleneck(self._pooled)

    def _main_facts(self) -> list[tuple[str, str]]:
        earlier = (one for row in self._rows for one in row.result.earlier_rates)
        workload = explanation.describe_workload(self._first)
        return [*(("Earlier", str(one)) for one in earlier), ("Workload", workload)]

    def _details(self) -> Iterator[tuple[str, str]]:
        first, pooled, resources = self._first, self._pooled, self._first.result.resources
        yield "Machine", explanation.describe_machine(first, pooled.gpus or 1)
        if first.folder:
            yield (
                "CPU budget",
                f"{resources.cpu_budget} ({resources.cpu_reason or resources.cpu_source})",
            )
        yield "Time", ", ".join(f"{name} {x:.0%}" for name, x in pooled.shares.items() if x > 0)
        if first.flags and first.flags.overlap and pooled.shares:
            yield "Overlap", _overlap(explanation.waiting(pooled))
        if (busy := explanation.device_busy(pooled)) is not None:
            yield (
                "Device",
                f"busy for {busy:.0%} of the time, counting the gaps between its kernels",
            )
        if (load := explanation.gpu_load(pooled)) is not None:
            yield "GPU load", f"median {load:.0%}"
        if limit := self._limit:
            arithmetic = f", {limit['gflops']:,.0f} GFLOP/s" if limit["gflops"] else ""
            alone = f"the emulator alone {limit['emulator_steps_per_second']:,.0f}{arithmetic}"
            yield "Limit", f"{limit['steps_per_second']:,.0f} steps/s ({alone})"
        if done := self._arithmetic:
            share = f", which is {done['share']:.0%} of the device's best" if done["share"] else ""
            each = f"{done['flop_per_step'] / 1e6:,.1f} MFLOP a step"
            yield "Arithmetic", f"{done['gflops']:,.1f} GFLOP/s{share} ({each})"
        if energy := pooled.energy:
            each = f"at {energy.mean_watts:,.0f} W for each GPU"
            yield "Energy", f"{energy.joules_per_step:.3g} J a step, {each}, without the CPUs"
        if self._check:
            yield "Self-check", _outcome(self._check) + _largest_error(self._check)
        if score := self._game_score():
            share = score["human_normalised"]
            human = "" if share is None else f" ({share:.2f} human-normalised)"
            yield (
                "Game score",
                f"{score['mean']:,.1f}{human}, the mean of the last {score['games']} games",
            )
        yield from (
            ("GPU", _health(x))
            for x in {x.uuid: x for row in self._rows for x in row.result.gpus}.values()
        )
        yield "Versions", ", ".join(f"{name} {number}" for name, number in first.software.items())
        yield "Slurm job", first.result.slurm_job or ""

    def _process_table(self) -> Iterator[Block]:
        if len(rows := [row for row in self._rows if row.gives_rates]) > 1:
            cells = [
                [
                    x.process,
                    _spans(x.result.resources.cpus),
                    figure(pool([x]).rate),
                    len(x.rates),
                    x.ending,
                ]
                for x in rows
            ]
            yield Heading("Processes")
            yield Table([["process", "CPUs", "steps/s", "rates", "ended"], *cells], left=2)

    def _milabench_table(self) -> Iterator[Block]:
        forms = {"fail": "d", "n": "d", "sem%": ".1f", "std%": ".1f", "peak_memory": ".0f"}
        cells = {key: figure(x, forms.get(key, ".2f")) for key, x in to_json(self._columns).items()}
        yield Heading("milabench's columns")
        yield Table([list(cells), list(cells.values())], left=0)
        trimmed = "perf is a trimmed mean of the iterations' rates, which hides a pause."
        yield Text(f"{self._first.name} was run by {self._first.launcher}. {trimmed}", "quiet")

    def _charts(self) -> Iterator[Chart]:
        rates, loads, scores = [], [], []
        for row in self._pooled.rows:
            label = row.process if row.device is None else f"device {row.device}"
            ends = list(itertools.accumulate(one.seconds for one in row.iterations))
            rates.append(Line(label, ends, row.rates))
            if budget := row.result.resources.cpu_budget:
                used = [(one.cpu_seconds or 0) / one.seconds / budget for one in row.iterations]
                loads.append(Line("CPU budget", ends, used))
            start = (row.log.last_rate_at if row.log else 0) - row.seconds
            measured = (one for one in row.readings if start <= one.time <= start + row.seconds)
            for own in grouped(measured, lambda reading: reading.device).values():
                loads.append(Line("GPU", [x.time - start for x in own], [x.load for x in own]))
            if len(row.games) >= _FEWEST_GAMES_FOR_A_CURVE:
                means = running_mean([game.score for game in row.games], RECENT_GAMES)
                scores.append(Line(label, [game.step for game in row.games], means))
        yield Chart("Rate over time", "measured seconds", "steps/s", rates)
        yield Chart(
            "Where the time went", "share of the time", bars=self._pooled.shares, in_percent=True
        )
        yield Chart("Utilisation", "measured seconds", "busy", loads, in_percent=True)
        yield Chart("Learning curve", "steps", f"mean of the last {RECENT_GAMES} games", scores)


def _process_data(row: Measurement) -> dict[str, Any]:
    return {
        "label": row.process,
        "steps_per_second": pool([row]).rate,
        "perf": columns_of([row.for_milabench]).perf,
        "rates": len(row.for_milabench.rates),
        "failure": row.failure,
        "cpus": row.result.resources.cpus,
        **{name: getattr(row.result, name) for name in ("target", "energy", "gpus")},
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
    parts = [
        gpu.uuid,
        not gpu.was_read and "its health could not be read",
        gpu.clock_mhz and f"{gpu.clock_mhz:,.0f} of {figure(gpu.max_clock_mhz, ',.0f')} MHz",
        gpu.memory_clock_mhz and f"memory {gpu.memory_clock_mhz:,.0f} MHz",
        gpu.power_limit_watts and f"power limit {gpu.power_limit_watts:,.0f} W",
        gpu.max_temperature and f"at most {gpu.max_temperature:.0f} C",
        gpu.pcie_width and f"{gpu.pcie_width} of {figure(gpu.max_pcie_width, 'd')} PCIe lanes",
        gpu.ecc_enabled is not None and f"ECC {'on' if gpu.ecc_enabled else 'off'}",
    ]
    return ", ".join(str(part) for part in parts if part)


def _spans(cpus: list[int] | None) -> str:
    """CPU ids in the kernel's form, such as 0-3,8."""
    ids = set(cpus or ())
    firsts, lasts = ([cpu for cpu in sorted(ids) if cpu + side not in ids] for side in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
