"""Matrix products of labelled tensors: one for a dense pair, or one for each pair of items.

Each label stands in at least two of the three tensors, so a gradient is another such product.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchragged._ops.registration import Gradients, Saved, register
from torchragged._shape.subscripts import Labels, groups, places


def _as_matrices(tensor: Tensor, labels: Labels, parts: Sequence[Labels]) -> Tensor:
    order = places([label for part in parts for label in part], labels)
    sizes = [math.prod([tensor.shape[place] for place in places(part, labels)]) for part in parts]
    return tensor.permute(order).reshape(sizes)


def dense_product(a: Tensor, left: Labels, b: Tensor, right: Labels, output: Labels) -> Tensor:
    """One call of `bmm`, or of `mul` if nothing is summed. Each label is one dimension."""
    parts = groups(left, right, output)
    sizes = [a.shape[place] for place in places(parts.stack + parts.rows, left)]
    sizes += [b.shape[place] for place in places(parts.columns, right)]
    a, b = _as_matrices(a, left, parts.left()), _as_matrices(b, right, parts.right())
    product = torch.bmm(a, b) if parts.inner else a * b
    return product.view(sizes).permute(places(output, parts.result()))


def _items(values: Tensor, sizes: Tensor, order: list[int]) -> list[Tensor]:
    """Views of the items, with their sides and then their channels put in this order."""
    sides = sizes.numpy()
    count, rank = sides.shape
    table = np.empty((2, count, rank + values.dim()), np.int64)
    extents, strides = table
    extents[:, 1 : rank + 1], extents[:, rank + 1 :] = sides, values.shape[1:]
    strides[:, rank:] = values.stride()
    strides[:, :rank] = sides[:, ::-1].cumprod(1)[:, ::-1] * values.stride(0)
    if sides.prod(1).sum() != len(values):
        raise RuntimeError(f"item_products: the sizes do not add up to {len(values)} rows")
    starts = strides[:, 0].cumsum() - strides[:, 0] + values.storage_offset()
    return list(map(values.as_strided, *table[:, :, 1:][:, :, order].tolist(), starts.tolist()))


def _item_products(
    a: Tensor,
    b: Tensor,
    a_sizes: Tensor,
    b_sizes: Tensor,
    sizes: Tensor,
    left: Sequence[int],
    right: Sequence[int],
    output: Sequence[int],
    shape: Sequence[int],
) -> Tensor:
    stack, rows, inner, columns = groups(tuple(left), tuple(right), tuple(output))
    if rows and columns and output.index(columns[-1]) < output.index(rows[-1]):
        a, b, a_sizes, b_sizes, left, right = b, a, b_sizes, a_sizes, right, left
        rows, columns = columns, rows
    result = a.new_empty(shape)
    lefts = _items(a, a_sizes, places(stack + rows + inner, left))
    rights = _items(b, b_sizes, places(stack + inner + columns, right))
    targets = _items(result, sizes, places(stack + rows + columns, output))
    first, second = len(stack), len(stack) + len(rows)
    for x, y, target in zip(lefts, rights, targets, strict=True):
        own = target.shape
        count, height, width = own[:first].numel(), own[first:second].numel(), own[second:].numel()
        depth = x.shape[second:].numel()
        x, y = x.reshape(count, height, depth), y.reshape(count, depth, width)
        if target.is_contiguous():
            torch.bmm(x, y, out=target.view(count, height, width))
        else:
            target.copy_(torch.bmm(x, y).view(own))
    return result


def _fake(a: Tensor, *rest: Any) -> Tensor:
    return a.new_empty(rest[-1])


def _save(ctx: Any, inputs: Saved, output: Tensor) -> None:
    a, b, *sizes = inputs[:5]
    ctx.labels, ctx.shapes = inputs[5:8], (a.shape, b.shape)
    needs_a, needs_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None, *sizes)


def _backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    a, b, a_sizes, b_sizes, sizes = saved
    left, right, output = ctx.labels
    a_grad = b_grad = None
    if ctx.needs_input_grad[0]:
        tables = sizes, b_sizes, a_sizes
        a_grad = item_products(grad, b.conj(), *tables, output, right, left, ctx.shapes[0])
    if ctx.needs_input_grad[1]:
        tables = a_sizes, sizes, b_sizes
        b_grad = item_products(a.conj(), grad, *tables, left, output, right, ctx.shapes[1])
    return a_grad, b_grad


def multiplications(
    a: Tensor, b: Tensor, a_sizes: Tensor, b_sizes: Tensor, left: Labels, right: Labels
) -> int:
    """How many `item_products` makes."""
    lengths = dict(zip(left, [*a_sizes.numpy().T, *a.shape[1:]]))
    lengths |= dict(zip(right, [*b_sizes.numpy().T, *b.shape[1:]]))
    return int(math.prod(lengths.values(), start=np.ones(len(a_sizes), np.int64)).sum())


torch.library.define(
    "torchragged::item_products",
    "(Tensor a, Tensor b, Tensor a_sizes, Tensor b_sizes, Tensor sizes, int[] left, int[] right, "
    "int[] output, SymInt[] shape) -> Tensor",
)
torch.library.impl("torchragged::item_products", "default", _item_products)
# All three tensors are packed, and their labels name their sides and then their channels. `shape`
# is the packed result's.
item_products = register("item_products", _fake, _save, _backward)
