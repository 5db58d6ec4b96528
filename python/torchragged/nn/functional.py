"""Fused operations. Each takes a RaggedBatch or a plain tensor."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged import _compat, _dynamo
from torchragged._batch import RaggedBatch, contents
from torchragged._matching import held_like
from torchragged._ops.activation import ACTIVATIONS, activation_code
from torchragged._ops.reduce import global_avg_pool, wide_type
from torchragged._overrides.arguments import convert, nchw, refuse, spatial_name
from torchragged._overrides.conv import convolve, fits_epilogue
from torchragged._overrides.norm import normalize_groups
from torchragged._packed import unsqueeze
from torchragged._shape.shape import BATCH, Shape, ends_in_sides

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "global_avg_pool1d",
    "global_avg_pool2d",
    "global_avg_pool3d",
    "sample_norm",
]

_PerSide = int | Sequence[int]


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _PerSide = 1,
    padding: _PerSide | str = 0,
    dilation: _PerSide = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`activation(F.conv2d(...) + residual)`, in one kernel for a RaggedBatch.

    `input` is `[N, C, H, W]`, `weight` is `[K, C / groups, kH, kW]` and `bias` is `[K]`. `residual`
    has the result's shape, `[N, K, H', W']`, or broadcasts to it. `activation` is None, "relu",
    "relu6", "sigmoid", "silu", "gelu" or "hardswish".
    """
    layer = weight, bias, stride, padding, dilation, groups
    return _convolve(2, input, layer, residual, activation, pooled=False)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _PerSide = 1,
    padding: _PerSide | str = 0,
    dilation: _PerSide = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`conv2d` for `[N, C, L]` signals and a weight of `[K, C / groups, kL]`."""
    layer = weight, bias, stride, padding, dilation, groups
    return _convolve(1, input, layer, residual, activation, pooled=False)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _PerSide = 1,
    padding: _PerSide | str = 0,
    dilation: _PerSide = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`conv2d` for `[N, C, D, H, W]` volumes and a weight of `[K, C / groups, kD, kH, kW]`."""
    layer = weight, bias, stride, padding, dilation, groups
    return _convolve(3, input, layer, residual, activation, pooled=False)


def _is_spatial(shape: Shape, sides: int) -> bool:
    return shape.rank == 2 + sides and shape.axes[0] == BATCH and ends_in_sides(shape, sides)


def _is_on_one_pixel(
    input: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    """As the layers of a squeeze-and-excite block are."""
    if type(input) is not Tensor or not input.is_cpu or input.shape[1:] != weight.shape[1:]:
        return False
    return (
        groups == 1 and weight.shape[2:].numel() == 1 and padding in (0, (0,) * (weight.dim() - 2))
    )


@_dynamo.never_a_frame
def _convolve(
    sides: int,
    input: Tensor,
    layer: tuple[Any, ...],
    residual: Any,
    activation: str | None,
    pooled: bool,
) -> Tensor:
    code = activation_code(activation)
    if isinstance(input, RaggedBatch) and _is_spatial(input._shape, sides):
        _dynamo.check_traceable()
        with _compat.as_packed():
            if residual is None or fits_epilogue(residual, input, layer[0]):
                return convolve(
                    sides, input, *layer, residual=residual, activation=code, pooled=pooled
                )
    if _is_on_one_pixel(input, *layer):  # torch's convolution takes five times as long.
        output = F.linear(input.flatten(1), layer[0].flatten(1), layer[1])[(..., *[None] * sides)]
    else:
        output = (F.conv1d, F.conv2d, F.conv3d)[sides - 1](input, *layer)
    output = ACTIVATIONS[code].function(output if residual is None else output + residual)
    if pooled and output.dim() > 2 + sides:  # The model's mean may have counted from the front.
        raise ValueError(
            f"torchragged.fuse: a residual of {output.dim()} dimensions cannot be pooled"
        )
    return output.mean(tuple(range(-sides, 0))) if pooled else output


def global_avg_pool2d(
    input: Tensor, mask: Tensor | None = None, *, keepdim: bool = False
) -> Tensor:
    """The mean of each image's own pixels, `[N, C]`, or `[N, C, 1, 1]` with `keepdim`.

    `input` is `[N, C, H, W]`. `mask` is that, `[N, 1, H, W]` or `[N, H, W]`, of booleans or
    weights, and ragged if the input is. Pixels of weight 0 are left out, and an image with no
    others gives 0.
    """
    return _global_avg_pool(2, input, mask, keepdim)


def global_avg_pool1d(
    input: Tensor, mask: Tensor | None = None, *, keepdim: bool = False
) -> Tensor:
    """`global_avg_pool2d` for `[N, C, L]` signals, which give `[N, C]` or `[N, C, 1]`."""
    return _global_avg_pool(1, input, mask, keepdim)


def global_avg_pool3d(
    input: Tensor, mask: Tensor | None = None, *, keepdim: bool = False
) -> Tensor:
    """`global_avg_pool2d` for `[N, C, D, H, W]` volumes: gives `[N, C]` or `[N, C, 1, 1, 1]`."""
    return _global_avg_pool(3, input, mask, keepdim)


@_dynamo.never_a_frame
def _global_avg_pool(sides: int, input: Tensor, mask: Tensor | None, keepdim: bool) -> Tensor:
    what = f"global_avg_pool{sides}d"
    if mask is not None and isinstance(mask, RaggedBatch) != isinstance(input, RaggedBatch):
        raise TypeError(f"{what}: input and mask must both be ragged or both be plain")
    if isinstance(input, RaggedBatch):
        _dynamo.check_traceable()
        with _compat.as_packed():
            means = _ragged_mean(sides, input, mask, what)
    else:
        means = _dense_mean(tuple(range(-sides, 0)), input, mask)
    return means[(..., *[None] * sides)] if keepdim else means


def _ragged_mean(sides: int, input: RaggedBatch, mask: Any, what: str) -> Tensor:
    images, weights = nchw(input, what, sides), None
    if not _is_spatial(images.shape, sides):
        refuse(f"{what} of anything but {spatial_name(sides)}", contents(input))
    if mask is not None:
        given = contents(mask)
        given = unsqueeze(given, 1) if given.shape.rank == 1 + sides else given
        like = images.like(
            images.values[:, : given.size(1)] if _is_spatial(given.shape, sides) else images.values
        )
        weights = convert(held_like(given, like, what), wide_type(images.values.dtype))
    return global_avg_pool(images.values, weights, images.geometry.lines().sizes)


def _dense_mean(dims: tuple[int, ...], input: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return input.mean(dims)
    weights = mask.to(wide_type(input.dtype))
    weights = (weights.unsqueeze(dims[0] - 1) if mask.dim() < input.dim() else weights).expand_as(
        input
    )
    kept = torch.where((weights == 0) & ~input.isfinite(), 0, input)
    total = weights.sum(dims)
    means = (kept * weights).sum(dims) / torch.where(total == 0, 1, total)
    return torch.where(total == 0, 0, means).to(input.dtype)


@_dynamo.never_a_frame
def sample_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """`activation(F.group_norm(...))` with each image's own statistics.

    `input` and the result are `[N, C, ...]`, and `weight` and `bias` are `[C]`. As many groups as
    channels is instance norm, and one group is a norm over the whole image.
    """
    code = activation_code(activation)
    if isinstance(input, RaggedBatch):
        _dynamo.check_traceable()
        with _compat.as_packed():
            return normalize_groups(input, num_groups, weight, bias, eps, code)
    return ACTIVATIONS[code].function(torch.group_norm(input, num_groups, weight, bias, eps))
