"""Reductions along any axes: over channels, over each image's own sides, or over the batch."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged._batch import RaggedBatch, contents, result_of, wrap, wrap_like
from torchragged._ops import cpu_only, sides
from torchragged._ops import rows as row_ops
from torchragged._ops.softmax import item_softmax
from torchragged._overrides import autocast, image_reductions
from torchragged._overrides.along_axis import order_statistic, products, quantiles
from torchragged._overrides.along_channels import wrap_results
from torchragged._overrides.arguments import (
    along_channel,
    batch_of,
    dense,
    refuse,
    spread,
    within_items,
)
from torchragged._overrides.broadcast import align_all
from torchragged._overrides.joining import stack
from torchragged._overrides.lines import Lines, lines_along
from torchragged._overrides.pointwise import pointwise
from torchragged._overrides.provenance import per_image_rows, spanning_batch
from torchragged._overrides.registry import Function, named, override
from torchragged._overrides.reshape import flattened
from torchragged._packed import (
    Packed,
    arranged,
    as_channel,
    as_matrix,
    holding,
    loosened,
    to_plain,
    with_channels_of,
    with_rank,
)
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import CHANNEL, for_reducing
from torchragged._shape.geometry import REDUCED, Geometry
from torchragged._shape.tables import require
from torchragged._subclass import name_of, unsupported

# (values, packed axes, keepdim) -> a tensor or a tuple of them.
OnPacked = Callable[[Tensor, list[int], bool], Any]
# (values, geometry, packed channel axes) -> [N, ...] with those axes kept, or a tuple of them.
PerImage = Callable[..., Any]


def _reduced_axes(packed: Packed, dim: Any) -> tuple[int, ...]:
    everything = dim is None or (isinstance(dim, (tuple, list)) and len(dim) == 0)
    return tuple(range(packed.shape.rank)) if everything else packed.shape.axes_at(dim)


def _each(function: Callable[[Tensor], Tensor], result: Any) -> Any:
    if isinstance(result, Tensor):
        return function(result)
    return type(result)([function(part) for part in result])


def _or_ours(name: str | None, reduce: OnPacked) -> OnPacked:
    """Lets the CPU's kernel of this name for a few channels go first, if there is one."""
    if is_dynamo_compiling() or name not in row_ops.REDUCTIONS:
        return reduce

    def either(values: Tensor, axes: list[int], keepdim: bool) -> Any:
        result = row_ops.reduced(name, values, axes, keepdim)
        return reduce(values, axes, keepdim) if result is None else result

    return either


def _over_batch(packed: Packed, axes: tuple[int, ...], keepdim: bool, reduce: OnPacked) -> Any:
    rank = packed.shape.rank
    sizes = [1 if k in axes else packed.size(k) for k in range(rank) if keepdim or k not in axes]
    result = reduce(packed.values, [0, *packed.shape.packed_axes(axes)], True)
    return _each(lambda part: spanning_batch(part.reshape(sizes), packed), result)


def _from_lines(
    rows: Tensor, source: Packed, packed: Packed, axes: tuple[int, ...], keepdim: bool
) -> Tensor:
    """The result, from a row for each line of `packed`, which is `source` rearranged."""
    shape, former = shapes.reduced(packed.shape, axes, keepdim)
    values = rows.reshape(rows.shape[0], *[rows.shape[k] if k else 1 for k in former])
    geometry = packed.geometry.first(len(shape.fixed))
    result = Packed(values, geometry, shape)
    ragged = tuple([axis for axis in range(shape.rank) if shape.is_ragged(axis)])
    if ragged and geometry.ones == REDUCED * len(geometry.ones):
        result = holding(result, CHANNEL, *ragged)
    elif ragged and shapes.is_one_of_two_sides(source.shape, axes):
        # It stays a batch of images, with one side of 1.
        shape, former, side = shapes.with_reduced_side(source.shape, axes, keepdim)
        target = source.geometry.reduced(side)
        target.assume_same(geometry)
        values = rows.reshape(rows.shape[0], *[rows.shape[k] if k else 1 for k in former])
        return wrap(values, target, shape)
    if result.shape.is_plain():
        return per_image_rows(to_plain(result)[0], source, result.shape)
    return result_of(result)


def _along_side(what: str, source: Packed, axis: int, keepdim: bool) -> Tensor:
    """Over H or W, without first making it the last in memory."""
    if what in ("amax", "amin"):
        _require_elements(source, (axis,), what)
    shape, former, side = shapes.with_reduced_side(source.shape, (axis,), keepdim)
    values, target = source.values, source.geometry.reduced(side)
    sizes = source.geometry.around(f"{side}")
    rows = sides.along(as_matrix(values), sizes, sides.REDUCTIONS[what], target.pixels)
    if former != (1,) or values.dim() != 2:
        rows = rows.view(target.pixels, *[values.shape[k] if k else 1 for k in former])
    return wrap(rows, target, shape)


def _reduce(
    what: str,
    input: Any,
    dim: Any,
    keepdim: bool,
    reduce: OnPacked,
    each: PerImage,
    converts: bool = False,
) -> Any:
    source = contents(batch_of(input, what))
    if source.shape.rank == 0:
        source, dim, keepdim = with_rank(source, 1), 0, False
    axes, batch = _reduced_axes(source, dim), source.shape.batch_axis()
    if all(source.shape.is_channel(axis) for axis in axes):
        return wrap_results(
            reduce(source.values, source.shape.packed_axes(axes), keepdim), source, axes
        )
    if batch in axes and not shapes.has_sides_outside(source.shape, axes):
        return _over_batch(
            arranged(source, for_reducing(source.shape, axes)), axes, keepdim, reduce
        )
    if batch in axes:
        if source.geometry.count > 1:
            refuse(f"{what} over the images, without every ragged dimension", source)
        source = loosened(source)
    elif (
        what in sides.REDUCTIONS and not converts and len(axes) == 1 and sides.takes(source.values)
    ):
        is_side = shapes.is_one_of_two_sides(source.shape, axes) and source.shape.is_side(axes[0])
        if is_side and REDUCED not in source.geometry.ones:
            return _along_side(what, source, axes[0], keepdim)
    packed = arranged(source, for_reducing(source.shape, axes))
    channels, kept = packed.shape.packed_axes(axes), shapes.sides_outside(packed.shape, axes)
    if kept == len(packed.shape.fixed):
        rows = reduce(packed.values, channels, True)
    else:
        if what in ("amax", "amin"):
            _require_elements(packed, axes, what)
        rows = each(packed.values, packed.geometry.lines(kept), channels)
    return _each(lambda part: _from_lines(part, source, packed, axes, keepdim), rows)


def _require_elements(packed: Packed, axes: tuple[int, ...], what: str) -> None:
    lengths = packed.geometry.product("".join([packed.shape.ragged_sides(axis) for axis in axes]))
    require(
        lengths > 0,
        f"{what}: {{image}} is empty along the dimensions to reduce",
        error="IndexError",
    )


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
    each = image_reductions.total if what == "sum" else image_reductions.mean
    return _reduce(
        what, input, dim, keepdim,
        _or_ours(
            what if dtype is None else None,
            lambda values, axes, keep: func(values, axes, keep, dtype=dtype),
        ),
        lambda values, geometry, axes: each(values, geometry, axes, dtype),
        converts=dtype is not None,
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

    def each(values: Tensor, geometry: Geometry, axes: list[int]) -> Any:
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
    what = name_of(func)
    return _reduce(what, input, dim, keepdim, _or_ours(what, func), _PER_IMAGE[what])


@override(*named("nansum nanmean"))
def without_nans(
    func: Function, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    values = contents(input).values
    missing = values.isnan()
    kept = wrap_like(values.masked_fill(missing, 0), input)
    total = sum_or_mean(torch.sum, kept, dim, keepdim, dtype=dtype)
    if name_of(func) == "nansum":
        return total
    count = sum_or_mean(torch.sum, wrap_like(~missing, input), dim, keepdim)
    return pointwise(torch.div, total, count) if isinstance(total, RaggedBatch) else total / count


@override(*named("count_nonzero"))
def count_nonzero(func: Function, input: RaggedBatch, *args: Any, dim: Any = None) -> Tensor:
    dim = spread(args) if args and args[0] is not None else dim
    return sum_or_mean(torch.sum, wrap_like(contents(input).values != 0, input), dim)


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

    def each(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
        values = autocast.for_op("norm", values) if dtype is None else values.to(dtype)
        return image_reductions.norm(values, geometry, axes, ord)

    name = "norm" if dtype is None and ord == 2 else None
    return _reduce("norm", x, dim, keepdim, _or_ours(name, packed), each)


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
    if ord not in (None, "fro") and len(_reduced_axes(contents(batch_of(input, "norm")), dim)) != 1:
        unsupported(f"the matrix norm of order {ord}")
    return norm(func, input, ord, dim, keepdim, dtype)


@override(*named("aminmax"))
def aminmax(func: Function, input: Any, *, dim: Any = None, keepdim: bool = False) -> Any:
    low, high = [over_axes(reduce, input, dim, keepdim) for reduce in (torch.amin, torch.amax)]
    return torch.return_types.aminmax((low, high))


@override(F.normalize)
def normalize(func: Function, input: Any, p: float = 2, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    length = vector_norm(func, input, p, dim, True)
    if isinstance(length, RaggedBatch):
        return pointwise(torch.div, input, pointwise(torch.clamp_min, length, eps))
    return pointwise(torch.div, input, length.clamp_min(eps))


@override(F.cosine_similarity)
def cosine_similarity(func: Function, x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Tensor:
    like, operands, _ = align_all((x1, x2), {}, "cosine_similarity")
    axis = like.shape.axis(dim)
    if like.shape.is_channel(axis):
        return wrap_results(func(*operands, like.shape.packed_axis(axis), eps), like, (axis,))
    units = []
    for values in torch.broadcast_tensors(*operands):
        units.append(normalize(func, wrap(*like.like(values.clone())), 2, axis, eps))
    return sum_or_mean(torch.sum, pointwise(torch.mul, *units), axis)


@override(*named("max min"))
def extreme(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    if "other" in kwargs or (args and isinstance(args[0], Tensor)):
        return pointwise(func, input, *args, **kwargs)
    return along_one_axis(func, input, *args, **kwargs)


def _along_lines(what: str, lines: Lines, k: int, dtype: torch.dtype | None) -> Any:
    if what == "prod":
        return products(lines, dtype)
    if what[-3:] not in ("max", "min"):
        return getattr(torch.return_types, what)(order_statistic(what, lines, k))
    lines.require_length(1, what)
    found = image_reductions.first_extreme(lines.packed.values, lines.geometry, "max" in what)
    return found[1] if what.startswith("arg") else getattr(torch.return_types, what)(found)


def _of_everything(func: Function, input: RaggedBatch, keepdim: bool, **kwargs: Any) -> Tensor:
    packed = contents(input)
    rank, ordered = packed.shape.rank, name_of(func).startswith("arg")
    if packed.shape.batch_axis() is not None and not ordered:
        return func(packed.values, **kwargs)
    flat = flattened(with_rank(packed, 1), 0, max(rank, 1))
    if isinstance(flat, Packed):
        result = along_one_axis(func, wrap(*flat.unlinked()), 0, **kwargs)
        result = result if isinstance(result, Tensor) else result[0]
    else:
        result = func(flat)
    if keepdim and isinstance(result, RaggedBatch):
        return wrap(*with_rank(contents(result), rank))
    return result.view([1] * rank) if keepdim else result


@override(*named("argmax argmin median mode nanmedian prod"))
def along_one_axis(
    func: Function, input: Any, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    what, source = name_of(func), contents(batch_of(input, name_of(func)))
    dim = -1 if dim is None and what == "mode" else dim
    if dim is None:
        return _of_everything(func, input, keepdim, **kwargs)
    return _one_axis(func, source, (), dim, keepdim, kwargs)


@override(*named("kthvalue"))
def kthvalue(func: Function, input: Any, k: Any, dim: Any = -1, keepdim: bool = False) -> Any:
    if isinstance(k, Tensor):
        unsupported("kthvalue with a k for each image (sort and index instead)")
    if k < 1:
        raise RuntimeError(f"kthvalue: k must be positive, but is {k}")
    return _one_axis(func, contents(batch_of(input, "kthvalue")), (k,), dim, keepdim, {})


@override(*named("quantile nanquantile"))
def quantile(
    func: Function,
    input: Any,
    q: Any,
    dim: Any = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    what, source = name_of(func), contents(batch_of(input, name_of(func)))
    values, q = source.values, dense(q, what)
    if dim is None:
        if source.shape.batch_axis() is None and source.geometry.count > 1:
            refuse(f"{what} without a dimension or a batch axis", source)
        found = func(values, q, interpolation=interpolation)
        return found.view((*found.shape, *[1] * source.shape.rank)) if keepdim else found
    # torch checks the arguments on one element, and the result has the shape of q.
    checked = func(values.new_zeros(1), q, interpolation=interpolation)
    axis = source.shape.axis(dim)
    source = within_items(source, axis, what)
    if source.shape.is_ragged(axis):
        lines, shares = lines_along(source, axis, what), checked + q
        rows = quantiles(lines, shares, what == "nanquantile", interpolation)
        parts = [_from_lines(part, source, lines.packed, (axis,), keepdim) for part in rows]
    else:
        packed = as_channel(source, axis)
        place = packed.shape.packed_axis(axis)
        rows = func(packed.values, q, place, keepdim, interpolation=interpolation)
        parts = [
            wrap_results(part * 1, packed, (axis,)) for part in (rows if checked.dim() else [rows])
        ]
    if checked.dim() == 0:
        return parts[0]
    return stack(torch.stack, parts) if isinstance(parts[0], RaggedBatch) else torch.stack(parts)


def _one_axis(
    func: Function, source: Packed, k: tuple[int, ...], dim: Any, keepdim: bool, kwargs: Any
) -> Any:
    what = name_of(func)
    if isinstance(dim, (tuple, list, Tensor)):
        unsupported(f"{what} without one named dimension")
    axis = source.shape.axis(dim)
    source = within_items(source, axis, what)
    if not source.shape.is_ragged(axis):
        packed = as_channel(source, axis)
        values, place = packed.values, packed.shape.packed_axis(axis)
        result = None if kwargs else row_ops.along(what, values, place, keepdim)
        if result is None:
            result = func(values, *k, place, keepdim, **kwargs)
        return wrap_results(result, packed, (axis,))
    lines = lines_along(source, axis, what)
    rows = _along_lines(what, lines, k[0] if k else 0, kwargs.get("dtype"))
    return _each(lambda part: _from_lines(part, source, lines.packed, (axis,), keepdim), rows)


@override(*named("softmax log_softmax softmin"))
def softmax(
    func: Function, input: RaggedBatch, dim: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    what, packed = name_of(func), contents(input)
    given = [value for value in (*args, kwargs.get("dtype")) if isinstance(value, torch.dtype)]
    dtype = given[0] if given else None
    if dim is None:
        dim = 0 if packed.shape.rank in (0, 1, 3) else 1  # The choice that nn.Softmax() makes.
    if isinstance(dim, (tuple, list, Tensor)):
        unsupported(f"{what} without one named dimension")
    axis = packed.shape.axis(dim)
    packed = packed.like(-packed.values) if what == "softmin" else packed
    if not packed.shape.is_ragged(axis):
        packed, axis = along_channel(packed, axis, what)
        if dtype is None and cpu_only.is_narrow(packed.values):
            return wrap(*packed.like(cpu_only.softmax(packed.values, what == "log_softmax")))
        normalized = torch.log_softmax if what == "log_softmax" else torch.softmax
        return wrap(*packed.like(normalized(packed.values, packed.shape.packed_axis(axis), dtype)))
    packed = within_items(packed, axis, what)
    around = shapes.sides_around(packed.shape, axis)
    if what != "log_softmax" and around and _are_scores(packed, axis):
        values = (
            autocast.for_op("softmax", packed.values) if dtype is None else packed.values.to(dtype)
        )
        return wrap(*packed.like(item_softmax(values, packed.geometry.around(around[1]))))
    if around and dtype is None and sides.takes(packed.values):
        work, values = sides.LOG_SOFTMAX if what == "log_softmax" else sides.SOFTMAX, packed.values
        rows = sides.along(as_matrix(values), packed.geometry.around(around[1]), work, len(values))
        return wrap(*packed.like(with_channels_of(rows, values)))
    packed = arranged(packed, for_reducing(packed.shape, (axis,)))
    values = autocast.for_op("softmax", packed.values) if dtype is None else packed.values.to(dtype)
    lines = packed.geometry.lines(shapes.sides_outside(packed.shape, (axis,)))
    logs = image_reductions.log_softmax(values, lines, packed.shape.packed_axes([axis]))
    return wrap(*packed.like((logs if what == "log_softmax" else logs.exp()).to(values.dtype)))


def _are_scores(packed: Packed, axis: int) -> bool:
    """Many lines in each item, and no channels for the per-image kernels to work across."""
    others = shapes.has_sides_outside(packed.shape, (axis,))
    return others and math.prod(packed.channels()) == 1 and packed.values.is_floating_point()
