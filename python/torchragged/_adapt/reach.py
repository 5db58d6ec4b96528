"""The modules that a call can reach, and the places where their code may keep something."""

import contextlib
import functools
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchragged import _compat
from torchragged._splitting import Call

BOOKKEEPING = {*vars(Module()), _compat.CALL_OVERRIDE} - {"training"}
_INERT = {int, float, bool, str, type(None)}
_CONTAINERS = (dict, list, set, deque)
_DEPTH = 3
_LONGEST = 4096  # A longer container is data, and too slow to copy on every call.


class Reach:
    """A place is a dict, a list, a set, a deque or the cell of a closure."""

    def __init__(self, fn: Callable[..., Any], call: Call) -> None:
        self.names: dict[Module, str] = {}
        self.places: dict[int, Any] = {}
        self.owners: dict[int, list[Module | None]] = {}  # Not where only hooks or arguments lead.
        self.internal: set[int] = set()  # The places that are a module's own tables.
        self.attributes: set[int] = set()  # Of those, each module's `__dict__`.
        self.generators: list[torch.Generator] = []
        self.backward_hooks = 0
        self._loose: list[Tensor] = []
        self._followed: set[tuple[int, bool]] = set()
        self._visit(fn, "", None, False, _DEPTH + 1)
        for argument in (*call[0], *call[1].values()):
            if not isinstance(argument, Tensor):
                self._visit(argument, type(argument).__name__, None, True, _DEPTH)

    def buffers(self) -> list[Tensor]:
        own = [buffer for module in self.names for _, buffer in module._buffers.items()]
        return [tensor for tensor in own if tensor is not None]

    @functools.cached_property
    def storages(self) -> set[int]:
        weights = [weight for module in self.names for _, weight in module._parameters.items()]
        tensors = weights + self.buffers() + self._loose
        return {storage_of(tensor) for tensor in tensors if tensor is not None}

    def _add(self, place: Any, owner: Module | None, common: bool) -> None:
        self.places[id(place)] = place
        if not common:
            self.owners.setdefault(id(place), []).append(owner)

    def _add_module(self, module: Module, name: str) -> None:
        self.names[module] = name
        state, prefix = vars(module), f"{name}." if name else ""
        hooks = _compat.hook_tables(module)
        self.attributes.add(id(state))
        self.backward_hooks += len(hooks[2]) + len(hooks[3])
        for table in (state, module._buffers, *hooks[:2]):
            if isinstance(table, dict):  # A ScriptModule keeps its buffers in C++.
                self._add(table, module, False)
                self.internal.add(id(table))
        for key, child in module._modules.items():
            if child is not None and child not in self.names:
                self._add_module(child, prefix + key)
        for key in state.keys() - BOOKKEEPING:
            if type(state[key]) not in _INERT:
                self._visit(state[key], prefix + key, module, False, _DEPTH)
        for table in hooks:
            for hook in table.values():
                self._visit(hook, prefix + "hook", module, True, _DEPTH + 1)
        if not type(module).__module__.startswith("torch."):
            self._visit(getattr(type(module), "forward", None), name, module, False, 2)

    def _visit(self, value: Any, name: str, owner: Module | None, common: bool, depth: int) -> None:
        if type(value) in _INERT or isinstance(value, (type, types.ModuleType)):
            return
        if isinstance(value, Module):
            if value not in self.names:
                self._add_module(value, name)
        elif isinstance(value, Tensor):
            self._loose.append(value)
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
        elif depth > 0 and not (isinstance(value, (*_CONTAINERS, tuple)) and len(value) > _LONGEST):
            if isinstance(value, (*_CONTAINERS, types.CellType)):
                self._add(value, owner, common)
            if (id(value), common) not in self._followed:
                self._followed.add((id(value), common))
                for key, part, step in _parts(value):
                    if type(part) not in _INERT:
                        own = f"{name}.{key}" if name and key else name or key
                        self._visit(part, own, owner, common, depth - step)


def _parts(value: Any) -> Iterator[tuple[str, Any, int]]:
    """What a value refers to, each with its name and with how much further away it is."""
    if isinstance(value, dict):
        yield from [(key if type(key) is str else "", part, 1) for key, part in value.items()]
    elif isinstance(value, (*_CONTAINERS, tuple)):
        yield from [(str(place), part, 1) for place, part in enumerate(value)]
    elif isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # It is empty.
            yield "", value.cell_contents, 0
    elif isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            yield name, cell, 1
        if not (value.__module__ or "").startswith(("torch.", "torchragged.")):
            for name in _names_in(value.__code__):
                yield name, value.__globals__.get(name), 1
        yield from [("", default, 1) for default in value.__defaults__ or ()]
    elif isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        yield "", value.__self__, 0
        yield "", getattr(value, "__func__", None), 0
    elif isinstance(value, functools.partial):
        yield from [("", part, 0) for part in (value.func, *value.args, *value.keywords.values())]
    elif not type(value).__module__.startswith(("torchragged.", "logging", "threading", "queue")):
        yield "", getattr(value, "__dict__", None), 0


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = [_names_in(own) for own in code.co_consts if isinstance(own, types.CodeType)]
    return tuple(dict.fromkeys(sum(inner, code.co_names)))


def storage_of(tensor: Tensor) -> int:
    """Equal for tensors that share memory."""
    with _compat.as_packed():
        return id(tensor.untyped_storage() if tensor.layout == torch.strided else tensor)
