"""Reductions over each image's pixels, built from the reduction kernels.

Each takes packed values, their geometry and the packed channel `axes` that are reduced along with
the pixels. It returns [N, *channel axes], in which those have size 1.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchragged._C import MAX_PIXELS
from torchragged._matching import expand_rows
from torchragged._ops import sides
from torchragged._ops.linear import by_parts
from torchragged._ops.reduce import global_avg_pool, image_max, image_moments, image_sum, wide_type
from torchragged._overrides import autocast
from torchragged._overrides.arguments import convert
from torchragged._packed import as_matrix, with_channels_of
from torchragged._shape.geometry import Geometry
from torchragged._shape.tables import upload

# float64 holds the sum of 2**31 digits of this many bits exactly, and no batch has as many pixels.
_DIGIT_BITS = 22


def on_device(numbers: Tensor, like: Tensor) -> Tensor:
    """A number per image, as an operand for [N, ...] results of the rank of `like`."""
    column = upload(numbers.to(wide_type(like.dtype)), like.device)
    return column.view(numbers.shape[0], *[1] * (like.dim() - 1))


def _wide_sum(values: Tensor, geometry: Geometry, axes: list[int], square: bool = False) -> Tensor:
    matrix = as_matrix(values)
    rows = with_channels_of(image_sum(matrix, matrix if square else None, geometry.sizes), values)
    return convert(rows.sum(axes, keepdim=True), rows.dtype) if axes else rows


def _counts(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    return geometry.areas() * math.prod([values.shape[axis] for axis in axes])


def _is_integral(values: Tensor) -> bool:
    return not values.is_floating_point() and not values.is_complex()


def _require_floats(values: Tensor, what: str, or_complex: bool = False) -> None:
    if _is_integral(values) or (values.is_complex() and not or_complex):
        raise RuntimeError(f"{what}: expected a floating-point dtype, got {values.dtype}")


def _integer_sum(add: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Kernels take floats, so integers go digit by digit. The result wraps as torch's does."""
    shifts = range(0, 8 * values.element_size(), _DIGIT_BITS)
    if len(shifts) == 1:
        return add(values.double()).long()
    values = values if values.dtype == torch.int32 else values.long()
    result = add((values >> shifts[-1]).double()).long()
    for shift in shifts[-2::-1]:
        digits = (values >> shift) & (2**_DIGIT_BITS - 1)
        result = (result << _DIGIT_BITS) + add(digits.double()).long()
    return result


def summed(add: Callable[[Tensor], Tensor], values: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`sum(dtype=dtype)` of values of any dtype, given the kernel that adds floats."""
    values = autocast.for_op("sum", values) if dtype is None else values.to(dtype)
    if _is_integral(values):
        return convert(_integer_sum(add, values), torch.int64 if dtype is None else dtype)
    return convert(by_parts(add, values), values.dtype)


def total(values: Tensor, geometry: Geometry, axes: list[int], dtype: torch.dtype | None) -> Tensor:
    values = values if dtype is None else values.to(dtype)
    if axes and _is_integral(values):  # Digits leave no room for channels, so those come last.
        return total(values, geometry, [], dtype).sum(axes, keepdim=True, dtype=dtype)
    return summed(lambda floats: _wide_sum(floats, geometry, axes), values, dtype)


def mean(values: Tensor, geometry: Geometry, axes: list[int], dtype: torch.dtype | None) -> Tensor:
    values = values if dtype is None else values.to(dtype)
    if values.is_complex():
        return by_parts(lambda part: mean(part, geometry, axes, None), values)
    if not axes:
        return with_channels_of(global_avg_pool(as_matrix(values), None, geometry.sizes), values)
    sums = _wide_sum(values, geometry, axes)
    return convert(sums / on_device(_counts(values, geometry, axes), sums), values.dtype)


def variance_and_mean(
    values: Tensor, geometry: Geometry, axes: list[int], correction: float
) -> tuple[Tensor, Tensor]:
    """Both in float64, or the mean in complex128."""
    if values.is_complex():
        real = variance_and_mean(values.real, geometry, axes, correction)
        imaginary = variance_and_mean(values.imag, geometry, axes, correction)
        return real[0] + imaginary[0], torch.complex(real[1], imaginary[1])
    means, variances = image_moments(as_matrix(values), geometry.sizes)
    means, variances = with_channels_of(means, values), with_channels_of(variances, values)
    if axes:
        centre = means.mean(axes, keepdim=True)
        variances = (variances + (means - centre).square()).mean(axes, keepdim=True)
        means = centre
    if correction != 0:
        counts = _counts(values, geometry, axes).double()
        variances = variances * on_device(counts / (counts - correction).clamp(min=0), variances)
    return variances, means


def root(power: Tensor, order: float) -> Tensor:
    """With a gradient of 0 at 0, as torch's norm and std have."""
    zero = power == 0
    return torch.where(zero, 0, torch.where(zero, 1, power).pow(1 / order))


def _reversed(values: Tensor) -> Tensor:
    """In the opposite order. Negation would overflow for the lowest integer."""
    return -values if values.is_floating_point() else ~values


def _ordered(values: Tensor) -> Tensor:
    """In a dtype that torch computes with, and in the same order. `_restored` undoes it."""
    if values.is_complex():
        raise RuntimeError(f"values of dtype {values.dtype} have no maximum or minimum")
    if values.dtype == torch.uint64:
        return values.long() ^ -(2**63)
    return values.long() if values.dtype in (torch.uint16, torch.uint32) else values


def _restored(values: Tensor, dtype: torch.dtype) -> Tensor:
    return convert(values ^ -(2**63) if dtype == torch.uint64 else values, dtype)


def _first_maximum(matrix: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    if matrix.is_floating_point():
        return image_max(matrix, geometry.sizes)
    if matrix.dtype != torch.int64:
        floats = matrix.double() if matrix.dtype == torch.int32 else matrix.float()
        top, index = image_max(floats, geometry.sizes)
        return top.to(matrix.dtype), index
    # No float holds 64 bits, so the low half decides among those whose high half is the largest.
    highs = (matrix >> 32).double()
    high = image_max(highs, geometry.sizes)[0]
    lows = torch.where(highs == expand_rows(high, geometry), matrix & (2**32 - 1), -1)
    low, index = image_max(lows.double(), geometry.sizes)
    return (high.long() << 32) | low.long(), index


def largest(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    return _extreme(values, geometry, axes, highest=True)


def smallest(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    return _extreme(values, geometry, axes, highest=False)


def _extreme_in_one_kernel(
    values: Tensor, geometry: Geometry, axes: list[int], highest: bool
) -> Tensor:
    """Over none of the channel axes, or over all."""
    matrix, sizes = as_matrix(values), geometry.around("01")
    if axes:
        sizes[:, 1] *= matrix.shape[1]
        matrix = matrix.reshape(-1, 1)
    top = sides.along(matrix, sizes, sides.MAX if highest else sides.MIN, len(sizes))
    return top.view(len(sizes), *([1] * len(axes) if axes else values.shape[1:]))


def _extreme(
    values: Tensor, geometry: Geometry, axes: list[int], highest: bool, nans_tie: bool = False
) -> Tensor:
    """Equal extremes share the gradient. A NaN makes it NaN throughout, unless `nans_tie`."""
    needs_gradient = values.requires_grad and torch.is_grad_enabled()
    is_simple = not nans_tie and len(axes) in (0, values.dim() - 1)
    if needs_gradient and is_simple and sides.takes(values) and 0 < values.numel() <= MAX_PIXELS:
        return _extreme_in_one_kernel(values, geometry, axes, highest)
    top = first_extreme(values.detach(), geometry, highest)[0]
    if axes:
        keys = _ordered(top)
        top = _restored((keys.amax if highest else keys.amin)(axes, keepdim=True), top.dtype)
    if not needs_gradient:
        return top
    tops = expand_rows(top, geometry)
    ties = (values == tops) | (values if nans_tie else tops).isnan()
    count = _wide_sum(ties.to(values.dtype), geometry, axes)
    count = count if nans_tie else count.masked_fill(top.isnan(), math.nan)
    # The ties' mean is the extreme. Taken about it where it is finite, it is not rounded.
    center = top.nan_to_num(0, 0, 0)
    gaps = torch.where(ties, tops.nan_to_num(0, 0, 0) - values, 0)
    return center - convert(_wide_sum(gaps, geometry, axes) / count, values.dtype)


def first_extreme(values: Tensor, geometry: Geometry, highest: bool) -> tuple[Tensor, Tensor]:
    """The maximum or minimum of each channel, and where in the image it first stands."""
    keys = _ordered(as_matrix(values))
    top, index = _first_maximum(keys if highest else _reversed(keys), geometry)
    top = _restored(top if highest else _reversed(top), values.dtype)
    return with_channels_of(top, values), with_channels_of(index, values)


def any_true(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    found = _wide_sum((values != 0).half(), geometry, axes) > 0
    return found.to(torch.uint8 if values.dtype == torch.uint8 else torch.bool)


def all_true(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    found = ~any_true(values == 0, geometry, axes)
    return found.to(torch.uint8) if values.dtype == torch.uint8 else found


def _shift(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    """The maximum that keeps exponentials from overflowing, or -inf for an empty image."""
    last_nan, allow_empty = False, True
    top = image_max(as_matrix(values.detach()), geometry.sizes, last_nan, allow_empty)[0]
    top = with_channels_of(top, values)
    return top.amax(axes, keepdim=True) if axes else top


def logsumexp(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    values = autocast.for_op("logsumexp", values)
    values = values.to(torch.get_default_dtype()) if _is_integral(values) else values
    wide = convert(values, wide_type(values.dtype))
    top = _shift(wide.real, geometry, axes).nan_to_num(neginf=0)
    powers = (wide - expand_rows(top, geometry)).exp()
    sums = by_parts(lambda part: _wide_sum(part, geometry, axes), powers)
    return convert(sums.log() + top, values.dtype)


def log_softmax(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    """At every pixel, in the wide dtype."""
    _require_floats(values, "softmax")
    wide = convert(values, wide_type(values.dtype))
    shifted = wide - expand_rows(_shift(wide, geometry, axes), geometry)
    return shifted - expand_rows(_wide_sum(shifted.exp(), geometry, axes).log(), geometry)


def norm(values: Tensor, geometry: Geometry, axes: list[int], order: float) -> Tensor:
    _require_floats(values, "norm", or_complex=True)
    values = values.abs() if values.is_complex() else values
    if math.isinf(order):
        return _extreme(values.abs(), geometry, axes, highest=order > 0, nans_tie=True)
    if order == 2:
        result = root(_wide_sum(values, geometry, axes, square=True), 2)
    elif order == 0:
        result = _wide_sum((values != 0).to(values.dtype), geometry, axes)
    else:
        powers = convert(values, wide_type(values.dtype)).abs().pow(order)
        result = root(_wide_sum(powers, geometry, axes), order)
    return convert(result, values.dtype)
