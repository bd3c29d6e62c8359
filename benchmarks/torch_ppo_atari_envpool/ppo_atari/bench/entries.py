"""One entry of a milabench config: its YAML, includes and inheritance, and its expressions."""

import ast
import functools
import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ppo_atari.config.command_line import TRUTH
from ppo_atari.errors import Refused
from ppo_atari.host.gpus import list_gpus
from ppo_atari.util.files import opened
from ppo_atari.util.records import parsed, validated

MAX_BYTES, MAX_NESTING = 1_000_000, 50
MAX_VALUES = 100_000  # With aliases written out.


KeyPath = tuple[str, ...]


class YamlFile(NamedTuple):
    content: Any
    repeated: list[KeyPath]
    """Keys that a mapping has twice. YAML's readers keep only the last."""
    blank: list[KeyPath]
    """Keys with nothing after them, which read as null."""


def read_yaml(path: Path) -> YamlFile:
    with opened(path, MAX_BYTES) as file:
        content = file.read()
    try:
        _check_size(content)
        keys = list(_keys(yaml.compose(content, yaml.SafeLoader), ()))
        repeated = [key for key, count in Counter(key for key, _ in keys).items() if count > 1]
        blank = [key for key, node in keys if node.value == "" and node.tag.endswith(":null")]
        return YamlFile(yaml.safe_load(content), repeated, blank)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise Refused(f"{path}{line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise Refused(f"{path} cannot be read as YAML: {str(error).splitlines()[0]}") from None


def _keys(node: yaml.Node | None, parents: KeyPath) -> Iterator[tuple[KeyPath, yaml.Node]]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield (*parents, str(key.value)), value
        yield from _keys(value, (*parents, str(key.value)))


def _check_size(content: bytes) -> None:
    values = 0
    anchored: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(content):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise ValueError(f"the alias *{event.anchor} is inside itself")
            values += anchored.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            anchored[anchor] = values - before
        values += 1
        if len(unclosed) > MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        if values > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES:,} values")


# One entry of a milabench config, with its includes and what it inherits.


_PARTS_OF_AN_ENTRY = ("argv", "voir", "plan", "env", "options")
_EVERY_ENTRY = "*"


def select_entry(path: Path, select: str | None) -> tuple[str, dict[str, Any]]:
    files = _with_includes(path, seen=set())
    entries = functools.reduce(_merged, (file.content for file in files.values()))
    lineages = {name: _lineage(name, entries, path) for name in entries if name[:1] not in "_*"}
    resolved = {
        name: functools.reduce(_merged, (entries.get(layer, {}) for layer in lineage))
        for name, lineage in lineages.items()
    }
    names = [name for name, entry in resolved.items() if _is_enabled(name, entry, path)]
    chosen = [name for name in names if select in (None, name)]
    if len(chosen) != 1:
        advice = f"--select one of {', '.join(names)}" if names else "add one, as in dev.yaml"
        raise Refused(f"{path} has {len(chosen)} enabled entries to run: {advice}")
    for where, file in files.items():
        _refuse_lost_keys(where, file, ["include", *lineages[chosen[0]]])
    return chosen[0], resolved[chosen[0]]


def _with_includes(path: Path, seen: set[str]) -> dict[Path, YamlFile]:
    """Each file comes after those that it includes."""
    if os.path.realpath(path) in seen or len(seen) > MAX_NESTING:
        raise Refused(f"{path} is included twice, or is one of over {MAX_NESTING} included files")
    seen.add(os.path.realpath(path))
    file = read_yaml(path)
    if not isinstance(file.content, dict):
        raise Refused(f"{path} holds no milabench entry: see dev.yaml for one")
    entries = {str(name): entry for name, entry in file.content.items()}
    includes = entries.pop("include", None) or []
    for name in entries:
        if name in _PARTS_OF_AN_ENTRY or name.startswith("-"):
            raise Refused(f"{path}: {name!r} is outside any entry: indent it as in dev.yaml")
    parsed(entries, dict[str, dict[Any, Any]], path)
    files: dict[Path, YamlFile] = {}
    for included in parsed(
        [includes] if isinstance(includes, str) else includes, list[str], path, "'include'"
    ):
        files |= _with_includes(path.parent / Path(included).expanduser(), seen)
    return files | {path: file._replace(content=entries)}


def _lineage(name: str, entries: dict[str, Any], path: Path) -> list[str]:
    """The entries that make this one, each overriding those before it."""
    line = [name]
    while (parent := entries.get(line[0], {}).get("inherits")) is not None:
        if parent in line or str(parent) not in (*entries, "_defaults"):
            raise Refused(f"{path}: {line[0]} inherits {parent!r}, which is missing or itself")
        line.insert(0, str(parent))
    return [*line, _EVERY_ENTRY]


def _is_enabled(name: str, entry: dict[str, Any], path: Path) -> bool:
    written = entry.get("enabled", True)
    if (enabled := TRUTH.get(str(written).lower())) is None and written is not None:
        raise Refused(f"{path}: {name} has enabled: {written!r}: give true or false")
    return enabled is not False


def _refuse_lost_keys(path: Path, file: YamlFile, tops: Container[str]) -> None:
    for key in file.repeated:
        if key[0] in tops:
            raise Refused(
                f"{path}: {key[-1]!r} is given twice, and the first would be lost: join them"
            )
    for key in file.blank:
        if key[0] in tops and key[1:-1] in (("argv",), ("voir", "options")):
            raise Refused(
                f"{path}: {key[-1]!r} has no value: give one, or true, or null to drop it"
            )


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = [key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict)]
    return under | over | {key: _merged(under[key], over[key]) for key in both}


# The placeholders and expressions that milabench allows in `argv`, with its default results.
#
# By default `auto(a, b)` is b and `auto_batch(n)` is n. Nothing is passed to `eval`.


_PLACEHOLDER = re.compile(r"\{\{|\}\}|\$?\{([\w.]+)\}")
_EXPRESSION = re.compile(r"(auto|auto_batch|expr)\s*\(")
_FEWEST_WORKERS, _MOST_WORKERS = 2, 16
_LARGEST_POWER = 64

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "auto": lambda _if_enabled, default: default,
    "auto_batch": lambda default: default,
    "expr": lambda value: value,
    **{function.__name__: function for function in (min, max, int, float, round, abs)},
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}


def resolve_expressions(word: str, entry_name: str) -> str:
    filled = _PLACEHOLDER.sub(lambda found: _fill(found, entry_name), word)
    flag, attached, value = filled.partition("=") if "=" in filled else ("", "", filled)
    if not _EXPRESSION.match(value):
        return filled
    try:
        return f"{flag}{attached}{_evaluate(ast.parse(value, mode='eval').body)}"
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        raise Refused(
            f"{word!r} cannot be worked out: give numbers, arithmetic, placeholders such as "
            f"{{cpu_per_gpu}}, and the functions {', '.join(_FUNCTIONS)}"
        ) from None


def _fill(found: re.Match[str], entry_name: str) -> str:
    if found[1] is None:
        return found[0][0]
    known = _machine_placeholders() | {"milabench_name": entry_name}
    if found[0][0] == "{" and found[1] in known:
        return str(known[found[1]])
    if found[0][0] == "$" or found[1].startswith(("milabench_", "benchmark_")):
        raise Refused(f"only milabench can fill in {found[0]}: write the value out")
    return found[0]  # As milabench does.


def _machine_placeholders() -> dict[str, object]:
    """Of the whole host, as in milabench: they ignore the affinity and the cgroup."""
    cpus, (arch, gpus) = os.cpu_count() or 1, list_gpus()
    cpus_per_gpu = cpus // max(1, len(gpus))
    return {
        "cpu_count": cpus,
        "gpu_count": len(gpus),
        "cpu_per_gpu": cpus_per_gpu,
        "n_worker": min(max(cpus_per_gpu, _FEWEST_WORKERS), _MOST_WORKERS),
        "arch": arch,
        "device_name": "cuda" if arch == "rocm" else arch,
    }


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(_evaluate, arguments))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_number(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            first, second = _number(left), _number(right)
            if not isinstance(op, ast.Pow) or abs(second) <= _LARGEST_POWER:
                return _OPERATORS[type(op)](first, second)
    raise ValueError(ast.unparse(node))


def _number(node: ast.expr) -> Any:
    value = _evaluate(node)
    validated(value, float)
    return value
