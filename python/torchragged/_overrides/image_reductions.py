"""Reductions over each image's pixels, built from the reduction kernels.

Each takes packed values, their geometry and the packed channel `axes` that are reduced along with
the pixels. It returns [N, *channel axes], in which those have size 1.
"""

import math

import torch
from torch import Tensor

from torchragged._batch import as_matrix, with_channels_of
from torchragged._geometry import Geometry, upload
from torchragged._ops.reduce import global_avg_pool, image_max, image_moments, image_sum, wide_type
from torchragged._overrides import autocast
from torchragged._overrides.broadcast import expand_rows
from torchragged._overrides.support import convert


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


def _as_float(values: Tensor) -> Tensor:
    """Kernels take floats. These hold integers exactly, as far as 2**53."""
    return values if values.is_floating_point() else values.double()


def summands(values: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, torch.dtype]:
    """What a kernel adds up for `sum(dtype=dtype)`, and the dtype of the result."""
    values = autocast.for_op("sum", values) if dtype is None else values.to(dtype)
    if dtype is None:
        dtype = values.dtype if values.is_floating_point() else torch.int64
    return _as_float(values), dtype


def total(values: Tensor, geometry: Geometry, axes: list[int], dtype: torch.dtype | None) -> Tensor:
    values, dtype = summands(values, dtype)
    return convert(_wide_sum(values, geometry, axes), dtype)


def mean(values: Tensor, geometry: Geometry, axes: list[int], dtype: torch.dtype | None) -> Tensor:
    values = values if dtype is None else values.to(dtype)
    if not axes:
        return with_channels_of(global_avg_pool(as_matrix(values), None, geometry.sizes), values)
    sums = _wide_sum(values, geometry, axes)
    return convert(sums / on_device(_counts(values, geometry, axes), sums), values.dtype)


def variance_and_mean(
    values: Tensor, geometry: Geometry, axes: list[int], correction: float
) -> tuple[Tensor, Tensor]:
    """Both in float64."""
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


def largest(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    floats = _as_float(values)
    top = with_channels_of(image_max(as_matrix(floats.detach()), geometry.sizes)[0], values)
    top = top.amax(axes, keepdim=True) if axes else top
    if not (values.requires_grad and torch.is_grad_enabled()):
        return convert(top, values.dtype)
    # Equal maxima share the gradient. `zeros` only carries it.
    ties = (values == expand_rows(top, geometry)).to(values.dtype)
    zeros = _wide_sum((values - values.detach()).nan_to_num(0) * ties, geometry, axes)
    return top + convert(zeros / _wide_sum(ties, geometry, axes).clamp(min=1), values.dtype)


def smallest(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    return convert(-largest(-_as_float(values), geometry, axes), values.dtype)


def first_extreme(values: Tensor, geometry: Geometry, highest: bool) -> tuple[Tensor, Tensor]:
    """The maximum or minimum of each channel, and where in the image it first stands."""
    floats = as_matrix(_as_float(values))
    top, index = image_max(floats if highest else -floats, geometry.sizes)
    top = convert(top if highest else -top, values.dtype)
    return with_channels_of(top, values), with_channels_of(index.long(), values)


def any_true(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    found = largest((values != 0).half(), geometry, axes)
    return found.to(torch.uint8 if values.dtype == torch.uint8 else torch.bool)


def all_true(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    found = ~any_true(values == 0, geometry, axes)
    return found.to(torch.uint8) if values.dtype == torch.uint8 else found


def _below_top(values: Tensor, geometry: Geometry, axes: list[int]) -> tuple[Tensor, Tensor]:
    wide = convert(values, wide_type(values.dtype))
    top = largest(wide.detach(), geometry, axes).nan_to_num(posinf=0, neginf=0)
    return wide - expand_rows(top, geometry), top


def logsumexp(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    values = autocast.for_op("logsumexp", values)
    shifted, top = _below_top(values, geometry, axes)
    result = _wide_sum(shifted.exp(), geometry, axes).log() + top
    return convert(result, values.dtype) if values.is_floating_point() else result


def log_softmax(values: Tensor, geometry: Geometry, axes: list[int]) -> Tensor:
    """At every pixel, in the wide dtype."""
    shifted, _ = _below_top(values, geometry, axes)
    return shifted - expand_rows(_wide_sum(shifted.exp(), geometry, axes).log(), geometry)


def norm(values: Tensor, geometry: Geometry, axes: list[int], order: float) -> Tensor:
    if math.isinf(order):
        return (largest if order > 0 else smallest)(values.abs(), geometry, axes)
    if order == 2:
        result = root(_wide_sum(values, geometry, axes, square=True), 2)
    elif order == 0:
        result = _wide_sum((values != 0).to(values.dtype), geometry, axes)
    else:
        powers = convert(values, wide_type(values.dtype)).abs().pow(order)
        result = root(_wide_sum(powers, geometry, axes), order)
    return convert(result, values.dtype)
