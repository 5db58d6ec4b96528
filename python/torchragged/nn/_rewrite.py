"""Finds the patterns in a traced graph, and puts one call in the place of each."""

import inspect
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchragged._ops.reduce import wide_type
from torchragged.nn import functional
from torchragged.nn.layers import batch_norm_layer, instance_norm_layer
from torchragged.nn.tracing import Trace, augmented

_ACTIVATIONS = {
    F.relu: "relu",
    torch.relu: "relu",
    torch.relu_: "relu",
    "relu": "relu",
    "relu_": "relu",
    F.relu6: "relu6",
    F.hardtanh: "relu6",
    torch.sigmoid: "sigmoid",
    "sigmoid": "sigmoid",
    F.silu: "silu",
    F.gelu: "gelu",
    F.hardswish: "hardswish",
}
CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d
_ADAPTIVE_POOLS = F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d
_GLOBAL_POOLS = (
    functional.global_avg_pool1d,
    functional.global_avg_pool2d,
    functional.global_avg_pool3d,
)
_CONV = {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
# torch ends the name of whatever writes to an argument with `_`, but for these, which may.
_QUIET_WRITERS = ("setitem", "batch_norm", "instance_norm", "embedding", "rrelu", "fake_quant")


class Recipe(NamedTuple):
    """The paths of the tensors that `fold` takes, None for those that the model lacks."""

    paths: tuple[str | None, ...]
    eps: float


class Fusion(NamedTuple):
    """All that defines a fused layer."""

    kind: str
    options: dict[str, Any]
    recipe: Recipe


def fold(
    tensors: Sequence[Any], eps: float, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor | None]:
    """A weight and a bias, with batch norm's mean, variance, weight and bias if those follow."""
    weight, bias = tensors[0], tensors[1]
    if len(tensors) == 2:
        return weight, bias
    mean, variance, gain, shift = tensors[2:]
    dtype = dtype or wide_type(weight.dtype)
    scale = (variance.to(dtype) + eps).rsqrt()
    scale = scale if gain is None else scale * gain
    bias = (-mean.to(dtype) if bias is None else bias - mean.to(dtype)) * scale
    bias = bias if shift is None else bias + shift
    return (weight * scale.view(-1, *[1] * (weight.dim() - 1))).to(weight.dtype), bias.to(
        weight.dtype
    )


def is_call(node: fx.Node | None, *targets: Any) -> bool:
    return (
        node is not None and node.op in ("call_function", "call_method") and node.target in targets
    )


def only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _by_name(node: Any) -> dict[str, Any]:
    """A call's arguments after the first."""
    if node.target in CONVOLUTIONS:
        return {**_CONV, **dict(zip(_CONV, node.args[1:])), **node.kwargs}
    if not inspect.isfunction(node.target):
        return dict(node.kwargs)
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def _constants(node: fx.Node, tensors: Sequence[str] = ()) -> dict[str, Any] | None:
    """`_by_name`, if the named tensors are stored ones and the rest is not computed."""
    given = _by_name(node)
    computed: list[fx.Node] = []
    fx.map_arg({name: given[name] for name in given if name not in tensors}, computed.append)
    stored = all(given.get(name) is None or given[name].op == "get_attr" for name in tensors)
    return given if node.args and stored and not computed else None


def activation_of(node: Any) -> str | None:
    given = _constants(node) if is_call(node, *_ACTIVATIONS) else None
    if given is None or given.get("approximate", "none") != "none":
        return None
    # nn.ReLU6 calls hardtanh.
    if node.target is F.hardtanh and (given["min_val"], given["max_val"]) != (0, 6):
        return None
    return _ACTIVATIONS[node.target]


def average_keeps_sides(node: Any, sides: int) -> bool | None:
    """Whether a global average keeps the sides as ones, or None if the node is none."""
    keepdim = None
    if is_call(node, _ADAPTIVE_POOLS[sides - 1]):
        size = node.args[1] if len(node.args) > 1 else node.kwargs.get("output_size")
        keepdim = True if size in (1, (1,) * sides, [1] * sides) else None
    elif is_call(node, _GLOBAL_POOLS[sides - 1]):
        keepdim = _by_name(node)["keepdim"] if _by_name(node)["mask"] is None else None
    elif is_call(node, torch.mean, "mean"):
        given = {"keepdim": False, **dict(zip(("dim", "keepdim"), node.args[1:])), **node.kwargs}
        dims = given.pop("dim", None)
        dims = set(dims if isinstance(dims, (tuple, list)) else [dims])
        spatial = dims in (set(range(2, 2 + sides)), set(range(-sides, 0)))
        keepdim = given["keepdim"] if spatial and len(given) == 1 else None
    return keepdim if isinstance(keepdim, bool) else None


def works_in_place(layer: nn.Module) -> bool:
    """Whether one of torch's layers writes to its input or its weight."""
    return bool(getattr(layer, "inplace", False) or getattr(layer, "max_norm", None))


def may_write(node: fx.Node, traced: Trace) -> bool:
    """Whether a node may change a tensor that exists before it runs."""
    if not node.op.startswith("call") or node.meta.get("fused") or node.meta.get("layer"):
        return False
    if node.meta.get("untraced") or node.target is augmented:
        return True
    if node.op == "call_module":
        return works_in_place(traced.called[str(node.target)])
    name, given = getattr(node.target, "__name__", str(node.target)), _by_name(node)
    if node.target is F.batch_norm:
        return given["training"] is not False
    if node.target is F.instance_norm:
        return given["running_mean"] is not None
    if name.endswith("_") or any(writer in name for writer in _QUIET_WRITERS):
        return True
    return given.get("out") is not None or given.get("inplace", False) is not False


def rewrite(
    traced: Trace, *, live: bool, convolutions: tuple[Any, ...] = CONVOLUTIONS
) -> dict[fx.Node, Fusion]:
    """The new nodes, whose targets the caller sets. `live` ones are passed the model's tensors."""
    rewriter = _Rewriter(traced, live)
    for node in list(traced.graph.nodes):
        if is_call(node, *convolutions):
            rewriter.fuse_convolution(node)
        elif is_call(node, F.group_norm, F.instance_norm):
            rewriter.fuse_norm(node)
    for node in list(traced.graph.nodes):
        if node.op == "get_attr" and not node.users:
            traced.graph.erase_node(node)
        elif node.meta.get("layer"):
            node.target = batch_norm_layer if node.target is F.batch_norm else instance_norm_layer
            node.update_kwarg("sides", int(node.meta["layer"]))
    return rewriter.fusions


class _Rewriter:
    def __init__(self, traced: Trace, live: bool) -> None:
        self.traced, self.graph, self.live = traced, traced.graph, live
        self.fusions: dict[fx.Node, Fusion] = {}

    def _can_wait(self, chain: list[fx.Node], until: fx.Node) -> bool:
        """Whether the convolution's operands are sure to be the same at a later node."""
        node, between = chain[0].next, []
        while node is not until:
            between.append(node)
            node = node.next
        if any(may_write(node, self.traced) for node in between):
            return False
        for node in between:
            if node.op == "call_module" and node not in self.fusions:
                self.traced.rely_on(self.traced.called[str(node.target)])
        return True

    def _take_activation(self, chain: list[fx.Node]) -> str | None:
        user = only_user(chain[-1])
        if (activation := activation_of(user)) is not None:
            chain.append(user)
        return activation

    def _take_batch_norm(
        self, chain: list[fx.Node], sides: int
    ) -> tuple[list[fx.Node | None], float]:
        user, names = only_user(chain[-1]), ("running_mean", "running_var", "weight", "bias")
        norm = _constants(user, names) if is_call(user, F.batch_norm) else None
        if norm is None or norm["training"] or norm["running_mean"] is None:
            return [], 0
        if user.meta.get("layer", sides) != sides or (
            self.live and not self._can_wait(chain, user)
        ):
            return [], 0
        chain.append(user)
        return [norm[name] for name in names], norm["eps"]

    def _take_residual(self, chain: list[fx.Node]) -> fx.Node | None:
        last, user = chain[-1], only_user(chain[-1])
        adds = is_call(user, operator.add, torch.add, "add", "add_") and not user.kwargs
        if not adds and not (is_call(user, augmented) and user.kwargs["name"] == "iadd"):
            return None
        others = [operand for operand in user.args if operand is not last]
        writes_other = user.args[0] is not last and may_write(user, self.traced)
        if len(others) != 1 or not isinstance(others[0], fx.Node) or writes_other:
            return None
        if not self._can_wait(chain, user):
            return None
        chain.append(user)
        return others[0]

    def _take_pool(self, chain: list[fx.Node], sides: int) -> bool | None:
        user = only_user(chain[-1])
        if (keepdim := average_keeps_sides(user, sides)) is not None:
            chain.append(user)
        return keepdim

    def fuse_convolution(self, node: fx.Node) -> None:
        options, chain = _constants(node, ("weight", "bias")), [node]
        if options is None:
            return
        sides = 1 + CONVOLUTIONS.index(node.target)
        statistics, eps = self._take_batch_norm(chain, sides)
        residual = self._take_residual(chain)
        place = chain[-1] if self.live or residual is not None else node
        options["keeps_dtype"] = residual is not None and may_write(place, self.traced)
        options["activation"] = self._take_activation(chain)
        keepdim = self._take_pool(chain, sides)
        if keepdim is not None:
            options["keepdim"] = keepdim
        if len(chain) > 1:
            tensors = [options.pop("weight"), options.pop("bias"), *statistics]
            kind = "conv" if keepdim is None else "pooled"
            self._replace(chain, place, residual, tensors, eps, kind, options)

    def fuse_norm(self, node: fx.Node) -> None:
        norm, chain = _constants(node, ("weight", "bias")), [node]
        activation = self._take_activation(chain)
        if norm is None or activation is None or not norm.get("use_input_stats", True):
            return
        options = {"groups": norm.get("num_groups"), "eps": norm["eps"], "activation": activation}
        options["layer_sides"] = node.meta.get("layer")
        self._replace(chain, node, None, [norm["weight"], norm["bias"]], 0, "norm", options)

    def _replace(
        self,
        chain: list[fx.Node],
        place: fx.Node,
        residual: fx.Node | None,
        tensors: list[Any],
        eps: float,
        kind: str,
        options: dict[str, Any],
    ) -> None:
        inputs = chain[0].args[:1] + (() if residual is None else (residual,))
        with self.graph.inserting_before(place):
            given: Any = {"tensors": tuple(tensors)} if self.live else {}
            fused = self.graph.call_module(f"fused_{len(self.fusions)}", inputs, given)
        fused.meta["fused"] = True
        chain[-1].replace_all_uses_with(fused)
        for node in reversed(chain):
            self.graph.erase_node(node)
        paths = tuple(tensor and tensor.target for tensor in tensors)
        plain = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
        self.fusions[fused] = Fusion(kind, plain, Recipe(paths, eps))
