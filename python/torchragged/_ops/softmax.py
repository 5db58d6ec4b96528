"""Softmax within attention's scores, by torch's own kernel on each item.

`sizes` has three columns: what lies outside the softmax's axis in each item, its length, and what
lies inside it. The rows' channels lie inside it too.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchragged._ops import pages
from torchragged._ops.products import item_products
from torchragged._ops.registration import Gradients, Saved, register


def _items(sizes: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    shapes = sizes.numpy() * [1, 1, math.prod(tensors[0].shape[1:])]
    if shapes[:, 2].max() == shapes[:, 2].min() == 1:  # torch is quicker along a last dimension.
        shapes = shapes[:, :2]
    counts, views = shapes.prod(1).tolist(), shapes.tolist()
    return zip(*[map(Tensor.view, x.reshape(-1).split(counts), views) for x in tensors])


def _item_softmax(x: Tensor, sizes: Tensor) -> Tensor:
    result = pages.empty(x, x.shape)
    for item, target in _items(sizes, x, result):
        torch.ops.aten._softmax.out(item, 1, False, out=target)
    return result


def _item_softmax_backward(grad: Tensor, y: Tensor, sizes: Tensor) -> Tensor:
    result, kernel = pages.empty(y, y.shape), torch.ops.aten._softmax_backward_data.out
    for own, item, target in _items(sizes, grad, y, result):
        kernel(own, item, 1, y.dtype, grad_input=target)
    return result


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: Saved, output: Tensor) -> None:
    ctx.save_for_backward(output, inputs[1])


def _smooth_gradient(grad: Tensor, y: Tensor, sizes: Tensor) -> Tensor:
    """Out of ops that have derivatives of any order."""
    full, line = list(range(y.dim() + 2)), [0, *range(2, y.dim() + 2)]
    lines = sizes[:, ::2].contiguous()
    shape = [int(lines.prod(1).sum()), *y.shape[1:]]
    totals = item_products(grad, y, sizes, sizes, lines, full, full, line, shape)
    return grad * y - item_products(y, totals, sizes, lines, sizes, full, line, full, y.shape)


def _backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    return ((_smooth_gradient if torch.is_grad_enabled() else _first_order)(grad, *saved),)


torch.library.define("torchragged::item_softmax", "(Tensor x, Tensor sizes) -> Tensor")
torch.library.impl("torchragged::item_softmax", "default", _item_softmax)
torch.library.define(
    "torchragged::item_softmax_backward", "(Tensor grad, Tensor y, Tensor sizes) -> Tensor"
)
torch.library.impl("torchragged::item_softmax_backward", "default", _item_softmax_backward)
item_softmax = register("item_softmax", _fake, _save, _backward)
_first_order = register("item_softmax_backward", _fake)
