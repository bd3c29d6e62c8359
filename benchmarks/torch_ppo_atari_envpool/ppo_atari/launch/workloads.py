"""A named workload, from its entry in a YAML file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_atari.config import Config, command_line
from ppo_atari.config.config import VoirOptions
from ppo_atari.errors import Refused
from ppo_atari.launch.entries import Entry, read_entry
from ppo_atari.launch.expressions import resolve_expressions
from ppo_atari.util.folders import PACK
from ppo_atari.util.text import is_file_name


@dataclass(frozen=True)
class NamedWorkload:
    name: str
    group: str
    weight: float
    per_gpu: bool
    """Whether each GPU trains a policy of its own. Otherwise they all train one together."""
    machines: int
    argv: list[str]
    voir: VoirOptions
    variables: dict[str, str]

    @property
    def flags(self) -> dict[str, Any]:
        return command_line.read(Config, self.argv) | self.voir.flags()


def find_workload(asked: Path | None, select: str | None) -> NamedWorkload:
    """Read the workload in a file, in one of the pack's configs/ by name, or else in dev.yaml."""
    if asked is None:
        return read_workload(PACK / "dev.yaml", select)
    if asked.suffix or (asked.exists() and not asked.is_dir()):
        return read_workload(asked, select)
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
    variables = {str(variable): _text(variable, value) for variable, value in entry.env.items()}
    for variable, value in variables.items():
        if "${" in value:
            raise Refused(f"only milabench can fill in the ${{...}} of {variable}: write it out")
    return NamedWorkload(
        name=name,
        group=entry.group or name,
        weight=entry.weight,
        per_gpu=method == "per_gpu",
        machines=entry.num_machines,
        argv=argv,
        voir=voir,
        variables=variables,
    )


def _words(argv: Any) -> list[str]:
    """Turn `argv` into words as milabench does: true gives a bare flag, and null drops the flag."""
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
        elif value is True:
            words.append(str(name))
        else:
            words += [str(name), _text(name, value)]
    return words


def _text(name: str, value: Any) -> str:
    if isinstance(value, dict):
        raise Refused(f"{name} holds the mapping {value}: check the indent, or quote a placeholder")
    if isinstance(value, list):
        return ",".join(str(item) for item in value)
    return str(value)
