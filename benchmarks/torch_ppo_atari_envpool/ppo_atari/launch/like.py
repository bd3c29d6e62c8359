"""The workload of a stored run, for `bench --like`."""

import re
from dataclasses import fields
from typing import Any

from ppo_atari.config import command_line
from ppo_atari.config.config import CUSTOM_ENVS, VoirOptions
from ppo_atari.config.flags import (
    SAME_ON_ALL_RANKS,
    Needs,
    TrainingFlags,
    default_values,
    flags_marked,
)
from ppo_atari.errors import Refused
from ppo_atari.host.machine import TUNING_VARIABLES
from ppo_atari.launch.protocol import selects_a_device
from ppo_atari.launch.workloads import NamedWorkload
from ppo_atari.measurements.rows import Measurement
from ppo_atari.measurements.workload_names import OUR_NAME, TRAIN

# What is left out belongs to the place where it ran: the device, the CPUs and the outputs.
_KEPT = (
    *flags_marked(*SAME_ON_ALL_RANKS, Needs.FAST_ENGINE),
    *("torch_deterministic", "self_check", "max_seconds", "checkpoint_every"),
)
_TORCHATARI_ITERATIONS = 33  # voir ended those runs, long before their step count.


def workload_like(row: Measurement) -> NamedWorkload:
    if row.flags is None:
        raise Refused(f"--like {row.run}: that run did not record its flags")
    if row.flags.network == "custom" or row.flags.env_id.startswith(CUSTOM_ENVS):
        raise Refused(f"--like {row.run}: its own network or envs need the Python API")
    flags = _own_flags(row.flags) | (
        {} if row.folder else {"num_iterations": _TORCHATARI_ITERATIONS}
    )
    if "num_iterations" in flags:
        flags.pop("total_timesteps", None)  # It would be ignored, with a warning.
    # A workload's name promises its flags, and the default's promises envs that follow the CPUs.
    is_named = (
        row.folder and row.launcher != TRAIN and row.name not in (OUR_NAME, f"{OUR_NAME}-single")
    )
    name = row.name if is_named and not row.result.workload_changes else f"{OUR_NAME}-like"
    return NamedWorkload(
        name=name,
        group=name,
        weight=1.0,
        per_gpu=row.ranks == 1,
        machines=1,
        argv=command_line.to_words(flags),
        voir=VoirOptions(),
        variables={
            x: value
            for x, value in (row.variables or {}).items()
            if value and _only_tunes(x, value)
        },
    )


def _only_tunes(name: str, value: str) -> bool:
    """The run may be a stranger's, and a path could make a library load other code."""
    is_plain = re.fullmatch(r"[\w,:=+-]*", name + value) and not selects_a_device(name)
    return bool(is_plain) and name.startswith(TUNING_VARIABLES)


def _own_flags(stored: TrainingFlags) -> dict[str, Any]:
    defaults = default_values(stored.algorithm) | {"algorithm": TrainingFlags.algorithm}
    # The count of minibatches is kept, and their size follows from it.
    names = (one.name for one in fields(stored) if one.name in {*_KEPT} - {"minibatch_size"})
    return {
        name: getattr(stored, name) for name in names if getattr(stored, name) != defaults[name]
    }
