"""Layers on windows: samples of one size, of which each image has its own number."""

import functools
from typing import Any

from torchragged._batch import RaggedBatch, contents, wrap
from torchragged._overrides.registry import Function
from torchragged._packed import arranged, with_dense_windows
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import MERGE, ROWS
from torchragged._subclass import Handler, Subclass


def _is_dense(arguments: Any) -> bool:
    return not any(
        isinstance(x, Subclass) or (isinstance(x, (tuple, list)) and not _is_dense(x))
        for x in arguments
    )


def dense_on_windows(handler: Handler) -> Handler:
    """For a function that treats dimension 0 as samples. Where only that is ragged, torch's own
    runs on all windows at once."""

    @functools.wraps(handler)
    def either(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
        windows = type(input) is RaggedBatch and shapes.is_ragged_only_in_front(input._shape)
        if not windows or not _is_dense([*args, *kwargs.values()]):
            return handler(func, input, *args, **kwargs)
        packed = contents(input)
        packed = arranged(packed, ROWS + MERGE * (packed.shape.rank - 1))
        result = func(packed.values, *args, **kwargs)
        if isinstance(result, tuple):  # Maxima and their indices.
            return tuple([wrap(*with_dense_windows(packed, part.contiguous())) for part in result])
        return wrap(*with_dense_windows(packed, result.contiguous()))

    return either
