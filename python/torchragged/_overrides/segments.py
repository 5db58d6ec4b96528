"""Stacks of matrices as segments of rows, which is how attention takes them.

There is a segment for each item and each position along the ragged axes before the matrices. The
constant axes before them stay channels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged._matching import broadcast
from torchragged._packed import Packed, arranged, from_plain
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import KEEP_LAST, MERGE, SIDE
from torchragged._shape.shape import BATCH, Shape, channels_in, rule, sides_in


class Segments(NamedTuple):
    packed: Packed
    rows: Tensor  # [rows, *channels], and then the features if the matrices have any.
    channels: list[int]
    lengths: list[Tensor]  # Each segment's, along each axis that went into the rows.
    in_items: list[Tensor]  # Each item's.

    def replaced(self, rows: Tensor, frame: Sequence[str]) -> Packed:
        """With other channels and features."""
        packed, axis = self.packed, len(frame)
        atoms = packed.shape.axes[axis]
        if packed.shape.is_channel(axis):
            rows = rows.unflatten(0, (packed.values.shape[0], packed.static_size(axis)))
            rows = rows.movedim(1, -2)
        shape = shapes.spelled([*frame, shapes.outline(atoms), "."], packed.shape.fixed)
        return Packed(rows, packed.geometry, shape)


@rule
def _requests(shape: Shape, spans: int) -> str:
    """An axis of tokens keeps its H and W, so that the result meets its input as it stands."""
    requests = MERGE * (shape.rank - 2)
    for axis in range(shape.rank - 2, shape.rank):
        if axis < shape.rank - 2 + spans and sides_in(shape.axes[axis]):
            requests += SIDE if channels_in(shape.axes[axis]) else KEEP_LAST
        else:
            requests += MERGE
    if spans == 2 and sides_in(shape.axes[-1]):  # A mask's keys run fastest.
        return requests[:-2] + SIDE * 2
    return requests


@rule
def _holds_rows(shape: Shape) -> bool:
    """Whether its only sides make up the matrices' rows, and every other atom is an axis alone."""
    *outer, rows, features = shape.axes
    single = all(len(atoms) == 1 for atoms in (*outer, features))
    return single and rows == shapes.SIDES[: len(shape.fixed)]


def _outline(packed: Packed) -> list[str]:
    return [shapes.outline(atoms) for atoms in packed.shape.axes[:-2]]


def _channels(packed: Packed, axis: int) -> list[int]:
    return [packed.values.shape[dimension] for dimension in packed.shape.packed_axes([axis])]


def _frame(operands: Sequence[Packed]) -> list[str] | None:
    """The leading axes of the result, unless operands must be copied or checked to agree."""
    frame = []
    for axis, forms in enumerate(zip(*[_outline(packed) for packed in operands])):
        longer = [
            (form, x) for form, x in zip(forms, operands) if form != "." or not x.is_one(axis)
        ]
        form = longer[0][0] if longer else "."
        if "#" in form or any(own != form for own, _ in longer):
            return None
        if BATCH in form and any(
            _channels(x, axis) != _channels(longer[0][1], axis) for _, x in longer
        ):
            return None
        frame.append(form)
    return frame if len([form for form in frame if BATCH in form]) < 2 else None


def _leading(packed: Packed) -> Packed:
    """Zeros with the same leading axes, and matrices of one element."""
    shape, outer = packed.shape, packed.shape.rank - 2
    kept = len(sides_in("".join(shape.axes[:outer])))
    geometry = packed.geometry.first(kept)
    sizes = [packed.values.shape[dimension] for dimension in shape.packed_axes(range(outer))]
    values = torch.zeros(geometry.pixels, *sizes, 1, 1, device=packed.values.device)
    return Packed(values, geometry, shapes.spelled([*_outline(packed), ".", "."], [0] * kept))


def _segments(packed: Packed, spans: int, frame: Sequence[str]) -> Segments:
    shape, values, outer = packed.shape, packed.values, len(frame)
    channels: list[int] = []
    for axis, form in enumerate(frame):
        own = _channels(packed, axis)
        channels += own if len(own) == form.count(".") else [1] * form.count(".")
    axes = range(outer, outer + spans)
    constant = shape.packed_axes(axes)
    if constant:
        values = values.movedim(constant, list(range(1, 1 + len(constant))))
        values = values.flatten(0, len(constant))
    sizes = [*channels, *values.shape[values.dim() - 2 + spans :]]
    rows = values if list(values.shape[1:]) == sizes else values.reshape(values.shape[0], *sizes)
    lengths = in_items = [packed.lengths(axis) for axis in axes]
    kept = "".join(frame).count("#")
    if kept:
        outline = packed.geometry.first(kept)
        repeats, count = outline.areas(), outline.pixels
        lengths = [own.repeat_interleave(repeats, output_size=count) for own in in_items]
    return Segments(packed, rows, channels, lengths, in_items)


def _are_alike(operands: Sequence[Any]) -> bool:
    """As queries, keys and values are in self-attention, whose shapes are worked out once."""
    first = operands[0]
    if len(operands) != 3 or not isinstance(first, Packed) or not _holds_rows(first.shape):
        return False
    return all(
        isinstance(x, Packed)
        and x.geometry is first.geometry
        and x.shape[:2] == first.shape[:2]
        and x.values.shape == first.values.shape
        for x in operands
    )


def in_segments(
    operands: Sequence[Packed | Tensor], spans: Sequence[int], what: str
) -> tuple[list[str], list[Segments]]:
    """Operands of one rank, and the outline of the leading axes to which they broadcast.

    For each, `spans` tells whether one or both of the last two axes go into the rows.
    """
    if not is_dynamo_compiling() and _are_alike(operands):
        given: Any = operands
        outline = _outline(given[0])
        segments = _segments(given[0], 1, outline)
        return outline, [segments._replace(packed=x, rows=x.values) for x in given]
    held = [
        arranged(x, _requests(x.shape, own)) if isinstance(x, Packed) else x
        for x, own in zip(operands, spans)
    ]
    batches = [x for x in held if isinstance(x, Packed)]
    like = ([x for x in batches if x.shape.batch_axis() is not None] or batches)[0]
    axis, parts = like.shape.batch_axis(), []
    for x in held:
        if not isinstance(x, Packed):
            x = from_plain(x, like, axis is not None and x.shape[axis] != 1, what)
        like.geometry.check_count(x.geometry, what)
        parts.append(x)
    frame = _frame(parts)
    if frame is None:
        leading = broadcast([_leading(x) for x in parts], what)[0]
        frame = _outline(leading)
        parts = [broadcast([x, leading], what)[0] for x in parts]
        parts = [arranged(x, _requests(x.shape, own)) for x, own in zip(parts, spans)]
    return frame, [_segments(x, own, frame) for x, own in zip(parts, spans)]
