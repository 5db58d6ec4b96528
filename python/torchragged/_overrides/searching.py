"""Which values a batch holds, and where. As on a dense batch, these span all its images."""

from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, wrap_like
from torchragged._overrides.arguments import batch_of, dense, refuse
from torchragged._overrides.registry import Function, named, override
from torchragged._overrides.reshape import flattened
from torchragged._packed import Packed, permute, unsqueeze, with_batch_at
from torchragged._shape.shape import BATCH
from torchragged._shape.tables import upload
from torchragged._subclass import name_of, unsupported


def _whole_batch(input: Any, what: str) -> Packed:
    """Without a batch axis, each item would have an answer of its own length."""
    packed = contents(batch_of(input, what))
    if packed.shape.batch_axis() is None and packed.geometry.count > 1:
        refuse(f"{what} without a batch axis", packed)
    return packed


@override(*named("unique"))
def unique(
    func: Function,
    input: Any,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: Any = None,
) -> Any:
    if dim is not None:
        unsupported("unique along a dimension")
    values = _whole_batch(input, "unique").values
    found = torch.unique(values, sorted, return_inverse, return_counts)
    return (found[0], wrap_like(found[1], input), *found[2:]) if return_inverse else found


@override(*named("histc"))
def histc(func: Function, input: Any, *args: Any, **kwargs: Any) -> Tensor:
    return func(_whole_batch(input, "histc").values, *args, **kwargs)


@override(torch.isin)
def isin(func: Function, elements: Any, test_elements: Any, **kwargs: Any) -> Tensor:
    values = contents(batch_of(elements, "isin")).values
    return wrap_like(func(values, dense(test_elements, "isin"), **kwargs), elements)


@override(torch.bucketize)
def bucketize(func: Function, input: Any, boundaries: Tensor, **kwargs: Any) -> Tensor:
    values = contents(batch_of(input, "bucketize")).values.contiguous()
    return wrap_like(func(values, dense(boundaries, "bucketize"), **kwargs), input)


def _coordinates(packed: Packed) -> list[Tensor]:
    """Of the nonzero elements, in order, where N is outermost."""
    rank, device = packed.shape.rank, packed.values.device
    flat: Any = flattened(packed.like(packed.values != 0), 0, rank)
    lengths = torch.stack([packed.lengths(axis) for axis in range(rank)])
    elements = lengths.prod(0)
    firsts = torch.stack([elements.cumsum(0) - elements, lengths[0].cumsum(0) - lengths[0]])
    starts, rows, *inner = upload(torch.cat([firsts, lengths[1:]]), device).unbind()
    places = flat.nonzero().squeeze(1)
    items = torch.bucketize(places, starts, right=True) - 1
    places = places - starts[items]
    columns: list[Tensor] = []
    for length in inner[::-1]:
        own = length[items]
        places, columns = places // own, [places % own, *columns]
    return [places + rows[items], *columns]


def coordinates(input: RaggedBatch, what: str) -> list[Tensor]:
    """A vector for each dimension, as `nonzero(as_tuple=True)` gives."""
    packed = _whole_batch(input, what)
    axis = packed.shape.batch_axis()
    if axis is None:
        return _coordinates(with_batch_at(unsqueeze(packed, 0), 0))[1:]
    if packed.shape.axes[axis][0] != BATCH:
        refuse(f"{what} where the images take turns along a dimension", packed)
    order = [axis, *range(axis), *range(axis + 1, packed.shape.rank)]
    found = _coordinates(permute(packed, order))
    columns = [found[order.index(k)] for k in range(len(order))]
    for earlier in range(axis - 1, -1, -1):
        rows = columns[earlier].argsort(stable=True)
        columns = [column[rows] for column in columns]
    return columns


@override(*named("nonzero argwhere"))
def nonzero(func: Function, input: Any, *, as_tuple: bool = False) -> Any:
    columns = coordinates(input, name_of(func))
    if as_tuple:
        return tuple(columns)
    if not columns:
        refuse(f"{name_of(func)} of a single number", contents(input))
    return torch.stack(columns, 1)
