"""Multiplies factors two at a time: by one call on the packed values wherever that can be."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchragged._matching import broadcast
from torchragged._ops.products import dense_product, item_products
from torchragged._overrides import autocast, image_reductions, wide_linear
from torchragged._overrides.arguments import convert
from torchragged._overrides.factors import Factor
from torchragged._packed import Packed, arranged, merged, permute, unsqueeze
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import for_reducing
from torchragged._shape.geometry import ANY, ONE, Geometry
from torchragged._shape.shape import Shape, rule
from torchragged._shape.subscripts import Labels, places

_ROWS = -1  # The label of a packed tensor's first dimension.


def _sides(factor: Factor) -> Labels:
    """In memory order."""
    shape = factor.packed.shape
    return tuple([factor.labels[shape.axes.index(s)] for s in shapes.SIDES[: len(shape.fixed)]])


def _channels(factor: Factor) -> Labels:
    return tuple([n for n in factor.labels if factor.axes[n].atoms in shapes.CHANNELS])


def _ragged(factor: Factor) -> Labels:
    return tuple([label for label in _sides(factor) if factor.axes[label].is_ragged])


@rule
def _in_memory_order(fixed: tuple[int, ...], channels: int) -> Shape:
    return shapes.spelled(["#"] * len(fixed) + ["."] * channels, fixed)


def _new(
    values: Tensor, geometry: Geometry, fixed: Sequence[int], labels: Labels, shared: bool = False
) -> Factor:
    shape = _in_memory_order(tuple(fixed), values.dim() - 1)
    return Factor(Packed(values, geometry, shape), labels, shared)


def _summed(factor: Factor, needed: Labels) -> Factor:
    """Over the axes that neither the result nor another factor has."""
    axes = tuple([factor.axes[label].place for label in factor.labels if label not in needed])
    if not axes:
        return factor
    packed = arranged(factor.packed, for_reducing(factor.packed.shape, axes))
    values, channels = packed.values, packed.shape.packed_axes(axes)
    kept = shapes.sides_outside(packed.shape, axes)
    if kept == len(packed.shape.fixed):
        rows = values.sum(channels, keepdim=True)
    else:
        rows = image_reductions.total(values, packed.geometry.lines(kept), channels, None)
    rows = convert(rows, values.dtype) if values.is_floating_point() else rows
    shape, _ = shapes.reduced(packed.shape, axes, False)
    result = Packed(rows.squeeze(channels), packed.geometry.first(kept), shape)
    return Factor(result, tuple([n for n in factor.labels if n in needed]), factor.shared)


def _with_ragged_rows(factor: Factor) -> Factor:
    """With its constant sides as channels."""
    return factor.with_packed(merged(factor.packed)) if any(factor.packed.shape.fixed) else factor


def _linear_weight(left: Labels, other: Tensor, right: Labels, channels: Labels) -> Tensor | None:
    """If the product takes one axis of channels to another, by a matrix that all rows share."""
    if len(left) != 2 or len(channels) != 1 or left[1] == channels[0]:
        return None
    if right == (channels[0], left[1]):
        return other
    return other.t() if right == (left[1], channels[0]) else None


def _row_by_row(a: Factor, b: Factor, output: Labels) -> Factor:
    """`b` is shared, or has the rows of `a`."""
    a, b = _with_ragged_rows(a), _with_ragged_rows(b)
    if b.shared:
        other, right = b.packed.values.squeeze(0), _channels(b)
    else:
        if _sides(a) != _sides(b):  # They were alike until one was rearranged.
            return _item_by_item(a, b, output)
        a.packed.geometry.assume_same(b.packed.geometry)
        other, right = b.packed.values, (_ROWS, *_channels(b))
    channels = tuple([label for label in output if label not in _sides(a)])
    left = (_ROWS, *_channels(a))
    weight = _linear_weight(left, other, right, channels)
    if weight is not None and wide_linear.takes(a.packed.values, weight, None):
        values = wide_linear.linear(a.packed.values, weight, None, a.packed.geometry.sizes)
    else:
        values = dense_product(a.packed.values, left, other, right, (_ROWS, *channels))
    return _new(values, a.packed.geometry, a.packed.shape.fixed, _sides(a) + channels, a.shared)


def _elementwise(a: Factor, b: Factor, output: Labels) -> Factor:
    operands = []
    for factor in (a, b):
        own = [label for label in output if label in factor.labels]
        packed = permute(factor.packed, places(own, factor.labels))
        for axis, label in enumerate(output):
            packed = packed if label in own else unsqueeze(packed, axis)
        operands.append(packed)
    first, second = broadcast(operands, "einsum")
    return Factor(first.like(first.values * second.values), output)


def _geometry(a: Factor, b: Factor, sides: Labels) -> Geometry:
    for factor in (a, b):
        own = _sides(factor)
        if all(label in own for label in sides):
            return factor.packed.geometry.grouped([(f"{side}", 1) for side in places(sides, own)])
    columns, ones = [], ""
    for label in sides:
        factor = a if label in a.labels else b
        columns.append(factor.packed.lengths(factor.axes[label].place))
        ones += ONE if factor.axes[label].is_one else ANY
    return Geometry.of_sides(torch.stack(columns, 1), "a product", ones)


def _item_by_item(a: Factor, b: Factor, output: Labels) -> Factor:
    holders = [a if label in a.labels else b for label in output]
    lengths = [0 if f.axes[n].is_ragged else f.axes[n].static_size for f, n in zip(holders, output)]
    sides = tuple([n for factor, n in zip(holders, output) if factor.axes[n].is_ragged])
    if any(n not in a.labels for n in sides) and any(n not in b.labels for n in sides):
        # Attention's scores. With the heads as a side, each matrix lies in one piece.
        ahead = zip(output[: output.index(sides[0])], lengths)
        sides = (*[n for n, length in ahead if length > 1], *sides)
    channels = tuple([label for label in output if label not in sides])
    geometry = _geometry(a, b, sides)
    values = item_products(
        a.packed.values,
        b.packed.values,
        a.packed.geometry.sizes,
        b.packed.geometry.sizes,
        geometry.sizes,
        _sides(a) + _channels(a),
        _sides(b) + _channels(b),
        sides + channels,
        [geometry.pixels, *[lengths[place] for place in places(channels, output)]],
    )
    return _new(values, geometry, [lengths[k] for k in places(sides, output)], sides + channels)


def _product(a: Factor, b: Factor, needed: Labels, what: str) -> Factor:
    a, b = _summed(a, needed + b.labels), _summed(b, needed + a.labels)
    output = tuple([label for label in needed if label in a.labels + b.labels])
    sums = any(label not in output for label in a.labels)
    if sums:
        cast = autocast.for_convolution(a.packed.values, b.packed.values)
        if cast[0].dtype != cast[1].dtype:
            raise RuntimeError(f"{what}: got the dtypes {cast[0].dtype} and {cast[1].dtype}")
        if cast[0] is not a.packed.values or cast[1] is not b.packed.values:
            a, b = [f.with_packed(f.packed.like(values)) for f, values in zip((a, b), cast)]
    if a.shared:
        a, b = b, a
    if b.shared or (_ragged(a) == _ragged(b) and all(label in output for label in _ragged(a))):
        return _row_by_row(a, b, output)
    return _item_by_item(a, b, output) if sums else _elementwise(a, b, output)


def contracted(factors: Sequence[Factor], output: Labels, what: str) -> Factor:
    """From left to right, with the axes of the result in the order of `output`."""
    result = factors[0]
    for place in range(1, len(factors)):
        wanted = [*output, *[label for factor in factors[place + 1 :] for label in factor.labels]]
        needed = tuple([label for k, label in enumerate(wanted) if label not in wanted[:k]])
        result = _product(result, factors[place], needed, what)
    result = _summed(result, output)
    return Factor(permute(result.packed, places(output, result.labels)), output)
