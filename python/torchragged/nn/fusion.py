"""Rewrites a model for inference so that each convolution's epilogue does the work after it."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchragged.nn._copying import copy_model
from torchragged.nn._guards import reachable
from torchragged.nn._migration import unfold_old_state
from torchragged.nn._part import Part, member
from torchragged.nn._rewrite import CONVOLUTIONS, Fusion, may_write, rewrite
from torchragged.nn._whole import FusedModel, settings
from torchragged.nn.tracing import METADATA, Trace, only_runs_forward, trace

# Their results share no memory with their operands.
_FRESH: set[Any] = {*CONVOLUTIONS, F.batch_norm, F.group_norm, F.instance_norm, F.linear}
_FRESH |= {"sum", "mean", "size", operator.sub, operator.truediv}


def fuse(model: nn.Module) -> nn.Module:
    """Returns a copy of a model for inference, with equal outputs from fewer kernels.

    Batch norm is folded into the convolution before it. A residual sum, an activation and global
    average pooling move into that convolution, and an activation into a group or instance norm.
    The rest stays as it is, and so does any code that a graph is not proven to repeat. The copy is
    in eval mode, and takes plain tensors too.
    """
    model = copy_model(model).eval().requires_grad_(False)
    traced = trace(model) if only_runs_forward(model) else None
    fusions = {} if traced is None else rewrite(traced, live=False)
    if traced is None or not fusions or not _can_fold_for_good(traced, fusions):
        _fuse_in_place(model)
        if not isinstance(model, FusedModel):
            model.register_load_state_dict_pre_hook(unfold_old_state)
        return model
    for module in traced.called.values():
        _fuse_in_place(module)
    return FusedModel(model, traced, fusions)


def _fuse_in_place(module: nn.Module) -> None:
    """Other code may look at the module's type and contents, so only its call changes."""
    rest = list(module.children())
    if not rest or isinstance(vars(module).get("forward"), Part):
        return
    if "forward" not in vars(module) and (part := Part(module)).fused is not None:
        vars(module)["forward"], rest = part, part.whole
    for child in rest:
        _fuse_in_place(child)


def _memory(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _can_fold_for_good(traced: Trace, fusions: dict[fx.Node, Fusion]) -> bool:
    """Whether nothing that stays can change, or would miss, the modules that the graph took in."""
    model = traced.root
    staying = reachable([traced.called, settings(model)])
    paths = {path for fusion in fusions.values() for path in fusion.recipe.paths if path}
    folded = {id(memory): memory for memory in (_memory(member(model, path)) for path in paths)}
    tensors = [value for value in staying.values() if isinstance(value, Tensor)]
    if traced.entered & staying.keys() or any(id(_memory(t)) in folded for t in tensors):
        return False
    aliases: set[fx.Node] = set()
    for node in traced.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            name = node.target.partition(".")[0]
            if name == "meta" or hasattr(FusedModel, name):
                return False
        if node.op == "get_attr":
            if id(_memory(member(model, node.target))) in folded:
                aliases.add(node)
        elif aliases.intersection(node.all_input_nodes):
            if node.op == "output" or may_write(node, traced):
                return False
            metadata = node.target is getattr and node.args[1] in METADATA
            fresh = node in fusions or "layer" in node.meta or node.target in _FRESH
            if node.target in (operator.add, operator.mul):  # On tuples, these keep the items.
                used = aliases.intersection(node.all_input_nodes)
                fresh = all(each.op == "get_attr" and each in node.args for each in used)
            if not (metadata or fresh):
                aliases.add(node)
    return True
