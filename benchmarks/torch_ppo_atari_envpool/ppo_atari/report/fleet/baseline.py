"""Yardsticks in a file. People edit it, so a key that would be ignored is refused."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ppo_atari.config.options import Count
from ppo_atari.config.roles import Role
from ppo_atari.config.training_flags import TrainingFlags, as_stored, flags_marked
from ppo_atari.errors import Refused
from ppo_atari.report.fleet.yardstick import Yardstick
from ppo_atari.util.file_reading import check_version, parsed, read_json
from ppo_atari.util.file_writing import json_bytes
from ppo_atari.util.schema import fields_of, to_json

SCHEMA = 1


@dataclass(frozen=True)
class _Baseline:
    schema: int
    workloads: list[Yardstick]


def baseline_bytes(yardsticks: Sequence[Yardstick]) -> bytes:
    return json_bytes(to_json(_Baseline(SCHEMA, list(yardsticks))))


def read_baseline(path: Path) -> list[Yardstick]:
    content = parsed(read_json(path, refuse_repeated_keys=True), dict, path)
    check_version(content.get("schema"), SCHEMA, path)
    yardsticks = parsed(content, _Baseline, path).workloads
    _refuse_other_keys(content, (one.key for one in fields_of(_Baseline)), path)
    for stored in content["workloads"]:
        _refuse_other_keys(stored, (one.key for one in fields_of(Yardstick)), path)
    yardsticks = [replace(one, flags=_completed(one.flags, path)) for one in yardsticks]
    distinct = min(len({x.workload for x in yardsticks}), len({x.name for x in yardsticks}))
    if not 0 < len(yardsticks) == distinct:
        raise Refused(f"{path}: give one or more workloads, each with its own name and flags")
    return yardsticks


def _completed(flags: dict[str, Any], path: Path) -> dict[str, Any]:
    """A flag that is left out, such as one that is newer than the file, has its default."""
    if list(flags) == ["benchmark"]:
        return parsed(flags, dict[str, str], path)
    names = flags_marked(Role.WORKLOAD)
    _refuse_other_keys(flags, [*names, "world_size"], path)
    network = parsed(flags.get("network", TrainingFlags.network), str, path, "'network'")
    # A custom network's name also gives its size.
    checked = as_stored(parsed(flags | {"network": network.partition(" ")[0]}, TrainingFlags, path))
    ranks: Any = parsed(flags.get("world_size", 1), Count, path, "'world_size'")
    return {x: getattr(checked, x) for x in names} | {"network": network, "world_size": ranks}


def _refuse_other_keys(content: dict[str, Any], keys: Iterable[str], path: Path) -> None:
    """A key that starts with an underscore is a note."""
    known = list(keys)
    for key in content:
        if key not in known and not key.startswith("_"):
            choices = ", ".join(difflib.get_close_matches(key.lower(), known, n=1) or known)
            raise Refused(f"{path} has the key {key!r}, which would be ignored: try {choices}")
