"""Python's operators as the tensor methods that eager mode would call."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

Function = Callable[..., Any]

_BINARY = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor"
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_MIRRORED |= {prefix + name: f"r{name}" for name in _BINARY.split() for prefix in ("", "i")}
_MIRRORED |= {name: name for name in ("abs", "getitem", "invert", "neg", "pos", "setitem")}


def _method(name: str) -> Function:
    """Where an in-place form is missing, Python falls back on the plain one."""
    return getattr(Tensor, f"__{name}__", None) or getattr(Tensor, f"__{name[1:]}__")


# From an operator to the method of its left operand, and that of its right.
OPERATORS = {
    getattr(operator, f"__{name}__"): (_method(name), _method(mirror))
    for name, mirror in _MIRRORED.items()
}


def _spelled_with(op: Function, method: Function, mirrored: bool) -> Function:
    def spelled(input: Any, other: Any) -> Any:
        return op(other, input) if mirrored else op(input, other)

    spelled.__name__ = method.__name__
    return spelled


# Dynamo cannot trace the operator methods that torch writes in Python, so handlers get these.
TRACEABLE = {
    method: _spelled_with(op, method, method.__name__.startswith("__r"))
    for op, methods in reversed(OPERATORS.items())
    for method in methods
    if hasattr(method, "__code__")
}


def as_method(func: Function, args: tuple[Any, ...]) -> tuple[Function, tuple[Any, ...]]:
    method, mirrored = OPERATORS[func]
    return (method, args) if isinstance(args[0], Tensor) else (mirrored, args[::-1])
