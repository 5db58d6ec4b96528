"""Linear algebra on a small matrix or vector at each position: torch's own on the packed values."""

from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, result_of, wrap
from torchragged._overrides.arguments import along_channel, batch_of, refuse
from torchragged._overrides.broadcast import align_all
from torchragged._overrides.composing import call, rank_of
from torchragged._overrides.registry import Function, named, override
from torchragged._packed import Packed
from torchragged._shape import shape as shapes
from torchragged._subclass import name_of, unsupported

_OF_ONE_MATRIX = "cholesky det eigh eigvalsh inv matrix_exp pinv slogdet svd svdvals"


def _matrices(input: Any, what: str) -> Packed:
    packed = contents(batch_of(input, what))
    if packed.shape.rank < 2:
        raise RuntimeError(f"{what}: expected matrices, but got {packed.describe()}")
    return along_channel(along_channel(packed, -2, what)[0], -1, what)[0]


def _wrapped(result: Any, packed: Packed) -> Any:
    """A result has a matrix, a vector or a number in the place of each matrix."""
    if not isinstance(result, Tensor):
        return type(result)([_wrapped(part, packed) for part in result])
    rank, dropped = packed.shape.rank, packed.values.dim() - result.dim()
    shape = shapes.without(packed.shape.contiguous(), tuple(range(rank - dropped, rank)), False)
    return result_of(Packed(result, packed.geometry, shape))


@override(*named(_OF_ONE_MATRIX, [torch.linalg]), *named("det inverse logdet", [torch, Tensor]))
def of_each_matrix(func: Function, A: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(setting, Tensor) for setting in [*args, *kwargs.values()]):
        unsupported(f"{name_of(func)} with a tensor as a setting")
    packed = _matrices(A, name_of(func))
    return _wrapped(func(packed.values, *args, **kwargs), packed)


@override(torch.linalg.solve)
def solve(func: Function, A: Any, B: Any, *, left: bool = True) -> Tensor:
    # torch tells vectors from matrices by their sizes, which a batch may not share among images.
    if isinstance(A, RaggedBatch) and rank_of(B) in (1, rank_of(A) - 1):
        if not isinstance(B, RaggedBatch) or not left:
            refuse("solve for a plain tensor of fewer dimensions", contents(A))
        return call(torch.squeeze, solve(func, A, call(torch.unsqueeze, B, -1)), -1)
    operands = [_matrices(x, "solve") if isinstance(x, RaggedBatch) else x for x in (A, B)]
    like, (matrices, sides), _ = align_all(operands, {}, "solve")
    return wrap(func(matrices, sides, left=left), like.geometry, like.shape.contiguous())


@override(torch.linalg.cross, *named("cross"))
def cross(func: Function, input: Any, other: Any, dim: Any = None) -> Tensor:
    if dim is None and name_of(func) != "linalg_cross":
        unsupported("cross without a dimension")
    dim = -1 if dim is None else dim
    operands = [
        along_channel(contents(x), dim, "cross")[0] if isinstance(x, RaggedBatch) else x
        for x in (input, other)
    ]
    like, (first, second), _ = align_all(operands, {}, "cross")
    place = like.shape.packed_axis(like.shape.axis(dim))
    return wrap(*like.like(torch.linalg.cross(first, second, dim=place)))
