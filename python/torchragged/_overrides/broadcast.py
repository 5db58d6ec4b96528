"""The one rule by which every tensor operand meets a batch.

An operand is another batch of the same sizes, or a plain tensor that is constant over H and W:
shared by all images, or with one row per image.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, as_matrix, unwrap, with_channels_of
from torchragged._dim import Dim
from torchragged._geometry import Geometry
from torchragged._layout import PIXELS_FIRST, Layout
from torchragged._ops.reduce import image_expand
from torchragged._overrides.promotion import dim_rows
from torchragged._subclass import plain


def first_batch(operands: Sequence[Any]) -> RaggedBatch:
    for operand in operands:
        if isinstance(operand, RaggedBatch):
            return operand
    raise TypeError("expected a RaggedBatch as an operand, but found one inside a sequence")


def matching(operand: RaggedBatch, batch: RaggedBatch, what: str) -> Tensor:
    """The values of a batch that must have the same images and axes as another."""
    values = unwrap(operand)
    if operand is batch:
        return values
    own, layout = plain(batch), batch._layout
    if operand._layout != layout or values.dim() != own.dim():
        raise RuntimeError(
            f"{what}: the two batches do not have H and W in the same dimensions. "
            "To use an [N, H, W] mask with [N, C, H, W] images, unsqueeze(1) it"
        )
    if layout.flat and values.shape[layout.lead + 1] != own.shape[layout.lead + 1]:
        raise RuntimeError(f"{what}: the flattened dimensions of the two batches differ in length")
    batch._geometry.check_same(operand._geometry, what)
    return values


def as_plane(operand: RaggedBatch, batch: RaggedBatch, what: str) -> Tensor | None:
    """The [P] values of [N, H, W] labels or weights for a batch; None for any other shape."""
    values = unwrap(operand)
    if operand._layout != PIXELS_FIRST or values.dim() != 1:
        return None
    batch._geometry.check_same(operand._geometry, what)
    return values


def constant_rows(operand: Tensor, layout: Layout, rank: int, count: int, what: str) -> Tensor:
    """A plain operand as [1 or N, *channel axes], against a batch of logical rank `rank`."""
    shape = (1,) * (rank - operand.dim()) + tuple(operand.shape)
    pixel_axes = layout.pixel_axes()
    if len(shape) > rank or any(shape[axis] != 1 for axis in pixel_axes):
        raise RuntimeError(
            f"{what}: a plain tensor of shape {list(operand.shape)} does not broadcast with a "
            "RaggedBatch: it must have size 1 along H and W, as [C, 1, 1] and [N, C, 1, 1] have. "
            "Make a RaggedBatch of it, or use torchragged.per_image(fn)"
        )
    if shape[0] != 1 and shape[0] != count:
        raise RuntimeError(f"{what}: got an operand for {shape[0]} images, but there are {count}")
    if not layout.flat:
        shape = shape[: pixel_axes[0]] + shape[pixel_axes[1] + 1 :]
    return operand.reshape(shape)


def expand_rows(rows: Tensor, geometry: Geometry) -> Tensor:
    """[N, ...] as [P, ...], with each image's row at each of its pixels."""
    return with_channels_of(image_expand(as_matrix(rows), geometry.sizes, geometry.pixels), rows)


def align(operand: Any, batch: RaggedBatch, what: str, dim_dtype: torch.dtype | None = None) -> Any:
    """An argument as it must be passed along with the packed values of `batch`.

    A Dim takes `dim_dtype`, which by default is the batch's.
    """
    if isinstance(operand, RaggedBatch):
        return matching(operand, batch, what)
    if not isinstance(operand, Tensor):
        return operand
    own, geometry, layout = plain(batch), batch._geometry, batch._layout
    if isinstance(operand, Dim):
        dtype = own.dtype if dim_dtype is None else dim_dtype
        return expand_rows(dim_rows(operand, dtype, own, geometry.count, what), geometry)
    if operand.dim() == 0:
        return operand
    rows = constant_rows(operand, layout, layout.rank(own.dim()), geometry.count, what)
    return rows if rows.shape[0] == 1 else expand_rows(rows, geometry)


def align_all(
    args: Sequence[Any], kwargs: dict[str, Any], what: str, dim_dtype: torch.dtype | None = None
) -> tuple[RaggedBatch, list[Any], dict[str, Any]]:
    batch = first_batch([*args, *kwargs.values()] if kwargs else args)
    aligned = [align(operand, batch, what, dim_dtype) for operand in args]
    keywords = {name: align(value, batch, what, dim_dtype) for name, value in kwargs.items()}
    return batch, aligned, keywords
