"""Views that split and merge axes: `view`, `reshape` and their kin."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged import _dynamo, _loans
from torchragged._batch import (
    RaggedBatch,
    alias,
    contents,
    parts,
    result_of,
    wrap,
)
from torchragged._origin import Reordered, origin_at
from torchragged._overrides.arguments import batch_of, refuse, spread
from torchragged._overrides.registry import Function, methods, named, override
from torchragged._packed import Packed, arranged, as_tables, holding, loosened, with_batch_at
from torchragged._shape import reshape as rules
from torchragged._shape.arrangement import KEEP, ROWS
from torchragged._shape.dim import (
    Dim,
    atoms_of,
    column_of,
    count_of,
    geometry_from,
    has_dim,
    is_inferred,
    make_dim,
    show_sizes,
    table,
)
from torchragged._shape.geometry import ANY, Geometry
from torchragged._shape.shape import (
    BATCH,
    SIDES,
    Shape,
    channels_in,
    is_image_like,
    respelled,
    sides_in,
    static_size,
    unnamed,
)
from torchragged._shape.sharing import places_after_view
from torchragged._shape.tables import common_value, require
from torchragged._subclass import DIM_OVERRIDES, name_of, unsupported


def _product(sizes: Sequence[Any], count: int) -> Tensor:
    """Of the sizes that are not -1, for each image."""
    constant = math.prod([n for n in sizes if not isinstance(n, Dim) and n != -1])
    product = column_of(constant, count, "view")
    for size in sizes:
        if isinstance(size, Dim):
            product = product * column_of(size, count, "view")
    return product


def _totals(packed: Packed) -> Tensor:
    count = 1 if packed.shape.batch_axis() is None else packed.geometry.count
    return packed.geometry.areas() * (math.prod(packed.channels()) * count)


def _quotient(packed: Packed, sizes: Sequence[Any]) -> Tensor:
    """What the -1 comes to for each image."""
    return _totals(packed) // _product(sizes, packed.geometry.count).clamp(min=1)


def _inferred(packed: Packed, sizes: Sequence[Any], undecided: rules.Undecided) -> Any:
    """A -1 beside Dims: an int if it takes constant atoms, and otherwise another Dim."""
    quotient = _quotient(packed, sizes)
    if undecided.limit != 0:
        # The ratio, since the -1 may take in N, which traced code has as a symbol.
        ratio = common_value(torch.where(quotient > 0, undecided.limit // quotient.clamp(min=1), 0))
        if ratio > 0 and common_value(quotient * ratio - undecided.limit) == 0:
            return undecided.limit // ratio
    return make_dim(quotient)


def _unfolding(packed: Packed, sizes: list[Any]) -> list[Any]:
    """`x.size(0) // windows` is a Dim that is N for every image, and stands for the batch."""
    count, shape = packed.geometry.count, packed.shape
    folded = shape.batch_axis() == 0 and shape.is_ragged(0)
    if not (folded and has_dim(sizes[:1]) and has_dim(sizes[1:])):
        return sizes
    surplus = column_of(sizes[0], count, "view") - count
    if common_value(surplus) != 0:
        return sizes
    require(surplus == 0, "view: the first size is no longer N for {image}")
    return [count, *sizes[1:]]


def _pattern(packed: Packed, sizes: Sequence[Any]) -> tuple[Any, ...]:
    pattern = [
        atoms_of(size, packed.geometry) or rules.ANY_DIM
        if isinstance(size, Dim)
        else rules.INFERRED
        if size == -1
        else size
        for size in sizes
    ]
    return tuple(pattern)


def _check_total(packed: Packed, sizes: Sequence[Any]) -> None:
    asked, totals = _product(sizes, packed.geometry.count), _totals(packed)
    if any(is_inferred(size) for size in sizes):
        asked = asked * _quotient(packed, sizes)

    def message() -> str:
        problem = f"a batch of shape {packed.describe()} cannot be viewed as {show_sizes(sizes)}"
        return problem + ": for {image} the sizes do not match, with {} elements and {}"

    require(asked == totals, message, totals, asked)


def _geometry(packed: Packed, sizes: Sequence[Any], plan: rules.Reshaping) -> Geometry:
    source, count = packed.geometry, packed.geometry.count
    if all(kind != "asked" for kind, _, _ in plan.sides):
        groups = [(SIDES[n], 1) if kind == "old" else ("", n) for kind, n, _ in plan.sides]
        same = [("", n) if n else (SIDES[side], 1) for side, n in enumerate(packed.shape.fixed)]
        return source if groups == same else source.grouped(groups, same_rows=True)
    sides: list[Any] = []
    for kind, n, holds_batch in plan.sides:
        if kind == "old":
            sides.append(make_dim(source.product(SIDES[n]), (), (source, SIDES[n])))
        elif kind == "fixed":
            sides.append(n)
        else:
            size = make_dim(_quotient(packed, sizes)) if is_inferred(sizes[n]) else sizes[n]
            sides.append(make_dim(column_of(size, count, "view") // count) if holds_batch else size)
    target = geometry_from(sides, count, "view")
    if any(holds_batch for _, _, holds_batch in plan.sides):
        require(target.areas() == source.areas(), "view: {image} would be split among others")
    source.assume_same(target)
    return target


def _places(packed: Packed, sizes: Sequence[Any]) -> tuple[int, ...] | None:
    """Those of the result, or None if dense code would copy."""
    if not packed.shape.places or not sizes:
        return ()
    tables = [table(entries, packed.geometry.count, "view") for entries in (packed.sizes(), sizes)]
    return places_after_view(packed.shape, *tables)


def _is_one_high(packed: Packed) -> bool:
    return packed.geometry.ones[0] != ANY and common_value(packed.geometry.product("0")) == 1


def _plan(packed: Packed, sizes: list[Any]) -> tuple[Packed, list[Any], Any]:
    """Rearranges and infers until the sizes can be had as a view, or N is in the way."""
    plan = rules.reshaping(
        packed.shape, packed.channels(), packed.geometry.count, _pattern(packed, sizes)
    )
    if isinstance(plan, rules.Refusal):
        refuse(f"a view as {show_sizes(sizes)}, where {plan.reason}", packed)
    if isinstance(plan, rules.Undecided):
        inferred = _inferred(packed, sizes, plan)
        return _plan(packed, [inferred if is_inferred(size) else size for size in sizes])
    if isinstance(plan, rules.NeedsRows):
        return _plan(holding(packed, ROWS, *plan.axes), sizes)
    is_view = isinstance(plan, rules.Reshaping)
    axis = rules.channels_with_height(packed.shape, plan.shape) if is_view else None
    if axis is not None and is_inferred(sizes[axis]) and _is_one_high(packed):
        # A height of 1 goes with W, so that the channels of [N, C * 1, W] stay an int.
        channels = static_size(plan.shape.axes[axis], plan.shape, (0, *plan.channels))
        return _plan(packed, [*sizes[:axis], channels, *sizes[axis + 1 :]])
    return packed, sizes, plan


def _around_batch(packed: Packed, sizes: list[Any], must_view: bool) -> Packed:
    """Reshapes each item alone, and puts N back where as many elements precede it as now."""
    count, shape = packed.geometry.count, packed.shape
    ahead = "".join(shape.axes).partition(BATCH)[0]
    before = packed.geometry.product(sides_in(ahead)) * static_size(
        channels_in(ahead), shape, packed.values.shape
    )
    for place, size in enumerate(sizes):
        surplus = _product(sizes[:place], count) - before
        if not isinstance(size, Dim) and size % count == 0 and common_value(surplus) == 0:
            require(surplus == 0, "view: {image} would be mixed with others")
            alone = [*sizes[:place], size // count, *sizes[place + 1 :]]
            result: Any = reshaped(loosened(packed), alone, must_view)
            if result.shape.is_channel(place) and size == count:
                return with_batch_at(result, place)
            atoms = BATCH + unnamed(result.shape.axes[place])
            return result.view(result.values, respelled(result.shape, place, atoms))
    return refuse(f"a view as {show_sizes(sizes)}, which would mix the images", packed)


def reshaped(source: Packed, asked: Sequence[Any], must_view: bool) -> Packed | Tensor:
    """Plain if all items end up in one dimension. It shares writes where a dense tensor would."""
    sizes = [
        size if isinstance(size, (Dim, int, torch.SymInt)) else size.__index__() for size in asked
    ]
    if len([size for size in sizes if is_inferred(size)]) > 1:
        raise RuntimeError("only one dimension can be inferred")
    if any(not isinstance(size, Dim) and size < -1 for size in sizes):
        raise RuntimeError(f"invalid shape {show_sizes(sizes)}")
    packed, sizes, plan = _plan(source, _unfolding(source, sizes))
    if isinstance(plan, rules.BatchInside):
        return _around_batch(packed, sizes, must_view)
    if not plan.checked:
        _check_total(packed, sizes)
    # Channels lie last, so moving them about H and W never copies, as for a channels-last tensor.
    moves_channels = is_image_like(source.shape) and (
        plan.plain_after == 1 or is_image_like(plan.shape)
    )
    places = _places(source, sizes)
    if places is None and not must_view:
        if packed.origin is source.origin and (source.origin is not None or not moves_channels):
            copy = arranged(packed, KEEP * packed.shape.rank, copy=True)
            return reshaped(copy.unlinked(), sizes, True)
        packed = packed.unlinked()
    values, how = packed.values, Tensor.view if must_view else Tensor.reshape
    if plan.plain_after is not None:
        after = math.prod(packed.channels()) // plan.plain_after
        rows = how(values, (values.shape[0], plan.plain_after, after)).transpose(0, 1)
        flat = [-1 if isinstance(size, Dim) else size for size in sizes]
        return _loans.lend(*_plain_view(packed, rows, flat))
    values = how(values, (values.shape[0], *plan.channels))
    shape = Shape(plan.shape.axes, plan.shape.fixed, places or ())
    return Packed(values, _geometry(packed, sizes, plan), shape, packed.origin)


def _plain_view(packed: Packed, rows: Tensor, sizes: list[int]) -> tuple[Tensor, Any]:
    """`rows` is [channels before, P, channels after], which only merge with P by a copy."""
    place = sizes.index(-1)
    before, after = math.prod(sizes[:place]), math.prod(sizes[place + 1 :])
    sizes[place] = rows.shape[0] * rows.shape[1] * rows.shape[2] // (before * after)
    if before == rows.shape[0] and (
        after == rows.shape[2] or (before == 1 and rows.is_contiguous())
    ):
        return rows.reshape(sizes), packed.origin
    copy = rows.clone(memory_format=torch.contiguous_format)
    return copy.view(sizes), origin_at(rows, packed.origin, Reordered(None), copy)


def _reshape(batch: Any, sizes: Sequence[Any], must_view: bool) -> Tensor:
    if not isinstance(batch, RaggedBatch):
        return _from_rows(batch, list(sizes), must_view)
    result = reshaped(parts(batch), sizes, must_view)
    return result_of(result) if isinstance(result, Packed) else result


def _from_rows(rows: Tensor, sizes: list[Any], must_view: bool) -> Tensor:
    """A plain tensor that holds the items end to end, as a batch again."""
    if isinstance(rows, Dim) or not has_dim(sizes):
        unsupported("a view of a size, or a plain view whose dtype comes from a batch")
    count, how = count_of(sizes), Tensor.view if must_view else Tensor.reshape
    dims = [place for place, size in enumerate(sizes) if isinstance(size, Dim)]
    batch = rules.batch_entry(tuple(rows.shape[:-1]), sizes[: dims[0]], count)
    if batch is None:  # No size can hold the images, so each has all of it, as of a position table.
        return _reshape(wrap(*as_tables(rows, count)), sizes, must_view)
    before, first = sizes[:batch], sizes[batch]
    if is_inferred(first):
        first = count
    inner = (
        first // count
        if not isinstance(first, Dim)
        else make_dim(column_of(first, count, "view") // count)
    )
    sides, after = [inner, *sizes[batch + 1 : dims[-1] + 1]], sizes[dims[-1] + 1 :]
    if rows.dim() > 1 and rows.shape[-1] != 1 and not before and not after and batch < dims[0] - 1:
        # As `x.values().view_as(x)` would, which is valid and never meant.
        unsupported(
            f"a view that spreads the columns of a plain {list(rows.shape)} over the pixels"
        )
    each = rows.numel() // max(math.prod(before), 1)
    if any(is_inferred(size) for size in sides + after):
        known = _product(sides + after, count).sum(0, keepdim=True).clamp(min=1)
        inferred = common_value(each // known)
        sides, after = [
            [inferred if is_inferred(n) else n for n in part] for part in (sides, after)
        ]
    shape, lengths = rules.unfolded(len(before), sides, len(after))
    geometry = geometry_from(lengths, count, "view")
    total = geometry.pixels * math.prod(after)
    _dynamo.assume(each == total)
    if each != total:
        raise RuntimeError(
            f"a plain tensor of shape {list(rows.shape)} cannot be viewed as {show_sizes(sizes)}, "
            f"whose images hold {total * math.prod(before)} elements"
        )
    values = how(rows, (*before, geometry.pixels, *after)).movedim(len(before), 0)
    return wrap(values, geometry, shape)


@override(Tensor.view)
@override(Tensor.view, table=DIM_OVERRIDES)
def view(func: Function, input: Any, *args: Any, size: Any = None, dtype: Any = None) -> Tensor:
    args = args if dtype is None else (dtype,)
    if not args or not isinstance(args[0], torch.dtype):
        return _reshape(input, spread(args, size), True)
    packed = parts(batch_of(input, "view"))
    if args[0].itemsize != packed.values.dtype.itemsize:
        unsupported("a view as a dtype of another width")
    return wrap(*packed.view(packed.values.view(args[0]), packed.shape))


@override(*named("reshape"))
@override(*named("reshape"), table=DIM_OVERRIDES)
def reshape(func: Function, input: Any, *args: Any, shape: Any = None) -> Tensor:
    return _reshape(input, spread(args, shape), False)


@override(*methods("view_as reshape_as"))
def reshape_as(func: Function, input: Any, other: Any) -> Tensor:
    if input is other:  # As autograd.Function asks of an input that is returned as it is.
        packed = parts(input)
        return wrap(*packed.view(alias(packed.values), packed.shape))
    sizes = contents(other).sizes() if isinstance(other, RaggedBatch) else tuple(other.shape)
    return _reshape(input, sizes, name_of(func) == "view_as")


def flattened(packed: Packed, start: int, stop: int) -> Packed | Tensor:
    sizes = list(packed.sizes())
    length = -1 if has_dim(sizes[start:stop]) else math.prod(sizes[start:stop])
    return reshaped(packed, [*sizes[:start], length, *sizes[stop:]], False)


@override(*named("flatten ravel"))
def flatten(func: Function, input: RaggedBatch, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    packed = parts(input)
    if packed.shape.rank == 0:
        return _reshape(input, [1], False)
    start, stop = packed.shape.axis(start_dim), packed.shape.axis(end_dim) + 1
    if stop - start < 1:
        raise RuntimeError("flatten: start_dim cannot come after end_dim")
    result = input if stop - start == 1 else flattened(packed, start, stop)
    return result_of(result) if isinstance(result, Packed) else result


@override(*named("unflatten"))
@override(*named("unflatten"), table=DIM_OVERRIDES)
def unflatten(func: Function, input: Any, dim: int, sizes: Sequence[Any]) -> Tensor:
    own = contents(input).sizes() if isinstance(input, RaggedBatch) else tuple(input.shape)
    axis = range(len(own))[dim]
    return _reshape(input, (*own[:axis], *sizes, *own[axis + 1 :]), True)
