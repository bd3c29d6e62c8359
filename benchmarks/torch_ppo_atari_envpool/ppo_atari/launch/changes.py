"""What a user's flags and edits changed in a named workload."""

import json
from typing import Any

from ppo_atari.config import Config, command_line
from ppo_atari.config.flags import (
    Affects,
    Role,
    TrainingFlags,
    default_values,
    flags_marked,
    override,
)
from ppo_atari.definitions.shipped import as_workload_changes, source_edits
from ppo_atari.envs.game_names import resolve_game
from ppo_atari.errors import Refused
from ppo_atari.launch.expressions import resolve_expressions
from ppo_atari.launch.protocol import LauncherInfo, by_flag
from ppo_atari.runtime.launcher import read_launcher


def workload_changes(launcher: LauncherInfo) -> dict[str, list[Any]]:
    """Return, for each flag that was changed, the workload's value and the value that runs."""
    if launcher.workload_flags is None:
        return {}
    workload_flags = _read_workload_flags(launcher.workload_flags)
    typed_flags = command_line.read(Config, launcher.typed_flags)
    original = _with_defaults(workload_flags)
    running = _with_defaults(override(workload_flags, typed_flags))

    if original["env_id"] != running["env_id"]:  # A game has several spellings.
        original["env_id"] = resolve_game(original["env_id"], quiet=True)
        running["env_id"] = resolve_game(running["env_id"], quiet=True)
    original["device"] = _kind_of_device(original)
    running["device"] = _kind_of_device(running)

    changes = {}
    for name in _flags_that_define(original, launcher.gpu_assigned):
        if original[name] != running[name]:
            changes[name] = [original[name], running[name]]
    edits = source_edits(running["algorithm"], running["network"])
    return changes | as_workload_changes(edits)


def _read_workload_flags(argv: list[str]) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for flag, words in by_flag(argv).items():
        try:
            resolved = [resolve_expressions(word, entry_name="") for word in words]
            flags |= command_line.read(Config, resolved)
        except Refused:  # Only milabench can work out this value, so its text stands for it.
            name = flag.removeprefix("--").replace("-", "_")
            flags[name] = words[-1]
    return flags


def _with_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    algorithm = flags.get("algorithm", TrainingFlags.algorithm)
    return default_values(algorithm) | flags


def _kind_of_device(flags: dict[str, Any]) -> str:
    """Return what these flags train on, in a process that has a GPU."""
    if flags["device"] == "cpu" or not flags["cuda"]:
        return "cpu"
    return "gpu"


def _flags_that_define(workload: dict[str, Any], gpu_assigned: bool) -> list[str]:
    """Return the names of the flags that cannot change without making this another workload."""
    names = flags_marked(Role.WORKLOAD, Affects.SPEED)
    names += ["envs_per_cpu", "minibatch_size"]  # They set the counts of envs and minibatches.
    if gpu_assigned:  # A rate that was measured on the CPUs must not be reported as the GPU's.
        names.append("device")
    if workload["target_return"] is not None:  # The time to a score depends on how it is learnt.
        free = ["seed"]
        if not workload["anneal_lr"]:  # Then the run's length does not affect its learning rate.
            free += ["total_timesteps", "num_iterations"]
        names += [name for name in flags_marked(Role.LEARNING) if name not in free]
    return names


if __name__ == "__main__":  # How benchfile.py asks, since milabench's Python cannot import us.
    print(json.dumps(workload_changes(read_launcher())))
