"""Operations along an axis of constant length, which are PyTorch's own on the packed values."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, result_of, wrap
from torchragged._overrides import wide_linear
from torchragged._overrides.arguments import (
    along_channel,
    batch_of,
    dense,
    features,
    nchw,
    restored,
)
from torchragged._overrides.registry import Function, named, override
from torchragged._packed import Packed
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
    images = nchw(input, "channel_shuffle", min(max(input._shape.rank - 2, 1), 3))
    grouped = images.values.unflatten(1, (groups, -1))
    shuffled = grouped.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    return restored(shuffled.flatten(1), images)


@override(F.linear)
def linear(func: Function, input: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if dense(bias, "linear") is not None and bias.dim() > 1:  # type: ignore[union-attr]
        unsupported("linear with a bias of several dimensions")
    if dense(weight, "linear").dim() not in (1, 2):
        raise RuntimeError(f"linear: the weight must have 1 or 2 dimensions, not {weight.dim()}")
    packed = features(contents(batch_of(input, "linear")), -1, weight.shape[-1], "linear")
    if wide_linear.takes(packed.values, weight, bias):
        output = wide_linear.linear(packed.values, weight, bias, packed.geometry.sizes)
    else:
        output = func(packed.values, weight, bias)
    return wrap_results(output, packed, (packed.shape.rank - 1,))


@override(F.one_hot)
def one_hot(func: Function, input: RaggedBatch, num_classes: int = -1) -> Tensor:
    packed = contents(input)
    return wrap(
        func(packed.values, num_classes), packed.geometry, shapes.appending(packed.shape, 1)
    )
