"""Local and adaptive pooling.

A `window` is as in conv.py, or an int64 CPU [N, 10] tensor with one for each image. `out_sizes` may
be those of `ceil_mode`. To the ops, no window at all means adaptive pooling.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._ops.linear import register_linear
from torchragged._ops.registration import Gradients, Saved, register

Window = Sequence[int] | Tensor


def _windows(window: Window) -> tuple[Tensor | None, Sequence[int]]:
    return (window, ()) if isinstance(window, Tensor) else (None, window)


def _fake_max(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _sizes, _out_sizes, out_pixels, _windows, _window, keep_indices = rest
    indices = x.new_empty(out_pixels if keep_indices else 0, x.shape[1], dtype=torch.int32)
    return x.new_empty(out_pixels, x.shape[1]), indices


def _save_max(ctx: Any, inputs: Saved, output: Saved) -> None:
    x, sizes, out_sizes, _, windows, ctx.window, _ = inputs
    ctx.pixels = x.shape[0]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(sizes, out_sizes, output[1], windows)


def _max_backward(ctx: Any, saved: Saved, grad: Tensor | None, _: None) -> Gradients:
    if grad is None:
        return ()
    sizes, out_sizes, indices, windows = saved
    return (route(grad, out_sizes, sizes, ctx.pixels, True, indices, windows, ctx.window),)


_max_pool = register("max_pool2d", _fake_max, _save_max, _max_backward)
_avg_pool = register_linear("avg_pool2d", tensors=1)
route = register_linear("max_pool2d_route", tensors=2)


def max_pool2d(
    x: Tensor, sizes: Tensor, out_sizes: Tensor, out_pixels: int, window: Window
) -> Tensor:
    keep_indices = x.requires_grad and torch.is_grad_enabled()
    return _max_pool(x, sizes, out_sizes, out_pixels, *_windows(window), keep_indices)[0]


def avg_pool2d(
    x: Tensor,
    sizes: Tensor,
    out_sizes: Tensor,
    out_pixels: int,
    window: Window,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    return _avg_pool(
        x, sizes, out_sizes, out_pixels, False, *_windows(window), count_include_pad, divisor
    )


def adaptive_max_pool2d(x: Tensor, sizes: Tensor, out_sizes: Tensor, out_pixels: int) -> Tensor:
    return max_pool2d(x, sizes, out_sizes, out_pixels, ())


def adaptive_avg_pool2d(x: Tensor, sizes: Tensor, out_sizes: Tensor, out_pixels: int) -> Tensor:
    return avg_pool2d(x, sizes, out_sizes, out_pixels, (), False, None)
