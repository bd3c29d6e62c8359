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
    """By flag: the workload's own value, and the one that runs."""
    if launcher.workload_flags is None:
        return {}
    named: dict[str, Any] = {}
    for name, words in by_flag(launcher.workload_flags).items():
        try:
            named |= command_line.read(Config, [resolve_expressions(word, "") for word in words])
        except Refused:  # Only milabench can work it out.
            named[name.removeprefix("--").replace("-", "_")] = words[-1]
    changed = override(named, command_line.read(Config, launcher.typed_flags))
    own, running = (
        default_values(flags.get("algorithm", TrainingFlags.algorithm)) | flags
        for flags in (named, changed)
    )
    if own["env_id"] != running["env_id"]:  # A game has several spellings.
        for flags in (own, running):
            flags["env_id"] = resolve_game(flags["env_id"], quiet=True)
    # The last two set the counts of envs and minibatches.
    telling = [*flags_marked(Role.WORKLOAD, Affects.SPEED), "envs_per_cpu", "minibatch_size"]
    if launcher.gpu_assigned:  # A figure of the CPUs must not stand under the GPU's name.
        for flags in (own, running):
            flags["device"] = "cpu" if flags["device"] == "cpu" or not flags["cuda"] else "gpu"
        telling.append("device")
    if own["target_return"] is not None:  # The time to a score depends on how it is learnt.
        length = () if own["anneal_lr"] else ("total_timesteps", "num_iterations")
        telling += [name for name in flags_marked(Role.LEARNING) if name not in ("seed", *length)]
    changes = {name: [own[name], running[name]] for name in telling if own[name] != running[name]}
    return changes | as_workload_changes(source_edits(running["algorithm"], running["network"]))


if __name__ == "__main__":  # How benchfile.py asks, since milabench's Python cannot import us.
    print(json.dumps(workload_changes(read_launcher())))
