"""Indexing and assignment: choosing images, channels and regions."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _dynamo, _loans
from torchragged._batch import RaggedBatch, contents, for_writing, parts, result_of, written
from torchragged._C import MAX_SIDE
from torchragged._ops import columns
from torchragged._ops.resample import reframe
from torchragged._origin import Box, Picked, write_back
from torchragged._overrides import items, masks
from torchragged._overrides.arguments import batch_of, refuse, within_items
from torchragged._overrides.broadcast import align_all
from torchragged._overrides.lines import take_along, windows_along
from torchragged._overrides.points import take_points
from torchragged._overrides.registry import Function, named, override
from torchragged._overrides.views import dropping
from torchragged._packed import (
    Packed,
    as_channel,
    as_matrix,
    as_sides,
    holds_pixels,
    permute,
    region,
    unsqueeze,
    with_channels_of,
)
from torchragged._shape import shape as shapes
from torchragged._shape.dim import Dim, column_of, has_dim, make_dim
from torchragged._shape.geometry import ANY, ONE, REDUCED, Geometry
from torchragged._shape.tables import common_value, require
from torchragged._subclass import unsupported

_SEQUENCES = (list, tuple, range)
ALL = slice(None)


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _is_integer(item: Any) -> bool:
    """A Dim is one for each image."""
    if isinstance(item, Dim):
        return True
    if isinstance(item, Tensor):
        return not isinstance(item, RaggedBatch) and item.dim() == 0 and item.dtype != torch.bool
    return isinstance(item, (int, np.integer, torch.SymInt)) and not isinstance(item, bool)


def _is_vector(item: Any) -> bool:
    if isinstance(item, _SEQUENCES):
        numbers = [isinstance(entry, (bool, np.bool_)) or _is_integer(entry) for entry in item]
        return all(numbers) and not has_dim(item)
    return item.ndim == 1


def _is_list(item: Any) -> bool:
    return isinstance(item, (*_SEQUENCES, np.ndarray, Tensor)) and not _is_integer(item)


def _is_old_tuple(index: Any) -> bool:
    """torch still reads a list of slices as a tuple, and libraries write them."""
    return isinstance(index, list) and any(
        item is None or item is ... or isinstance(item, slice) for item in index
    )


def _spelled_out(index: Any, packed: Packed) -> list[Any]:
    """One item for each axis, and the Nones between them."""
    rank = packed.shape.rank
    given = list(index) if isinstance(index, tuple) or _is_old_tuple(index) else [index]
    if any(isinstance(item, (RaggedBatch, bool)) for item in given):
        refuse("an index with a boolean or a batch in it", packed)
    for item in given:
        if not (
            item is None
            or item is ...
            or isinstance(item, slice)
            or _is_integer(item)
            or _is_list(item)
        ):
            raise IndexError(f"a {type(item).__name__} is not an index")
    gaps = [place for place, item in enumerate(given) if item is Ellipsis]
    missing = rank - len([item for item in given if item is not None]) + len(gaps)
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"too many indices for a batch of {rank} dimensions")
    place = gaps[0] if gaps else len(given)
    return given[:place] + [ALL] * missing + given[place + 1 :]


def _bound(value: Any, default: Any, lengths: Tensor) -> Tensor:
    """A slice's start or stop within each image, by Python's rules."""
    if value is None:
        return default
    value = value if isinstance(value, Dim) else max(min(value, 2**62), -(2**62))
    column = column_of(value, lengths.shape[0], "slicing")
    return torch.where(column < 0, column + lengths, column).clamp(min=0).minimum(lengths)


def _takes_one(part: slice, step: int) -> bool:
    """Whether a slice gives at most one element of any length."""
    if has_dim([part.start, part.stop]):
        return False
    start = 0 if part.start is None else part.start
    if part.stop is None:
        return -step <= start < 0
    return (start < 0) == (part.stop < 0) and part.stop - start <= step


def _span(item: Any, lengths: Tensor, axis: int) -> tuple[Tensor, Tensor, int, bool]:
    """An int's or a slice's start, length and step in each image, and whether that length is 1."""
    if not isinstance(item, slice):
        at = column_of(item, lengths.shape[0], "indexing")
        message = (
            f"index {{}} is out of range for dimension {axis}, which is {{}} long in {{image}}"
        )
        require((-lengths <= at) & (at < lengths), message, at, lengths, error="IndexError")
        return torch.where(at < 0, at + lengths, at), torch.ones_like(at), 1, True
    if isinstance(item.step, Dim):
        unsupported("a slice whose step differs from image to image")
    step = 1 if item.step is None else operator.index(item.step)
    if step < 1:
        raise ValueError("a slice's step must be positive")
    start = _bound(item.start, torch.zeros_like(lengths), lengths)
    length = (_bound(item.stop, lengths, lengths) - start + step - 1) // step
    return start, length.clamp(min=0), step, _takes_one(item, step)


def _trimmed(packed: Packed, chosen: dict[int, Any]) -> Packed | None:
    """The commonest crops, which take as much from the ends of every image, in less host time."""
    source, shape = packed.geometry, packed.shape
    if not holds_pixels(packed) or REDUCED in source.ones:
        return None
    count = len(source.ones)
    starts, steps, rules = [0] * count, [1] * count, [(1, 0, 1)] * count
    sizes = source.sizes.numpy()
    for axis, item in chosen.items():
        if not isinstance(item, slice) or (item.stop is not None and not _is_negative(item.stop)):
            return None
        start, step = 0 if item.start is None else item.start, 1 if item.step is None else item.step
        if type(start) is not int or type(step) is not int or start < 0 or not 0 < step <= MAX_SIDE:
            return None
        side, cut = shape.side(axis), start - (item.stop or 0)
        if sizes[:, side].min() <= cut:
            return None
        starts[side], steps[side], rules[side] = start, step, (1, step - 1 - cut, step)
        spans = cut < step and not (sizes[:, side] % step).any()
        shape = shapes.sliced(shape, axis, step != 1, spans)
    target, values = source.affine("slicing", *rules), packed.values
    box = Box(source, target, torch.from_numpy(np.full(sizes.shape, starts)), tuple(steps))
    if max(steps) > 1:  # The strided copy has the quicker gradient.
        return packed.copied(box.read(values), target, shape, box)
    frame = source.sizes, target.sizes, target.pixels, starts, steps
    copy = with_channels_of(reframe(as_matrix(values), *frame, "constant", 0), values)
    return packed.copied(copy, target, shape, box)


def _is_negative(bound: Any) -> bool:
    return type(bound) is int and bound < 0


def crop(packed: Packed, chosen: dict[int, Any]) -> Packed:
    """Slices, or ints that keep their axes, along any axes but the batch's, in one copy."""
    packed = as_sides(packed, *chosen)
    trimmed = _trimmed(packed, chosen)
    if trimmed is not None:
        return trimmed
    source, shape = packed.geometry, packed.shape
    lengths = list(source.sizes.unbind(1))
    starts = [torch.zeros_like(lengths[0])] * len(lengths)
    steps, ones = [1] * len(lengths), [ANY if one == ANY else ONE for one in source.ones]
    for axis, item in chosen.items():
        side = shape.side(axis)
        starts[side], lengths[side], steps[side], is_one = _span(item, lengths[side], axis)
        ones[side] = ONE if is_one else ones[side]
        # Traced code asks its first batch, which is worth the time only for a step.
        surplus = lengths[side] * steps[side] - source.sizes[:, side]
        spans = (steps[side] != 1 or not is_dynamo_compiling()) and common_value(surplus) == 0
        shape = shapes.sliced(shape, axis, steps[side] != 1, spans)
    target = Geometry.of_sides(torch.stack(lengths, 1), "slicing", "".join(ones))
    cut = region(packed, torch.stack(starts, 1), target, steps)
    return cut.view(cut.values, shape)


def _along_channel(packed: Packed, axis: int, item: Any) -> Packed:
    """An int keeps its axis."""
    packed = as_channel(packed, axis)
    place, values = packed.shape.packed_axis(axis), packed.values
    if _is_list(item):
        key = (*[ALL] * place, list(item) if isinstance(item, _SEQUENCES) else item)
        copy = columns.chosen(values, place, key[-1])
        copy = values[key] if copy is None else copy
        return packed.copied(copy, packed.geometry, packed.shape, Picked(key))
    if isinstance(item, slice):
        part, step = values[(*[ALL] * place, item)], 1 if item.step is None else item.step
    else:
        part, step = values.select(place, item).unsqueeze(place), 1
    spans = part.shape[place] * step == values.shape[place]
    return packed.view(part, shapes.sliced(packed.shape, axis, bool(step != 1), bool(spans)))


def _has_sizes(item: Any) -> bool:
    return has_dim([item.start, item.stop, item.step] if isinstance(item, slice) else [item])


def _indexed(packed: Packed, given: list[Any]) -> Packed:
    """For an index that takes no single image. The result is linked to its source."""
    per_axis = [item for item in given if item is not None]
    sides, lists = {}, {}
    for axis, item in enumerate(per_axis):
        if _is_whole(item):
            continue
        if packed.shape.axes[axis] == shapes.BATCH and not _is_integer(item):
            if _has_sizes(item):
                refuse("choosing images by a size", packed)
            packed = items.choose(packed, axis, item)
            continue
        packed = within_items(packed, axis, "indexing")
        if not packed.shape.is_ragged(axis) and not _has_sizes(item):
            packed = _along_channel(packed, axis, item)
        elif _is_list(item):
            lists[axis] = item
        else:
            sides[axis] = item
    packed = crop(packed, sides) if sides else packed
    for axis, item in lists.items():
        packed = take_along(packed, axis, item)
    dropped = tuple([axis for axis, item in enumerate(per_axis) if _is_integer(item)])
    packed = dropping(packed, dropped) if dropped else packed
    kept = [item for item in given if item is None or not _is_integer(item)]
    for axis, item in enumerate(kept):
        packed = unsqueeze(packed, axis) if item is None else packed
    return packed


def _chooses_points(given: list[Any]) -> bool:
    lists = [item for item in given if _is_list(item)]
    return len(lists) > 1 or not all(_is_vector(item) for item in lists)


def _points(packed: Packed, given: list[Any]) -> tuple[Tensor, Any]:
    """As in torch, ints and slices come first, and then all lists together."""
    kept = [item for item in given if item is None or not _is_integer(item)]
    lists = {axis: item for axis, item in enumerate(kept) if _is_list(item)}
    if any(isinstance(item, _SEQUENCES) and has_dim(item) for item in lists.values()):
        refuse("an index with a list of sizes", packed)
    return take_points(_indexed(packed, [ALL if _is_list(item) else item for item in given]), lists)


def _single_image(packed: Packed, given: list[Any]) -> tuple[Tensor, Any, tuple[Any, ...]] | None:
    """The image that an int chooses, as a dense batch of one; its origin; and the index into it."""
    axis = packed.shape.batch_axis()
    places = [place for place, item in enumerate(given) if item is not None]
    if axis is None or not _is_integer(given[places[axis]]):
        return None
    if packed.shape.is_ragged(axis) or isinstance(given[places[axis]], Dim):
        return None  # Refused along the way, unless there is one image.
    _dynamo.break_graph("x[i], whose shape depends on the sizes")
    image, part = items.locate(packed, axis, int(given[places[axis]]))
    if any(_has_sizes(item) for item in given):
        refuse("indexing one image by the sizes of all", packed)
    index = [part if place == places[axis] else item for place, item in enumerate(given)]
    return *items.one_item(packed, image), tuple(index)


def _leading_mask(packed: Packed, index: Any) -> tuple[Packed, Packed] | None:
    """For `x[mask]` and `x[mask, :, 0]`: what the rest of the index leaves, and the mask."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if not isinstance(first, RaggedBatch):
        return None
    mask = contents(first)
    if mask.values.dtype != torch.bool or mask.shape.rank > packed.shape.rank:
        refuse("indexing by a batch that is not a boolean mask of its first dimensions", packed)
    if not rest:
        return packed, mask
    given = _spelled_out((*[ALL] * mask.shape.rank, *rest), packed)
    if any(_is_list(item) for item in given):
        refuse("an index with a mask and a list", packed)
    return _indexed(packed, given), mask


@override(Tensor.__getitem__)
def getitem(func: Function, input: Any, index: Any) -> Tensor:
    if not isinstance(input, RaggedBatch):
        return masks.look_up(input, index)
    packed = parts(input)
    masked = _leading_mask(packed, index)
    if masked is not None:
        return masks.chosen(*masked)
    given = _spelled_out(index, packed)
    copies, single = any(_is_list(item) for item in given), _single_image(packed, given)
    if single is not None:
        image, origin, rest = single
        return _loans.lend(image[rest], None if copies else origin)
    if _chooses_points(given):
        return _points(packed, given)[0]
    packed = _indexed(packed, given)
    return result_of(packed.unlinked() if copies else packed)


def _assign(target: Packed, value: Any) -> None:
    if isinstance(value, Tensor) and not isinstance(value, Dim):
        # As in torch, a value may have further leading dimensions of size 1.
        given = contents(value) if isinstance(value, RaggedBatch) else None
        extra = (value.dim() if given is None else given.shape.rank) - target.shape.rank
        for _ in range(extra):
            if given is None:
                value = value.squeeze(0)
            else:
                value = given = dropping(within_items(given, 0, "assignment"), (0,))
    target, (values, source), _ = align_all((target, value), {}, "assignment", into=True)
    values[...] = source
    written(target)


@override(Tensor.__setitem__)
def setitem(func: Function, input: Any, index: Any, value: Any) -> None:
    packed = for_writing(batch_of(input, "assignment"))
    masked = _leading_mask(packed, index)
    if masked is not None:
        return masks.assign(*masked, value)
    given = _spelled_out(index, packed)
    single = _single_image(packed, given)
    if single is None and not _chooses_points(given):
        return _assign(_indexed(packed, given), value)
    if isinstance(value, (RaggedBatch, Dim)):
        unsupported("assigning a batch to one image or to points")
    target, origin, rest = (*_points(packed, given), (...,)) if single is None else single
    target[rest] = value
    write_back(origin)


def along(batch: RaggedBatch, dim: int, item: Any) -> Tensor:
    """`batch[..., item, ...]`, with the item in this dimension."""
    return getitem(Tensor.__getitem__, batch, (*[ALL] * batch._shape.axis(dim), item))


@override(*named("select"))
def select(func: Function, input: Any, dim: int, index: Any) -> Tensor:
    return along(batch_of(input, "select"), dim, index)


@override(*named("index_select"))
def index_select(func: Function, input: Any, dim: int, index: Tensor) -> Tensor:
    if isinstance(index, (RaggedBatch, Dim)) or not isinstance(index, Tensor) or index.dim() > 1:
        unsupported("index_select with anything but a plain vector")
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"index_select: expected int32 or int64 indices, got {index.dtype}")
    return along(batch_of(input, "index_select"), dim, index.reshape(-1))


@override(Tensor.unfold)
def unfold(func: Function, input: Any, dimension: int, size: int, step: int) -> Tensor:
    packed = parts(batch_of(input, "unfold"))
    axis = packed.shape.axis(dimension)
    if has_dim([size, step]):
        unsupported("unfold with a size or step for each image")
    if size < 1 or step < 1:
        raise RuntimeError(f"unfold: the size and step must be positive, not {size} and {step}")
    packed = within_items(packed, axis, "unfold")
    if packed.shape.is_ragged(axis):
        return result_of(windows_along(packed, axis, size, step))
    packed = as_channel(packed, axis)
    shape, place, order = shapes.unfolding(packed.shape, axis, size == step)
    values = packed.values.unfold(packed.shape.packed_axis(axis), size, step).movedim(-1, place)
    return result_of(permute(packed.view(values, shape), order))


@override(*named("narrow"))
def narrow(func: Function, input: Any, dim: int, start: Any, length: Any) -> Tensor:
    packed = contents(batch_of(input, "narrow"))
    axis, count = packed.shape.axis(dim), packed.geometry.count
    if not packed.shape.is_ragged(axis) and not has_dim([start, length]):
        size = packed.size(axis)
        first = start + size if start < 0 else start
        if not 0 <= first <= first + length <= size:
            raise RuntimeError(f"narrow: {length} elements from {start} do not fit in {size}")
        return along(input, axis, slice(first, first + length))
    lengths, first = packed.lengths(axis), column_of(start, count, "narrow")
    first = torch.where(first < 0, first + lengths, first)
    last = first + column_of(length, count, "narrow")
    message = "narrow: the part from {} to {} does not fit the {} of {image}"
    require((first >= 0) & (first <= last) & (last <= lengths), message, first, last, lengths)
    if has_dim([start, length]):
        return along(input, axis, slice(make_dim(first), make_dim(last)))
    return along(
        input, axis, slice(start, None if start < 0 and start + length == 0 else start + length)
    )
