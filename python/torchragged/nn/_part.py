"""The fused `forward` of a module that other code can see and change.

It holds no weights. It folds the module's own on each call, and runs the module's own `forward`
whenever something that the trace relied on is no longer so.
"""

from typing import Any

from torch import Tensor, fx, nn

from torchragged import _compat
from torchragged.nn import layers
from torchragged.nn._blocks import may_run
from torchragged.nn._guards import Guards
from torchragged.nn._rewrite import Fusion, fold, rewrite
from torchragged.nn._shortcuts import shortened
from torchragged.nn.layers import InstanceNorm, SampleNorm
from torchragged.nn.tracing import is_inert, trace


class _Live(layers._Fused):
    eps: float

    def forward(self, input: Tensor, residual: Any = None, *, tensors: Any = ()) -> Tensor:
        weight, bias = fold(tensors, self.eps)
        return self._convolve(input, residual, weight, bias)


class LiveConv1d(_Live, layers.Conv1d):
    pass


class LiveConv2d(_Live, layers.Conv2d):
    pass


class LiveConv3d(_Live, layers.Conv3d):
    pass


class LivePooledConv1d(_Live, layers.PooledConv1d):
    pass


class LivePooledConv2d(_Live, layers.PooledConv2d):
    pass


class LivePooledConv3d(_Live, layers.PooledConv3d):
    pass


# By kind and whether it is live, for one to three sides.
_CONVOLUTIONS = {
    ("conv", False): (layers.Conv1d, layers.Conv2d, layers.Conv3d),
    ("conv", True): (LiveConv1d, LiveConv2d, LiveConv3d),
    ("pooled", False): (layers.PooledConv1d, layers.PooledConv2d, layers.PooledConv3d),
    ("pooled", True): (LivePooledConv1d, LivePooledConv2d, LivePooledConv3d),
}


class LiveSampleNorm(SampleNorm):
    def forward(self, input: Tensor, *, tensors: Any = ()) -> Tensor:
        return self._normalize(input, *tensors)


class LiveInstanceNorm(LiveSampleNorm, InstanceNorm):
    pass


def empty_layer(fusion: Fusion, weight: Any, *, live: bool) -> nn.Module:
    """A layer of the shape of `weight` that has no tensors yet."""
    options = {**fusion.options, "device": "meta"}
    layer: Any
    if fusion.kind == "norm":
        groups, sides = options.pop("groups"), options.pop("layer_sides")
        kinds = (LiveSampleNorm, LiveInstanceNorm) if live else (SampleNorm, InstanceNorm)
        channels = (groups or 1) if weight is None else len(weight)
        layer = kinds[groups is None](groups or channels, channels, **options)
        layer._takes_one_image, layer._sides = sides is not None, sides
    else:
        keeps_dtype = options.pop("keeps_dtype")
        shape = weight.shape[1] * options["groups"], weight.shape[0], tuple(weight.shape[2:])
        layer = _CONVOLUTIONS[fusion.kind, live][weight.dim() - 3](*shape, **options)
        layer._needs_batch = len(fusion.recipe.paths) > 2 and weight.dim() != 4
        layer._keeps_dtype = keeps_dtype
        if live:
            layer.eps = fusion.recipe.eps
    layer.weight = layer.bias = None
    return layer.eval()


def member(module: Any, path: str | None) -> Any:
    if path is None:
        return None
    for name in filter(None, path.split(".")):
        module = getattr(module, name)
    return module


class Part(nn.Module):
    """Stands in a module's `forward` attribute. `fused` is None if there was nothing to fuse."""

    source: nn.Module

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        vars(self)["source"] = source  # Not as a child, since it is the parent.
        self.fused: fx.GraphModule | None = None
        traced = trace(source)
        fusions = {} if traced is None else rewrite(traced, live=True)
        if traced is None or not (fusions or shortened(source, traced.graph)):
            return
        self.whole = list(traced.called.values())
        for module in filter(is_inert, self.whole):
            traced.rely_on(module)
        self.guards = Guards(traced.guards.values())
        self.fused = fx.GraphModule(nn.Module(), fx.Graph(), type(source).__name__).eval()
        vars(self.fused)["source"] = source
        for node in traced.graph.nodes:
            if node in fusions:
                weight = member(source, fusions[node].recipe.paths[0])
                self.fused.add_module(node.target, empty_layer(fusions[node], weight, live=True))
            elif node.op in ("get_attr", "call_module"):
                node.target = f"source.{node.target}"
        self.fused.graph = traced.graph
        self.shorter = shortened(self.fused, traced.graph)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plain = len(args) == 1 and not kwargs and not _compat.has_global_hooks()
        if self.fused is not None and plain and self.guards.hold():
            if self.shorter is not None and may_run():
                return self.shorter(self.fused, *args)
            return self.fused.forward(*args)
        return type(self.source).forward(self.source, *args, **kwargs)

    def __getstate__(self) -> Any:
        """Guards name globals and closures, which do not pickle, so a copy traces again."""
        return self.source, {k: v for k, v in vars(self.source).items() if v is not self}

    def __setstate__(self, state: Any) -> None:
        source, contents = state
        if not vars(source):  # It is waiting for this object, which is part of its state.
            vars(source).update(contents)
        Part.__init__(self, source)
