"""Chooses the kernel of a pointwise operation on large packed values, in eager mode on the CPU."""

from typing import Any

import torch
from torch import Tensor

from torchragged._ops import cpu_only, pages, rows
from torchragged._overrides.registry import Function
from torchragged._subclass import name_of

_OPERATIONS = {
    name: operation
    for operation, names in [
        (rows.ADD, "add __add__ __radd__ add_ __iadd__"),
        (rows.SUBTRACT, "sub subtract __sub__ rsub __rsub__ sub_ subtract_ __isub__"),
        (rows.MULTIPLY, "mul multiply __mul__ __rmul__ mul_ multiply_ __imul__"),
        (rows.DIVIDE, "div divide true_divide __truediv__"),
        (rows.DIVIDE, "div_ divide_ true_divide_ __idiv__ __itruediv__"),
    ]
    for name in names.split()
}
# With float32 operands, each of these gives float32 of their shape, and takes `out`.
_WITH_OUT = {
    spelling: getattr(torch, name)
    for name in """
        abs addcdiv addcmul ceil clamp clamp_max clamp_min clip cos erf exp expm1 floor lerp log
        log10 log1p log2 maximum minimum neg pow reciprocal round rsqrt sign sin sqrt square
    """.split()
    for spelling in (name, f"__{name}__")
}
# From so many channels on, torch's kernels fill their vectors within a row.
_WIDE, _WIDE_FOR_A_COPY = 32, 8


def _is_float(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.dtype == torch.float32 and operand.is_cpu


def _as_matrix(operand: Any) -> Tensor | None:
    if type(operand) is float or (type(operand) is int and abs(operand) <= 2**24):
        return torch.tensor([[operand]], dtype=torch.float32, device="cpu")
    if not _is_float(operand) or operand.dim() not in (0, 2):
        return None
    return operand if operand.dim() else operand.view(1, 1)


def _shape_of(operands: list[Tensor]) -> torch.Size | None:
    """Of the result, if they broadcast."""
    height, width = [max(sizes) for sizes in zip(*[x.shape for x in operands])]
    fits = all(x.shape[0] in (1, height) and x.shape[1] in (1, width) for x in operands)
    return torch.Size((height, width)) if fits else None


def _breaks_rows(operand: Tensor, shape: torch.Size) -> bool:
    """Whether it keeps torch from treating all rows as one."""
    if shape[1] == 1 or operand.numel() == 1:
        return False
    return operand.shape != shape or not operand.is_contiguous()


def _pair(name: str, operands: list[Any], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """Two operands for our kernel, the result's shape, and whether torch's would be slow."""
    if name not in _OPERATIONS or len(operands) != 2 or kwargs:
        return None
    first, second = map(_as_matrix, operands)
    if first is None or second is None or (shape := _shape_of([first, second])) is None:
        return None
    broken = _breaks_rows(first, shape) or _breaks_rows(second, shape)
    return first, second, shape, broken and shape[1] < _WIDE


def apply(func: Function, values: Tensor, operands: list[Any], kwargs: dict[str, Any]) -> Any:
    """`values` are those of one batch among the operands."""
    if not cpu_only.is_large(values):
        return func(*operands, **kwargs)
    name = name_of(func)
    if (pair := _pair(name, operands, kwargs)) is not None:
        first, second, shape, is_slow = pair
        if is_slow or 4 * shape.numel() >= pages.MIN_BYTES:
            first, second = (second, first) if "rsub" in name else (first, second)
            return rows.arithmetic(first, second, None, _OPERATIONS[name])
    if len(operands) == 1 and name in pages.ACTIVATIONS and pages.is_large(operands[0]):
        return pages.activation(name, operands[0])
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not tensors or not all(x.dim() == 2 and _is_float(x) for x in tensors):
        return func(*operands, **kwargs)
    shape = _shape_of(tensors)
    if shape is not None and len(tensors) > 1 and shape[1] < _WIDE_FOR_A_COPY:
        operands = [_spelled_out(x, shape) for x in operands]
    if shape is not None and name in _WITH_OUT and _may_write_out(operands, kwargs, shape):
        return _WITH_OUT[name](*operands, **kwargs, out=pages.empty(tensors[0], shape))
    return func(*operands, **kwargs)


def _may_write_out(operands: list[Any], kwargs: dict[str, Any], shape: torch.Size) -> bool:
    """Autograd does not follow `out`."""
    if 4 * shape.numel() < pages.MIN_BYTES or not isinstance(operands[0], Tensor):
        return False
    others = [x for x in operands if not isinstance(x, Tensor)] + list(kwargs.values())
    if not all(x is None or type(x) in (int, float) for x in others):
        return False
    needs_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in operands)
    return not (needs_gradient and torch.is_grad_enabled())


def _spelled_out(operand: Any, shape: torch.Size) -> Any:
    is_slow = _is_float(operand) and _breaks_rows(operand, shape)
    return rows.spelled_out(operand, shape) if is_slow else operand


def apply_in_place(
    func: Function, values: Tensor, operands: list[Any], kwargs: dict[str, Any]
) -> bool:
    """Returns whether it did the work."""
    if not cpu_only.is_large(values):
        return False
    name = name_of(func)
    if name in ("relu", "relu_") and len(operands) == 1:
        return pages.relu_in_place(operands[0])
    if (pair := _pair(name, operands, kwargs)) is None:
        return False
    first, second, shape, is_slow = pair
    return is_slow and first.shape == shape and rows.in_place(first, second, _OPERATIONS[name])


def divides_by_image(batch: Any, operand: Any) -> bool:
    if type(operand) is not Tensor or not isinstance(batch, Tensor):
        return False
    return cpu_only.is_large(batch) and _is_float(batch)


def divided_by_image(values: Tensor, divisors: Tensor, sizes: Tensor) -> Tensor:
    return rows.arithmetic(values, divisors, sizes, rows.DIVIDE)
