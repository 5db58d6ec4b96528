"""Arithmetic on H and W, which follows Python's numbers and not torch's dtypes."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchragged import _compat, _dynamo
from torchragged._batch import RaggedBatch
from torchragged._overrides.promotion import common_dtype, dim_rows, narrowed, working_dtype
from torchragged._overrides.provenance import check_rows
from torchragged._overrides.registry import Function, methods, named, override
from torchragged._shape.dim import Dim, atoms_of, make_dim, refuse_one_number
from torchragged._shape.shape import BATCH
from torchragged._shape.tables import check_equal, common_value, require, upload
from torchragged._subclass import DIM_OVERRIDES, name_of, plain


def _operand(value: Any, fractional: bool) -> Any:
    if isinstance(value, Dim):
        values = plain(value)
        return values.double() if fractional else values.long()  # True + True is 2.
    return value


def _is_fractional(value: Any) -> bool:
    return plain(value).is_floating_point() if isinstance(value, Dim) else isinstance(value, float)


def _compute(op: Callable[..., Tensor], operands: tuple[Any, ...], what: str) -> Any:
    tensors = [x for x in operands if isinstance(x, Tensor) and not isinstance(x, Dim)]
    if tensors:
        return _with_rows(op, operands, tensors[0], what)
    counts = [plain(x).shape[0] for x in operands if isinstance(x, Dim)]
    if any(count != counts[0] for count in counts):
        raise RuntimeError(
            f"{what}: these sizes come from batches of different lengths. Code that mixes images "
            "runs through torchragged.adapt(model) or torchragged.per_image(fn)"
        )
    negative_power = op is operator.pow and not isinstance(operands[1], Dim) and operands[1] < 0
    fractional = op is operator.truediv or negative_power or any(map(_is_fractional, operands))
    if op is operator.pow and isinstance(operands[1], Dim) and not fractional:
        exponent = plain(operands[1]).long()
        check_equal(exponent, exponent.abs(), "a size as an exponent must not be negative")
    channels = [x._channels for x in operands if isinstance(x, Dim)]
    result = op(*[_operand(value, fractional) for value in operands])
    if op in (operator.floordiv, operator.truediv) and _counts_images(result, *operands):
        return counts[0] * 1.0 if fractional else counts[0]
    return make_dim(result, channels[0])


def _counts_images(quotient: Tensor, dividend: Any, divisor: Any) -> bool:
    """`x.size(0) // windows` is N again, which code goes on to use as an int."""
    if BATCH not in atoms_of(dividend) or not isinstance(divisor, Dim):
        return False
    is_count = quotient == quotient.shape[0]
    if common_value(is_count.long()) != 1:
        return False
    require(is_count, "a first dimension divided by its windows is no longer N for {image}")
    return True


def _with_rows(
    op: Callable[..., Tensor], operands: tuple[Any, ...], rows: Tensor, what: str
) -> Tensor:
    """A size with a plain tensor that has a row per image, as in x.sum((2, 3)) / (h * w)."""
    if rows.dim() == 0:
        refuse_one_number(f"{what} with a scalar tensor")
    common = common_dtype(operands)
    working = working_dtype(common, what, rounds=op is operator.floordiv)
    count = rows.shape[0]
    columns = [
        dim_rows(x, working, rows, count, what) if isinstance(x, Dim) else x for x in operands
    ]
    check_rows(next(x for x in operands if isinstance(x, Dim)), rows)
    return narrowed(op(*columns), common, working)


def _is_counter(value: Tensor) -> bool:
    return not isinstance(value, Dim) and value.dim() == 0 and value.dtype == torch.int64


def _count(counter: Tensor, size: Dim, what: str) -> Tensor:
    """`counter += n * h * w`. Each image's number is for N like it, so it adds an N-th of that."""
    column = plain(size)
    if column.is_floating_point():
        refuse_one_number(f"{what} with a scalar tensor")
    count = column.shape[0]
    message = (
        f"{what}: a scalar counter takes a size only if that has the number of images as a factor, "
        "as n * h * w has, but for {image} it is {}. Use .image_sizes, or torchragged.per_image(fn)"
    )
    require(column % count == 0, message, column, error="NotImplementedError")
    return counter.add_(upload((column // count).sum(), counter.device))


def _binary(op: Callable[..., Tensor], names: str, reflected: str = "", in_place: str = "") -> None:
    @override(*named(names), table=DIM_OVERRIDES)
    def forward(func: Function, input: Any, other: Any) -> Tensor:
        if other is None or isinstance(other, RaggedBatch):  # `==` does not ask its other operand.
            return NotImplemented
        return _compute(op, (input, other), name_of(func))

    @override(*methods(reflected), table=DIM_OVERRIDES)
    def backward(func: Function, input: Any, other: Any) -> Tensor:
        return _compute(op, (other, input), name_of(func))

    @override(*methods(in_place), table=DIM_OVERRIDES)
    def assigning(func: Function, input: Any, other: Any) -> Tensor:
        if op is operator.add and _is_counter(input):
            return _count(input, other, name_of(func))
        # `h //= 2` rebinds the name, as with an int.
        result = _compute(op, (input, other), name_of(func))
        return result if isinstance(input, Dim) else input.copy_(result)


_binary(operator.add, "add __add__", "__radd__", "add_ __iadd__")
_binary(operator.sub, "sub __sub__", "__rsub__", "sub_ __isub__")
_binary(operator.mul, "mul __mul__", "__rmul__", "mul_ __imul__")
_binary(
    operator.floordiv, "floor_divide __floordiv__", "__rfloordiv__", "floor_divide_ __ifloordiv__"
)
_binary(operator.mod, "remainder __mod__", "__rmod__", "remainder_ __imod__")
_binary(operator.pow, "pow __pow__", "__rpow__", "pow_ __ipow__")
_binary(operator.truediv, "true_divide __truediv__", "__rtruediv__", "div_ __idiv__ __itruediv__")
_binary(operator.lshift, "__lshift__", "__rlshift__", "__ilshift__")
_binary(operator.rshift, "__rshift__", "__rrshift__", "__irshift__")
_binary(operator.and_, "bitwise_and __and__", "__rand__", "__iand__")
_binary(operator.or_, "bitwise_or __or__", "__ror__", "__ior__")
_binary(operator.xor, "bitwise_xor __xor__", "__rxor__", "__ixor__")
_binary(torch.maximum, "max maximum")
_binary(torch.minimum, "min minimum")
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _binary(getattr(operator, _name), f"{_name} __{_name}__")


@override(*named("div"), table=DIM_OVERRIDES)
def divide(func: Function, input: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return _compute(operator.floordiv, (input, other), "div")
    quotient = _compute(operator.truediv, (input, other), "div")
    exact = rounding_mode is None or not isinstance(quotient, Tensor)
    return quotient if exact else unary(torch.trunc, quotient)


@override(*named("abs ceil floor neg round trunc __abs__ __invert__ __neg__"), table=DIM_OVERRIDES)
def unary(func: Function, input: Tensor) -> Tensor:
    return make_dim(func(plain(input)), input._channels) if isinstance(input, Dim) else func(input)


@override(*named("positive __pos__"), table=DIM_OVERRIDES)
def positive(func: Function, input: Dim) -> Tensor:
    return _compute(operator.add, (input, 0), "+")


@override(*named("log log2 rsqrt sqrt"), *methods("double float"), table=DIM_OVERRIDES)
def fraction(func: Function, input: Dim) -> Dim:
    values = plain(input).to(torch.float64, copy=True)
    return make_dim(
        values if name_of(func) in ("double", "float") else func(values), input._channels
    )


@override(*methods("int long"), table=DIM_OVERRIDES)
def truncate(func: Function, input: Dim) -> Dim:
    return make_dim(plain(input).to(torch.int64, copy=True), input._channels)


@override(*named("clamp clip"), table=DIM_OVERRIDES)
def clamp(func: Function, input: Any, min: Any = None, max: Any = None) -> Tensor:
    def bounded(value: Tensor, low: Any, high: Any) -> Tensor:
        value = value if low is None else value.clamp(min=low)
        return value if high is None else value.clamp(max=high)

    return _compute(bounded, (input, min, max), "clamp")


@override(Tensor.tolist, table=DIM_OVERRIDES)
def tolist(func: Function, input: Dim) -> list[Any]:
    return plain(input).tolist()


@override(Tensor.__bool__, table=DIM_OVERRIDES)
def agreed(func: Function, input: Dim) -> bool:
    _dynamo.break_graph("a branch on sizes")
    truths = plain(input) != 0
    if truths.any() and not truths.all():
        # It takes the least of its sizes only to validate them, before it asks for an override.
        if _compat.is_called_from(torch.nn.functional.affine_grid):
            return False
        raise RuntimeError(
            f"this condition on H or W holds for image {int(truths.int().argmax())} but not for "
            f"image {int(truths.int().argmin())}. Use torch.clamp for max and min of sizes, or run "
            "this code through torchragged.adapt(model) or torchragged.per_image(fn)"
        )
    return bool(truths[0])


@override(_compat.traced_assert, table=DIM_OVERRIDES)
def assertion(func: Function, condition: Dim, message: str) -> None:
    """timm asserts things like `h % 2 == 0` this way."""
    _dynamo.break_graph("an assertion on sizes")
    holds = plain(condition) != 0
    if not holds.all():
        raise AssertionError(f"image {int(holds.int().argmin())}: {message}")
