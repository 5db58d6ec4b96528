"""Between a batch and the tensors that its images have alone, for any ragged axes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged import _compat
from torchragged._batch import RaggedBatch, wrap
from torchragged._packing import pack_checked, spelling
from torchragged._shape.geometry import Geometry
from torchragged._shape.shape import BATCH, spatial_shape, spelled

Axes = tuple[int, ...]


def differing_axes(items: Sequence[Tensor]) -> Axes:
    lengths = zip(*[item.shape for item in items])
    return tuple(axis for axis, own in enumerate(lengths) if len(set(own)) > 1)


def ragged_axes(batch: RaggedBatch) -> Axes:
    return tuple(axis for axis in range(batch._shape.rank) if batch._shape.is_ragged(axis))


def sides_of(batch: RaggedBatch) -> int:
    """3 for volumes and 1 for signals, with or without channels, and 2 for anything else."""
    shape, sides = batch._shape, len(batch._shape.fixed)
    usual = [spatial_shape(channels, sides).axes for channels in (0, 1)]
    return sides if sides in (1, 3) and shape.axes in usual else 2


def leads_with_images(batch: RaggedBatch) -> bool:
    return batch._shape.axes[:1] == (BATCH,)


def pack_items(items: Sequence[Tensor], ragged: Axes, batched: bool = True) -> RaggedBatch:
    """A copy of tensors that differ only along these axes. If `batched`, each is a batch of one;
    otherwise the result has no batch axis. Differentiable."""
    rank = items[0].dim()
    with _compat.as_packed():
        is_spatial = batched and (rank, ragged) in ((4, (2, 3)), (5, (2, 3, 4)))
        if is_spatial and all(item.numel() for item in items):
            return wrap(*pack_checked([item.squeeze(0) for item in items], len(ragged)))
        dense = [axis for axis in range(batched, rank) if axis not in ragged]
        order = [*range(batched), *ragged, *dense]
        sizes = torch.tensor(
            [[item.shape[axis] for axis in ragged] for item in items],
            dtype=torch.int64,
            device="cpu",
        )
        if order != sorted(order):
            items = [item.permute(order) for item in items]
        if batched and len(ragged) == 1:  # As for tokens, which need no view of each image.
            values = torch.cat(list(items), 1).squeeze(0)
        else:
            channels = items[0].shape[rank - len(dense) :]
            rows = sizes.prod(1).tolist()
            values = torch.cat([item.reshape(n, *channels) for item, n in zip(items, rows)])
        axes = ["#" if axis in ragged else "." for axis in range(batched, rank)]
        shape = spelled([BATCH] * batched + axes, [0] * len(ragged))
        geometry = (
            Geometry.of_sides(sizes, "packing")
            if ragged
            else Geometry(sizes, torch.empty(len(items), 0, device="cpu"))
        )
        return wrap(values.contiguous(), geometry, shape)


def checked_ragged_option(ragged: Any) -> bool | Axes | None:
    """The `ragged` option of `per_image` and `adapt`."""
    if ragged is None or isinstance(ragged, bool):
        return ragged
    axes = tuple(ragged) if isinstance(ragged, (tuple, list)) else (ragged,)
    if not all(type(axis) is int for axis in axes):
        raise TypeError(f"ragged must be None, True, False or dimensions, not {ragged!r}")
    return axes


def chosen_axes(ragged: bool | Axes | None, item: Tensor, sides: int, what: str) -> Axes:
    """The ragged axes that the option gives a result, of which `item` is one image's. The inputs
    had so many `sides`."""
    rank = item.dim()
    if isinstance(ragged, tuple):
        if not all(-rank < axis < rank and axis != 0 for axis in ragged):
            raise ValueError(
                f"{what}: ragged={ragged} must name dimensions after the first of a result, "
                f"but one has {rank} dimensions"
            )
        return tuple(sorted({axis % rank for axis in ragged}))
    if not (rank >= 3 if ragged is None else ragged):
        return ()
    sides = 2 if (sides, rank) == (3, 3) else sides  # A plane of a volume.
    if rank <= sides:
        needed = "H and W" if sides == 2 else spelling(sides, "1")
        raise ValueError(f"{what}: a ragged result needs {needed}, but got {list(item.shape)}")
    return tuple(range(rank - sides, rank))


def join_items(items: Sequence[Tensor], ragged: Axes, what: str) -> Tensor:
    """Batches of one as a batch: a plain one if no axis is ragged."""
    for index, item in enumerate(items):
        if item.dim() != items[0].dim() or set(differing_axes([items[0], item])) - set(ragged):
            raise RuntimeError(
                f"{what}: the result for image {index} is {list(item.shape)} and that for image 0 "
                f"is {list(items[0].shape)}. Name the dimensions that differ with ragged="
            )
    if len({item.dtype for item in items}) > 1:
        return join_items(_promoted(items), ragged, what)
    return pack_items(items, ragged) if ragged else torch.cat(list(items))


def _promoted(items: Sequence[Tensor]) -> list[Tensor]:
    dtype = functools.reduce(torch.promote_types, [item.dtype for item in items])
    return [item.to(dtype) for item in items]
