"""The Python that a trace may run: reading state, and pure work on plain values.

Whatever is not allowed here raises `Unproven`. State is never written, and each read of it leaves
a guard. Values that exist only when the model runs are `Symbol`s, which answer no question.
"""

import enum
import functools
import inspect
import itertools
import math
import numbers
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NoReturn

import torch
from torch import fx, nn

from torchragged.nn import _bytecode
from torchragged.nn._bytecode import Unproven
from torchragged.nn._guards import CODE, MISSING, Contents, Global, Guard, Method

LITERALS: tuple[type, ...] = (type(None), type(...), bool, int, float, complex, str)
LITERALS += (torch.dtype, torch.device, torch.memory_format, torch.layout)
MUTABLE = (list, dict, OrderedDict, set)
_VIEWS = tuple(
    type(getattr(kind(), view)())
    for kind in (dict, OrderedDict)
    for view in ("keys", "values", "items")
)
_COLLECTIONS = (*MUTABLE, *_VIEWS, tuple, torch.Size, frozenset)
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
IN_PLACE = {getattr(operator, f"__i{n}__"): getattr(operator, f"__{n}__") for n in _ARITHMETIC}
# These give the same result whenever they run, on numbers now or on symbols later.
OPERATORS = {*IN_PLACE.values(), abs, format, operator.getitem}
OPERATORS |= {getattr(operator, name) for name in "neg pos invert lt le eq ne gt ge".split()}
OPERATORS |= {value for value in vars(math).values() if isinstance(value, BuiltinFunctionType)}
_PURE = {len, int, float, str, range, slice, round, pow, divmod, operator.contains, operator.index}
_COLLECTORS = {list, tuple, dict, OrderedDict, sorted, min, max}
_PURE |= OPERATORS | _COLLECTORS
_READERS = set("get keys values items copy index count".split())
_WRITERS = set("append extend insert pop reverse update setdefault".split())
_FIXED_PACKAGES = ("torch", "math", "operator", "builtins")


class Symbol:
    """The result of a node. It is `certain` if torch made it, so that it cannot be None."""

    def __init__(self, node: fx.Node, certain: bool) -> None:
        self.node, self.certain = node, certain

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unproven("forward looks at a value that depends on its input")

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = _refuse


class _Iterator:
    """One that the trace made. Any other is state, which advancing it would change."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        return next(self.source)


def is_named_tuple(kind: Any) -> bool:
    return type(kind) is type and kind.__bases__ == (tuple,) and "_fields" in vars(kind)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) and type(value).__module__ in ("builtins", "numpy")


def _parts(value: Any) -> list[Any] | None:
    if type(value) is slice:
        return [value.start, value.stop, value.step]
    if type(value) not in _COLLECTIONS and not is_named_tuple(type(value)):
        return None
    return [*value, *value.values()] if isinstance(value, dict) else list(value)


def _is_fixed(scope: dict[str, Any]) -> bool:
    return str(scope.get("__name__")).partition(".")[0] in _FIXED_PACKAGES


class Python:
    """The host for `_bytecode.run`. A subclass says what tensors and modules do."""

    def __init__(self) -> None:
        self.guards: dict[tuple[type, int, str], Guard] = {}
        # These keep their objects alive, so that no id is used twice.
        self.state: dict[int, Any] = {}  # Containers that were there before the trace.
        self.cells: dict[int, CellType] = {}  # Those that the trace made.
        self.exposed: dict[int, Any] = {}  # What untraced code that has run could have changed.
        self.private: dict[int, Any] = {}  # What no global or class leads to.
        self.ran_untraced = False
        self.handlers = 0  # How many of the running functions have a `try`.

    def guard(self, guard: Guard) -> None:
        """Guards run before the graph, so the graph itself must be unable to break one."""
        shared = id(guard.owner) not in self.private and not isinstance(guard.value, CODE)
        if id(guard.owner) in self.exposed or (shared and self.ran_untraced):
            raise Unproven(f"untraced code may have changed {guard.name}")
        self.guards.setdefault((type(guard), id(guard.owner), guard.name), guard)

    def admit(self, value: Any) -> Any:
        """Marks the containers in a value as state."""
        if type(value) in _VIEWS:
            raise Unproven("a stored view of a dict")
        if type(value) in (BuiltinFunctionType, MethodType):
            self.admit(value.__self__)
        if type(value) in MUTABLE:
            if id(value) in self.state:
                return value
            self.state[id(value)] = value
        for part in _parts(value) or ():
            self.admit(part)
        return value

    def opened(self, value: Any) -> list[Any] | None:
        """The items of a built-in container, for code that is about to depend on them."""
        if id(value) in self.state:
            self.guard(Contents(value))
        elif type(value) in MUTABLE and id(value) in self.exposed:
            raise Unproven("untraced code may have changed a container")
        elif type(value) in _VIEWS and self.ran_untraced:
            raise Unproven("untraced code may have changed a dict")
        return _parts(value)

    def plain(self, value: Any) -> Any:
        """Passes a value on which built-in operations run no code of the model's."""
        parts = self.opened(value)
        for part in parts or ():
            self.plain(part)
        inert = type(value) in (*LITERALS, *CODE, range, Symbol) or is_number(value)
        if parts is None and not inert and not isinstance(value, enum.Enum):
            raise Unproven(f"forward computes with a {type(value).__name__}")
        return value

    def _writable(self, value: Any) -> Any:
        if type(value) not in MUTABLE or id(value) in self.state:
            raise Unproven("forward changes something that outlives it")
        self.opened(value)
        return value

    def new_cell(self, *contents: Any) -> CellType:
        cell = CellType(*contents)
        self.cells[id(cell)] = cell
        return cell

    def read_cell(self, cell: CellType) -> Any:
        if id(cell) in self.cells:
            return cell.cell_contents
        self.guard(Guard(cell, "cell_contents", cell.cell_contents))
        return self.admit(cell.cell_contents)

    def write_cell(self, cell: CellType, value: Any) -> None:
        if id(cell) not in self.cells:
            raise Unproven("forward assigns to a variable that outlives it")
        cell.cell_contents = value

    def read_global(self, function: Any, name: str) -> Any:
        if name not in function.__globals__:
            return function.__builtins__[name]
        return self._read_scope(function.__globals__, name)

    def _read_scope(self, scope: dict[str, Any], name: str) -> Any:
        value = scope[name]
        if not _is_fixed(scope):
            self.guard(Global(scope, name, value))
        elif type(value) is bool:
            raise Unproven(f"{name} is one of torch's modes")
        return self.admit(value)

    def read(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if isinstance(owner, ModuleType):
            return self._read_scope(vars(owner), name)
        if kind is super:
            order = type(owner.__self__).__mro__
            later = order[order.index(owner.__thisclass__) + 1 :]
            found = next(vars(base)[name] for base in later if name in vars(base))
            if type(found) is not FunctionType:
                raise Unproven(f"super().{name} is not a method")
            return MethodType(found, owner.__self__)
        if kind in (*_COLLECTIONS, str, torch.dtype, torch.device) or (
            is_named_tuple(kind) and name in kind._fields
        ):
            return getattr(owner, name)
        return self._read_object(owner, name)

    def _read_object(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        lookup = inspect.getattr_static(kind, "__getattribute__")
        fallback = inspect.getattr_static(kind, "__getattr__", None)
        if isinstance(lookup, FunctionType) or isinstance(owner, (torch.Tensor, _Iterator)):
            raise Unproven(f"forward reads {name} of a {kind.__name__}")
        if isinstance(owner, enum.EnumMeta):
            return owner[name]
        found = inspect.getattr_static(owner, name, MISSING)
        own = getattr(owner, "__dict__", {}).get(name, MISSING) is found
        if found is MISSING and fallback not in (None, nn.Module.__getattr__):
            return self.call(fallback, owner, name)
        if type(found) is property and not isinstance(owner, type):
            return self.call(found.fget, owner)
        bindable = FunctionType, staticmethod, classmethod, MemberDescriptorType
        bound = not own or isinstance(owner, type)
        if bound and hasattr(type(found), "__get__") and type(found) not in bindable:
            raise Unproven(f"{name} is computed by code that cannot be followed")
        value = getattr(owner, name)
        if bound and type(value) is MethodType:
            self.guard(Method(owner, name, value.__func__))
            return value
        if not own and value is found and not isinstance(owner, type):
            self.guard(Guard(kind, name, value))  # It is the class's, which any code can reach.
        return self.attribute(owner, name, value)

    def attribute(self, owner: Any, name: str, value: Any) -> Any:
        self.guard(Guard(owner, name, value))
        return self.admit(value)

    def truth(self, value: Any) -> bool:
        if self.opened(value) is not None:
            return bool(value)
        if hasattr(type(value), "__len__") and not hasattr(type(value), "__bool__"):
            return bool(self.call(len, value))
        return bool(self.plain(value)) if hasattr(type(value), "__bool__") else True

    def iterate(self, value: Any) -> Iterator[Any]:
        if type(value) is _Iterator:
            return value
        if self.opened(value) is None and type(value) not in (range, str):
            raise Unproven(f"forward iterates over a {type(value).__name__}")
        return _Iterator(self._items(value, iter(value)))

    def _items(self, container: Any, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            yield item
            self.opened(container)  # The loop's body may have exposed it.

    def unpack(self, value: Any, count: int) -> list[Any]:
        items = list(self.iterate(value))
        if len(items) != count:
            raise ValueError(f"expected {count} values to unpack")
        return items

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is MethodType:
            return self.call(function.__func__, function.__self__, *args, **kwargs)
        if kind is functools.partial:
            self.opened(self.admit(function.keywords))
            keywords = {**function.keywords, **kwargs}
            return self.call(
                self.admit(function.func), *self.admit(function.args), *args, **keywords
            )
        if kind is FunctionType:
            self.admit((function.__defaults__, function.__kwdefaults__))
            handles = _bytecode.handles_exceptions(function.__code__)
            self.handlers += handles
            try:
                result = _bytecode.run(self, function, args, kwargs)
            finally:
                self.handlers -= handles
            return _Iterator(result) if inspect.isgeneratorfunction(function) else result
        if kind is BuiltinFunctionType and type(function.__self__) in (*_COLLECTIONS, str):
            return self._call_method(function, args, kwargs)
        if kind in (type, BuiltinFunctionType):
            return self._call_builtin(function, args, kwargs)
        method = inspect.getattr_static(kind, "__call__", None)
        if type(method) is not FunctionType:
            raise Unproven(f"forward calls a {kind.__name__}")
        return self.call(method, function, *args, **kwargs)

    def _call_method(self, method: Any, args: Any, kwargs: Any) -> Any:
        owner, name = method.__self__, method.__name__
        if name in _WRITERS:
            self._writable(owner)
        elif name not in _READERS and type(owner) is not str:
            raise Unproven(f"forward calls {name}")
        self.opened(owner)
        if name in ("index", "count"):
            self.plain(owner)
        if name == "extend":
            args = [list(self.iterate(*args))]
        elif name != "append":  # What is only stored or handed back may be anything.
            self.plain(tuple(args if type(owner) is str or name == "index" else args[:1]))
            self.plain(kwargs)
        return method(*args, **kwargs)

    def _call_builtin(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        first: Any = args[0] if args else None
        if function is operator.is_:
            return self._is(*args)
        if function is super or is_named_tuple(function):
            return function(*args, **kwargs)
        if function in (type, isinstance, callable) and type(first) not in (Symbol, _Iterator):
            if len(args) < 3 and id(first) not in self.exposed:
                return function(*args)
        elif function is getattr and len(args) == 2:
            return self.read(*args)
        elif function is getattr and type(first) is not Symbol:
            return self._read_or(*args)
        elif function is bool:
            return self.truth(first)
        elif function in (iter, zip, enumerate):
            sources = len(args) if function is zip else 1
            iterators: Any = map(self.iterate, args[:sources])
            rest = self.plain(args[sources:])
            return _Iterator(function(*iterators, *rest, **self.plain(kwargs)))
        elif function is reversed and type(first) in (list, tuple, range):
            self.opened(first)
            return _Iterator(self._items(first, reversed(first)))
        elif function is itertools.repeat and len(args) == 2:
            return _Iterator(itertools.repeat(first, self.plain(args[1])))
        elif function is next and type(first) is _Iterator:
            return next(*args)
        elif function in (any, all):
            return function(map(self.truth, self.iterate(first)))
        elif function is sum and not kwargs:
            add = functools.partial(self.call, operator.add)
            return functools.reduce(add, self.iterate(first), args[1] if args[1:] else 0)
        elif function in (list, tuple) and args:
            return function(self.iterate(first))
        elif function in (len, operator.getitem) and self.opened(first) is not None:
            return function(first, *self.plain(args[1:]))
        elif function is operator.setitem:
            key = self.plain(args[1])
            value = list(self.iterate(args[2])) if type(key) is slice else args[2]
            return function(self._writable(first), key, value)
        elif function in IN_PLACE:
            if type(first) in MUTABLE:
                self._writable(first)
            return function(*self.plain(args))
        elif function in _PURE and "key" not in kwargs:  # A key function would run unseen.
            drains = function in _COLLECTORS
            args = tuple(list(arg) if drains and type(arg) is _Iterator else arg for arg in args)
            return function(*self.plain(args), **self.plain(kwargs))
        raise Unproven(f"forward calls {function.__name__}")

    def _read_or(self, owner: Any, name: str, default: Any) -> Any:
        if not isinstance(owner, nn.Module):
            raise Unproven(f"forward asks whether {name} exists")
        try:
            return self.read(owner, name)
        except AttributeError:
            self.guard(Guard(owner, name, MISSING))
            return default

    def _is(self, left: Any, right: Any) -> bool:
        for value, other in ((left, right), (right, left)):
            if type(value) is Symbol and not (value.certain and other is None):
                raise Unproven("forward tests the identity of a value that depends on its input")
        return left is right
