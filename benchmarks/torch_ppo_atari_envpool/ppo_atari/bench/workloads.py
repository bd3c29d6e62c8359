"""The workloads of `ppo-atari bench`: from an entry or a stored run, and what a user changed."""

import json
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ppo_atari.bench.entries import Entry, read_entry
from ppo_atari.bench.expressions import resolve_expressions
from ppo_atari.config import Config, command_line
from ppo_atari.config.config import CUSTOM_ENVS, VoirOptions
from ppo_atari.config.flags import (
    SAME_ON_ALL_RANKS,
    Affects,
    Needs,
    Role,
    TrainingFlags,
    default_values,
    flags_marked,
    override,
)
from ppo_atari.definitions.shipped import as_workload_changes, source_edits
from ppo_atari.envs.atari import resolve_game
from ppo_atari.errors import Refused
from ppo_atari.host.machine import TUNING_VARIABLES
from ppo_atari.measurements.rows import Measurement
from ppo_atari.measurements.workload_names import OUR_NAME, TRAIN
from ppo_atari.runtime.launch_protocol import LauncherInfo, by_flag, selects_a_device
from ppo_atari.runtime.launcher import read_launcher
from ppo_atari.util.files import PACK
from ppo_atari.util.text import is_file_name


@dataclass(frozen=True)
class NamedWorkload:
    name: str
    group: str
    weight: float
    per_gpu: bool
    """One process for each GPU. Otherwise one policy over all of them."""
    machines: int
    argv: list[str]
    voir: VoirOptions
    variables: dict[str, str]

    @property
    def flags(self) -> dict[str, Any]:
        return command_line.read(Config, self.argv) | self.voir.flags()


def find_workload(asked: Path | None, select: str | None) -> NamedWorkload:
    """`asked` is a file, the name of one in the pack's configs/, or None for dev.yaml."""
    if asked is None or asked.suffix or asked.exists():
        return read_workload(asked or PACK / "dev.yaml", select)
    packed = {path.stem: path for path in sorted(PACK.glob("configs/*.yaml"))}
    if str(asked) not in packed:
        raise Refused(f"--config {asked}: give a YAML file, or one of {', '.join(packed)}")
    return read_workload(packed[str(asked)], select)


def read_workload(path: Path, select: str | None = None) -> NamedWorkload:
    name, entry = read_entry(path, select)
    try:
        return _workload(name, entry)
    except Refused as refusal:
        raise Refused(f"{path}: {refusal}") from None


def _workload(name: str, entry: Entry) -> NamedWorkload:
    method = entry.plan.method.replace("-", "_")
    if method not in ("per_gpu", "njobs"):
        raise Refused(f"the plan {method!r} is unknown: give per_gpu or njobs")
    if entry.plan.n != 1:
        raise Refused(f"the plan has n: {entry.plan.n}: give 1, and --processes for more processes")
    if entry.num_machines < 1:
        raise Refused(f"num_machines is {entry.num_machines}: give at least 1")
    if not is_file_name(name):
        raise Refused(f"the entry's name {name!r} cannot be a file's name: rename it")
    argv = [resolve_expressions(word, name) for word in _words(entry.argv or {})]
    voir = VoirOptions(**entry.voir.options.model_dump())
    # A bad flag or option is refused here, where the message gets the file's name.
    command_line.read(Config, argv)
    voir.flags()
    return NamedWorkload(
        name=name,
        group=entry.group or name,
        weight=entry.weight,
        per_gpu=method == "per_gpu",
        machines=entry.num_machines,
        argv=argv,
        voir=voir,
        variables={str(variable): _text(variable, value) for variable, value in entry.env.items()},
    )


def _words(argv: Any) -> list[str]:
    """By milabench's rules: true gives a bare flag, null drops it, and false is an error."""
    if isinstance(argv, list):
        return [_text("argv", word) for word in argv]
    if not isinstance(argv, dict):
        raise Refused(f"argv is {argv!r}: give a mapping of flags to values")
    words = []
    for name, value in argv.items():
        if value is False:
            raise Refused(f"argv has {name}: false: write null to drop a flag, or its --no- form")
        if name == "--":
            words += _words(value or [])
        elif value is None:
            command_line.refuse_if_unknown(Config, str(name))
        else:
            words += [str(name)] if value is True else [str(name), _text(name, value)]
    return words


def _text(name: str, value: Any) -> str:
    if isinstance(value, dict):
        raise Refused(f"{name} holds the mapping {value}: check the indent, or quote a placeholder")
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


# The workload of a stored run, for `bench --like`.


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


# What the user's flags changed in a named workload.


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
