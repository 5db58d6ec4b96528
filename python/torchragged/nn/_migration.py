"""Opens the state dicts and the partly fused models that release 0.1.0 stored."""

import functools
import gc
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchragged import _compat, _dynamo
from torchragged.nn._old_tracing import old_layout
from torchragged.nn._part import member
from torchragged.nn._rewrite import Recipe, fold
from torchragged.nn.tracing import ON_OLD_GRAPH

_FOLDED_KEY = re.compile(r"fused_\d+(_again)*\.(weight|bias)")


def _keys(name: str, recipe: Recipe) -> list[str]:
    """Those of a fused layer's weight and bias, as far as it has them."""
    has = recipe.paths[0], any(recipe.paths[1:])
    return [f"{name}.{key}" for key, present in zip(("weight", "bias"), has) if present]


def unfold_old_state(fused: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict` on a model that is its own class."""
    unfold(fused, fused, state, prefix)


def unfold(fused: nn.Module, model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Gives a state dict the model's keys, if it has layers that only the release made."""
    given = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    if not any(map(_FOLDED_KEY.fullmatch, given)):
        return
    own = fused.state_dict()
    if given.keys() <= own.keys():
        return
    layers, kept = old_layout(model)
    folded = {key for name, recipe in layers.items() for key in _keys(name, recipe)}
    if folded != set(filter(_FOLDED_KEY.fullmatch, given)) - model.state_dict().keys():
        return  # It is some other model's, which torch reports.

    def was_kept(key: str) -> bool:
        return key in kept or any(key.startswith(f"{path}.") for path in kept)

    known = {key: value for key, value in given.items() if was_kept(key)}
    for name, recipe in sorted(layers.items(), key=lambda item: len(item[1].paths)):
        _solve(known, name, recipe, given)
    for key in folded:
        del state[prefix + key]
    # The release dropped what its graph did not use, such as a classifier's head in an encoder.
    listed = model.state_dict().keys()
    unused = {key: own[key] for key in own.keys() & listed - given.keys() if not was_kept(key)}
    for key, value in {**unused, **known}.items():
        state[prefix + key] = value
    for key in known.keys() - listed - own.keys():  # fx made buffers of plain attributes.
        if isinstance(tensor := _find(model, key), Tensor):
            tensor.detach().copy_(state.pop(prefix + key))


def _find(model: Any, path: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), model)


def _solve(known: dict[str, Any], name: str, recipe: Recipe, given: Mapping[str, Any]) -> None:
    """Adds tensors that fold to a stored layer's. Those that are known already stay as they are."""
    stored = [given[key] for key in _keys(name, recipe)]
    paths: Any = recipe.paths
    if len(paths) == 2:
        for path, value in zip(filter(None, paths), stored):
            known.setdefault(path, value)
    else:
        weight, bias = (tensor.double() for tensor in stored)
        zeros, ones = torch.zeros_like(bias), torch.ones_like(bias)
        neutral = weight, zeros, zeros, ones - recipe.eps, ones, zeros
        free = [path is not None and path not in known for path in paths]
        values = [known[p].double() if p in known else other for p, other in zip(paths, neutral)]
        if not free[0]:  # Other code uses the convolution too, so the norm has to make up for it.
            ratio = (weight * values[0]).sum((1, 2, 3)) / values[0].square().sum((1, 2, 3))
            ratio = ratio.nan_to_num(1)
            if free[4]:
                values[4] = ratio * (values[3] + recipe.eps).sqrt()
            elif free[3]:
                values[3] = (values[4] / ratio).square() - recipe.eps
        scale = values[4] * (values[3] + recipe.eps).rsqrt()
        inverse = torch.where(scale == 0, 0, 1 / scale)
        values[0] = weight * inverse.view(-1, 1, 1, 1) if free[0] else values[0]
        lacking = bias - fold(values, recipe.eps)[1]
        for index, factor in (5, ones), (1, inverse), (2, -inverse):
            if free[index]:
                values[index] = values[index] + lacking * factor
                break
        known.update({p: v.to(stored[0].dtype) for p, v, new in zip(paths, values, free) if new})
    again = fold([path and known[path] for path in paths], recipe.eps, torch.float64)
    for ours, theirs in zip([tensor for tensor in again if tensor is not None], stored):
        # A tensor may have been converted since it was folded in float32.
        tolerance = 8 * max(torch.finfo(theirs.dtype).eps, torch.finfo(torch.float32).eps)
        if (ours - theirs).abs().max() > tolerance * theirs.abs().max().clamp(min=1):
            raise RuntimeError(
                f"torchragged.fuse: {name} in this state dict disagrees with the other uses of "
                f"{paths[0]}. Load the original model's weights instead"
            )


class FirstCall:
    """A hook in each unpickled graph, which may turn out to be the `forward` of a module.

    No code of ours runs once pickle has made that module, so this is the first chance to find it.
    """

    done = False

    def __call__(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            _link_parts()
        elif not self.done:
            _link_parts()
            self.done = True


def _watch(graph_module: nn.Module) -> None:
    for name, layer in graph_module.named_children():
        if _FOLDED_KEY.fullmatch(f"{name}.weight") and not hasattr(layer, "_first_call"):
            hook = vars(layer)["_first_call"] = FirstCall()
            layer.register_forward_pre_hook(hook)


ON_OLD_GRAPH.append(_watch)


@_dynamo.constant_while_tracing  # So that it runs, and is not traced.
def _link_parts() -> None:
    """The release tied each such module to its graph with a partial, and with nothing else."""
    for tie in gc.get_referrers(_compat._apply_to_both):
        if type(tie) is functools.partial and tie.args and not hasattr(tie, "linked"):
            vars(tie)["linked"] = True
            _link(*tie.args)


def _link(module: nn.Module, graph: fx.GraphModule) -> None:
    """Copies the module's weights into its graph, now and whenever others are loaded."""
    stored = {name for name, layer in graph.named_children() if hasattr(layer, "_first_call")}
    for name in stored:
        member(graph, name)._first_call.done = True
    layers = old_layout(module).layers
    if layers.keys() != stored:
        warnings.warn(_unlinked(module), stacklevel=1)
        module.register_load_state_dict_pre_hook(_refuse)
        return
    copies = [(_keys(name, recipe), recipe) for name, recipe in layers.items()]
    for node in graph.graph.find_nodes(op="get_attr"):
        if isinstance(_find(module, node.target), Tensor):
            copies.append(([node.target], Recipe((node.target, None), 0)))
    for keys, recipe in copies:
        refold = functools.partial(_refold, module, keys, recipe)
        refold()
        for owner in {path.rpartition(".")[0] for path in recipe.paths if path}:
            member(module, owner).register_load_state_dict_post_hook(refold)


@torch.inference_mode()
def _refold(module: nn.Module, keys: list[str], recipe: Recipe, *_: Any) -> None:
    tensors = fold([member(module, path) for path in recipe.paths], recipe.eps, torch.float64)
    for key, value in zip(keys, [tensor for tensor in tensors if tensor is not None]):
        member(module.forward, key).copy_(value)


def _unlinked(module: nn.Module) -> str:
    return (
        f"torchragged.fuse: {type(module).__name__} has changed since release 0.1.0 fused it, and "
        "runs with the weights of that time. To give it others, fuse the original model again"
    )


def _refuse(module: nn.Module, *_: Any) -> None:
    raise RuntimeError(_unlinked(module))
