"""What a node should deliver under one workload, and the file in which a person can say so."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from ppo_atari.config import Config
from ppo_atari.config.flags import Role, TrainingFlags, as_stored, flags_marked
from ppo_atari.config.options import Count, Fraction, Positive
from ppo_atari.errors import Refused
from ppo_atari.launch.workloads import find_workload
from ppo_atari.measurements.rows import HARDWARE_FACTS, Workload, describe_env
from ppo_atari.measurements.workload_names import OUR_NAME, full_name, shipped_names, short_name
from ppo_atari.util.reading import check_version
from ppo_atari.util.records import keys_of, parsed, refuse_other_keys, stored_as, to_json
from ppo_atari.util.writing import json_bytes

SCHEMA = 1

_NOT_NUMBERS = {"cpu": str, "cpu_id": str, "architecture": str, "ecc_enabled": bool}
_FROM_THE_FLEET_IF_LEFT_OUT = ("devices", "model", "hardware")


@dataclass(frozen=True, kw_only=True)
class Baseline:
    name: str
    rate: Positive | None = None
    """Steps per second for each GPU. The tolerance applies to it."""
    min_rate: Positive | None = None
    """The floor for each GPU. No tolerance applies to it."""
    slots: dict[str, Positive] = field(default_factory=dict)
    """By a GPU's number, its rate as a share of `rate`."""
    noise: Fraction = 0.0
    """The usual relative standard error of one run's rate."""
    devices: Count | None = None
    model: Annotated[str | None, stored_as("device_name")] = None
    hardware: dict[str, Any] = field(default_factory=dict)
    software: dict[str, str] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)
    engine: str | None = TrainingFlags.engine
    phases: dict[str, float] = field(default_factory=dict)
    """Milliseconds for 1,000 steps."""
    gflops: Positive | None = None
    cpu_quota: Count | None = None
    measured_with: dict[str, str] = field(default_factory=dict)
    """How the rate was measured. It is only a record, and no node is held to it."""

    def rate_of(self, slot: str | None) -> float | None:
        """Return the rate that is expected of a GPU in this slot."""
        if self.rate is None:
            return None
        return self.rate * self.slots.get(slot or "", 1.0)

    def shortfall_of(self, slot: str | None) -> float:
        """Return the share by which this slot is slower than the fastest."""
        if slot not in self.slots:
            return 0.0
        return 1 - self.slots[slot] / max(self.slots.values())


@dataclass(frozen=True)
class Contract:
    """One workload of a baseline file."""

    stated: Baseline
    left_out: frozenset[str]
    """The fields for which the file has no key."""

    def completed_by(self, fleets_own: Baseline) -> Baseline:
        """A contract of rates alone must still fail a node that lacks a GPU, or a DIMM."""
        baseline = self.stated
        for name in self.left_out.intersection(_FROM_THE_FLEET_IF_LEFT_OUT):
            baseline = replace(baseline, **{name: getattr(fleets_own, name)})
        if "flags" in self.left_out:
            flags, engine = _shipped_workload(baseline.name) or ({}, fleets_own.engine)
            baseline = replace(baseline, flags=fleets_own.flags | flags)
            if "engine" in self.left_out:
                baseline = replace(baseline, engine=engine)
        return baseline


def _shipped_workload(name: str) -> tuple[dict[str, Any], str | None] | None:
    """Return the flags and the engine of a workload of the pack, less what follows the machine."""
    if short_name(name) not in shipped_names():
        return None
    given = find_workload(None if name == OUR_NAME else Path(short_name(name)), None).flags
    workload = Workload.of_flags(Config(**given).resolved(1, accelerated=True, world_size=1))
    flags = dict(workload.flags)
    del flags["world_size"]
    if "num_envs" not in given:
        del flags["num_envs"], flags["num_minibatches"]
    return flags, workload.engine


def baseline_bytes(baselines: Sequence[Baseline]) -> bytes:
    return json_bytes({"schema": SCHEMA, "workloads": to_json(list(baselines))})


def read_contracts(content: Any, where: object) -> list[Contract]:
    """Read a baseline file's content. People edit it, so a key that would be ignored is refused."""
    if not (isinstance(content, dict) and isinstance(content.get("workloads"), list)):
        raise Refused(
            f'{where} has no list of workloads: write it as {{"workloads": [{{"name": "fixed", '
            '"min_rate": 19000}]}'
        )
    refuse_other_keys(content, ["schema", "workloads"], where)
    check_version(content.get("schema", SCHEMA), SCHEMA, where)
    contracts = []
    keys = keys_of(Baseline)
    for stored in parsed(content["workloads"], list[dict[str, Any]], where, "'workloads'"):
        refuse_other_keys(stored, keys.values(), where)
        baseline = _cleaned(parsed(stored, Baseline, where), where)
        if "flags" in stored:
            baseline = replace(baseline, flags=_with_default_flags(baseline.flags, where))
        if _was_saved_before_graphs(stored):
            graphs = "on" if "--cudagraphs" in (baseline.engine or "") else "off"
            baseline = replace(baseline, measured_with={"cudagraphs": graphs})
        left_out = frozenset(name for name, key in keys.items() if key not in stored)
        contracts.append(Contract(baseline, left_out))
    names = {contract.stated.name for contract in contracts}
    if not contracts or len(names) < len(contracts):
        raise Refused(f"{where}: give one or more workloads, each with a name of its own")
    return contracts


def _was_saved_before_graphs(stored: dict[str, Any]) -> bool:
    """Tell whether --save-baseline wrote this workload, in a release before 0.3.0."""
    release = stored.get("software", {}).get("ppo_atari", "")
    is_saved = "noise" in stored and "measured_with" not in stored
    return is_saved and release.startswith(("0.1.", "0.2."))


def _cleaned(stored: Baseline, where: object) -> Baseline:
    refuse_other_keys(stored.hardware, HARDWARE_FACTS, where)
    hardware, software = _without_notes(stored.hardware), _without_notes(stored.software)
    for name, value in hardware.items():  # "700" would differ from every GPU's 700.
        parsed(value, _NOT_NUMBERS.get(name, float), where, repr(name))
    if "env" in software:
        software["env"] = describe_env(software["env"].split())
    # A name that is pasted from a web page can hold no-break spaces.
    model = stored.model and stored.model.replace("\xa0", " ")
    name = full_name(stored.name.strip())
    return replace(stored, name=name, hardware=hardware, software=software, model=model)


def _without_notes(facts: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in facts.items()
        if value is not None and not name.startswith("_")
    }


def _with_default_flags(flags: dict[str, Any], where: object) -> dict[str, Any]:
    """A flag that is left out, such as one that is newer than the file, has its default."""
    if list(flags) == ["benchmark"]:  # Another program's runs, which recorded no flags.
        return parsed(flags, dict[str, str], where)
    names = flags_marked(Role.WORKLOAD)
    refuse_other_keys(flags, [*names, "world_size"], where)
    network = parsed(flags.get("network", TrainingFlags.network), str, where, "'network'")
    kind_of_network = network.split(" ")[0]  # A custom network's name also gives its size.
    checked = as_stored(TrainingFlags.from_stored(flags | {"network": kind_of_network}, where))
    ranks: Any = parsed(flags.get("world_size", 1), Count, where, "'world_size'")
    completed = {name: getattr(checked, name) for name in names}
    return completed | {"network": network, "world_size": ranks}
