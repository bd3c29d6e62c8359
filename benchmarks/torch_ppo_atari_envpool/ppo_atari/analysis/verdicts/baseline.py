"""What a node should deliver under one workload, and the file in which a person can say so."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from ppo_atari.analysis.reading.rows import HARDWARE, SWITCHES, describe_engine
from ppo_atari.analysis.reading.workload_names import (
    full_name,
    shipped_file,
)
from ppo_atari.config import Config
from ppo_atari.config.flags import Role, TrainingFlags
from ppo_atari.config.options import Count, Fraction, Positive, flag
from ppo_atari.errors import Refused
from ppo_atari.launch.workloads import read_workload
from ppo_atari.results.facts import (
    EXPERIMENT_ROLES,
    Exemption,
    describe_env,
    exempt,
    flags_of,
    select,
)
from ppo_atari.results.older_runs import with_a_minibatch_count
from ppo_atari.util.reading import check_version
from ppo_atari.util.validation import keys_of, parsed, refuse_other_keys, stored_as, to_json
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
    """Versions and settings that every node must have."""
    flags: dict[str, Any] = field(default_factory=dict)
    engine: str | None = TrainingFlags.engine
    phases: dict[str, float] = field(default_factory=dict)
    """Milliseconds for 1,000 steps."""
    gflops: Positive | None = None
    cpu_quota: Count | None = None
    measured_with: dict[str, str] = field(default_factory=dict)
    """The software and the method that gave the rate. It is a record, and not a term."""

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

    @property
    def stated_flags(self) -> set[str]:
        """The flags that a run may have changed, because the file says what they are to be."""
        names = set(self.stated.flags)
        if "flags" not in self.left_out:  # It states the counts that these would set.
            names.update(flags_of(exempt(Exemption.SETS_A_COUNT)))
        if "engine" not in self.left_out:
            names.add("engine")
            names.update(name for name in SWITCHES if flag(name) in str(self.stated.engine).split())
        return names


def _shipped_workload(name: str) -> tuple[dict[str, Any], str | None] | None:
    """Return the flags and the engine of a workload of the pack, less what follows the machine."""
    file = shipped_file(name)
    if file is None:
        return None
    given = read_workload(file).flags
    config = Config(**given).resolved(1, accelerated=True, world_size=1)
    open_counts = Exemption.NONE if "num_envs" in given else Exemption.FOLLOWS_THE_CPUS
    names = flags_of(select(Role.WORK, unless=Exemption.SETS_A_COUNT | open_counts))
    return {name: getattr(config, name) for name in names}, describe_engine(config)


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
        baseline = _cleaned(_migrated(parsed(stored, Baseline, where), stored), where)
        if "flags" in stored:
            baseline = replace(baseline, flags=_with_default_flags(baseline.flags, where))
        left_out = frozenset(name for name, key in keys.items() if key not in stored)
        contracts.append(Contract(baseline, left_out))
    names = {contract.stated.name for contract in contracts}
    if not contracts or len(names) < len(contracts):
        raise Refused(f"{where}: give one or more workloads, each with a name of its own")
    return contracts


def _migrated(baseline: Baseline, keys: Container[str]) -> Baseline:
    """Read a workload that --save-baseline wrote before 0.3.0 as it would be written today."""
    release = baseline.software.get("ppo_atari", "")
    is_saved = "noise" in keys and "measured_with" not in keys
    if not (is_saved and release.startswith(("0.1.", "0.2."))):
        return baseline
    graphs = "on" if "--cudagraphs" in (baseline.engine or "") else "off"
    baseline = replace(
        baseline, software={}, measured_with=baseline.software | {"cudagraphs": graphs}
    )
    engine, _, edits = (baseline.engine or "").partition(" with ")
    if edits:
        baseline = replace(baseline, engine=engine, flags=baseline.flags | {"definitions": edits})
    return baseline


def _cleaned(stored: Baseline, where: object) -> Baseline:
    refuse_other_keys(stored.hardware, [fact.name for fact in HARDWARE], where)
    hardware = _without_notes(stored.hardware)
    for name, value in hardware.items():  # "700" would differ from every GPU's 700.
        parsed(value, _NOT_NUMBERS.get(name, float), where, repr(name))
    software, measured_with = _without_notes(stored.software), _without_notes(stored.measured_with)
    for versions in (software, measured_with):
        if "env" in versions:
            versions["env"] = describe_env(versions["env"].split())
    return replace(
        stored,
        name=full_name(stored.name.strip()),
        hardware=hardware,
        software=software,
        measured_with=measured_with,
        # A name that is pasted from a web page can hold no-break spaces.
        model=stored.model and stored.model.replace("\xa0", " "),
    )


def _without_notes(facts: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in facts.items()
        if value is not None and not name.startswith("_")
    }


def _with_default_flags(flags: dict[str, Any], where: object) -> dict[str, Any]:
    """A flag of the work that is left out, such as one newer than the file, has its default."""
    if list(flags) == ["benchmark"]:  # Another program's runs, which recorded no flags.
        return parsed(flags, dict[str, str], where)
    # The other flags that can change a workload may be stated too.
    known = flags_of(
        select(*EXPERIMENT_ROLES, Role.METHOD, unless=Exemption.SEED | Exemption.LABEL)
    )
    refuse_other_keys(flags, [*known, "world_size", "definitions"], where)
    network = parsed(flags.get("network", TrainingFlags.network), str, where, "'network'")
    kind_of_network = network.split(" ")[0]  # A custom network's name also gives its size.
    stated = TrainingFlags.from_stored(flags | {"network": kind_of_network}, where)
    checked = with_a_minibatch_count(stated)
    work = flags_of(select(Role.WORK, unless=Exemption.SETS_A_COUNT))
    completed = {name: getattr(checked, name) for name in known if name in work or name in flags}
    ranks: Any = parsed(flags.get("world_size", 1), Count, where, "'world_size'")
    if flags.get("definitions"):
        completed["definitions"] = parsed(flags["definitions"], str, where, "'definitions'")
    return to_json(completed) | {"network": network, "world_size": ranks}
