"""A convolution with a kernel for each image, which dense code writes with the images as groups."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, contents
from torchragged._overrides.composing import call
from torchragged._shape.dim import sides
from torchragged._shape.shape import BATCH


def has_images_as_groups(input: Any, groups: int) -> bool:
    """Whether it is [1, N * C, H, W], with whole groups in each image."""
    if not isinstance(input, RaggedBatch) or input._shape.batch_axis() != 1:
        return False
    packed = contents(input)
    shape, count = packed.shape, packed.geometry.count
    if shape.rank != 4 or shape.axes[1][0] != BATCH or shape.is_ragged(1) or count == 1:
        return False
    return shape.is_channel(0) and packed.is_one(0) and groups % count == 0


def convolve_each(
    input: RaggedBatch, weight: Tensor, bias: Any, axes: Sequence[Sequence[int]], groups: int
) -> Tensor:
    """As a product of each image's kernels and its patches."""
    packed = contents(input)
    count, (_, channels, height, width) = packed.geometry.count, packed.sizes()
    if weight.shape[1] * groups != channels or weight.shape[0] % groups != 0:
        raise RuntimeError(
            f"conv2d: a weight of {list(weight.shape)} in {groups} groups does not fit "
            f"{packed.describe()}"
        )
    kernel, stride, dilation, before, after = zip(*axes)
    images = call(torch.reshape, input, (count, channels // count, height, width))
    images = call(F.pad, images, (before[1], after[1], before[0], after[0]))
    patches = call(F.unfold, images, kernel, dilation, 0, stride)
    output_sides = sides(contents(patches).geometry)
    patches = call(torch.unflatten, patches, 1, (groups // count, -1))
    kernels = weight.reshape(count, groups // count, weight.shape[0] // groups, -1)
    output = call(torch.flatten, call(torch.matmul, kernels, patches), 1, 2)
    if bias is not None:
        output = call(torch.add, output, bias.view(count, -1, 1).to(contents(output).values.dtype))
    output = call(torch.unflatten, output, 2, output_sides)
    return call(torch.unsqueeze, call(torch.flatten, output, 0, 1), 0)
