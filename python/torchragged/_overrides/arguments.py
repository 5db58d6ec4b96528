"""Reading the arguments that many handlers share."""

from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, wrap
from torchragged._packed import Packed, arranged, as_channel, loosened, with_constant_length
from torchragged._shape.arrangement import MERGE, SIDE
from torchragged._shape.dim import Dim
from torchragged._shape.geometry import Geometry
from torchragged._shape.shape import BATCH, IMAGES, SIDE_NAMES, ends_in_sides, spatial_shape
from torchragged._subclass import unsupported


def batch_of(value: Any, what: str) -> RaggedBatch:
    """Guards against a call whose batch is some argument other than the one that may be."""
    if not isinstance(value, RaggedBatch):
        unsupported(f"{what} with a batch in this position")
    return value


def dense(value: Any, what: str) -> Any:
    """An argument, such as a weight, that all images share."""
    if isinstance(value, RaggedBatch):
        unsupported(f"{what} with a batch in this position")
    return value


def refuse(request: str, packed: Packed) -> Any:
    unsupported(f"{request}, for the shape {packed.describe()},")


def within_items(packed: Packed, axis: int, what: str) -> Packed:
    """For work along an axis, which must not run over several images."""
    if BATCH not in packed.shape.axes[axis]:
        return packed
    if packed.geometry.count == 1:
        return loosened(packed)
    return refuse(f"{what} along dimension {axis}, which holds the images", packed)


def along_channel(packed: Packed, dim: Any, what: str) -> tuple[Packed, int]:
    """For work along a dimension of constant length: with that as a channel, and its axis."""
    if dim is None or isinstance(dim, (tuple, list, Dim)):
        unsupported(f"{what} without one named dimension")
    axis = packed.shape.axis(dim)
    if packed.shape.is_channel(axis):
        return packed, axis
    packed = within_items(packed, axis, what)
    if packed.shape.is_ragged(axis):
        refuse(f"{what} along dimension {axis}, which is ragged", packed)
    return as_channel(packed, axis), axis


def features(packed: Packed, dim: int, length: int, what: str) -> Packed:
    """With a dimension as a channel, even a ragged one if it has this length in every item."""
    axis = packed.shape.axis(dim)
    if packed.shape.is_channel(axis):
        return packed
    packed = within_items(packed, axis, what)
    if not packed.shape.is_ragged(axis):
        return as_channel(packed, axis)
    place = "the last dimension" if axis == packed.shape.rank - 1 else f"dimension {axis}"
    message = (
        f"{what} takes {length} features, but {place} of {{image}} is {{}} long, in a batch of "
        f"shape {packed.describe()}"
    )
    return with_constant_length(packed, axis, length, message)


def spatial_name(sides: int) -> str:
    return f"[N, C, {', '.join(SIDE_NAMES[sides])}]"


def planes(value: Any, what: str, rank: int | None = None, sides: int = 2) -> Packed:
    """A batch with its last two axes, or so many `sides`, as its only sides."""
    packed = contents(batch_of(value, what))
    shape, usual = packed.shape, spatial_shape(1, sides)
    if shape.axes == usual.axes and shape.fixed == usual.fixed and rank in (None, usual.rank):
        return packed
    if not ends_in_sides(shape, sides) or rank not in (None, shape.rank):
        wanted = ["dimension is not L", "two dimensions are not H and W"]
        wanted.append("three dimensions are not D, H and W")
        if rank:
            refuse(f"{what} of anything but {spatial_name(sides)}", packed)
        refuse(f"{what} where the last {wanted[sides - 1]}", packed)
    return arranged(packed, MERGE * (shape.rank - sides) + SIDE * sides)


def stacks(value: Any, what: str, sides: int = 2) -> Packed:
    """[N * K, C, H, W], or the same without N, whose values are [P, C] or [P, K, C]."""
    packed = planes(value, what, 2 + sides, sides)
    if packed.shape.axes[:2] == IMAGES.axes[:2]:
        return packed
    packed = within_items(packed, 1, what)
    if not packed.shape.is_channel(1):
        packed = as_channel(packed, 1)
    if packed.values.dim() > 3:
        refuse(f"{what} with channels on both sides of N", packed)
    return packed


def nchw(value: Any, what: str, sides: int = 2) -> Packed:
    """[N, C, H, W] with [P, C] values, or one [1, C, H, W] for each item. `restored` undoes it."""
    packed = stacks(value, what, sides)
    if packed.values.dim() == 2:
        return packed
    if packed.values.shape[1] != 1:
        refuse(f"{what} of anything but {spatial_name(sides)}", packed)
    return Packed(packed.values.squeeze(1), packed.geometry, packed.shape)


def restored(values: Tensor, images: Packed, geometry: Geometry | None = None) -> RaggedBatch:
    """A batch of the [P, C] result of an op on what `nchw` gave."""
    values = values if images.shape.axes[:2] == IMAGES.axes[:2] else values.unsqueeze(1)
    return wrap(values, images.geometry if geometry is None else geometry, images.shape.fresh())


def per_side(value: Any, sides: int) -> tuple[Any, ...]:
    """A setting such as a stride, given once or for each side."""
    if not isinstance(value, (tuple, list)):
        return (value,) * sides
    if len(value) not in (1, sides):
        wanted = [", for L", " or two, for H and W", " or three, for D, H and W"][sides - 1]
        raise RuntimeError(f"expected one value{wanted}, but got {len(value)}")
    return tuple(value) if len(value) == sides else (value[0],) * sides


def pair(value: Any) -> tuple[Any, ...]:
    return per_side(value, 2)


def spread(args: tuple[Any, ...], keyword: Any = None) -> tuple[Any, ...]:
    """Sizes or axes given as `f(1, 2)`, as `f((1, 2))` or by keyword."""
    if keyword is not None:
        return tuple(keyword)
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], (tuple, list)) else args


def convert(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)
