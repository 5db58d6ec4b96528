"""Operations along an axis of constant length, which are PyTorch's own on the packed values."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, result_of, wrap
from torchragged._overrides.arguments import (
    along_channel,
    batch_of,
    dense,
    nchw,
    restored,
    within_items,
)
from torchragged._overrides.registry import Function, named, override
from torchragged._packed import Packed, as_channel, with_constant_length
from torchragged._shape import shape as shapes
from torchragged._subclass import unsupported


def wrap_results(result: Any, packed: Packed, axes: tuple[int, ...]) -> Any:
    """Wraps the results of an op along these channel axes, which it may have dropped."""
    if not isinstance(result, Tensor):
        return type(result)([wrap_results(part, packed, axes) for part in result])
    shape = packed.shape.contiguous()
    if result.dim() < packed.values.dim():
        shape = shapes.without(shape, axes, False)
    return result_of(Packed(result, packed.geometry, shape))


@override(F.glu)
def glu(func: Function, input: Any, dim: int = -1) -> Tensor:
    packed, axis = along_channel(contents(input), dim, "glu")
    return wrap_results(func(packed.values, packed.shape.packed_axis(axis)), packed, (axis,))


@override(*named("channel_shuffle"))
def channel_shuffle(func: Function, input: Any, groups: int) -> Tensor:
    images = nchw(input, "channel_shuffle")
    grouped = images.values.unflatten(1, (groups, -1))
    shuffled = grouped.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    return restored(shuffled.flatten(1), images)


def _features(input: Any, length: int, what: str) -> tuple[Packed, int]:
    """With the last axis as a channel, even a ragged one if it has this length in every item."""
    packed = contents(batch_of(input, what))
    axis = packed.shape.axis(-1)
    if packed.shape.is_channel(axis):
        return packed, axis
    packed = within_items(packed, axis, what)
    if not packed.shape.is_ragged(axis):
        return as_channel(packed, axis), axis
    message = (
        f"{what} takes {length} features, but the last dimension of {{image}} is {{}} long, in a "
        f"batch of shape {packed.describe()}"
    )
    return with_constant_length(packed, axis, length, message), axis


@override(F.linear)
def linear(func: Function, input: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if dense(bias, "linear") is not None and bias.dim() > 1:  # type: ignore[union-attr]
        unsupported("linear with a bias of several dimensions")
    if dense(weight, "linear").dim() not in (1, 2):
        raise RuntimeError(f"linear: the weight must have 1 or 2 dimensions, not {weight.dim()}")
    packed, axis = _features(input, weight.shape[-1], "linear")
    return wrap_results(func(packed.values, weight, bias), packed, (axis,))


@override(*named("matmul __matmul__"))
def matmul(func: Function, input: Any, other: Any) -> Tensor:
    if not isinstance(other, Tensor):
        return NotImplemented
    if (
        isinstance(input, RaggedBatch)
        and not isinstance(other, RaggedBatch)
        and other.dim() in (1, 2)
    ):
        packed, axis = _features(input, other.shape[0], "matmul")
        return wrap_results(packed.values @ other, packed, (axis,))
    return unsupported("matmul with anything but one matrix")


@override(F.one_hot)
def one_hot(func: Function, input: RaggedBatch, num_classes: int = -1) -> Tensor:
    packed = contents(input)
    return wrap(
        func(packed.values, num_classes), packed.geometry, shapes.appending(packed.shape, 1)
    )
