"""Making batches: like another, from a shape that has H and W, or by expanding."""

from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, unwrap, wrap, wrap_like
from torchragged._dim import Dim, geometry_from, has_dim
from torchragged._geometry import Geometry
from torchragged._layout import Layout
from torchragged._overrides.broadcast import constant_rows, expand_rows
from torchragged._overrides.support import (
    Function,
    batch_of,
    dense,
    methods,
    named,
    override,
    rank_of,
    shape_of,
    spread,
)
from torchragged._overrides.views import check_sides
from torchragged._subclass import DIM_OVERRIDES, name_of, plain, unsupported


@override(*named("empty_like full_like ones_like rand_like randint_like randn_like zeros_like"))
def like(
    func: Function, input: Any, *args: Any, memory_format: Any = None, **kwargs: Any
) -> Tensor:
    others = [dense(argument, name_of(func)) for argument in args]
    return wrap_like(func(plain(batch_of(input, name_of(func))), *others, **kwargs), input)


def _parse(shape: tuple[Any, ...], what: str) -> tuple[Geometry, Layout, tuple[int, ...]]:
    """The geometry, layout and channel axes of a shape with N first and an H and W."""
    dims = [place for place, size in enumerate(shape) if isinstance(size, Dim)]
    if len(dims) != 2 or dims[0] == 0 or dims[1] != dims[0] + 1:
        unsupported(f"{what} with a shape other than [N, ..., H, W, ...]")
    y, x = dims
    geometry = geometry_from(shape[y], shape[x], plain(shape[y]).shape[0], what)
    if shape[0] != -1 and shape[0] != geometry.count:
        raise RuntimeError(f"{what}: got sizes of {geometry.count} images for {shape[0]} images")
    return geometry, Layout(y - 1), (*shape[1:y], *shape[x + 1 :])


def _create(make: Function, what: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if "size" in kwargs:
        kwargs = dict(kwargs)
        shape, rest = tuple(kwargs.pop("size")), args
    elif args and isinstance(args[0], (tuple, list)):
        shape, rest = tuple(args[0]), args[1:]
    else:
        shape, rest = args, ()
    if has_dim(rest) or has_dim(list(kwargs.values())):
        unsupported(f"{what} filled with a size")
    if not has_dim(shape):
        return make(shape, *rest, **kwargs)
    geometry, layout, channels = _parse(shape, what)
    return wrap(make((geometry.pixels, *channels), *rest, **kwargs), geometry, layout)


@override(*named("empty full ones rand randn zeros", [torch]), table=DIM_OVERRIDES)
def from_shape(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    return _create(func, name_of(func), args, kwargs)


_NEW = methods("new_empty new_full new_ones new_zeros")


@override(*_NEW)
@override(*_NEW, table=DIM_OVERRIDES)
def new(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    model = plain(input) if isinstance(input, RaggedBatch) else input
    return _create(getattr(model, name_of(func)), name_of(func), args, kwargs)


@override(Tensor.new_tensor)
def new_tensor(func: Function, input: Any, data: Any, **kwargs: Any) -> Tensor:
    if has_dim(data if isinstance(data, (tuple, list)) else [data]):
        unsupported("new_tensor of sizes")
    return func(plain(input), dense(data, "new_tensor"), **kwargs)


def _expand_plain(input: Tensor, shape: tuple[Any, ...], what: str) -> RaggedBatch:
    geometry, layout, channels = _parse(shape, what)
    rows = constant_rows(input, layout, len(shape), geometry.count, what)
    if rows.shape[0] != 1:
        rows = expand_rows(rows, geometry)
    return wrap(rows.expand(geometry.pixels, *channels), geometry, layout)


def _expand(input: Any, shape: tuple[Any, ...]) -> Tensor:
    if isinstance(input, Dim):
        unsupported("expand of a size")
    if not isinstance(input, RaggedBatch):
        return _expand_plain(input, shape, "expand")
    layout, own = input._layout, shape_of(input)
    if len(shape) != len(own) or layout.flat or (shape[0] != -1 and shape[0] != own[0]):
        unsupported("expand along anything but channels")
    y, x = layout.pixel_axes()
    kept = [not isinstance(shape[axis], Dim) and shape[axis] == -1 for axis in (y, x)]
    check_sides(input, own[y] if kept[0] else shape[y], own[x] if kept[1] else shape[x], "expand")
    return wrap_like(unwrap(input).expand(-1, *shape[1:y], *shape[x + 1 :]), input)


@override(*named("expand broadcast_to"))
@override(*named("expand broadcast_to"), table=DIM_OVERRIDES)
def expand(func: Function, input: Tensor, *args: Any, size: Any = None) -> Tensor:
    return _expand(input, spread(args, size))


@override(Tensor.expand_as)
def expand_as(func: Function, input: Tensor, other: Any) -> Tensor:
    return _expand(input, shape_of(batch_of(other, "expand_as")))


@override(Tensor.repeat)
@override(Tensor.repeat, table=DIM_OVERRIDES)
def repeat(func: Function, input: Tensor, *args: Any, repeats: Any = None) -> Tensor:
    counts = spread(args, repeats)
    if isinstance(input, Dim):
        unsupported("repeat of a size")
    if not isinstance(input, RaggedBatch):
        tiled = input.repeat([1 if isinstance(count, Dim) else count for count in counts])
        shape = [
            count if isinstance(count, Dim) else size for count, size in zip(counts, tiled.shape)
        ]
        expanded = _expand_plain(tiled, tuple(shape), "repeat")
        return wrap_like(unwrap(expanded).clone(), expanded)
    layout = input._layout
    fixed = [count for axis, count in enumerate(counts) if not layout.is_channel(axis)]
    if len(counts) != rank_of(input) or layout.flat or has_dim(counts) or fixed != [1, 1, 1]:
        unsupported("repeat along anything but channels")
    channels = [count for axis, count in enumerate(counts) if layout.is_channel(axis)]
    return wrap_like(unwrap(input).repeat(1, *channels), input)
