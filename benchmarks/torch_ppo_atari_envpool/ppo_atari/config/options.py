"""The base of every command's options: a dataclass whose annotations say what is allowed."""

import dataclasses
import errno
import os
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ValidationError
from tyro.conf import Positional

from ppo_atari.errors import Refused
from ppo_atari.util.folders import refuse_a_url
from ppo_atari.util.validation import Range, parsed, to_json, validated

MAX_ENVS = 65_536

Count = Annotated[int, Range(1, 10**15)]
# Far too many envs are refused by the memory check, which gives the sizes.
EnvCount = Annotated[int, Range(1, 10**15, advised_high=MAX_ENVS)]
CpuCount = Annotated[int, Range(1, 4096)]
EpisodeSteps = Annotated[int, Range(1, 2**31 - 1)]
Fraction = Annotated[float, Range(0, 1)]
Positive = Annotated[float, Range(0, 10**9, excludes_low=True)]
NonNegative = Annotated[float, Range(0, 10**9)]
Seed = Annotated[int, Range(0, 2**31 - 1)]

(_, _POSITIONAL) = typing.get_args(Positional[Path])


@dataclass(frozen=True)
class Option:
    """One field of an options class, with what the command line must know of its annotation."""

    name: str
    annotation: Any
    type: Any = str
    """The type of its value, or of each value if it takes several."""
    optional: bool = False
    several: bool = False
    choices: tuple[str, ...] = ()
    marks: tuple[object, ...] = ()
    """The metadata of its `Annotated` types, such as its range and its role."""

    @classmethod
    @cache
    def of(cls, name: str, annotation: Any) -> Self:
        """Unwrap an annotation such as `Annotated[int, Range(1, 8)] | None`, layer by layer."""
        option = cls(name, annotation)
        inner = annotation
        while typing.get_origin(inner):
            wrapper = typing.get_origin(inner)
            arguments = typing.get_args(inner)
            if wrapper is Literal:
                return replace(option, choices=arguments)
            if wrapper is Annotated:
                option = replace(option, marks=option.marks + arguments[1:])
            elif wrapper in (typing.Union, types.UnionType):
                option = replace(option, optional=True)
            elif wrapper is tuple:
                option = replace(option, several=True)
            inner = arguments[0]
        return replace(option, type=inner)

    @property
    def positional(self) -> bool:
        return _POSITIONAL in self.marks

    @property
    def label(self) -> str:
        return self.name.upper() if self.positional else flag(self.name)

    @property
    def wanted(self) -> str:
        """Describe the values that are allowed, for a refusal."""
        if self.choices:
            return "one of " + ", ".join(self.choices)
        if self.type in (int, float):
            kind = "a whole number" if self.type is int else "a number"
            ranges = [str(mark) for mark in self.marks if isinstance(mark, Range)]
            return " ".join([kind, *ranges])
        if self.type is bool:
            return "True or False"
        if self.type is Path:
            return "a path"
        return "some text"

    def checked(self, value: Any) -> Any:
        """Return the value in its plain type, or refuse it."""
        items = value if isinstance(value, list | tuple) else [value]
        for item in items:
            if isinstance(item, str | Path) and (item == "" or "\0" in str(item)):
                raise self.refusal(repr(item))
        try:
            plain = validated(value, self.annotation)
        except ValidationError as errors:
            wrong = errors.errors()[0]["input"]
            raise self.refusal(repr(wrong) if isinstance(wrong, str) else str(wrong)) from None
        if self.type is Path and plain is not None:
            if self.several:
                return tuple(_expanded(path, self.label) for path in plain)
            return _expanded(plain, self.label)
        return plain

    def refusal(self, shown: str) -> Refused:
        return Refused(f"{self.label} {shown}: give {self.wanted}")


def _expanded(path: Path, label: str) -> Path:
    """Expand a leading ~, and refuse a URL, and a path that is too long or is a loop of links."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111  (It leaves an unknown ~name alone.)
    refuse_a_url(path, label)
    try:
        path.stat()
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise Refused(f"{path} cannot be used: {error.strerror}") from None
    return path


@dataclass(frozen=True)
class Options:
    """Every field is checked on construction, so the command line and the API refuse alike."""

    def __post_init__(self) -> None:
        for name, option in describe(type(self)).items():
            object.__setattr__(self, name, option.checked(getattr(self, name)))

    @classmethod
    def declaration(cls) -> type["Options"]:
        """Return the class that gives each field's type, range, default and help."""
        return cls

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], where: object) -> Self:
        """Read options from the file `where`. A missing one takes its default."""
        values = {}
        for name, option in describe(cls).items():
            if name not in stored:
                continue
            if stored[name] is None and not option.optional:  # Its algorithm lacks this flag.
                continue
            values[name] = parsed(stored[name], option.annotation, where, repr(name))
        try:
            return cls(**values)
        except Refused as refusal:
            raise Refused(f"{where} is damaged: {refusal}") from None

    def as_json(self) -> dict[str, Any]:
        return dict(to_json(self))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def describe(options: type[Options]) -> dict[str, Option]:
    """Return the description of each field of an options class, by name."""
    fields: Any = dataclasses.fields(options.declaration())
    return {field.name: Option.of(field.name, field.type) for field in fields}


def as_typed(name: str, value: object) -> str:
    """Return a flag and its value as a user would type them."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)} {value}"
