"""Registering handlers, and reading the arguments that many of them share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, unwrap
from torchragged._dim import make_dim, sides
from torchragged._layout import NCHW
from torchragged._subclass import BATCH_OVERRIDES, Handler, Table, plain, unsupported

Function = Callable[..., Any]


def named(names: str, spaces: Sequence[Any] = (torch, Tensor, F, torch.special)) -> list[Function]:
    """Every function and method of these names. A name that torch drops simply finds nothing."""
    found = [getattr(space, name, None) for name in names.split() for space in spaces]
    return [function for function in found if callable(function)]


def methods(names: str) -> list[Function]:
    return named(names, [Tensor])


def getters(names: str) -> list[Function]:
    return [getattr(Tensor, name).__get__ for name in names.split() if hasattr(Tensor, name)]


def override(
    *functions: Function | str, table: Table = BATCH_OVERRIDES
) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for function in functions:
            if table.setdefault(function, handler) is not handler:
                raise AssertionError(f"{function} has two handlers")
        return handler

    return register


def batch_of(value: Any, what: str) -> RaggedBatch:
    """Guards against a call whose batch is some argument other than the one that may be."""
    if not isinstance(value, RaggedBatch):
        unsupported(f"{what} with a batch in this position")
    return value


def dense(value: Any, what: str) -> Any:
    """An argument, such as a weight, that all images share."""
    if isinstance(value, RaggedBatch):
        unsupported(f"{what} with a batch in this position")
    return value


def rank_of(batch: RaggedBatch) -> int:
    return batch._layout.rank(plain(batch).dim())


def axis_of(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range for a batch of {rank} dimensions")
    return dim % rank


def axes_of(dims: Any, rank: int) -> list[int]:
    axes = [axis_of(dim, rank) for dim in (dims if isinstance(dims, (tuple, list)) else [dims])]
    if len(set(axes)) != len(axes):
        raise RuntimeError(f"a dimension appears twice in {dims}")
    return axes


def shape_of(batch: RaggedBatch) -> tuple[Any, ...]:
    channels, geometry, lead = tuple(plain(batch).shape[1:]), batch._geometry, batch._layout.lead
    if batch._layout.flat:
        length = make_dim(geometry.areas() * channels[lead])
        return geometry.count, *channels[:lead], length, *channels[lead + 1 :]
    return geometry.count, *channels[:lead], *sides(geometry), *channels[lead:]


def nchw(value: Any, what: str) -> Tensor:
    """The [P, C] values of an [N, C, H, W] batch."""
    values = unwrap(batch_of(value, what))
    if value._layout != NCHW or values.dim() != 2:
        unsupported(f"{what} of anything but [N, C, H, W]")
    return values


def planes(value: Any, what: str) -> Tensor:
    """The packed values of a batch whose last two axes are H and W."""
    values = unwrap(batch_of(value, what))
    if value._layout.flat or value._layout.lead != values.dim() - 1:
        unsupported(f"{what} where the last two dimensions are not H and W")
    return values


def pair(value: Any) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)):
        return value, value
    if len(value) not in (1, 2):
        raise RuntimeError(f"expected one value or two, for H and W, but got {len(value)}")
    return value[0], value[-1]


def spread(args: tuple[Any, ...], keyword: Any = None) -> tuple[Any, ...]:
    """Sizes or axes given as `f(1, 2)`, as `f((1, 2))` or by keyword."""
    if keyword is not None:
        return tuple(keyword)
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], (tuple, list)) else args


def convert(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)
