"""Pointwise operations: PyTorch's own kernels on the packed values."""

import inspect
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _dynamo
from torchragged._batch import (
    RaggedBatch,
    contents,
    for_writing,
    unwrap,
    wrap,
    wrap_like,
    written,
)
from torchragged._matching import constant_rows
from torchragged._ops import cpu_only, pages, traced_relu
from torchragged._ops.reduce import image_affine, wide_type
from torchragged._overrides import large
from torchragged._overrides.arguments import (
    along_channel,
    batch_of,
    convert,
    dense,
    nchw,
    refuse,
)
from torchragged._overrides.broadcast import align_all
from torchragged._overrides.promotion import common_dtype, narrowed, working_dtype
from torchragged._overrides.registry import Function, methods, named, override
from torchragged._overrides.searching import coordinates
from torchragged._packed import Packed, as_matrix, with_channels_of
from torchragged._shape.dim import Dim, has_dim
from torchragged._shape.shape import IMAGES, holds_windows
from torchragged._subclass import name_of

_ARITHMETIC = """
    abs absolute acos acosh addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2
    arctanh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min clip copysign cos cosh deg2rad
    digamma entr eq erf erfc erfcx erfinv exp exp2 expit expm1 fix float_power floor
    floor_divide fmax fmin fmod frac gammaln gcd ge greater greater_equal gt heaviside hypot i0
    i0e i1 i1e igamma igammac isclose isfinite isinf isnan isneginf isposinf isreal lcm ldexp le
    lerp less less_equal lgamma log log10 log1p log2 log_ndtr logaddexp logaddexp2 logical_and
    logical_not logical_or logical_xor logit lt masked_fill maximum minimum multiply nan_to_num
    ndtr ndtri ne neg negative nextafter not_equal polygamma positive pow rad2deg reciprocal
    remainder round rsqrt rsub sgn sign signbit sin sinc sinh sqrt square subtract tan
    trunc xlog1py xlogy zeta complex conj_physical polar
"""
_ACTIVATIONS = """
    celu elu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6
    rrelu selu sigmoid silu softplus softshrink softsign tanh tanhshrink threshold _threshold
"""
_RANDOM = "alpha_dropout bernoulli dropout poisson"
_OPERATORS = """
    __abs__ __and__ __eq__ __floordiv__ __ge__ __gt__ __invert__ __le__ __lshift__ __lt__ __mod__
    __ne__ __neg__ __or__ __pos__ __pow__ __rand__ __rdiv__ __rfloordiv__ __rlshift__ __rmod__
    __ror__ __rpow__ __rrshift__ __rshift__ __rsub__ __rtruediv__ __rxor__ __xor__
"""
_IN_PLACE_OPERATORS = """
    __iadd__ __iand__ __idiv__ __ifloordiv__ __ilshift__ __imod__ __imul__ __ior__ __ipow__
    __irshift__ __isub__ __itruediv__ __ixor__
"""
_FILLS = "cauchy copy exponential fill geometric log_normal normal random uniform zero"
_FOUR = "add sub mul div divide true_divide"
_ALL = f"{_ARITHMETIC} {_ACTIVATIONS} {_RANDOM}"
_IN_PLACE = " ".join(f"{name}_" for name in f"{_ALL} {_FILLS} {_FOUR}".split())


def _unaligned(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
    """The operands of the commonest calls, relu(x) and x + y, at a fraction of the host time."""
    if not args or type(args[0]) is not RaggedBatch or len(kwargs) > ("inplace" in kwargs):
        return None
    x = args[0]
    if len(args) == 1:
        return [unwrap(x)]
    y = args[1]
    if len(args) > 2 or type(y) is not RaggedBatch or is_dynamo_compiling():
        return None
    alike = x._geometry is y._geometry and x._shape.axes == y._shape.axes == IMAGES.axes
    return [unwrap(x), unwrap(y)] if alike else None


def _aligned(
    func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], target: Packed | None = None
) -> tuple[Any, ...]:
    """What `align_all` gives and, beside a Dim, the dtypes of the result and of the work."""
    what, given, into = name_of(func), [*args, *kwargs.values()], target is not None
    args = args if target is None else (target, *args[1:])
    if not has_dim(given):
        return *align_all(args, kwargs, what, None, into), []
    common = common_dtype(given)
    working = working_dtype(common, what, rounds=kwargs.get("rounding_mode") is not None)
    return *align_all(args, kwargs, what, working, into), [common, working]


_RELU = "relu", "relu_"


@_dynamo.constant_while_tracing
def _place_of_inplace(func: Function) -> int:
    names = list(inspect.signature(func).parameters) if inspect.isfunction(func) else []
    return names.index("inplace") if "inplace" in names else sys.maxsize


def _writes(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """torch's functions pass `inplace` on by name, but Dynamo passes what the user wrote."""
    if kwargs.get("inplace"):
        return True
    place = _place_of_inplace(func) if is_dynamo_compiling() else len(args)
    return place < len(args) and bool(args[place])


def _is_traced_relu(func: Function, values: Tensor) -> bool:
    return is_dynamo_compiling() and name_of(func) in _RELU and traced_relu.suits(values)


@override(*named(_ALL), *methods(_OPERATORS))
def pointwise(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    if args and _writes(func, args, kwargs):
        return in_place(func, *args, **kwargs)
    operands, dtypes = _unaligned(args, kwargs), []
    if operands is None:
        like, operands, kwargs, dtypes = _aligned(func, args, kwargs)
        values, geometry, shape = like.values, like.geometry, like.shape
    else:
        values, geometry, shape = operands[0], args[0]._geometry, args[0]._shape
    if _is_traced_relu(func, values):
        result = traced_relu.relu(values)
    elif is_dynamo_compiling() or values.numel() < cpu_only.MIN_ELEMENTS:
        result = func(*operands, **kwargs)
    else:
        result = large.apply(func, values, operands, kwargs)
    if result is NotImplemented:  # As for `x == None`.
        return result
    if operands and result is operands[0]:  # As dropout that drops nothing.
        return args[0]
    if dtypes:
        result = narrowed(result, *dtypes)
    return wrap(result, geometry, shape.fresh())


@override(F.gelu)
def gelu(func: Function, input: RaggedBatch, approximate: str = "none") -> Tensor:
    return wrap(pages.gelu(unwrap(input), approximate), input._geometry, input._shape.fresh())


@override(*named(_IN_PLACE), *methods(_IN_PLACE_OPERATORS))
def in_place(func: Function, input: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(input, RaggedBatch):
        raise RuntimeError(
            f"{name_of(func)}: a plain tensor cannot take a RaggedBatch in place; "
            "write `a = a + x` in place of `a += x`"
        )
    target = for_writing(input)
    operands, keywords = _unaligned((input, *args), kwargs), kwargs
    if operands is None:
        target, operands, keywords, _ = _aligned(func, (input, *args), kwargs, target)
    is_done = (
        not is_dynamo_compiling()
        and target.values.numel() >= cpu_only.MIN_ELEMENTS
        and large.apply_in_place(func, target.values, operands, keywords)
    )
    if _is_traced_relu(func, target.values):
        target.values.copy_(traced_relu.relu(target.values))
    elif not is_done and func(*operands, **keywords) is NotImplemented:
        return NotImplemented
    written(target)
    return input


def _with_image_operand(batch: Any, operand: Any, what: str) -> tuple[Tensor, Tensor] | None:
    """The values and an [N, C] operand, where one fused pass can combine the two."""
    if not isinstance(batch, RaggedBatch) or not isinstance(operand, Tensor):
        return None
    if isinstance(operand, (RaggedBatch, Dim)) or operand.dim() != batch._shape.rank:
        return None
    packed = contents(batch)
    values, count = packed.values, packed.geometry.count
    if (
        operand.dtype != values.dtype
        or not values.is_floating_point()
        or holds_windows(packed.shape)
    ):
        return None
    rows = constant_rows(operand, packed, what)
    if rows is None or rows.shape[0] == 1:
        return None
    if any(size != 1 and size != own for size, own in zip(rows.shape[1:], values.shape[1:])):
        return None
    rows = convert(rows, wide_type(values.dtype)).expand(count, *values.shape[1:])
    return values, as_matrix(rows)


def _affine(batch: RaggedBatch, values: Tensor, scale: Any, shift: Any) -> Tensor:
    result = image_affine(as_matrix(values), scale, shift, batch._geometry.lines().sizes)
    return wrap_like(with_channels_of(result, values), batch)


@override(*named("mul __mul__ __rmul__ add __add__ __radd__"))
def commutative(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 2 and type(args[0]) is not type(args[1]) and not kwargs:
        batch, operand = args if isinstance(args[0], RaggedBatch) else args[::-1]
        fused = _with_image_operand(batch, operand, name_of(func))
        if fused is not None:
            values, rows = fused
            scales = name_of(func) in ("mul", "__mul__", "__rmul__")
            return _affine(batch, values, rows if scales else None, None if scales else rows)
    return pointwise(func, *args, **kwargs)


@override(*named("sub __sub__"))
def subtract(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 2 and not kwargs:
        fused = _with_image_operand(args[0], args[1], name_of(func))
        if fused is not None:
            return _affine(args[0], fused[0], None, -fused[1])
    return pointwise(func, *args, **kwargs)


@override(*named("div divide true_divide __truediv__"))
def divide(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 2 and not kwargs and large.divides_by_image(*args):
        fused = _with_image_operand(args[0], args[1], name_of(func))
        if fused is not None:
            (values, divisors), sizes = fused, args[0]._geometry.lines().sizes
            result = large.divided_by_image(as_matrix(values), divisors, sizes)
            return wrap_like(with_channels_of(result, values), args[0])
    return pointwise(func, *args, **kwargs)


@override(*named("where"))
def where(func: Function, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        return tuple(coordinates([*args, *kwargs.values()][0], "where"))
    return pointwise(func, *args, **kwargs)


@override(*named("prelu"))
def prelu(func: Function, input: Any, weight: Tensor) -> Tensor:
    batch = batch_of(input, "prelu")
    if dense(weight, "prelu").numel() == 1:
        return wrap_like(cpu_only.prelu(unwrap(batch), weight), batch)
    packed, axis = along_channel(contents(batch), 1, "prelu")
    place, values = packed.shape.packed_axis(axis), packed.values
    if place == 1:
        return wrap(*packed.like(cpu_only.prelu(values, weight)))
    return wrap(*packed.like(func(values.movedim(place, 1), weight).movedim(1, place)))


@override(F.dropout1d, F.dropout2d, F.dropout3d, F.feature_alpha_dropout)
def drop_channels(
    func: Function, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    what, is_alpha = name_of(func), func is F.feature_alpha_dropout
    sides = min(max(input._shape.rank - 2, 1), 3) if is_alpha else int(what[-2])
    values = nchw(input, what, sides).values
    if input._shape.batch_axis() != 0:
        refuse(f"{what} of anything but a batch of samples", contents(input))
    shape = input._geometry.count, values.shape[1], *[1] * sides
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not training or p == 0:
        return input
    if not is_alpha:
        mask = func(values.new_ones(shape), p, True)
        return (
            in_place(Tensor.mul_, input, mask) if inplace else commutative(torch.mul, input, mask)
        )
    # The dense op is affine in each channel, so two values of it give its slope and intercept.
    ends = func(torch.cat([values.new_zeros(shape), values.new_ones(shape)], -1), p, True)
    result = pointwise(torch.addcmul, ends[..., :1], input, ends.diff())
    return in_place(Tensor.copy_, input, result) if inplace else result


def _same_shape(first: Packed, second: Packed) -> bool:
    outlines = [(p.shape.rank, p.shape.batch_axis(), p.geometry.count) for p in (first, second)]
    return outlines[0] == outlines[1] and all(
        torch.equal(first.lengths(axis), second.lengths(axis)) for axis in range(first.shape.rank)
    )


@override(*named("allclose equal"))
def compare_whole(func: Function, input: Any, other: Any, *args: Any, **kwargs: Any) -> bool:
    batches = [batch_of(x, "equal") for x in (input, other)] if name_of(func) == "equal" else []
    if batches and not _same_shape(*map(contents, batches)):
        return False
    return func(*align_all((input, other), {}, name_of(func))[1], *args, **kwargs)
