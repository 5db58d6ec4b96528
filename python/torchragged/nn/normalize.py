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
from torchragged._shape.shape import holds_images

Statistic = float | Sequence[float] | Tensor


def white_level(dtype: torch.dtype) -> int:
    """The stored value that counts as 1. Published means and deviations are on that scale."""
    return 255 if dtype == torch.uint8 else 1


class Normalize(torch.nn.Module):
    """`(x - mean) / std` for each channel, in one pass. uint8 input counts as `x / 255`.

    A floating-point batch keeps its dtype. Any other takes the module's, which is `dtype` or what
    `.half()` or `.to()` made it. `mean` and `std` are never rounded, and are not in the state dict.
    """

    _like_output: Tensor

    def __init__(
        self, mean: Statistic, std: Statistic, *, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.mean, self.std = _numbers(mean), _numbers(std)
        if not all(map(math.isfinite, self.mean)) or not all(0 < s < math.inf for s in self.std):
            raise ValueError(
                f"Normalize needs a finite mean and a positive std, not {self.mean} and {self.std}"
            )
        if dtype is not None and not dtype.is_floating_point:
            raise ValueError(f"Normalize needs a floating-point dtype, not {dtype}")
        self.register_buffer("_like_output", torch.empty(0, dtype=dtype), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        dtype = input.dtype if input.is_floating_point() else self._like_output.dtype
        if isinstance(input, RaggedBatch):
            return _normalize_batch(input, *self._constants(input), dtype)
        wide = wide_type(dtype)
        constants = torch.tensor(self._constants(input), dtype=wide, device="cpu")
        center, scale = constants.to(input.device, non_blocking=True)[..., None, None]
        return ((input.to(wide) - center) * scale).to(dtype)

    def _constants(self, input: Tensor) -> tuple[list[float], list[float]]:
        misplaced = isinstance(input, RaggedBatch) and not holds_images(input._shape)
        if misplaced or input.dim() < 3 or input.is_complex():
            raise ValueError("Normalize needs real [N, C, H, W] images")
        channels, white = input.size(-3), white_level(input.dtype)
        if len(self.mean) not in (1, channels) or len(self.std) not in (1, channels):
            raise ValueError(
                f"Normalize has {len(self.mean)} means and {len(self.std)} deviations, but the "
                f"images have {channels} channels"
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
    batch: RaggedBatch, center: list[float], scale: list[float], dtype: torch.dtype
) -> RaggedBatch:
    _dynamo.check_traceable()
    with _compat.as_packed():
        images = nchw(batch, "Normalize")
        values = images.values
        if values.dtype == torch.uint8 or values.is_floating_point():
            return restored(standardize(values, center, scale, dtype), images)
        wide = wide_type(dtype)  # 16-bit pixels do not fit a 16-bit float.
        return restored(convert(standardize(values.to(wide), center, scale, wide), dtype), images)
