"""Holding one node to a baseline: its flags, its hardware and the speed of each of its GPUs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ppo_atari.analysis.reading.rows import Measurement
from ppo_atari.analysis.statistics import noise
from ppo_atari.analysis.statistics.aggregate import Aggregate
from ppo_atari.analysis.statistics.uncertainty import Error, margin
from ppo_atari.analysis.verdicts.baseline import Baseline, Contract
from ppo_atari.analysis.verdicts.findings import Finding, Kind, Verdict, deciding_finding
from ppo_atari.analysis.verdicts.node_assessment import Assessment, Gpu
from ppo_atari.results.facts import describe_differences, differences, label
from ppo_atari.util.text import listed, natural_order

MAX_OWN_NOISE = 0.05  # Without a cap, a collapsing rate would excuse itself by its own scatter.
LEAST_TELLING_UPDATE = 0.1  # A smaller share of the time is mostly the host's launches.

_SUSPECTS = {
    "emulation": "the CPUs",
    "inference": "the GPU or its link",
    "transfer": "the host's memory",
    "update": "the GPU",
    "communication": "a link or another rank",
    "other": "the disk",
}


@dataclass(frozen=True)
class Requirement:
    baseline: Baseline
    tolerance: float
    gpus_judged: int
    """The more GPUs are held to it, the more noise is allowed for each."""
    contract: Contract | None = None
    """The file's own terms, if the baseline is from one."""
    can_fail_by_the_rate: bool = True
    """False if too few nodes elected the baseline's rate."""
    least_margin: float = 1.0
    """The margin for noise, if the baseline's rate is as uncertain as the GPU's."""

    def check(self, node: Assessment) -> list[Finding]:
        """Return the node's own findings, with those that the baseline adds."""
        findings = list(node.findings)
        if not node.gpus:
            return findings
        findings += self._check_gpu_count(node)
        other_work = self.check_flags(node)
        if other_work:  # Its rates are those of other work.
            findings.append(other_work)
        for gpu in node.gpus:
            findings += self._check_hardware(gpu)
            findings += self._check_that_the_terms_were_recorded(gpu)
            if other_work or not self._is_the_model(gpu.latest):
                continue
            findings += self._check_speed(gpu)
            if self._meets_it_in_spite_of_contention(gpu):
                findings = [_excused(finding, gpu) for finding in findings]
        findings = [replace(finding, workload=self.baseline.name) for finding in findings]
        return list(dict.fromkeys(findings))

    def margin(self, measured: Aggregate) -> float:
        """Return the factor by which noise can have lowered this GPU's rate."""
        own = noise.standard_error(measured)
        # The GPUs are about equally noisy, so together they know that noise better than one does.
        freedom = own.freedom * self.gpus_judged
        usual_error = Error(self.baseline.noise / math.sqrt(len(measured.rows)), freedom)
        own_error = Error(own.relative, freedom)
        return max(
            1 + margin(usual_error, self.gpus_judged),
            1 + min(margin(own_error, self.gpus_judged), MAX_OWN_NOISE),
            self.least_margin,
        )

    def check_flags(self, node: Assessment) -> Finding | None:
        """Return a finding if the node did other work than the baseline's, or on another engine."""
        baseline = self.baseline
        if node.workload is None or not baseline.flags:
            return None
        row = next(row for row in node.rows if row.workload == node.workload)
        changes = {
            name: values[-1] for name, values in row.result.workload_changes.items() if values
        }
        ran = (vars(row.flags) if row.flags else {}) | changes | dict(node.workload.flags)
        wanted = {"definitions": None} | baseline.flags
        unlike = differences({name: ran.get(name) for name in wanted}, wanted)
        if list(unlike) == ["world_size"] and ran["world_size"] < wanted["world_size"]:
            text = f"it ran on {ran['world_size']} of {wanted['world_size']} GPUs"
            return Finding(Kind.MISSING_DEVICE, text)
        if unlike:
            text = f"it ran with {describe_differences(unlike, 'in place of')}"
            return Finding(Kind.OTHER_WORKLOAD, text)

        if self.contract:
            unstated = [label(name) for name in changes if name not in self.contract.stated_flags]
            if unstated:
                text = f"it changed {listed(unstated)} in its workload, and the baseline does not"
                return Finding(Kind.OTHER_WORKLOAD, text)
        if node.workload.engine != baseline.engine:
            text = f"it ran with the engine {node.workload.engine} in place of {baseline.engine}"
            return Finding(Kind.OTHER_SOFTWARE, text)
        return None

    def _check_gpu_count(self, node: Assessment) -> Iterator[Finding]:
        count, wanted = len(node.gpus), self.baseline.devices or 0
        never_began = node.workload is None  # Its own failure says why.
        if count >= wanted or never_began:
            return
        text = f"it ran on {count} of {wanted} GPUs"
        empty_slots = self.baseline.slots.keys() - {gpu.label for gpu in node.gpus}
        if len(empty_slots) != wanted - count:
            yield Finding(Kind.MISSING_DEVICE, text)
            return
        for slot in sorted(empty_slots, key=natural_order):
            yield Finding(Kind.MISSING_DEVICE, text, slot)

    def _is_the_model(self, row: Measurement) -> bool:
        return not (row.model and self.baseline.model) or row.model == self.baseline.model

    def _check_hardware(self, gpu: Gpu) -> Iterator[Finding]:
        baseline = self.baseline
        for row in gpu.rows:
            if not self._is_the_model(row):
                text = f"it is {row.model} in place of {baseline.model}"
                yield Finding(Kind.OTHER_DEVICE, text, gpu.label)
                continue
            unlike = differences(row.hardware, baseline.hardware)
            if (
                "pcie_width" in unlike
                and row.hardware["pcie_width"] > baseline.hardware["pcie_width"]
            ):
                del unlike["pcie_width"]  # A wider link is no fault.
            if unlike:
                text = f"it has {describe_differences(unlike, 'in place of')}"
                yield Finding(Kind.OTHER_HARDWARE, text, gpu.label)
            readings = row.result.gpus
            was_read = readings and all(health.was_read or health.unread for health in readings)
            should_be_read = "power_limit_watts" in baseline.hardware and row.folder
            if should_be_read and not was_read and not row.failure:
                text = "its health was not read, as that of the baseline's GPUs was"
                yield Finding(Kind.HEALTH_UNREAD, text, gpu.label)

    def _check_that_the_terms_were_recorded(self, gpu: Gpu) -> Iterator[Finding]:
        """A term that is written is enforced, so a node cannot pass one that it says nothing of."""
        if self.contract is None:
            return
        stated = self.contract.stated
        for row in gpu.rows:
            if row.failure or not self._is_the_model(row):
                continue
            recorded = row.hardware | row.software
            missing = [
                label(name) for name in stated.hardware | stated.software if name not in recorded
            ]
            if stated.model and not row.model:
                missing.append("its GPU's model")
            if missing:
                text = f"the baseline names {listed(missing)}, which this run did not record"
                yield Finding(Kind.UNCHECKED, text, gpu.label)

    def _check_speed(self, gpu: Gpu) -> Iterator[Finding]:
        baseline = self.baseline
        if not gpu.valid.rows:
            return

        shortfall = deciding_finding(self._shortfalls(gpu.valid, gpu.slot))
        quota = gpu.latest.cpu_quota
        if shortfall and quota and quota < (baseline.cpu_quota or math.inf):
            text = f"a cgroup quota held its CPU budget to {quota}, and {shortfall.text}"
            yield Finding(Kind.THROTTLED, text, gpu.label)
        elif shortfall:
            yield replace(shortfall, device=gpu.label)

        gflops = gpu.valid.gflops
        if gflops and baseline.gflops and gflops < (1 - self.tolerance) * baseline.gflops:
            text = f"its probe gave {gflops:,.0f} GFLOP/s, against {baseline.gflops:,.0f}"
            yield Finding(Kind.SLOW_PROBE, text, gpu.label)

    def _meets_it_in_spite_of_contention(self, gpu: Gpu) -> bool:
        measured = gpu.valid_or_contended
        was_contended = len(measured.rows) > len(gpu.valid.rows)
        has_a_rate_to_meet = bool(self.baseline.rate or self.baseline.min_rate)
        return (
            was_contended and has_a_rate_to_meet and not any(self._shortfalls(measured, gpu.slot))
        )

    def _shortfalls(self, measured: Aggregate, slot: str | None) -> Iterator[Finding]:
        rate, floor = measured.rate_per_gpu or 0, self.baseline.min_rate
        if floor and round(rate, 6) < floor:
            text = f"{rate:,.1f} steps/s is under the minimum of {floor:,.10g}"
            yield Finding(Kind.SLOW, text + self._slowest_phase(measured))

        expected = self.baseline.rate_of(slot)
        if not expected:
            return
        had_no_graphs = self.baseline.measured_with.get("cudagraphs") == "off"
        if had_no_graphs and measured.rows[0].result.resources.cudagraphs:
            text = (
                "the baseline's rate is from runs without CUDA graphs, which a slow GPU could beat "
                "with them: save the baseline again"
            )
            yield Finding(Kind.NO_YARDSTICK, text)
            return
        share = rate / expected
        kind = self._judge(share, measured)
        if kind:
            # A gate can ask for more than the baseline's rate.
            gap = f"{1 - share:.1%} under" if share < 1 else f"only {share - 1:.1%} over"
            text = f"{rate:,.1f} steps/s is {gap} the baseline of {expected:,.1f}"
            yield Finding(kind, text + self._slowest_phase(measured))
        yield from self._shortfall_of_the_update(measured, expected)

    def _shortfall_of_the_update(self, measured: Aggregate, expected: float) -> Iterator[Finding]:
        """The update shows a slow GPU even where the CPUs set most of the rate."""
        row, phases = measured.rows[0], self.baseline.phases
        update, usual_update = measured.phases.get("update"), phases.get("update", 0)
        shows_the_gpu = row.result.machine.accelerator and row.flags and not row.flags.overlap
        whole = sum(phases.values())
        if not (update and shows_the_gpu and usual_update > LEAST_TELLING_UPDATE * whole):
            return
        # The time that a slower slot, or a rate lowered by hand, allows may all go to the update.
        allowed = usual_update + max(0.0, 1e6 / expected - whole)
        kind = self._judge(allowed / update, measured)
        if kind:
            text = (
                f"its update takes {update:,.1f} ms for 1,000 steps, against {allowed:,.1f}, "
                "which points to the GPU"
            )
            yield Finding(kind, text)

    def _judge(self, share: float, measured: Aggregate) -> Kind | None:
        """Return what it means that a GPU has this share of the speed that is expected."""
        least = 1 - self.tolerance
        if share >= least:
            return None
        if not self.can_fail_by_the_rate:
            return Kind.NO_YARDSTICK
        is_beyond_noise = share * self.margin(measured) < least
        return Kind.SLOW if is_beyond_noise else Kind.WITHIN_NOISE

    def _slowest_phase(self, measured: Aggregate) -> str:
        """Return a clause on the phase that lost the most time against the baseline."""
        usual, phases = self.baseline.phases, measured.phases
        if not (usual and phases):
            return ""
        lost = {phase: phases.get(phase, 0) - usual[phase] for phase in usual}
        phase = max(lost, key=lost.__getitem__)
        if lost[phase] <= 0.01 * sum(usual.values()):
            return f"; as elsewhere, {max(phases, key=phases.__getitem__)} takes the most time"
        clause = (
            f"; {phase} takes {phases[phase]:,.1f} ms for 1,000 steps, against {usual[phase]:,.1f}"
        )
        if phase in _SUSPECTS and measured.rows[0].result.machine.accelerator:
            clause += f", which points to {_SUSPECTS[phase]}"
        return clause


def _excused(finding: Finding, gpu: Gpu) -> Finding:
    """Contention only slows, so it is just a note on a GPU that meets the baseline."""
    if finding.kind == Kind.CONTENDED and finding.device == gpu.label:
        return replace(finding, overruled=Verdict.PASS)
    return finding
