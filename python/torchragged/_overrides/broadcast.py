"""The one rule by which every tensor operand meets a batch.

Operands broadcast as they would for each image alone. A plain tensor is shared by all images, or
has a part for each in the dimension where the batch has its images.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, contents
from torchragged._matching import are_alike, broadcast, constant_rows, expand_rows
from torchragged._overrides.promotion import dim_rows
from torchragged._packed import Packed, from_plain, loosened, with_rank
from torchragged._shape.dim import Dim, show_sizes
from torchragged._shape.shape import holds_windows
from torchragged._shape.tables import require


def _is_plain(operand: Any) -> bool:
    return isinstance(operand, Tensor) and not isinstance(operand, Dim) and operand.dim() > 0


def _spread(operand: Any, like: Packed, what: str, dim_dtype: torch.dtype | None) -> Any:
    """Anything but a batch, as it goes along with `like`'s values. None if that takes more."""
    values, geometry = like.values, like.geometry
    if isinstance(operand, Dim):
        dtype = values.dtype if dim_dtype is None else dim_dtype
        return expand_rows(dim_rows(operand, dtype, values, geometry.count, what), geometry)
    rows = constant_rows(operand, like, what)
    if rows is None or rows.shape[0] == 1 or holds_windows(like.shape):
        return rows
    return expand_rows(rows, geometry)


def _needs_spreading(operand: Any) -> bool:
    return isinstance(operand, Dim) or _is_plain(operand)


def _as_they_stand(
    operands: list[Any], like: Packed, what: str, dim_dtype: torch.dtype | None
) -> tuple[Packed, list[Any]] | None:
    aligned, geometry = [], like.geometry
    for operand in operands:
        if isinstance(operand, Packed):
            if operand is not like:
                if not are_alike(like, operand):
                    return None
                like.geometry.check_same(operand.geometry, what)
                geometry = geometry.shared_with(operand.geometry)
            operand = operand.values
        elif _needs_spreading(operand):
            operand = _spread(operand, like, what, dim_dtype)
            if operand is None:
                return None
        aligned.append(operand)
    return Packed(like.values, geometry, like.shape, like.origin), aligned


def _varying(given: Tensor, batches: list[Packed], what: str) -> Packed | None:
    """A plain operand as a batch, if it is longer than 1 where a batch is ragged."""
    like = ([p for p in batches if p.shape.batch_axis() is not None] or batches)[0]
    operand = given[(None,) * (like.shape.rank - given.dim())]
    batch, varies = like.shape.batch_axis(), False
    for axis, size in enumerate(operand.shape):
        ragged = [p for p in batches if p.shape.is_ragged(axis) and not p.is_one(axis)]
        if ragged and size != 1 and axis != batch:
            lengths, varies = ragged[0].lengths(axis), True
            message = (
                f"{what}: a plain tensor of shape {show_sizes(given.shape)} does not broadcast "
                f"with a RaggedBatch of shape {ragged[0].describe()}, as dimension {axis} of "
                "{image} is {} long. Make a RaggedBatch of it, or use torchragged.adapt(model) "
                "or torchragged.per_image(fn)"
            )
            require(lengths == size, message, lengths)
    if not varies:
        return None
    return from_plain(operand, like, batch is not None and operand.shape[batch] != 1, what)


def _rearranged(
    operands: list[Any], rank: int, what: str, dim_dtype: torch.dtype | None, into: bool
) -> tuple[Packed, list[Any]]:
    batches = [operand for operand in operands if isinstance(operand, Packed)]
    wide, converted = [], []
    for operand in operands:
        if _is_plain(operand):
            missing = rank - operand.dim()
            wide += [missing + axis for axis, size in enumerate(operand.shape) if size != 1]
            varying = _varying(operand, batches, what)
            operand = operand if varying is None else varying
        converted.append(operand)
    batches = broadcast([x for x in converted if isinstance(x, Packed)], what, wide, into)
    if batches[0].geometry.count == 1 and batches[0].shape.batch_axis() in wide:
        batches = broadcast([loosened(packed) for packed in batches], what, wide, into)
    like, aligned, taken = batches[0], [], 0
    for operand in converted:
        if isinstance(operand, Packed):
            operand, taken = batches[taken].values, taken + 1
        elif _needs_spreading(operand):
            sizes = list(operand.shape) if _is_plain(operand) else []
            operand = _spread(operand, like, what, dim_dtype)
            if operand is None:
                raise RuntimeError(
                    f"{what}: a plain tensor of shape {sizes} does not broadcast with a "
                    f"RaggedBatch of shape {like.describe()}"
                )
        aligned.append(operand)
    return like, aligned


def align_all(
    args: Sequence[Any],
    kwargs: dict[str, Any],
    what: str,
    dim_dtype: torch.dtype | None = None,
    into: bool = False,
) -> tuple[Packed, list[Any], dict[str, Any]]:
    """Arguments as torch must take them, and what gives a result its shape.

    A batch may come as its parts. A Dim takes `dim_dtype`, by default the first batch's. With
    `into`, the first argument is written to, and the Packed is what to pass to `written`.
    """
    given = [*args, *kwargs.values()]
    operands: list[Any] = [contents(x) if isinstance(x, RaggedBatch) else x for x in given]
    ranks = [x.shape.rank for x in operands if isinstance(x, Packed)]
    if not ranks:
        raise TypeError("expected a RaggedBatch as an operand, but found one inside a sequence")
    rank = max([*ranks, *[x.dim() for x in operands if _is_plain(x)]])
    if into and rank > ranks[0]:
        raise RuntimeError(f"{what}: an operand has more dimensions than the batch that it changes")
    if min(ranks) < rank:
        operands = [with_rank(x, rank) if isinstance(x, Packed) else x for x in operands]
    first = next(x for x in operands if isinstance(x, Packed))
    found = _as_they_stand(operands, first, what, dim_dtype)
    like, aligned = _rearranged(operands, rank, what, dim_dtype, into) if found is None else found
    return like, aligned[: len(args)], dict(zip(kwargs, aligned[len(args) :]))
