"""Operations that move pixels within an image: resizing, padding, flipping and shuffling."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged import _compat, _dynamo
from torchragged._batch import (
    RaggedBatch,
    as_matrix,
    cut,
    to_dense,
    unwrap,
    with_channels_of,
    wrap,
    wrap_like,
)
from torchragged._dim import geometry_from, has_dim, table
from torchragged._geometry import Geometry
from torchragged._layout import NCHW
from torchragged._ops import pool, resample
from torchragged._overrides import autocast
from torchragged._overrides.indexing import take_images
from torchragged._overrides.support import (
    Function,
    axes_of,
    batch_of,
    methods,
    named,
    nchw,
    override,
    pair,
    rank_of,
    spread,
)
from torchragged._subclass import DIM_OVERRIDES, unsupported

_MODES = ("nearest", "nearest-exact", "bilinear", "bicubic", "area")


def _as_ragged(input: Tensor, what: str) -> RaggedBatch:
    """A batch as it is, or a plain [N, C, H, W] that is about to take a batch's sizes."""
    if isinstance(input, RaggedBatch):
        return input
    if input.dim() != 4:
        unsupported(f"{what} of anything but [N, C, H, W] to a batch's size")
    count, channels, height, width = input.shape
    geometry = Geometry.of(table((height, width), count, what), what)
    _dynamo.assume(geometry.pixels == count * height * width)
    return wrap(input.permute(0, 2, 3, 1).reshape(-1, channels), geometry, NCHW)


def resized(
    input: RaggedBatch,
    values: Tensor,
    height: Any,
    width: Any,
    what: str,
    op: Callable[..., Tensor],
    *options: Any,
) -> Tensor:
    """Runs an op that takes its output's size. A constant size gives a plain tensor."""
    source = input._geometry
    ragged = has_dim((height, width))
    if ragged:
        target = geometry_from(height, width, source.count, what)
    else:
        target = source.uniform(what, height, width)
    pixels = target.pixels if ragged else source.count * height * width
    result = op(as_matrix(values), source.sizes, target.sizes, pixels, *options)
    result = with_channels_of(result, values)
    if ragged:
        return wrap(result, target, input._layout)
    return to_dense(result, source.count, height, width, input._layout)


@override(F.interpolate)
@override(F.interpolate, table=DIM_OVERRIDES)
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
    if antialias or mode not in _MODES:
        unsupported("interpolate with antialias" if antialias else f"interpolate in mode {mode!r}")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor")
    if align_corners is not None and mode not in ("bilinear", "bicubic"):
        raise ValueError(f"interpolate: align_corners has no meaning in mode {mode!r}")
    if recompute_scale_factor and size is not None:
        raise ValueError("interpolate: recompute_scale_factor has no meaning with a size")
    input = _as_ragged(input, what)
    values = nchw(input, what)
    scales = None if size is not None else tuple(float(scale) for scale in pair(scale_factor))
    op: Callable[..., Tensor] = pool.adaptive_avg_pool2d
    options: tuple[Any, ...] = ()
    if mode != "area":
        op, values = resample.resize, autocast.for_op(what, values)
        options = mode, bool(align_corners), None if recompute_scale_factor else scales
    if scales is None:
        return resized(input, values, *pair(size), what, op, *options)
    source = input._geometry
    target = source.scaled(what, *scales)
    return wrap(op(values, source.sizes, target.sizes, target.pixels, *options), target, NCHW)


@override(*_compat.RESIZERS, table=DIM_OVERRIDES)
def resize_plain_tensor(func: Function, input: Tensor, size: Any, *options: Any) -> Tensor:
    align_corners = options[0] if len(options) == 2 else None
    return interpolate(func, input, size, None, _compat.RESIZERS[func], align_corners)


def _pad_pixels(
    values: Tensor, source: Geometry, amounts: Sequence[Any], mode: str, fill: float
) -> tuple[Tensor, Geometry]:
    top, bottom, left, right = amounts
    origin: Any
    if has_dim(amounts):
        margins = table((top, left, bottom, right), source.count, "pad")
        target = Geometry.of(source.sizes + margins[:, :2] + margins[:, 2:], "pad's output")
        origin = -margins[:, :2]
    else:
        target = source.affine("pad", (1, top + bottom, 1), (1, left + right, 1))
        origin = -top, -left
    return cut(values, source, target, origin, mode=mode, fill=fill), target


def _pad_channels(values: Tensor, amounts: list[int], fill: float) -> Tensor:
    if not isinstance(fill, int) or abs(fill) <= 2**53:
        return F.pad(values, amounts, value=fill)
    # F.pad would round the value to a float64.
    added = F.pad(values.new_zeros(values.shape[1:], dtype=torch.bool), amounts, value=True)
    return torch.where(added, values.new_full((), fill), F.pad(values, amounts))


@override(F.pad)
def pad(
    func: Function, input: Any, pad: Sequence[Any], mode: str = "constant", value: Any = None
) -> Tensor:
    values, layout, rank = unwrap(batch_of(input, "pad")), input._layout, rank_of(input)
    if len(pad) % 2 or len(pad) > 2 * rank:
        raise RuntimeError("pad: expected two amounts for each of the last dimensions")
    amounts = [*pad, *[0] * (2 * rank - len(pad))]
    by_axis = [amounts[2 * index : 2 * index + 2] for index in reversed(range(rank))]
    padded = [has_dim(both) or any(amount != 0 for amount in both) for both in by_axis]
    channels = [axis for axis in range(rank) if layout.is_channel(axis)]
    pads_channels = any(padded[axis] for axis in channels)
    if padded[0] or layout.flat or (pads_channels and mode != "constant"):
        unsupported(f"pad in mode {mode!r} along these dimensions")
    if mode != "constant" and value is not None and value != 0:
        raise RuntimeError(f"pad: mode {mode!r} takes no value")
    if mode == "circular" and (has_dim(pad) or min(pad) < 0):
        unsupported("circular padding by negative or per-image amounts")
    fill = 0 if value is None else value
    if pads_channels:
        margins = [n for axis in reversed(channels) for n in by_axis[axis]]
        values = _pad_channels(values, margins, fill)
    y, x = layout.pixel_axes()
    if pads_channels and not padded[y] and not padded[x]:
        return wrap_like(values, input)
    values = autocast.for_op(mode, values)
    return wrap(*_pad_pixels(values, input._geometry, by_axis[y] + by_axis[x], mode, fill), layout)


@override(*named("flip"))
def flip(func: Function, input: RaggedBatch, *args: Any, dims: Any = None) -> Tensor:
    axes, layout = axes_of(spread(args, dims), rank_of(input)), input._layout
    if 0 in axes:
        input = take_images(input, torch.arange(input._geometry.count - 1, -1, -1, device="cpu"))
    values, geometry = unwrap(input), input._geometry
    channels = [layout.packed_axis(axis) for axis in axes if layout.is_channel(axis)]
    flipped = [axis in axes for axis in layout.pixel_axes()]
    if any(flipped):
        if layout.flat:
            unsupported("flip along flattened H and W")
        last = geometry.sizes - 1
        origin = torch.stack([last[:, 0] * flipped[0], last[:, 1] * flipped[1]], 1)
        step = -1 if flipped[0] else 1, -1 if flipped[1] else 1
        values = cut(values, geometry, geometry, origin, step)
    return wrap_like(values.flip(channels) if channels or not axes else values, input)


@override(*methods("__reversed__"))
def reverse(func: Function, input: RaggedBatch) -> Tensor:
    return flip(func, input, 0)


@override(*named("pixel_shuffle"))
def pixel_shuffle(func: Function, input: Any, upscale_factor: int) -> Tensor:
    values, source = nchw(input, "pixel_shuffle"), input._geometry
    target = source.affine("pixel_shuffle", (upscale_factor, 0, 1), (upscale_factor, 0, 1))
    sizes = source.sizes, target.sizes, target.pixels
    return wrap(resample.pixel_shuffle(values, *sizes, upscale_factor), target, NCHW)


@override(*named("pixel_unshuffle"))
def pixel_unshuffle(func: Function, input: Any, downscale_factor: int) -> Tensor:
    values, source = nchw(input, "pixel_unshuffle"), input._geometry
    if downscale_factor < 1:
        raise RuntimeError("pixel_unshuffle: the factor must be positive")
    target = source.divided("pixel_unshuffle", downscale_factor)
    sizes = source.sizes, target.sizes, target.pixels
    return wrap(resample.pixel_unshuffle(values, *sizes, downscale_factor), target, NCHW)
