"""Batch, instance, group and layer normalization."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, as_matrix, unwrap, with_channels_of, wrap_like
from torchragged._dim import has_dim
from torchragged._geometry import upload
from torchragged._ops.norm import normalize, update_running_stats
from torchragged._ops.reduce import wide_type
from torchragged._overrides import autocast
from torchragged._overrides.support import (
    Function,
    batch_of,
    convert,
    dense,
    nchw,
    override,
    planes,
)
from torchragged._overrides.views import check_shape
from torchragged._subclass import name_of, unsupported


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
    values = nchw(input, "batch_norm")
    if not training:
        statistics = [dense(t, "batch_norm") for t in (running_mean, running_var, weight, bias)]
        return wrap_like(func(values, *statistics, False, momentum, eps), input)
    pixels = input._geometry.pixels
    _dynamo.assume(pixels > 1)
    if pixels == 1:
        raise ValueError("batch_norm: expected more than 1 value per channel when training")
    # torch's kernel for [P, C] loses precision on the CPU, from about a million pixels.
    result, mean, variance = _normalize(values, weight, bias, None, values.shape[1], eps)
    if _tracks(running_mean, running_var, values):
        update_running_stats(running_mean, running_var, mean, variance, pixels, momentum)
    return wrap_like(result, input)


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
    values = nchw(input, "instance_norm")
    if not use_input_stats:
        return batch_norm(F.batch_norm, input, running_mean, running_var, weight, bias, eps=eps)
    geometry = input._geometry
    result, mean, variance = _normalize(values, weight, bias, geometry.sizes, values.shape[1], eps)
    if _tracks(running_mean, running_var, values):
        areas = geometry.areas().double().unsqueeze(1)
        unbiased = variance * upload(areas / (areas - 1).clamp(min=1), values.device)
        running_mean.lerp_(mean.mean(0).to(running_mean.dtype), momentum)
        running_var.lerp_(unbiased.mean(0).to(running_var.dtype), momentum)
    return wrap_like(result, input)


def normalize_groups(
    input: RaggedBatch, groups: int, weight: Any, bias: Any, eps: float, activation: int = 0
) -> Tensor:
    values = autocast.for_op("group_norm", nchw(input, "group_norm"))
    result = _normalize(values, weight, bias, input._geometry.sizes, groups, eps, activation)[0]
    return wrap_like(result, input)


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


def _whole_image_norm(
    input: RaggedBatch, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    values = autocast.for_op("layer_norm", planes(input, "layer_norm over H and W"))
    if weight is not None or bias is not None or len(shape) < 2:
        unsupported("layer_norm with a weight for each pixel, or over W alone,")
    check_shape(input, shape, "layer_norm")
    groups = values.shape[1 : values.dim() + 2 - len(shape)].numel()
    result = _normalize(as_matrix(values), None, None, input._geometry.sizes, groups, eps)[0]
    return wrap_like(with_channels_of(result, values), input)


@override(F.layer_norm, F.rms_norm, torch.layer_norm, torch.rms_norm)
def layer_norm(
    func: Function, input: Any, normalized_shape: Any, *args: Any, **kwargs: Any
) -> Tensor:
    values, layout = unwrap(batch_of(input, name_of(func))), input._layout
    if func is F.layer_norm and has_dim(normalized_shape):
        return _whole_image_norm(input, normalized_shape, *args, **kwargs)
    if len(normalized_shape) > values.dim() - 1 - layout.lead - layout.flat:
        unsupported(f"{name_of(func)} over H or W")
    for parameter in (*args, *kwargs.values()):
        dense(parameter, name_of(func))
    return wrap_like(func(values, normalized_shape, *args, **kwargs), input)
