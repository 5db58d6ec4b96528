"""Bringing batches that are held in different ways to one shape, with or without broadcasting."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged._ops.reduce import image_expand
from torchragged._origin import write_back
from torchragged._packed import (
    Packed,
    arranged,
    as_matrix,
    batch_parts,
    loosened,
    merged,
    with_channels_of,
    with_rank,
)
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import CHANNEL, KEEP, MERGE, SIDE
from torchragged._shape.geometry import ANY, ONE, REDUCED, Geometry
from torchragged._shape.shape import BATCH, channels_in, sides_in
from torchragged._shape.tables import require, upload


def expand_rows(rows: Tensor, geometry: Geometry, kept: int = 0) -> Tensor:
    """[N, ...] as [P, ...], with each image's row at each of its pixels. With `kept` sides, there
    is a row for each position along those."""
    sizes = geometry.lines(kept).sizes
    return with_channels_of(image_expand(as_matrix(rows), sizes, geometry.pixels), rows)


def are_alike(first: Packed, second: Packed) -> bool:
    """Whether their packed tensors broadcast as they stand, given that their sizes are equal."""
    shape, own, other = first.shape, first.geometry, second.geometry
    if shape.axes != second.shape.axes or shape.fixed != second.shape.fixed:
        return False
    if not shape.is_merged():
        return own is other or own.ones.replace(REDUCED, ONE) == other.ones.replace(REDUCED, ONE)
    within = [axis for axis in range(shape.rank) if not shape.is_channel(axis)]
    if any(first.values.shape[k] != second.values.shape[k] for k in shape.packed_axes(within)):
        return False
    # One length may be made of other sides, but only eager mode can tell.
    return is_dynamo_compiling() or own is other or torch.equal(own.sizes, other.sizes)


def _mismatch(first: Packed, second: Packed, what: str) -> RuntimeError:
    return RuntimeError(
        f"{what}: batches of shapes {first.describe()} and {second.describe()} do not have their "
        "images and sides in the same dimensions. To use an [N, H, W] mask with [N, C, H, W] "
        "images, unsqueeze(1) it"
    )


def _with_one_batch_axis(operands: list[Packed], what: str) -> list[Packed]:
    batched = [packed for packed in operands if packed.shape.batch_axis() is not None]
    for packed in operands:
        operands[0].geometry.check_count(packed.geometry, what)
    for packed in batched:
        if packed.shape.batch_axis() != batched[0].shape.batch_axis():
            if packed.geometry.count == 1:
                return [loosened(packed) for packed in operands]
            raise _mismatch(batched[0], packed, what)
    return operands


def adopting_batch(packed: Packed, like: Packed, axis: int, what: str) -> Packed:
    """Without a batch axis, but as long as `like`'s there: item i takes its own part."""
    atoms, sizes = batch_parts(like, axis, packed.static_size(axis), what)
    count, place = packed.geometry.count, packed.shape.packed_axis(axis)
    values = packed.values.unflatten(place, sizes).movedim(place + atoms.index(BATCH), 1)
    images = upload(torch.arange(count, device="cpu"), values.device)
    rows = torch.arange(packed.geometry.pixels, device=values.device)
    values = values[rows, expand_rows(images, packed.geometry)]
    return Packed(values, packed.geometry, shapes.respelled(packed.shape, axis, atoms))


def _requests(packed: Packed, operands: list[Packed], wide: Sequence[int], stretch: bool) -> str:
    """Sides where another operand is ragged, except that a length of 1 may `stretch`."""
    requests = ""
    for axis, atoms in enumerate(packed.shape.axes):
        longer = [other for other in operands if not (stretch and other.is_one(axis))]
        if BATCH in atoms:
            requests += MERGE
        elif stretch and packed.is_one(axis):
            requests += CHANNEL if longer or axis in wide else MERGE
        else:
            ragged = [
                other.shape.is_ragged(axis) for other in longer if not _holds_batch(other, axis)
            ]
            requests += SIDE if any(ragged) else MERGE
    return requests


def _holds_batch(packed: Packed, axis: int) -> bool:
    return BATCH in packed.shape.axes[axis]


def _simplified(
    operands: list[Packed], wide: Sequence[int], stretches: Sequence[bool], what: str
) -> list[Packed]:
    """With one atom for each axis, and the batch axis alike in all that have one."""
    operands = _with_one_batch_axis(operands, what)
    operands = [
        arranged(packed, _requests(packed, operands, wide, stretch))
        for packed, stretch in zip(operands, stretches)
    ]
    batched = [packed for packed in operands if packed.shape.batch_axis() is not None]
    if not batched:
        return operands
    like, results = batched[0], []
    axis = like.shape.batch_axis() or 0
    for packed in operands:
        if not _holds_batch(packed, axis) and not packed.is_one(axis):
            if not packed.shape.is_channel(axis):
                raise _mismatch(like, packed, what)
            packed = adopting_batch(packed, like, axis, what)
        if _holds_batch(packed, axis) and (
            shapes.outline(packed.shape.axes[axis]) != shapes.outline(like.shape.axes[axis])
            or packed.static_size(axis) != like.static_size(axis)
        ):
            raise _mismatch(like, packed, what)
        results.append(packed)
    return results


def _check_lengths(first: Packed, second: Packed, axis: int, what: str) -> None:
    own, other = first.lengths(axis), second.lengths(axis)
    problem = f"{what}: the operands differ in length along dimension {axis}, with {{}} and {{}}"
    require(own == other, f"{problem} in {{image}}", own, other)


def _common_geometry(operands: list[Packed], what: str) -> tuple[Geometry, list[int]]:
    """With a side for each axis that is ragged in any operand, and those axes."""
    axes = range(operands[0].shape.rank)
    holders = [[packed for packed in operands if packed.shape.is_ragged(axis)] for axis in axes]
    ragged = [axis for axis in axes if holders[axis]]
    for axis in ragged:
        for packed in holders[axis][1:]:
            _check_lengths(holders[axis][0], packed, axis, what)
    ones = ""
    for axis in ragged:
        known = [p.geometry.ones[int(p.shape.ragged_sides(axis))] for p in holders[axis]]
        ones += ANY if ANY in known else ONE if ONE in known else REDUCED
    for packed in operands:
        if [axis for axis in axes if packed.shape.is_ragged(axis)] == ragged:
            own = packed.geometry
            return own if own.ones == ones else Geometry(own.sizes, own.extent, ones), ragged
    columns = [holders[k][0].geometry.product(holders[k][0].shape.ragged_sides(k)) for k in ragged]
    return Geometry.of_sides(torch.stack(columns, 1), what, ones), ragged


def _stretched(packed: Packed, outline: list[str], geometry: Geometry, ragged: list[int]) -> Packed:
    """Along the sides that it lacks. Its channels of size 1 are left for torch to broadcast."""
    own = [side for side, axis in enumerate(ragged) if packed.shape.is_ragged(axis)]
    order = own + [side for side in range(len(ragged)) if side not in own]
    sizes: list[int] = []
    for axis, atoms in enumerate(outline):
        channels = [packed.values.shape[k] for k in packed.shape.packed_axes([axis])]
        sizes += channels if len(channels) == atoms.count(".") else [1] * atoms.count(".")
    values = packed.values.reshape(packed.values.shape[0], *sizes)
    shape = shapes.spelled(outline, [0] * len(ragged), packed.shape.places)
    if len(own) == len(ragged):
        geometry.assume_same(packed.geometry)
        return Packed(values, geometry, shape, packed.origin)
    reordered = geometry.grouped([(f"{side}", 1) for side in order], same_rows=True)
    reordered.first(len(own)).assume_same(packed.geometry)
    values = expand_rows(values, reordered, len(own))
    result = arranged(Packed(values, reordered, shapes.renumbered(shape, order)), KEEP * shape.rank)
    geometry.assume_same(result.geometry)
    return Packed(result.values, geometry, shape)


def broadcast(
    operands: Sequence[Packed], what: str, wide: Sequence[int] = (), into: bool = False
) -> list[Packed]:
    """Operands of one rank, with one Shape and Geometry. Plain operands beside them are longer
    than 1 along the axes `wide`. With `into`, the first is written to, and does not stretch."""
    stretches = [not into or place > 0 for place in range(len(operands))]
    simple = _simplified(list(operands), wide, stretches, what)
    geometry, ragged = _common_geometry(simple, what)
    outline = []
    for axis in range(simple[0].shape.rank):
        forms = [shapes.outline(packed.shape.axes[axis]) for packed in simple]
        outline.append(
            [*[form for form in forms if BATCH in form], "#" if axis in ragged else "."][0]
        )
    if into and outline != [shapes.outline(atoms) for atoms in simple[0].shape.axes]:
        raise RuntimeError(
            f"{what}: a batch of shape {operands[0].describe()} cannot take in place what the "
            "other operands broadcast to"
        )
    return [_stretched(packed, outline, geometry, ragged) for packed in simple]


def joinable(operands: Sequence[Packed], axis: int | None, what: str) -> list[Packed]:
    """With one Shape, and equal lengths along all ragged axes but this one."""
    first = operands[0]
    for packed in operands:
        if packed.shape.rank != first.shape.rank:
            raise _mismatch(first, packed, what)
    if (axis is None or first.shape.is_channel(axis)) and all(
        are_alike(first, p) for p in operands
    ):
        for packed in operands:
            first.geometry.check_same(packed.geometry, what)
        return list(operands)
    simple = _simplified(list(operands), (), [False] * len(operands), what)
    if simple[0].geometry.count == 1 and any(p.shape.batch_axis() is None for p in simple):
        simple = [merged(loosened(packed)) for packed in simple]
    for packed in simple[1:]:
        if packed.shape.axes != simple[0].shape.axes:
            raise _mismatch(simple[0], packed, what)
        for other in range(first.shape.rank):
            if other != axis and packed.shape.is_ragged(other):
                _check_lengths(simple[0], packed, other, what)
        if axis is None or not packed.shape.is_ragged(axis):
            simple[0].geometry.assume_same(packed.geometry)
    return simple


def held_like(packed: Packed, like: Packed, what: str) -> Tensor:
    """The values of a batch as they would lie in another of the same logical shape."""
    if are_alike(like, packed):
        like.geometry.check_same(packed.geometry, what)
        return packed.values
    blank = Packed(packed.values.new_empty(like.values.shape), like.geometry, like.shape)
    target, source = joinable([blank, with_rank(packed, like.shape.rank)], None, what)
    if packed.shape.rank != like.shape.rank or target.channels() != source.channels():
        raise _mismatch(like, packed, what)
    target.values.copy_(source.values)
    write_back(target.origin)
    return blank.values


def constant_rows(operand: Tensor, like: Packed, what: str) -> Tensor | None:
    """A plain operand of at most `like`'s rank as [1, N or P, *channel axes]. None unless it is
    constant along the sides."""
    shape, count = like.shape, like.geometry.count
    sizes = (1,) * (shape.rank - operand.dim()) + tuple(operand.shape)
    windows = shapes.holds_windows(shape)
    if windows and not is_dynamo_compiling() and sizes[0] == like.geometry.pixels != 1:
        return operand  # It is the dense tensor of all windows.
    parts: list[int] = []
    batch = 0
    for axis, (atoms, size) in enumerate(zip(shape.axes, sizes)):
        if shape.is_channel(axis):
            parts.append(size)
        elif size == 1:
            batch = (
                len(parts) + len(channels_in(atoms.partition(BATCH)[0]))
                if BATCH in atoms
                else batch
            )
            parts += [1] * (len(channels_in(atoms)) + (BATCH in atoms))
        elif (
            BATCH in atoms and not sides_in(atoms) and (count > 1 or size == like.static_size(axis))
        ):
            batch = len(parts) + atoms.index(BATCH)
            parts += batch_parts(like, axis, size, what)[1]
        else:
            return None
    if shape.batch_axis() is None:
        return operand.reshape(1, *parts)
    rows = operand.reshape(parts)
    return rows.movedim(batch, 0) if batch else rows
