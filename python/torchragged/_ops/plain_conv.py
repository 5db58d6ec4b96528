"""`conv2d` without an epilogue in eager mode, with the least that autograd must be told.

The host's time grows with each argument and saved tensor, and most of a network is this one layer.
"""

from typing import Any

import torch
from torch import Tensor

from torchragged import _compat
from torchragged._ops import conv
from torchragged._ops.registration import Gradients, needs_gradient

# The input's sizes, the output's sizes and pixels, the window, the groups, and whether TF32 may do.
Layer = tuple[Tensor, Tensor, int, tuple[int, ...], int, bool]

_ops = torch.ops.torchragged
_forward = _ops.conv2d.default
_GRADIENTS = _ops.conv2d_input_grad.default, _ops.conv2d_weight_grad.default


class PlainConv2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, layer: Layer) -> Tensor:
        ctx.takes_packed_gradients, ctx.layer = True, layer
        ctx.save_for_backward(input, weight)
        with _compat.below_autograd():
            return _forward(input, weight, bias, None, *layer[:5], 0, layer[5])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        input, weight = ctx.saved_tensors  # Outside the guard, as it may rerun a checkpoint.
        with _compat.as_packed():
            if torch.is_grad_enabled() or _compat.in_forward_ad():
                ops = conv.conv2d_input_grad, conv.conv2d_weight_grad
                return _gradients(ctx, grad.contiguous(), input, weight, ops)
            with _compat.below_autograd():
                return _gradients(ctx, grad.contiguous(), input, weight, _GRADIENTS)


def _gradients(ctx: Any, grad: Tensor, input: Tensor, weight: Tensor, ops: Any) -> Gradients:
    sizes, out_sizes, _, window, groups, tf32 = ctx.layer
    needs, input_grad, weight_grad = ctx.needs_input_grad, None, None
    if needs[0]:
        pixels = input.shape[0]
        input_grad = ops[0](grad, weight, None, sizes, out_sizes, pixels, window, groups, tf32)
    if needs[1]:
        channels_last = not weight.is_contiguous()
        weight_grad = ops[1](input, grad, sizes, out_sizes, window, groups, channels_last, tf32)
    return input_grad, weight_grad, grad.sum(0) if needs[2] else None, None


def plain_conv2d(input: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer) -> Tensor:
    if needs_gradient(input, weight, bias) and not _compat.in_forward_ad():
        return PlainConv2d.apply(input, weight, bias, layer)
    return conv.conv2d(input, weight, bias, None, *layer[:5], 0, layer[5])
