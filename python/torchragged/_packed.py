"""A batch taken apart, and the ways to rearrange it without changing what it stands for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _dynamo
from torchragged._C import MAX_SIDE
from torchragged._ops.copy import strided_copy
from torchragged._origin import Box, Origin, Picked, Reordered, origin_at
from torchragged._shape import arrangement as arrange
from torchragged._shape import dim
from torchragged._shape import shape as shapes
from torchragged._shape.geometry import ANY, Geometry
from torchragged._shape.plans import box_plan, diagonal_plan, reordering_plan
from torchragged._shape.shape import BATCH, Shape, channels_in, sides_in, static_size
from torchragged._shape.tables import require

_ALONE = "torchragged.adapt(model) runs any model, and torchragged.per_image(fn) any function"


class Packed(NamedTuple):
    values: Tensor
    geometry: Geometry
    shape: Shape
    origin: Origin | None = None  # If the values are, or view, a copy that stands for a view.

    def channels(self) -> tuple[int, ...]:
        return tuple(self.values.shape[1:])

    def size(self, axis: int) -> Any:
        return dim.size_of(self.geometry, self.shape, self.values.shape, axis)

    def sizes(self) -> tuple[Any, ...]:
        return dim.sizes_of(self.geometry, self.shape, self.values.shape)

    def lengths(self, axis: int) -> Tensor:
        return dim.lengths(self.geometry, self.shape, self.values.shape, axis)

    def static_size(self, axis: int) -> int:
        """Of the atoms in an axis that are neither N nor ragged."""
        return static_size(self.shape.axes[axis], self.shape, self.values.shape)

    def is_one(self, axis: int) -> bool:
        """Whether an axis is known to be at most 1 long in every item."""
        ones = [self.geometry.ones[int(side)] for side in self.shape.ragged_sides(axis)]
        return (
            BATCH not in self.shape.axes[axis] and ANY not in ones and self.static_size(axis) == 1
        )

    def describe(self) -> str:
        return shapes.describe(self.shape, self.values.shape, self.geometry.count)

    def view(self, values: Tensor, shape: Shape) -> "Packed":
        return Packed(values, self.geometry, shape, self.origin)

    def like(self, values: Tensor) -> "Packed":
        """New values with the same axes."""
        return Packed(values, self.geometry, self.shape.fresh())

    def copied(self, values: Tensor, geometry: Geometry, shape: Shape, place: Any) -> "Packed":
        """A copy that stands for a view."""
        return Packed(values, geometry, shape, origin_at(self.values, self.origin, place, values))

    def unlinked(self) -> "Packed":
        """A copy that is one in dense code too."""
        return Packed(self.values, self.geometry, self.shape.contiguous())


def as_matrix(values: Tensor) -> Tensor:
    """Packed values with their channel axes as one, which is how kernels take them."""
    if values.dim() == 2:
        return values
    return values.reshape(values.shape[0], math.prod(values.shape[1:]))


def with_channels_of(matrix: Tensor, values: Tensor) -> Tensor:
    """Undoes `as_matrix(values)` on a kernel's result."""
    return matrix if values.dim() == 2 else matrix.view(matrix.shape[0], *values.shape[1:])


def holds_pixels(packed: Packed) -> bool:
    """Whether the items are signals, images or volumes, none empty. Only eager mode can tell."""
    if is_dynamo_compiling() or len(packed.shape.fixed) > 3 or packed.values.numel() == 0:
        return False
    sizes = packed.geometry.sizes.numpy()
    return bool(sizes.min() >= 1 and sizes.max() <= MAX_SIDE >= math.prod(packed.channels()))


def permute(packed: Packed, order: Sequence[int]) -> Packed:
    shape, channels = shapes.permuted(packed.shape, tuple(order))
    return packed.view(packed.values.permute(channels), shape)


def unsqueeze(packed: Packed, axis: int) -> Packed:
    shape, channel = shapes.inserting(packed.shape, axis)
    return packed.view(packed.values.unsqueeze(channel), shape)


def with_rank(packed: Packed, rank: int) -> Packed:
    for _ in range(rank - packed.shape.rank):
        packed = unsqueeze(packed, 0)
    return packed


def arranged(packed: Packed, requests: str, copy: bool = False) -> Packed:
    """With its axes held as `_shape/arrangement.py` is asked: a view, or else one copy."""
    values, source, shape = packed.values, packed.geometry, packed.shape
    channels = packed.channels()
    target = arrange.arrangement(shape, requests, channels)
    if target.unchanged and not copy:
        return packed
    if target.squeezed:
        lengths = source.product(target.squeezed)

        def message() -> str:
            problem = f"a dimension of {packed.describe()} must be 1"
            return f"{problem}, but is {{}} in {{image}}. {_ALONE}"

        require(lengths == 1, message, lengths, error="NotImplementedError")
    moves, regroups = arrange.moved_atoms(target, shape, channels, source.ones)
    geometry = _grouped(packed, target, same_rows=not regroups)
    sizes = [static_size(group, shape, values.shape) for group in target.channels]
    if regroups or target.merges_channels:
        moves = moves or is_dynamo_compiling() or not values.is_contiguous()
    if not moves and not copy:
        rows = geometry.pixels if regroups else values.shape[0]
        return Packed(values.view(rows, *sizes), geometry, target.shape, packed.origin)
    plan = reordering_plan(source.sizes, channels, target.order)
    moved = strided_copy([values], [plan], geometry.pixels * math.prod(sizes))
    return packed.copied(
        moved.view(geometry.pixels, *sizes), geometry, target.shape, Reordered(plan)
    )


def _grouped(packed: Packed, target: arrange.Arrangement, same_rows: bool) -> Geometry:
    groups = [
        (sides_in(group), static_size(channels_in(group), packed.shape, packed.values.shape))
        for group in target.sides
    ]
    return packed.geometry.grouped(groups, same_rows)


def arranged_geometry(packed: Packed, requests: str) -> Geometry:
    """What `arranged` would give, without touching the values."""
    return _grouped(packed, arrange.arrangement(packed.shape, requests, packed.channels()), False)


def holding(packed: Packed, request: str, *axes: int) -> Packed:
    """With these axes held in one way, and the others as they are."""
    return arranged(packed, arrange.requesting(packed.shape, request, axes))


def merged(packed: Packed) -> Packed:
    """With one atom for each axis, but for that of the batch."""
    return arranged(packed, arrange.MERGE * packed.shape.rank)


def as_channel(packed: Packed, axis: int) -> Packed:
    """With an axis of constant length as one dimension of the packed tensor."""
    return packed if packed.shape.is_channel(axis) else holding(packed, arrange.MERGE, axis)


def as_sides(packed: Packed, *axes: int) -> Packed:
    shape = packed.shape
    if all(shape.is_side(axis) and shape.is_ragged(axis) for axis in axes):
        return packed
    return holding(packed, arrange.SIDE, *axes)


def as_constant(packed: Packed, axis: int, length: int) -> Packed:
    """With a ragged axis, which is known to have this length in every item, as a channel."""
    packed = as_sides(packed, axis)
    shape = shapes.with_fixed(packed.shape, packed.shape.side(axis), length)
    return as_channel(packed.view(packed.values, shape), axis)


def with_constant_length(packed: Packed, axis: int, length: int, message: str) -> Packed:
    """The same after a check. The message, as `require` takes it, gets the length."""
    lengths = packed.lengths(axis)
    require(lengths == length, f"{message}. {_ALONE}", lengths, error="NotImplementedError")
    return as_constant(packed, axis, length)


def loosened(packed: Packed) -> Packed:
    """A batch of one as the whole tensor that it is, since where its N stands cannot be known."""
    axis = packed.shape.batch_axis()
    if axis is None:
        return packed
    atoms = shapes.unnamed(packed.shape.axes[axis]).replace(BATCH, "")
    shape = shapes.respelled(packed.shape, axis, atoms or ".")
    values = packed.values if atoms else packed.values.unsqueeze(shape.packed_axis(axis))
    return packed.view(values, shape)


def with_batch_at(packed: Packed, axis: int) -> Packed:
    """A tensor without a batch axis, with a channel axis of size 1 expanded to N."""
    values = packed.values.squeeze(packed.shape.packed_axis(axis))
    return packed.view(values, shapes.respelled(packed.shape, axis, BATCH))


def region(packed: Packed, start: Tensor, target: Geometry, steps: Sequence[int]) -> Packed:
    """A box from each item. `start` has a column for each side."""
    box = Box(packed.geometry, target, start, tuple(steps))
    return packed.copied(box.read(packed.values), target, packed.shape, box)


def diagonal_of_channels(packed: Packed, first: int, second: int) -> Packed:
    """Along two constant axes of one length, of which the later is dropped."""
    packed = holding(packed, arrange.MERGE, first, second)
    own, other = packed.shape.packed_axes((first, second))
    values = packed.values.diagonal(0, own, other).movedim(-1, own)
    return packed.view(values, shapes.without(packed.shape, (second,), True))


def diagonal_of_sides(packed: Packed, first: int, second: int) -> Packed:
    """The same for any two axes that are equally long in each item."""
    packed = holding(packed, arrange.SIDE_LAST, first, second)
    source, shape = packed.geometry, shapes.reduced(packed.shape, (second,), False)[0]
    target = source.first(len(shape.fixed))
    every = torch.arange(source.pixels, device=packed.values.device)
    rows = strided_copy([every], [diagonal_plan(source.sizes)], target.pixels)
    return packed.copied(packed.values[rows], target, shape, Picked((rows,)))


def placed(
    parts: Sequence[tuple[Tensor, Geometry, Tensor | None]], target: Geometry, rows: int
) -> Tensor:
    """Each part's items within `target`'s, from a corner given for each item. The rest is zero."""
    channels = parts[0][0].shape[1:]
    width, steps = math.prod(channels), [1] * len(target.ones)
    plans = [
        box_plan(own.sizes, own.sizes, None, steps, target.sizes, corner, width)
        for _, own, corner in parts
    ]
    return strided_copy([part[0] for part in parts], plans, rows * width).view(rows, *channels)


def to_plain(packed: Packed) -> tuple[Tensor, Origin | None]:
    """What has no ragged side, as a dense tensor: a view of the packed one if that can be."""
    if packed.shape.fixed:
        packed = merged(packed)
    values, shape = packed.values, packed.shape
    sizes = [packed.size(axis) for axis in range(shape.rank)]
    return values.movedim(0, shapes.channels_before_batch(shape)).reshape(sizes), packed.origin


def from_plain(tensor: Tensor, like: Packed, batched: bool, what: str) -> Packed:
    """A plain tensor of `like`'s rank as items without sides. If `batched`, each item takes its own
    part of the dimension where `like` has its batch; otherwise each has all of it."""
    geometry, axis = like.geometry.first(0), like.shape.batch_axis()
    if axis is None or not batched:
        shape = shapes.spelled(["."] * tensor.dim(), ())
        return Packed(tensor.expand(geometry.count, *tensor.shape), geometry, shape)
    atoms, parts = batch_parts(like, axis, tensor.shape[axis], what)
    shape = shapes.spelled([atoms if k == axis else "." for k in range(tensor.dim())], ())
    values = tensor.unflatten(axis, parts).movedim(axis + atoms.index(BATCH), 0)
    return Packed(values, geometry, shape)


def with_dense_windows(windows: Packed, tensor: Tensor) -> Packed:
    """A plain tensor with a row for each of these windows, which are the rows of their batch."""
    axes = [windows.shape.axes[0], *["."] * (tensor.dim() - 1)]
    return Packed(tensor, windows.geometry, shapes.spelled(axes, windows.shape.fixed))


def as_tables(tensor: Tensor, count: int) -> Packed:
    """A plain tensor of which each of so many items has all."""
    geometry = Geometry.of_sides(torch.empty(count, 0, dtype=torch.int64, device="cpu"), "a table")
    _dynamo.assume(geometry.pixels == count)
    return Packed(
        tensor.expand(count, *tensor.shape), geometry, shapes.spelled("." * tensor.dim(), ())
    )


def batch_parts(like: Packed, axis: int, size: int, what: str) -> tuple[str, list[int]]:
    """The atoms of `like`'s batch axis and their sizes, within a dense dimension of this size."""
    atoms, count = like.shape.axes[axis], like.geometry.count
    if sides_in(atoms) or size != count * like.static_size(axis):
        many = count if atoms == BATCH else f"{count} in a batch of shape {like.describe()}"
        raise RuntimeError(f"{what}: got an operand for {size} images, but there are {many}")
    packed = like.values.shape
    parts = [count if atom == BATCH else static_size(atom, like.shape, packed) for atom in atoms]
    return shapes.unnamed(atoms), parts


def from_uniform(rows: Tensor, like: Packed, sizes: Sequence[int]) -> Packed:
    """Rows with `like`'s axes, but with these constant sizes in place of its sides."""
    count = like.geometry.count
    shape, order = shapes.sides_as_channels(like.shape)
    values = rows.view(count, *sizes, *rows.shape[1:]).permute(order)
    return Packed(values, like.geometry.first(0), shape)


def channels_first(values: Tensor) -> Tensor:
    """[M, ..., C] as a contiguous [M, C, ...], by our copy, which transposes faster than torch."""
    count, *sides, channels = values.shape
    area = math.prod(sides)
    if channels == 1 or values.numel() == 0:
        return values.movedim(-1, 1).contiguous()
    one_item = torch.ones(1, 1, dtype=torch.int64, device="cpu")
    plan = reordering_plan(one_item, (count, area, channels), (0, 1, 3, 2))
    return strided_copy([values], [plan], values.numel()).view(count, channels, *sides)


def item_view(packed: Packed, rows: Tensor, sizes: Sequence[int]) -> tuple[Tensor, list[int]]:
    """One item's rows with a dimension for each atom but N, in logical order, and the sizes to
    which those merge in a batch of one."""
    order, spans = shapes.atom_order(packed.shape)
    atoms = rows.view(*sizes, *rows.shape[1:]).permute(order) if order else rows.view(())
    return atoms, [math.prod(atoms.shape[start:stop]) for start, stop in spans]


def padded(packed: Packed, fill: float) -> Tensor:
    """Every item at the start of a dense tensor that holds the largest."""
    packed = merged(packed)
    if packed.shape.batch_axis() is None:
        has_room = packed.shape.rank > 0 and packed.shape.is_channel(0) and packed.is_one(0)
        packed = with_batch_at(packed if has_room else unsqueeze(packed, 0), 0)
    source = packed.geometry
    largest = source.sizes.amax(0, keepdim=True)
    canvas = Geometry.of_sides(largest.expand_as(source.sizes), "to_padded")
    rows = placed([(packed.values, source, None)], canvas, canvas.pixels)
    if fill != 0:
        real = torch.ones(
            source.pixels, *[1] * (rows.dim() - 1), dtype=torch.bool, device=rows.device
        )
        real = placed([(real, source, None)], canvas, canvas.pixels)
        rows = torch.where(real, rows, rows.new_full((), fill))
    return to_plain(from_uniform(rows, packed, largest[0].tolist()))[0].contiguous()
