"""Noticing what a program has changed in a definition since its module was imported.

Each module of definitions ends by calling `remember_definitions`. That is before any other code
can reach it, so what is remembered is what the module's source says.
"""

import sys
from collections.abc import Iterable
from types import FunctionType
from typing import NamedTuple

from ppo_atari.definitions.source import DEFINING_PACKAGES, Name, read_module

_ABSENT = object()


class _Snapshot(NamedTuple):
    """The attributes that a class, a function or an instance had at import."""

    label: str
    holder: object
    attributes: dict[str, object]


_values: dict[Name, object] = {}
_snapshots: dict[Name, list[_Snapshot]] = {}


def remember_definitions(module: str) -> None:
    """Note a module's source and its objects. A reload then counts as a patch."""
    read_module(module)
    for label, value in vars(sys.modules[module]).items():
        name = Name(module, label)
        if name in _values:
            continue
        _values[name] = value
        if getattr(value, "__module__", None) == module:
            _snapshots[name] = _take_snapshots(label, value)


def as_imported(name: Name) -> object:
    """Return the object that had this name when its module was imported."""
    return _values.get(name)


def find_patches(names: Iterable[Name]) -> list[str]:
    """Return those of these names, and of their attributes, that now mean another object."""
    patches = set()
    for name in names:
        present = vars(sys.modules[name.module]).get(name.name, _ABSENT)
        if present is not _values.get(name, _ABSENT):
            patches.add(name.name)
        for snapshot in _snapshots.get(name, ()):
            patches.update(_changed_attributes(snapshot))
    return sorted(patches)


def _take_snapshots(label: str, holder: object) -> list[_Snapshot]:
    """A class's methods get snapshots too, and so does an instance such as `Ppo.optimiser`."""
    attributes = _attributes_of(holder)
    snapshots = [_Snapshot(label, holder, attributes)]
    for name, value in attributes.items():
        is_our_instance = type(value).__module__.startswith(DEFINING_PACKAGES)
        if isinstance(value, FunctionType) or is_our_instance:
            snapshots.append(_Snapshot(f"{label}.{name}", value, _attributes_of(value)))
    return snapshots


def _attributes_of(holder: object) -> dict[str, object]:
    if isinstance(holder, FunctionType):
        return {"__code__": holder.__code__, "__defaults__": holder.__defaults__}
    attributes = {}
    for name, value in getattr(holder, "__dict__", {}).items():
        # Python caches things on a class, such as `__slotnames__` when an instance is copied.
        if callable(value) or not name.startswith("__"):
            attributes[name] = value
    return attributes


def _changed_attributes(snapshot: _Snapshot) -> list[str]:
    before = snapshot.attributes
    present = _attributes_of(snapshot.holder)
    changed = []
    for name in before.keys() | present.keys():
        if present.get(name, _ABSENT) is not before.get(name, _ABSENT):
            changed.append(f"{snapshot.label}.{name}")
    return changed
