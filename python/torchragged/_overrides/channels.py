"""Operations along a channel axis, which are PyTorch's own on the packed values, or over images."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, unwrap, wrap, wrap_like
from torchragged._geometry import Geometry
from torchragged._overrides.broadcast import align_all, matching
from torchragged._overrides.indexing import getitem, slice_images, unbind_images, write_back
from torchragged._overrides.support import (
    Function,
    axis_of,
    batch_of,
    dense,
    named,
    nchw,
    override,
    rank_of,
)
from torchragged._overrides.views import new_axis
from torchragged._stack import as_stack
from torchragged._subclass import name_of, plain, unsupported


def channel_axis(batch: RaggedBatch, dim: Any, what: str) -> tuple[int, int]:
    """A dimension that must be a channel axis: its logical and its packed position."""
    if dim is None or isinstance(dim, (tuple, list)):
        unsupported(f"{what} without one named dimension")
    axis = axis_of(dim, rank_of(batch_of(batch, what)))
    if not batch._layout.is_channel(axis):
        unsupported(f"{what} along the images, H or W")
    return axis, batch._layout.packed_axis(axis)


def wrap_results(result: Any, batch: RaggedBatch, axes: list[int]) -> Any:
    """Wraps the results of an op along the logical channel `axes`, which it may have dropped."""
    if not isinstance(result, Tensor):
        parts = [wrap_results(part, batch, axes) for part in result]
        return type(result)(parts)
    dropped = result.dim() < plain(batch).dim()
    return wrap(result, batch._geometry, batch._layout.without(axes) if dropped else batch._layout)


def _along_channels(names: str, position: int, default: int | None) -> None:
    """Registers functions whose `dim` is this argument after the input."""

    @override(*named(names))
    def along_channels(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
        what, positional = name_of(func), len(args) > position
        axis, packed = channel_axis(
            input, args[position] if positional else kwargs.get("dim", default), what
        )
        for argument in (*args, *kwargs.values()):
            dense(argument, what)
        if positional:
            args = (*args[:position], packed, *args[position + 1 :])
        else:
            kwargs = {**kwargs, "dim": packed}
        return wrap_results(func(unwrap(input), *args, **kwargs), input, [axis])


_along_channels("cummax cummin cumprod cumsum index_select logcumsumexp softmin", 0, None)
_along_channels("glu sort argsort", 0, -1)
_along_channels("topk", 1, -1)
_along_channels("repeat_interleave", 1, None)


@override(*named("gather"))
def gather(func: Function, input: Any, dim: int, index: Any, sparse_grad: bool = False) -> Tensor:
    _, packed = channel_axis(input, dim, "gather")
    chosen = matching(batch_of(index, "gather"), input, "gather")
    return wrap_like(unwrap(input).gather(packed, chosen), input)


@override(*named("scatter scatter_"))
def scatter(func: Function, input: Any, dim: int, index: Any, *args: Any, **kwargs: Any) -> Tensor:
    _, packed = channel_axis(input, dim, "scatter")
    for operand in (index, *args, *kwargs.values()):
        if isinstance(operand, Tensor):
            batch_of(operand, "scatter of plain tensors")
    _, (values, *operands), keywords = align_all((input, index, *args), kwargs, "scatter")
    result = func(values, packed, *operands, **keywords)
    return write_back(input) if result is values else wrap_like(result, input)


@override(F.cosine_similarity)
def cosine_similarity(func: Function, x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Tensor:
    batch, operands, _ = align_all((x1, x2), {}, "cosine_similarity")
    axis, packed = channel_axis(batch, dim, "cosine_similarity")
    return wrap_results(func(*operands, packed, eps), batch, [axis])


@override(*named("unbind"))
def unbind(func: Function, input: RaggedBatch, dim: int = 0) -> tuple[Tensor, ...]:
    if axis_of(dim, rank_of(input)) == 0:
        return unbind_images(input)
    axis, packed = channel_axis(input, dim, "unbind")
    return wrap_results(unwrap(input).unbind(packed), input, [axis])


@override(*named("select"))
def select(func: Function, input: RaggedBatch, dim: int, index: int) -> Tensor:
    return getitem(func, input, (*[slice(None)] * axis_of(dim, rank_of(input)), index))


@override(*named("narrow"))
def narrow(func: Function, input: RaggedBatch, dim: int, start: int, length: int) -> Tensor:
    _, packed = channel_axis(input, dim, "narrow (slice instead)")
    return wrap_like(unwrap(input).narrow(packed, start, length), input)


@override(*named("chunk split split_with_sizes tensor_split"))
def split(func: Function, input: Any, *args: Any, dim: int = 0, **kwargs: Any) -> Any:
    sections = args[0] if args else next(iter(kwargs.values()))
    dim = args[1] if len(args) > 1 else dim
    if axis_of(dim, rank_of(batch_of(input, name_of(func)))) != 0:
        axis, packed = channel_axis(input, dim, name_of(func))
        return wrap_results(func(unwrap(input), sections, packed), input, [axis])
    _dynamo.break_graph("a split over images")
    parts = func(torch.arange(input._geometry.count, device="cpu"), sections, 0)
    return tuple(slice_images(input, slice(int(part[0]), int(part[-1]) + 1)) for part in parts)


def _join_images(batches: Sequence[RaggedBatch]) -> Tensor:
    layout = batches[0]._layout
    if any(batch._layout != layout for batch in batches):
        raise RuntimeError("cat: the batches do not have H and W in the same dimensions")
    geometry = Geometry.of(torch.cat([batch._geometry.sizes for batch in batches]), "cat")
    values = torch.cat([unwrap(batch) for batch in batches])
    _dynamo.assume(values.shape[0] == geometry.pixels)
    return wrap(values, geometry, layout)


@override(torch.cat, torch.concat, torch.concatenate)
def cat(func: Function, tensors: Sequence[Any], dim: int = 0) -> Tensor:
    batches = [batch_of(tensor, "cat of plain tensors") for tensor in tensors]
    first = batches[0]
    if axis_of(dim, rank_of(first)) == 0:
        return _join_images(batches)
    _, packed = channel_axis(first, dim, "cat")
    return wrap_like(torch.cat([matching(batch, first, "cat") for batch in batches], packed), first)


@override(torch.stack)
def stack(func: Function, tensors: Sequence[Any], dim: int = 0) -> Tensor:
    batches = [batch_of(tensor, "stack of plain tensors") for tensor in tensors]
    if axis_of(dim, rank_of(batches[0]) + 1) == 0:
        return as_stack(stack(func, batches, 1))
    packed, layout = new_axis(batches[0], dim, "stack")
    values = torch.stack([matching(batch, batches[0], "stack") for batch in batches], packed)
    return wrap(values, batches[0]._geometry, layout)


@override(*named("channel_shuffle"))
def channel_shuffle(func: Function, input: Any, groups: int) -> Tensor:
    grouped = nchw(input, "channel_shuffle").unflatten(1, (groups, -1))
    shuffled = grouped.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    return wrap_like(shuffled.flatten(1), input)


@override(F.linear)
def linear(func: Function, input: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    axis, _ = channel_axis(input, -1, "linear")
    if dense(bias, "linear") is not None and bias.dim() > 1:  # type: ignore[union-attr]
        unsupported("linear with a bias of several dimensions")
    return wrap_results(func(unwrap(input), dense(weight, "linear"), bias), input, [axis])


@override(*named("matmul __matmul__"))
def matmul(func: Function, input: Any, other: Tensor) -> Tensor:
    axis, _ = channel_axis(input, -1, "matmul")
    if dense(other, "matmul").dim() > 2:
        unsupported("matmul with anything but one matrix")
    return wrap_results(unwrap(input) @ other, input, [axis])


@override(F.one_hot)
def one_hot(func: Function, input: RaggedBatch, num_classes: int = -1) -> Tensor:
    return wrap_like(func(unwrap(input), num_classes), input)
