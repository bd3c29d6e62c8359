"""What a user's flags and edits changed in a named workload."""

import json
from typing import Any

from ppo_atari.config import Config, command_line
from ppo_atari.config.flags import (
    Role,
    TrainingFlags,
    default_values,
    override,
)
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.definitions.shipped import as_workload_changes, source_edits
from ppo_atari.envs.game_names import resolve_game
from ppo_atari.errors import Refused
from ppo_atari.launch.expressions import resolve_expressions
from ppo_atari.results import facts
from ppo_atari.results.facts import Exemption
from ppo_atari.runtime.launcher_variables import read_launcher
from ppo_atari.util.validation import to_json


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
    original["device"] = _kind_of_device(original, launcher.gpu_assigned)
    running["device"] = _kind_of_device(running, launcher.gpu_assigned)

    changes = {}
    for name in _flags_that_define(original):
        if original[name] != running[name]:
            changes[name] = to_json([original[name], running[name]])
    edits = source_edits(running["algorithm"], running["network"])
    return changes | as_workload_changes(edits)


def _read_workload_flags(argv: list[str]) -> dict[str, Any]:
    """Read each flag by itself, because only milabench can work out some values."""
    words_by_flag: list[list[str]] = []
    for word in argv:
        if word.startswith("--") or not words_by_flag:
            words_by_flag.append([])
        words_by_flag[-1].append(word)

    flags: dict[str, Any] = {}
    for words in words_by_flag:
        try:
            resolved = [resolve_expressions(word, entry_name="") for word in words]
            flags |= command_line.read(Config, resolved)
        except Refused:  # Its text stands for its value.
            name = words[0].partition("=")[0].removeprefix("--").replace("-", "_")
            flags[name] = words[-1]
    return flags


def _with_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    algorithm = flags.get("algorithm", TrainingFlags.algorithm)
    return default_values(algorithm) | flags


def _kind_of_device(flags: dict[str, Any], gpu_assigned: bool) -> str:
    """A rate that was measured on the CPUs must not be reported as the GPU's."""
    asks_for_the_cpu = flags["device"] == "cpu" or not flags["cuda"]
    return "gpu" if gpu_assigned and not asks_for_the_cpu else "cpu"


def _flags_that_define(workload: dict[str, Any]) -> list[str]:
    """Return the names of the flags that cannot change without making this another workload."""
    defining = facts.select(Role.WORK, Role.METHOD)
    if workload["target_return"] is not None:  # The time to a score depends on how it is learnt.
        free = Exemption.SEED | Exemption.LABEL
        if not workload["anneal_lr"]:  # Then the run's length does not affect its learning rate.
            free |= Exemption.LENGTH
        defining += facts.select(Role.EXPERIMENT, unless=free)
    return facts.flags_of(defining)


if __name__ == "__main__":  # How benchfile.py asks, since milabench's Python cannot import us.
    print(json.dumps(workload_changes(read_launcher())))
