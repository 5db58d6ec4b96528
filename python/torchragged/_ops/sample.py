"""Ops that read images at points and in boxes, and the one that makes grids of points.

Only the images may be 16-bit. Grids, boxes, gradients and results are of their wide type.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._ops.reduce import image_sum, wide_type
from torchragged._ops.registration import Gradients, Saved, register

# In the order of the enums in csrc/common/sample.h.
MODES = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection")
EDGES, CORNERS, PIXELS = range(3)

_FIRST_ORDER = 3  # A sampler's settings are the mode, the padding, align_corners and the orders.


def _fake_sample(x: Tensor, grid: Tensor, *rest: Any) -> Tensor:
    return grid.new_empty(grid.shape[0], x.shape[1])


def _fake_spread(grad: Tensor, *rest: Any) -> Tensor:
    return grad.new_empty(rest[-1], grad.shape[1])


def _fake_slopes(x: Tensor, grad: Tensor, grid: Tensor, *rest: Any) -> Tensor:
    return grid.new_empty(grid.shape)


def _save_sample(ctx: Any, inputs: Saved, output: Tensor) -> None:
    x, grid, sizes, counts, ctx.settings = inputs
    ctx.pixels, ctx.dtype = x.shape[0], x.dtype
    ctx.save_for_backward(x if grid.requires_grad else None, grid, sizes, counts)


def _sample_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    (x, *points), needs = saved, ctx.needs_input_grad
    return (
        _spread(grad, *points, ctx.settings, ctx.pixels).to(ctx.dtype) if needs[0] else None,
        _grid_gradient(x, grad, points, ctx.settings) if needs[1] else None,
    )


def _save_spread(ctx: Any, inputs: Saved, output: Tensor) -> None:
    ctx.settings = inputs[4]
    ctx.save_for_backward(*inputs[:4])


def _spread_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    (samples, *points), needs = saved, ctx.needs_input_grad
    return (
        sample(grad, *points, ctx.settings) if needs[0] else None,
        _grid_gradient(grad, samples, points, ctx.settings) if needs[1] else None,
    )


def _grid_gradient(
    x: Tensor, grad: Tensor, points: list[Tensor], settings: Sequence[int]
) -> Tensor:
    if MODES[settings[0]] == "nearest":
        return torch.zeros_like(points[0])
    if not torch.is_grad_enabled():
        return _slopes(x, grad, *points, settings)
    # A derivative of the samples is the same op, and so has derivatives of its own.
    slopes = []
    for axis in range(_FIRST_ORDER, len(settings)):
        derived = [value + (place == axis) for place, value in enumerate(settings)]
        slopes.append((sample(x, *points, derived) * grad).sum(1))
    return torch.stack(slopes, 1)


def _fake_affine(matrices: Tensor, sizes: Tensor, pixels: int, units: int) -> Tensor:
    return matrices.new_empty(pixels, matrices.shape[1] // (sizes.shape[1] + 1))


def _save_affine(ctx: Any, inputs: Saved, output: Tensor) -> None:
    _, sizes, ctx.pixels, ctx.units = inputs
    ctx.save_for_backward(sizes)


def _affine_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    (sizes,) = saved
    count, axes = sizes.shape
    lines = torch.stack([sizes[:, :-1].prod(1), sizes[:, -1]], 1)
    columns = []
    for unit in torch.eye(axes, axes + 1, dtype=grad.dtype, device=grad.device):
        coordinate = affine_grid(unit.repeat(count, grad.shape[1]), sizes, ctx.pixels, ctx.units)
        columns.append(image_sum(grad, coordinate, lines))
    return (torch.stack([*columns, image_sum(grad, None, lines)], 2).flatten(1),)


def _fake_boxes(x: Tensor, boxes: Tensor, sizes: Tensor, *rest: Any) -> Tensor:
    pixels, transposed, height, width, *_ = rest
    rows = pixels if transposed else boxes.shape[0] * height * width
    return x.new_empty(rows, x.shape[1], dtype=wide_type(x.dtype))


def _save_boxes(ctx: Any, inputs: Saved, output: Tensor) -> None:
    x, boxes, sizes, ctx.pixels, ctx.transposed, *ctx.settings = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(boxes, sizes)


def _boxes_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    return (pool_boxes(grad, *saved, ctx.pixels, not ctx.transposed, *ctx.settings).to(ctx.dtype),)


# (x, grid, sizes, counts, settings) -> [points, C]. Each row of `counts` has two factors of an
# image's number of points.
sample = register("sample", _fake_sample, _save_sample, _sample_backward)
_spread = register("spread_samples", _fake_spread, _save_spread, _spread_backward)
_slopes = register("sample_slopes", _fake_slopes)
# (matrices, sizes, pixels, units) -> [P, C], from a flattened [C, sides + 1] for each image.
affine_grid = register("affine_grid", _fake_affine, _save_affine, _affine_backward)
# (x, boxes, sizes, pixels, transposed, height, width, scale, samples, aligned) -> [bins, C]
pool_boxes = register("pool_boxes", _fake_boxes, _save_boxes, _boxes_backward)
