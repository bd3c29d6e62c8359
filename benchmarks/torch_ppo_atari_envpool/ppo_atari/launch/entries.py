"""One entry of a milabench config, with what its file includes and what it inherits."""

import difflib
import os
from collections.abc import Container, Iterator
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from ppo_atari.config.command_line import TRUTH
from ppo_atari.config.config import VoirOptions
from ppo_atari.errors import Refused
from ppo_atari.launch.yaml_files import YamlFile, read_yaml
from ppo_atari.util.validation import parsed

_SECTIONS = ("argv", "voir", "plan", "env", "options")
_EVERY_ENTRY = "*"

_MOST_INCLUDES = 200  # As in milabench, a file that is included twice is read twice.
# These say how milabench installs, selects, limits or describes a benchmark, and not what it runs.
_MILABENCHS_OWN_KEYS = (
    *("inherits", "enabled", "tags", "tag", "name", "url", "description", "definition"),
    *("install_group", "install_variant", "pip", "venv", "dirs", "docker", "docker_image"),
    *("max_duration", "validation", "requires_capabilities", "capabilities", "system"),
    *("run_name", "runs", "config_base", "config_file", "devices", "in_suite"),
)

# A number is read from its text, so that "1e3" is a number, and true is not.
_FROM_TEXT = BeforeValidator(lambda value: float(str(value)))
_Number = Annotated[float, _FROM_TEXT]
_WholeNumber = Annotated[int, _FROM_TEXT]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_notes_and_blanks(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        kept = {}
        for key, value in content.items():
            is_blank = value is None and key in cls.model_fields
            if not is_blank and not str(key).startswith("_"):
                kept[str(key)] = value
        return kept


class _PlanSection(_Section):
    method: str = "per_gpu"
    n: _WholeNumber = 1


class _VoirOptionsSection(_Section):
    skip: _WholeNumber = VoirOptions.skip
    stop: _WholeNumber = VoirOptions.stop
    gpu_poll: _Number = VoirOptions.gpu_poll
    interval: Annotated[str, BeforeValidator(str)] = VoirOptions.interval
    dash: bool = VoirOptions.dash


class _VoirSection(_Section):
    options: _VoirOptionsSection = Field(default_factory=_VoirOptionsSection)


class Entry(_Section):
    """The keys of an entry that say what it runs."""

    group: str | None = None
    weight: _Number = 1.0
    plan: _PlanSection = Field(default_factory=_PlanSection)
    num_machines: _WholeNumber = 1
    argv: Any = None
    voir: _VoirSection = Field(default_factory=_VoirSection)
    env: dict[Any, Any] = Field(default_factory=dict)


_KEYS_BY_SECTION = {
    "the entry": [*Entry.model_fields, *_MILABENCHS_OWN_KEYS],
    "plan": list(_PlanSection.model_fields),
    "voir": list(_VoirSection.model_fields),
    "options": list(_VoirOptionsSection.model_fields),
}

_Layers = list[dict[Any, Any]]
"""What several places say of one entry. Each overrides those before it."""


def read_entry(path: Path, select: str | None) -> tuple[str, Entry]:
    """Return the name and the content of the file's one enabled entry, or of the selected one."""
    files = _with_includes(path, includers=[], reads=count(1))
    written: dict[str, _Layers] = {}
    for file in files:
        for name, content in file.content.items():
            written.setdefault(name, []).append(content)

    enabled = []
    for name in written:
        is_template = name.startswith(("_", _EVERY_ENTRY))
        # An entry that is switched off still runs if it is asked for by name.
        if not is_template and (
            name == select or _is_enabled(name, _layers_of(name, written, path), path)
        ):
            enabled.append(name)
    chosen = [name for name in enabled if select in (None, name)]
    if len(chosen) != 1:
        advice = f"--select one of {', '.join(enabled)}" if enabled else "add one, as in dev.yaml"
        raise Refused(f"{path} has {len(chosen)} enabled entries to run: {advice}")
    name = chosen[0]

    names_in_use = ["include", *_lineage(name, written, path)]
    for file in files:
        _refuse_lost_keys(file, names_in_use)
    content = _merged(_layers_of(name, written, path), path)
    try:
        return name, Entry.model_validate(content)
    except ValidationError as errors:
        raise Refused(f"{path}: {_explained(errors.errors()[0])}") from None


def _with_includes(path: Path, includers: list[str], reads: Iterator[int]) -> list[YamlFile]:
    """Return the files, each after those that it includes, with their entries as their content."""
    if os.path.realpath(path) in includers:
        raise Refused(f"{path} includes itself, through the files that it includes")
    if next(reads) > _MOST_INCLUDES:
        raise Refused(f"{path} is one of over {_MOST_INCLUDES} included files")
    includers = [*includers, os.path.realpath(path)]
    file = read_yaml(path)
    if not isinstance(file.content, dict):
        raise Refused(f"{path} holds no milabench entry: see dev.yaml for one")
    entries = {str(name): entry for name, entry in file.content.items()}
    includes = entries.pop("include", None) or []
    if isinstance(includes, str):
        includes = [includes]
    for name in entries:
        if name in _SECTIONS or name.startswith("-"):
            raise Refused(f"{path}: {name!r} is outside any entry: indent it as in dev.yaml")
    parsed(entries, dict[str, dict[Any, Any]], path)  # It refuses an entry that is no mapping.

    files = []
    for included in parsed(includes, list[str], path, "'include'"):
        files += _with_includes(path.parent / Path(included).expanduser(), includers, reads)
    return [*files, file._replace(content=entries)]


def _lineage(name: str, written: dict[str, _Layers], path: Path) -> list[str]:
    """Return the names of the entries that make this one, each overriding those before it."""
    names = [name]
    while True:
        parent = _last_value("inherits", written.get(names[0], []))
        if parent is None:
            return [*names, _EVERY_ENTRY]
        exists = str(parent) in written or parent == "_defaults"
        if not exists or str(parent) in names:
            raise Refused(f"{path}: {names[0]} inherits {parent!r}, which is missing or itself")
        names.insert(0, str(parent))


def _layers_of(name: str, written: dict[str, _Layers], path: Path) -> _Layers:
    layers = []
    for ancestor in _lineage(name, written, path):
        layers += written.get(ancestor, [])
    return layers


def _last_value(key: str, layers: _Layers) -> Any:
    values = [layer[key] for layer in layers if key in layer]
    return values[-1] if values else None


def _is_enabled(name: str, layers: _Layers, path: Path) -> bool:
    value = _last_value("enabled", layers)
    if value is None:
        return True
    if str(value).lower() not in TRUTH:
        raise Refused(f"{path}: {name} has enabled: {value!r}: give true or false")
    return TRUTH[str(value).lower()]


def _refuse_lost_keys(file: YamlFile, entry_names: Container[str]) -> None:
    """Refuse the keys of these entries that YAML would silently drop, or read as null."""
    for key_path in file.repeated:
        if key_path[0] in entry_names:
            raise Refused(
                f"{file.path}: {key_path[-1]!r} is given twice, and the first would be lost: "
                "join them"
            )
    for key_path in file.blank:
        section = key_path[1:-1]
        if key_path[0] in entry_names and section in [("argv",), ("voir", "options")]:
            raise Refused(
                f"{file.path}: {key_path[-1]!r} has no value: give one, or true, or null to drop it"
            )


def _merged(layers: _Layers, path: Path) -> Any:
    """Merge the layers key by key, without milabench's own keys. No `${...}` is filled in."""
    # YAML reads some words as dates, which OmegaConf takes only as objects.
    merged = OmegaConf.create({}, flags={"allow_objects": True})
    inherited_argv = None
    try:
        for layer in layers:
            _refuse_empty_sections(layer, OmegaConf.to_container(merged), path)
            if "argv" in layer:
                # A list and a mapping cannot be merged, so the later one replaces the earlier.
                if type(layer["argv"]) is not type(inherited_argv):
                    merged["argv"] = None
                inherited_argv = layer["argv"]
            ours = {key: value for key, value in layer.items() if key not in _MILABENCHS_OWN_KEYS}
            merged.merge_with(OmegaConf.create(ours, flags={"allow_objects": True}))
    except (OmegaConfBaseException, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise Refused(f"{path}: its entry cannot be put together: {cause}") from None
    return OmegaConf.to_container(merged, resolve=False)


def _refuse_empty_sections(layer: dict[Any, Any], inherited: Any, path: Path) -> None:
    """Refuse a section whose lines are all commented out. milabench cannot merge it either."""
    for key in _SECTIONS:
        if key not in layer or not isinstance(inherited, dict) or not inherited.get(key):
            continue
        if layer[key] is None:
            raise Refused(
                f"{path}: {key!r} is empty, and would drop all that the entry inherits under it: "
                "remove that line, or give it content"
            )
        if isinstance(layer[key], dict):
            _refuse_empty_sections(layer[key], inherited[key], path)


def _explained(error: Any) -> str:
    """Say what one of pydantic's errors means in a workload file, and how to correct it."""
    key_path = [str(key) for key in error["loc"]]
    key = key_path[-1]
    if error["type"] != "extra_forbidden":
        advice = error["msg"].replace("Input should be", "give")
        if error["type"] == "value_error":
            advice = "give a number"
        elif error["type"] in ("model_type", "dict_type"):
            advice = "give a mapping"
        return f"{key} is {error['input']!r}: {advice}"

    section = key_path[-2] if len(key_path) > 1 else "the entry"
    known = _KEYS_BY_SECTION[section]
    if key.startswith("-"):
        advice = "indent it under argv"
    elif key in _KEYS_BY_SECTION["options"]:
        advice = "put it under options, inside voir"
    else:
        close = difflib.get_close_matches(key.lower(), known, n=2) or known
        advice = f"try {', '.join(sorted(close))}"
    return f"{section} has the key {key!r}, which would be ignored: {advice}"
