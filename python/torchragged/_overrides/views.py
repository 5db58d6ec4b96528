"""Views that split, merge or reorder channel axes, or flatten H and W. They move no pixels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, alias, unwrap, wrap, wrap_like
from torchragged._dim import Dim, geometry_from, has_dim, whole
from torchragged._geometry import check_equal
from torchragged._layout import Layout
from torchragged._overrides.support import (
    Function,
    axes_of,
    axis_of,
    batch_of,
    methods,
    named,
    override,
    rank_of,
    shape_of,
    spread,
)
from torchragged._subclass import name_of, plain, unsupported


def check_sides(batch: RaggedBatch, height: Any, width: Any, what: str) -> None:
    geometry = batch._geometry
    geometry.check_same(geometry_from(height, width, geometry.count, what), what)


def check_shape(batch: RaggedBatch, shape: Sequence[Any], what: str) -> None:
    """Raises unless these are the last dimensions, H and W among them, of [N, ..., H, W]."""
    channels = tuple(shape[:-2])
    own = plain(batch).shape[1:]
    if has_dim(channels) or len(channels) > len(own) or channels != own[len(own) - len(channels) :]:
        raise RuntimeError(f"{what}: the shape does not match the batch's last dimensions")
    check_sides(batch, shape[-2], shape[-1], what)


def _infer(sizes: Sequence[int], total: int) -> tuple[int, ...]:
    known = math.prod([size for size in sizes if size != -1])
    sizes = tuple(total // max(known, 1) if size == -1 else size for size in sizes)
    if math.prod(sizes) != total:
        unsupported("a view that mixes channels with pixels in this way")
    return sizes


def _reshape(func: Function, batch: RaggedBatch, shape: tuple[Any, ...]) -> Tensor:
    """`func` is Tensor.view or Tensor.reshape."""
    values, geometry, layout = unwrap(batch), batch._geometry, batch._layout
    split = 1 + layout.lead + layout.flat
    before, after = math.prod(values.shape[1:split]), math.prod(values.shape[split:])
    dims = [place for place, size in enumerate(shape) if isinstance(size, Dim)]
    free = [place for place, size in enumerate(shape) if place not in dims and size == -1]
    if len(free) > 1:
        raise RuntimeError("only one dimension can be inferred")
    if not dims and free == [0]:
        # All images' pixels in a row, where packed order is the order of a dense batch.
        if before != 1 or (len(shape) > 1 and math.prod(shape[1:]) != after):
            unsupported("a view that merges images while channels stand before H and W")
        return func(values, shape)
    places = dims or free
    if not places or 0 in dims or (free != [0] and shape[0] != geometry.count):
        unsupported("a view that does not keep the images apart and their pixels together")
    first, last = places[0], places[-1]
    leading, trailing = shape[1:first], _infer(shape[last + 1 :], after)
    if len(places) == 2 and last == first + 1:
        check_sides(batch, shape[first], shape[last], "view")
        packed = func(values, (values.shape[0], *_infer(leading, before), *trailing))
        return wrap(packed, geometry, Layout(first - 1))
    if len(places) != 1:
        unsupported("a view that splits H or W")
    channels = _infer((*leading, 1 if dims and -1 in leading else -1), before)
    if dims:
        check_equal(whole(shape[first], "view"), geometry.areas() * channels[-1], "view")
    packed = func(values, (values.shape[0], *channels, *trailing))
    return wrap(packed, geometry, Layout(first - 1, True))


@override(Tensor.view)
def view(func: Function, input: Any, *args: Any, size: Any = None, dtype: Any = None) -> Tensor:
    batch, args = batch_of(input, "view"), args if dtype is None else (dtype,)
    if args and isinstance(args[0], torch.dtype):
        if args[0].itemsize != plain(batch).dtype.itemsize:
            unsupported("a view as a dtype of another width")
        return wrap_like(unwrap(batch).view(args[0]), batch)
    return _reshape(Tensor.view, batch, spread(args, size))


@override(*named("reshape"))
def reshape(func: Function, input: Any, *args: Any, shape: Any = None) -> Tensor:
    return _reshape(Tensor.reshape, batch_of(input, "reshape"), spread(args, shape))


@override(*methods("view_as reshape_as"))
def reshape_as(func: Function, input: Any, other: Any) -> Tensor:
    if input is other:  # As autograd.Function asks of an input that is returned as it is.
        return wrap_like(alias(unwrap(input)), input)
    how = Tensor.view if name_of(func) == "view_as" else Tensor.reshape
    return _reshape(how, batch_of(input, "view_as"), shape_of(batch_of(other, "view_as")))


@override(*named("flatten"))
def flatten(func: Function, input: RaggedBatch, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = shape_of(input)
    start, stop = axis_of(start_dim, len(shape)), axis_of(end_dim, len(shape)) + 1
    if stop - start < 1:
        raise RuntimeError("flatten: start_dim cannot come after end_dim")
    if stop - start == 1:
        return input
    merged = shape[start:stop]
    length = -1 if has_dim(merged) else math.prod(merged)
    return _reshape(Tensor.reshape, input, (*shape[:start], length, *shape[stop:]))


@override(*named("unflatten"))
def unflatten(func: Function, input: Any, dim: int, sizes: Sequence[Any]) -> Tensor:
    shape = shape_of(batch_of(input, "unflatten"))
    axis = axis_of(dim, len(shape))
    return _reshape(Tensor.view, input, (*shape[:axis], *sizes, *shape[axis + 1 :]))


def new_axis(batch: RaggedBatch, dim: int, what: str) -> tuple[int, Layout]:
    """Where a new channel axis goes in the packed tensor, and the layout with it."""
    axis, layout = axis_of(dim, rank_of(batch) + 1), batch._layout
    if axis == 0 or (axis == layout.lead + 2 and not layout.flat):
        unsupported(f"{what} before the images or between H and W")
    layout = layout.inserting(axis)
    return layout.packed_axis(axis), layout


@override(*named("unsqueeze"))
def unsqueeze(func: Function, input: RaggedBatch, dim: int) -> Tensor:
    axis, layout = new_axis(input, dim, "unsqueeze")
    return wrap(unwrap(input).unsqueeze(axis), input._geometry, layout)


@override(*named("squeeze"))
def squeeze(func: Function, input: RaggedBatch, *args: Any, dim: Any = None) -> Tensor:
    dims = spread(args) if dim is None else dim
    axes, layout, values = axes_of(dims, rank_of(input)), input._layout, unwrap(input)
    if not axes or not all(layout.is_channel(axis) for axis in axes):
        unsupported("squeeze of anything but named channel dimensions")
    axes = [axis for axis in axes if values.shape[layout.packed_axis(axis)] == 1]
    packed = values.squeeze([layout.packed_axis(axis) for axis in axes])
    return wrap(packed, input._geometry, layout.without(axes))


def _permute(batch: RaggedBatch, order: list[int]) -> Tensor:
    layout = batch._layout
    if len(order) != rank_of(batch):
        raise RuntimeError(f"permute: expected {rank_of(batch)} dimensions, got {len(order)}")
    pixels = layout.pixel_axes()
    place = order.index(pixels[0])
    if order[0] != 0 or tuple(order[place : place + len(pixels)]) != pixels:
        unsupported("a permutation that moves the images, or parts or swaps H and W,")
    kept = order if layout.flat else [axis for axis in order if axis not in pixels]
    packed = unwrap(batch).permute([layout.packed_axis(axis) for axis in kept])
    return wrap(packed, batch._geometry, Layout(place - 1, layout.flat))


@override(*named("permute"))
def permute(func: Function, input: RaggedBatch, *args: Any, dims: Any = None) -> Tensor:
    return _permute(input, axes_of(spread(args, dims), rank_of(input)))


@override(*named("transpose swapaxes swapdims"))
def transpose(func: Function, input: RaggedBatch, dim0: int, dim1: int) -> Tensor:
    rank = rank_of(input)
    first, second = axis_of(dim0, rank), axis_of(dim1, rank)
    order = list(range(rank))
    order[first], order[second] = second, first
    return _permute(input, order)


@override(*named("movedim moveaxis"))
def movedim(func: Function, input: RaggedBatch, source: Any, destination: Any) -> Tensor:
    rank = rank_of(input)
    sources = axes_of(source, rank)
    order = [axis for axis in range(rank) if axis not in sources]
    for place, axis in sorted(zip(axes_of(destination, rank), sources, strict=True)):
        order.insert(place, axis)
    return _permute(input, order)
