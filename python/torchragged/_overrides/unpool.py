"""Unpooling, which puts each maximum back where its index says."""

from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, wrap
from torchragged._matching import expand_rows, held_like
from torchragged._ops.reduce import image_sum
from torchragged._overrides import autocast
from torchragged._overrides.arguments import per_side, planes
from torchragged._overrides.pool import name_and_sides, of_every_rank, stride_or_kernel
from torchragged._overrides.registry import Function, override
from torchragged._packed import as_matrix, with_channels_of
from torchragged._shape.dim import geometry_from, has_dim, table
from torchragged._shape.geometry import Geometry
from torchragged._shape.tables import require, upload
from torchragged._subclass import unsupported

_NO_ROW = -(2**62)  # Compiled code would count a small one from the end.


def _target(source: Geometry, settings: list[tuple[Any, ...]], asked: Any, what: str) -> Geometry:
    """`settings` are the kernel, the stride and the padding."""
    sides = len(source.ones)
    given = sum(settings, ())
    rows = (
        table(given, source.count, what) if has_dim(given) else torch.tensor([given], device="cpu")
    )
    kernel, stride, padding = rows.split(sides, 1)
    usual = (source.sizes - 1) * stride + kernel - 2 * padding
    if asked is None:
        return Geometry.of(usual, f"{what}'s output")
    if len(asked) not in (sides, sides + 2):
        raise ValueError(f"{what}: output_size needs {sides} or {sides + 2} entries")
    target = geometry_from(tuple(asked)[-sides:], source.count, what, images=True)
    sizes = "x".join(["{}"] * sides)
    message = f"{what}: an output_size of {sizes} for {{image}} is not within a stride of {sizes}"
    near = ((target.sizes - usual).abs() < stride).all(1)
    require(near, message, *target.sizes.unbind(1), *usual.unbind(1), error="ValueError")
    return target


def _rows(indices: Tensor, source: Geometry, target: Geometry, what: str) -> Tensor:
    """Indices within each item as rows of the whole output. None may reach into another item."""
    bounds = torch.stack([target.offsets()[:-1], target.areas()], 1)
    start, area = expand_rows(upload(bounds, indices.device), source).split(1, 1)
    outside = (indices < 0) | (indices >= area)
    if not indices.is_cuda:  # There the scatter asserts, as torch's own does, and nothing waits.
        counts = image_sum(outside.float(), None, source.lines().sizes).sum(1)
        message = f"{what}: an index of {{image}} lies outside its {{}} outputs"
        require(counts == 0, message, target.areas())
    return (indices + start).masked_fill_(outside, _NO_ROW)


@override(*of_every_rank("max_unpool{}d"))
def max_unpool(
    func: Function,
    input: Any,
    indices: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Tensor:
    what, sides = name_and_sides(func)
    packed = planes(input, what, None, sides)
    if not isinstance(indices, RaggedBatch):
        unsupported(f"{what} with plain indices")
    chosen = held_like(contents(indices), packed, what)
    if chosen.dtype != torch.int64 or chosen.shape != packed.values.shape:
        raise RuntimeError(f"{what}: the indices must be int64, and of the input's shape")
    given = kernel_size, stride_or_kernel(stride, kernel_size), padding
    source = packed.geometry
    target = _target(source, [per_side(setting, sides) for setting in given], output_size, what)
    values = as_matrix(autocast.for_op("max_unpool", packed.values))
    rows = _rows(as_matrix(chosen), source, target, what)
    result = values.new_zeros(target.pixels, values.shape[1]).scatter_(0, rows, values)
    return wrap(with_channels_of(result, packed.values), target, packed.shape.fresh())
