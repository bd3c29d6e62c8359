"""The source of a definition, with that of every helper and constant that it uses.

Our files are parsed, and never run. Comments, docstrings, type annotations and layout are left out,
so only a change to the code itself changes a digest.
"""

import ast
import hashlib
import inspect
import pprint
import re
import sys
import textwrap
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

DEFINING_PACKAGES = ("ppo_atari.algorithms.", "ppo_atari.networks.")
_IMPORT_ROOT = Path(__file__).parents[2]


class Name(NamedTuple):
    """A global name of a module."""

    module: str
    name: str


@dataclass
class ModuleSource:
    """The top-level statements of one file."""

    bindings: dict[str, list[ast.stmt]] = field(default_factory=dict)
    """The statements that define, assign or import each name."""
    other_statements: list[ast.stmt] = field(default_factory=list)
    """These could change anything, so they are part of every definition in the file."""


class Source(NamedTuple):
    digest: str
    names: frozenset[Name]
    """Every global name that the code could read."""


def find_source(roots: Iterable[Name], left_out: Collection[Name]) -> Source:
    """Follow these names to all that they use, but not into the names that are left out."""
    outlines: dict[Name, str] = {}
    visited: set[Name] = set()
    waiting = list(roots)
    while waiting:
        name = waiting.pop()
        if name in visited or name in left_out:
            continue
        visited.add(name)
        module = read_module(name.module)
        if name.name not in module.bindings:  # It is a local variable, or a builtin.
            continue
        statements = module.bindings[name.name] + module.other_statements
        outlines[name] = _outline(statements)
        for statement in statements:
            waiting += _names_used_by(statement, name.module)
    text = repr(sorted(outlines.items()))
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    return Source(digest, frozenset(visited))


def digest_of_class(own: type) -> str:
    """Return a digest of the methods and the settings of a caller's class, and of its bases.

    It goes by each method, since a notebook keeps the source of functions, and not of classes.
    """
    members = []
    for base in own.__mro__:
        if base.__module__.partition(".")[0] not in ("ppo_atari", *sys.stdlib_module_names):
            members += sorted(vars(base).items())
    return digest_of_members(members)


def digest_of_members(members: Iterable[tuple[str, Any]]) -> str:
    """Return a digest of these functions, properties and settings, with their names."""
    outlines = []
    for name, member in members:
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, cached_property):
            member = member.func
        if inspect.isroutine(member):
            outlines.append((name, _outline_of_function(inspect.unwrap(member))))
        elif not name.startswith(("__", "_abc_")):
            outlines.append((name, _outline_of_setting(member)))
    return hashlib.sha256(repr(outlines).encode()).hexdigest()[:12]


def _outline_of_function(function: Any, callers: tuple[object, ...] = ()) -> str:
    """Describe a function, with the functions and the numbers of its own file that it uses."""
    code = getattr(function, "__code__", None)
    if code is None or function in callers:
        return ""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        _remove_documentation(tree)
        outlines = [_outline(tree)]
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        names.difference_update(code.co_varnames, code.co_cellvars, code.co_freevars)
    except (OSError, SyntaxError):  # It was typed at a prompt, or made by `exec`.
        outlines = [repr([code.co_code, code.co_names, *map(_outline_of_setting, code.co_consts)])]
        names = set(code.co_names)

    for name in sorted(names):
        used = function.__globals__.get(name)
        if isinstance(used, int | float):
            outlines.append(f"{name}={used}")
        elif inspect.isfunction(used) and used.__globals__ is function.__globals__:
            outlines.append(_outline_of_function(used, (*callers, function)))
    return " ".join(outlines)


def _outline_of_setting(value: object) -> str:
    """Describe a number, or an object such as an optimiser, without any address in memory."""
    is_ours = type(value).__module__.startswith(DEFINING_PACKAGES)
    # Each process has its own order of a set. pprint sorts one that does not fit on a line.
    text = pprint.pformat(vars(value) if is_ours else value, width=1)
    return re.sub(r" at 0x[^>]*", "", f"{type(value).__name__} {text}")


@cache
def read_module(module: str) -> ModuleSource:
    """Parse a module of this package. Later changes to its file are not seen."""
    source = ModuleSource()
    path = _IMPORT_ROOT.joinpath(*module.split(".")).with_suffix(".py")
    if not path.is_file():
        return source
    tree = ast.parse(path.read_bytes(), path)
    _remove_documentation(tree)
    for statement in tree.body:
        bindings = _bindings_of(statement)
        if not bindings:
            source.other_statements.append(statement)
        for name, binding in bindings.items():
            source.bindings.setdefault(name, []).append(binding)
    return source


def _remove_documentation(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        for annotation in ("annotation", "returns"):
            if hasattr(node, annotation):
                setattr(node, annotation, None)
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _bindings_of(statement: ast.stmt) -> dict[str, ast.stmt]:
    """Return the names that a statement binds. Each imported name gets an import to itself."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name: statement}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name: statement}
        case ast.Assign(targets=[ast.Tuple(elts=targets)]):
            names = [target.id for target in targets if isinstance(target, ast.Name)]
            if len(names) == len(targets):
                return dict.fromkeys(names, statement)
        case ast.Import(names=aliases):
            return {_bound_by(alias): ast.Import([alias]) for alias in aliases}
        case ast.ImportFrom(module=module, names=aliases, level=level) if aliases[0].name != "*":
            return {_bound_by(alias): ast.ImportFrom(module, [alias], level) for alias in aliases}
    return {}


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _names_used_by(statement: ast.stmt, module: str) -> list[Name]:
    if isinstance(statement, ast.ImportFrom):
        origin = statement.module or ""
        if origin.startswith(DEFINING_PACKAGES):
            return [Name(origin, statement.names[0].name)]
    return [Name(module, node.id) for node in ast.walk(statement) if isinstance(node, ast.Name)]


def _outline(node: object) -> str:
    """Write a syntax tree as text. Unlike `ast.dump`'s, it is the same in every Python version.

    New versions add fields, which are empty in code that does not use them.
    """
    if isinstance(node, list):
        return f"[{', '.join(map(_outline, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = []
    for name, value in ast.iter_fields(node):
        if value is not None and value != []:
            fields.append(f"{name}={_outline(value)}")
    return f"{type(node).__name__}({', '.join(fields)})"
