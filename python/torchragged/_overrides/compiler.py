"""Activation checkpointing inside a compiled graph, whose subgraph must see plain tensors."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import checkpoint

from torchragged import _compat, _dynamo
from torchragged._batch import RaggedBatch, alias, unwrap, wrap
from torchragged._nests import map_leaves
from torchragged._overrides.registry import Function, override
from torchragged._shape.geometry import Geometry
from torchragged._shape.shape import Shape
from torchragged._subclass import UNGUARDED_OVERRIDES

_OPTIONS = (*inspect.signature(checkpoint).parameters, "preserve_rng_state")
_PARTS = "parts of a RaggedBatch"


def _apart(tree: Any) -> Any:
    """Each batch as a tuple: torch 2.11 lets no other object out of a subgraph."""

    def parts(x: Any) -> Any:
        if not isinstance(x, RaggedBatch):
            return x
        with _compat.as_packed():
            values, geometry = alias(unwrap(x)), x._geometry
        return _PARTS, values, geometry.sizes, geometry.extent, geometry.ones, *x._shape

    return map_leaves(parts, tree)


def _are_parts(value: Any) -> bool:
    return type(value) is tuple and len(value) == 8 and type(value[0]) is str and value[0] == _PARTS


def _together(tree: Any) -> Any:
    def batch(x: Any) -> Any:
        return wrap(alias(x[1]), Geometry(*x[2:5]), Shape(*x[5:])) if _are_parts(x) else x

    return map_leaves(batch, tree, is_leaf=_are_parts)


@override(_dynamo.TRACED_CHECKPOINT, table=UNGUARDED_OVERRIDES)
def traced_checkpoint(
    func: Function, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    options = {name: value for name, value in kwargs.items() if name in _OPTIONS}
    keywords = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
    inputs = _apart((args, keywords))

    def body() -> Any:
        _dynamo.enter_subgraph()
        own_args, own_keywords = _together(inputs)
        return _apart(function(*own_args, **own_keywords))

    return _together(checkpoint(body, **options))
