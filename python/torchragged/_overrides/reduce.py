"""Reductions: over channels, over the whole batch, or over each image's own pixels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, as_matrix, unwrap, with_channels_of, wrap, wrap_like
from torchragged._dim import sides, table
from torchragged._layout import Layout
from torchragged._ops import pool
from torchragged._ops.linear import by_parts
from torchragged._overrides import autocast, image_reductions
from torchragged._overrides.channels import channel_axis, wrap_results
from torchragged._overrides.pointwise import pointwise
from torchragged._overrides.support import (
    Function,
    axes_of,
    axis_of,
    batch_of,
    convert,
    named,
    override,
    rank_of,
)
from torchragged._subclass import name_of, unsupported

# (values, packed axes, keepdim) -> a tensor or a tuple of them.
Packed = Callable[[Tensor, list[int], bool], Any]
# (values, geometry, packed channel axes) -> [N, ...] with those axes kept, or a tuple of them.
PerImage = Callable[..., Any]


def _reduced_axes(batch: RaggedBatch, dim: Any) -> list[int]:
    rank = rank_of(batch)
    everything = dim is None or (isinstance(dim, (tuple, list)) and len(dim) == 0)
    return list(range(rank)) if everything else axes_of(dim, rank)


def _as_plain(rows: Any, layout: Layout, axes: list[int], keepdim: bool) -> Any:
    """[N or 1, *channel axes] with the pixels gone, in the logical shape of a dense result."""
    if not isinstance(rows, Tensor):
        return tuple(_as_plain(part, layout, axes, keepdim) for part in rows)
    shape = list(rows.shape)
    if not layout.flat:
        shape[layout.lead + 1 : layout.lead + 1] = [1, 1]
    return rows.reshape([size for axis, size in enumerate(shape) if keepdim or axis not in axes])


def _reduce(what: str, input: Any, dim: Any, keepdim: bool, packed: Packed, each: PerImage) -> Any:
    values, layout = unwrap(batch_of(input, what)), input._layout
    axes = _reduced_axes(input, dim)
    channels = [layout.packed_axis(axis) for axis in axes if layout.is_channel(axis)]
    if len(channels) == len(axes):
        return wrap_results(packed(values, channels, keepdim), input, axes)
    if not all(axis in axes for axis in layout.pixel_axes()):
        unsupported(f"{what} over the images or one of H and W, without both H and W,")
    if layout.flat:
        channels.append(layout.lead + 1)
    if 0 in axes:
        return _as_plain(packed(values, [0, *channels], True), layout, axes, keepdim)
    return _as_plain(each(values, input._geometry, channels), layout, axes, keepdim)


def _along_one_side(
    batch: RaggedBatch, side: int, keepdim: bool, what: str, dtype: torch.dtype | None
) -> Tensor:
    """The mean or sum along H (0) or W (1). Without keepdim, the other is left as a flat axis."""
    values, source, layout = unwrap(batch), batch._geometry, batch._layout
    target = source.reduced(what, side)
    sizes = source.sizes, target.sizes, target.pixels
    if what == "mean":
        values = values if dtype is None else values.to(dtype)
        result = by_parts(lambda x: pool.adaptive_avg_pool2d(x, *sizes), as_matrix(values))
    else:
        length = sides(source)[side]
        line, point = (length, length, 1, 0, 0), (1, 1, 1, 0, 0)
        window = table(point + line if side else line + point, source.count, what)
        result = image_reductions.summed(
            lambda x: pool.avg_pool2d(x, *sizes, window, True, 1), as_matrix(values), dtype
        )
    result = with_channels_of(result, values)
    if keepdim:
        return wrap(result, target, layout)
    return wrap(result.unsqueeze(layout.lead + 1), target, Layout(layout.lead, True))


@override(*named("sum mean"))
def sum_or_mean(
    func: Function,
    input: Any,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    what = name_of(func)
    axes, layout = _reduced_axes(batch_of(input, what), dim), input._layout
    pixel_axes = [axis for axis in axes if axis in layout.pixel_axes()]
    if len(pixel_axes) == 1 and not layout.flat and 0 not in axes:
        channels = [axis for axis in axes if axis not in pixel_axes]
        if channels:
            rest = sum_or_mean(func, input, channels, keepdim, dtype=dtype)
            dropped = 0 if keepdim else len([axis for axis in channels if axis < pixel_axes[0]])
            return sum_or_mean(func, rest, pixel_axes[0] - dropped, keepdim, dtype=dtype)
        side = axes[0] - layout.lead - 1
        if input._geometry.reduced_side != 1 - side:
            return _along_one_side(input, side, keepdim, what, dtype)
        rows = sum_or_mean(func, input, layout.pixel_axes(), True, dtype=dtype)
        return rows if keepdim else rows.squeeze(axes[0])
    each = image_reductions.total if what == "sum" else image_reductions.mean
    return _reduce(
        what, input, dim, keepdim,
        lambda values, axes, keep: func(values, axes, keep, dtype=dtype),
        lambda values, geometry, axes: each(values, geometry, axes, dtype),
    )  # fmt: skip


@override(*named("var std var_mean std_mean"))
def variance(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    names = ["unbiased"] if args and isinstance(args[0], bool) else ["dim", "unbiased", "keepdim"]
    given = {**dict(zip(names, args)), **kwargs}
    correction, unbiased = given.pop("correction", None), given.pop("unbiased", True)
    if correction is None:
        correction = int(unbiased)
    dim, keepdim = given.get("dim"), given.get("keepdim", False)
    what = name_of(func)

    def each(values: Tensor, geometry: Any, axes: list[int]) -> Any:
        result, mean = image_reductions.variance_and_mean(values, geometry, axes, correction)
        result = image_reductions.root(result, 2) if what.startswith("std") else result
        result, mean = result.to(values.real.dtype), mean.to(values.dtype)
        return (result, mean) if what.endswith("mean") else result

    def packed(values: Tensor, axes: list[int], keep: bool) -> Any:
        return func(values, axes, correction=correction, keepdim=keep)

    return _reduce(what, input, dim, keepdim, packed, each)


_PER_IMAGE: dict[str, PerImage] = {
    "amax": image_reductions.largest,
    "amin": image_reductions.smallest,
    "any": image_reductions.any_true,
    "all": image_reductions.all_true,
    "logsumexp": image_reductions.logsumexp,
}


@override(*named("amax amin any all logsumexp"))
def over_axes(func: Function, input: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(name_of(func), input, dim, keepdim, func, _PER_IMAGE[name_of(func)])


@override(*named("nansum nanmean"))
def without_nans(
    func: Function, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    values = unwrap(input)
    missing = values.isnan()
    kept = wrap_like(values.masked_fill(missing, 0), input)
    total = sum_or_mean(torch.sum, kept, dim, keepdim, dtype=dtype)
    if name_of(func) == "nansum":
        return total
    count = sum_or_mean(torch.sum, wrap_like(~missing, input), dim, keepdim)
    return pointwise(torch.div, total, count) if isinstance(total, RaggedBatch) else total / count


@override(*named("count_nonzero"))
def count_nonzero(func: Function, input: RaggedBatch, dim: Any = None) -> Tensor:
    return sum_or_mean(torch.sum, wrap_like(unwrap(input) != 0, input), dim)


@override(torch.linalg.vector_norm)
def vector_norm(
    func: Function,
    x: Any,
    ord: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    def packed(values: Tensor, axes: list[int], keep: bool) -> Tensor:
        return torch.linalg.vector_norm(values, ord, axes, keep, dtype=dtype)

    def each(values: Tensor, geometry: Any, axes: list[int]) -> Tensor:
        values = autocast.for_op("norm", values) if dtype is None else values.to(dtype)
        return image_reductions.norm(values, geometry, axes, ord)

    return _reduce("norm", x, dim, keepdim, packed, each)


@override(torch.norm, Tensor.norm)
def norm(
    func: Function,
    input: Any,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if p == "nuc":
        unsupported("the nuclear norm")
    order = 2 if p is None or p == "fro" else p
    return vector_norm(func, input, order, dim, keepdim, dtype=dtype)


@override(torch.linalg.norm)
def linalg_norm(
    func: Function,
    input: Any,
    ord: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if ord not in (None, "fro") and len(_reduced_axes(batch_of(input, "norm"), dim)) != 1:
        unsupported(f"the matrix norm of order {ord}")
    return norm(func, input, ord, dim, keepdim, dtype)


@override(F.normalize)
def normalize(func: Function, input: Any, p: float = 2, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    length = vector_norm(func, input, p, dim, True)
    if isinstance(length, RaggedBatch):
        return pointwise(torch.div, input, pointwise(torch.clamp_min, length, eps))
    return pointwise(torch.div, input, length.clamp_min(eps))


@override(*named("max min"))
def extreme(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    if "other" in kwargs or (args and isinstance(args[0], Tensor)):
        return pointwise(func, input, *args, **kwargs)
    return along_one_axis(func, input, *args, **kwargs)


@override(*named("argmax argmin median prod"))
def along_one_axis(
    func: Function, input: Any, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    what, values = name_of(func), unwrap(batch_of(input, name_of(func)))
    if dim is None and not what.startswith("arg"):
        return func(values, **kwargs)
    layout = input._layout
    over_pixels = layout.flat and dim is not None and axis_of(dim, values.dim()) == layout.lead + 1
    if over_pixels and values.shape[layout.lead + 1] == 1 and what[-3:] in ("max", "min"):
        found = image_reductions.first_extreme(values, input._geometry, what[-3:] == "max")
        found = _as_plain(found, layout, [layout.lead + 1], keepdim)
        return found[1] if what.startswith("arg") else getattr(torch.return_types, what)(found)
    axis, packed = channel_axis(input, dim, f"{what} (amax and amin take H and W)")
    return wrap_results(func(values, packed, keepdim, **kwargs), input, [axis])


@override(*named("softmax log_softmax"))
def softmax(
    func: Function, input: RaggedBatch, dim: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    values, layout = unwrap(input), input._layout
    dtype = kwargs.get("dtype", args[0] if args else None)
    if dim is None and rank_of(input) == 4:
        dim = 1  # The choice that nn.Softmax() makes.
    is_log = name_of(func) == "log_softmax"
    if dim is not None and layout.flat and axis_of(dim, values.dim()) == layout.lead + 1:
        values = autocast.for_op("softmax", values) if dtype is None else values.to(dtype)
        logs = image_reductions.log_softmax(values, input._geometry, [layout.lead + 1])
        return wrap_like(convert(logs if is_log else logs.exp(), values.dtype), input)
    _, packed = channel_axis(input, dim, name_of(func))
    return wrap_like((torch.log_softmax if is_log else torch.softmax)(values, packed, dtype), input)
