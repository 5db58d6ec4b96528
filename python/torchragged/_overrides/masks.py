"""A batch as an index: a mask that chooses elements, or labels that look up a plain table."""

from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, for_writing, wrap, written
from torchragged._overrides.arguments import batch_of, refuse
from torchragged._overrides.broadcast import align_all
from torchragged._overrides.registry import Function, named, override
from torchragged._overrides.reshape import flattened
from torchragged._packed import Packed, unsqueeze
from torchragged._shape import shape as shapes
from torchragged._shape.dim import has_dim
from torchragged._shape.tables import require
from torchragged._subclass import Subclass, name_of, unsupported


def _check_mask(packed: Packed, mask: Packed) -> None:
    if packed.shape.batch_axis() != mask.shape.batch_axis() or mask.shape.rank == 0:
        refuse(f"indexing by a mask of shape {mask.describe()}", packed)
    packed.geometry.check_count(mask.geometry, "x[mask]")
    for axis in range(mask.shape.rank):
        own, other = packed.lengths(axis), mask.lengths(axis)
        message = f"x[mask]: the sizes of {{image}} do not match in dimension {axis}: {{}} and {{}}"
        require(own == other, message, own, other)


def chosen(packed: Packed, mask: Packed) -> Tensor:
    """x[mask], which lists the chosen elements image after image."""
    _check_mask(packed, mask)
    rank = mask.shape.rank
    rows, flags = [flattened(Packed(*operand[:3]), 0, rank) for operand in (packed, mask)]
    if isinstance(rows, Packed) or isinstance(flags, Packed):
        return refuse(f"indexing by a mask of shape {mask.describe()}", packed)
    return rows[flags]


def _places(packed: Packed, mask: Packed) -> Tensor:
    """x[mask], with each element's place in the contiguous values in its stead."""
    values = packed.values
    places = torch.arange(values.numel(), device=values.device).view(values.shape)
    return chosen(Packed(places, packed.geometry, packed.shape), mask)


def assign(target: Packed, mask: Packed, value: Any) -> None:
    """x[mask] = value."""
    if isinstance(value, Subclass):
        refuse("assigning a batch or a size through a mask", target)
    if isinstance(value, Tensor) and value.dim() != 0:
        values = target.values
        flat = values.reshape(-1).index_put((_places(target, mask),), value)
        values.copy_(flat.view(values.shape))
        return written(target)
    for axis in range(mask.shape.rank, target.shape.rank):
        mask = unsqueeze(mask, axis)
    target, (values, flags), _ = align_all((target, mask), {}, "x[mask] = value", into=True)
    values.masked_fill_(flags, value)
    written(target)


def _broadcast(input: Any, mask: Any, what: str) -> tuple[Packed, Packed]:
    like, operands, _ = align_all((input, mask), {}, what)
    values, flags = torch.broadcast_tensors(*operands)
    if flags.dtype != torch.bool:
        raise RuntimeError(f"{what}: expected a boolean mask, but got {flags.dtype}")
    return like.like(values), like.like(flags)


@override(*named("masked_select"))
def masked_select(func: Function, input: Any, mask: Any) -> Tensor:
    return chosen(*_broadcast(input, mask, "masked_select"))


@override(*named("masked_scatter masked_scatter_"))
def masked_scatter(func: Function, input: Any, mask: Any, source: Tensor) -> Tensor:
    what = name_of(func)
    if isinstance(source, Subclass):
        unsupported(f"{what} from a batch")
    packed, flags = _broadcast(batch_of(input, what), mask, what)
    places, values = _places(packed, flags), packed.values
    flat = values.reshape(-1).index_put((places,), source.reshape(-1).narrow(0, 0, places.shape[0]))
    result = packed.like(flat.view(values.shape))
    if not what.endswith("_"):
        return wrap(*result)
    target, (own, new), _ = align_all((for_writing(input), result), {}, what, into=True)
    own.copy_(new)
    written(target)
    return input


@override(*named("index_put index_put_"))
def index_put(
    func: Function, input: Any, indices: Any, values: Tensor, accumulate: bool = False
) -> Tensor:
    """Adds from all images into a plain table, such as a confusion matrix."""
    what = name_of(func)
    has_labels = all(isinstance(index, RaggedBatch) for index in indices)
    if (
        isinstance(input, Subclass)
        or not has_labels
        or len(indices) != input.dim()
        or not accumulate
    ):
        unsupported(f"{what}, but to accumulate in a plain tensor by labels for each dimension,")
    like, (*labels, summands), _ = align_all([*indices, values], {}, what)
    if any(index.dtype not in (torch.int32, torch.int64) for index in labels):
        unsupported(f"{what} by anything but int32 or int64 labels")
    if like.shape.batch_axis() is None and like.geometry.count > 1:
        refuse(f"{what} without a batch axis", like)
    return func(input, tuple(labels), summands, True)


def look_up(table: Tensor, index: Any) -> RaggedBatch:
    """table[labels] or table[labels, others], as for a palette or a cost for each confusion."""
    given = list(index) if isinstance(index, tuple) else [index]
    labels = [item for item in given if isinstance(item, RaggedBatch)]
    rest = given[len(labels) :]
    if (
        has_dim([table])
        or not all(isinstance(item, slice) or item is ... for item in rest)
        or any(contents(item).values.dtype not in (torch.int32, torch.int64) for item in labels)
    ):
        unsupported("indexing a plain tensor by anything but int32 or int64 labels, then slices,")
    if any(has_dim([item.start, item.stop, item.step]) for item in rest if item is not ...):
        unsupported("slicing a plain tensor by a size")
    like, indices, _ = align_all(labels, {}, "indexing")
    shape = shapes.appending(like.shape, table.dim() - len(labels))
    return wrap(table[(*indices, *rest)], like.geometry, shape)
