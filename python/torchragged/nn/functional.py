"""Fused operations. Each takes a RaggedBatch or a plain [N, C, H, W] tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged import _compat, _dynamo
from torchragged._batch import RaggedBatch, contents
from torchragged._matching import held_like
from torchragged._ops.activation import ACTIVATIONS, activation_code
from torchragged._ops.reduce import global_avg_pool, wide_type
from torchragged._overrides.arguments import convert, nchw, refuse
from torchragged._overrides.conv import convolve, fits_epilogue
from torchragged._overrides.norm import normalize_groups
from torchragged._packed import unsqueeze
from torchragged._shape.shape import holds_images

__all__ = ["conv2d", "global_avg_pool2d", "sample_norm"]


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`activation(F.conv2d(...) + residual)`, in one kernel for a RaggedBatch.

    `activation` is None, "relu", "relu6", "sigmoid", "silu", "gelu" or "hardswish".
    """
    layer = weight, bias, stride, padding, dilation, groups
    return _conv2d(input, layer, residual, activation, pooled=False)


@_dynamo.never_a_frame
def _conv2d(
    input: Tensor, layer: tuple[Any, ...], residual: Any, activation: str | None, pooled: bool
) -> Tensor:
    code = activation_code(activation)
    if isinstance(input, RaggedBatch) and holds_images(input._shape):
        _dynamo.check_traceable()
        with _compat.as_packed():
            if residual is None or fits_epilogue(residual, input, layer[0]):
                return convolve(2, input, *layer, residual=residual, activation=code, pooled=pooled)
    output = F.conv2d(input, *layer)
    output = ACTIVATIONS[code].function(output if residual is None else output + residual)
    return output.mean((-2, -1)) if pooled else output


@_dynamo.never_a_frame
def global_avg_pool2d(
    input: Tensor, mask: Tensor | None = None, *, keepdim: bool = False
) -> Tensor:
    """The mean of each image's own pixels, `[N, C]`, or `[N, C, 1, 1]` with `keepdim`.

    `mask` is `[N, H, W]`, `[N, 1, H, W]` or `[N, C, H, W]`, of booleans or weights, and ragged if
    the input is. Pixels of weight 0 are left out, and an image with no others gives 0.
    """
    if mask is not None and isinstance(mask, RaggedBatch) != isinstance(input, RaggedBatch):
        raise TypeError("global_avg_pool2d: input and mask must both be ragged or both be plain")
    if isinstance(input, RaggedBatch):
        _dynamo.check_traceable()
        with _compat.as_packed():
            means = _ragged_mean(input, mask)
    else:
        means = _dense_mean(input, mask)
    return means[..., None, None] if keepdim else means


def _ragged_mean(input: RaggedBatch, mask: Any) -> Tensor:
    what = "global_avg_pool2d"
    images, weights = nchw(input, what), None
    if not holds_images(images.shape):
        refuse(f"{what} of anything but [N, C, H, W]", contents(input))
    if mask is not None:
        given = contents(mask)
        given = unsqueeze(given, 1) if given.shape.rank == 3 else given
        like = images.like(
            images.values[:, : given.size(1)] if holds_images(given.shape) else images.values
        )
        weights = convert(held_like(given, like, what), wide_type(images.values.dtype))
    return global_avg_pool(images.values, weights, images.geometry.sizes)


def _dense_mean(input: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return input.mean((-2, -1))
    weights = mask.to(wide_type(input.dtype))
    weights = (weights.unsqueeze(-3) if mask.dim() < input.dim() else weights).expand_as(input)
    kept = torch.where((weights == 0) & ~input.isfinite(), 0, input)
    total = weights.sum((-2, -1))
    means = (kept * weights).sum((-2, -1)) / torch.where(total == 0, 1, total)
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

    As many groups as channels is instance norm, and one group is a norm over the whole image.
    """
    code = activation_code(activation)
    if isinstance(input, RaggedBatch):
        _dynamo.check_traceable()
        with _compat.as_packed():
            return normalize_groups(input, num_groups, weight, bias, eps, code)
    return ACTIVATIONS[code].function(torch.group_norm(input, num_groups, weight, bias, eps))
