"""Pooling of signals, images and volumes: by windows, to a size, and over whole items."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, result_of, wrap
from torchragged._ops import pool
from torchragged._ops.reduce import global_avg_pool, image_max
from torchragged._overrides import autocast
from torchragged._overrides.arguments import along_channel, batch_of, per_side, planes
from torchragged._overrides.composing import call
from torchragged._overrides.registry import Function, named, override
from torchragged._overrides.resample import resized
from torchragged._overrides.windows import dense_on_windows
from torchragged._packed import (
    Packed,
    as_matrix,
    from_uniform,
    with_channels_of,
    with_constant_length,
)
from torchragged._shape import dim
from torchragged._shape.dim import has_dim, source_geometry, table
from torchragged._shape.geometry import Geometry, window_rule
from torchragged._shape.shape import rule_of_settings, spatial_shape
from torchragged._shape.tables import check_equal, common_value, require
from torchragged._subclass import Handler, name_of, unsupported


def of_every_rank(*names: str) -> list[Function]:
    """The functions whose names have 1, 2 or 3 in place of "{}"."""
    return named(" ".join(name.format(sides) for name in names for sides in (1, 2, 3)), [torch, F])


def name_and_sides(func: Function) -> tuple[str, int]:
    name = name_of(func)
    return name, 1 if "1d" in name else 2 if "2d" in name else 3


def _with_constant_end(input: RaggedBatch, sides: int, what: str) -> Packed | None:
    """With the pooled dimensions as channels, if it is others that are ragged. In the [N, W, C, H]
    of text lines, H counts as constant if it is so in this batch."""
    shape = input._shape
    first = shape.rank - sides
    if first != 2 or (sides > 1 and not shape.is_ragged(1)) or (sides == 1 and shape.is_ragged(2)):
        return None
    packed = contents(input)
    for axis in range(first, shape.rank):
        if packed.shape.is_ragged(axis):
            length = common_value(packed.lengths(axis))
            if length < 0:
                return None
            message = f"{what}: dimension {axis} of {{image}} is {{}} long, unlike that of others"
            packed = with_constant_length(packed, axis, length, message)
        packed = along_channel(packed, axis, what)[0]
    return packed


def _pooling(handler: Handler) -> Handler:
    """Windows are dense samples. And along dimensions of constant length, such as the features of
    tokens, torch's own function runs on the packed values."""
    on_sides = dense_on_windows(handler)

    @functools.wraps(handler)
    def either(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
        what, sides = name_and_sides(func)
        packed = _with_constant_end(batch_of(input, what), sides, what)
        if packed is None:
            return on_sides(func, input, *args, **kwargs)
        values = packed.values
        pooled = func(values.flatten(0, -1 - sides).unsqueeze(1), *args, **kwargs)
        parts = [pooled] if isinstance(pooled, Tensor) else pooled
        outer = values.shape[:-sides]
        results = [wrap(*packed.like(p.view(*outer, *p.shape[2:]))) for p in parts]
        return results[0] if isinstance(pooled, Tensor) else tuple(results)

    return either


def _items(input: Any, what: str, sides: int) -> Packed:
    packed = planes(input, what, None, sides)
    return packed.like(autocast.for_op("pool3d", packed.values)) if sides == 3 else packed


def stride_or_kernel(stride: Any, kernel: Any) -> Any:
    absent = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
    return kernel if absent else stride


def _slide(
    source: Geometry, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, what: str
) -> tuple[Geometry, Any]:
    """The output's geometry, and the window as the pooling ops take it."""
    window, rules = _sliding(len(source.ones), kernel, stride, padding, dilation, ceil, what)
    if rules is None:
        return _slide_per_image(source, table(window, source.count, what), ceil, what)
    return source.affine(f"{what} with this kernel", *rules), window


@rule_of_settings
def _sliding(
    sides: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, what: str
) -> tuple[tuple[Any, ...], Any]:
    """The window and, unless it differs from image to image, what `Geometry.affine` takes."""
    settings = kernel, stride_or_kernel(stride, kernel), dilation, padding
    axes = list(zip(*[per_side(setting, sides) for setting in settings]))
    window = tuple([field for axis in axes for field in (*axis, axis[3])])
    if has_dim(window):
        return window, None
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
    return window, tuple(rules)


def _slide_per_image(
    source: Geometry, window: Tensor, ceil: bool, what: str
) -> tuple[Geometry, Tensor]:
    size, step, spacing, pad, _ = window.view(-1, len(source.ones), 5).unbind(2)
    check_equal(step, step.clamp(min=1), f"{what} needs a positive stride")
    check_equal(pad, pad.clamp(min=0).minimum(size // 2), f"{what} pads by at most half a kernel")
    shift = window_rule(size, step, spacing, 2 * pad)[1]
    if ceil:
        shift = shift.minimum(pad) + step - 1
    return Geometry.of((source.sizes + shift) // step, f"{what}'s output"), window


def _pooled(input: Packed, target: Geometry, op: Callable[..., Any], *options: Any) -> Any:
    values, shape = input.values, input.shape.fresh()
    result = op(as_matrix(values), input.geometry.sizes, target.sizes, target.pixels, *options)
    if isinstance(result, Tensor):
        return wrap(with_channels_of(result, values), target, shape)
    return tuple([wrap(with_channels_of(part, values), target, shape) for part in result])


def _is_constant(argument: Any, value: int, sides: int) -> bool:
    settings = per_side(argument, sides)
    return not has_dim(settings) and settings == (value,) * sides


def _covers_image(input: Packed, kernel: Any, padding: Any, what: str) -> bool:
    """Whether the call says that the kernel is the image, as `x.shape[2:]` does."""
    sides = len(input.shape.fixed)
    geometry = source_geometry(*per_side(kernel, sides))
    if geometry is None or not _is_constant(padding, 0, sides):
        return False
    # Geometries can be equal without being one object, which only eager mode could tell.
    input.geometry.check_same(geometry, f"{what} with a batch's sides as its kernel")
    return True


def _as_one_pixel(rows: Tensor, input: Packed) -> Tensor:
    ones = (1,) * len(input.shape.fixed)
    if input.shape.axes == spatial_shape(1, len(ones)).axes:
        return rows.view(rows.shape[0], rows.shape[1], *ones)
    return result_of(from_uniform(with_channels_of(rows, input.values), input, ones))


def _global_average(input: Packed) -> Tensor:
    sizes = input.geometry.lines().sizes
    return _as_one_pixel(global_avg_pool(as_matrix(input.values), None, sizes), input)


def _global_max(input: Packed, with_indices: bool) -> Any:
    last_nan = True  # Which pooling gives the gradient to.
    maxima, rows = image_max(as_matrix(input.values), input.geometry.lines().sizes, last_nan)
    result = _as_one_pixel(maxima, input)
    return (result, _as_one_pixel(rows.long(), input)) if with_indices else result


@override(*of_every_rank("max_pool{}d", "max_pool{}d_with_indices"))
@_pooling
def max_pool(
    func: Function,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    what, sides = name_and_sides(func)
    with_indices = return_indices or what.endswith("indices")
    input = _items(input, what, sides)
    if _covers_image(input, kernel_size, padding, what) and _is_constant(dilation, 1, sides):
        return _global_max(input, with_indices)
    target, window = _slide(input.geometry, kernel_size, stride, padding, dilation, ceil_mode, what)
    op = pool.max_pool_with_indices if with_indices else pool.max_pool
    return _pooled(input, target, op, window)


def max_pool_of_images(
    values: Tensor,
    source: Geometry,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[Tensor, Geometry] | None:
    """For the shortcut. None with indices, or with a window that differs from image to image."""
    window, rules = _sliding(2, kernel_size, stride, padding, dilation, ceil_mode, "max_pool2d")
    if return_indices or rules is None:
        return None
    target = source.affine("max_pool2d with this kernel", *rules)
    return pool.max_pool(values, source.sizes, target.sizes, target.pixels, window), target


def _require_whole_kernel(source: Geometry, kernel: Any, what: str) -> None:
    """Of volumes torch asks this, even where padding would make room."""
    fits = (source.sizes >= table(per_side(kernel, 3), source.count, what)).all(1)
    message = f"{what} with this kernel: {{image}}, which is {{}}x{{}}x{{}} here, is too small"
    require(fits, message, *source.sizes.unbind(1))


@override(*of_every_rank("avg_pool{}d"))
@_pooling
def avg_pool(
    func: Function,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    what, sides = name_and_sides(func)
    input = _items(input, what, sides)
    if divisor_override is None and _covers_image(input, kernel_size, padding, what):
        return _global_average(input)
    target, window = _slide(input.geometry, kernel_size, stride, padding, 1, ceil_mode, what)
    if sides == 3 and (ceil_mode or not _is_constant(padding, 0, sides)):
        _require_whole_kernel(input.geometry, kernel_size, what)
    return _pooled(input, target, pool.avg_pool, window, count_include_pad, divisor_override)


@override(*of_every_rank("lp_pool{}d"))
@_pooling
def lp_pool(
    func: Function,
    input: Any,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Tensor:
    what, sides = name_and_sides(func)
    if isinstance(norm_type, RaggedBatch):
        unsupported(f"{what} with a RaggedBatch as norm_type")
    if norm_type == 0:
        raise ValueError(f"{what}: norm_type must not be zero")
    if abs(norm_type) == math.inf:
        sign, maximum = math.copysign(1, norm_type), getattr(F, f"max_pool{sides}d")
        sizes = call(torch.mul, call(torch.abs, input), sign)
        largest = max_pool(maximum, sizes, kernel_size, stride, 0, 1, ceil_mode)
        return call(torch.mul, largest, sign)
    powers, average = call(torch.pow, input, norm_type), getattr(F, f"avg_pool{sides}d")
    mean = avg_pool(average, powers, kernel_size, stride, 0, ceil_mode)
    # As in torch, a window of zeros passes no gradient back, where the root's would be infinite.
    total = call(torch.mul, call(torch.sign, mean), call(torch.relu, call(torch.abs, mean)))
    area = per_side(kernel_size, sides)[0]
    for length in per_side(kernel_size, sides)[1:]:
        area = call(torch.mul, area, length) if has_dim([area, length]) else area * length
    return call(torch.pow, call(torch.mul, total, area), 1 / norm_type)


def _output_sizes(input: Packed, size: Any) -> tuple[Any, ...]:
    """None stands for the input's own."""
    sizes = per_side(size, len(input.shape.fixed))
    if not any(size is None for size in sizes):
        return sizes
    own = dim.sides(input.geometry)
    return tuple([length if size is None else size for size, length in zip(sizes, own)])


@override(*of_every_rank("adaptive_avg_pool{}d"))
@_pooling
def adaptive_avg_pool(func: Function, input: Any, output_size: Any) -> Tensor:
    what, sides = name_and_sides(func)
    input = _items(input, what, sides)
    sizes = _output_sizes(input, output_size)
    if _is_constant(sizes, 1, sides):
        return _global_average(input)
    return resized(input, sizes, what, pool.avg_pool)


@override(*of_every_rank("adaptive_max_pool{}d", "adaptive_max_pool{}d_with_indices"))
@_pooling
def adaptive_max_pool(
    func: Function, input: Any, output_size: Any, return_indices: bool = False
) -> Any:
    what, sides = name_and_sides(func)
    with_indices = return_indices or what.endswith("indices") or func is torch.adaptive_max_pool1d
    input = _items(input, what, sides)
    sizes = _output_sizes(input, output_size)
    if _is_constant(sizes, 1, sides):
        return _global_max(input, with_indices)
    op = pool.max_pool_with_indices if with_indices else pool.max_pool
    return resized(input, sizes, what, op)
