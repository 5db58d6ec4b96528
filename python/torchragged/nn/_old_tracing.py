"""Which tensors release 0.1.0 folded into each of its layers. Its files do not say.

That release ran a model's code on fx's proxies, and numbered the layers as it met them. The same
is done here to a copy that is then thrown away: no graph from this file is ever run.
"""

import functools
import inspect
import sys
from collections.abc import Container
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from torchragged import _compat
from torchragged.nn._bytecode import instructions
from torchragged.nn._copying import copy_model
from torchragged.nn._part import Part
from torchragged.nn._rewrite import Recipe, rewrite
from torchragged.nn.tracing import WHOLE, augmented, drop_what_is_unused

_OPENED = {nn.AdaptiveAvgPool2d, nn.Conv2d, nn.GroupNorm, nn.Identity}
_OPENED |= {nn.GELU, nn.Hardswish, nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.SiLU}
_TRUSTED_PACKAGES = {"torch", "torchragged", *sys.stdlib_module_names} - {"__main__"}


class Layout(NamedTuple):
    layers: dict[str, Recipe]
    kept: set[str]  # The paths of the tensors and modules that stayed in the graph.


class _Proxy(fx.Proxy):
    """Records `a += b` as the write that it is."""

    def augment(self, operand: Any, name: str) -> Any:
        return augmented(self, operand, name=name)


for _name in "iadd iand ifloordiv imod imul ior ipow isub itruediv ixor".split():
    setattr(_Proxy, f"__{_name}__", functools.partialmethod(_Proxy.augment, name=_name))


@functools.lru_cache(maxsize=1024)
def _was_opened(code: CodeType) -> bool:
    words = {*(step.opname for step in instructions(code).values()), *code.co_names}
    return words.isdisjoint({*WHOLE, "BEFORE_WITH", "SETUP_WITH", "LOAD_SPECIAL"})


def _was_traceable(module: nn.Module) -> bool:
    code = getattr(module.forward, "__code__", None)
    plain = not _compat.has_hooks(module) and "forward" not in vars(module)
    return plain and code is not None and _was_opened(code)


def _watch_calls(frame: FrameType, event: str, _: Any) -> None:
    if event == "call":
        code, package = frame.f_code, frame.f_globals.get("__name__", "").partition(".")[0]
        trusted = package in _TRUSTED_PACKAGES and not code.co_name.startswith("decorate_")
        if not trusted and not _was_opened(code):
            raise fx.proxy.TraceError(f"{code.co_name} stayed whole")


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, whole: Container[nn.Module]) -> None:
        super().__init__()
        self.whole = whole
        self.failed: nn.Module | None = None

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if type(a) is torch.Tensor and a not in self.tensor_attrs:
            raise fx.proxy.TraceError("forward makes a tensor that does not depend on its input")
        return super().create_arg(a)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if m in self.whole or not _was_traceable(m) or type(m).__module__.startswith("torchragged"):
            return True
        return type(m) not in _OPENED and super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if len(args) == 1 and not m.training and _was_traceable(m):
            if type(m) in (nn.Dropout, nn.Dropout2d):
                return args[0]
            if type(m) is nn.BatchNorm2d and m.track_running_stats:
                statistics = m.running_mean, m.running_var
                return F.batch_norm(args[0], *statistics, m.weight, m.bias, eps=m.eps)
            if type(m) is nn.InstanceNorm2d and not m.track_running_stats:
                return F.instance_norm(args[0], weight=m.weight, bias=m.bias, eps=m.eps)
        try:
            return super().call_module(m, forward, args, kwargs)
        except Exception:
            self.failed = m if self.failed is None else self.failed
            raise


@torch.no_grad()
def _trace(module: nn.Module) -> fx.Graph | None:
    parameters = list(inspect.signature(module.forward).parameters.values())
    if len(parameters) != 1 or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return None
    whole: set[nn.Module] = set()
    while _was_traceable(module):
        tracer, previous = _Tracer(whole), sys.getprofile()
        sys.setprofile(_watch_calls)
        try:
            return tracer.trace(module)
        except Exception:  # Whatever a model's own code raises on meeting a proxy.
            if tracer.failed is None or tracer.failed in whole:
                break
            whole.add(tracer.failed)
        finally:
            sys.setprofile(previous if callable(previous) else None)  # Not so cProfile's.
    return None


def _unfused_copy(model: nn.Module) -> nn.Module:
    added = [
        vars(module)[name]
        for module in model.modules()
        if isinstance(vars(module).get("forward"), (Part, fx.GraphModule))
        for name in vars(module).keys() & {"forward", "_apply"}
    ]
    model = copy_model(model, as_none=added)
    for module in model.modules():
        if vars(module).get("forward", module) is None:
            del vars(module)["forward"]
    return model.eval()


def old_layout(model: nn.Module) -> Layout:
    model = _unfused_copy(model)
    graph = _trace(model)
    if graph is None:
        return Layout({}, set())
    drop_what_is_unused(graph)
    called = {}
    for node in graph.find_nodes(op="call_module"):
        layer = called[node.target] = model.get_submodule(node.target)
        known = type(layer).__module__.startswith(("torch.nn", "torchragged"))
        node.meta["untraced"] = not known or next(layer.children(), None) is not None
    traced: Any = SimpleNamespace(graph=graph, called=called, rely_on=lambda _: None)
    layers = {}
    for node, fusion in rewrite(traced, live=False, convolutions=(torch.conv2d,)).items():
        name = str(node.target)
        while hasattr(model, name):
            name += "_again"
        layers[name] = fusion.recipe
    return Layout(layers, {*called, *(node.target for node in graph.find_nodes(op="get_attr"))})
