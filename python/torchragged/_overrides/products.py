"""`matmul`, `einsum` and their kin, each as a set of subscripts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, alias, contents, parts, result_of, wrap
from torchragged._overrides import autocast, wide_linear
from torchragged._overrides.along_channels import wrap_results
from torchragged._overrides.arguments import refuse, spread
from torchragged._overrides.composing import call
from torchragged._overrides.contraction import contracted
from torchragged._overrides.factors import Factor, aligned, without_repeats
from torchragged._overrides.provenance import per_image_rows, spanning_batch
from torchragged._overrides.registry import Function, methods, named, override
from torchragged._packed import Packed, merged, permute
from torchragged._shape import subscripts as rules
from torchragged._shape.dim import count_of, has_dim, table
from torchragged._shape.shape import BATCH, Shape
from torchragged._shape.tables import require
from torchragged._subclass import name_of, unsupported


def _operands(what: str, *given: Any) -> list[Any]:
    if has_dim(given):
        unsupported(f"{what} with a size as an operand")
    return [contents(x) if isinstance(x, RaggedBatch) else x for x in given]


def _rank(operand: Packed | Tensor) -> int:
    return operand.shape.rank if isinstance(operand, Packed) else operand.dim()


def _product(operands: Sequence[Any], subscripts: rules.Subscripts, what: str) -> Tensor:
    factors, output, sums_batch = aligned(operands, subscripts, what)
    labels = tuple([label for axis in output for label in axis if label is not None])
    packed = contracted(factors, labels, what).packed
    axes = [
        "".join([BATCH if n is None else packed.shape.axes[labels.index(n)] for n in axis])
        for axis in output
    ]
    shape = Shape(tuple(axes), packed.shape.fixed)
    result = Packed(packed.values.contiguous(), packed.geometry, shape)
    source = next(operand for operand in operands if isinstance(operand, Packed))
    if sums_batch:
        if 0 in shape.fixed:
            refuse(f"{what} over the images, without every ragged dimension", source)
        values = merged(result).values
        return spanning_batch(values.sum(0, dtype=values.dtype), source)
    return (
        per_image_rows(result_of(result), source, shape) if shape.is_plain() else result_of(result)
    )


@override(torch.einsum)
def einsum(func: Function, equation: Any, *given: Any) -> Tensor:
    if not isinstance(equation, str):  # Only traced code passes lists of subscripts on.
        return einsum(func, *rules.as_equation((equation, *given)))
    given = spread(given)
    operands = _operands("einsum", *given)
    subscripts = rules.of_einsum(equation, tuple([_rank(x) for x in operands]))
    is_view = len(operands) == 1 and all(n in subscripts.output for n in subscripts.operands[0])
    operands = [parts(given[0])] if is_view else operands
    if given[0].is_cuda:  # On the CPU, autocast reaches only the `bmm` inside.
        operands = [_in_lower_precision(operand) for operand in operands]
    if is_view:
        factor = without_repeats(Factor(operands[0], subscripts.operands[0]), "einsum")
        return result_of(permute(factor.packed, rules.places(subscripts.output, factor.labels)))
    return _product(operands, subscripts, "einsum")


def _in_lower_precision(operand: Any) -> Any:
    values = operand.values if isinstance(operand, Packed) else operand
    cast = autocast.for_convolution(values)[0]
    if cast is values:
        return operand
    return operand.like(cast) if isinstance(operand, Packed) else cast


def _matmul(input: Any, other: Any, what: str, ranks: tuple[int, int] | None = None) -> Tensor:
    """`ranks` are those that the operands must have, and then nothing broadcasts."""
    first, second = operands = _operands(what, input, other)
    given = _rank(first), _rank(second)
    if 0 in given or (ranks is not None and given != ranks):
        wanted = "at least 1" if ranks is None else f"{ranks[0]} and {ranks[1]}"
        raise RuntimeError(f"{what} takes {wanted} dimensions, but got {given[0]} and {given[1]}")
    if not isinstance(second, Packed) and given[1] <= 2 and first.shape.is_channel(given[0] - 1):
        if wide_linear.takes(first.values, second.t(), None):
            values = wide_linear.linear(first.values, second.t(), None, first.geometry.sizes)
        else:
            values = first.values @ second
        return wrap_results(values, first, (given[0] - 1,))
    return _product(operands, rules.of_matmul(*given, ranks is None), what)


@override(*named("matmul __matmul__"), torch.linalg.matmul)
def matmul(func: Function, input: Any, other: Any) -> Tensor:
    return _matmul(input, other, "matmul") if isinstance(other, Tensor) else NotImplemented


@override(*methods("__rmatmul__"))
def reflected_matmul(func: Function, input: Any, other: Any) -> Tensor:
    return _matmul(other, input, "matmul") if isinstance(other, Tensor) else NotImplemented


_RANKS = {"bmm": (3, 3), "mm": (2, 2), "mv": (2, 1), "dot": (1, 1)}
_ADDED = {"baddbmm": "bmm", "addmm": "mm"}


def _in_order(what: str, args: tuple[Any, ...], kwargs: dict[str, Any], count: int) -> list[Any]:
    """The operands, whose keywords differ from function to function."""
    names = "input batch1 mat1 batch2 mat2 vec tensor other".split()
    operands = [*args, *[kwargs[name] for name in names if name in kwargs]]
    if len(args) + len(kwargs) != count or len(operands) != count:
        unsupported(f"{what} with out_dtype, or with its factors as positional numbers")
    return operands


@override(*named(" ".join(_RANKS)))
def product_of_ranks(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    what = name_of(func)
    first, second = _in_order(what, args, kwargs, 2)
    return _matmul(first, second, what, _RANKS[what])


def _sizes(operand: Packed | Tensor) -> tuple[Any, ...]:
    return operand.sizes() if isinstance(operand, Packed) else tuple(operand.shape)


def _check_expands(added: Packed | Tensor, product: Packed | Tensor, what: str) -> None:
    if _rank(added) > _rank(product):
        raise RuntimeError(f"{what}: the input has more dimensions than the product")
    for axis in range(-_rank(added), 0):
        sizes = _sizes(added)[axis], _sizes(product)[axis]
        problem = f"{what}: dimension {axis} of the input does not match that of the product"
        if has_dim(sizes):
            own, other = table(sizes, count_of(sizes), what).unbind(1)
            message = f"{problem}: for {{image}} they are {{}} and {{}} long"
            require((own == other) | (own == 1), message, own, other)
        elif sizes[0] not in (1, sizes[1]):
            raise RuntimeError(f"{problem}: they are {sizes[0]} and {sizes[1]} long")


@override(*named(" ".join(_ADDED)))
def added_product(func: Function, *args: Any, beta: Any = 1, alpha: Any = 1, **kwargs: Any) -> Any:
    what = name_of(func)
    input, first, second = _in_order(what, args, kwargs, 3)
    if not isinstance(first, RaggedBatch) and not isinstance(second, RaggedBatch):
        unsupported(f"{what} whose only batch is the one that it adds")
    product = _matmul(first, second, what, _RANKS[_ADDED[what]])
    added, result, _, _ = _operands(what, input, product, alpha, beta)
    _check_expands(added, result, what)
    if alpha != 1:
        product = call(torch.mul, product, alpha)
    if beta == 0:  # The input may be `torch.empty`, with NaNs.
        return product
    added = _in_lower_precision(added)
    added = wrap(*added.like(alias(added.values))) if isinstance(added, Packed) else added
    if beta != 1:
        added = call(torch.mul, added, beta)
    return call(torch.add, product, added)


@override(*methods(" ".join(f"{name}_" for name in _ADDED)))
def added_product_in_place(func: Function, input: Any, *args: Any, **kwargs: Any) -> Tensor:
    result = added_product(getattr(torch, name_of(func)[:-1]), input, *args, **kwargs)
    return call(Tensor.copy_, input, result)


@override(*named("inner"))
def inner(func: Function, input: Any, other: Any) -> Tensor:
    first, second = operands = _operands("inner", input, other)
    ranks = _rank(first), _rank(second)
    if 0 in ranks:
        return call(torch.mul, input, other)
    last = (ranks[0] - 1,)
    labels, output, _ = rules.of_tensordot(*ranks, last, (ranks[1] - 1,))
    return _product(operands, rules.Subscripts(labels, output, last), "inner")


@override(*named("diagonal"))
def diagonal(func: Function, input: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    packed = parts(input)
    first, second = packed.shape.axes_at((dim1, dim2))
    if offset != 0:
        refuse("diagonal with an offset", packed)
    axes = range(packed.shape.rank)
    labels = tuple([first if axis == second else axis for axis in axes])
    factor = without_repeats(Factor(packed, labels), "diagonal")
    order = [*[axis for axis in axes if axis not in (first, second)], first]
    return result_of(permute(factor.packed, rules.places(order, factor.labels)))


@override(torch.tensordot)
def tensordot(func: Function, a: Any, b: Any, dims: Any = 2) -> Tensor:
    operands = _operands("tensordot", a, b)
    ranks = _rank(operands[0]), _rank(operands[1])
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    pairs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    own, other = [tuple([range(rank)[k] for k in axes]) for rank, axes in zip(ranks, pairs)]
    if not len(set(own)) == len(own) == len(other) == len(set(other)):
        raise RuntimeError(f"tensordot: {dims} must name as many distinct dimensions of each")
    return _product(operands, rules.of_tensordot(*ranks, own, other), "tensordot")


@override(*named("outer ger"))
def outer(func: Function, input: Any, vec2: Any) -> Tensor:
    operands = _operands("outer", input, vec2)
    return _product(operands, rules.of_einsum("i,j", tuple([_rank(x) for x in operands])), "outer")
