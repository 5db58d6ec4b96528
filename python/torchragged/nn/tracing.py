"""Traces a model down to functional calls, as far as that is sure to keep its meaning."""

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Container
from types import CodeType, FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from torchragged import _compat

# torch's layers that are traced through, so that a pattern has only its functional form to match.
_OPENED = (
    nn.AdaptiveAvgPool2d,
    nn.Conv2d,
    nn.GELU,
    nn.GroupNorm,
    nn.Hardswish,
    nn.Identity,
    nn.ReLU,
    nn.ReLU6,
    nn.Sigmoid,
    nn.SiLU,
)
_DROPOUTS = (nn.Dropout, nn.Dropout2d)
# A trace forgets stores and `with` blocks, and answers questions about types wrongly.
_LOST_INSTRUCTIONS = {"STORE_ATTR", "STORE_GLOBAL", "BEFORE_WITH", "SETUP_WITH", "LOAD_SPECIAL"}
_LOST_NAMES = {"isinstance", "is_tensor", "hasattr", "is_grad_enabled", "is_autocast_enabled"}
_LOST_NAMES |= {"rand", "randint", "randn", "random"}
_TRUSTED_PACKAGES = {"torch", "torchragged", *sys.stdlib_module_names} - {"__main__"}


class _Proxy(fx.Proxy):
    """Records `a += b` as the write that it is."""


def augmented(target: Any, operand: Any, *, name: str) -> Any:
    """fx would print `operator.iadd` as `a += b`, which changes a number for its other users."""
    return getattr(operator, name)(target, operand)


def _record(name: str) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda *operands: operands[0].tracer.create_proxy(
        "call_function", augmented, operands, {"name": name}
    )


for _name in "iadd iand ifloordiv imod imul ior ipow isub itruediv ixor".split():
    setattr(_Proxy, f"__{_name}__", _record(_name))


@functools.lru_cache(maxsize=1024)
def _keeps_its_meaning(code: CodeType) -> bool:
    instructions = {instruction.opname for instruction in dis.get_instructions(code)}
    return not (instructions & _LOST_INSTRUCTIONS or _LOST_NAMES & set(code.co_names))


def _is_traceable(module: nn.Module) -> bool:
    forward = module.forward
    if _compat.has_hooks(module) or "forward" in vars(module) or not hasattr(forward, "__code__"):
        return False
    return _keeps_its_meaning(forward.__code__)


def _watch_calls(frame: FrameType, event: str, _: Any) -> None:
    """Holds the functions that a `forward` calls to the same rule, torch's decorators included."""
    if event == "call":
        code, package = frame.f_code, frame.f_globals.get("__name__", "").partition(".")[0]
        trusted = package in _TRUSTED_PACKAGES and not code.co_name.startswith("decorate_")
        if not trusted and not _keeps_its_meaning(code):
            raise fx.proxy.TraceError(f"a trace would change the meaning of {code.co_name}")


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, opaque: Container[nn.Module] = ()) -> None:
        super().__init__()
        self.opaque = opaque
        self.failed: nn.Module | None = None

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        # The graph would keep one such tensor for all calls, along with what they write to it.
        if type(a) is torch.Tensor and a not in self.tensor_attrs:
            raise fx.proxy.TraceError("forward makes a tensor that does not depend on its input")
        return super().create_arg(a)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if m in self.opaque or not _is_traceable(m) or type(m).__module__.startswith("torchragged"):
            return True
        return type(m) not in _OPENED and super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if len(args) == 1 and not m.training and _is_traceable(m):
            if type(m) in _DROPOUTS:
                return args[0]
            # The forward methods of these two branch on their input's rank.
            if type(m) is nn.BatchNorm2d and m.track_running_stats:
                statistics = m.running_mean, m.running_var
                return F.batch_norm(args[0], *statistics, m.weight, m.bias, eps=m.eps)
            if type(m) is nn.InstanceNorm2d and not m.track_running_stats:
                return F.instance_norm(args[0], weight=m.weight, bias=m.bias, eps=m.eps)
        try:
            return super().call_module(m, forward, args, kwargs)
        except Exception:
            if self.failed is None:
                self.failed = m
            raise


def _drop_rank_assertions(graph: fx.Graph) -> None:
    """timm's norms assert `x.ndim == 4`, which would count as another use of `x`."""
    for node in [node for node in graph.nodes if node.target is getattr and node.args[1] == "ndim"]:
        for test in [user for user in node.users if user.target is operator.eq]:
            if all(user.target is _compat.traced_assert for user in test.users):
                for dead in (*test.users, test):
                    graph.erase_node(dead)
        if not node.users:
            graph.erase_node(node)


@torch.no_grad()
def _watched_trace(tracer: _Tracer, module: nn.Module) -> fx.Graph:
    previous = sys.getprofile()
    sys.setprofile(_watch_calls)
    try:
        return tracer.trace(module)
    finally:
        sys.setprofile(previous if callable(previous) else None)  # cProfile's cannot be put back.


def trace(module: nn.Module) -> fx.GraphModule | None:
    """A module in eval mode as a graph, or None. Submodules that resist tracing stay whole."""
    # With more arguments, `if mask is None` would be decided once and for all.
    parameters = list(inspect.signature(module.forward).parameters.values())
    if len(parameters) != 1 or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return None
    opaque: set[nn.Module] = set()
    while _is_traceable(module):
        tracer = _Tracer(opaque)
        try:
            graph = _watched_trace(tracer, module)
        except Exception:  # Whatever a model's own code raises on meeting a proxy.
            if tracer.failed is None or tracer.failed in opaque:
                break
            opaque.add(tracer.failed)
        else:
            _drop_rank_assertions(graph)
            return fx.GraphModule(module, graph, type(module).__name__)
    return None
