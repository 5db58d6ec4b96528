"""Rewrites a model for inference so that each convolution's epilogue does the work after it."""

import copy
import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchragged import _compat
from torchragged.nn.layers import Conv2d, InstanceNorm, PooledConv2d, SampleNorm
from torchragged.nn.tracing import augmented, trace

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
_CONV = {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def fuse(model: nn.Module) -> nn.Module:
    """Returns a copy of a model for inference, with equal outputs from fewer kernels.

    Batch norm is folded into the convolution before it. A residual sum, an activation and global
    average pooling move into that convolution, and an activation into a group or instance norm.
    The rest stays as it is. The copy is in eval mode, and takes plain tensors too.
    """
    model = copy.deepcopy(model).eval().requires_grad_(False)
    fused = _fuse(model)
    if fused is not model:  # Such as timm's `pretrained_cfg`.
        for name, value in vars(model).items():
            if not name.startswith("_") and not hasattr(fused, name):
                setattr(fused, name, value)
    return fused.eval()


def _fuse(module: nn.Module) -> nn.Module:
    graph = trace(module)
    if graph is not None and _Rewriter(graph).run():
        for name in {node.target for node in graph.graph.nodes if node.op == "call_module"}:
            _fuse_children(graph.get_submodule(name))
        return graph
    _fuse_children(module)
    return module


def _fuse_children(parent: nn.Module) -> None:
    for child in parent.children():
        if next(child.children(), None) is not None:
            fused = _fuse(child)
            if fused is not child:
                # The parent may look at the child's type and contents, so only its call changes.
                vars(child)["forward"] = fused.eval()
                _compat.convert_together(child, fused)


def _is_call(node: fx.Node | None, *targets: Any) -> bool:
    return (
        node is not None and node.op in ("call_function", "call_method") and node.target in targets
    )


def _only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


class _Rewriter:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.graph, self.count = module, module.graph, 0

    def run(self) -> bool:
        """Returns whether anything was fused."""
        for node in list(self.graph.nodes):
            if _is_call(node, torch.conv2d) and node.args:
                self._fuse_convolution(node)
            elif _is_call(node, F.group_norm, F.instance_norm):
                self._fuse_norm(node)
        for node in list(self.graph.nodes):
            if node.op == "get_attr" and not node.users:
                self.graph.erase_node(node)
        self.module.delete_all_unused_submodules()
        self.module.recompile()
        return self.count > 0

    def _constants(self, node: fx.Node) -> dict[str, Any] | None:
        """A call's arguments after the input, by name, unless one is computed by the model."""
        if node.target is torch.conv2d:
            given = {**_CONV, **dict(zip(_CONV, node.args[1:])), **node.kwargs}
        else:
            bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
            bound.apply_defaults()
            given = dict(list(bound.arguments.items())[1:])
        used: list[fx.Node] = []
        fx.map_arg(given, used.append)
        if any(source.op != "get_attr" for source in used):
            return None
        values: Any = fx.map_arg(given, lambda n: operator.attrgetter(str(n.target))(self.module))
        return dict(values)

    def _take_activation(self, chain: list[fx.Node]) -> str | None:
        user = _only_user(chain[-1])
        if not _is_call(user, *_ACTIVATIONS) or user.kwargs.get("approximate", "none") != "none":
            return None
        if user.target is F.hardtanh:  # What nn.ReLU6 calls.
            bounds = self._constants(user) or {}
            if (bounds.get("min_val"), bounds.get("max_val")) != (0, 6):
                return None
        chain.append(user)
        return _ACTIVATIONS[user.target]

    def _take_batch_norm(self, chain: list[fx.Node], conv: dict[str, Any]) -> None:
        user = _only_user(chain[-1])
        norm = self._constants(user) if _is_call(user, F.batch_norm) else None
        if norm is None or norm["training"] or norm["running_mean"] is None:
            return
        chain.append(user)
        scale = (norm["running_var"].double() + norm["eps"]).rsqrt()
        scale = scale if norm["weight"] is None else scale * norm["weight"]
        bias = -norm["running_mean"].double() + (0 if conv["bias"] is None else conv["bias"])
        bias = bias * scale + (0 if norm["bias"] is None else norm["bias"])
        dtype = conv["weight"].dtype
        conv["weight"] = (conv["weight"] * scale.view(-1, 1, 1, 1)).to(dtype)
        conv["bias"] = bias.to(dtype)

    def _take_residual(self, chain: list[fx.Node]) -> fx.Node | None:
        last, user = chain[-1], _only_user(chain[-1])
        adds = _is_call(user, operator.add, torch.add, "add", "add_") and not user.kwargs
        if not adds and not (_is_call(user, augmented) and user.kwargs["name"] == "iadd"):
            return None
        others = [operand for operand in user.args if operand is not last]
        writes_other = user.args[0] is not last and self._may_write(user)
        if len(others) != 1 or not isinstance(others[0], fx.Node) or writes_other:
            return None
        # The convolution moves down to the sum, so nothing on the way may change its input.
        node = chain[0].next
        while node is not user:
            if self._may_write(node):
                return None
            node = node.next
        chain.append(user)
        return others[0]

    def _may_write(self, node: fx.Node) -> bool:
        if node.op == "call_module":
            layer = self.module.get_submodule(str(node.target))
            known = type(layer).__module__.startswith(("torch.nn", "torchragged"))
            return (
                not known or getattr(layer, "inplace", False) or any(True for _ in layer.children())
            )
        name = getattr(node.target, "__name__", str(node.target))
        writes = name.endswith("_") or name == "setitem" or node.target is augmented
        return node.op != "get_attr" and (
            writes or "out" in node.kwargs or bool(node.kwargs.get("inplace"))
        )

    def _take_pool(self, chain: list[fx.Node]) -> bool | None:
        """Whether the global average keeps H and W as ones, or None if there is none."""
        user = _only_user(chain[-1])
        if _is_call(user, F.adaptive_avg_pool2d):
            size = (*user.args[1:], *user.kwargs.values())[0]
            keepdim = True if size in (1, (1, 1), [1, 1]) else None
        elif _is_call(user, torch.mean, "mean"):
            given = {
                "keepdim": False,
                **dict(zip(("dim", "keepdim"), user.args[1:])),
                **user.kwargs,
            }
            dims = given.pop("dim", None)
            spatial = isinstance(dims, (tuple, list)) and set(dims) in ({2, 3}, {-1, -2})
            keepdim = given["keepdim"] if spatial and len(given) == 1 else None
        else:
            keepdim = None
        if not isinstance(keepdim, bool):
            return None
        chain.append(user)
        return keepdim

    def _fuse_convolution(self, node: fx.Node) -> None:
        conv, chain = self._constants(node), [node]
        if conv is None:
            return
        self._take_batch_norm(chain, conv)
        residual = self._take_residual(chain)
        place = node if residual is None else chain[-1]
        activation = self._take_activation(chain)
        keepdim = self._take_pool(chain)
        if len(chain) == 1:
            return
        weight, bias = conv.pop("weight"), conv.pop("bias")
        shape = weight.shape[1] * conv["groups"], weight.shape[0], tuple(weight.shape[2:])
        options = {**conv, "activation": activation, "device": "meta"}
        layer = (
            Conv2d(*shape, **options)
            if keepdim is None
            else PooledConv2d(*shape, keepdim=keepdim, **options)
        )
        self._replace(chain, place, _holding(layer, weight, bias), residual)

    def _fuse_norm(self, node: fx.Node) -> None:
        norm, chain = self._constants(node), [node]
        activation = self._take_activation(chain)
        if norm is None or activation is None:
            return
        if norm.get("running_mean") is not None or not norm.get("use_input_stats", True):
            return
        weight = norm["weight"]
        groups = norm.get("num_groups", 1 if weight is None else len(weight))
        channels = groups if weight is None else len(weight)
        kind = SampleNorm if node.target is F.group_norm else InstanceNorm
        layer = kind(groups, channels, norm["eps"], activation=activation, device="meta")
        self._replace(chain, node, _holding(layer, weight, norm["bias"]), None)

    def _replace(
        self, chain: list[fx.Node], place: fx.Node, layer: nn.Module, residual: fx.Node | None
    ) -> None:
        name = f"fused_{self.count}"
        while hasattr(self.module, name):
            name += "_again"
        self.count += 1
        self.module.add_submodule(name, layer)
        inputs = chain[0].args[:1] + (() if residual is None else (residual,))
        with self.graph.inserting_before(place):
            chain[-1].replace_all_uses_with(self.graph.call_module(name, inputs))
        for node in reversed(chain):
            self.graph.erase_node(node)


def _holding(layer: nn.Module, weight: Tensor | None, bias: Tensor | None) -> nn.Module:
    for name, value in (("weight", weight), ("bias", bias)):
        setattr(layer, name, None if value is None else nn.Parameter(value, requires_grad=False))
    return layer
