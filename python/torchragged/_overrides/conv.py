"""Convolution and transposed convolution."""

from typing import Any

import torch
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, wrap
from torchragged._ops import conv
from torchragged._ops.activation import ACTIVATIONS
from torchragged._ops.reduce import global_avg_pool
from torchragged._overrides import autocast
from torchragged._overrides.arguments import dense, nchw, pair, stacks
from torchragged._overrides.registry import Function, override
from torchragged._overrides.windows import dense_on_windows
from torchragged._packed import Packed, as_matrix, region
from torchragged._shape.dim import has_dim, refuse_one_number, table
from torchragged._shape.geometry import Geometry, window_rule
from torchragged._shape.shape import IMAGES
from torchragged._shape.tables import check_equal
from torchragged._subclass import plain

Axis = tuple[int, int, int, int, int]  # Kernel, stride, dilation, padding before and after.


@_dynamo.constant_while_tracing
def _cudnn_may_use_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _axis(kernel: int, stride: int, dilation: int, padding: int | str) -> Axis:
    if stride < 1 or dilation < 1:
        raise RuntimeError("conv2d: stride and dilation must be positive")
    if padding == "same":
        if stride != 1:
            raise RuntimeError("conv2d: padding='same' needs a stride of 1")
        total = dilation * (kernel - 1)
        return kernel, stride, dilation, total // 2, total - total // 2
    if padding == "valid":
        padding = 0
    if isinstance(padding, str) or padding < 0:
        raise RuntimeError(f"conv2d: padding must be 'same', 'valid' or >= 0, not {padding!r}")
    return kernel, stride, dilation, padding, padding


def _axes(weight: Tensor, stride: Any, padding: Any, dilation: Any) -> tuple[Axis, Axis]:
    if dense(weight, "conv2d").dim() != 4:
        raise RuntimeError(f"conv2d: weight must have 4 dimensions, not {weight.dim()}")
    strides, paddings, dilations = pair(stride), pair(padding), pair(dilation)
    if has_dim((*strides, *paddings, *dilations)):
        refuse_one_number("a convolution's stride, dilation or padding (F.pad takes one per image)")
    return (
        _axis(weight.shape[2], strides[0], dilations[0], paddings[0]),
        _axis(weight.shape[3], strides[1], dilations[1], paddings[1]),
    )


def _output_rule(axis: Axis) -> tuple[int, int, int]:
    kernel, stride, dilation, before, after = axis
    return window_rule(kernel, stride, dilation, before + after)


def fits_epilogue(residual: Any, input: RaggedBatch, weight: Tensor) -> bool:
    """Whether adding it needs neither broadcasting nor a wider dtype than the convolution's."""
    if not isinstance(residual, RaggedBatch) or residual._shape.axes != IMAGES.axes:
        return False
    values = plain(residual)
    dtype = autocast.convolution_dtype(plain(input))
    return tuple(values.shape[1:]) == (weight.shape[0],) and values.dtype == dtype


def _side_by_side(
    images: Packed, weight: Tensor, bias: Tensor | None, groups: int
) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """Where each item is several images, as in [N * C, 1, H, W], each is a group of channels."""
    values, bias = images.values, dense(bias, "conv2d")
    if values.dim() == 2:
        return values, weight, bias, groups
    many = values.shape[1]
    bias = None if bias is None else bias.repeat(many)
    return as_matrix(values), weight.repeat(many, 1, 1, 1), bias, groups * many


def _output(matrix: Tensor, images: Packed, target: Geometry) -> RaggedBatch:
    if images.values.dim() > 2:
        matrix = matrix.unflatten(1, (images.values.shape[1], -1))
    return wrap(matrix, target, images.shape.contiguous())


def convolve(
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
    images = stacks(input, "conv2d")
    source, (y, x) = images.geometry, _axes(weight, stride, padding, dilation)
    values, weight, bias, groups = _side_by_side(images, weight, bias, groups)
    target = source.affine("conv2d with this kernel", _output_rule(y), _output_rule(x))
    summand = None
    if residual is not None:
        summand = nchw(residual, "conv2d's residual").values
        target.check_same(residual._geometry, "conv2d's residual")
    operands = autocast.for_convolution(values, weight, bias, summand)
    layer = source.sizes, target.sizes, target.pixels, y + x, groups
    tf32 = values.is_cuda and _cudnn_may_use_tf32()
    if pooled and not _needs_gradient(operands):
        return conv.conv2d_avg_pool(*operands, *layer, activation, tf32)
    if ACTIVATIONS[activation].needs_input and _needs_gradient(operands):
        # Backward needs the activation's input, and storing it is cheaper than convolving again.
        output = ACTIVATIONS[activation].function(conv.conv2d(*operands, *layer, 0, tf32))
    else:
        output = conv.conv2d(*operands, *layer, activation, tf32)
    return (
        global_avg_pool(output, None, target.sizes) if pooled else _output(output, images, target)
    )


def _needs_gradient(tensors: tuple[Tensor | None, ...]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


@override(torch.conv2d)
@dense_on_windows
def conv2d(
    func: Function,
    input: Any,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    return convolve(input, weight, bias, stride, padding, dilation, groups)


def _transposed(axis: Axis, extra: int) -> tuple[Axis, tuple[int, int, int]]:
    """The convolution whose input gradient this is, and the rule for that input's side."""
    kernel, stride, dilation, before, after = axis
    if not 0 <= extra < max(stride, dilation):
        raise RuntimeError("conv_transpose2d: output_padding must be below stride or dilation")
    growth = dilation * (kernel - 1) + 1 - stride - before - after + extra
    return (kernel, stride, dilation, before, after - extra), (stride, growth, 1)


def _trim(batch: RaggedBatch, amounts: Tensor, most: list[int]) -> Tensor:
    what, source = "conv_transpose2d", batch._geometry
    allowed = amounts.clamp(min=0).minimum(table(most, source.count, what))
    check_equal(amounts, allowed, f"{what} needs output_padding below stride or dilation")
    target = Geometry.of(source.sizes - amounts, what)
    packed = Packed(plain(batch), source, batch._shape)
    return wrap(*region(packed, torch.zeros_like(amounts), target, (1, 1)).unlinked())


@override(torch.conv_transpose2d)
@dense_on_windows
def conv_transpose2d(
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
    what = "conv_transpose2d"
    images = stacks(input, what)
    source = images.geometry
    axes, extra = _axes(weight, stride, padding, dilation), pair(output_padding)
    if has_dim(extra):  # From `output_size=skip.shape`: pad every image fully, then trim each.
        most = [max(axis[1], axis[2]) - 1 for axis in axes]
        full = conv_transpose2d(func, input, weight, bias, stride, padding, most, groups, dilation)
        return _trim(full, table(most, source.count, what) - table(extra, source.count, what), most)
    (y, rule_y), (x, rule_x) = _transposed(axes[0], extra[0]), _transposed(axes[1], extra[1])
    target = source.affine(what, rule_y, rule_x)
    values, weight, bias, groups = _side_by_side(images, weight, bias, groups)
    operands = autocast.for_convolution(values, weight, bias)
    tf32 = values.is_cuda and _cudnn_may_use_tf32()
    layer = target.sizes, source.sizes, target.pixels, y + x, groups
    return _output(conv.conv2d_input_grad(*operands, *layer, tf32), images, target)
