"""Functions that are short for a few others."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, wrap_like
from torchragged._overrides.along_axis import gather, scatter
from torchragged._overrides.arguments import batch_of, dense, refuse, within_items
from torchragged._overrides.composing import call, rank_of, size_of
from torchragged._overrides.creation import expand
from torchragged._overrides.indexing import ALL, setitem
from torchragged._overrides.joining import cat, split
from torchragged._overrides.pointwise import pointwise
from torchragged._overrides.reduce import along_one_axis, softmax
from torchragged._overrides.registry import Function, named, override
from torchragged._shape.dim import Dim, has_dim, make_dim, table
from torchragged._shape.tables import require
from torchragged._subclass import Subclass, name_of, plain, unsupported

_AXIS_OF_INITIAL = {"v": 0, "h": 1, "d": 2}


def _axis_by_name(func: Function, batch: RaggedBatch) -> int:
    """With fewer dimensions, torch would add some or take another axis."""
    if batch._shape.rank < 3:
        refuse(f"{name_of(func)} with under 3 dimensions", contents(batch))
    return _AXIS_OF_INITIAL[name_of(func)[0]]


@override(*named("vstack hstack dstack"))
def stack_along(func: Function, tensors: Sequence[Any]) -> Tensor:
    batch = next(tensor for tensor in tensors if isinstance(tensor, RaggedBatch))
    return cat(torch.cat, tensors, _axis_by_name(func, batch))


@override(*named("vsplit hsplit dsplit"))
def split_along(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    sections = args if len(args) > 1 else [*args, *kwargs.values()][0]
    axis = _axis_by_name(func, batch_of(input, name_of(func)))
    if not isinstance(sections, int):
        return split(torch.tensor_split, input, sections, axis)
    if sections < 1:
        raise RuntimeError(f"{name_of(func)}: the number of pieces must be positive")
    size = contents(input).size(axis)
    each = make_dim(plain(size) // sections) if isinstance(size, Dim) else size // sections
    return split(torch.split_with_sizes, input, [each] * sections, axis)


@override(*named("take_along_dim"))
def take_along_dim(func: Function, input: Any, indices: Any, dim: int | None = None) -> Tensor:
    packed = contents(batch_of(input, "take_along_dim"))
    if dim is None:
        unsupported("take_along_dim without a dimension")
    if not isinstance(indices, Tensor):
        raise TypeError(
            f"take_along_dim: the indices must be a tensor, not {type(indices).__name__}"
        )
    axis, sizes = packed.shape.axis(dim), list(packed.sizes())
    sizes = [-1 if k == axis or packed.is_one(k) else size for k, size in enumerate(sizes)]
    is_constant = not isinstance(indices, RaggedBatch) and not has_dim(sizes)
    wide = indices.expand(sizes) if is_constant else expand(Tensor.expand, indices, sizes)
    given = contents(wide).sizes() if isinstance(wide, RaggedBatch) else wide.shape
    stretched = [size if k != axis and packed.is_one(k) else -1 for k, size in enumerate(given)]
    return gather(torch.gather, expand(Tensor.expand, input, stretched), axis, wide)


def _vector(index: Any, what: str) -> Tensor:
    if isinstance(index, Subclass) or not isinstance(index, Tensor) or index.dim() > 1:
        unsupported(f"{what} with anything but a plain vector as its index")
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"{what}: expected int32 or int64 indices, got {index.dtype}")
    return index.reshape(-1).long()


@override(*named("index_fill index_fill_"))
def index_fill(func: Function, input: Any, dim: int, index: Any, value: Any) -> Tensor:
    what, batch = name_of(func), batch_of(input, name_of(func))
    axis = batch._shape.axis(dim)
    within_items(contents(batch), axis, what)
    result = batch if what.endswith("_") else call(torch.clone, batch)
    setitem(Tensor.__setitem__, result, (*[ALL] * axis, _vector(index, what)), dense(value, what))
    return result


@override(*named("index_add index_add_ index_copy index_copy_"))
def by_index(
    func: Function, input: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1
) -> Tensor:
    """A scatter whose index is the same for every line."""
    what, packed = name_of(func), contents(batch_of(input, name_of(func)))
    axis, index = packed.shape.axis(dim), _vector(index, what)
    within_items(packed, axis, what)
    if not isinstance(source, Tensor) or rank_of(source) != packed.shape.rank:
        raise RuntimeError(f"{what}: the source must be a tensor of the input's dimensions")
    sizes = [index.shape[0] if k == axis else size for k, size in enumerate(packed.sizes())]
    given = [size_of(source, k) for k in range(len(sizes))]
    same = table(sizes, packed.geometry.count, what) == table(given, packed.geometry.count, what)
    require(same.all(1), f"{what}: the source does not fit the index and {{image}}")
    index = index.view([-1 if k == axis else 1 for k in range(len(sizes))])
    wide = expand(Tensor.expand, index, given) if has_dim(given) else index.expand(given)
    source = source if alpha == 1 else call(torch.mul, source, alpha)
    name = what.replace("index_add", "scatter_add").replace("index_copy", "scatter")
    return scatter(getattr(Tensor, name), input, axis, wide, source)


@override(F.gumbel_softmax)
def gumbel_softmax(
    func: Function, logits: Any, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    values = contents(batch_of(logits, "gumbel_softmax")).values
    noisy = wrap_like(values - torch.empty_like(values).exponential_().log(), logits)
    soft: Any = softmax(torch.softmax, pointwise(torch.div, noisy, tau), dim)
    if not hard:
        return soft
    values, chosen = contents(soft).values, along_one_axis(torch.argmax, soft, dim, True)
    zeros, difference = torch.zeros_like(values), values - values.detach()
    one_hot = scatter(torch.scatter, wrap_like(zeros, soft), dim, chosen, 1.0)
    return pointwise(torch.add, one_hot, wrap_like(difference, soft))
