"""The base of every command's options: a dataclass whose annotations say what is allowed."""

import dataclasses
import numbers
import os
import types
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from .errors import Refused


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    excludes_low: bool = False

    def admits(self, value: float) -> bool:
        return self.low <= value <= self.high and not (self.excludes_low and value == self.low)

    def __str__(self) -> str:
        if self.excludes_low:
            return f"above {self.low:,} and at most {self.high:,}"
        return f"from {self.low:,} to {self.high:,}"


_ANY_COUNT = Range(1, 10**15)
Count = Annotated[int, _ANY_COUNT]
Fraction = Annotated[float, Range(0, 1)]
Positive = Annotated[float, Range(0, 10**9, excludes_low=True)]
NonNegative = Annotated[float, Range(0, 10**9)]
Seed = Annotated[int, Range(0, 2**31 - 1)]


@dataclass(frozen=True)
class Option:
    """One field of an options class, as its annotation describes it."""

    name: str
    kind: type
    choices: tuple[str, ...] = ()
    range: Range | None = None
    optional: bool = False
    repeated: bool = False
    positional: bool = False

    @property
    def label(self) -> str:
        return self.name.upper() if self.positional else flag(self.name)

    def refusal(self, shown: str) -> Refused:
        if self.choices:
            wanted = "one of " + ", ".join(self.choices)
        elif self.range == _ANY_COUNT:
            wanted = "a whole number from 1 to 1e15"
        elif self.range:
            wanted = f"a {'whole ' if self.kind is int else ''}number {self.range}"
        else:
            wanted = {bool: "True or False", Path: "a path"}.get(self.kind, "some text")
        return Refused(f"{self.label} {shown}: give {wanted}")

    def checked(self, value: Any) -> Any:
        """The value in its plain type, or a refusal."""
        if value is None and self.optional:
            return None
        if self.repeated:
            return tuple(self.checked_one(one) for one in value)
        return self.checked_one(value)

    def checked_one(self, value: Any) -> Any:
        if self.range:
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if is_number and self.range.admits(value) and (self.kind is float or value % 1 == 0):
                return self.kind(value)
        elif self.kind is Path:
            if isinstance(value, str | os.PathLike) and value and "\0" not in str(value):
                # Unlike Path.expanduser, this leaves an unknown ~name alone.
                return Path(os.path.expanduser(value))  # noqa: PTH111
        elif isinstance(value, self.kind) and value != "" and value in (self.choices or [value]):
            return value
        raise self.refusal(repr(value) if isinstance(value, str) else str(value))


@dataclass(frozen=True)
class Options:
    """Checks every field when it is built, so that the command line and the API refuse alike."""

    def __post_init__(self) -> None:
        for name, option in describe(type(self)).items():
            object.__setattr__(self, name, option.checked(getattr(self, name)))

    def as_json(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        return {name: str(v) if isinstance(v, Path) else v for name, v in values.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def describe(options: type) -> dict[str, Option]:
    hints = typing.get_type_hints(options, include_extras=True)
    return {name: _unwrap(Option(name, object), hint) for name, hint in hints.items()}


def _unwrap(option: Option, hint: Any) -> Option:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _unwrap(dataclasses.replace(option, optional=True), arguments[0])
    if origin is tuple:
        return _unwrap(dataclasses.replace(option, repeated=True), arguments[0])
    if origin is Literal:
        return dataclasses.replace(option, kind=str, choices=arguments)
    if origin is Annotated and isinstance(arguments[1], Range):
        return _unwrap(dataclasses.replace(option, range=arguments[1]), arguments[0])
    if hint == tyro.conf.Positional[Path]:
        return _unwrap(dataclasses.replace(option, positional=True), arguments[0])
    return dataclasses.replace(option, kind=hint)
