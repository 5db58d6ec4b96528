"""Indexing by several lists at once, as in `tokens[arange(n), last]` or `x[:, :, ys, xs]`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._origin import Origin, Picked, origin_at
from torchragged._overrides.arguments import refuse
from torchragged._packed import Packed, merged, to_plain
from torchragged._shape import shape as shapes
from torchragged._shape.tables import require, upload


def _as_index(item: Any, packed: Packed) -> Tensor:
    index = torch.as_tensor(list(item) if isinstance(item, (tuple, range)) else item)
    if index.dtype in (torch.bool, torch.uint8):
        refuse("a plain mask beside other lists", packed)
    if index.is_floating_point() and index.numel():
        raise IndexError(f"indices must be integers, not {index.dtype}")
    return index.long()


def _rows(packed: Packed, images: Tensor, places: Sequence[Tensor]) -> Tensor:
    """The row of each point, given its image and its place along each side."""
    geometry, device = packed.geometry, packed.values.device
    on_host = all(index.device.type == "cpu" for index in (images, *places))
    sizes, starts = geometry.sizes, geometry.offsets()[:-1]
    if not on_host:
        sizes, starts, images, *places = [
            upload(table, device) if table.device.type == "cpu" else table
            for table in (sizes, starts, images, *places)
        ]
    within, inside = torch.zeros_like(images), torch.ones_like(images, dtype=torch.bool)
    for side, place in enumerate(places):
        length = sizes[images, side]
        inside = inside & (-length <= place) & (place < length)
        within = within * length + torch.where(place < 0, place + length, place)
    if not on_host:  # One past the end, which torch refuses without a wait for the device.
        return torch.where(inside, starts[images] + within, geometry.pixels)
    owners = (images % geometry.count).expand(inside.shape).flatten()
    misses = torch.zeros_like(starts).index_add(0, owners, (~inside).flatten().long())
    require(misses == 0, "an index is out of range in {image}", error="IndexError")
    return upload(starts[images] + within, device)


def take_points(packed: Packed, lists: dict[int, Any]) -> tuple[Tensor, Origin]:
    """A plain copy of what the lists along these axes choose. Every ragged axis needs one."""
    indices = {axis: _as_index(item, packed) for axis, item in lists.items()}
    if packed.shape.is_plain():
        dense, parent = to_plain(packed)
        key = tuple([indices.get(axis, slice(None)) for axis in range(dense.dim())])
        copy = dense[key]
        return copy, origin_at(dense, parent, Picked(key), copy)
    packed = merged(packed)
    shape, batch = packed.shape, packed.shape.batch_axis()
    if shapes.has_sides_outside(shape, tuple(lists)) or shapes.BATCH not in shape.axes:
        refuse("an index with several lists, but not one for each ragged dimension", packed)
    rank = max([index.dim() for index in indices.values()])
    if batch in indices:
        images = indices[batch]
    else:
        images = torch.arange(packed.geometry.count, device="cpu").view(-1, *[1] * rank)
    rows = _rows(packed, images, [indices[axis] for axis in shapes.side_axes(shape)])
    key = (rows, *[indices.get(axis, slice(None)) for axis in shapes.channel_axes(shape)])
    if rows.is_cpu and not any(axis in indices for axis in shapes.channel_axes(shape)):
        # Whole rows are copied at once, where indexing goes element by element.
        copy = packed.values.index_select(0, rows.flatten()).view(*rows.shape, *packed.channels())
    else:
        copy = packed.values[key]
    order = shapes.order_of_points(shape, tuple(lists), rank)
    return copy.permute(order), origin_at(packed.values, packed.origin, Picked(key), copy)
