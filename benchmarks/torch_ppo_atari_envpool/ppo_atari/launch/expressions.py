"""The placeholders and expressions that milabench allows in `argv`, with its default results.

By default `auto(a, b)` is b and `auto_batch(n)` is n. Nothing is passed to `eval`.
"""

import ast
import operator
import os
import re
from collections.abc import Callable
from typing import Any

from ppo_atari.errors import Refused
from ppo_atari.host.gpus import list_gpus
from ppo_atari.util.validation import validated

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\$?\{([\w.]+)\}")
_EXPRESSION = re.compile(r"(auto|auto_batch|expr)\s*\(")
_FEWEST_WORKERS = 2
_MOST_WORKERS = 16
_LARGEST_POWER = 64

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "auto": lambda _if_enabled, default: default,
    "auto_batch": lambda default: default,
    "expr": lambda value: value,
    "min": min,
    "max": max,
    "int": int,
    "float": float,
    "round": round,
    "abs": abs,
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
    """Return a word of `argv` as milabench would pass it on."""
    filled = _PLACEHOLDER.sub(lambda placeholder: _fill(placeholder, entry_name), word)
    prefix = ""
    value = filled
    if "=" in filled:
        flag, value = filled.split("=", 1)
        prefix = f"{flag}="
    if not _EXPRESSION.match(value):
        return filled
    try:
        expression = ast.parse(value, mode="eval").body
        return f"{prefix}{_evaluate(expression)}"
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        raise Refused(
            f"{word!r} cannot be worked out: give numbers, arithmetic, placeholders such as "
            f"{{cpu_per_gpu}}, and the functions {', '.join(_FUNCTIONS)}"
        ) from None


def _fill(placeholder: re.Match[str], entry_name: str) -> str:
    written = placeholder[0]
    name = placeholder[1]
    if name is None:  # A doubled brace stands for a single one.
        return written[0]
    known = _machine_placeholders() | {"milabench_name": entry_name}
    has_dollar = written.startswith("$")  # It is ${name}, and not {name}.
    if name in known and not has_dollar:
        return str(known[name])
    if has_dollar or name.startswith(("milabench_", "benchmark_")):
        raise Refused(f"only milabench can fill in {written}: write the value out")
    return written  # milabench also leaves an unknown placeholder as it is.


def _machine_placeholders() -> dict[str, object]:
    """Describe the whole host. As in milabench, the affinity and the cgroup are ignored."""
    cpus = os.cpu_count() or 1
    arch, gpus = list_gpus()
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
    validated(value, float)  # It raises for text, and for a number that is far too large.
    return value
