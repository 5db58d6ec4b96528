"""Padding, along any axes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import contents, wrap
from torchragged._ops.resample import reframe
from torchragged._overrides import autocast
from torchragged._overrides.arguments import batch_of, refuse, within_items
from torchragged._overrides.registry import Function, override
from torchragged._packed import Packed, as_channel, as_matrix, as_sides, holding, with_channels_of
from torchragged._shape.arrangement import SIDE_LAST
from torchragged._shape.dim import column_of, has_dim, table
from torchragged._shape.geometry import Geometry
from torchragged._shape.tables import require

Margins = Sequence[Any]  # Before and after.


def _pad_images(packed: Packed, margins: Sequence[Margins], mode: str, fill: float) -> Packed:
    """Or signals, or volumes, with margins for each side."""
    source, values = packed.geometry, packed.values
    before, after = [margin[0] for margin in margins], [margin[1] for margin in margins]
    origin: Any
    if has_dim(before + after):
        origin = -table(before, source.count, "pad")
        sizes = source.sizes - origin + table(after, source.count, "pad")
        target = Geometry.of(sizes, "pad's output")
    else:
        target = source.affine("pad", *[(1, first + last, 1) for first, last in margins])
        origin = [-first for first in before]
    frame = source.sizes, target.sizes, target.pixels, origin, [1] * len(margins)
    padded = reframe(as_matrix(values), *frame, mode, fill)
    return Packed(with_channels_of(padded, values), target, packed.shape.fresh())


def _pad_side(packed: Packed, axis: int, margins: Margins, mode: str, fill: float) -> Packed:
    """As the W of images whose H is all the other sides."""
    packed = holding(packed, SIDE_LAST, axis)
    source, last = packed.geometry, len(packed.shape.fixed) - 1
    others = "".join([f"{side}" for side in range(last)])
    images = source.grouped([(others, 1), (f"{last}", 1)], same_rows=True)
    padded = _pad_images(Packed(packed.values, images, packed.shape), [(0, 0), margins], mode, fill)
    sizes = torch.cat([source.sizes[:, :last], padded.geometry.sizes[:, 1:]], 1)
    target = Geometry.of_sides(sizes, "pad's output")
    target.assume_same(padded.geometry)
    return Packed(padded.values, target, padded.shape)


def _pad_channels(values: Tensor, amounts: list[int], fill: float) -> Tensor:
    if not isinstance(fill, int) or abs(fill) <= 2**53:
        return F.pad(values, amounts, value=fill)
    # F.pad would round the value to a float64.
    added = F.pad(values.new_zeros(values.shape[1:], dtype=torch.bool), amounts, value=True)
    return torch.where(added, values.new_full((), fill), F.pad(values, amounts))


def _cropped_first(input: Any, amounts: Sequence[Any]) -> tuple[Packed, list[Any]]:
    """Circular padding wraps around what its negative amounts leave."""
    packed = contents(input)
    cuts = [0 if has_dim([amount]) else min(amount, 0) for amount in amounts]
    for amount in amounts:
        if has_dim([amount]):
            column = column_of(amount, packed.geometry.count, "pad")
            message = "pad: a circular amount that differs by image is negative, {}, for {image}"
            require(column >= 0, message, column, error="NotImplementedError")
    rest = [0 if cut else amount for cut, amount in zip(cuts, amounts)]
    return contents(pad(F.pad, input, cuts)) if any(cuts) else packed, rest


@override(F.pad)
def pad(
    func: Function, input: Any, pad: Sequence[Any], mode: str = "constant", value: Any = None
) -> Tensor:
    packed = contents(batch_of(input, "pad"))
    rank, fill = packed.shape.rank, 0 if value is None else value
    if len(pad) % 2 or len(pad) > 2 * rank:
        raise RuntimeError("pad: expected two amounts for each of the last dimensions")
    if mode != "constant" and fill != 0:
        raise RuntimeError(f"pad: mode {mode!r} takes no value")
    if mode == "circular":
        packed, pad = _cropped_first(input, pad)
    sides, copied = {}, False
    for index in range(len(pad) // 2):
        axis, margins = rank - 1 - index, tuple(pad[2 * index : 2 * index + 2])
        if not has_dim(margins) and margins == (0, 0):
            continue
        packed = within_items(packed, axis, "pad")
        if has_dim(margins) or packed.shape.is_ragged(axis):
            sides[axis] = margins
        elif mode != "constant" and axis < 2:
            refuse(f"pad in mode {mode!r} along dimension {axis}", packed)
        elif mode != "constant":
            sides[axis] = margins
        else:
            packed, copied = as_channel(packed, axis), True
            after = packed.values.dim() - 1 - packed.shape.packed_axis(axis)
            packed = packed.like(_pad_channels(packed.values, [0, 0] * after + list(margins), fill))
    if not sides:
        return wrap(*packed.like(packed.values if copied else packed.values.clone()))
    if mode != "reflect" or len(pad) < 6:  # Autocast leaves that one alone.
        packed = packed.like(autocast.for_op(mode, packed.values))
    packed = as_sides(packed, *sides)
    if packed.shape.fixed in ((0,), (0, 0), (0, 0, 0)):
        by_side = {packed.shape.side(axis): margins for axis, margins in sides.items()}
        every = [by_side.get(side, (0, 0)) for side in range(len(packed.shape.fixed))]
        return wrap(*_pad_images(packed, every, mode, fill))
    for axis, margins in sides.items():
        packed = _pad_side(packed, axis, margins, mode, fill)
    return wrap(*packed)
