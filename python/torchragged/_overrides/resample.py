"""Operations that move pixels within an image: resizing and shuffling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchragged import _compat, _dynamo
from torchragged._batch import RaggedBatch, result_of, wrap
from torchragged._ops import pool, resample
from torchragged._overrides import autocast
from torchragged._overrides.arguments import nchw, per_side, planes, restored
from torchragged._overrides.composing import rank_of
from torchragged._overrides.registry import Function, named, override
from torchragged._overrides.windows import dense_on_windows
from torchragged._packed import (
    Packed,
    as_matrix,
    channels_first,
    from_uniform,
    with_channels_of,
)
from torchragged._shape import shape as shapes
from torchragged._shape.dim import count_of, geometry_from, has_dim, table
from torchragged._shape.geometry import Geometry
from torchragged._subclass import DIM_OVERRIDES, unsupported

_ANY_RANK = ("nearest", "nearest-exact", "area")
_SIDES_OF_MODE = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}


def _as_images(input: Tensor, sizes: Sequence[Any], sides: int, what: str) -> Packed:
    """A batch as it is, or a plain [N, C, ...] or [1, C, ...] that is about to take its sizes."""
    if isinstance(input, RaggedBatch):
        return planes(input, what, 2 + sides, sides)
    if not has_dim(sizes):
        unsupported(f"{what} of a plain tensor to anything but a batch's size")
    count, shape = input.shape[0], shapes.spatial_shape(1, sides)
    channels, *lengths = input.shape[1:]
    values = input.movedim(1, -1).reshape(-1, channels)
    if count == 1 and count_of(sizes) != 1:  # A table that each image resizes for itself.
        count, shape = count_of(sizes), shapes.spelled(".." + "#" * sides, (0,) * sides)
        values = values.repeat(count, 1).unsqueeze(1)
    geometry = Geometry.of(table(lengths, count, what), what)
    _dynamo.assume(geometry.pixels == count * math.prod(lengths))
    return Packed(values, geometry, shape)


def _of_size(rows: Tensor, input: Packed, target: Geometry, sizes: Sequence[Any]) -> Tensor:
    rows = with_channels_of(rows, input.values)
    if has_dim(sizes):
        return wrap(rows, target, input.shape.fresh())
    if input.shape.axes == shapes.spatial_shape(1, len(sizes)).axes:
        return channels_first(rows.view(input.geometry.count, *sizes, rows.shape[1]))
    uniform = from_uniform(rows, input, sizes)
    return result_of(uniform.like(uniform.values.contiguous()))


def resized(
    input: Packed, sizes: Sequence[Any], what: str, op: Callable[..., Any], *options: Any
) -> Any:
    """Runs an op that takes its output's size, and gives one result or a tuple of them. A
    constant size gives plain tensors."""
    source = input.geometry
    if has_dim(sizes):
        target = geometry_from(sizes, source.count, what, images=True)
        pixels = target.pixels
    else:
        target, pixels = source.uniform(what, *sizes), source.count * math.prod(sizes)
    result = op(as_matrix(input.values), source.sizes, target.sizes, pixels, *options)
    if isinstance(result, Tensor):
        return _of_size(result, input, target, sizes)
    return tuple([_of_size(rows, input, target, sizes) for rows in result])


@override(F.interpolate)
@override(F.interpolate, table=DIM_OVERRIDES)
@dense_on_windows
def interpolate(
    func: Function,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    what, sides = "interpolate", rank_of(input) - 2
    if mode not in _ANY_RANK and mode not in _SIDES_OF_MODE:
        unsupported(f"interpolate in mode {mode!r}")
    if not 1 <= sides <= 3 or _SIDES_OF_MODE.get(mode, sides) != sides:
        unsupported(f"interpolate in mode {mode!r} with {sides + 2} dimensions")
    if antialias and _SIDES_OF_MODE.get(mode) != 2:
        raise ValueError(f"interpolate: antialias has no meaning in mode {mode!r}")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("interpolate: lanczos needs antialias=True, and no align_corners")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor")
    if align_corners is not None and mode in _ANY_RANK:
        raise ValueError(f"interpolate: align_corners has no meaning in mode {mode!r}")
    if recompute_scale_factor and size is not None:
        raise ValueError("interpolate: recompute_scale_factor has no meaning with a size")
    sizes = () if size is None else per_side(size, sides)
    input = _as_images(input, sizes, sides, what)
    scales = () if sizes else tuple([float(scale) for scale in per_side(scale_factor, sides)])
    op: Callable[..., Tensor] = pool.avg_pool
    options: tuple[Any, ...] = ()
    if mode != "area":
        op, input = resample.resize, input.like(autocast.for_op(what, input.values))
        mode = "bilinear" if mode.endswith("linear") else mode
        mode = f"antialiased {mode}" if antialias else mode
        options = mode, bool(align_corners), None if sizes or recompute_scale_factor else scales
    elif sides == 3:
        input = input.like(autocast.for_op("pool3d", input.values))
    if sizes:
        return resized(input, sizes, what, op, *options)
    source = input.geometry
    target = source.scaled(what, *scales)
    result = op(as_matrix(input.values), source.sizes, target.sizes, target.pixels, *options)
    return wrap(with_channels_of(result, input.values), target, input.shape.fresh())


@override(*_compat.RESIZERS, table=DIM_OVERRIDES)
def resize_plain_tensor(func: Function, input: Tensor, size: Any, *options: Any) -> Tensor:
    align_corners = options[0] if len(options) == 2 else None
    kind, _, mode = _compat.RESIZERS[func].rpartition(" ")
    return interpolate(func, input, size, None, mode, align_corners, None, kind == "antialiased")


@override(*named("pixel_shuffle"))
@dense_on_windows
def pixel_shuffle(func: Function, input: Any, upscale_factor: int) -> Tensor:
    images = nchw(input, "pixel_shuffle")
    values, source = images.values, images.geometry
    target = source.affine("pixel_shuffle", (upscale_factor, 0, 1), (upscale_factor, 0, 1))
    sizes = source.sizes, target.sizes, target.pixels
    return restored(resample.pixel_shuffle(values, *sizes, upscale_factor), images, target)


@override(*named("pixel_unshuffle"))
@dense_on_windows
def pixel_unshuffle(func: Function, input: Any, downscale_factor: int) -> Tensor:
    images = nchw(input, "pixel_unshuffle")
    values, source = images.values, images.geometry
    if downscale_factor < 1:
        raise RuntimeError("pixel_unshuffle: the factor must be positive")
    target = source.divided("pixel_unshuffle", downscale_factor)
    sizes = source.sizes, target.sizes, target.pixels
    return restored(resample.pixel_unshuffle(values, *sizes, downscale_factor), images, target)
