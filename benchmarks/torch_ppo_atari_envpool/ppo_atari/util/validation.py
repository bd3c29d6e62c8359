"""Records are dataclasses. pydantic checks each field's annotation, and ignores other keys."""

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
    """This mark, in an `Annotated` type, gives the numbers that are allowed."""

    low: float
    high: float
    excludes_low: bool = False
    advised_high: float | None = None
    """The limit that messages show, where a later check refuses more with a better reason."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        lower_bound = "gt" if self.excludes_low else "ge"
        return {**handler(source), lower_bound: self.low, "le": self.high}

    def __str__(self) -> str:
        most = self.advised_high or self.high
        high = f"{most:,}" if most < 1e12 else f"{most:.0e}".replace("+", "")
        if self.excludes_low:
            return f"above {self.low:,} and at most {high}"
        return f"from {self.low:,} to {high}"


def stored_as(key: str) -> Any:
    """Return a mark for `Annotated` that stores a field under a key other than its name."""
    return Field(alias=key)


def validated(value: Any, annotation: Any) -> Any:
    """Return the value in its plain type, or raise pydantic's ValidationError (a ValueError)."""
    return _validator(annotation).validate_python(value)


def parsed(value: Any, annotation: type[T], where: object, name: str = "its content") -> T:
    """Return a value from the file `where` as the type that it should be, or refuse the file."""
    try:
        return validated(value, annotation)
    except ValidationError as errors:
        error = errors.errors()[0]
        keys = [repr(key) for key in error["loc"] if isinstance(key, str) and key != "[key]"]
        subject = keys[-1] if keys else name
        if error["type"] == "missing" or error["input"] is None:
            cause = f"{subject} is missing"
        else:
            cause = f"{subject} is not valid ({reprlib.repr(error['input'])})"
        raise Refused(f"{where} is damaged or from another program: {cause}") from None


def refuse_other_keys(content: Mapping[Any, Any], known: Collection[str], place: object) -> None:
    """Refuse an unknown key in a file that people edit. One that starts with `_` is a note."""
    for key in map(str, content):
        if key not in known and not key.startswith("_"):
            close = difflib.get_close_matches(key.lower(), known, n=2) or known
            choices = ", ".join(choice for choice in known if choice in close)
            raise Refused(f"{place} has the key {key!r}, which would be ignored: try {choices}")


def to_json(value: Any) -> Any:
    """Turn records into dicts, paths into text, and numbers that are not finite into None."""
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
    """Return the key under which each field is stored, by the field's name."""
    keys = {}
    for field in dataclasses.fields(record):
        key = field.name
        for mark in getattr(field.type, "__metadata__", ()):
            key = getattr(mark, "alias", key)
        keys[field.name] = key
    return keys


@cache
def _validator(annotation: Any) -> SchemaValidator:
    return SchemaValidator(_with_strict_scalars(TypeAdapter(annotation).core_schema))


def _with_strict_scalars(schema: Any) -> Any:
    """Make the schema's numbers, booleans and strings strict, and leave its records lenient.

    By default pydantic takes `true` or NaN for a number. Its own strict mode is no help, since that
    refuses to make a record from a dict.
    """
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
