"""Joining and choosing the channels of `[P, C]` on the CPU, in one pass over the result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged import _compat
from torchragged._ops import cpu_only, rows
from torchragged._ops.registration import Gradients, register

_CACHE_LINE = 64

_call = register("join_columns", lambda s, columns: s[0].new_empty(s[0].shape[0], len(columns)))


def _gradient(grad: Tensor, takers: list[list[int]]) -> Tensor:
    """Of a source, given the columns of the result that took each of its own."""
    first, width = takers[0][0] if takers[0] else 0, len(takers)
    is_run = takers == [[first + column] for column in range(width)]
    if is_run and width * grad.element_size() >= _CACHE_LINE:
        return grad[:, first : first + width]
    sources, zero, total = [grad, grad.new_zeros(1).expand(len(grad), 1)], grad.shape[1], None
    for turn in range(max(*map(len, takers), 1)):
        part = _join(sources, [own[turn] if turn < len(own) else zero for own in takers])
        total = part if total is None else total + part
    assert total is not None
    return total


class JoinColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, columns: list[int], *sources: Tensor) -> Tensor:
        ctx.takes_packed_gradients, ctx.columns = True, columns
        ctx.widths = [source.shape[1] for source in sources]
        return _call(sources, columns)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        takers: list[list[int]] = [[] for _ in range(sum(ctx.widths))]
        for place, column in enumerate(ctx.columns):
            takers[column].append(place)
        grads: list[Tensor | None] = [None]
        with _compat.as_packed():
            for width, needed in zip(ctx.widths, ctx.needs_input_grad[1:]):
                grads.append(_gradient(grad, takers[:width]) if needed else None)
                del takers[:width]
        return tuple(grads)


def _join(sources: Sequence[Tensor], columns: list[int]) -> Tensor:
    if torch.is_grad_enabled() and any(source.requires_grad for source in sources):
        return JoinColumns.apply(columns, *sources)
    return _call(sources, columns)


def _takes(values: Tensor, axis: int) -> bool:
    if not cpu_only.is_large(values) or axis != 1 or values.dim() != 2:
        return False
    return not values.is_complex() and values.shape[1] <= values.shape[0]  # It lists the columns.


def cat(sources: list[Tensor], axis: int) -> Tensor:
    first = sources[0]
    if all(_takes(x, axis) and x.dtype == first.dtype for x in sources):
        return _join(sources, list(range(sum(source.shape[1] for source in sources))))
    return torch.cat(sources, axis)


def chosen(values: Tensor, axis: int, columns: Any) -> Tensor | None:
    """What indexing by a list gives. None leaves it to torch, which names what is wrong."""
    if not _takes(values, axis) or not isinstance(columns, list) or not columns:
        return None
    width = values.shape[1]
    if not all(type(column) is int and -width <= column < width for column in columns):
        return None
    columns = [column % width for column in columns]
    # A column that is taken several times has a sum as its gradient, which 16 bits would round.
    if values.requires_grad and values.element_size() < 4 and len(set(columns)) < len(columns):
        return None
    return _join([values], columns)


def repeat(values: Tensor, axis: int, times: int) -> Tensor:
    if _takes(values, axis) and values.shape[1] == 1 < times and values.dtype == torch.float32:
        return rows.spelled_out(values, torch.Size((len(values), times)))
    return values.repeat([times if k == axis else 1 for k in range(values.dim())])


def flip(values: Tensor, axes: list[int]) -> Tensor:
    if len(axes) == 1 and _takes(values, axes[0]) and values.shape[1] < 8:
        return _join([values], list(range(values.shape[1]))[::-1])
    return values.flip(axes)
