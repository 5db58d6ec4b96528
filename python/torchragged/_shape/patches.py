"""The plan that copies sliding patches out of images, and back.

The strided copy reads no element twice, but patches overlap. So the images are stacked in layers,
and each layer serves only those taps of the kernel that cannot meet.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchragged._shape.tables import host_op


class Taps(NamedTuple):
    """A kernel along one side."""

    kernel: int
    stride: int
    dilation: int

    def per_layer(self) -> int:
        return min(self.kernel, -(-self.stride // self.dilation))

    def layers(self) -> int:
        return -(-self.kernel // self.per_layer())

    def runs(self) -> list[tuple[int, int, int]]:
        """The first layer, the layers and the taps in each: of the full ones, and of the rest."""
        full, rest = divmod(self.kernel, self.per_layer())
        return [(0, full, self.per_layer()), (full, 1, rest)]


def _fake_plan(sizes: Tensor, *_: Any) -> Tensor:
    return sizes.new_empty(4 * sizes.shape[0], 3, 8)


@host_op("(Tensor sizes, Tensor counts, SymInt channels, int[] y, int[] x) -> Tensor", _fake_plan)
def patch_plan(
    sizes: Tensor, counts: Tensor, channels: int, y: Sequence[int], x: Sequence[int]
) -> Tensor:
    """From [layers, P, C] to [patches, C, kh, kw]. `counts` has each image's patches by side."""
    down, across = Taps(*y), Taps(*x)
    (heights, widths), (rows, columns) = sizes.numpy().T, counts.numpy().T
    areas, patches = heights * widths * channels, rows * columns
    line, layer, taps = widths * channels, areas.sum(), down.kernel * across.kernel
    # A step to the next tap and to the next layer: in the layers, and in the patches.
    tap_y, tap_x = (line * down.dilation, across.kernel), (channels * across.dilation, 1)
    layer_y = tap_y[0] * down.per_layer() + layer * across.layers(), tap_y[1] * down.per_layer()
    layer_x = tap_x[0] * across.per_layer() + layer, across.per_layer()
    starts = areas.cumsum() - areas, (patches.cumsum() - patches) * channels * taps
    plan = np.zeros((4, len(areas), 3, 8), np.int64)
    for part, (run_y, run_x) in zip(plan, itertools.product(down.runs(), across.runs())):
        loops = [
            (
                0,
                *[
                    at + run_y[0] * dy + run_x[0] * dx
                    for at, dy, dx in zip(starts, layer_y, layer_x)
                ],
            ),
            (rows, line * down.stride, columns * channels * taps),
            (columns, channels * across.stride, channels * taps),
            (channels, 1, taps),
            (run_y[1], *layer_y),
            (run_y[2], *tap_y),
            (run_x[1], *layer_x),
            (run_x[2], *tap_x),
        ]
        for column, loop in enumerate(loops):
            part[:, 0, column], part[:, 1, column], part[:, 2, column] = loop
    return torch.from_numpy(plan.reshape(-1, 3, 8))
