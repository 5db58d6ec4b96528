"""The facts that a trace relied on, in a form that can be checked before each call."""

import copy
import gc
from collections.abc import Iterable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from torchragged import _compat

CODE = (type, ModuleType, FunctionType, BuiltinFunctionType)
MISSING = object()


def _same(now: Any, then: Any) -> bool:
    if type(then) in (bool, int, float, str):
        return type(now) is type(then) and (now == then or (now != now and then != then))
    if type(then) is tuple:
        return type(now) is tuple and _all_same(now, then)
    return now is then


def _all_same(now: Any, then: Any) -> bool:
    if len(now) != len(then):
        return False
    return all([_same(item, then[index]) for index, item in enumerate(now)])  # noqa: C419


class Guard:
    """An attribute has the value that it had."""

    def __init__(self, owner: Any, name: str, value: Any = None) -> None:
        self.owner, self.name, self.value = owner, name, value

    def holds(self) -> bool:
        return _same(getattr(self.owner, self.name, MISSING), self.value)

    def for_copy(self, memo: dict[int, Any]) -> "Guard":
        """The same fact about what `deepcopy` has made, where it has copied anything."""
        twin = copy.copy(self)
        twin.owner, twin.value = (memo.get(id(held), held) for held in (self.owner, self.value))
        return twin


class Global(Guard):
    def holds(self) -> bool:
        return _same(self.owner.get(self.name, MISSING), self.value)


class HoldsTensor(Guard):
    """Which tensor it is does not matter, as the graph looks it up on each call."""

    def holds(self) -> bool:
        return isinstance(getattr(self.owner, self.name, None), Tensor)


class Method(Guard):
    def holds(self) -> bool:
        return getattr(getattr(self.owner, self.name, None), "__func__", None) is self.value


class Hookless(Guard):
    def holds(self) -> bool:
        return not _compat.has_hooks(self.owner)


class Contents(Guard):
    """A list, dict or set holds what it held, or a module the members that it had."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner, "contents")
        self.value = self._items()

    def _items(self) -> list[Any]:
        if isinstance(self.owner, nn.Module):
            return [item for table in _compat.tables(self.owner) for item in table.items()]
        return list(self.owner.items() if isinstance(self.owner, dict) else self.owner)

    def holds(self) -> bool:
        return _all_same(self._items(), self.value)

    def for_copy(self, memo: dict[int, Any]) -> Guard:
        return Contents(memo.get(id(self.owner), self.owner))


class Guards:
    def __init__(self, guards: Iterable[Guard]) -> None:
        self.all = list(guards)
        # Dynamo cannot read a closure's cell, and has no need to see that no code was patched.
        self.compiled = [
            guard
            for guard in self.all
            if not isinstance(guard.owner, CellType)
            and not isinstance(guard, Method)
            and (isinstance(guard.owner, nn.Module) or not isinstance(guard.value, CODE))
        ]

    def hold(self) -> bool:
        for guard in self.compiled if torch.compiler.is_compiling() else self.all:
            if not guard.holds():
                return False
        return True


def reachable(start: Any, *, through_functions: bool = True) -> dict[int, Any]:
    """By id, what code can get to from an object without the help of a global or a class."""
    found: dict[int, Any] = {}
    pending = [start]
    while pending:
        value = pending.pop()
        if id(value) in found or isinstance(value, (type, ModuleType, Guard, str, int, float)):
            continue
        found[id(value)] = value
        if isinstance(value, FunctionType):
            if through_functions:
                pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif isinstance(value, MethodType):
            pending += [value.__self__, value.__func__]
        elif not (type(value) is dict and "__builtins__" in value):
            pending += gc.get_referents(value)
    return found
