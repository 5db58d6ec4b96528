"""Functions that are short for a few others."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, wrap_like
from torchragged._overrides.along_axis import gather, scatter
from torchragged._overrides.arguments import batch_of, refuse
from torchragged._overrides.creation import expand
from torchragged._overrides.joining import cat, split
from torchragged._overrides.pointwise import pointwise
from torchragged._overrides.reduce import along_one_axis, softmax
from torchragged._overrides.registry import Function, named, override
from torchragged._shape.dim import Dim, has_dim, make_dim
from torchragged._subclass import name_of, plain, unsupported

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
