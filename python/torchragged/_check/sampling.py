"""The cases of `check` that read images at points and in boxes, and those of `nn.Resize`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch
from torchragged._check.oracle import Case
from torchragged._overrides.sampling import roi_align
from torchragged.nn import Resize

_BINS, _SAMPLES = (2, 3), 2
# x1, y1, x2 and y2. Their samples stay clear of the bound past which they would read zero.
_BOXES = (0.25, 0.5, 3.25, 2.5), (-3.0, -1.5, 9.0, 6.5), (1.0, 0.0, 2.5, 1.0)


def _grid_sample(x: Tensor, mode: str, padding: str) -> Tensor:
    """The first channels are the grid, moved to values that no dtype rounds and off every kink."""
    flow = x[:, :2]
    fixed = ((flow.detach().clamp(-1.5, 1.5) * 32).floor() * 2 + 1) / 64
    grid = (fixed + (flow - flow.detach())).permute(0, 2, 3, 1)
    return F.grid_sample(x[:, 2:], grid, mode, padding, align_corners=False)


def _affine_grid(x: Tensor, theta: Tensor) -> Tensor:
    grid = F.affine_grid(theta.expand(len(x), -1, -1), x.shape, align_corners=False)  # type: ignore[arg-type]
    return grid.permute(0, 3, 1, 2) + x


def _roi_align(x: RaggedBatch) -> Tensor:
    rows = [(index, *box) for index in range(len(x)) for box in _BOXES]
    boxes = torch.tensor(rows, dtype=torch.float64).to(x.device)
    pooled = roi_align(roi_align, x, boxes, 1.0, *_BINS, _SAMPLES, False)
    return pooled.unflatten(0, (len(x), -1))


def _bin_weights(start: float, end: float, bins: int, length: int) -> Tensor:
    """[bins, length]: each pixel's share in each bin."""
    steps = (torch.arange(bins * _SAMPLES, dtype=torch.float64) + 0.5) / (bins * _SAMPLES)
    places = (start + (end - start) * steps)[:, None]
    tents = (1 - (places.clamp(0, length - 1) - torch.arange(length)).abs()).clamp(min=0)
    return (tents * ((places >= -1) & (places <= length))).view(bins, _SAMPLES, -1).mean(1)


def _boxes_by_products(x: Tensor) -> Tensor:
    (height, width), pooled = x.shape[2:], []
    for left, top, right, bottom in _BOXES:
        rows = _bin_weights(top, bottom, _BINS[0], height)
        pooled.append(rows @ x @ _bin_weights(left, right, _BINS[1], width).T)
    return torch.stack(pooled, 1)


def _doubled_bytes(x: Tensor) -> Tensor:
    """Doubling the sides of multiples of 16 needs no rounding, which differs between devices."""
    pixels = (x.abs().clamp(max=3) * 4).to(torch.uint8) * 16
    if isinstance(x, RaggedBatch):
        return Resize((8, 8))(pixels).to(x.dtype)
    return F.interpolate(pixels.double(), (8, 8), mode="bilinear")


CASES = [
    *[
        Case(f"{mode}, {padding}", partial(_grid_sample, mode=mode, padding=padding), channels)
        for mode, padding, channels in [
            ("bilinear", "zeros", 5),
            ("bilinear", "reflection", 42),
            ("nearest", "border", 5),
            ("bicubic", "reflection", 10),
        ]
    ],
    Case("affine_grid", _affine_grid, 2, ((2, 3),)),
    *[
        Case(f"RoIAlign, {c} channels", _roi_align, c, reference=_boxes_by_products)
        for c in (3, 40)
    ],
]
RESIZING = [Case("bytes", _doubled_bytes, 3, sizes=((4, 4), (8, 4), (4, 8)), backward=False)]
