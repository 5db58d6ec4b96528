"""Operations that move pixels within an image: resizing and shuffling."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchragged import _compat, _dynamo
from torchragged._batch import RaggedBatch, result_of, wrap
from torchragged._ops import pool, resample
from torchragged._overrides import autocast
from torchragged._overrides.arguments import (
    nchw,
    pair,
    planes,
    restored,
)
from torchragged._overrides.registry import Function, named, override
from torchragged._overrides.windows import dense_on_windows
from torchragged._packed import (
    Packed,
    as_matrix,
    from_uniform,
    with_channels_of,
)
from torchragged._shape import shape as shapes
from torchragged._shape.dim import count_of, geometry_from, has_dim, table
from torchragged._shape.geometry import Geometry
from torchragged._subclass import DIM_OVERRIDES, unsupported

_MODES = ("nearest", "nearest-exact", "bilinear", "bicubic", "area")


def _as_images(input: Tensor, sizes: Sequence[Any], what: str) -> Packed:
    """A batch as it is, or a plain [N, C, H, W] or [1, C, H, W] that is about to take its sizes."""
    if isinstance(input, RaggedBatch):
        return planes(input, what, 4)
    if input.dim() != 4 or not has_dim(sizes):
        unsupported(f"{what} of anything but [N, C, H, W] to a batch's size")
    count, shape = input.shape[0], shapes.IMAGES
    channels, height, width = input.shape[1:]
    values = input.permute(0, 2, 3, 1).reshape(-1, channels)
    if count == 1 and count_of(sizes) != 1:  # A table that each image resizes for itself.
        count, shape = count_of(sizes), shapes.TABLES
        values = values.repeat(count, 1).unsqueeze(1)
    geometry = Geometry.of(table((height, width), count, what), what)
    _dynamo.assume(geometry.pixels == count * height * width)
    return Packed(values, geometry, shape)


def resized(
    input: Packed, height: Any, width: Any, what: str, op: Callable[..., Tensor], *options: Any
) -> Tensor:
    """Runs an op that takes its output's size. A constant size gives a plain tensor."""
    source, ragged = input.geometry, has_dim((height, width))
    if ragged:
        target = geometry_from((height, width), source.count, what, images=True)
    else:
        target = source.uniform(what, height, width)
    pixels = target.pixels if ragged else source.count * height * width
    result = op(as_matrix(input.values), source.sizes, target.sizes, pixels, *options)
    result = with_channels_of(result, input.values)
    if ragged:
        return wrap(result, target, input.shape.fresh())
    uniform = from_uniform(result, input, (height, width))
    return result_of(uniform.like(uniform.values.contiguous()))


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
    what = "interpolate"
    if mode not in _MODES:
        unsupported(f"interpolate in mode {mode!r}")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise ValueError(f"interpolate: antialias has no meaning in mode {mode!r}")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor")
    if align_corners is not None and mode not in ("bilinear", "bicubic"):
        raise ValueError(f"interpolate: align_corners has no meaning in mode {mode!r}")
    if recompute_scale_factor and size is not None:
        raise ValueError("interpolate: recompute_scale_factor has no meaning with a size")
    input = _as_images(input, () if size is None else pair(size), what)
    scales = None if size is not None else tuple(float(scale) for scale in pair(scale_factor))
    op: Callable[..., Tensor] = pool.adaptive_avg_pool2d
    options: tuple[Any, ...] = ()
    if mode != "area":
        op, input = resample.resize, input.like(autocast.for_op(what, input.values))
        mode = f"antialiased {mode}" if antialias else mode
        options = mode, bool(align_corners), None if recompute_scale_factor else scales
    if scales is None:
        return resized(input, *pair(size), what, op, *options)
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
