"""A convolution with a kernel for each image, which dense code writes with the images as groups."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, wrap
from torchragged._matching import expand_rows
from torchragged._ops.item_conv import OUTPUT, item_conv
from torchragged._overrides import autocast
from torchragged._overrides.arguments import planes
from torchragged._overrides.composing import call
from torchragged._packed import as_matrix
from torchragged._shape.geometry import window_rule
from torchragged._shape.shape import BATCH, spelled


def has_images_as_groups(input: Any, groups: int) -> bool:
    """Whether it is [1, N * C, ...], with whole groups in each image."""
    if not isinstance(input, RaggedBatch) or input._shape.batch_axis() != 1:
        return False
    packed = contents(input)
    shape, count = packed.shape, packed.geometry.count
    if shape.axes[1][0] != BATCH or shape.is_ragged(1) or count == 1:
        return False
    return shape.is_channel(0) and packed.is_one(0) and groups % count == 0


def convolve_each(
    input: RaggedBatch, weight: Tensor, bias: Any, axes: Sequence[Sequence[int]], groups: int
) -> Tensor:
    """`axes` has the kernel, stride, dilation and padding before and after, for each side."""
    what, sides = f"conv{len(axes)}d", len(axes)
    _, stride, dilation, padding, _ = [list(setting) for setting in zip(*axes)]
    extra = [amount for axis in axes[::-1] for amount in (0, axis[4] - axis[3])]
    images = planes(call(F.pad, input, extra) if any(extra) else input, what, 2 + sides, sides)
    source, count = images.geometry, images.geometry.count
    values, weight, bias = autocast.for_convolution(as_matrix(images.values), weight, bias)
    if weight.shape[1] * groups != values.shape[1] * count or weight.shape[0] % groups != 0:
        raise RuntimeError(
            f"{what}: a weight of {list(weight.shape)} in {groups} groups does not fit "
            f"{images.describe()}"
        )
    rules = [window_rule(size, step, gap, 2 * before) for size, step, gap, before, _ in axes]
    target, weight = (
        source.affine(f"{what} with this kernel", *rules),
        weight.unflatten(0, (count, -1)),
    )
    output = item_conv(
        values, weight, source.sizes, target.sizes, stride, padding, dilation, groups // count,
        OUTPUT, [target.pixels, weight.shape[1]],
    )  # fmt: skip
    if bias is not None:
        output = output + expand_rows(bias.reshape(count, weight.shape[1]), target)
    return wrap(output.unsqueeze(1), target, spelled([".", BATCH + ".", *"#" * sides], [0] * sides))
