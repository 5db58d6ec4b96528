"""The three convolution passes. Each one's derivatives are the other two, to any order.

`window` is kernel size, stride, dilation, padding before and padding after, for (z,) y and x.
`sizes` always belongs to the convolution's input and `out_sizes` to its output.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchragged._ops import flops
from torchragged._ops.activation import ACTIVATIONS
from torchragged._ops.registration import Gradients, Saved, register


class Passes(NamedTuple):
    forward: Callable[..., Tensor]
    input_grad: Callable[..., Tensor]
    weight_grad: Callable[..., Tensor]
    # For inference only: the gradient would need the feature map that it exists to avoid.
    avg_pool: Callable[..., Tensor]


def passes_for(window: Any) -> Passes:
    return _IMAGES if len(window) == 10 else _VOLUMES


def _input_grad(ctx: Any, grad: Tensor, weight: Tensor, sizes: Saved, pixels: int) -> Tensor:
    op = passes_for(ctx.window).input_grad
    return op(grad, weight, None, *sizes, pixels, ctx.window, ctx.groups, ctx.tf32)


def _weight_grad(ctx: Any, input: Tensor, grad: Tensor, sizes: Saved, weight: Tensor) -> Tensor:
    op, channels_last = passes_for(ctx.window).weight_grad, not weight.is_contiguous()
    return op(input, grad, *sizes, ctx.window, ctx.groups, channels_last, ctx.tf32)


def _linear(ctx: Any, operands: Saved, sizes: Saved, pixels: int) -> Tensor:
    op = passes_for(ctx.window).forward
    return op(*operands, *sizes, pixels, ctx.window, ctx.groups, 0, ctx.tf32)


def _fake_forward(input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    _bias, _residual, _sizes, _out_sizes, out_pixels, *_ = rest
    return input.new_empty(out_pixels, weight.shape[0])


def _save_forward(ctx: Any, inputs: Saved, output: Tensor) -> None:
    input, weight, bias, residual, sizes, out_sizes, _, ctx.window, ctx.groups, code, ctx.tf32 = (
        inputs
    )
    ctx.activation = code
    if ACTIVATIONS[code].needs_input:
        ctx.save_for_backward(input, weight, sizes, out_sizes, bias, residual)
    else:
        ctx.save_for_backward(input, weight, sizes, out_sizes, output if code else None)


def _forward_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    input, weight, sizes, extra = saved[0], saved[1], saved[2:4], saved[4:]
    activation = ACTIVATIONS[ctx.activation]
    if activation.needs_input:
        extra = (_linear(ctx, (input, weight, *extra), sizes, grad.shape[0]),)
    grad = activation.backward(grad, extra[0]).contiguous()
    needs = ctx.needs_input_grad
    return (
        _input_grad(ctx, grad, weight, sizes, input.shape[0]) if needs[0] else None,
        _weight_grad(ctx, input, grad, sizes, weight) if needs[1] else None,
        grad.sum(0) if needs[2] else None,
        grad if needs[3] else None,
    )


def _fake_input_grad(output_grad: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    _bias, _sizes, _out_sizes, pixels, _window, groups, _ = rest
    return output_grad.new_empty(pixels, weight.shape[1] * groups)


def _save_input_grad(ctx: Any, inputs: Saved, output: Tensor) -> None:
    output_grad, weight, _, sizes, out_sizes, _, ctx.window, ctx.groups, ctx.tf32 = inputs
    ctx.save_for_backward(output_grad, weight, sizes, out_sizes)


def _input_grad_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    output_grad, weight, sizes = saved[0], saved[1], saved[2:]
    grad = grad.contiguous()
    needs = ctx.needs_input_grad
    return (
        _linear(ctx, (grad, weight, None, None), sizes, output_grad.shape[0]) if needs[0] else None,
        _weight_grad(ctx, grad, output_grad, sizes, weight) if needs[1] else None,
        grad.sum(0) if needs[2] else None,
    )


def _fake_weight_grad(input: Tensor, output_grad: Tensor, *rest: Any) -> Tensor:
    _sizes, _out_sizes, window, groups, channels_last, _ = rest
    shape = output_grad.shape[1], input.shape[1] // groups, *window[::5]
    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    layout = last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=layout)


def _save_weight_grad(ctx: Any, inputs: Saved, output: Tensor) -> None:
    input, output_grad, sizes, out_sizes, ctx.window, ctx.groups, _, ctx.tf32 = inputs
    ctx.save_for_backward(input, output_grad, sizes, out_sizes)


def _weight_grad_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    input, output_grad, sizes = saved[0], saved[1], saved[2:]
    needs = ctx.needs_input_grad
    return (
        _input_grad(ctx, output_grad, grad, sizes, input.shape[0]) if needs[0] else None,
        _linear(ctx, (input, grad, None, None), sizes, output_grad.shape[0]) if needs[1] else None,
    )


def _fake_avg_pool(input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    _bias, _residual, sizes, *_ = rest
    return input.new_empty(sizes.shape[0], weight.shape[0])


def _register(name: str) -> Passes:
    return Passes(
        register(name, _fake_forward, _save_forward, _forward_backward),
        register(f"{name}_input_grad", _fake_input_grad, _save_input_grad, _input_grad_backward),
        register(
            f"{name}_weight_grad", _fake_weight_grad, _save_weight_grad, _weight_grad_backward
        ),
        register(f"{name}_avg_pool", _fake_avg_pool),
    )


_IMAGES, _VOLUMES = _register("conv2d"), _register("conv3d")
conv2d, conv2d_input_grad, conv2d_weight_grad, conv2d_avg_pool = _IMAGES
flops.register_formulas()
