"""The step from decoded pixels to a model's input."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchragged import _compat, _dynamo
from torchragged._batch import RaggedBatch
from torchragged._ops.reduce import wide_type
from torchragged._ops.standardize import standardize
from torchragged._overrides.arguments import convert, nchw, restored
from torchragged._packing import NOUNS, spelling
from torchragged._shape.shape import spatial_sides

Statistic = float | Sequence[float] | Tensor


def white_level(dtype: torch.dtype) -> int:
    """The stored value that counts as 1. Published means and deviations are on that scale."""
    return 255 if dtype == torch.uint8 else 1


class Normalize(torch.nn.Module):
    """`(x - mean) / std` for each channel, in one pass. uint8 input counts as `x / 255`.

    It takes `[N, C, H, W]`, `[N, C, D, H, W]` or `[N, C, L]`. `mean` and `std` are `[C]`, or one
    number each.

    A floating-point batch keeps its dtype. Any other takes the module's, which is `dtype` or what
    `.half()` or `.to()` made it. `mean` and `std` are never rounded, and are not in the state dict.

    A RaggedBatch shows whether it holds signals, images or volumes. `spatial_dims` says so for a
    plain tensor, which otherwise holds images wherever it has the channels for that.
    """

    _like_output: Tensor
    spatial_dims: int | None = None  # Pickles of earlier releases have none.

    def __init__(
        self,
        mean: Statistic,
        std: Statistic,
        *,
        dtype: torch.dtype | None = None,
        spatial_dims: int | None = None,
    ) -> None:
        super().__init__()
        self.mean, self.std = _numbers(mean), _numbers(std)
        if not all(map(math.isfinite, self.mean)) or not all(0 < s < math.inf for s in self.std):
            raise ValueError(
                f"Normalize needs a finite mean and a positive std, not {self.mean} and {self.std}"
            )
        if dtype is not None and not dtype.is_floating_point:
            raise ValueError(f"Normalize needs a floating-point dtype, not {dtype}")
        if spatial_dims is not None and spatial_dims not in NOUNS:
            raise ValueError(f"Normalize: spatial_dims is 1, 2 or 3, not {spatial_dims!r}")
        self.spatial_dims = spatial_dims
        self.register_buffer("_like_output", torch.empty(0, dtype=dtype), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        """Takes `[N, C, ...]` of any real dtype, and gives floats of the same shape."""
        dtype = input.dtype if input.is_floating_point() else self._like_output.dtype
        sides = self._sides(input)
        if not sides or input.dim() <= sides or input.is_complex():
            sides = self.spatial_dims or 2
            others = "" if self.spatial_dims else ", [N, C, D, H, W] volumes or [N, C, L] signals"
            raise ValueError(
                f"Normalize needs real {spelling(sides, 'NC')} {NOUNS[sides]}s{others}"
            )
        if isinstance(input, RaggedBatch):
            return _normalize_batch(input, sides, *self._constants(input, sides), dtype)
        wide = wide_type(dtype)
        constants = torch.tensor(self._constants(input, sides), dtype=wide, device="cpu")
        center, scale = constants.to(input.device, non_blocking=True).view(2, -1, *[1] * sides)
        return ((input.to(wide) - center) * scale).to(dtype)

    def _sides(self, input: Tensor) -> int:
        """How many dimensions follow the channels, or 0 if it has no channels there."""
        if not isinstance(input, RaggedBatch):
            is_other = input.dim() in (3, 5) and not self._serves(input.size(-3))
            return self.spatial_dims or (
                input.dim() - 2 if is_other and self._serves(input.size(1)) else 2
            )
        sides = spatial_sides(input._shape)
        if self.spatial_dims is not None:
            return sides if sides == self.spatial_dims else 0
        return 0 if sides == 3 and input._shape.is_channel(2) else sides  # [N, T, C, H, W], maybe.

    def _serves(self, channels: int) -> bool:
        return len(self.mean) in (1, channels) and len(self.std) in (1, channels)

    def _constants(self, input: Tensor, sides: int) -> tuple[list[float], list[float]]:
        channels, white = input.size(-1 - sides), white_level(input.dtype)
        if not self._serves(channels):
            raise ValueError(
                f"Normalize has {len(self.mean)} means and {len(self.std)} deviations, but the "
                f"{NOUNS[sides]}s have {channels} channels"
            )
        center = [mean * white for mean in self.mean] * (channels // len(self.mean))
        scale = [1 / (std * white) for std in self.std] * (channels // len(self.std))
        return center, scale

    def extra_repr(self) -> str:
        return f"mean={self.mean}, std={self.std}"


def _numbers(statistic: Statistic) -> tuple[float, ...]:
    return tuple(torch.as_tensor(statistic, dtype=torch.float64, device="cpu").flatten().tolist())


@_dynamo.never_a_frame
def _normalize_batch(
    batch: RaggedBatch, sides: int, center: list[float], scale: list[float], dtype: torch.dtype
) -> RaggedBatch:
    _dynamo.check_traceable()
    with _compat.as_packed():
        images = nchw(batch, "Normalize", sides)
        values = images.values
        if values.dtype == torch.uint8 or values.is_floating_point():
            return restored(standardize(values, center, scale, dtype), images)
        wide = wide_type(dtype)  # 16-bit pixels do not fit a 16-bit float.
        return restored(convert(standardize(values.to(wide), center, scale, wide), dtype), images)
