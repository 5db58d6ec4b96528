"""Batch, instance, group and layer normalization."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, contents, wrap
from torchragged._ops.norm import normalize, update_running_stats
from torchragged._ops.reduce import wide_type
from torchragged._overrides import autocast
from torchragged._overrides.arguments import (
    along_channel,
    batch_of,
    convert,
    dense,
    nchw,
    refuse,
    restored,
)
from torchragged._overrides.registry import Function, override
from torchragged._packed import Packed, arranged, as_matrix, with_channels_of
from torchragged._shape.arrangement import for_reducing
from torchragged._shape.dim import column_of, has_dim
from torchragged._shape.shape import sides_outside
from torchragged._shape.tables import require, upload
from torchragged._subclass import name_of


def _normalize(
    values: Tensor, weight: Any, bias: Any, sizes: Any, groups: int, eps: float, activation: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    wide = wide_type(values.dtype)
    weight, bias = convert(dense(weight, "a norm"), wide), convert(dense(bias, "a norm"), wide)
    return normalize(values, weight, bias, sizes, groups, eps, activation)


def _tracks(running_mean: Any, running_var: Any, values: Tensor) -> bool:
    if running_mean is None and running_var is None:
        return False
    for statistic in (running_mean, running_var):
        if not isinstance(statistic, Tensor) or statistic.shape != values.shape[1:]:
            raise RuntimeError("a running mean and variance each need one element per channel")
    return True


@override(F.batch_norm)
def batch_norm(
    func: Function,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    images = nchw(input, "batch_norm")
    values = images.values
    if not training:
        statistics = [dense(t, "batch_norm") for t in (running_mean, running_var, weight, bias)]
        return restored(func(values, *statistics, False, momentum, eps), images)
    if images.shape.batch_axis() is None and images.geometry.count > 1:
        refuse("batch_norm in training without a batch axis", contents(input))
    pixels = images.geometry.pixels
    _dynamo.assume(pixels > 1)
    if pixels == 1:
        raise ValueError("batch_norm: expected more than 1 value per channel when training")
    # torch's kernel for [P, C] loses precision on the CPU, from about a million pixels.
    result, mean, variance = _normalize(values, weight, bias, None, values.shape[1], eps)
    if _tracks(running_mean, running_var, values):
        update_running_stats(running_mean, running_var, mean, variance, pixels, momentum)
    return restored(result, images)


@override(torch.batch_norm_stats)
def sync_batch_norm(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    raise NotImplementedError(
        "SyncBatchNorm cannot train on a RaggedBatch across processes. Use BatchNorm2d, which "
        "spans each process's real pixels, or GroupNorm"
    )


@override(F.instance_norm)
def instance_norm(
    func: Function,
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    images = nchw(input, "instance_norm")
    if not use_input_stats:
        return batch_norm(F.batch_norm, input, running_mean, running_var, weight, bias, eps=eps)
    values, geometry = images.values, images.geometry
    result, mean, variance = _normalize(values, weight, bias, geometry.sizes, values.shape[1], eps)
    if _tracks(running_mean, running_var, values):
        areas = geometry.areas().double().unsqueeze(1)
        unbiased = variance * upload(areas / (areas - 1).clamp(min=1), values.device)
        running_mean.lerp_(mean.mean(0).to(running_mean.dtype), momentum)
        running_var.lerp_(unbiased.mean(0).to(running_var.dtype), momentum)
    return restored(result, images)


def normalize_groups(
    input: RaggedBatch, groups: int, weight: Any, bias: Any, eps: float, activation: int = 0
) -> Tensor:
    images = nchw(input, "group_norm")
    values = autocast.for_op("group_norm", images.values)
    result = _normalize(values, weight, bias, images.geometry.sizes, groups, eps, activation)[0]
    return restored(result, images)


@override(F.group_norm, torch.group_norm)
def group_norm(
    func: Function,
    input: Any,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    return normalize_groups(input, num_groups, weight, bias, eps)


def _norm_over_sides(
    packed: Packed, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    what, rank = "layer_norm", packed.shape.rank
    axes = tuple(range(rank - len(shape), rank))
    if weight is not None or bias is not None or packed.shape.batch_axis() in axes:
        refuse("layer_norm over a ragged dimension with a weight, or over the images", packed)
    for axis, size in zip(axes, shape):
        own, given = packed.lengths(axis), column_of(size, packed.geometry.count, what)
        message = f"{what}: the sizes of {{image}} do not match in dimension {axis}: {{}} and {{}}"
        require(own == given, message, own, given)
    packed = arranged(packed, for_reducing(packed.shape, axes))
    values = autocast.for_op(what, packed.values)
    groups = values.shape[1 : values.dim() - len(packed.shape.packed_axes(axes))].numel()
    sizes = packed.geometry.lines(sides_outside(packed.shape, axes)).sizes
    result = _normalize(as_matrix(values), None, None, sizes, groups, eps)[0]
    return wrap(*packed.like(with_channels_of(result, values)))


@override(F.layer_norm, F.rms_norm, torch.layer_norm, torch.rms_norm)
def layer_norm(
    func: Function, input: Any, normalized_shape: Any, *args: Any, **kwargs: Any
) -> Tensor:
    what, packed = name_of(func), contents(batch_of(input, name_of(func)))
    if func is F.layer_norm and has_dim(normalized_shape):
        packed.shape.axis(-len(normalized_shape))
        return _norm_over_sides(packed, normalized_shape, *args, **kwargs)
    for dim in range(-len(normalized_shape), 0):
        packed = along_channel(packed, dim, what)[0]
    for parameter in (*args, *kwargs.values()):
        dense(parameter, what)
    result = func(packed.values, normalized_shape, *args, **kwargs)
    return wrap(result, packed.geometry, packed.shape.contiguous())
