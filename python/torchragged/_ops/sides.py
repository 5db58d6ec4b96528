"""Reductions and softmax along one side of float32 `[P, C]` on the CPU, with no copy before them.

`sizes` has three columns: the rows that lie outside the side in each item, its length, and the rows
that lie inside it.
"""

from typing import Any

import torch
from torch import Tensor

from torchragged._ops import cpu_only
from torchragged._ops.registration import Gradients, Saved, register

# In the order of csrc/common/along_side.h.
SUM, MEAN, _SPREAD_SUM, _SPREAD_MEAN, MAX, MIN, SOFTMAX, LOG_SOFTMAX = range(8)
REDUCTIONS = {"sum": SUM, "mean": MEAN, "amax": MAX, "amin": MIN}
_ADJOINTS = {SUM: _SPREAD_SUM, MEAN: _SPREAD_MEAN, _SPREAD_SUM: SUM, _SPREAD_MEAN: MEAN}


def _save(ctx: Any, inputs: Saved, output: Tensor) -> None:
    x, _, ctx.sizes, ctx.work, _ = inputs
    ctx.rows = x.shape[0]
    if ctx.work not in _ADJOINTS:
        ctx.save_for_backward(x if ctx.work in (MAX, MIN) else output)


def _smooth_gradient(saved: Tensor, grad: Tensor, sizes: Tensor, work: int) -> Tensor:
    """Out of ops that have derivatives of any order."""
    lines = int((sizes[:, 0] * sizes[:, 2]).sum())

    def spread(values: Tensor) -> Tensor:
        return along(values, sizes, _SPREAD_SUM, len(saved))

    if work in (MAX, MIN):
        shares = _call(saved.detach(), torch.ones_like(grad), sizes, work, len(saved))
        return spread(grad) * shares
    if work == SOFTMAX:
        return saved * (grad - spread(along(grad * saved, sizes, SUM, lines)))
    return grad - saved.exp() * spread(along(grad, sizes, SUM, lines))


def _backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    if ctx.work in _ADJOINTS:
        return (along(grad, ctx.sizes, _ADJOINTS[ctx.work], ctx.rows),)
    if torch.is_grad_enabled():
        return (_smooth_gradient(saved[0], grad, ctx.sizes, ctx.work),)
    return (_call(saved[0], grad, ctx.sizes, ctx.work, ctx.rows),)


_call = register("along_side", lambda x, *rest: x.new_empty(rest[-1], x.shape[1]), _save, _backward)


def takes(values: Tensor) -> bool:
    return cpu_only.is_eager_on_cpu(values) and values.dtype == torch.float32


def along(values: Tensor, sizes: Tensor, work: int, rows: int) -> Tensor:
    """`rows` are the result's."""
    return _call(values, None, sizes, work, rows)
