"""Pooling: by windows, to a size, and over whole images."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import result_of, wrap
from torchragged._ops import pool
from torchragged._ops.reduce import global_avg_pool, image_max
from torchragged._overrides.arguments import pair, planes
from torchragged._overrides.registry import Function, override
from torchragged._overrides.resample import resized
from torchragged._overrides.windows import dense_on_windows
from torchragged._packed import Packed, as_matrix, from_uniform, with_channels_of
from torchragged._shape.dim import has_dim, sides, source_geometry, table
from torchragged._shape.geometry import Geometry, window_rule
from torchragged._shape.shape import IMAGES
from torchragged._shape.tables import check_equal
from torchragged._subclass import unsupported


def _slide(
    source: Geometry, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, what: str
) -> tuple[Geometry, Any]:
    """The output's geometry, and the window as the pooling ops take it."""
    absent = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
    axes = list(
        zip(pair(kernel), pair(kernel if absent else stride), pair(dilation), pair(padding))
    )
    window = (*axes[0], axes[0][3], *axes[1], axes[1][3])
    if has_dim(window):
        return _slide_per_image(source, table(window, source.count, what), ceil, what)
    rules = []
    for size, step, spacing, pad in axes:
        if min(size, step, spacing) < 1 or not 0 <= pad <= size // 2:
            raise RuntimeError(
                f"{what}: kernel size, stride and dilation must be positive, and padding at most "
                "half of the kernel size"
            )
        shift = window_rule(size, step, spacing, 2 * pad)[1]
        # Rounding up, the last window must still start before the padding on its far side.
        rules.append((1, min(shift, pad) + step - 1 if ceil else shift, step))
    return source.affine(f"{what} with this kernel", rules[0], rules[1]), window


def _slide_per_image(
    source: Geometry, window: Tensor, ceil: bool, what: str
) -> tuple[Geometry, Tensor]:
    size, step, spacing, pad, _ = window.view(-1, 2, 5).unbind(2)
    check_equal(step, step.clamp(min=1), f"{what} needs a positive stride")
    check_equal(pad, pad.clamp(min=0).minimum(size // 2), f"{what} pads by at most half a kernel")
    shift = window_rule(size, step, spacing, 2 * pad)[1]
    if ceil:
        shift = shift.minimum(pad) + step - 1
    return Geometry.of((source.sizes + shift) // step, f"{what}'s output"), window


def _is_constant(argument: Any, value: int) -> bool:
    return not has_dim(pair(argument)) and pair(argument) == (value, value)


def _covers_image(input: Packed, kernel: Any, padding: Any, what: str) -> bool:
    """Whether the call says that the kernel is the image, as `x.shape[2:]` does."""
    geometry = source_geometry(*pair(kernel))
    if geometry is None or not _is_constant(padding, 0):
        return False
    # Geometries can be equal without being one object, which only eager mode could tell.
    input.geometry.check_same(geometry, f"{what} with a batch's H and W as its kernel")
    return True


def _as_1x1(rows: Tensor, input: Packed) -> Tensor:
    if input.shape.axes == IMAGES.axes:
        return rows.view(rows.shape[0], rows.shape[1], 1, 1)
    return result_of(from_uniform(with_channels_of(rows, input.values), input, (1, 1)))


def _global_average(input: Packed) -> Tensor:
    return _as_1x1(global_avg_pool(as_matrix(input.values), None, input.geometry.sizes), input)


def _global_max(input: Packed) -> Tensor:
    last_nan = True  # Which pooling gives the gradient to.
    return _as_1x1(image_max(as_matrix(input.values), input.geometry.sizes, last_nan)[0], input)


@override(F.max_pool2d, torch.max_pool2d)
@dense_on_windows
def max_pool2d(
    func: Function,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    what = "max_pool2d"
    if return_indices:
        unsupported("max_pool2d with return_indices")
    input = planes(input, what)
    if _covers_image(input, kernel_size, padding, what) and _is_constant(dilation, 1):
        return _global_max(input)
    values, source = input.values, input.geometry
    target, window = _slide(source, kernel_size, stride, padding, dilation, ceil_mode, what)
    result = pool.max_pool2d(as_matrix(values), source.sizes, target.sizes, target.pixels, window)
    return wrap(with_channels_of(result, values), target, input.shape.fresh())


@override(F.avg_pool2d)
@dense_on_windows
def avg_pool2d(
    func: Function,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    what = "avg_pool2d"
    input = planes(input, what)
    if divisor_override is None and _covers_image(input, kernel_size, padding, what):
        return _global_average(input)
    values, source = input.values, input.geometry
    target, window = _slide(source, kernel_size, stride, padding, 1, ceil_mode, what)
    sizes = source.sizes, target.sizes, target.pixels
    result = pool.avg_pool2d(as_matrix(values), *sizes, window, count_include_pad, divisor_override)
    return wrap(with_channels_of(result, values), target, input.shape.fresh())


def _adaptive(input: Any, size: Any, average: bool) -> Tensor:
    what = "adaptive_avg_pool2d" if average else "adaptive_max_pool2d"
    input = planes(input, what)
    height, width = pair(size)
    if height is None or width is None:
        own = sides(input.geometry)
        height, width = own[0] if height is None else height, own[1] if width is None else width
    if _is_constant((height, width), 1):
        return _global_average(input) if average else _global_max(input)
    op = pool.adaptive_avg_pool2d if average else pool.adaptive_max_pool2d
    return resized(input, height, width, what, op)


@override(F.adaptive_avg_pool2d)
@dense_on_windows
def adaptive_avg_pool2d(func: Function, input: Any, output_size: Any) -> Tensor:
    return _adaptive(input, output_size, average=True)


@override(F.adaptive_max_pool2d)
@dense_on_windows
def adaptive_max_pool2d(
    func: Function, input: Any, output_size: Any, return_indices: bool = False
) -> Tensor:
    if return_indices:
        unsupported("adaptive_max_pool2d with return_indices")
    return _adaptive(input, output_size, average=False)
