"""Convolution and transposed convolution, of signals, images and volumes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, contents, wrap
from torchragged._matching import broadcast
from torchragged._ops.activation import ACTIVATIONS
from torchragged._ops.conv import passes_for
from torchragged._ops.reduce import global_avg_pool
from torchragged._ops.registration import needs_gradient
from torchragged._overrides import autocast, own_kernels
from torchragged._overrides.arguments import dense, nchw, per_side, stacks
from torchragged._overrides.registry import Function, override
from torchragged._overrides.windows import dense_on_windows
from torchragged._packed import Packed, as_matrix, region
from torchragged._shape.dim import has_dim, refuse_one_number, table
from torchragged._shape.geometry import ANY, Geometry, window_rule
from torchragged._shape.shape import rule_of_settings, spatial_shape
from torchragged._shape.tables import check_equal
from torchragged._subclass import name_of, plain

Axis = tuple[int, int, int, int, int]  # Kernel, stride, dilation, padding before and after.
_ONE_ROW: Axis = (1, 1, 1, 0, 0)


@_dynamo.constant_while_tracing
def _cudnn_may_use_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def may_use_tf32(values: Tensor) -> bool:
    return values.dtype == torch.float32 and values.is_cuda and _cudnn_may_use_tf32()


def _axis(what: str, kernel: int, stride: int, dilation: int, padding: int | str) -> Axis:
    if stride < 1 or dilation < 1:
        raise RuntimeError(f"{what}: stride and dilation must be positive")
    if padding == "same":
        if stride != 1:
            raise RuntimeError(f"{what}: padding='same' needs a stride of 1")
        total = dilation * (kernel - 1)
        return kernel, stride, dilation, total // 2, total - total // 2
    if padding == "valid":
        padding = 0
    if isinstance(padding, str) or padding < 0:
        raise RuntimeError(f"{what}: padding must be 'same', 'valid' or >= 0, not {padding!r}")
    return kernel, stride, dilation, padding, padding


def _axes(what: str, sides: int, weight: Sequence[int], *settings: Any) -> list[Axis]:
    """From the weight's shape, and the stride, dilation and padding."""
    if len(weight) != 2 + sides:
        raise RuntimeError(f"{what}: weight must have {2 + sides} dimensions, not {len(weight)}")
    strides, dilations, paddings = [per_side(setting, sides) for setting in settings]
    if has_dim((*strides, *paddings, *dilations)):
        refuse_one_number("a convolution's stride, dilation or padding (F.pad takes one per image)")
    return [_axis(what, *own) for own in zip(weight[2:], strides, dilations, paddings)]


def _window(axes: list[Axis]) -> tuple[int, ...]:
    """As the ops take it. To them a signal is an image of one row, here and in the next two."""
    return sum(axes, _ONE_ROW if len(axes) == 1 else ())


def _sizes(geometry: Geometry) -> Tensor:
    return geometry.lines().sizes if len(geometry.ones) == 1 else geometry.sizes


def _filters(weight: Tensor) -> Tensor:
    return weight.unsqueeze(2) if weight.dim() == 3 else weight


def _output_rule(axis: Axis) -> tuple[int, int, int]:
    kernel, stride, dilation, before, after = axis
    return window_rule(kernel, stride, dilation, before + after)


@rule_of_settings
def _sliding(what: str, sides: int, weight: Sequence[int], *settings: Any) -> tuple[Any, ...]:
    """The window, and what `Geometry.affine` takes."""
    axes = _axes(what, sides, weight, *settings)
    return _window(axes), f"{what} with this kernel", tuple([_output_rule(axis) for axis in axes])


def convolved_geometry(
    source: Geometry, weight: Tensor, stride: Any, padding: Any, dilation: Any
) -> tuple[tuple[int, ...], Geometry]:
    """The window as the ops take it, and the output's geometry."""
    sides = len(source.ones)
    what = f"conv{sides}d"
    shape = dense(weight, what).shape
    window, cause, rules = _sliding(what, sides, shape, stride, dilation, padding)
    return window, source.affine(cause, *rules)


def fits_epilogue(residual: Any, input: RaggedBatch, weight: Tensor) -> bool:
    """Whether it has the convolution's channels and dtype, and a side for each of its sides."""
    usual = spatial_shape(1, weight.dim() - 2)
    if not isinstance(residual, RaggedBatch) or residual._shape.axes != usual.axes:
        return False
    values = plain(residual)
    dtype = autocast.convolution_dtype(plain(input))
    return tuple(values.shape[1:]) == (weight.shape[0],) and values.dtype == dtype


def _side_by_side(
    images: Packed, weight: Tensor, bias: Tensor | None, groups: int, what: str
) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """Where each item is several images, as in [N * C, 1, H, W], each is a group of channels."""
    values, weight, bias = images.values, _filters(weight), dense(bias, what)
    if values.dim() == 2:
        return values, weight, bias, groups
    many = values.shape[1]
    bias = None if bias is None else bias.repeat(many)
    return as_matrix(values), weight.repeat(many, *[1] * (weight.dim() - 1)), bias, groups * many


def _output(matrix: Tensor, images: Packed, target: Geometry) -> RaggedBatch:
    if images.values.dim() > 2:
        matrix = matrix.unflatten(1, (images.values.shape[1], -1))
    return wrap(matrix, target, images.shape.contiguous())


def _stretches(first: Geometry, second: Geometry) -> bool:
    """Whether a side is 1 in only one of them, so that their sum broadcasts."""
    return any((own == ANY) != (other == ANY) for own, other in zip(first.ones, second.ones))


def _epilogue_apart(output: Any, residual: Any, activation: int, pooled: bool, what: str) -> Tensor:
    first, second = broadcast([contents(output), contents(residual)], what)
    values = ACTIVATIONS[activation].function(first.values + second.values)
    if pooled:
        return global_avg_pool(values, None, first.geometry.lines().sizes)
    return wrap(values, first.geometry, first.shape.contiguous())


def convolve(
    sides: int,
    input: RaggedBatch,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    *,
    residual: Any = None,
    activation: int = 0,
    pooled: bool = False,
) -> Tensor:
    """With `pooled`, the mean of each image's output, as [N, C]."""
    what = f"conv{sides}d"
    images = stacks(input, what, sides)
    source = images.geometry
    window, target = convolved_geometry(source, weight, stride, padding, dilation)
    if residual is not None and _stretches(target, residual._geometry):
        output = convolve(sides, input, weight, bias, stride, padding, dilation, groups)
        return _epilogue_apart(output, residual, activation, pooled, f"{what}'s residual")
    values, weight, bias, groups = _side_by_side(images, weight, bias, groups, what)
    summand = None
    if residual is not None:
        summand = nchw(residual, f"{what}'s residual", sides).values
        target.check_same(residual._geometry, f"{what}'s residual")
    operands = autocast.for_convolution(values, weight, bias, summand)
    ops, layer = passes_for(window), (_sizes(source), _sizes(target), target.pixels, window, groups)
    tf32 = may_use_tf32(operands[0])
    if pooled and not needs_gradient(*operands):
        return ops.avg_pool(*operands, *layer, activation, tf32)
    if ACTIVATIONS[activation].needs_input and needs_gradient(*operands):
        # Backward needs the activation's input, and storing it is cheaper than convolving again.
        output = ACTIVATIONS[activation].function(ops.forward(*operands, *layer, 0, tf32))
    else:
        output = ops.forward(*operands, *layer, activation, tf32)
    if pooled:
        return global_avg_pool(output, None, target.lines().sizes)
    return _output(output, images, target)


def _sides_of(func: Function) -> int:
    return int(name_of(func)[-2])


@override(torch.conv1d, torch.conv2d, torch.conv3d)
@dense_on_windows
def conv(
    func: Function,
    input: Any,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if own_kernels.has_images_as_groups(input, groups):
        what = name_of(func)
        axes = _axes(what, _sides_of(func), dense(weight, what).shape, stride, dilation, padding)
        return own_kernels.convolve_each(input, weight, dense(bias, what), axes, groups)
    return convolve(_sides_of(func), input, weight, bias, stride, padding, dilation, groups)


def _transposed(what: str, axis: Axis, extra: int) -> tuple[Axis, tuple[int, int, int]]:
    """The convolution whose input gradient this is, and the rule for that input's side."""
    kernel, stride, dilation, before, after = axis
    if not 0 <= extra < max(stride, dilation):
        raise RuntimeError(f"{what}: output_padding must be below stride or dilation")
    growth = dilation * (kernel - 1) + 1 - stride - before - after + extra
    return (kernel, stride, dilation, before, after - extra), (stride, growth, 1)


def _trim(what: str, batch: RaggedBatch, amounts: Tensor, most: list[int]) -> Tensor:
    source = batch._geometry
    allowed = amounts.clamp(min=0).minimum(table(most, source.count, what))
    check_equal(amounts, allowed, f"{what} needs output_padding below stride or dilation")
    target = Geometry.of(source.sizes - amounts, what)
    packed = Packed(plain(batch), source, batch._shape)
    return wrap(*region(packed, torch.zeros_like(amounts), target, [1] * len(most)).unlinked())


@override(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
@dense_on_windows
def conv_transpose(
    func: Function,
    input: Any,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    what, sides = name_of(func), _sides_of(func)
    images = stacks(input, what, sides)
    source, extra = images.geometry, per_side(output_padding, sides)
    axes = _axes(what, sides, dense(weight, what).shape, stride, dilation, padding)
    if has_dim(extra):  # From `output_size=skip.shape`: pad every image fully, then trim each.
        most = [max(axis[1], axis[2]) - 1 for axis in axes]
        full = conv_transpose(func, input, weight, bias, stride, padding, most, groups, dilation)
        surplus = table(most, source.count, what) - table(extra, source.count, what)
        return _trim(what, full, surplus, most)
    turned = [_transposed(what, *own) for own in zip(axes, extra)]
    target = source.affine(what, *[rule for _, rule in turned])
    window = _window([axis for axis, _ in turned])
    values, weight, bias, groups = _side_by_side(images, weight, bias, groups, what)
    operands = autocast.for_convolution(values, weight, bias)
    tf32 = may_use_tf32(operands[0])
    layer = _sizes(target), _sizes(source), target.pixels, window, groups
    return _output(passes_for(window).input_grad(*operands, *layer, tf32), images, target)
