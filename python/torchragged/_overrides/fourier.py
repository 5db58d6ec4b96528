"""Fourier transforms and their shifts, along any dimensions of an image."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, result_of
from torchragged._ops.fourier import item_fft
from torchragged._overrides import autocast
from torchragged._overrides.arguments import batch_of, refuse, spread, within_items
from torchragged._overrides.composing import call
from torchragged._overrides.registry import Function, named, override
from torchragged._packed import Packed, as_constant, as_sides, as_tables, from_plain, holding
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import MERGE
from torchragged._shape.dim import Dim, column_of, count_of, has_dim, is_inferred, table
from torchragged._shape.geometry import ANY, Geometry
from torchragged._shape.tables import require
from torchragged._subclass import DIM_OVERRIDES, name_of, unsupported


def _source(input: Any, lengths: Sequence[Any], transformed: int, what: str) -> Packed:
    """A plain input, such as a kernel, is transformed at each image's own size."""
    if isinstance(input, RaggedBatch):
        return contents(input)
    if isinstance(input, Dim):
        unsupported(f"{what} of a size")
    tables = as_tables(input, count_of(lengths))
    if input.dim() < transformed + 2 or input.shape[0] != tables.geometry.count:
        return tables
    like = Packed(input, tables.geometry, shapes.spatial_shape(input.dim() - 1, 0))
    return from_plain(input, like, True, what)


def _result_dtype(kind: str, dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex and kind == "rfftn":
        raise RuntimeError(f"rfft expects a real input, but got {dtype}")
    if not dtype.is_complex and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    is_double = dtype in (torch.float64, torch.complex128)
    is_half = dtype in (torch.float16, torch.complex32)
    if kind == "irfftn":
        return torch.float64 if is_double else torch.float16 if is_half else torch.float32
    return torch.complex128 if is_double else torch.complex32 if is_half else torch.complex64


def _transformed(
    packed: Packed, axes: Sequence[int], lengths: list[Any], kind: str, norm: str, what: str
) -> Packed:
    """Each axis is one side or one channel. `lengths` has an int or a Dim for each."""
    shape, source, values = packed.shape, packed.geometry, autocast.for_op("fft", packed.values)
    results = [*lengths[:-1], _half(lengths[-1]) if kind == "rfftn" else lengths[-1]]
    sides, channels, dims = list(source.sizes.unbind(1)), list(packed.channels()), []
    for axis, length in zip(axes, results):
        if shape.is_side(axis):
            dims.append(shape.side(axis))
            sides[shape.side(axis)] = column_of(length, source.count, what)
        else:
            dims.append(len(sides) + shape.packed_axis(axis) - 1)
            channels[shape.packed_axis(axis) - 1] = length
    each = table(lengths, source.count, what)
    require(each.amin(1) > 0, f"{what}: {{image}} has a length of {{}} to transform", each.amin(1))
    ones = "".join([ANY if side in dims else one for side, one in enumerate(source.ones)])
    target = Geometry.of_sides(torch.stack(sides, 1), what, ones)
    values = item_fft(
        values, source.sizes, target.sizes, each, dims, kind, norm, False,
        [target.pixels, *channels], _result_dtype(kind, values.dtype),
    )  # fmt: skip
    return Packed(values, target, shape.contiguous())


def _half(length: Any) -> Any:
    return call(torch.add, _halved(length), 1) if isinstance(length, Dim) else length // 2 + 1


def _halved(length: Any) -> Any:
    return call(torch.floor_divide, length, 2) if isinstance(length, Dim) else length // 2


def _doubled(half: Any) -> Any:
    """The even length that has so many frequencies."""
    return call(torch.mul, call(torch.sub, half, 1), 2) if isinstance(half, Dim) else 2 * half - 2


def _transform(func: Function, input: Any, s: Any, dim: Any, norm: str | None) -> Tensor:
    what = name_of(func).removeprefix("fft_")
    kind, norm = what.rstrip("2n") + "n", "backward" if norm is None else norm
    if norm not in ("backward", "forward", "ortho"):
        raise RuntimeError(f"{what}: {norm!r} is not a normalization mode")
    asked = None if s is None else list(spread((s,)))
    if dim is None and asked is not None:
        dim = list(range(-len(asked), 0))
    packed = _source(input, asked or [], len(asked or []), what)
    axes = packed.shape.axes_at(list(range(packed.shape.rank)) if dim is None else dim)
    if not axes or (asked is not None and len(asked) != len(axes)):
        raise RuntimeError(f"{what}: needs at least one dimension, and as many lengths if any")
    for axis in axes:
        packed = within_items(packed, axis, what)
    packed = holding(packed, MERGE, *axes)
    given = [-1] * len(axes) if asked is None else asked
    lengths = [packed.size(axis) if is_inferred(n) else n for axis, n in zip(axes, given)]
    if kind == "irfftn" and is_inferred(given[-1]):
        lengths[-1] = _doubled(lengths[-1])
    if not has_dim(lengths) and all(packed.shape.is_channel(axis) for axis in axes):
        whole = getattr(torch.fft, kind)
        return result_of(
            packed.like(whole(packed.values, lengths, packed.shape.packed_axes(axes), norm))
        )
    packed = as_sides(packed, *[axis for axis, n in zip(axes, lengths) if isinstance(n, Dim)])
    result = _transformed(packed, axes, lengths, kind, norm, what)
    for axis, length in zip(axes, lengths):
        if result.shape.is_side(axis) and not isinstance(length, Dim):
            is_half = kind == "rfftn" and axis == axes[-1]
            result = as_constant(result, axis, _half(length) if is_half else length).unlinked()
    return result_of(result)


def _of_kind(suffix: str) -> list[Function]:
    return named(" ".join([f"{start}fft{suffix}" for start in ("", "i", "r", "ir")]), [torch.fft])


@override(*_of_kind(""))
@override(*_of_kind(""), table=DIM_OVERRIDES)
def along_one(func: Function, input: Any, n: Any = None, dim: int = -1, norm: Any = None) -> Tensor:
    if is_inferred(n):  # Only `s` takes -1 for a dimension's own length.
        raise RuntimeError(f"{name_of(func)}: the length must be positive, but is -1")
    return _transform(func, input, n, dim, norm)


@override(*_of_kind("2"))
@override(*_of_kind("2"), table=DIM_OVERRIDES)
def along_two(
    func: Function, input: Any, s: Any = None, dim: Any = (-2, -1), norm: Any = None
) -> Tensor:
    return _transform(func, input, s, dim, norm)


@override(*_of_kind("n"))
@override(*_of_kind("n"), table=DIM_OVERRIDES)
def along_any(
    func: Function, input: Any, s: Any = None, dim: Any = None, norm: Any = None
) -> Tensor:
    return _transform(func, input, s, dim, norm)


@override(torch.fft.fftshift, torch.fft.ifftshift)
def shift(func: Function, input: Any, dim: Any = None) -> Tensor:
    what = name_of(func).removeprefix("fft_")
    packed = contents(batch_of(input, what))
    axes = packed.shape.axes_at(list(range(packed.shape.rank)) if dim is None else dim)
    if dim is None and packed.shape.batch_axis() is not None and packed.geometry.count > 1:
        refuse(f"{what} without dim=(-2, -1) or the like, which would reorder the images", packed)
    shifts = [_halved(packed.size(axis)) for axis in axes]
    if what == "ifftshift":
        shifts = [call(torch.neg, n) if isinstance(n, Dim) else -n for n in shifts]
    return call(torch.roll, input, tuple(shifts), axes)
