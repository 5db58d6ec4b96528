"""Ops that move pixels: resizing, reframing (pad, crop, slice, flip, roll) and pixel shuffles."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._ops.linear import register_linear, with_height
from torchragged._ops.registration import register

# In the order of `Interpolation` and `Border` in csrc/common/resample.h.
INTERPOLATIONS = (
    "nearest",
    "nearest-exact",
    "bilinear",
    "bicubic",
    "antialiased bilinear",
    "antialiased bicubic",
    "antialiased lanczos",
)
_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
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
_resize_bytes = register("resize_bytes", lambda x, *rest: x.new_empty(rest[2], x.shape[1]))
_resize3d = register_linear("resize3d")
_reframe = register_linear("reframe", tensors=1, fill=True)
_reframe3d = register_linear("reframe3d", tensors=1, fill=True)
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
    """`scales`, one for each side, place the samples instead of the ratio of the sizes.

    "bilinear" is also the linear mode of signals and volumes.
    """
    sides, code = sizes.shape[1], _code(mode, INTERPOLATIONS)
    scales = (None,) * sides if scales is None else scales
    if x.dtype == torch.uint8 and sides == 2 and not mode.startswith("nearest"):
        filtering = _RADII[mode.rpartition(" ")[2]], " " in mode, bool(align_corners)
        return _resize_bytes(x, sizes, out_sizes, out_pixels, *filtering, *scales)
    op, scales = _resize3d if sides == 3 else _resize, (None, *scales) if sides == 1 else scales
    images = with_height(sizes), with_height(out_sizes), out_pixels
    return op(x, *images, False, code, bool(align_corners), *scales)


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

    `origin` has a number for each of one to three sides, or is an int64 CPU tensor with a row of
    those for each image.
    """
    if sizes.shape[1] == 1:
        sizes, out_sizes, step = with_height(sizes), with_height(out_sizes), (1, *step)
        origin = F.pad(origin, (1, 0)) if isinstance(origin, Tensor) else (0, *origin)
    origins = (origin, ()) if isinstance(origin, Tensor) else (None, origin)
    all_bits_zero = isinstance(fill, int) and fill == 0  # Which is not so for -0.0.
    element = None if all_bits_zero else torch.full((), fill, dtype=x.dtype, device="cpu")
    code = _code(mode, BORDERS)
    op = _reframe3d if sizes.shape[1] == 3 else _reframe
    return op(x, sizes, out_sizes, out_pixels, False, *origins, step, code, element)


def pixel_shuffle(
    x: Tensor, sizes: Tensor, out_sizes: Tensor, out_pixels: int, factor: int
) -> Tensor:
    return _shuffle(x, sizes, out_sizes, out_pixels, False, factor)


def pixel_unshuffle(
    x: Tensor, sizes: Tensor, out_sizes: Tensor, out_pixels: int, factor: int
) -> Tensor:
    return _shuffle(x, sizes, out_sizes, out_pixels, True, factor)
