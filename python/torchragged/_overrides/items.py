"""Taking whole images out of a batch, wherever its batch axis stands."""

from typing import Any

import torch
from torch import Tensor

from torchragged import _dynamo, _loans
from torchragged._matching import expand_rows
from torchragged._origin import Origin, Picked, Reordered, origin_at
from torchragged._packed import Packed, item_view, merged
from torchragged._shape import shape as shapes
from torchragged._shape.geometry import Geometry
from torchragged._shape.shape import BATCH, static_size
from torchragged._shape.tables import upload
from torchragged._subclass import unsupported


def _as_item(packed: Packed, rows: Tensor, sizes: list[int]) -> tuple[Tensor, Origin | None]:
    atoms, logical = item_view(packed, rows, sizes)
    item = atoms.reshape(logical)
    if item.untyped_storage() is atoms.untyped_storage():
        return item, packed.origin
    return item, origin_at(atoms, packed.origin, Reordered(None), item)


def one_item(packed: Packed, index: int) -> tuple[Tensor, Origin | None]:
    """An item as a dense batch of one, and its origin if that is, or views, a copy."""
    start, stop = packed.geometry.starts()[index : index + 2]
    rows = packed.values.narrow(0, start, stop - start)
    return _as_item(packed, rows, packed.geometry.sizes[index].tolist())


def locate(packed: Packed, axis: int, index: int) -> tuple[int, int]:
    """The image at an index along the batch axis, and the index within that image alone."""
    count, each = packed.geometry.count, packed.static_size(axis)
    if not -count * each <= index < count * each:
        raise IndexError(f"image {index} is out of range for a batch of {count * each}")
    inner = static_size(
        packed.shape.axes[axis].partition(BATCH)[2], packed.shape, packed.values.shape
    )
    outer, rest = divmod(index % (count * each), count * inner)
    return rest // inner, outer * inner + rest % inner


def unbind(packed: Packed, axis: int) -> tuple[Tensor, ...]:
    """Along the batch axis. One split serves all, so that the gradient is put together once."""
    _dynamo.break_graph("unbind, whose shapes depend on the sizes")
    packed = merged(packed) if packed.shape.is_merged() else packed
    geometry = packed.geometry
    values = _loans.lend(packed.values, packed.origin)
    source = packed if packed.origin is None else Packed(values, geometry, packed.shape)
    pairs = zip(values.split(geometry.areas().tolist()), geometry.sizes.tolist())
    alone = [_loans.lend(*_as_item(source, rows, sizes)) for rows, sizes in pairs]
    if packed.shape.axes[axis] == BATCH:
        return tuple(item.squeeze(axis) for item in alone)
    places = [locate(packed, axis, index) for index in range(packed.size(axis))]
    return tuple(alone[image].select(axis, part) for image, part in places)


def take(packed: Packed, indices: Tensor) -> Packed:
    """A copy of the images that a CPU tensor of indices, or of booleans, chooses."""
    _dynamo.break_graph("choosing images by index")
    values, source = packed.values, packed.geometry
    if indices.dim() != 1:
        unsupported("an index over images that is not one-dimensional")
    target = Geometry.of_sides(source.sizes[indices], "indexing")
    shift = source.offsets()[:-1][indices] - target.offsets()[:-1]
    rows = torch.arange(target.pixels, device=values.device)
    rows += expand_rows(upload(shift, values.device), target)
    return packed.copied(values[rows], target, packed.shape, Picked((rows,)))


def choose(packed: Packed, axis: int, item: Any) -> Packed:
    """The images of a slice or a list along the batch axis."""
    if not isinstance(item, slice):
        indices = torch.as_tensor(item, device="cpu")
        return take(packed, indices if indices.numel() else indices.long())
    _dynamo.break_graph("a slice over images")
    source = packed.geometry
    start, stop, step = item.indices(source.count)
    if step != 1:
        taken = take(
            packed, torch.tensor(range(start, stop, step), dtype=torch.int64, device="cpu")
        )
        return taken.view(taken.values, shapes.sliced(packed.shape, axis, True))
    target = Geometry.of_sides(source.sizes[start:stop], "slicing")
    values = packed.values.narrow(0, source.starts()[start], target.pixels)
    return Packed(values, target, shapes.sliced(packed.shape, axis, False), packed.origin)
