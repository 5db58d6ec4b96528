"""Activation checkpointing inside a compiled graph, whose subgraph must see plain tensors."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import checkpoint

from torchragged import _compat
from torchragged._per_image import map_leaves
from torchragged.batch import RaggedBatch, alias, wrap
from torchragged.overrides.support import Function, override
from torchragged.subclass import UNGUARDED_OVERRIDES

_OPTIONS = (*inspect.signature(checkpoint).parameters, "preserve_rng_state")


class _Parts:
    """A batch on its way into or out of a subgraph."""

    def __init__(self, batch: RaggedBatch) -> None:
        self.values, self.geometry, self.layout = batch.values(), batch._geometry, batch._layout


def _apart(value: Any) -> Any:
    return _Parts(value) if isinstance(value, RaggedBatch) else value


def _together(value: Any) -> Any:
    if not isinstance(value, _Parts):
        return value
    return wrap(alias(value.values), value.geometry, value.layout)


@override(_compat.TRACED_CHECKPOINT, table=UNGUARDED_OVERRIDES)
def traced_checkpoint(
    func: Function, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    options = {name: value for name, value in kwargs.items() if name in _OPTIONS}
    keywords = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
    inputs = map_leaves(_apart, (args, keywords))

    def body() -> Any:
        _compat.enter_subgraph()
        own_args, own_keywords = map_leaves(_together, inputs)
        return map_leaves(_apart, function(*own_args, **own_keywords))

    return map_leaves(_together, checkpoint(body, **options))
