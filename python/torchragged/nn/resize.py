"""Resizing every image by one rule, as torchvision's `v2.Resize` does to each alone."""

import enum
import math
import operator
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from torchragged import _compat, _dynamo
from torchragged._batch import RaggedBatch, wrap
from torchragged._C import MAX_PIXELS, MAX_SIDE
from torchragged._imports import when_imported
from torchragged._ops import resample
from torchragged._overrides.arguments import planes
from torchragged._overrides.resample import resized
from torchragged._packed import as_matrix, with_channels_of
from torchragged._shape.dim import table
from torchragged._shape.fitting import Rule, fitted_geometry, fitted_size

_NEAREST = ("nearest", "nearest-exact")
_FILTERS = ("bilinear", "bicubic", "lanczos")
_WHAT = "Resize"


class Resize(torch.nn.Module):
    """Gives each image of `[N, C, H, W]` what torchvision's `v2.Resize` gives it alone.

    `size` is the shorter side, or `(height, width)`, which makes the result a plain tensor.
    `max_size` limits the longer side, and with `size=None` sets it. After those, an image of more
    than `max_pixels` shrinks to fit, and both sides round to the nearest `multiple_of` that keeps
    within the limits.

    `interpolation` is "nearest", "nearest-exact", "bilinear", "bicubic", "lanczos" or one of
    torchvision's `InterpolationMode`s. `[N, H, W]` masks of integers or booleans always take their
    nearest neighbour, so one module serves an image and its mask.

    A plain `[..., H, W]` tensor is resized too. If it is uint8 and has three dimensions, it is a
    `[C, H, W]` image, as it is to torchvision.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        *,
        max_size: int | None = None,
        interpolation: str | enum.Enum = "bilinear",
        antialias: bool = True,
        multiple_of: int = 1,
        max_pixels: int | None = None,
    ) -> None:
        super().__init__()
        lengths = size if isinstance(size, Sequence) else () if size is None else (size,)
        if isinstance(size, Sequence) and len(size) not in (1, 2):
            raise ValueError(f"Resize: size must be one or two numbers, or None, not {size}")
        self.size = tuple([_positive(length, "size") for length in lengths])
        self.max_size = None if max_size is None else _positive(max_size, "max_size")
        self.multiple_of = _positive(multiple_of, "multiple_of")
        self.max_pixels = (
            None if max_pixels is None else _positive(max_pixels, "max_pixels", MAX_PIXELS)
        )
        self.interpolation = str(getattr(interpolation, "value", interpolation))
        self.antialias = bool(antialias)
        _check_mode(self.interpolation, self.antialias)
        _check_rule(self.size, self._rule())
        if len(self.size) == 2:
            self.size = fitted_size(*self.size, self._rule())

    def _rule(self) -> Rule:
        shorter = self.size[0] if len(self.size) == 1 else 0
        return shorter, self.max_size or 0, self.multiple_of, self.max_pixels or 0

    def forward(self, input: Tensor) -> Tensor:
        """Takes `[..., H, W]` to `[..., H', W']`, in the same dtype."""
        if not isinstance(input, Tensor):
            raise TypeError(f"Resize takes a RaggedBatch or a tensor, not a {type(input).__name__}")
        rule, mode = self._rule(), self.interpolation
        if mode not in _NEAREST and _holds_masks(input):
            mode = "nearest"
        size = self.size if len(self.size) == 2 else None
        if isinstance(input, RaggedBatch):
            return _resize_batch(input, size, rule, mode, self.antialias)
        if input.dim() < 2:
            raise ValueError(f"Resize takes [..., H, W], not {list(input.shape)}")
        height, width = map(operator.index, input.shape[-2:])
        size = size or fitted_size(height, width, rule)
        return _resize_plain(input, size, mode, self.antialias)

    def extra_repr(self) -> str:
        names = "max_size", "interpolation", "antialias", "multiple_of", "max_pixels"
        size = self.size[0] if len(self.size) == 1 else self.size or None
        return ", ".join([f"{size}", *[f"{name}={getattr(self, name)!r}" for name in names]])


def _positive(value: int, name: str, most: int = MAX_SIDE) -> int:
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_whole or getattr(value, "ndim", 0) > 0:
        raise TypeError(f"Resize: {name} takes whole numbers, not {value!r}")
    if not 1 <= value <= most:
        raise ValueError(f"Resize: {name} must be 1 to {most}, not {value}")
    return operator.index(value)


def _check_mode(mode: str, antialias: bool) -> None:
    if mode not in _NEAREST + _FILTERS:
        raise ValueError(
            f"Resize: unknown interpolation {mode!r}; choose from {list(_NEAREST + _FILTERS)}"
        )
    if mode == "lanczos" and not antialias:
        raise ValueError("Resize: lanczos needs antialias=True")


def _check_rule(size: Sequence[int], rule: Rule) -> None:
    shorter, longest, multiple, budget = rule
    if not size and rule == (0, 0, 1, 0):
        raise ValueError("Resize needs a size, max_size, multiple_of or max_pixels")
    if longest and len(size) == 2:
        raise ValueError("Resize: max_size has no meaning with a fixed height and width")
    if 0 < longest <= shorter:
        raise ValueError(f"Resize: max_size must be more than size, {shorter}, but is {longest}")
    if 0 < longest < multiple or 0 < budget < multiple**2:
        raise ValueError(f"Resize: no multiple of {multiple} fits max_size and max_pixels")


def _holds_masks(input: Tensor) -> bool:
    if input.is_floating_point() or input.is_complex() or input.dim() > 3:
        return False
    return isinstance(input, RaggedBatch) or input.dim() < 3 or input.dtype != torch.uint8


def _resize_rows(
    rows: Tensor, sizes: Tensor, out_sizes: Tensor, pixels: int, mode: str, antialias: bool
) -> Tensor:
    dtype = rows.dtype
    name = f"antialiased {mode}" if antialias and mode in _FILTERS else mode
    on_host = dtype == torch.uint8 and rows.device.type == "cpu"
    if mode in _NEAREST or dtype.is_floating_point or dtype.is_complex or on_host:
        return resample.resize(rows, sizes, out_sizes, pixels, name, False, None)
    result = resample.resize(rows.float(), sizes, out_sizes, pixels, name, False, None)
    if dtype == torch.bool:
        return result != 0
    limits = torch.iinfo(dtype)
    # The largest float32 that the type holds. A cubic overshoots.
    highest = limits.max - (limits.max >> 24)
    return result.clamp_(float(limits.min), float(highest)).round_().to(dtype)


@_dynamo.never_a_frame
def _resize_batch(
    batch: RaggedBatch, size: Sequence[int] | None, rule: Rule, mode: str, antialias: bool
) -> Tensor:
    _dynamo.check_traceable()
    with _compat.as_packed():
        images = planes(batch, _WHAT)
        if size is not None:
            return resized(images, size, _WHAT, _resize_rows, mode, antialias)
        source, values = images.geometry, images.values
        target = fitted_geometry(source, rule)
        sizes = source.sizes, target.sizes, target.pixels
        rows = _resize_rows(as_matrix(values), *sizes, mode, antialias)
        return wrap(with_channels_of(rows, values), target, images.shape.fresh())


def _resize_plain(input: Tensor, size: Sequence[int], mode: str, antialias: bool) -> Tensor:
    """Its planes are images of one channel, or its pixels keep their channels if those are last."""
    if min(*size, *input.shape[-2:]) < 1:
        raise RuntimeError(f"Resize: an image of shape {list(input.shape)} is too small")
    if input.numel() == 0:
        return input.new_empty(*input.shape[:-2], *size)
    last = input.dim() > 2 and input.stride(-3) == 1
    images = input.movedim(-3, -1) if last else input.unsqueeze(-1)
    count, channels = math.prod(images.shape[:-3]), images.shape[-1]
    sizes = [table(own, count, _WHAT) for own in (input.shape[-2:], size)]
    pixels = count * math.prod(size)
    rows = _resize_rows(images.reshape(-1, channels), sizes[0], sizes[1], pixels, mode, antialias)
    images = rows.view(*images.shape[:-3], *size, channels)
    return images.movedim(-1, -3) if last else images.squeeze(-1)


def _resize_for_torchvision(
    batch: RaggedBatch,
    size: int | Sequence[int] | None,
    interpolation: str | enum.Enum | int = "bilinear",
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Tensor:
    of_pillow = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
    named = of_pillow.get(interpolation) if isinstance(interpolation, int) else interpolation
    mode = str(getattr(named, "value", named))
    lengths = size if isinstance(size, Sequence) else () if size is None else (size,)
    shorter = _positive(lengths[0], "size") if len(lengths) == 1 else 0
    rule = shorter, 0 if max_size is None else _positive(max_size, "max_size"), 1, 0
    _check_mode(mode, bool(antialias))
    _check_rule(lengths, rule)
    return _resize_batch(batch, lengths if len(lengths) > 1 else None, rule, mode, bool(antialias))


def _serve_torchvision(geometry: ModuleType) -> None:
    """Its kernel for tensors asks whether the size is already right, on which images may disagree.

    Its public way to add a kernel takes only its own subclasses.
    """
    register = getattr(geometry, "_register_kernel_internal", None)
    if register is not None and hasattr(geometry, "resize"):
        register(geometry.resize, RaggedBatch)(_resize_for_torchvision)


when_imported("torchvision.transforms.v2.functional._geometry", _serve_torchvision)
