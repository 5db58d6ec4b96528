"""Convolution and transposed convolution."""

from typing import Any

import torch
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, cut, wrap
from torchragged._dim import has_dim, refuse_one_number, table
from torchragged._geometry import Geometry, check_equal
from torchragged._layout import NCHW
from torchragged._ops import conv
from torchragged._ops.activation import ACTIVATIONS
from torchragged._ops.reduce import global_avg_pool
from torchragged._overrides import autocast
from torchragged._overrides.support import Function, dense, nchw, override, pair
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
    return 1, before + after - dilation * (kernel - 1) - 1 + stride, stride


def fits_epilogue(residual: Any, input: RaggedBatch, weight: Tensor) -> bool:
    """Whether adding it needs neither broadcasting nor a wider dtype than the convolution's."""
    if not isinstance(residual, RaggedBatch) or residual._layout != NCHW:
        return False
    values = plain(residual)
    dtype = autocast.convolution_dtype(plain(input))
    return tuple(values.shape[1:]) == (weight.shape[0],) and values.dtype == dtype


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
    values, source = nchw(input, "conv2d"), input._geometry
    y, x = _axes(weight, stride, padding, dilation)
    target = source.affine("conv2d with this kernel", _output_rule(y), _output_rule(x))
    summand = None
    if residual is not None:
        summand = nchw(residual, "conv2d's residual")
        target.check_same(residual._geometry, "conv2d's residual")
    operands = autocast.for_convolution(values, weight, dense(bias, "conv2d"), summand)
    layer = source.sizes, target.sizes, target.pixels, y + x, groups
    tf32 = values.is_cuda and _cudnn_may_use_tf32()
    if pooled and not _needs_gradient(operands):
        return conv.conv2d_avg_pool(*operands, *layer, activation, tf32)
    if ACTIVATIONS[activation].needs_input and _needs_gradient(operands):
        # Backward needs the activation's input, and storing it is cheaper than convolving again.
        output = ACTIVATIONS[activation].function(conv.conv2d(*operands, *layer, 0, tf32))
    else:
        output = conv.conv2d(*operands, *layer, activation, tf32)
    return global_avg_pool(output, None, target.sizes) if pooled else wrap(output, target, NCHW)


def _needs_gradient(tensors: tuple[Tensor | None, ...]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


@override(torch.conv2d)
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
    return wrap(cut(plain(batch), source, target), target, NCHW)


@override(torch.conv_transpose2d)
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
    values = nchw(input, what)
    source = input._geometry
    axes, extra = _axes(weight, stride, padding, dilation), pair(output_padding)
    if has_dim(extra):  # From `output_size=skip.shape`: pad every image fully, then trim each.
        most = [max(axis[1], axis[2]) - 1 for axis in axes]
        full = conv_transpose2d(func, input, weight, bias, stride, padding, most, groups, dilation)
        return _trim(full, table(most, source.count, what) - table(extra, source.count, what), most)
    (y, rule_y), (x, rule_x) = _transposed(axes[0], extra[0]), _transposed(axes[1], extra[1])
    target = source.affine(what, rule_y, rule_x)
    operands = autocast.for_convolution(values, weight, dense(bias, what))
    tf32 = values.is_cuda and _cudnn_may_use_tf32()
    layer = target.sizes, source.sizes, target.pixels, y + x, groups
    return wrap(conv.conv2d_input_grad(*operands, *layer, tf32), target, NCHW)
