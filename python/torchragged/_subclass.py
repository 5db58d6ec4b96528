"""What our tensor subclasses share: dispatch through a table, and changing a tensor's class."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat, _dynamo
from torchragged._callers import advice
from torchragged._dynamo import operators

Handler = Callable[..., Any]
Table = dict[Callable[..., Any] | str, Handler]

# From a torch function to its handler, which is called as handler(function, *args, **kwargs) and
# sees batches as their packed tensors. `_overrides/` fills these.
BATCH_OVERRIDES: Table = {}
DIM_OVERRIDES: Table = {}
# Handlers that may run the user's code, and so run outside the guard. A key may be a name.
UNGUARDED_OVERRIDES: Table = {}
# Tried first in eager mode. They are called like handlers, and return None to pass a call on.
SHORTCUTS: Table = {}


_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_RESPELLED = frozenset([*_NUMPY_NAMES, "out"])


def _respelled(func: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Keywords as handlers take them: torch's names in place of NumPy's, and no `out`."""
    if kwargs.get("out") is not None:
        unsupported(f"{name_of(func)} with out=")
    return {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items() if name != "out"}


class Subclass(Tensor):
    _plain = _dynamo.PlainAlias()
    _of_torchragged = True  # How the patches to Dynamo know us.

    _overrides: ClassVar[Table]
    _shortcuts: ClassVar[Table] = {}
    _precedence = 1  # A call goes to the class among its arguments that has the highest.

    def __init_subclass__(cls) -> None:
        # After a graph break these run eagerly, and one compiled alone would see the buffer.
        for name in ("__deepcopy__", "__iter__", "__reduce_ex__", "__repr__"):
            if name in vars(cls):
                _dynamo.never_a_frame(vars(cls)[name])

    @classmethod
    @_dynamo.never_a_frame
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        tracing = is_dynamo_compiling()
        if not tracing and func in cls._shortcuts and _dynamo.compile_context() is None:
            shortcut, result = cls._shortcuts[func], None
            if _compat.graph_task() < 0 or not _compat.dispatch_mode_is_looking():
                with _compat.as_packed():
                    if not kwargs:
                        result = shortcut(func, *args)
                    elif _RESPELLED.isdisjoint(kwargs):
                        result = shortcut(func, *args, **kwargs)
            if result is not None:
                return result
        if len(types) > 1:
            for kind in types:
                if issubclass(kind, Subclass) and kind._precedence > cls._precedence:
                    return NotImplemented
        if kwargs is None:
            kwargs = {}
        elif "out" in kwargs or "axis" in kwargs or "keepdims" in kwargs:
            kwargs = _respelled(func, kwargs)
        if tracing:
            _dynamo.check_traceable()
            if func in operators.OPERATORS:
                func, args = operators.as_method(func, args)
            handler = getattr(_Traced, _traced_handler(cls, func))
            func = operators.TRACEABLE.get(func, func)
        elif _dynamo.compiler_is_looking(func) or _compat.dispatch_mode_is_looking():
            with _compat.as_packed():
                return func(*args, **kwargs)
        else:
            handler = cls._overrides.get(func)
        if handler is not None:
            with _compat.as_packed():
                return handler(func, *args, **kwargs)
        handler = UNGUARDED_OVERRIDES.get(func, UNGUARDED_OVERRIDES.get(name_of(func)))
        if handler is not None:
            return handler(func, *args, **kwargs)
        if getattr(func, "__name__", "") == "__get__":
            if _python_method_of(func):  # Dynamo asks for these as for attributes.
                return _bound(cls, getattr(Tensor, _python_method_of(func)), types, args[0])
            # Not NotImplementedError, which `hasattr` would pass on.
            raise AttributeError(f"a {cls.__qualname__} has no attribute {name_of(func)}")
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


def _bound(cls: type[Subclass], method: Handler, types: Sequence[type], tensor: Any) -> Handler:
    return lambda *rest, **named: cls.__torch_function__(method, types, (tensor, *rest), named)


class _Traced:
    """The handlers that Dynamo has asked for. Reading a whole table would double its time."""


@_dynamo.constant_while_tracing
def _traced_handler(cls: type[Subclass], func: Callable[..., Any]) -> str:
    handler = cls._overrides.get(func)
    name = f"handler_{id(handler)}"
    if not hasattr(_Traced, name):
        setattr(_Traced, name, handler)
    return name


def plain(tensor: Subclass) -> Tensor:
    """The tensor as handlers pass it to torch. In eager mode their guard is all it takes."""
    if not is_dynamo_compiling():
        return tensor
    alias = tensor._plain
    if alias is None:
        return torch.ops.aten.alias(tensor)
    _dynamo.check_graph_input()
    return alias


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
def _python_method_of(getter: Any) -> str:
    """The name of the method, written in Python, that a `__get__` binds; otherwise empty."""
    method = getter.__self__
    if not inspect.isfunction(method):
        return ""
    return next((name for name, value in vars(Tensor).items() if value is method), "")


def unsupported(what: str) -> NoReturn:
    usual = (
        "torchragged.adapt(model) runs any model, and torchragged.per_image(fn) a function on each "
        "image in turn; .values() gives the packed [pixels, channels] tensor"
    )
    # Not a TypeError, which Python's operators would swallow.
    raise NotImplementedError(f"{what} is not supported on a RaggedBatch. {advice(usual)}")
