"""Records are dataclasses. pydantic holds a value to its annotation, and ignores other keys."""

import dataclasses
import difflib
import math
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field, GetCoreSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, core_schema

from ppo_atari.errors import Refused

T = TypeVar("T")

_LARGEST = 1e100  # Leaves room to square and to add.


@dataclass(frozen=True)
class Range:
    """In `Annotated`: the numbers that are allowed."""

    low: float
    high: float
    excludes_low: bool = False
    advised_high: float | None = None
    """The real limit, where a later check refuses more with a better reason."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return {**handler(source), "gt" if self.excludes_low else "ge": self.low, "le": self.high}

    def __str__(self) -> str:
        most = self.advised_high or self.high
        high = f"{most:,}" if most < 1e12 else f"{most:.0e}".replace("+", "")
        if self.excludes_low:
            return f"above {self.low:,} and at most {high}"
        return f"from {self.low:,} to {high}"


def stored_as(key: str) -> Any:
    """In `Annotated`: the key under which a field is stored, if that is not its name."""
    return Field(alias=key)


def validated(value: Any, annotation: Any) -> Any:
    """The value in its plain type. Raises pydantic's ValidationError, which is a ValueError."""
    return _validator(annotation).validate_python(value)


def parsed(value: Any, annotation: type[T], where: object, name: str = "its content") -> T:
    """A value from the file `where`, as the record or other type that it should be."""
    try:
        return validated(value, annotation)
    except ValidationError as errors:
        error = errors.errors()[0]
        keys = [repr(key) for key in error["loc"] if isinstance(key, str) and key != "[key]"]
        is_missing = error["type"] == "missing" or error["input"] is None
        found = "missing" if is_missing else f"not valid ({reprlib.repr(error['input'])})"
        cause = f"{keys[-1] if keys else name} is {found}"
        raise Refused(f"{where} is damaged or from another program: {cause}") from None


def refuse_other_keys(content: Mapping[Any, Any], known: Collection[str], place: object) -> None:
    """For files that people edit. A key that starts with an underscore is a note."""
    for key in map(str, content):
        if key not in known and not key.startswith("_"):
            close = difflib.get_close_matches(key.lower(), known, n=2) or known
            choices = ", ".join(one for one in known if one in close)
            raise Refused(f"{place} has the key {key!r}, which would be ignored: try {choices}")


def to_json(value: Any) -> Any:
    """Records as dicts, and paths as text. A number that is not finite becomes None."""
    if dataclasses.is_dataclass(value):
        record: type = type(value)
        return {key: to_json(getattr(value, name)) for name, key in keys_of(record).items()}
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


@cache
def keys_of(record: Any) -> dict[str, str]:
    """By field, the key under which it is stored."""
    keys = {one.name: one.name for one in dataclasses.fields(record)}
    for one in dataclasses.fields(record):
        for mark in getattr(one.type, "__metadata__", ()):
            keys[one.name] = getattr(mark, "alias", keys[one.name])
    return keys


@cache
def _validator(annotation: Any) -> SchemaValidator:
    return SchemaValidator(_with_strict_scalars(TypeAdapter(annotation).core_schema))


def _with_strict_scalars(schema: Any) -> Any:
    """pydantic would take `true` or NaN for a number, and its strict mode takes no dict at all."""
    match schema:
        case {"type": "int" | "float" as kind}:
            bounds = {"ge": -_LARGEST, "le": _LARGEST} | schema
            number = bounds | {"type": "float", "strict": True, "allow_inf_nan": False}
            whole = core_schema.chain_schema([number, core_schema.int_schema()])
            return whole if kind == "int" else number
        case {"type": "bool" | "str"}:
            return schema | {"strict": True}
        case dict():
            return {key: _with_strict_scalars(part) for key, part in schema.items()}
        case list():
            return [_with_strict_scalars(part) for part in schema]
    return schema
