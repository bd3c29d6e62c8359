"""A fleet's verdicts for programs and spreadsheets: a record for each node and each GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ppo_atari.analysis.verdicts.findings import Finding, Verdict, problems, verdict_of
from ppo_atari.analysis.verdicts.fleet import Fleet, Node
from ppo_atari.analysis.verdicts.node_assessment import Gpu
from ppo_atari.util.hostlist import for_slurm

CSV_COLUMNS = (
    *("host", "device", "workload", "name", "uuid", "rate", "of_yardstick", "joules_per_step"),
    *("mean_watts", "runs", "passed", "node_passed", "kinds", "reasons", "verdict", "node_verdict"),
    *("clock_mhz", "max_temperature"),
)


@dataclass(frozen=True)
class JudgedGpu:
    """One GPU under one workload."""

    gpu: Gpu
    workload: str
    findings: list[Finding]
    expected_rate: float | None

    @property
    def rate(self) -> float | None:
        return self.gpu.measured.rate_per_gpu

    @property
    def share(self) -> float | None:
        """Its rate over the baseline's."""
        return self.rate / self.expected_rate if self.rate and self.expected_rate else None

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)


def judged_gpus(fleet: Fleet, node: Node) -> Iterator[JudgedGpu]:
    for workload, assessment in node.assessments.items():
        judge = fleet.judges.get(workload)
        is_comparable = judge and not judge.requirement.check_flags(assessment)
        for gpu in assessment.gpus:
            expected = None
            if judge and is_comparable:
                expected = judge.baseline.rate_of(gpu.slot) or judge.baseline.min_rate
            yield JudgedGpu(gpu, workload, node.findings_on(gpu, workload), expected)


def fleet_data(fleet: Fleet) -> dict[str, Any]:
    floors = {fleet.terms.floor_of(name) for name in fleet.judges} - {None}
    return {
        "passed": fleet.verdict == Verdict.PASS,
        "verdict": fleet.verdict,
        "failing_hosts": for_slurm(fleet.hosts(Verdict.FAIL)),
        "rerun_hosts": for_slurm(fleet.hosts(Verdict.INCONCLUSIVE)),
        "nodes": [_node_data(fleet, node) for node in fleet.nodes],
        "yardsticks": [judge.baseline for judge in fleet.judges.values()],
        "tolerance": fleet.terms.tolerance,
        "min_rate": floors.pop() if len(floors) == 1 else None,  # `yardsticks` has each one.
    }


def _node_data(fleet: Fleet, node: Node) -> dict[str, Any]:
    return {
        "host": node.machine.label,
        "passed": node.verdict == Verdict.PASS,
        "verdict": node.verdict,
        "measured_at": node.measured_at and node.measured_at.isoformat(timespec="seconds"),
        "reasons": _reasons(problems(node.findings)),
        "earlier_failures": _reasons([failure.finding for failure in node.earlier_failures]),
        "devices": [_gpu_data(judged) for judged in judged_gpus(fleet, node)],
    }


def _reasons(findings: Sequence[Finding]) -> list[dict[str, Any]]:
    keys = ("kind", "device", "text", "workload")
    distinct = dict.fromkeys(tuple(getattr(finding, key) for key in keys) for finding in findings)
    return [dict(zip(keys, values, strict=True)) for values in distinct]


def _gpu_data(judged: JudgedGpu) -> dict[str, Any]:
    gpu, energy = judged.gpu, judged.gpu.measured.energy
    health = [reading for row in gpu.rows for reading in row.result.gpus]
    clocks = [reading.clock_mhz for reading in health if reading.clock_mhz]
    temperatures = [reading.max_temperature for reading in health if reading.max_temperature]
    return {
        "device": gpu.label,
        "workload": judged.workload,
        "name": gpu.latest.model,
        "uuid": gpu.latest.uuid,
        "rate": judged.rate,
        "of_yardstick": judged.share,
        "joules_per_step": energy and energy.joules_per_step,
        "mean_watts": energy and energy.mean_watts,
        "runs": len(gpu.rows),
        "passed": judged.verdict == Verdict.PASS,
        "verdict": judged.verdict,
        "clock_mhz": min(clocks, default=None),
        "max_temperature": max(temperatures, default=None),
    }


def fleet_sheet(fleet: Fleet) -> list[Sequence[object]]:
    """Return a row for each GPU and workload, and for each problem that is under no GPU."""
    sheet: list[Sequence[object]] = [CSV_COLUMNS]
    for node in fleet.nodes:
        shown: set[Finding] = set()
        for judged in judged_gpus(fleet, node):
            sheet.append(_sheet_row(node, _gpu_data(judged), problems(judged.findings)))
            shown.update(judged.findings)
        for finding in problems(node.findings):
            if finding not in shown:
                place = {"device": finding.device, "workload": finding.workload}
                sheet.append(_sheet_row(node, place, [finding]))
    return sheet


def _sheet_row(node: Node, gpu_data: dict[str, Any], findings: list[Finding]) -> list[object]:
    cells = gpu_data | {
        "host": node.machine.label,
        "passed": not findings,
        "node_passed": node.verdict == Verdict.PASS,
        "kinds": " ".join(dict.fromkeys(finding.kind for finding in findings)),
        "reasons": "; ".join(dict.fromkeys(finding.text for finding in findings)),
        "verdict": verdict_of(findings),
        "node_verdict": node.verdict,
    }
    return [cells.get(column) for column in CSV_COLUMNS]
