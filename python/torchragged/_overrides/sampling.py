"""Reading images at points and in boxes: `grid_sample`, `affine_grid` and RoIAlign."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat
from torchragged._batch import RaggedBatch, contents, result_of, wrap
from torchragged._ops import sample as ops
from torchragged._ops.reduce import wide_type
from torchragged._overrides import autocast
from torchragged._overrides.arguments import convert, dense, features, nchw, refuse, stacks
from torchragged._overrides.composing import rank_of
from torchragged._overrides.registry import Function, override
from torchragged._packed import Packed, channels_first, from_plain, permute, to_plain
from torchragged._shape import shape as shapes
from torchragged._shape.dim import count_of, geometry_from, has_dim, show_sizes, table
from torchragged._subclass import DIM_OVERRIDES, UNGUARDED_OVERRIDES, unsupported

_GRID_SAMPLE = "grid_sample"


def _aligned(align_corners: bool | None, what: str) -> bool:
    if align_corners is None and not is_dynamo_compiling():
        warnings.warn(
            f"torchragged: as in torch, {what} takes align_corners=False unless it is given",
            stacklevel=2,
        )
    return bool(align_corners)


def _operands(input: Tensor, grid: Tensor) -> tuple[Tensor, Tensor, Packed]:
    """The input's [P, K, C] or [P, C] values and its sizes, and the grid.

    Each image has K entries in dimension 0, as it has where heads or groups are folded into that.
    """
    what, sides = _GRID_SAMPLE, rank_of(input) - 2
    if has_dim([input, grid]):
        unsupported(f"{what} with a size in this position")
    if sides not in (2, 3) or rank_of(grid) != sides + 2:
        raise RuntimeError(
            f"{what}: the input and the grid must both have 4 or both 5 dimensions, but they have "
            f"{sides + 2} and {rank_of(grid)}"
        )
    images = stacks(input, what, sides) if isinstance(input, RaggedBatch) else None
    if isinstance(grid, RaggedBatch):
        points = features(contents(grid), -1, sides, what)
        if points.shape.is_ragged(0) or points.shape.batch_axis() not in (0, None):
            refuse(f"{what} with a grid that does not start with the images", points)
    else:
        points = _from_plain(grid, images)
    if points.size(sides + 1) != sides:
        raise RuntimeError(f"{what}: the grid must end in {sides}, but is {points.describe()}")
    if images is not None:
        _check_same_images(images, points)
        return images.values, images.geometry.sizes, points
    count, stack = points.geometry.count, points.static_size(0)
    channels, *size = input.shape[1:]
    values = _from_plain(input, points).values.reshape(count, stack, channels, math.prod(size))
    return values.movedim(3, 1).flatten(0, 1), table(size, count, what), points


def _from_plain(tensor: Tensor, like: Any) -> Packed:
    return from_plain(tensor, like, True, _GRID_SAMPLE)


def _check_same_images(images: Packed, points: Packed) -> None:
    images.geometry.check_count(points.geometry, _GRID_SAMPLE)
    own, other = [shapes.unnamed(packed.shape.axes[0]) for packed in (images, points)]
    if images.size(0) != points.size(0) or (own != other and images.geometry.count > 1):
        raise RuntimeError(
            f"{_GRID_SAMPLE}: dimension 0 does not hold the same images in an input of shape "
            f"{images.describe()} and a grid of shape {points.describe()}"
        )


def _sampled_dtype(values: Tensor, grid: Tensor) -> torch.dtype:
    device = "cuda" if values.is_cuda else "cpu"
    dtypes = values.dtype, grid.dtype
    castable = all(dtype.is_floating_point and dtype != torch.float64 for dtype in dtypes)
    if castable and torch.is_autocast_enabled(device):
        return torch.promote_types(*dtypes) if values.is_cuda else torch.float32
    if values.dtype != grid.dtype:
        raise RuntimeError(
            f"{_GRID_SAMPLE}: the input has dtype {values.dtype}, but the grid has {grid.dtype}"
        )
    return values.dtype


def _sample(input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    values, sizes, points = _operands(input, grid)
    dtype, sides = _sampled_dtype(values, points.values), sizes.shape[1]
    coordinates = convert(points.values, wide_type(values.dtype))
    rows, stack, channels = coordinates.shape[0], points.static_size(0), values.shape[-1]
    in_row = math.prod(coordinates.shape[1 + len(points.shape.packed_axes([0])) : -1])
    areas = points.geometry.areas()
    settings = [mode, padding, int(align_corners), *[0] * sides]
    options = sizes, torch.stack([areas, torch.full_like(areas, in_row)], 1), settings
    if values.dim() == coordinates.dim() == 2:
        samples = ops.sample(values, coordinates, *options)
    else:
        layers = values.reshape(values.shape[0], stack, channels).unbind(1)
        grids = coordinates.reshape(rows, stack, in_row, sides).unbind(1)
        parts = [
            ops.sample(layer, own.flatten(0, 1), *options).view(rows, in_row, channels)
            for layer, own in zip(layers, grids)
        ]
        samples = parts[0] if stack == 1 else torch.stack(parts, 1)
        samples = samples.view(*coordinates.shape[:-1], channels)
    result = points.like(convert(samples, dtype))
    if not isinstance(grid, RaggedBatch) and points.shape.batch_axis() is not None:
        return channels_first(to_plain(result)[0])
    return result_of(permute(result, (0, sides + 1, *range(1, sides + 1))).unlinked())


@override(F.grid_sample)
def grid_sample(
    func: Function,
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    for name, value, known in ("mode", mode, ops.MODES), ("padding", padding_mode, ops.PADDINGS):
        if value not in known:
            raise ValueError(f"grid_sample: unknown {name} {value!r}; choose from {list(known)}")
    codes = ops.MODES.index(mode), ops.PADDINGS.index(padding_mode)
    return _sample(input, grid, *codes, _aligned(align_corners, _GRID_SAMPLE))


@override(torch.grid_sampler, torch.grid_sampler_2d, torch.grid_sampler_3d)
def grid_sampler(
    func: Function,
    input: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Tensor:
    return _sample(input, grid, interpolation_mode, padding_mode, align_corners)


@override(F.affine_grid, torch.affine_grid_generator, table=DIM_OVERRIDES)
def affine_grid(
    func: Function, theta: Tensor, size: Sequence[Any], align_corners: bool | None = None
) -> Tensor:
    what, sides = "affine_grid", len(size) - 2
    if has_dim([theta, *size[:2]]) or not has_dim(size):
        unsupported(f"{what} with a batch's sizes anywhere but after N and C")
    if sides not in (2, 3) or theta.shape != (size[0], sides, sides + 1):
        raise ValueError(
            f"{what} takes [N, 2, 3] for a size [N, C, H, W] or [N, 3, 4] for [N, C, D, H, W], "
            f"not {show_sizes(theta.shape)} for {show_sizes(size)}"
        )
    if not theta.is_floating_point():
        raise ValueError(f"{what}: theta must be floating-point, not {theta.dtype}")
    count, matrices = count_of(size), convert(theta, wide_type(theta.dtype))
    geometry = geometry_from(size[2:], count, what, images=True)
    units = ops.CORNERS if _aligned(align_corners, what) else ops.EDGES
    is_batch = size[0] == count  # Otherwise, as with torch.zeros, each image has a whole tensor.
    matrices = matrices.flatten(1) if is_batch else matrices.flatten().expand(count, -1)
    grid = ops.affine_grid(matrices, geometry.sizes, geometry.pixels, units)
    grid = convert(grid, autocast.convolution_dtype(theta))  # torch's is a matrix product.
    if not is_batch:
        grid = grid.view(geometry.pixels, size[0], sides)
    axes = [shapes.BATCH if is_batch else ".", *["#"] * sides, "."]
    return wrap(grid, geometry, shapes.spelled(axes, [0] * sides))


# By name, since torchvision may be imported later or never.
@override("roi_align", "roi_align.default", table=UNGUARDED_OVERRIDES)
def roi_align(
    func: Function,
    input: Any,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    what, bins = "roi_align", (pooled_height, pooled_width)
    with _compat.as_packed():
        images = nchw(input, what)
        if images.shape.axes[0] != shapes.BATCH and images.geometry.count > 1:
            refuse(f"{what} of anything but [N, C, H, W]", images)
        if has_dim([dense(rois, what), spatial_scale, *bins, sampling_ratio]):
            unsupported(f"{what} with a setting for each image")
        values, source = images.values, images.geometry
        boxes = convert(rois.detach(), wide_type(values.dtype))
        if values.is_cuda and boxes.dim() == 2:  # The op checks this where it need not wait.
            owners = boxes[:, 0]
            exist = ((owners >= 0) & (owners < source.count)).all()
            _compat.assert_async(exist, "roi_align: a box is for an image that the batch lacks")
        settings = *bins, float(spatial_scale), sampling_ratio, bool(aligned)
        pooled = ops.pool_boxes(values, boxes, source.sizes, values.shape[0], False, *settings)
        return channels_first(
            convert(pooled, values.dtype).view(boxes.shape[0], *bins, values.shape[1])
        )
