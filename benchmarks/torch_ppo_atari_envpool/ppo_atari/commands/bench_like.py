"""The workload of a stored run, for `bench --like`."""

import re
from dataclasses import fields
from typing import Any

from ppo_atari.analysis.reading.rows import Measurement
from ppo_atari.analysis.reading.workload_names import OUR_NAME, TRAIN
from ppo_atari.config import command_line
from ppo_atari.config.config import CUSTOM_ENVS, VoirOptions
from ppo_atari.config.flags import (
    Role,
    TrainingFlags,
    default_values,
)
from ppo_atari.config.launch_protocol import selects_a_device
from ppo_atari.errors import Refused
from ppo_atari.host.machine import SHELL_VARIABLES, TUNING_VARIABLES
from ppo_atari.launch.workloads import NamedWorkload
from ppo_atari.results import facts
from ppo_atari.results.facts import Exemption
from ppo_atari.results.older_runs import TORCHATARI_ITERATIONS

_REPEATED_FLAGS = facts.flags_of(
    facts.select(
        *facts.EXPERIMENT_ROLES,
        Role.METHOD,
        Role.PROCEDURE,
        unless=Exemption.PLACE | Exemption.QUOTA | Exemption.LABEL,
    )
)


def workload_like(row: Measurement) -> NamedWorkload:
    """Return a workload that repeats this stored measurement."""
    if row.flags is None:
        raise Refused(f"--like {row.run}: that run did not record its flags")
    if row.flags.network == "custom" or row.flags.env_id.startswith(CUSTOM_ENVS):
        raise Refused(f"--like {row.run}: its own network or envs need the Python API")
    flags = _flags_to_repeat(row.flags)
    if not row.folder:  # Only a torchatari run has no output folder.
        flags["num_iterations"] = TORCHATARI_ITERATIONS
    if "num_iterations" in flags:
        flags.pop("total_timesteps", None)  # It would be ignored, with a warning.

    variables = {}
    for variable, value in (row.result.variables or {}).items():
        if value and _is_safe_to_repeat(variable, value):
            variables[variable] = value
    name = row.name if _can_keep_its_name(row) else f"{OUR_NAME}-like"
    return NamedWorkload(
        name=name,
        group=name,
        weight=1.0,
        per_gpu=row.ranks == 1,
        machines=1,
        argv=command_line.to_words(flags),
        voir=VoirOptions(),
        variables=variables,
    )


def _can_keep_its_name(row: Measurement) -> bool:
    """Tell whether a repeat of this row would still be the workload that its name stands for."""
    if not row.folder or row.launcher == TRAIN:
        return False
    # The default workload's env count follows the CPUs, and a repeat fixes that count.
    if row.name in (OUR_NAME, f"{OUR_NAME}-single"):
        return False
    return not row.result.workload_changes


def _is_safe_to_repeat(variable: str, value: str) -> bool:
    """Tell whether this environment variable only tunes a library.

    The run may be a stranger's, and a path in a variable could make a library load other code.
    """
    is_tuning = variable.startswith(TUNING_VARIABLES) or variable in SHELL_VARIABLES
    if not is_tuning or selects_a_device(variable):
        return False
    return re.fullmatch(r"[\w,:=+-]*", variable + value) is not None


def _flags_to_repeat(stored: TrainingFlags) -> dict[str, Any]:
    """Return the stored flags that a repeat needs, leaving out those that have their defaults."""
    defaults = default_values(stored.algorithm)
    flags = {}
    for field in fields(stored):
        if field.name == "minibatch_size":  # It follows from the count of minibatches.
            continue
        value = getattr(stored, field.name)
        if field.name in _REPEATED_FLAGS and value != defaults[field.name]:
            flags[field.name] = value
    return flags
