"""A ragged axis as lines: runs of rows, one for each position along the other sides.

The per-image kernels and the scans then work along it, with each line as an image.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchragged._matching import expand_rows
from torchragged._origin import Picked
from torchragged._overrides.arguments import refuse, within_items
from torchragged._packed import Packed, holding, permute
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import SIDE_LAST
from torchragged._shape.geometry import ANY, Geometry
from torchragged._shape.tables import require, upload


class Lines(NamedTuple):
    packed: Packed  # With the axis as its last side.
    axis: int
    geometry: Geometry  # An image for each line.

    def kept(self) -> int:
        return len(self.packed.shape.fixed) - 1

    def column(self, numbers: Tensor) -> Tensor:
        """A host number for each line, as an operand for [lines, *channels] on the device."""
        values = self.packed.values
        return upload(numbers, values.device).view(numbers.shape[0], *[1] * (values.dim() - 1))

    def lengths(self) -> Tensor:
        return self.geometry.areas()

    def starts(self) -> Tensor:
        return self.column(self.geometry.offsets()[:-1])

    def at_rows(self, per_line: Tensor) -> Tensor:
        return expand_rows(per_line, self.geometry)

    def require_length(self, least: int, what: str) -> None:
        lengths = self.packed.lengths(self.axis)
        message = (
            f"{what} needs {least} or more along dimension {self.axis}, but {{image}} has {{}}"
        )
        require(
            lengths >= least, message, lengths, error="IndexError" if least == 1 else "RuntimeError"
        )

    def with_length(self, values: Tensor, length: int) -> Packed:
        """From [lines, length, *channels], with the axis of that constant length."""
        packed = self.packed
        shape, place = shapes.last_side_as_channel(packed.shape, self.axis)
        return Packed(values.movedim(1, place), packed.geometry.first(self.kept()), shape)


def lines_along(packed: Packed, axis: int, what: str) -> Lines:
    packed = holding(within_items(packed, axis, what), SIDE_LAST, axis)
    return Lines(packed, axis, packed.geometry.lines(len(packed.shape.fixed) - 1))


def checked_rows(index: Tensor, starts: Tensor, lengths: Tensor, rows: int) -> Tensor:
    """Indices within lines as rows. One past its line becomes one that torch refuses."""
    return torch.where((index >= 0) & (index < lengths), index + starts, rows)


def windows_along(packed: Packed, axis: int, size: int, step: int) -> Packed:
    """`Tensor.unfold`, linked to its source."""
    lines = lines_along(packed, axis, "unfold")
    lines.require_length(size, "unfold")
    packed, source = lines.packed, lines.packed.geometry
    lengths = list(source.sizes.unbind(1))
    lengths[-1] = (lengths[-1] - size) // step + 1
    target = Geometry.of_sides(torch.stack(lengths, 1), "unfold", source.ones[:-1] + ANY)
    source.first(lines.kept()).assume_same(target.first(lines.kept()))
    windows, device = target.lines(lines.kept()), packed.values.device
    shift = upload(lines.geometry.offsets()[:-1] - windows.offsets()[:-1] * step, device)
    starts = torch.arange(target.pixels, device=device) * step + expand_rows(shift, windows)
    key = (starts.unsqueeze(1) + torch.arange(size, device=device),)
    shape, place, order = shapes.unfolding(packed.shape, axis, size == step)
    result = packed.copied(packed.values[key], target, shape, Picked(key))
    return permute(result.view(result.values.movedim(1, place), shape), order)


def take_along(packed: Packed, axis: int, item: Any) -> Packed:
    """The same list of positions from every line, linked to its source."""
    lines = lines_along(packed, axis, "indexing")
    packed, values = lines.packed, lines.packed.values
    index = torch.as_tensor(list(item) if isinstance(item, (tuple, range)) else item)
    if index.dtype in (torch.bool, torch.uint8):
        refuse(f"a plain mask along dimension {axis}, which is ragged", packed)
    if index.is_floating_point() and index.numel():
        raise IndexError(f"indices must be integers, not {index.dtype}")
    index, own = index.long(), packed.lengths(axis)
    if index.device.type == "cpu" and index.numel():
        reach = torch.where(index < 0, -index, index + 1).amax()
        message = f"an index is out of range for dimension {axis}, which is {{}} long in {{image}}"
        require(reach <= own, message, own, error="IndexError")
        index = upload(index, values.device)
    lengths = upload(lines.lengths(), values.device).unsqueeze(1)
    index = torch.where(index < 0, index + lengths, index)
    rows = checked_rows(index, lines.starts().view(-1, 1), lengths, packed.geometry.pixels)
    copy = values[rows]
    result = lines.with_length(copy, rows.shape[1])
    return Packed(*result[:3], packed.copied(copy, *result[1:3], Picked((rows,))).origin)
