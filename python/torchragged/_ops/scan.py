"""Scans down the rows of a `[P, C]` tensor, which start again at each segment.

`lengths` is an int64 CPU tensor of the segments' row counts, which add up to P and may be 0.
"""

from typing import Any

import torch
from torch import Tensor

from torchragged._ops.copy import strided_copy
from torchragged._ops.registration import Gradients, Saved, register


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _fake_indices(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.int64)


def _save_lengths(ctx: Any, inputs: Saved, output: Tensor) -> None:
    _, ctx.lengths, ctx.reversed = inputs


def _save_values(ctx: Any, inputs: Saved, output: Tensor) -> None:
    x, ctx.lengths, *options = inputs
    ctx.reversed = any(options)
    ctx.save_for_backward(x, output)


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors]


def _cumsum_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    return (_cumsum(grad, ctx.lengths, not ctx.reversed),)


def _shifted(x: Tensor, lengths: Tensor, rows: int) -> Tensor:
    """Moves each segment down by `rows`, or up if that is negative. Zeros come in."""
    channels, starts = x.shape[1], lengths.cumsum(0) - lengths
    plan = lengths.new_ones(len(lengths), 3, 2)
    plan[:, 0, 1] = (lengths - abs(rows)).clamp(min=0) * channels
    plan[:, 1, 0] = (starts + max(-rows, 0)) * channels
    plan[:, 2, 0] = (starts + max(rows, 0)) * channels
    return strided_copy([x], [plan], x.numel()).view(x.shape)


def _smooth_cumprod_gradient(x: Tensor, y: Tensor, grad: Tensor, lengths: Tensor) -> Tensor:
    """Only multiplies and adds, so that its own derivatives hold at zeros too.

    It solves `after[i] = grad[i] + x[i + 1] * after[i + 1]` by doubling the rows that it spans.
    """
    after, link = grad, _shifted(x, lengths, -1)
    span, longest = 1, int(lengths.max()) if len(lengths) else 0
    while span < longest:
        after = after + link * _shifted(after, lengths, -span)
        link = link * _shifted(link, lengths, -span)
        span *= 2
    first_rows = 1 - _shifted(torch.ones_like(y), lengths, 1)
    return (_shifted(y, lengths, 1) + first_rows) * after


def _cumprod_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    x, y, wide = _widened(*saved, grad)
    if torch.is_grad_enabled():
        return (_smooth_cumprod_gradient(x, y, wide, ctx.lengths).to(grad.dtype),)
    # Rows before a column's first zero can divide their own factor out, and that zero takes the
    # products that leave it out. Later rows change nothing.
    zero = x == 0
    zeros_so_far = cumsum(zero.long(), ctx.lengths)
    before, first = zeros_so_far == 0, zero & (zeros_so_far == 1)
    divided = _cumsum(torch.where(before, wide * y, 0), ctx.lengths, True) / x
    left_out = _cumsum(wide * cumprod(torch.where(first, 1, x), ctx.lengths), ctx.lengths, True)
    return (torch.where(before, divided, torch.where(first, left_out, 0)).to(grad.dtype),)


def _logcumsumexp_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    x, y, wide = _widened(*saved, grad)
    magnitude, nothing = wide.abs().log(), torch.finfo(wide.dtype).min

    # The sum of grad * exp(x - y) over the later rows, in logarithms, so each sign goes alone.
    def part(chosen: Tensor) -> Tensor:
        terms = torch.where(chosen, magnitude, nothing) - y
        return torch.exp(_logcumsumexp(terms, ctx.lengths, not ctx.reversed) + x)

    return ((part(wide > 0) - part(wide < 0)).to(grad.dtype),)


_cumsum = register("cumsum", _fake, _save_lengths, _cumsum_backward)
_cumprod = register("cumprod", _fake, _save_values, _cumprod_backward)
_logcumsumexp = register("logcumsumexp", _fake, _save_values, _logcumsumexp_backward)
_running_extreme = register("running_extreme", _fake_indices)


def cumsum(x: Tensor, lengths: Tensor) -> Tensor:
    return _cumsum(x, lengths, False)


def cumprod(x: Tensor, lengths: Tensor) -> Tensor:
    return _cumprod(x, lengths)


def logcumsumexp(x: Tensor, lengths: Tensor) -> Tensor:
    return _logcumsumexp(x, lengths, False)


def running_extreme(x: Tensor, lengths: Tensor, highest: bool) -> Tensor:
    """The indices of `cummax`, or else of `cummin`, counted from each segment's first row."""
    return _running_extreme(x.detach(), lengths, highest)
