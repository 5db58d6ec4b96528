"""Lets a handler that stands for several of torch's functions call them in turn."""

from typing import Any

from torchragged._batch import RaggedBatch, contents
from torchragged._overrides.registry import Function
from torchragged._shape.dim import Dim


def call(func: Function, *args: Any, **kwargs: Any) -> Any:
    """As `func(*args, **kwargs)` runs outside the guard, whether or not it is given a batch."""
    kinds = [type(x) for arg in args for x in (arg if isinstance(arg, list) else [arg])]
    for kind in (RaggedBatch, Dim):
        if kind in kinds:
            return kind.__torch_function__(func, (kind,), args, kwargs)
    return func(*args, **kwargs)


def rank_of(tensor: Any) -> int:
    return tensor._shape.rank if isinstance(tensor, RaggedBatch) else tensor.dim()


def size_of(tensor: Any, dim: int) -> Any:
    if isinstance(tensor, RaggedBatch):
        return contents(tensor).size(tensor._shape.axis(dim))
    return tensor.shape[dim]


def values_of(tensor: Any) -> Any:
    """For its dtype or device."""
    return contents(tensor).values if isinstance(tensor, RaggedBatch) else tensor
