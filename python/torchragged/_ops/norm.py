"""Normalization over each image's pixels and each group of channels, with a fused activation."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat
from torchragged._ops import reduce
from torchragged._ops.activation import ACTIVATIONS
from torchragged._ops.registration import (
    Gradients,
    Saved,
    needs_gradient,
    refuse_forward_mode,
    register,
)


def _segments(sizes: Tensor | None) -> int:
    return 1 if sizes is None else sizes.shape[0]


def _fake_forward(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    _weight, _bias, sizes, groups, *_ = rest
    mean = x.new_empty(_segments(sizes), groups, dtype=torch.float64)
    return x.new_empty(x.shape), mean, torch.empty_like(mean)


def _fake_backward(grad: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    _mean, _variance, needs_input_grad, x, _weight, _bias, sizes, *_ = rest
    shares = x.new_empty(_segments(sizes), x.shape[1], dtype=reduce.wide_type(x.dtype))
    input_grad = x.new_empty(x.shape[0] if needs_input_grad else 0, x.shape[1])
    return input_grad, shares, torch.empty_like(shares)


def _save(ctx: Any, inputs: Saved, output: Saved) -> None:
    ctx.settings = inputs[4:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], *inputs[:4])


def _composite(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    sizes: Tensor | None,
    groups: int,
    eps: float,
    activation: int,
) -> Tensor:
    """`normalize` out of ops that have derivatives of any order."""
    if sizes is None:
        variance, mean = torch.var_mean(x.double(), 0, correction=0, keepdim=True)
    else:
        mean, variance = reduce.image_moments(x, sizes)
    mean, variance = mean.unflatten(1, (groups, -1)), variance.unflatten(1, (groups, -1))
    center = mean.mean(2, keepdim=True).expand_as(mean)
    variance = (variance + (mean - center).square()).mean(2, keepdim=True).expand_as(mean)
    center, scale = center.flatten(1), (variance + eps).rsqrt().flatten(1)
    scale = scale if weight is None else scale * weight
    shift = torch.zeros_like(scale) if bias is None else bias.expand_as(scale)
    if sizes is None:
        linear = (x - center) * scale + shift
    else:
        linear = reduce.centered_affine(x, center, scale, shift, sizes)
    return ACTIVATIONS[activation].function(linear).to(x.dtype)


def _differentiable_gradients(grad: Tensor, operands: Any, needs: Any, *settings: Any) -> Gradients:
    # Aliases keep the gradients apart when one operand was computed from another.
    x, weight, bias = operands = [t if t is None else t.view_as(t) for t in operands]
    output = _composite(x, weight, bias, *settings)
    wanted = [operand for operand, needed in zip(operands, needs) if needed]
    found = iter(torch.autograd.grad(output, wanted, grad, create_graph=True))
    return tuple(next(found) if needed else None for needed in needs)


def _backward(ctx: Any, saved: Saved, grad: Tensor | None, *_: None) -> Gradients:
    if grad is None:
        return ()
    mean, variance, *operands, sizes = saved
    needs = ctx.needs_input_grad[:3]
    if torch.is_grad_enabled():
        return _differentiable_gradients(grad, operands, needs, sizes, *ctx.settings)
    x_grad, *shares = _first_order(grad, mean, variance, needs[0], *operands, sizes, *ctx.settings)
    totals = [
        (share.squeeze(0) if sizes is None else share.sum(0)) if needed else None
        for share, needed in zip(shares, needs[1:])
    ]
    return x_grad if needs[0] else None, *totals


# (x, weight, bias, sizes, groups, eps, activation) -> output, mean, biased variance. Weight and
# bias are wide or None; statistics are float64 [N, groups]. Without sizes, all rows are one image.
normalize = register("normalize", _fake_forward, _save, _backward)
_first_order = register("normalize_backward", _fake_backward)
torch.library.register_fake("torchragged::update_running_stats", lambda *_: None)


def update_running_stats(
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    var: Tensor,
    pixels: int,
    momentum: float,
) -> None:
    """Blends in, in place, the [1, C] statistics that `normalize` took over `pixels` rows."""
    torch.ops.torchragged.update_running_stats.default(
        running_mean, running_var, mean, var, pixels, momentum
    )


def _fake_batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(2, x.shape[1], dtype=torch.float64)


def _fake_batch_norm_backward(grad: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    _moments, needs_input_grad, x, *_ = rest
    total = x.new_empty(x.shape[1], dtype=reduce.wide_type(x.dtype))
    input_grad = x.new_empty(x.shape[0] if needs_input_grad else 0, x.shape[1])
    return input_grad, total, torch.empty_like(total)


_batch_norm = torch.ops.torchragged.batch_norm.default
_batch_gradients = torch.ops.torchragged.batch_norm_backward.default
torch.library.register_fake(_batch_norm, _fake_batch_norm)
torch.library.register_fake(_batch_gradients, _fake_batch_norm_backward)


class BatchNorm(torch.autograd.Function):
    """torch registers no gradient for an op that writes to an argument, so graphs cannot use it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, settings: Saved) -> Tensor:
        with _compat.below_autograd():
            output, moments = _batch_norm(x, weight, bias, *settings)
        ctx.takes_packed_gradients, ctx.eps = True, settings[0]
        ctx.save_for_backward(moments, x, weight, bias)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (moments, x, weight, bias), needs = ctx.saved_tensors, ctx.needs_input_grad
        with _compat.as_packed():
            if torch.is_grad_enabled():
                layer = None, x.shape[1], ctx.eps, 0
                return *_differentiable_gradients(grad, (x, weight, bias), needs[:3], *layer), None
            if _compat.in_forward_ad():
                refuse_forward_mode("batch_norm_backward")
            with _compat.below_autograd():
                found = _batch_gradients(grad, moments, needs[0], x, weight, ctx.eps)
        return (
            found[0] if needs[0] else None,
            found[1] if needs[1] else None,
            found[2] if needs[2] else None,
            None,
        )


def train_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    running_mean: Any,
    running_var: Any,
    momentum: float,
) -> Tensor:
    """Normalizes over all rows, and blends their statistics into the running ones, if any."""
    if is_dynamo_compiling():
        result, mean, variance = normalize(x, weight, bias, None, x.shape[1], eps, 0)
        if running_mean is not None:
            update_running_stats(running_mean, running_var, mean, variance, x.shape[0], momentum)
        return result
    if _compat.in_forward_ad():
        refuse_forward_mode("batch_norm")
    if needs_gradient(x, weight, bias):
        return BatchNorm.apply(x, weight, bias, (eps, running_mean, running_var, momentum))
    with _compat.below_autograd():
        return _batch_norm(x, weight, bias, eps, running_mean, running_var, momentum)[0]
