"""The ways to hand images of different sizes to a layer. Dense inputs are channels-last.

Inputs are built before the clock starts, so no rival pays for its padding, sorting or tiling.
"""

import functools
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from benchmarks.workloads import STEPS, Sizes, Workload, pixels
from torchragged import RaggedBatch

RIVALS = ["yardstick", "loop", "padded", "bucketed"]
CHANNELS_FIRST = "yardstick NCHW"  # On some CPUs PyTorch trains faster this way.


@functools.cache
def _noise_block(device: torch.device, dtype: torch.dtype) -> Tensor:
    # Its length is prime, so the repeats line up with no row or channel.
    return torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def noise(count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A new buffer, the same on every call. Drawing it anew would take longer than most layers."""
    block = _noise_block(device, dtype)
    whole, rest = divmod(int(count), len(block))
    return torch.cat([block] * whole + [block[:rest]])


def step_sizes(workload: Workload, rival: str, index: int, row: str) -> Sizes:
    """Each row starts at another batch, so that an earlier row does not warm its shapes."""
    if rival in ("yardstick", CHANNELS_FIRST):
        return workload.yardstick
    batches = workload.buckets if rival == "bucketed" else workload.batches
    return batches[(zlib.crc32(row.encode()) + index) % STEPS]


def _split(values: Tensor, sizes: Sizes) -> list[Tensor]:
    parts = values.split(sizes.prod(1).tolist())
    return [part.view(h, w, -1) for part, (h, w) in zip(parts, sizes.tolist())]


def _shelves(cells: Sizes, width: int) -> Sizes:
    corners, top, left, bottom = np.zeros_like(cells), 0, 0, 0
    for index in np.argsort(-cells[:, 0], kind="stable"):
        if left + cells[index, 1] > width:
            top, left = bottom, 0
        corners[index] = top, left
        left, bottom = left + cells[index, 1], max(bottom, top + cells[index, 0])
    return corners


def canvas_corners(sizes: Sizes, gutter: int, stride: int) -> Sizes:
    """Where each image starts on the smallest of several shelf packings, on the stride's grid."""
    cells = -(-(sizes + gutter) // stride) * stride
    widths = np.geomspace(cells[:, 1].max(), cells[:, 1].sum(), 24).round()
    packings = [_shelves(cells, width) for width in widths]
    return min(packings, key=lambda corners: (corners + sizes).max(0).prod())


def arrange(
    rival: str, values: Tensor, sizes: Sizes, gutter: int = 0, stride: int = 1
) -> list[Tensor]:
    """The inputs of one step, from packed `[P, C]` values."""
    if rival == "ragged":
        return [RaggedBatch.from_packed(values, sizes)]
    if rival == CHANNELS_FIRST:
        return [arrange("yardstick", values, sizes)[0].contiguous()]
    images, channels = _split(values, sizes), values.shape[1]
    if rival == "loop":
        grids = [image[None] for image in images]
    elif rival == "yardstick":
        grids = [values.view(len(sizes), *images[0].shape)]
    elif rival == "canvas":
        corners = canvas_corners(sizes, gutter, stride)
        grids = [values.new_zeros(1, *(corners + sizes).max(0), channels)]
        for image, (y, x), (h, w) in zip(images, corners, sizes):
            grids[0][0, y : y + h, x : x + w] = image
    else:
        grids = [values.new_zeros(len(sizes), *sizes.max(0), channels)]
        for image, slot, (h, w) in zip(images, grids[0], sizes):
            slot[:h, :w] = image
    return [grid.permute(0, 3, 1, 2) for grid in grids]


def packed_noise(sizes: Sizes, channels: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return noise(pixels(sizes) * channels, device, dtype).view(-1, channels)


def each_image(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The results of a ragged batch or of a loop, as one tensor an image."""
    return [image.detach() for output in outputs for image in output.unbind()]
