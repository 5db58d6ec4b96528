"""Matrix products of labelled tensors: one for a dense pair, or one for each pair of items.

Each label stands in at least two of the three tensors, so a gradient is another such product.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchragged._ops import pages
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


class _Items:
    """The items of a packed tensor, with their sides and channels sorted into three groups."""

    def __init__(self, values: Tensor, sizes: Tensor, labels: Sequence[int], *parts: Labels):
        sides = sizes.numpy()
        count, rank = sides.shape
        if sides.prod(1).sum() != len(values):
            raise RuntimeError(f"item_products: the sizes do not add up to {len(values)} rows")
        # Column 0 stands for a whole item, and the others for the labels.
        extents, strides = np.ones((2, count, 1 + len(labels)), np.int64)
        extents[:, 1 : rank + 1], extents[:, rank + 1 :] = sides, values.shape[1:]
        strides[:, :rank] = sides[:, ::-1].cumprod(1)[:, ::-1] * values.stride(0)
        strides[:, rank:] = values.stride()
        self.values, self.extents, self.strides = values, extents, strides
        self.starts = (strides[:, 0].cumsum() - strides[:, 0] + values.storage_offset()).tolist()
        ones = (extents == 1).all(0).tolist()
        columns = [[1 + place for place in places(part, labels)] for part in parts]
        self.groups = [[column for column in own if not ones[column]] or [0] for own in columns]
        self.shapes = np.stack([extents[:, own].prod(1) for own in self.groups], 1).tolist()

    def are_matrices(self) -> bool:
        """Whether one stride can step through each group."""
        spans = self.extents * self.strides
        pairs = [pair for own in self.groups for pair in itertools.pairwise(own)]
        return all((self.strides[:, outer] == spans[:, inner]).all() for outer, inner in pairs)

    def _views(self, shapes: list[list[int]], columns: list[int]) -> Iterator[Tensor]:
        return map(self.values.as_strided, shapes, self.strides[:, columns].tolist(), self.starts)

    def apart(self) -> Iterator[Tensor]:
        columns = [column for own in self.groups for column in own]
        return self._views(self.extents[:, columns].tolist(), columns)

    def matrices(self) -> Iterator[Tensor]:
        """Views if they can be, and otherwise copies."""
        if self.are_matrices():
            return self._views(self.shapes, [own[-1] for own in self.groups])
        return map(Tensor.reshape, self.apart(), self.shapes)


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
    result = pages.empty(a, tuple(shape))
    lefts = _Items(a, a_sizes, left, stack, rows, inner).matrices()
    rights = _Items(b, b_sizes, right, stack, inner, columns).matrices()
    targets = _Items(result, sizes, output, stack, rows, columns)
    if not targets.are_matrices():
        for product, target in zip(map(torch.bmm, lefts, rights), targets.apart(), strict=True):
            target.copy_(product.view(target.shape))
        return result
    for x, y, target in zip(lefts, rights, targets.matrices(), strict=True):
        if target.is_contiguous():
            torch.bmm(x, y, out=target)
        else:
            target.copy_(torch.bmm(x, y))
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
