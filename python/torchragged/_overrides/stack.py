"""Merging feature maps as `(torch.stack(maps) * weights).sum(0)` and the like do."""

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from torchragged._batch import RaggedBatch
from torchragged._overrides.indexing import getitem
from torchragged._overrides.support import (
    Function,
    axes_of,
    getters,
    named,
    override,
    rank_of,
    shape_of,
)
from torchragged._overrides.views import unsqueeze
from torchragged._stack import RaggedStack, as_batch, as_stack
from torchragged._subclass import BATCH_OVERRIDES, STACK_OVERRIDES, name_of, unsupported


@override(*named("amax amin max mean min prod std sum unbind var"), table=STACK_OVERRIDES)
def merge(func: Function, input: RaggedStack, dim: Any = None, **kwargs: Any) -> Any:
    batch = as_batch(input)
    dim = 0 if dim is None and name_of(func) == "unbind" else dim
    if dim is None or axes_of(dim, rank_of(batch)) != [0] or kwargs.get("keepdim"):
        unsupported(f"{name_of(func)} of stacked batches, other than to drop dimension 0,")
    return BATCH_OVERRIDES[func](func, batch, 1, **kwargs)


def _operand(value: Any, rank: int) -> Any:
    if isinstance(value, RaggedStack):
        return as_batch(value)
    if isinstance(value, RaggedBatch):
        return unsqueeze(Tensor.unsqueeze, value, 1)
    if type(value) in (Tensor, Parameter) and 0 < value.dim() <= rank:
        return value[(None,) * (rank - value.dim())].transpose(0, 1)
    return value


@override(*named("add div mul sub __add__ __mul__ __radd__ __rmul__"), table=STACK_OVERRIDES)
def weigh(func: Function, input: Any, other: Any) -> Tensor:
    rank = rank_of(as_batch(input if isinstance(input, RaggedStack) else other))
    return as_stack(BATCH_OVERRIDES[func](func, _operand(input, rank), _operand(other, rank)))


@override(Tensor.__getitem__, table=STACK_OVERRIDES)
def pick(func: Function, input: RaggedStack, index: Any) -> Tensor:
    if type(index) is not int:
        unsupported("indexing stacked batches with anything but an integer")
    return getitem(func, as_batch(input), (slice(None), index))


@override(*getters("shape"), Tensor.size, table=STACK_OVERRIDES)
def size(func: Function, input: RaggedStack, dim: int | None = None) -> Any:
    count, stacked, *rest = shape_of(as_batch(input))
    shape = stacked, count, *rest
    return shape if dim is None else shape[dim]


@override(*getters("ndim"), Tensor.dim, table=STACK_OVERRIDES)
def rank(func: Function, input: RaggedStack) -> int:
    return rank_of(as_batch(input))
