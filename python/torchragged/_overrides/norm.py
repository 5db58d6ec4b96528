"""Batch, instance, group and layer normalization."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, contents, result_of, wrap
from torchragged._exact import is_exact_mode_enabled
from torchragged._matching import expand_rows
from torchragged._ops import cpu_only
from torchragged._ops.cpu_only import MIN_ELEMENTS
from torchragged._ops.norm import normalize, train_batch_norm
from torchragged._ops.reduce import image_affine, wide_type
from torchragged._ops.registration import needs_gradient
from torchragged._overrides import autocast, image_reductions
from torchragged._overrides.arguments import (
    along_channel,
    batch_of,
    convert,
    dense,
    features,
    refuse,
    within_items,
)
from torchragged._overrides.pointwise import pointwise
from torchragged._overrides.registry import Function, override
from torchragged._packed import Packed, arranged, as_matrix, with_channels_of
from torchragged._shape.arrangement import KEEP, ROWS, for_reducing, requesting
from torchragged._shape.dim import column_of, has_dim
from torchragged._shape.geometry import Geometry
from torchragged._shape.shape import IMAGES, VOLUMES, sides_in, sides_outside
from torchragged._shape.tables import require, upload
from torchragged._subclass import name_of, unsupported


def _normalize(
    values: Tensor, weight: Any, bias: Any, sizes: Any, groups: int, eps: float, activation: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    wide = wide_type(values.dtype)
    weight, bias = convert(dense(weight, "a norm"), wide), convert(dense(bias, "a norm"), wide)
    return normalize(values, weight, bias, sizes, groups, eps, activation)


def _check_running(running_mean: Any, running_var: Any, values: Tensor) -> None:
    if running_mean is None and running_var is None:
        return
    channels = (values.shape[1],)
    for statistic in (running_mean, running_var):
        if not isinstance(statistic, Tensor) or statistic.shape != channels:
            raise RuntimeError("a running mean and variance each need one element per channel")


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
    packed, axis = along_channel(contents(batch_of(input, "batch_norm")), 1, "batch_norm")
    place, values = packed.shape.packed_axis(axis), packed.values
    if values.dim() > 2:  # The other channel axes count as pixels.
        spread = values.movedim(place, -1)
        values = spread.flatten(0, -2)
    if training and packed.shape.batch_axis() is None and packed.geometry.count > 1:
        refuse("batch_norm in training without a batch axis", packed)
    layer = running_mean, running_var, weight, bias
    result = batch_norm_of_rows(values, *layer, training, momentum, eps)
    if packed.values.dim() > 2:
        result = result.view(spread.shape).movedim(-1, place).contiguous()
    return wrap(*packed.like(result))


def batch_norm_of_rows(
    values: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if RaggedBatch in [type(running_mean), type(running_var), type(weight), type(bias)]:
        unsupported("batch_norm with a batch in this position")
    if training:
        return _train_batch_norm(values, running_mean, running_var, weight, bias, momentum, eps)
    # The kernels round differently, so in exact mode a batch's size must not decide.
    if not is_dynamo_compiling() and (values.numel() >= MIN_ELEMENTS or is_exact_mode_enabled()):
        statistics = [running_mean, running_var, weight, bias]
        if _suits_columns(values, statistics):
            if not needs_gradient(values, weight, bias):
                return cpu_only.evaluate_batch_norm(values, *statistics, eps)
            if cpu_only.is_narrow(values) and values.shape[1] % 16:  # There torch's is slow.
                return _scale_and_shift(values, statistics, eps)
    return F.batch_norm(values, running_mean, running_var, weight, bias, False, momentum, eps)


def _suits_columns(values: Tensor, statistics: list[Any]) -> bool:
    """What torch's kernel would refuse, it still gets."""
    like = values.shape[1:], torch.float32, True
    if values.dtype != torch.float32 or not cpu_only.is_eager_on_cpu(values) or not values.numel():
        return False
    for tensor in statistics:
        if tensor is not None and (tensor.shape, tensor.dtype, tensor.is_cpu) != like:
            return False
    return all(t is not None and not t.requires_grad for t in statistics[:2])


def _scale_and_shift(values: Tensor, statistics: list[Any], eps: float) -> Tensor:
    mean, variance, weight, bias = statistics
    whole = torch.tensor([[1, values.shape[0]]], device="cpu")
    scale = (variance + eps).rsqrt() if weight is None else weight * (variance + eps).rsqrt()
    shift = -mean * scale if bias is None else bias - mean * scale
    return image_affine(values, scale[None], shift[None], whole)


def _train_batch_norm(
    values: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    momentum: float,
    eps: float,
) -> Tensor:
    pixels = values.shape[0]
    _dynamo.assume(pixels > 1)
    if pixels <= 1:
        raise ValueError("batch_norm: expected more than 1 value per channel when training")
    wide = wide_type(values.dtype)
    weight, bias = convert(weight, wide), convert(bias, wide)
    _check_running(running_mean, running_var, values)
    # torch's kernel for [P, C] loses precision on the CPU, from about a million pixels.
    return train_batch_norm(values, weight, bias, eps, running_mean, running_var, momentum)


@override(torch.batch_norm_stats)
def sync_batch_norm(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    raise NotImplementedError(
        "SyncBatchNorm cannot train on a RaggedBatch across processes. Use BatchNorm2d, which "
        "spans each process's real pixels, or GroupNorm"
    )


def _samples(input: Any, what: str) -> tuple[Packed, Geometry]:
    """[S, C, ...] with [P, C] values, and an image for each of its S samples."""
    packed = contents(batch_of(input, what))
    if packed.shape.axes in (IMAGES.axes, VOLUMES.axes):
        return packed, packed.geometry.lines()
    packed = along_channel(packed, 1, what)[0]
    for axis in range(2, packed.shape.rank):
        packed = within_items(packed, axis, what)
    packed = arranged(packed, requesting(packed.shape, KEEP, (1,), ROWS))
    return packed, packed.geometry.lines(len(sides_in(packed.shape.axes[0])))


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
    if not use_input_stats:
        return batch_norm(F.batch_norm, input, running_mean, running_var, weight, bias, eps=eps)
    packed, geometry = _samples(input, "instance_norm")
    values = packed.values
    result, mean, variance = _normalize(values, weight, bias, geometry.sizes, values.shape[1], eps)
    _check_running(running_mean, running_var, values)
    if running_mean is not None:
        areas = geometry.areas().double().unsqueeze(1)
        unbiased = variance * upload(areas / (areas - 1).clamp(min=1), values.device)
        running_mean.lerp_(mean.mean(0).to(running_mean.dtype), momentum)
        running_var.lerp_(unbiased.mean(0).to(running_var.dtype), momentum)
    return wrap(*packed.like(result))


def normalize_groups(
    input: RaggedBatch, groups: int, weight: Any, bias: Any, eps: float, activation: int = 0
) -> Tensor:
    packed, geometry = _samples(input, "group_norm")
    values = autocast.for_op("group_norm", packed.values)
    result = _normalize(values, weight, bias, geometry.sizes, groups, eps, activation)[0]
    return wrap(*packed.like(result))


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


@override(F.local_response_norm)
def local_response_norm(func: Function, input: Any, *args: Any, **kwargs: Any) -> Tensor:
    what = "local_response_norm"
    packed, axis = along_channel(contents(batch_of(input, what)), 1, what)
    place = packed.shape.packed_axis(axis)
    spread = packed.values.movedim(place, -1)
    result = func(spread.flatten(0, -2).unsqueeze(2), *args, **kwargs)
    return wrap(*packed.like(result.view(spread.shape).movedim(-1, place).contiguous()))


def _root_mean_square_norm(packed: Packed, lines: Geometry, axes: list[int], eps: Any) -> Tensor:
    wide = convert(packed.values, wide_type(packed.values.dtype))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = (image_reductions.mean(wide.square(), lines, axes, None) + eps).rsqrt()
    return convert(wide * expand_rows(scale, lines), packed.values.dtype)


def _norm_over_sides(what: str, packed: Packed, shape: Any, given: dict[str, Any]) -> Tensor:
    """The weight and the bias have the sizes of `shape`, so they are batches too."""
    axes = tuple(range(packed.shape.axis(-len(shape)), packed.shape.rank))
    for axis, size in zip(axes, shape):
        packed = within_items(packed, axis, what)
        own, asked = packed.lengths(axis), column_of(size, packed.geometry.count, what)
        message = f"{what}: the sizes of {{image}} do not match in dimension {axis}: {{}} and {{}}"
        require(own == asked, message, own, asked)
    packed = arranged(packed, for_reducing(packed.shape, axes))
    lines = packed.geometry.lines(sides_outside(packed.shape, axes))
    channels = packed.shape.packed_axes(axes)
    values = autocast.for_op("layer_norm", packed.values)
    if what == "rms_norm":
        result = _root_mean_square_norm(packed.like(values), lines, channels, given.get("eps"))
    else:
        groups, eps = values.shape[1 : values.dim() - len(channels)].numel(), given.get("eps", 1e-5)
        result = _normalize(as_matrix(values), None, None, lines.sizes, groups, eps)[0]
    output: Tensor = wrap(*packed.like(with_channels_of(result, values)))
    for name, apply in (("weight", torch.mul), ("bias", torch.add)):
        if given.get(name) is not None:
            output = pointwise(apply, output, given[name])
    return output


@override(F.layer_norm, F.rms_norm, torch.layer_norm, torch.rms_norm)
def layer_norm(
    func: Function, input: Any, normalized_shape: Any, *args: Any, **kwargs: Any
) -> Tensor:
    what, packed = name_of(func), contents(batch_of(input, name_of(func)))
    if has_dim(normalized_shape):
        names = ("weight", "eps") if what == "rms_norm" else ("weight", "bias", "eps")
        return _norm_over_sides(
            what, packed, normalized_shape, {**dict(zip(names, args)), **kwargs}
        )
    for dim, length in enumerate(normalized_shape, -len(normalized_shape)):
        packed = features(packed, dim, length, what)
    for parameter in (*args, *kwargs.values()):
        dense(parameter, what)
    result = func(packed.values, normalized_shape, *args, **kwargs)
    return result_of(Packed(result, packed.geometry, packed.shape.contiguous()))
