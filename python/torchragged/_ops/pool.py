"""Local and adaptive pooling of signals, images and volumes, as the sizes' columns say.

A `window` is as in conv.py, with five numbers for each side, or an int64 CPU tensor with a row of
those for each image. `out_sizes` may be those of `ceil_mode`. No window means adaptive pooling.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._ops.linear import register_linear, with_height
from torchragged._ops.registration import Gradients, Saved, register

Window = Sequence[int] | Tensor
_ONE_ROW = (1, 1, 1, 0, 0)


def _windows(window: Window, sides: int) -> tuple[Tensor | None, Sequence[int]]:
    if not isinstance(window, Tensor):
        return None, (*_ONE_ROW, *window) if sides == 1 and window else window
    if sides == 1:
        window = torch.cat([window.new_tensor(_ONE_ROW).expand_as(window), window], 1)
    return window, ()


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
    back = route3d if sizes.shape[1] == 3 else route
    return (back(grad, out_sizes, sizes, ctx.pixels, True, indices, windows, ctx.window),)


_max_pool = register("max_pool2d", _fake_max, _save_max, _max_backward)
_max_pool3d = register("max_pool3d", _fake_max, _save_max, _max_backward)
_avg_pool = register_linear("avg_pool2d", tensors=1)
_avg_pool3d = register_linear("avg_pool3d", tensors=1)
route = register_linear("max_pool2d_route", tensors=2)
route3d = register_linear("max_pool3d_route", tensors=2)


def _maxima(
    x: Tensor, sizes: Tensor, out_sizes: Tensor, out_pixels: int, window: Window, keep_indices: bool
) -> tuple[Tensor, Tensor]:
    sides = sizes.shape[1]
    op, images = _max_pool3d if sides == 3 else _max_pool, (sizes, out_sizes)
    return op(x, *map(with_height, images), out_pixels, *_windows(window, sides), keep_indices)


def max_pool(
    x: Tensor, sizes: Tensor, out_sizes: Tensor, out_pixels: int, window: Window = ()
) -> Tensor:
    keep_indices = x.requires_grad and torch.is_grad_enabled()
    return _maxima(x, sizes, out_sizes, out_pixels, window, keep_indices)[0]


def max_pool_with_indices(
    x: Tensor, sizes: Tensor, out_sizes: Tensor, out_pixels: int, window: Window = ()
) -> tuple[Tensor, Tensor]:
    """An index is the maximum's row within its image, which is how torch counts too."""
    # Beside 16-bit values, CUDA keeps the indices in an order of its own.
    wide = x.float() if x.is_floating_point() and x.element_size() == 2 else x
    maxima, indices = _maxima(wide, sizes, out_sizes, out_pixels, window, True)
    return maxima.to(x.dtype), indices.long()


def avg_pool(
    x: Tensor,
    sizes: Tensor,
    out_sizes: Tensor,
    out_pixels: int,
    window: Window = (),
    count_include_pad: bool = False,
    divisor: int | None = None,
) -> Tensor:
    sides = sizes.shape[1]
    op = _avg_pool3d if sides == 3 else _avg_pool
    images = with_height(sizes), with_height(out_sizes), out_pixels
    return op(x, *images, False, *_windows(window, sides), count_include_pad, divisor)
