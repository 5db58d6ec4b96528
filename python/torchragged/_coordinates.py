"""Each pixel's place in its own image."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchragged import _compat, _dynamo
from torchragged._batch import RaggedBatch, contents, wrap
from torchragged._ops import sample
from torchragged._ops.reduce import wide_type
from torchragged._overrides.arguments import convert, refuse
from torchragged._packed import Packed
from torchragged._shape import shape as shapes
from torchragged._shape.dim import geometry_from, table


@_dynamo.never_a_frame
def coordinates(
    input: Tensor,
    *,
    normalized: bool = False,
    align_corners: bool = False,
    indexing: str = "xy",
    dims: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Each pixel's coordinates: `[N, 2, H, W]` for `[N, C, H, W]`, ragged if the input is.

    Volumes give `[N, 3, D, H, W]` and signals `[N, 1, L]`. The channels are x, y and z, as
    `grid_sample` takes them, or with `indexing="ij"` in the order of the dimensions. They count
    pixels from 0. If `normalized`, they run from -1 to 1: between the image's edges, or with
    `align_corners` between the centers of its first and last pixels.

    `dims` are one to three dimensions to measure. By default they are those after N and C, or the
    ragged ones of a batch without C, such as `[N, H, W]` masks. `dtype` is by default the input's,
    or torch's default where that is not floating-point.
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f"coordinates: indexing must be 'xy' or 'ij', not {indexing!r}")
    if dtype is None:
        dtype = input.dtype if input.is_floating_point() else torch.get_default_dtype()
    if normalized and not dtype.is_floating_point:
        raise ValueError(f"coordinates: normalized ones need a floating-point dtype, not {dtype}")
    units = (sample.CORNERS if align_corners else sample.EDGES) if normalized else sample.PIXELS
    if isinstance(input, RaggedBatch):
        _dynamo.check_traceable()
        with _compat.as_packed():
            return _of_batch(contents(input), dims, units, indexing, dtype)
    size = [input.shape[dim] for dim in _checked(range(2, input.dim()) if dims is None else dims)]
    sizes, pixels = table(size, 1, "coordinates"), torch.Size(size).numel()
    rows = _rows(sizes, pixels, units, indexing, dtype, input.device)
    return rows.T.reshape(len(size), *size).repeat(input.shape[0], *[1] * (len(size) + 1))


def _checked(dims: Sequence[int]) -> Sequence[int]:
    if not 1 <= len(dims) <= 3:
        raise ValueError(f"coordinates: measures 1 to 3 dimensions, not {len(dims)}; give `dims`")
    return dims


def _of_batch(
    packed: Packed, dims: Sequence[int] | None, units: int, indexing: str, dtype: torch.dtype
) -> Tensor:
    shape, count = packed.shape, packed.geometry.count
    if dims is None:
        has_channels = shape.rank > 2 and not shape.is_ragged(1)
        dims = [
            axis
            for axis in range(1, shape.rank)
            if (axis > 1 if has_channels else shape.is_ragged(axis))
        ]
    axes = shape.axes_at(list(_checked(dims)))
    if shape.axes[0] != shapes.BATCH and (count > 1 or shape.is_ragged(0) or packed.size(0) != 1):
        refuse("coordinates where dimension 0 is not N", packed)
    if 0 in axes:
        refuse("coordinates along dimension 0", packed)
    geometry = geometry_from([packed.size(axis) for axis in axes], count, "coordinates")
    rows = _rows(geometry.sizes, geometry.pixels, units, indexing, dtype, packed.values.device)
    return wrap(rows, geometry, shapes.spatial_shape(1, len(axes)))


def _rows(
    sizes: Tensor, pixels: int, units: int, indexing: str, dtype: torch.dtype, device: torch.device
) -> Tensor:
    count, sides = sizes.shape
    if sides == 1:
        sizes = torch.cat([torch.ones_like(sizes), sizes], 1)
    wide = wide_type(dtype) if dtype.is_floating_point else torch.float64
    matrix = torch.eye(sides, sizes.shape[1] + 1, dtype=wide, device=device)
    matrix = matrix if indexing == "xy" else matrix.flip(0)
    matrices = matrix.flatten().repeat(count, 1)
    return convert(sample.affine_grid(matrices, sizes, pixels, units), dtype)
