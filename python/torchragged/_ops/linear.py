"""Registers ops that are linear maps between two sets of images.

Their arguments start `x, sizes, out_sizes, out_pixels, transposed`. With `transposed` the same op
is its own gradient, so derivatives of any order follow.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchragged._ops.registration import Gradients, Saved, register


def by_parts(linear: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies a real linear map, whose kernel takes no complex numbers, to values that may be."""
    return torch.complex(linear(x.real), linear(x.imag)) if x.is_complex() else linear(x)


def with_height(sizes: Tensor) -> Tensor:
    """Kernels take a signal as an image of one row."""
    return sizes if sizes.shape[1] > 1 else torch.nn.functional.pad(sizes, (1, 0), value=1)


def _fake(x: Tensor, sizes: Tensor, out_sizes: Tensor, out_pixels: int, *rest: Any) -> Tensor:
    return x.new_empty(out_pixels, x.shape[1])


def register_linear(
    name: str, tensors: int = 0, fill: bool = False, fake: Callable[..., Tensor] = _fake
) -> Callable[..., Tensor]:
    """The first `tensors` further arguments are tensors. With `fill`, the last one is a constant
    term, which derivatives leave out."""

    def save(ctx: Any, inputs: Saved, output: Tensor) -> None:
        x, sizes, out_sizes, _, ctx.transposed, *rest = inputs
        ctx.pixels = x.shape[0]
        ctx.settings = (*rest[tensors:-1], None) if fill else rest[tensors:]
        ctx.save_for_backward(sizes, out_sizes, *rest[:tensors])

    def backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
        sizes, out_sizes, *rest = saved
        arguments = out_sizes, sizes, ctx.pixels, not ctx.transposed, *rest, *ctx.settings
        return (by_parts(lambda part: op(part, *arguments), grad),)

    op = register(name, fake, save, backward)
    return op
