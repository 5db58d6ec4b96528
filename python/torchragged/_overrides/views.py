"""Views that add, drop and reorder axes. They move no values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, alias, is_graph_input, parts, result_of, wrap
from torchragged._origin import with_copy
from torchragged._overrides.arguments import refuse, spread, within_items
from torchragged._overrides.registry import Function, getters, methods, named, override
from torchragged._packed import Packed, holding, permute, unsqueeze
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import CHANNEL
from torchragged._subclass import name_of


def dropping(packed: Packed, axes: tuple[int, ...]) -> Packed:
    """Without these axes, each of which must be 1 long in every item."""
    if not all(packed.shape.is_channel(axis) for axis in axes):
        packed = holding(packed, CHANNEL, *axes)
    values = packed.values.squeeze(packed.shape.packed_axes(axes))
    return packed.view(values, shapes.without(packed.shape, axes, False))


def _unsqueezed(packed: Packed, dim: int) -> Packed:
    return unsqueeze(packed, packed.shape.axis(dim, extra=1))


def _squeezed(packed: Packed, *args: Any, dim: Any = None) -> Packed:
    if dim is None and not args:
        refuse("squeeze without a dimension, whose rank would depend on the sizes", packed)
    axes = []
    for axis in packed.shape.axes_at(spread(args) if dim is None else dim):
        if axis == packed.shape.batch_axis() and packed.static_size(axis) == 1:
            packed = within_items(packed, axis, "squeeze")
        if packed.static_size(axis) == 1:
            axes.append(axis)
    return dropping(packed, tuple(axes))


def _transposed(packed: Packed, dim0: int, dim1: int) -> Packed:
    first, second = packed.shape.axis(dim0), packed.shape.axis(dim1)
    order = list(range(packed.shape.rank))
    order[first], order[second] = second, first
    return permute(packed, order)


def _matrix_transposed(packed: Packed) -> Packed:
    if packed.shape.rank > 2:
        raise RuntimeError(f"t() expects at most 2 dimensions, but got {packed.describe()}")
    return permute(packed, range(packed.shape.rank)[::-1])


_VIEWS: dict[str, Callable[..., Packed]] = {
    "squeeze": _squeezed,
    "swapaxes": lambda packed, axis0, axis1: _transposed(packed, axis0, axis1),
    "swapdims": _transposed,
    "t": _matrix_transposed,
    "transpose": _transposed,
    "unsqueeze": _unsqueezed,
}


@override(*named(" ".join(_VIEWS)))
def view_of(func: Function, input: RaggedBatch, *args: Any, **kwargs: Any) -> Tensor:
    return result_of(_VIEWS[name_of(func)](parts(input), *args, **kwargs))


@override(*methods(" ".join(f"{name}_" for name in _VIEWS)))
def view_in_place(func: Function, input: RaggedBatch, *args: Any, **kwargs: Any) -> Tensor:
    what = name_of(func)
    if is_graph_input(input):
        _dynamo.break_graph(f"{what} on a batch that was made outside the graph")
    before = parts(input)
    after = _VIEWS[what[:-1]](before, *args, **kwargs)
    if after.shape.is_plain() or after.origin is not before.origin:
        refuse(f"{what}, which would have to copy or to give a plain tensor", before)
    values = after.values
    if before.origin is not None and before.origin.copy is before.values:
        input._origin = with_copy(before.origin, alias(before.values))  # It keeps its axes.
    torch.ops.aten.as_strided_(input, values.shape, values.stride())
    input._geometry, input._shape = after.geometry, after.shape
    return input


@override(*named("permute"))
def permute_axes(func: Function, input: RaggedBatch, *args: Any, dims: Any = None) -> Tensor:
    return wrap(*permute(parts(input), input._shape.axes_at(spread(args, dims))))


@override(*named("movedim moveaxis"))
def movedim(func: Function, input: RaggedBatch, source: Any, destination: Any) -> Tensor:
    shape = input._shape
    sources, places = shape.axes_at(source), shape.axes_at(destination)
    if len(sources) != len(places):
        raise RuntimeError(f"movedim: got {len(sources)} sources for {len(places)} destinations")
    order = [axis for axis in range(shape.rank) if axis not in sources]
    for place, axis in sorted(zip(places, sources)):
        order.insert(place, axis)
    return wrap(*permute(parts(input), order))


@override(*getters("mT mH"), *named("adjoint"))
def last_two_transposed(func: Function, input: RaggedBatch) -> Tensor:
    packed = _transposed(parts(input), -2, -1)
    if name_of(func) != "mT" and packed.values.is_complex():
        packed = packed.like(torch.conj_physical(packed.values))
    return wrap(*packed)


@override(*getters("T"))
def reversed_axes(func: Function, input: RaggedBatch) -> Tensor:
    return wrap(*permute(parts(input), range(input._shape.rank)[::-1]))
