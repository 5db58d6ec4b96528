"""Fourier transforms of packed items, by torch's own kernel on each.

They are linear, so a gradient is the adjoint transform, and the adjoint's gradient the transform.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._ops import pages
from torchragged._ops.registration import Gradients, Saved, register

_OPPOSITE_NORM = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


def _items(values: Tensor, sizes: Tensor) -> Iterator[Tensor]:
    rows = values.split(sizes.prod(1).tolist())
    return (own.view(*sides, *values.shape[1:]) for own, sides in zip(rows, sizes.tolist()))


def _adjoint(kind: str, item: Tensor, lengths: list[int], dims: list[int], norm: str) -> Tensor:
    if kind != "irfftn":
        inverse = torch.fft.fftn if kind == "ifftn" else torch.fft.ifftn
        return inverse(item, lengths, dims, _OPPOSITE_NORM[norm])
    half = torch.fft.rfftn(item, lengths, dims, _OPPOSITE_NORM[norm])
    # These frequencies also stand for their mirror images.
    half.narrow(dims[-1], 1, (lengths[-1] - 1) // 2).mul_(2)
    return half


def _fit(target: Tensor, item: Tensor) -> None:
    """The adjoint of a transform's padding is a crop, and that of its crop a padding."""
    item = item if target.is_complex() else item.real
    if item.shape != target.shape:
        shared = tuple(slice(min(pair)) for pair in zip(item.shape, target.shape))
        target, item = target.zero_()[shared], item[shared]
    target.copy_(item)


def _item_fft(
    x: Tensor,
    sizes: Tensor,
    result_sizes: Tensor,
    lengths: Tensor,
    dims: Sequence[int],
    kind: str,
    norm: str,
    adjoint: bool,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    result = pages.empty(x.new_empty(0, dtype=dtype), tuple(shape))
    items = zip(_items(x, sizes), _items(result, result_sizes), lengths.tolist(), strict=True)
    last = list(range(-len(dims), 0))
    for item, target, own in items:
        if x.is_cpu and len(dims) > 1:  # Planes take half the time, this copy included.
            item = item.movedim(list(dims), last).contiguous().movedim(last, list(dims))
        if adjoint:
            _fit(target, _adjoint(kind, item, own, list(dims), norm))
        else:
            target.copy_(getattr(torch.fft, kind)(item, own, dims, norm))
    return result


def _fake(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(rest[-2], dtype=rest[-1])


def _save(ctx: Any, inputs: Saved, output: Tensor) -> None:
    x, *ctx.tables = inputs[:4]
    ctx.settings = *inputs[4:7], not inputs[7], x.shape, x.dtype


def _backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    sizes, result_sizes, lengths = ctx.tables
    return (item_fft(grad, result_sizes, sizes, lengths, *ctx.settings),)


torch.library.define(
    "torchragged::item_fft",
    "(Tensor x, Tensor sizes, Tensor result_sizes, Tensor lengths, int[] dims, str kind, str norm, "
    "bool adjoint, SymInt[] shape, ScalarType dtype) -> Tensor",
)
torch.library.impl("torchragged::item_fft", "default", _item_fft)
# `dims` count an item's sides and then its channels, and `lengths` is torch's `s` for each item.
# `kind` is fftn, ifftn, rfftn or irfftn. `shape` and `dtype` are the packed result's.
item_fft = register("item_fft", _fake, _save, _backward)
