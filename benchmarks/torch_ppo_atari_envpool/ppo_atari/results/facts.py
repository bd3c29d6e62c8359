"""The one list of what can differ between runs. Every command derives its answer from it.

A fact's role says what a difference in it means (see `Role`), and its exemption says where that
does not hold. A fact that a run did not record never differs.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from enum import Flag, auto
from operator import attrgetter
from typing import Any

from ppo_atari.config.flags import Role, TrainingFlags
from ppo_atari.config.launch_protocol import selects_a_device
from ppo_atari.config.options import describe, flag
from ppo_atari.results.records import Outcome, StoredResult

Facts = dict[str, Any]
"""The value of each fact that a run recorded, by the fact's name."""

Differences = dict[str, tuple[Any, Any]]

EXPERIMENT_ROLES = (Role.WORK, Role.EXPERIMENT)
CONDITIONS = (Role.METHOD, Role.HARDWARE, Role.SOFTWARE)


class Exemption(Flag):
    NONE = 0
    FOLLOWS_THE_CPUS = auto()
    """Two runs that left this count to their CPUs compare, if a step is the same work in both."""
    SETS_A_COUNT = auto()
    """It only sets another fact, and stored runs are compared by that one."""
    SEED = auto()
    """Runs that differ only in this are repeats of one experiment."""
    LENGTH = auto()
    """A resume may lengthen a run."""
    LABEL = auto()
    """It only keeps runs apart in `scores`."""
    PLACE = auto()
    """Each node or process has its own, so a fleet is not held to it, and a repeat drops it."""
    QUOTA = auto()
    """A repeat drops it, and a node is not held to it if a cgroup's quota has cut it."""
    READ_LATE = auto()
    """It is read during the measurement, which is too late for it to start a segment."""


@dataclass(frozen=True)
class Fact:
    name: str
    role: Role
    read: Callable[[Any], Any] | None = None
    """It gives the value from a result. A flag needs none, and nor does what only a log tells."""
    label: str | None = None
    exemption: Exemption = Exemption.NONE
    flag: str | None = None
    """The flag that sets it."""
    tolerance: float = 0.0
    """The share by which two equal machines can differ in it."""

    def is_same(self, first: Any, second: Any) -> bool:
        if self.tolerance and None not in (first, second):
            return math.isclose(first, second, rel_tol=self.tolerance)
        return bool(first == second)


def _network(run: Outcome) -> str | None:
    if run.config.get("network") != "custom":
        return None
    return f"custom ({run.flop_per_step} FLOP a step)"


def _machine(name: str, label: str | None = None, **options: Any) -> Fact:
    return Fact(name, Role.HARDWARE, attrgetter(f"machine.{name}"), label, **options)


def _gpu(name: str, label: str, **options: Any) -> Fact:
    """Declare a fact about a GPU. A run of several ranks has the least of their values."""

    def least(run: Outcome) -> Any:
        values = [getattr(gpu, name) for gpu in run.gpus]
        return min((value for value in values if value is not None), default=None)

    return Fact(name, Role.HARDWARE, least, label, **options)


def _version(name: str) -> Fact:
    return Fact(name, Role.SOFTWARE, lambda run: run.versions.get(name))


def _driver(run: Outcome) -> str | None:
    drivers = [gpu.driver for gpu in run.gpus if gpu.driver]
    return drivers[0] if drivers else run.versions.get("driver")


def _variables(run: Outcome) -> str | None:
    if run.variables is None:
        return None
    settings = []
    for name, value in run.variables.items():
        settings.append(name if value is None else f"{name}={value}")
    return describe_env(settings)


def describe_env(settings: Collection[str]) -> str:
    """Join a run's variables, without the one by which milabench gives a process its GPU."""
    kept = [setting for setting in settings if not selects_a_device(setting.partition("=")[0])]
    return " ".join(sorted(kept)) or "none"


def _stopped_at(run: StoredResult) -> int | None:
    # Where a run for a target ends, by reaching it or by running out of time, is its result.
    has_met_its_end = run.target and (run.target.reached or run.status == "ok")
    if has_met_its_end or run.steps == run.config.get("total_timesteps", 0):
        return None
    return run.steps


def _lengthened_from(run: StoredResult) -> str | None:
    """A lengthened run had another schedule of learning rates, unless the rate was constant."""
    lengths = run.earlier_lengths if run.config.get("anneal_lr") or run.edits else []
    return " and ".join(f"{steps:,}" for steps in lengths) or None


def _failed(run: StoredResult) -> bool | None:
    return run.status == "failed" or None


# Each flag is a fact, with the role that config/flags.py gives it. These differ from that rule.
_FLAG_OPTIONS: dict[str, dict[str, Any]] = {
    "network": {"read": _network},
    "num_envs": {"exemption": Exemption.FOLLOWS_THE_CPUS},
    "num_minibatches": {"exemption": Exemption.FOLLOWS_THE_CPUS},
    "envs_per_cpu": {"exemption": Exemption.SETS_A_COUNT},
    "minibatch_size": {"exemption": Exemption.SETS_A_COUNT},
    "init_from": {"read": attrgetter("initial_weights")},
    "seed": {"exemption": Exemption.SEED},
    "total_timesteps": {"exemption": Exemption.LENGTH},
    "num_iterations": {"exemption": Exemption.LENGTH | Exemption.SETS_A_COUNT},
    "exp_name": {"exemption": Exemption.LABEL},
    "device": {"read": lambda run: run.resources.device or None, "exemption": Exemption.PLACE},
    "cudagraphs": {"read": lambda run: bool(run.resources.cudagraphs)},
    "cpus": {
        "name": "cpu_budget",
        "label": "CPU budget",
        "read": lambda run: run.resources.cpu_budget or None,
        "exemption": Exemption.QUOTA,
    },
}
_FOLDERS = ("output_dir", "resume")  # They say where a run is, and not what it is.


def _of_flag(name: str) -> Fact:
    (role,) = (mark for mark in describe(TrainingFlags)[name].marks if isinstance(mark, Role))
    return replace(Fact(name, role, label=flag(name), flag=name), **_FLAG_OPTIONS.get(name, {}))


_LIST = (
    *(_of_flag(name) for name in describe(TrainingFlags) if name not in _FOLDERS),
    # The work
    Fact("world_size", Role.WORK, lambda run: max(1, run.resources.world_size), "ranks"),
    Fact("definitions", Role.WORK, attrgetter("edits")),
    # The experiment
    Fact("own_envs", Role.EXPERIMENT, attrgetter("own_envs"), "the envs"),
    Fact(
        "env_arguments",
        Role.EXPERIMENT,
        lambda run: run.env_arguments or None,
        "the envs' arguments",
    ),
    Fact("own_network", Role.EXPERIMENT, attrgetter("own_network"), "the network"),
    Fact("stopped_at", Role.EXPERIMENT, _stopped_at, exemption=Exemption.LENGTH),
    Fact("lengthened_from", Role.EXPERIMENT, _lengthened_from, exemption=Exemption.LENGTH),
    Fact("failed", Role.EXPERIMENT, _failed, exemption=Exemption.LABEL),
    # The method
    Fact("env", Role.METHOD, _variables),
    # The hardware. Firmware reserves a little more or less memory, and clocks vary between boots.
    _machine("hostname", exemption=Exemption.PLACE),
    _machine("accelerator"),
    _machine("cpu", "CPU"),
    _machine("cpu_id", "CPU id"),
    _machine("architecture"),
    _machine("logical_cpus", "logical CPUs"),
    _machine("physical_cores", "cores"),
    _machine("memory_bytes", "memory (GiB)", tolerance=0.01),
    _gpu("power_limit_watts", "power limit (W)", tolerance=0.03),
    _gpu("max_clock_mhz", "highest clock (MHz)", tolerance=0.03),
    _gpu("memory_clock_mhz", "memory clock (MHz)", tolerance=0.03, exemption=Exemption.READ_LATE),
    _gpu("ecc_enabled", "ECC"),
    _gpu("pcie_width", "PCIe lanes", exemption=Exemption.READ_LATE),
    # The software
    *map(_version, ("ppo_atari", "python", "torch", "envpool", "numpy", "voir", "milabench")),
    Fact("kernel", Role.SOFTWARE, attrgetter("machine.kernel")),
    Fact("driver", Role.SOFTWARE, _driver),
    # Details, which a measurement adds from its log and its siblings
    Fact("convolution_precision", Role.DETAIL),
    Fact("launcher", Role.DETAIL),
    Fact("processes", Role.DETAIL),
)

FACTS = {fact.name: fact for fact in _LIST}


def select(*roles: Role, unless: Exemption = Exemption.NONE) -> list[Fact]:
    """Return the facts that have one of these roles, and none of these exemptions."""
    return [fact for fact in _LIST if fact.role in roles and not fact.exemption & unless]


def flags_of(facts: Collection[Fact]) -> list[str]:
    return [fact.flag for fact in facts if fact.flag]


def exempt(exemption: Exemption) -> list[Fact]:
    return [fact for fact in _LIST if fact.exemption & exemption]


def read_facts(facts: Collection[Fact], run: Outcome, flags: Mapping[str, Any]) -> Facts:
    """Return those of these facts that a run with these flags recorded."""
    values = {}
    for fact in facts:
        value = fact.read(run) if fact.read else None
        if fact.flag:
            if fact.flag in flags:
                values[fact.name] = flags[fact.flag] if value is None else value
        # In the experiment, None is a value too: it stands for the shipped part.
        elif value is not None or fact.role in EXPERIMENT_ROLES:
            values[fact.name] = value
    return values


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> Differences:
    """Return both values of each fact that both runs recorded, and in which they differ."""
    unlike = {}
    for name, value in first.items():
        if name in second and not _declared(name).is_same(value, second[name]):
            unlike[name] = value, second[name]
    return unlike


def describe_differences(unlike: Differences, between: str = "and") -> str:
    return ", ".join(
        f"{label(name)} {readable(name, first)} {between} {readable(name, second)}"
        for name, (first, second) in unlike.items()
    )


def label(name: str) -> str:
    """Return the name of a fact or a flag as a user knows it."""
    if name in TrainingFlags.__dataclass_fields__:
        return flag(name)
    return _declared(name).label or name


def readable(name: str, value: Any) -> str:
    """Return the value of a fact in the unit that its label gives."""
    if value is None or isinstance(value, str) or _declared(name).role not in CONDITIONS:
        return str(value)
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value / 2**30:,.1f}" if name == "memory_bytes" else f"{value:,g}"


def _declared(name: str) -> Fact:
    """A baseline or a later release can name a fact that we do not know."""
    return FACTS.get(name) or Fact(name, Role.DETAIL)
