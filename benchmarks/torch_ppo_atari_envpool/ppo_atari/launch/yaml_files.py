"""Reading a YAML file as milabench does, within limits, and noting what that reading would lose."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ppo_atari.errors import Refused
from ppo_atari.util.reading import opened

MAX_BYTES = 1_000_000
MAX_NESTING = 50
MAX_VALUES = 100_000  # With aliases written out.

KeyPath = tuple[str, ...]


class YamlFile(NamedTuple):
    path: Path
    content: Any
    repeated: list[KeyPath]
    """Keys that a mapping has twice. YAML's readers keep only the last."""
    blank: list[KeyPath]
    """Keys with nothing after them, which read as null."""


def read_yaml(path: Path) -> YamlFile:
    with opened(path, MAX_BYTES) as file:
        text = file.read()
    try:
        _check_size(text)
        content = yaml.safe_load(text)
        keys = list(_keys_below(yaml.compose(text, yaml.SafeLoader), ()))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise Refused(f"{path}{line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise Refused(f"{path} cannot be read as YAML: {str(error).splitlines()[0]}") from None
    counts = Counter(key for key, _ in keys)
    repeated = [key for key, count in counts.items() if count > 1]
    blank = [key for key, node in keys if node.value == "" and node.tag.endswith(":null")]
    return YamlFile(path, content, repeated, blank)


def _keys_below(node: yaml.Node | None, parents: KeyPath) -> Iterator[tuple[KeyPath, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode):
        return
    for key, value in node.value:
        key_path = (*parents, str(key.value))
        yield key_path, value
        yield from _keys_below(value, key_path)


def _check_size(text: bytes) -> None:
    """Count the values before they are built, since a few aliases can stand for billions."""
    values = 0
    values_by_anchor: dict[str | None, int] = {}
    # For each collection that is still open: its anchor, and the count of values before it.
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise ValueError(f"the alias *{event.anchor} is inside itself")
            values += values_by_anchor.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before = unclosed.pop()
            values_by_anchor[anchor] = values - values_before
        values += 1
        if len(unclosed) > MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        if values > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES:,} values")
