"""What the user's flags changed in a named workload."""

import json
from typing import Any

from ppo_atari.bench import expressions
from ppo_atari.config import Config, command_line
from ppo_atari.config.roles import Needs, Role
from ppo_atari.config.training_flags import default_values, flags_marked, override
from ppo_atari.envs import games
from ppo_atari.errors import Refused
from ppo_atari.runtime.launch_protocol import LauncherInfo, by_flag
from ppo_atari.runtime.launcher import read_launcher


def workload_changes(launcher: LauncherInfo) -> dict[str, list[Any]]:
    """By flag: the workload's own value, and the one that runs."""
    if launcher.workload_flags is None or not launcher.typed_flags:
        return {}
    named: dict[str, Any] = {}
    for name, words in by_flag(launcher.workload_flags).items():
        try:
            named |= command_line.read(Config, [expressions.resolve(word, "") for word in words])
        except Refused:  # Only milabench can work it out.
            named[name.removeprefix("--").replace("-", "_")] = words[-1]
    changed = override(named, command_line.read(Config, launcher.typed_flags))
    own, running = (
        default_values(flags.get("algorithm", Config.algorithm)) | flags
        for flags in (named, changed)
    )
    if own["env_id"] != running["env_id"]:  # A game has several spellings.
        for flags in (own, running):
            flags["env_id"] = games.resolve(flags["env_id"], quiet=True)
    # These two set the counts of envs and minibatches, and `compiled` is named for its switch.
    telling = [*flags_marked(Role.WORKLOAD), "envs_per_cpu", "minibatch_size"]
    telling += [name for name in flags_marked(Needs.FAST_ENGINE) if name in named]
    return {name: [own[name], running[name]] for name in telling if own[name] != running[name]}


if __name__ == "__main__":  # How benchfile.py asks, since milabench's Python cannot import us.
    print(json.dumps(workload_changes(read_launcher())))
