"""Traces a model down to functional calls, as far as that is proven to keep its meaning."""

import functools
import inspect
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchragged import _compat
from torchragged.nn import functional
from torchragged.nn._bytecode import Unproven, instructions
from torchragged.nn._guards import Contents, Guard, HoldsTensor, Hookless, reachable
from torchragged.nn._python import (
    IN_PLACE,
    LITERALS,
    MUTABLE,
    OPERATORS,
    Python,
    Symbol,
    is_named_tuple,
    is_number,
)

# torch's layers that are traced through, so that a pattern has only its functional form to match.
OPENED = (
    nn.AdaptiveAvgPool1d,
    nn.AdaptiveAvgPool2d,
    nn.AdaptiveAvgPool3d,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.GELU,
    nn.GroupNorm,
    nn.Hardswish,
    nn.Identity,
    nn.ReLU,
    nn.ReLU6,
    nn.Sigmoid,
    nn.SiLU,
)
# With the number of sides that each takes.
_BATCH_NORMS = {nn.BatchNorm1d: 1, nn.BatchNorm2d: 2, nn.BatchNorm3d: 3}
_INSTANCE_NORMS = {nn.InstanceNorm1d: 1, nn.InstanceNorm2d: 2, nn.InstanceNorm3d: 3}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_LOOKUPS = "__getitem__ __iter__ __len__ __contains__ keys values items children named_children"
_CONTAINER_METHODS = {
    getattr(kind, name) for kind in _CONTAINERS for name in _LOOKUPS.split() if hasattr(kind, name)
}
_PROTOCOL = {len: "__len__", operator.getitem: "__getitem__", operator.contains: "__contains__"}
METADATA = {"shape", "ndim", "dtype", "device", "is_cuda"}
# Code with any of these stays whole even if it does not run them. Opening it would renumber the
# fused layers, whose numbers are the keys of stored state dicts.
WHOLE = {"STORE_ATTR", "STORE_GLOBAL", "isinstance", "is_tensor", "hasattr", "is_grad_enabled"}
WHOLE |= {"is_autocast_enabled", "rand", "randint", "randn", "random"}


def augmented(target: Any, operand: Any, *, name: str) -> Any:
    """fx would print `operator.iadd` as `a += b`, which changes a number for its other users."""
    if isinstance(target, fx.Proxy):  # Traced again by fx, which would record `a + b`.
        arguments = (target, operand), {"name": name}
        return target.tracer.create_proxy("call_function", augmented, *arguments)
    return getattr(operator, name)(target, operand)


ON_OLD_GRAPH: list[Callable[[nn.Module], None]] = []  # `_migration.py` fills it.


class _Tracer(fx.Tracer):
    """The pickles of release 0.1.0 name this as the class that rebuilds their graph."""

    proxy_buffer_attributes = True

    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        for callback in ON_OLD_GRAPH:
            callback(root)
        return super().trace(root, concrete_args)


def unpacked(values: Any, count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, not {len(items)}")
    return items


@functools.cache
def _torch_functions() -> set[Any]:
    listed = torch.overrides.get_overridable_functions()
    ours = {getattr(functional, name) for name in functional.__all__}
    return ours.union(*listed.values())


def _is_torch_operation(function: Any) -> bool:
    if type(function) is BuiltinFunctionType:
        return str(function.__module__).partition(".")[0] == "torch"
    if type(function) is not FunctionType:
        return False
    # torch's list leaves out a few that it does let a tensor override, such as hardswish.
    unlisted = (
        function.__globals__ is vars(F) and "handle_torch_function" in function.__code__.co_names
    )
    return unlisted or function in _torch_functions()


def _stays_whole(function: Any) -> bool:
    if type(function) is not FunctionType:
        return True
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package in ("torch", "torchragged"):
        return package == "torchragged"
    words = {step.opname for step in instructions(function.__code__).values()}
    return bool(WHOLE & {*words, *function.__code__.co_names})


def _is_library_layer(module: nn.Module) -> bool:
    origin = type(module).__module__
    stock = origin.startswith(("torch.nn.", "torch.ao.nn.")) and type(module) is not nn.Sequential
    return stock or origin.startswith("torchragged.")


def only_runs_forward(module: nn.Module) -> bool:
    called = type(module).__call__ is nn.Module.__call__ or isinstance(module, fx.GraphModule)
    hooked = _compat.has_hooks(module) or _compat.has_global_hooks()
    return called and not hooked and "forward" not in vars(module)


def is_inert(module: nn.Module) -> bool:
    """Whether calling it runs only the code of torch's layers or of ours."""
    values = vars(module).values()
    simple = next(module.children(), None) is None and not any(map(callable, values))
    return simple and _is_library_layer(module) and only_runs_forward(module)


def _has_symbol(value: Any) -> bool:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if isinstance(value, (tuple, list, dict)):
        return any(map(_has_symbol, value.values() if isinstance(value, dict) else value))
    return type(value) is Symbol


class Trace(Python):
    """A module's `forward` as a graph, whose targets are paths from that module.

    A node that runs code of unknown effect has `meta["untraced"]`.
    """

    def __init__(
        self, root: nn.Module, private: dict[int, Any], whole: set[int], compiling: bool | None
    ) -> None:
        super().__init__()
        self.compiling, self.asked_if_compiling = compiling, False
        self.root, self.private, self.whole = root, private, whole
        self.graph = fx.Graph()
        self.called: dict[str, nn.Module] = {}  # The submodules that stay whole.
        self.paths = {id(module): path for path, module in root.named_modules()}
        self.entered = {id(root)}
        self.failed: nn.Module | None = None

    def run(self, argument: inspect.Parameter) -> None:
        node = self.graph.placeholder(argument.name, default_value=argument.default)
        result = self.call(type(self.root).forward, self.root, Symbol(node, certain=False))
        self.graph.output(self._argument(result, escapes=True))
        drop_what_is_unused(self.graph)

    def _argument(self, value: Any, escapes: bool) -> Any:
        """A value as the graph writes it. One that `escapes` gets to code that may change it."""
        kind, parts = type(value), self.opened(value)
        if kind is Symbol:
            return value.node
        if kind in LITERALS:
            return value
        if is_number(value):
            return value.item()
        if parts is None or (escapes and id(value) in self.state):
            raise Unproven(f"a {kind.__name__} would have to be kept in the graph")
        parts = [self._argument(part, escapes) for part in parts]
        if escapes and kind in MUTABLE:
            self.exposed[id(value)] = value
        if kind in (tuple, list):
            return kind(parts)
        if kind is slice:
            return slice(*parts)
        if kind is torch.Size:
            return self.graph.call_function(kind, (parts,)) if escapes else tuple(parts)
        if is_named_tuple(kind):
            return self.graph.call_function(kind, tuple(parts))
        if kind in (dict, OrderedDict):
            pairs = list(zip(parts, parts[len(value) :]))
            return dict(pairs) if kind is dict else self.graph.call_function(kind, (pairs,))
        raise Unproven(f"a {kind.__name__} would have to be kept in the graph")

    def _record(
        self, op: str, target: Any, args: Any, kwargs: Any, certain: bool, untraced: bool = False
    ) -> Symbol:
        if self.handlers:
            raise Unproven("a `try` would miss the errors that the graph raises")
        escapes = untraced or target is operator.setitem
        args = tuple(self._argument(value, escapes) for value in args)
        kwargs = {name: self._argument(value, escapes) for name, value in kwargs.items()}
        node = self.graph.create_node(op, target, args, kwargs)
        node.meta["untraced"] = untraced
        self.ran_untraced |= untraced
        return Symbol(node, certain)

    def _path(self, module: nn.Module) -> str:
        """Guards each step, as the graph will take this way to the module and no other."""
        owner, path = self.root, self.paths[id(module)]
        for name in filter(None, path.split(".")):
            owner = self.attribute(owner, name, getattr(owner, name))
        return path

    def read(self, owner: Any, name: str) -> Any:
        if type(owner) is Symbol:
            return self._record("call_function", getattr, (owner, name), {}, name in METADATA)
        return super().read(owner, name)

    def attribute(self, owner: Any, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return super().attribute(owner, name, value)
        self.guard(HoldsTensor(owner, name))
        path = f"{self._path(owner)}.{name}".lstrip(".")
        return Symbol(self.graph.create_node("get_attr", path), certain=True)

    def iterate(self, value: Any) -> Iterator[Any]:
        if isinstance(value, nn.Module):
            value = self.call(type(value).__iter__, value)  # type: ignore[attr-defined]
        return super().iterate(value)

    def unpack(self, value: Any, count: int) -> list[Any]:
        if type(value) is not Symbol:
            return super().unpack(value, count)
        if not value.certain:
            value = self._record("call_function", unpacked, (value, count), {}, False)
        return [self.call(operator.getitem, value, index) for index in range(count)]

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is Symbol:
            return self._call_symbol(function.node, args, kwargs)
        if isinstance(function, nn.Module):
            return self._call_module(function, args, kwargs)
        if type(function) not in (FunctionType, BuiltinFunctionType, type):
            return super().call(function, *args, **kwargs)
        if args and isinstance(args[0], nn.Module):
            if function in _CONTAINER_METHODS:
                return self._look_inside(function, *args)
            if function in _PROTOCOL:
                return self.call(getattr(type(args[0]), _PROTOCOL[function]), *args)
            if function is reversed:
                args = (list(self.iterate(args[0])),)
        if function is torch.jit.is_tracing:
            return False
        if function in (torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling):
            if self.compiling is None:
                raise Unproven("forward does something else when it is compiled")
            self.asked_if_compiling = True
            return self.compiling
        recorded = self._record_call(function, args, kwargs)
        if recorded is not None:
            return recorded
        if type(function) is FunctionType and _stays_whole(function):
            raise Unproven(f"{function.__name__} stays whole")
        return super().call(function, *args, **kwargs)

    def _record_call(self, function: Any, args: Any, kwargs: Any) -> Symbol | None:
        record = functools.partial(self._record, "call_function")
        symbols = [arg for arg in args if type(arg) is Symbol]
        on_symbol = bool(args) and type(args[0]) is Symbol
        if function in IN_PLACE and on_symbol:
            return record(augmented, args, {"name": function.__name__}, True)
        if function in IN_PLACE and symbols and type(args[0]) not in MUTABLE:
            function = IN_PLACE[function]
        if function is operator.getitem or function is operator.setitem:
            return record(function, args, {}, args[0].certain) if on_symbol else None
        if function is operator.pow and symbols and not on_symbol and str(args[0])[0] == "-":
            return record(augmented, args, {"name": "pow"}, True)  # fx would print `-2 ** x`.
        if function in OPERATORS:
            return record(function, args, kwargs, True) if symbols else None
        if not _has_symbol((args, kwargs)):
            return None
        if _is_torch_operation(function) or function is _compat.traced_assert:
            return record(function, args, kwargs, function is not _compat.traced_assert)
        if _compat.is_fx_wrapped(function):
            return record(function, args, kwargs, False, untraced=True)
        return None

    def _call_symbol(self, node: fx.Node, args: Any, kwargs: Any) -> Symbol:
        if node.target is not getattr:
            raise Unproven("forward calls a value that depends on its input")
        owner: Any = node.args[0]
        name = str(node.args[1])
        known = hasattr(Tensor, name) and name != "backward"
        certain = known and not name.startswith("_")
        args = (Symbol(owner, certain=False), *args)
        return self._record("call_method", name, args, kwargs, certain, untraced=not known)

    def _look_inside(self, method: Any, container: nn.Module, *args: Any) -> Any:
        self.guard(Contents(container))
        names = {id(tensor): name for name, tensor in container.named_parameters(recurse=False)}

        def traced(item: Any) -> Any:
            if type(item) is tuple:
                return tuple(map(traced, item))
            return self.read(container, names[id(item)]) if id(item) in names else self.admit(item)

        found = method(container, *self.plain(args))
        if method.__name__ in ("__getitem__", "__len__", "__contains__"):
            return traced(found)
        items = tuple(map(traced, found))
        return self.iterate(items) if isinstance(found, Iterator) else items

    def _call_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        path, kind = self._path(module), type(module)
        if only_runs_forward(module) and id(module) not in self.whole:
            try:
                known = None if kwargs or len(args) != 1 else self._call_known(module, args[0])
                closed = _is_library_layer(module) and kind not in OPENED
                if known is not None or not (closed or _stays_whole(kind.forward)):
                    self.entered.add(id(module))
                    self.guard(Hookless(module, "hooks", Hookless))
                    forward = self.read(module, "forward")
                    return self.call(forward, *args, **kwargs) if known is None else known
            except Exception:
                self.failed = module if self.failed is None else self.failed
                raise
        self.called[path], inert = module, is_inert(module)
        result = self._record("call_module", path, args, kwargs, inert, untraced=not inert)
        if not inert:
            self.exposed.update(reachable(module))
        return result

    def _call_known(self, module: nn.Module, input: Any) -> Any:
        """The functional form of the layers whose own `forward` branches on its input's rank."""
        kind, get = type(module), functools.partial(self.read, module)
        if kind in (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d) and not get("training"):
            return input
        if kind in _BATCH_NORMS and not get("training") and get("track_running_stats"):
            statistics = get("running_mean"), get("running_var")
            if None not in (module.running_mean, module.running_var):
                affine = get("weight"), get("bias")
                return _of_layer(
                    self.call(F.batch_norm, input, *statistics, *affine, eps=get("eps")),
                    _BATCH_NORMS[kind],
                )
        if kind in _INSTANCE_NORMS and not get("track_running_stats"):
            affine_by_name = {"weight": get("weight"), "bias": get("bias")}
            return _of_layer(
                self.call(F.instance_norm, input, **affine_by_name, eps=get("eps")),
                _INSTANCE_NORMS[kind],
            )
        return None

    def rely_on(self, module: nn.Module) -> None:
        """Guards that an inert layer goes on leaving its input alone."""
        self.guards[Hookless, id(module), "hooks"] = Hookless(module, "hooks")
        if hasattr(module, "inplace"):
            self.guards[Guard, id(module), "inplace"] = Guard(module, "inplace", module.inplace)


def _of_layer(result: Symbol, sides: int) -> Symbol:
    """Unlike its function, a 2d norm takes `[C, H, W]` for one image, or refuses it."""
    result.node.meta["layer"] = sides
    return result


def drop_what_is_unused(graph: fx.Graph) -> None:
    """timm's norms assert `x.ndim == 4`, which would count as another use of `x`."""
    for node in reversed(graph.nodes):
        test: Any = node.args[0] if node.target is _compat.traced_assert and node.args else None
        rank = test.args[0] if getattr(test, "target", None) is operator.eq else None
        if isinstance(rank, fx.Node) and rank.target is getattr and rank.args[1] == "ndim":
            graph.erase_node(node)
    for node in reversed(graph.nodes):
        pure = node.op == "get_attr" or node.target in (getattr, format, operator.eq, operator.add)
        if pure and not node.users:
            graph.erase_node(node)


def trace(module: nn.Module, keep_whole: Iterable[nn.Module] = ()) -> Trace | None:
    """None if the module's own `forward` is unproven. Submodules that are stay whole."""
    forward = type(module).forward
    if _stays_whole(forward):
        return None
    # With more arguments, `if mask is None` would be decided once and for all.
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    if len(parameters) != 1 or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return None
    attempt = functools.partial(_attempt, module, parameters[0], set(map(id, keep_whole)))
    eager = attempt(compiling=False)
    if eager is None or not eager.asked_if_compiling:
        return eager
    compiled = attempt(compiling=True)
    if compiled is None or str(compiled.graph) != str(eager.graph):
        return attempt(compiling=None)
    eager.guards.update(compiled.guards)
    return eager


def _attempt(
    module: nn.Module, argument: inspect.Parameter, whole: set[int], compiling: bool | None
) -> Trace | None:
    private = reachable(module, through_functions=False)
    while True:
        traced = Trace(module, private, whole, compiling)
        try:
            traced.run(argument)
        except Exception:  # Unproven, or whatever the model's own code would raise.
            if traced.failed is None or id(traced.failed) in whole:
                return None
            whole = {*whole, id(traced.failed)}
        else:
            return traced
