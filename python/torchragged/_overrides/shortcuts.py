"""The commonest calls on plain batches of images, with as little Python as they allow.

A shortcut takes its handler's arguments and gives the same result, or None to leave the call to
the handler. Only eager mode tries them, so they may cache and branch as traced code must not.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, unwrap, wrap_new
from torchragged._compat import saved_tensor_hooks
from torchragged._loans import OPEN
from torchragged._ops.cpu_only import MIN_ELEMENTS
from torchragged._ops.plain_conv import plain_conv2d
from torchragged._ops.reduce import global_avg_pool, image_affine, wide_type
from torchragged._origin import count_write
from torchragged._overrides import autocast
from torchragged._overrides.arguments import convert
from torchragged._overrides.conv import convolved_geometry, may_use_tf32
from torchragged._overrides.norm import batch_norm_of_rows
from torchragged._overrides.pool import max_pool_of_images
from torchragged._overrides.provenance import per_image_rows
from torchragged._overrides.registry import Function, methods, named, override
from torchragged._packed import Packed
from torchragged._shape import shape as shapes
from torchragged._shape.shape import IMAGES, Shape
from torchragged._subclass import SHORTCUTS, Subclass

_shortcut = functools.partial(override, table=SHORTCUTS)

_ACTIVATIONS = "hardsigmoid hardswish mish relu relu6 sigmoid silu tanh"
_FLAT_IMAGES = Shape(("N", "a", "01"), (0, 0))
_BOTH_SIDES = (2, 3), [2, 3], (-2, -1), [-2, -1]


def _are_images(x: Any) -> bool:
    return type(x) is RaggedBatch and x._shape == IMAGES


def _suits_torch(x: Tensor) -> bool:
    """On the CPU, the handlers choose between kernels for a large result."""
    return x.numel() < MIN_ELEMENTS or not x.is_cpu


def _written(batch: RaggedBatch, values: Tensor) -> RaggedBatch:
    count_write(values)
    return batch


# The next two stand beside torch's quickest kernels, where each call of a helper shows. So they
# spell out `_suits_torch`, and call `unwrap` only if it has something to do.


@_shortcut(*named(_ACTIVATIONS))
def activation(func: Function, input: Any, inplace: bool = False) -> Tensor | None:
    if inplace:
        if input._origin is not None or (input.requires_grad and not _suits_torch(input)):
            return None
        return _written(input, func(unwrap(input), True))
    shape, values = input._shape, input
    if shape.places or (input.numel() >= MIN_ELEMENTS and input.is_cpu):
        return None
    if input.requires_grad or OPEN or saved_tensor_hooks(True):
        values = unwrap(input)
    return wrap_new(torch.relu(values) if func is F.relu else func(values), input._geometry, shape)


@_shortcut(*methods("add mul sub __add__ __mul__ __sub__"), torch.add, torch.mul, torch.sub)
def arithmetic(func: Function, x: Any = None, y: Any = None, /, *rest: Any, **options: Any) -> Any:
    if rest or options:
        return None
    if type(x) is not RaggedBatch or type(y) is not RaggedBatch:
        return _scaled_by_image(x, y) if "mul" in func.__name__ else None
    geometry = x._geometry
    if geometry is not y._geometry or not x._shape == y._shape == IMAGES:
        return None
    if (x.numel() >= MIN_ELEMENTS or y.numel() >= MIN_ELEMENTS) and x.is_cpu:
        return None
    if x.requires_grad or y.requires_grad or OPEN or saved_tensor_hooks(True):
        x, y = unwrap(x), unwrap(y)
    return wrap_new(func(x, y), geometry, IMAGES)


def _scaled_by_image(x: Any, y: Any) -> Tensor | None:
    """By a plain [N, C, 1, 1], as in squeeze-and-excite."""
    batch, scale = (y, x) if type(x) is Tensor else (x, y)
    if type(scale) is not Tensor or not _are_images(batch):
        return None
    geometry, dtype = batch._geometry, batch.dtype
    count, channels = geometry.count, batch.shape[1]
    fits = scale.shape == (count, channels, 1, 1) and scale.dtype == dtype
    if not fits or count == 1 or not dtype.is_floating_point:
        return None
    rows = convert(scale.view(count, channels), wide_type(dtype))
    return wrap_new(image_affine(unwrap(batch), rows, None, geometry.sizes), geometry, IMAGES)


@_shortcut(*methods("add_ __iadd__"))
def add_in_place(func: Function, x: Any, *others: Any, **kwargs: Any) -> Tensor | None:
    if kwargs or len(others) != 1 or not _are_images(x) or not _are_images(others[0]):
        return None
    if x._geometry is not others[0]._geometry or x._origin is not None:
        return None
    return _written(x, func(unwrap(x), unwrap(others[0])))


@_shortcut(torch.conv2d)
def convolution(
    func: Function,
    input: Any,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if not _are_images(input) or isinstance(bias, Subclass):
        return None
    source = input._geometry
    window, target = convolved_geometry(source, weight, stride, padding, dilation)
    values, weight, bias = autocast.for_convolution(unwrap(input), weight, bias)
    layer = source.sizes, target.sizes, target.pixels, window, groups, may_use_tf32(values)
    return wrap_new(plain_conv2d(values, weight, bias, layer), target, IMAGES)


@_shortcut(F.batch_norm)
def batch_norm(func: Function, input: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if not _are_images(input):
        return None
    return wrap_new(batch_norm_of_rows(unwrap(input), *args, **kwargs), input._geometry, IMAGES)


@_shortcut(F.adaptive_avg_pool2d)
def global_average(func: Function, input: Any, output_size: Any) -> Tensor | None:
    sides = output_size if type(output_size) is tuple else (output_size, output_size)
    if not _are_images(input) or [*map(type, sides)] != [int, int] or sides != (1, 1):
        return None
    rows = global_avg_pool(unwrap(input), None, input._geometry.sizes)
    return rows.view(*rows.shape, 1, 1)


@_shortcut(F.max_pool2d)
def max_pool(func: Function, input: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if not _are_images(input):
        return None
    found = max_pool_of_images(unwrap(input), input._geometry, *args, **kwargs)
    return None if found is None else wrap_new(*found, IMAGES)


@_shortcut(*named("mean"))
def mean(
    func: Function, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor | None:
    if not _are_images(input) or dtype is not None or not input.is_floating_point():
        return None
    if type(dim) not in (tuple, list) or [*map(type, dim)] != [int, int] or dim not in _BOTH_SIDES:
        return None
    values, geometry = unwrap(input), input._geometry
    rows = global_avg_pool(values, None, geometry.sizes)
    rows = rows.view(*rows.shape, 1, 1) if keepdim else rows
    return per_image_rows(rows, Packed(values, geometry, IMAGES), IMAGES)


@_shortcut(*named("flatten"))
def flatten(func: Function, input: Any, start_dim: Any = 0, end_dim: Any = -1) -> Tensor | None:
    if not _are_images(input) or input._origin is not None:
        return None
    if not type(start_dim) is type(end_dim) is int:
        return None
    if start_dim not in (2, -2) or end_dim not in (3, -1):
        return None
    values = unwrap(input)
    return wrap_new(values.view_as(values), input._geometry, _FLAT_IMAGES)


@functools.lru_cache(1024)
def _transposed(shape: Shape, dim0: int, dim1: int) -> tuple[Shape, tuple[int, ...]] | None:
    if 0 not in shape.fixed:
        return None
    first, second = shape.axis(dim0), shape.axis(dim1)
    order = list(range(shape.rank))
    order[first], order[second] = second, first
    return shapes.permuted(shape, tuple(order))


@_shortcut(*named("transpose"))
def transpose(func: Function, input: Any, dim0: Any, dim1: Any) -> Tensor | None:
    if not type(dim0) is type(dim1) is int or input._origin is not None:
        return None
    found = _transposed(input._shape, dim0, dim1)
    if found is None:
        return None
    return wrap_new(unwrap(input).permute(found[1]), input._geometry, found[0])


@_shortcut(torch.cat)
def cat(func: Function, tensors: Any, dim: Any = 0) -> Tensor | None:
    if type(dim) is not int or dim != 1:
        return None
    for x in tensors:
        if not _are_images(x) or x._geometry is not tensors[0]._geometry or not _suits_torch(x):
            return None
    return wrap_new(func([unwrap(x) for x in tensors], 1), tensors[0]._geometry, IMAGES)
