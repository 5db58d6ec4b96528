"""Ops that move pixels: resizing, reframing (pad, crop, slice, flip, roll) and pixel shuffles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._ops.linear import register_linear

# In the order of `Interpolation` and `Border` in csrc/common/resample.h.
INTERPOLATIONS = (
    "nearest",
    "nearest-exact",
    "bilinear",
    "bicubic",
    "antialiased bilinear",
    "antialiased bicubic",
)
BORDERS = ("constant", "reflect", "replicate", "circular")


def _code(mode: str, modes: tuple[str, ...]) -> int:
    if mode not in modes:
        raise ValueError(f"unknown mode {mode!r}; choose from {list(modes)}")
    return modes.index(mode)


def _fake_shuffle(x: Tensor, *rest: Any) -> Tensor:
    _sizes, _out_sizes, out_pixels, transposed, factor = rest
    channels = x.shape[1] * factor**2 if transposed else x.shape[1] // factor**2
    return x.new_empty(out_pixels, channels)


_resize = register_linear("resize")
_reframe = register_linear("reframe", tensors=1, fill=True)
_shuffle = register_linear("pixel_shuffle", fake=_fake_shuffle)


def resize(
    x: Tensor,
    sizes: Tensor,
    out_sizes: Tensor,
    out_pixels: int,
    mode: str,
    align_corners: bool | None,
    scales: Sequence[float | None] | None,
) -> Tensor:
    """`scales`, for y and x, place the samples instead of the ratio of the sizes."""
    code = _code(mode, INTERPOLATIONS)
    scale_y, scale_x = (None, None) if scales is None else scales
    return _resize(
        x, sizes, out_sizes, out_pixels, False, code, bool(align_corners), scale_y, scale_x
    )


def reframe(
    x: Tensor,
    sizes: Tensor,
    out_sizes: Tensor,
    out_pixels: int,
    origin: Sequence[int] | Tensor,
    step: Sequence[int],
    mode: str,
    fill: float,
) -> Tensor:
    """y[i, j] = x[origin_y + i * step_y, origin_x + j * step_x]; `mode` says what lies outside.

    `origin` is one pair, or an int64 CPU [N, 2] tensor with one for each image.
    """
    origins = (origin, ()) if isinstance(origin, Tensor) else (None, origin)
    all_bits_zero = isinstance(fill, int) and fill == 0  # Which is not so for -0.0.
    element = None if all_bits_zero else torch.full((), fill, dtype=x.dtype, device="cpu")
    code = _code(mode, BORDERS)
    return _reframe(x, sizes, out_sizes, out_pixels, False, *origins, step, code, element)


def pixel_shuffle(
    x: Tensor, sizes: Tensor, out_sizes: Tensor, out_pixels: int, factor: int
) -> Tensor:
    return _shuffle(x, sizes, out_sizes, out_pixels, False, factor)


def pixel_unshuffle(
    x: Tensor, sizes: Tensor, out_sizes: Tensor, out_pixels: int, factor: int
) -> Tensor:
    return _shuffle(x, sizes, out_sizes, out_pixels, True, factor)
