"""What our tensor subclasses share: dispatch through a table, and changing a tensor's class."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat, _dynamo

Handler = Callable[..., Any]
Table = dict[Callable[..., Any] | str, Handler]

# From a torch function to its handler, which is called as handler(function, *args, **kwargs) and
# sees batches as their packed tensors. `_overrides/` fills these.
BATCH_OVERRIDES: Table = {}
DIM_OVERRIDES: Table = {}
STACK_OVERRIDES: Table = {}
# Handlers that may run the user's code, and so run outside the guard. A key may be a name.
UNGUARDED_OVERRIDES: Table = {}


# torch.export passes Python's operators where eager mode and torch.compile pass tensor methods.
_BINARY = "add and floordiv lshift mod mul or pow rshift sub truediv xor"
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_MIRRORED |= {prefix + name: f"r{name}" for name in _BINARY.split() for prefix in ("", "i")}
_MIRRORED |= {
    name: name for name in ("abs", "getitem", "invert", "matmul", "neg", "pos", "setitem")
}
OPERATORS = {
    getattr(operator, f"__{name}__"): (
        getattr(Tensor, f"__{name}__"),
        getattr(Tensor, f"__{mirror}__"),
    )
    for name, mirror in _MIRRORED.items()
}


def as_method(func: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    method, mirrored = OPERATORS[func]
    return (method, args) if isinstance(args[0], Tensor) else (mirrored, args[::-1])


_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def _respelled(func: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Keywords as handlers take them: torch's names in place of NumPy's, and no `out`."""
    if kwargs.get("out") is not None:
        unsupported(f"{name_of(func)} with out=")
    return {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items() if name != "out"}


class Subclass(Tensor):
    _plain = _dynamo.PlainAlias()

    _overrides: ClassVar[Table]
    _precedence = 1  # A call goes to the class among its arguments that has the highest.

    @classmethod
    @_dynamo.never_a_frame
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if len(types) > 1:
            for kind in types:
                if issubclass(kind, Subclass) and kind._precedence > cls._precedence:
                    return NotImplemented
        if kwargs is None:
            kwargs = {}
        elif "out" in kwargs or "axis" in kwargs or "keepdims" in kwargs:
            kwargs = _respelled(func, kwargs)
        if is_dynamo_compiling():
            _dynamo.check_traceable()
            if func in OPERATORS:
                func, args = as_method(func, args)
        elif _dynamo.compiler_is_looking(func) or _compat.dispatch_mode_is_looking():
            with _compat.as_packed():
                return func(*args, **kwargs)
        handler = cls._overrides.get(func)
        if handler is not None:
            with _compat.as_packed():
                return handler(func, *args, **kwargs)
        handler = UNGUARDED_OVERRIDES.get(func, UNGUARDED_OVERRIDES.get(name_of(func)))
        if handler is not None:
            return handler(func, *args, **kwargs)
        if getattr(func, "__name__", "") == "__get__":
            if _is_python_method(name_of(func)):  # Dynamo asks for these as for attributes.
                method = getattr(Tensor, name_of(func))
                return lambda *rest, **named: cls.__torch_function__(
                    method, types, (args[0], *rest), named
                )
            # Not NotImplementedError, which `hasattr` would pass on.
            raise AttributeError(f"a {cls.__name__} has no attribute {name_of(func)}")
        cls._refuse(name_of(func))

    @staticmethod
    def _refuse(what: str) -> NoReturn:
        unsupported(what)

    # torch does not route these two through the override, and they would reach the buffer.
    def as_subclass(self, cls: type) -> Any:
        unsupported(f"as_subclass({cls.__name__})")

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        unsupported("set_")

    def __format__(self, spec: str) -> str:
        return repr(self)

    def _consume(self) -> None:
        """Called under the guard when an op or a compiled graph takes this as an input."""


_dynamo.mark_rows_dynamic(Subclass)
Derived = TypeVar("Derived", bound=Subclass)


def plain(tensor: Subclass) -> Tensor:
    """The tensor as handlers pass it to torch. In eager mode their guard is all it takes."""
    if not is_dynamo_compiling():
        return tensor
    alias = tensor._plain
    return torch.ops.aten.alias(tensor) if alias is None else alias


def become(fresh: Tensor, cls: type[Derived]) -> Derived:
    """Changes the class of a tensor that nobody else holds."""
    if is_dynamo_compiling():
        traced = fresh.as_subclass(cls)
        traced._plain = None
        return traced
    # `as_subclass` would make a view, and in-place ops on views are slow to differentiate.
    fresh.__class__ = cls
    return fresh  # type: ignore[return-value]


@_dynamo.constant_while_tracing
def name_of(function: Any) -> str:
    name = getattr(function, "__name__", str(function))
    if name in ("__get__", "__set__"):
        return name_of(getattr(function.__self__, "fget", function.__self__))
    return name.removeprefix("special_")


@_dynamo.constant_while_tracing
def _is_python_method(name: str) -> bool:
    return inspect.isfunction(getattr(Tensor, name, None))


def unsupported(what: str) -> NoReturn:
    # Not a TypeError, which Python's operators would swallow.
    raise NotImplementedError(
        f"{what} is not supported on a RaggedBatch. torchragged.per_image(fn) runs a function or "
        "module on each image in turn; .values() gives the packed [pixels, channels] tensor"
    )
