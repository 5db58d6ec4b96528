"""Indexing: choosing images, channels and regions."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, cut, unwrap, wrap
from torchragged._dim import Dim, table
from torchragged._geometry import Geometry, upload
from torchragged._layout import Layout
from torchragged._overrides.broadcast import align, expand_rows, matching
from torchragged._overrides.support import Function, batch_of, override, rank_of
from torchragged._subclass import plain, unsupported

_SEQUENCES = (list, tuple, range)


def _as_image(rows: Tensor, height: int, width: int, layout: Layout) -> Tensor:
    if layout.flat:
        return rows.movedim(0, layout.lead + 1).flatten(layout.lead, layout.lead + 1)
    return rows.unflatten(0, (height, width)).movedim((0, 1), (layout.lead, layout.lead + 1))


def unbind_images(batch: RaggedBatch) -> tuple[Tensor, ...]:
    _dynamo.break_graph("unbind, whose shapes depend on the sizes")
    geometry = batch._geometry
    parts = unwrap(batch).split(geometry.areas().tolist())
    sizes = geometry.sizes.tolist()
    return tuple(_as_image(rows, h, w, batch._layout) for rows, (h, w) in zip(parts, sizes))


def _one_image(batch: RaggedBatch, index: int) -> Tensor:
    geometry = batch._geometry
    if not -geometry.count <= index < geometry.count:
        raise IndexError(f"image {index} is out of range for a batch of {geometry.count}")
    height, width = geometry.sizes[index].tolist()
    rows = unwrap(batch).narrow(0, geometry.starts()[index % geometry.count], height * width)
    return _as_image(rows, height, width, batch._layout)


def take_images(batch: RaggedBatch, indices: Tensor) -> RaggedBatch:
    """A copy of the images that a CPU tensor of indices, or of booleans, chooses."""
    _dynamo.break_graph("choosing images by index")
    values, source = unwrap(batch), batch._geometry
    if indices.dim() != 1:
        unsupported("an index over images that is not one-dimensional")
    target = Geometry.of(source.sizes[indices], "indexing")
    shift = source.offsets()[:-1][indices] - target.offsets()[:-1]
    rows = torch.arange(target.pixels, device=values.device)
    rows += expand_rows(upload(shift, values.device), target)
    return wrap(values[rows], target, batch._layout)


def slice_images(batch: RaggedBatch, images: slice) -> RaggedBatch:
    _dynamo.break_graph("a slice over images")
    source = batch._geometry
    start, stop, step = images.indices(source.count)
    if step != 1:
        return take_images(
            batch, torch.tensor(range(start, stop, step), dtype=torch.int64, device="cpu")
        )
    target = Geometry.of(source.sizes[start:stop], "slicing")
    return wrap(
        unwrap(batch).narrow(0, source.starts()[start], target.pixels), target, batch._layout
    )


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _is_integer(item: Any) -> bool:
    if isinstance(item, Tensor):
        return (
            not isinstance(item, (Dim, RaggedBatch))
            and item.dim() == 0
            and item.dtype != torch.bool
        )
    return isinstance(item, (int, np.integer)) and not isinstance(item, bool)


def _is_vector(item: Any) -> bool:
    if isinstance(item, _SEQUENCES):
        return all(isinstance(entry, (bool, np.bool_)) or _is_integer(entry) for entry in item)
    return item.ndim == 1


def _spelled_out(index: Any, rank: int) -> list[Any]:
    """One item for each axis, and the Nones between them."""
    items = list(index) if isinstance(index, tuple) else [index]
    lists = [item for item in items if isinstance(item, (*_SEQUENCES, np.ndarray, Tensor))]
    lists = [item for item in lists if not _is_integer(item)]
    if any(isinstance(item, (RaggedBatch, Dim, bool)) for item in items) or len(lists) > 1:
        unsupported("this kind of index")
    if lists and not _is_vector(lists[0]):
        unsupported("an index that is not one-dimensional")
    gaps = [place for place, item in enumerate(items) if item is Ellipsis]
    missing = rank - len([item for item in items if item is not None]) + len(gaps)
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"too many indices for a batch of {rank} dimensions")
    place = gaps[0] if gaps else len(items)
    return items[:place] + [slice(None)] * missing + items[place + 1 :]


def _bound(value: Any, default: Any, sides: Tensor) -> Tensor:
    """A slice's start or stop within each image, by Python's rules."""
    if value is None:
        return default
    column = table(
        (value if isinstance(value, Dim) else min(value, 2**62),), len(sides), "slicing"
    )[:, 0]
    return torch.where(column < 0, column + sides, column).clamp(min=0).minimum(sides)


def crop(batch: RaggedBatch, rows: slice, columns: slice) -> RaggedBatch:
    source, starts, lengths, steps = batch._geometry, [], [], []
    for part, sides in zip((rows, columns), source.sizes.unbind(1)):
        step = 1 if part.step is None else operator.index(part.step)
        if step < 1:
            raise ValueError("a slice's step must be positive")
        start = _bound(part.start, torch.zeros_like(sides), sides)
        starts.append(start)
        lengths.append((_bound(part.stop, sides, sides) - start + step - 1) // step)
        steps.append(step)
    target = Geometry.of(torch.stack(lengths, 1), "slicing's output")
    values, region = unwrap(batch), (source, target, torch.stack(starts, 1), (steps[0], steps[1]))
    cropped = wrap(cut(values, *region), target, batch._layout)
    cropped._crop_of = batch, *region
    return cropped


def write_back(batch: RaggedBatch) -> RaggedBatch:
    """After a write to a crop, makes the same change to what it was cut from, as a view would."""
    if batch._crop_of is not None:
        base, source, target, origin, step = batch._crop_of
        values = plain(base)
        rows = cut(torch.arange(source.pixels, device=values.device), source, target, origin, step)
        values.index_copy_(0, rows, plain(batch))
        write_back(base)
    return batch


def _choose_images(batch: RaggedBatch, item: Any) -> RaggedBatch:
    if isinstance(item, slice):
        return batch if _is_whole(item) else slice_images(batch, item)
    indices = torch.as_tensor(item, device="cpu")
    return take_images(batch, indices if indices.numel() else indices.long())


def _masked_rows(batch: RaggedBatch, mask: RaggedBatch) -> Tensor:
    """x[mask], where the packed order is the order in which a dense batch lists the elements."""
    values, chosen = unwrap(batch), unwrap(mask)
    lead = batch._layout.lead
    if chosen.dtype != torch.bool or mask._layout != batch._layout or batch._layout.flat:
        unsupported("indexing by a batch that is not a boolean mask of the same dimensions")
    if values.shape[1 : lead + 1].numel() != 1:
        unsupported("x[mask] with channels before H and W (use masked_fill, or permute first)")
    batch._geometry.check_same(mask._geometry, "x[mask]")
    return values[chosen]


def _look_up(rows: Tensor, labels: RaggedBatch) -> RaggedBatch:
    """rows[labels], as for a palette or a weight for each class."""
    if isinstance(rows, Dim) or plain(labels).dtype not in (torch.int32, torch.int64):
        unsupported("indexing a plain tensor by anything but int32 or int64 labels")
    return wrap(rows[unwrap(labels)], labels._geometry, labels._layout)


@override(Tensor.__getitem__)
def getitem(func: Function, input: Any, index: Any) -> Tensor:
    if isinstance(index, RaggedBatch) and not isinstance(input, RaggedBatch):
        return _look_up(input, index)
    batch = batch_of(input, "indexing")
    if isinstance(index, RaggedBatch):
        return _masked_rows(batch, index)
    images, *items = _spelled_out(index, rank_of(batch))
    if _is_integer(images):
        _dynamo.break_graph("x[i], whose shape depends on the sizes")
        image = _one_image(batch, int(images))
        return image if all(_is_whole(item) for item in items) else image[tuple(items)]
    if images is None:
        unsupported("a new dimension before the images")
    batch = _choose_images(batch, images)
    layout = batch._layout
    start = [place for place, item in enumerate(items) if item is not None][layout.lead]
    stop = start + len(layout.pixel_axes())
    before, pixels, after = items[:start], items[start:stop], items[stop:]
    whole_images = all(_is_whole(item) for item in pixels)
    if not all(isinstance(item, slice) for item in pixels) or (layout.flat and not whole_images):
        unsupported("indexing H or W with anything but slices")
    if not all(_is_whole(item) for item in before + after):
        values = unwrap(batch)[(slice(None), *before, *(pixels if layout.flat else ()), *after)]
        lead = len([item for item in before if not _is_integer(item)])
        batch = wrap(values, batch._geometry, Layout(lead, layout.flat))
    return batch if whole_images else crop(batch, *pixels)


@override(Tensor.__setitem__)
def setitem(func: Function, input: Any, index: Any, value: Any) -> None:
    batch = batch_of(input, "assignment")
    if isinstance(index, RaggedBatch):
        if isinstance(value, Tensor) and value.dim() != 0:
            unsupported("assigning anything but one number through a mask")
        mask = matching(index, batch, "x[mask] = value")
        unwrap(batch).masked_fill_(mask, value)
        write_back(batch)
        return
    items = _spelled_out(index, rank_of(batch))
    basic = all(item is None or isinstance(item, slice) or _is_integer(item) for item in items)
    if not basic or (isinstance(items[0], slice) and items[0].step not in (None, 1)):
        unsupported("assignment through an index list or a step over images")
    if batch._layout.flat and _is_integer(items[0]):
        unsupported("assignment to one image of a flattened batch")
    region = getitem(func, batch, index)
    if not isinstance(region, RaggedBatch):
        if isinstance(value, (RaggedBatch, Dim)):
            unsupported("assigning a batch to one image")
        region[...] = value
    else:
        unwrap(region)[...] = align(value, region, "assignment")
        write_back(region)
    if region is not batch:
        write_back(batch)
