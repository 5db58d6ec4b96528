"""Has Dynamo call our override wherever eager mode does. No other tensor is affected.

Left alone, it runs many calls on the packed buffer without a word. The known ones are sent to the
override, and any other is caught as it enters the graph, and left to eager mode.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch

from torchragged._compat import find
from torchragged._dynamo.operators import OPERATORS

Function = Callable[..., Any]

_AS_OPERATOR: dict[Function, Function] = {abs: operator.abs, pow: operator.pow}
_AS_OPERATOR |= {op: op for op in OPERATORS}
# Tensors lack the methods that these call. Our classes may have their own.
_OWN_METHODS = {divmod, round, math.ceil, math.floor, math.trunc}
_OPERANDS = torch.Tensor, int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool
_HOLDS_PACKED_VALUES = "torchragged_packed"


def _type_of(variable: Any) -> Any:
    return getattr(variable, "class_type", None) if variable.is_realized() else variable.peek_type()


def _is_ours(variable: Any) -> bool:
    return hasattr(_type_of(variable), "_of_torchragged")


def _overrides_apply(tx: Any) -> bool:
    """False under the guard of our handlers."""
    return tx.symbolic_torch_function_state.torch_function_subclass_enabled


def _leave_to_eager_mode(what: str) -> NoReturn:
    why = f"torchragged cannot trace {what}"
    torch._dynamo.exc.unimplemented(gb_type=why, context="", explanation=why, hints=[])


def _variable(tx: Any, value: Any) -> Any:
    return torch._dynamo.variables.VariableTracker.build(tx, value)


def _dispatch(tx: Any, function: Function, args: Iterable[Any]) -> Any:
    dispatch = torch._dynamo.variables.torch_function.dispatch_torch_function
    return dispatch(tx, _variable(tx, function), list(args), {})


def _wrap(path: str, wrapper: Function) -> None:
    """Replaces one of Dynamo's functions with one that takes the original first."""
    owner, name = f"_dynamo.{path}".rsplit(".", 1)
    original = getattr(find(owner), name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(find(owner), name, wrapped)


def _ours_in_tuples(variables: Iterable[Any]) -> Iterator[Any]:
    for variable in variables:
        if variable.is_realized() and isinstance(variable, torch._dynamo.variables.TupleVariable):
            yield from filter(_is_ours, variable.items)
            yield from _ours_in_tuples(variable.items)


def _look_in_tuples(flatten: Function, variables: Any) -> Any:
    """For `torch.cat((x, y), 1)`."""
    flat = flatten(variables)
    return [*flat, *_ours_in_tuples(flat)]


@functools.cache
def _dispatching_functions() -> set[Any]:
    """The functions that look for an override when they run eagerly."""
    spaces = [
        find(f"_C.{name}") for name in ["_VariableFunctions", "_nn", "_fft", "_linalg", "_special"]
    ]
    found = [getattr(space, name) for space in spaces for name in dir(space) if name[:2] != "__"]
    for function in vars(torch.nn.functional).values():
        if inspect.isfunction(function) and "handle_torch_function" in function.__code__.co_names:
            found.append(function)
    return set(found)


def _override_every_function(enabled: Function, self: Any, tx: Any, args: Any, kwargs: Any) -> bool:
    """For `F.hardswish(x)`, which Dynamo's own list lacks."""
    dispatch = torch._dynamo.variables.torch_function
    return enabled(self, tx, args, kwargs) or (
        self.get_function() in _dispatching_functions()
        and dispatch.can_dispatch_torch_function(tx, args, kwargs)
        and any(map(_is_ours, dispatch._get_all_args(args, kwargs)))
    )


def _is_operand(variable: Any) -> bool:
    if isinstance(variable, torch._dynamo.variables.NumpyNdarrayVariable):
        return variable.ndim == 0  # As a NumPy scalar is traced.
    return issubclass(variable.python_type(), _OPERANDS)


def _operate(tx: Any, op: Function, args: list[Any]) -> Any:
    if op in (operator.getitem, operator.setitem):
        return _dispatch(tx, op, args) if issubclass(args[0].python_type(), torch.Tensor) else None
    if op in (operator.eq, operator.ne) and type(None) in [arg.python_type() for arg in args]:
        return _variable(tx, op is operator.ne)
    if not _is_operand(args[0]):  # Its own method comes first.
        _leave_to_eager_mode(f"{op.__name__} with a {args[0].python_type().__name__} on the left")
    return _dispatch(tx, op, args)


def _call_builtin(call: Function, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """For `abs(x)` and `math.ceil(h)`, and so that an operator takes one path in every release."""
    if _overrides_apply(tx) and any(map(_is_ours, [*args, *kwargs.values()])):
        function, result = self.as_python_constant(), None
        if function in _AS_OPERATOR and not kwargs:
            result = _operate(tx, _AS_OPERATOR[function], [arg.realize() for arg in args])
        elif function in (format, repr, str):
            _leave_to_eager_mode(f"{function.__name__}, which shows the sizes")
        elif function in _OWN_METHODS:
            method = args and getattr(_type_of(args[0]), f"__{function.__name__}__", None)
            if not inspect.isfunction(method):
                _leave_to_eager_mode(f"{function.__name__} of these arguments")
            result = _variable(tx, method).call_function(tx, args, kwargs)
        if result is not None:
            return result
    return call(self, tx, args, kwargs)


def _choose(choose: Function, self: Any, tx: Any, *pair: Any) -> Any:
    """Dynamo reads `max(a, b)` as a maximum of elements. That suits sizes, but not pixels."""
    if any(x is not None and _is_ours(x) and _type_of(x).__qualname__ != "Dim" for x in pair):
        _leave_to_eager_mode("Python's max and min of batches")
    return choose(self, tx, *pair)


def _stop_arrays(
    call: Function, self: Any, tx: Any, function: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    """Dynamo lets a NumPy array stand for a tensor, and it would broadcast with the buffer."""
    array = torch._dynamo.variables.NumpyNdarrayVariable
    if _is_ours(self) and any(isinstance(x, array) and x.ndim for x in [*args, *kwargs.values()]):
        name = function.as_python_constant().__name__
        if name.strip("_") not in ("getitem", "new_tensor"):
            _leave_to_eager_mode(f"{name} with a NumPy array")
    return call(self, tx, function, types, args, kwargs)


def _assign(assign: Function, self: Any, tx: Any, key: Any, value: Any) -> Any:
    """For `x[..., :1] = 0`."""
    if _is_ours(self) and _overrides_apply(tx):
        return _dispatch(tx, operator.setitem, [self, key, value])
    return assign(self, tx, key, value)


def _keep_sizes_in_slices(
    build: Function, self: Any, items: Any, *args: Any, **kwargs: Any
) -> None:
    """For `x[..., :h, :w]`. Dynamo would ask each bound for one number."""
    if not any(map(_is_ours, items)):
        return build(self, items, *args, **kwargs)
    none = torch._dynamo.variables.ConstantVariable.create(None)
    bounds = [none, *items, none] if len(items) == 1 else [*items, none][:3]
    build(self, [none if _is_ours(bound) else bound for bound in bounds], *args, **kwargs)
    self.items = tuple(old if _is_ours(old) else new for old, new in zip(bounds, self.items))


def _sizes_are_no_constants(as_constant: Function, self: Any) -> Any:
    """Otherwise such a slice would not be rebuilt after a graph break."""
    for bound in filter(_is_ours, self.items):
        bound.as_python_constant()  # Raises.
    return as_constant(self)


def _product(sizes: tuple[Any, ...]) -> Any:
    product = 1
    for size in sizes:
        product = size * product
    return product


def _count_elements(
    call: Function, self: Any, tx: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    """For `x.shape[2:].numel()`. A traced shape is a plain tuple, as Dynamo looks only in those."""
    if name == "numel" and type(self) is torch._dynamo.variables.TupleVariable:
        return _variable(tx, _product).call_function(tx, [self], {})
    return call(self, tx, name, *args, **kwargs)


def _iterate(unpack: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_ours(self):
        _leave_to_eager_mode("iteration over images")
    return unpack(self, *args, **kwargs)


def _forget_source(convert: Function, tx: Any, values: Any, kind: type, *rest: Any) -> Any:
    """For `x.data * 2`. A batch made in the graph is a new object, wherever its values lie."""
    if hasattr(kind, "_of_torchragged") and values.source is not None:
        values = values.realize().clone(source=None, mutation_type=None)
    return convert(tx, values, kind, *rest)


def _mark_packed(as_proxy: Function, self: Any) -> Any:
    proxy = as_proxy(self)
    if _is_ours(self):
        setattr(proxy, _HOLDS_PACKED_VALUES, True)
    return proxy


def _stop_packed(
    create: Function, self: Any, kind: str, target: Any, *rest: Any, **named: Any
) -> Any:
    """Only our handlers may put an operation on a packed buffer in the graph."""

    def check(value: Any) -> None:
        marked = isinstance(value, torch.fx.Proxy) and _HOLDS_PACKED_VALUES in vars(value)
        if marked and _overrides_apply(self.output_graph.current_tx):
            _leave_to_eager_mode(f"this use of {getattr(target, '__name__', target)}")

    torch.fx.node.map_aggregate((rest, named), check)
    return create(self, kind, target, *rest, **named)


_FUNCTION = "variables.TorchInGraphFunctionVariable"
_SUBCLASS = "variables.torch_function.TensorWithTFOverrideVariable"
WRAPPERS: dict[str, Function] = {
    "variables.torch_function._flatten_vts": _look_in_tuples,
    f"{_FUNCTION}.torch_function_override_enabled": _override_every_function,
    f"{_FUNCTION}.call_function": _call_builtin,
    "variables.BuiltinVariable.call_function": _call_builtin,
    "variables.SliceVariable.__init__": _keep_sizes_in_slices,
    "variables.SliceVariable.as_python_constant": _sizes_are_no_constants,
    "variables.TupleVariable.call_method": _count_elements,
    "variables.BuiltinVariable._call_min_max_binary": _choose,
    f"{_SUBCLASS}.call_torch_function": _stop_arrays,
    f"{_SUBCLASS}.method___setitem__": _assign,
    f"{_SUBCLASS}.unpack_var_sequence": _iterate,
    f"{_SUBCLASS}.from_tensor_var": _forget_source,
    f"{_SUBCLASS}.as_proxy": _mark_packed,
    "output_graph.SubgraphTracer.create_proxy": _stop_packed,
}


@functools.cache
def install() -> None:
    for path, wrapper in WRAPPERS.items():
        _wrap(path, wrapper)
    comparisons = torch._dynamo.symbolic_convert.compare_op_handlers
    for symbol in ("==", "!=", "<", "<=", ">", ">="):  # These were bound before the wrapping.
        comparisons[symbol] = comparisons[symbol].__self__.call_function
