"""Reductions: over channels, over the whole batch, or over each image's own pixels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchragged.batch import RaggedBatch, as_matrix, unwrap, with_channels_of, wrap, wrap_like
from torchragged.layout import Layout
from torchragged.ops.pool import adaptive_avg_pool2d
from torchragged.overrides import autocast, image_reductions
from torchragged.overrides.broadcast import expand_rows
from torchragged.overrides.channels import channel_axis, wrap_results
from torchragged.overrides.pointwise import pointwise
from torchragged.overrides.support import (
    Function,
    axes_of,
    axis_of,
    batch_of,
    convert,
    named,
    override,
    rank_of,
)
from torchragged.subclass import name_of, unsupported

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


def _reduce(
    what: str, input: Any, dim: Any, keepdim: bool, packed: Packed, each: PerImage | None
) -> Any:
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
    if each is None:
        unsupported(f"{what} over H and W")
    return _as_plain(each(values, input._geometry, channels), layout, axes, keepdim)


def _numpy_names(dim: Any, keepdim: bool, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    unknown = [name for name in kwargs if name not in ("axis", "keepdims", "out")]
    if unknown:
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    return kwargs.get("axis", dim), kwargs.get("keepdims", keepdim)


def _along_one_side(
    batch: RaggedBatch, axis: int, keepdim: bool, total: bool, dtype: Any
) -> Tensor:
    """The mean or sum along H or W. Without keepdim, the other is left as a flat axis."""
    values, source, layout = unwrap(batch), batch._geometry, batch._layout
    side = axis - layout.lead - 1
    rules = [(1, 0, 1), (1, 0, 1)]
    rules[side] = (0, 1, 1)
    target = source.affine("mean", rules[0], rules[1])
    values = autocast.for_op("sum", values) if total and dtype is None else values
    values = values if dtype is None else values.to(dtype)
    matrix = as_matrix(values)
    result = adaptive_avg_pool2d(matrix, source.sizes, target.sizes, target.pixels)
    if total:
        lengths = image_reductions.on_device(source.sizes[:, side], matrix)
        result = convert(result * expand_rows(lengths, target), matrix.dtype)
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
    **kwargs: Any,
) -> Tensor:
    dim, keepdim = _numpy_names(dim, keepdim, kwargs)
    what = name_of(func)
    axes, layout = _reduced_axes(batch_of(input, what), dim), input._layout
    if len(axes) == 1 and not layout.flat and axes[0] in layout.pixel_axes():
        return _along_one_side(input, axes[0], keepdim, what == "sum", dtype)
    each = image_reductions.total if what == "sum" else image_reductions.mean
    return _reduce(
        what, input, dim, keepdim,
        lambda values, axes, keep: func(values, axes, keep, dtype=dtype),
        lambda values, geometry, axes: each(values, geometry, axes, dtype),
    )  # fmt: skip


@override(*named("var std var_mean std_mean"))
def spread(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    names = ["unbiased"] if args and isinstance(args[0], bool) else ["dim", "unbiased", "keepdim"]
    given = {**dict(zip(names, args)), **kwargs}
    correction, unbiased = given.pop("correction", None), given.pop("unbiased", True)
    if correction is None:
        correction = int(unbiased)
    dim, keepdim = _numpy_names(given.pop("dim", None), given.pop("keepdim", False), given)
    what = name_of(func)

    def each(values: Tensor, geometry: Any, axes: list[int]) -> Any:
        variance, mean = image_reductions.variance_and_mean(values, geometry, axes, correction)
        result = image_reductions.root(variance, 2) if what.startswith("std") else variance
        result, mean = result.to(values.dtype), mean.to(values.dtype)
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


@override(*named("amax amin any all logsumexp nansum nanmean"))
def over_axes(
    func: Function, input: Any, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Tensor:
    dim, keepdim = _numpy_names(dim, keepdim, kwargs)
    return _reduce(name_of(func), input, dim, keepdim, func, _PER_IMAGE.get(name_of(func)))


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
        return image_reductions.norm(
            values if dtype is None else values.to(dtype), geometry, axes, ord
        )

    return _reduce("norm", x, dim, keepdim, packed, each)


@override(torch.norm, Tensor.norm)
def norm(
    func: Function,
    input: Any,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if p == "nuc":
        unsupported("the nuclear norm")
    order = 2 if p is None or p == "fro" else p
    return vector_norm(func, input, order, dim, keepdim, dtype=dtype)


@override(*named("max min"))
def extreme(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    if "other" in kwargs or (args and isinstance(args[0], Tensor)):
        return pointwise(func, input, *args, **kwargs)
    return along_one_axis(func, input, *args, **kwargs)


@override(*named("argmax argmin median prod"))
def along_one_axis(
    func: Function, input: Any, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    dim, keepdim = _numpy_names(dim, keepdim, kwargs)
    what, values = name_of(func), unwrap(batch_of(input, name_of(func)))
    if dim is None and not what.startswith("arg"):
        return func(values)
    layout = input._layout
    over_pixels = layout.flat and dim is not None and axis_of(dim, values.dim()) == layout.lead + 1
    if over_pixels and values.shape[layout.lead + 1] == 1 and what[-3:] in ("max", "min"):
        found = image_reductions.first_extreme(values, input._geometry, what[-3:] == "max")
        found = _as_plain(found, layout, [layout.lead + 1], keepdim)
        return found[1] if what.startswith("arg") else getattr(torch.return_types, what)(found)
    axis, packed = channel_axis(input, dim, f"{what} (amax and amin take H and W)")
    return wrap_results(func(values, packed, keepdim), input, [axis])


@override(*named("softmax log_softmax"))
def softmax(
    func: Function, input: RaggedBatch, dim: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    values, layout = unwrap(input), input._layout
    dim = kwargs.get("axis", dim)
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
