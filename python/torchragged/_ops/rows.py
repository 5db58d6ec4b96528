"""Broadcasting and reducing float32 `[P, C]` on the CPU. Each is the other's gradient.

torch's kernels do both a row at a time, which is slow where a row is a few channels.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchragged import _compat
from torchragged._ops import cpu_only
from torchragged._ops.reduce import image_sum
from torchragged._ops.registration import Gradients, Saved, register

# Both are in the order of csrc/common/rows.h.
ADD, SUBTRACT, MULTIPLY, DIVIDE, _COPY_SECOND = range(5)
REDUCTIONS = "sum", "mean", "prod", "amax", "amin", "norm", "logsumexp"
_TORCH = {name: getattr(torch, name) for name in REDUCTIONS} | {"norm": torch.linalg.vector_norm}


def _fake_arithmetic(first: Tensor, second: Tensor, sizes: Tensor | None, operation: int) -> Tensor:
    rows, channels = second.shape
    return first.new_empty(
        torch.broadcast_shapes(first.shape, (rows if sizes is None else 1, channels))
    )


def _save_arithmetic(ctx: Any, inputs: Saved, output: Tensor) -> None:
    first, second, ctx.sizes, ctx.operation = inputs
    ctx.shapes, multiplies = (first.shape, second.shape), ctx.operation in (MULTIPLY, DIVIDE)
    ctx.save_for_backward(
        first if multiplies and second.requires_grad else None,
        second if multiplies and (first.requires_grad or ctx.operation == DIVIDE) else None,
    )


def _summed(x: Tensor, factor: Tensor | None, shape: torch.Size, sizes: Tensor | None) -> Tensor:
    """x * factor, summed to the shape of an operand."""
    over_rows = sizes is not None or shape[0] != x.shape[0]
    if factor is not None and not (over_rows and factor.shape == x.shape):
        x, factor = arithmetic(x, factor, None, MULTIPLY), None
    if over_rows:
        x = image_sum(x, factor, _as_one_line(x) if sizes is None else sizes)
    if shape[1] == x.shape[1]:
        return x
    total = reduced("sum", x, [1], True)
    return x.sum(1, keepdim=True) if total is None else total


def _arithmetic_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    (first, second), sizes, operation = saved, ctx.sizes, ctx.operation
    needs_first, needs_second = ctx.needs_input_grad[:2]
    first_grad, second_grad, scaled = None, None, grad
    if second is not None:
        scaled = arithmetic(grad, second, sizes, operation)
    if needs_first and operation != _COPY_SECOND:
        first_grad = _summed(scaled, None, ctx.shapes[0], None)
    if needs_second:
        if operation == DIVIDE:
            grad, first = scaled, arithmetic(first, second, sizes, DIVIDE)
        second_grad = _summed(grad, first, ctx.shapes[1], sizes)
        second_grad = -second_grad if operation in (SUBTRACT, DIVIDE) else second_grad
    return first_grad, second_grad


# (first, second, sizes, operation). With `sizes`, `second` has a row for each image.
arithmetic = register("arithmetic", _fake_arithmetic, _save_arithmetic, _arithmetic_backward)
_overwrite = torch.ops.torchragged.arithmetic_.default
torch.library.register_fake(_overwrite, lambda *_: None)


def spelled_out(operand: Tensor, shape: torch.Size) -> Tensor:
    """A contiguous copy of what broadcasts to this shape."""
    return arithmetic(operand.new_empty(()).expand(shape), operand, None, _COPY_SECOND)


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, operation: int) -> Tensor:
        ctx.takes_packed_gradients, ctx.operation = True, operation
        ctx.save_for_backward(second if operation in (MULTIPLY, DIVIDE) else None)
        ctx.mark_dirty(first)
        _overwrite(first, second, None, operation)
        return first

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (second,) = ctx.saved_tensors
        with _compat.as_packed():
            grad = grad if second is None else arithmetic(grad, second, None, ctx.operation)
        return grad, None, None


def in_place(first: Tensor, second: Tensor, operation: int) -> bool:
    """Returns False where it leaves the work to torch, which may also refuse it."""
    if not first.is_contiguous() or first.is_inference() != torch.is_inference_mode_enabled():
        return False
    if first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr():
        return False
    if torch.is_grad_enabled() and (first.requires_grad or second.requires_grad):
        if second.requires_grad or first.is_leaf or _compat.is_view(first):
            return False
        _InPlace.apply(first, second, operation)
    else:
        with _compat.below_autograd():
            _overwrite(first, second, None, operation)
        torch.autograd.graph.increment_version(first)
    return True


def _as_one_line(values: Tensor) -> Tensor:
    """The sizes with which a per-image reduction spans all rows."""
    return torch.tensor([[1, values.shape[0]]], device="cpu")


def _fake_reduce(
    x: Tensor, grad: Tensor | None, code: int, with_indices: bool
) -> tuple[Tensor, Tensor]:
    rows, channels = x.shape
    indices = x.new_empty(rows if with_indices else 0, 1, dtype=torch.int64)
    return x.new_empty(rows, 1 if grad is None else channels), indices


def _save_reduce(ctx: Any, inputs: Saved, output: Saved) -> None:
    x, _, ctx.code, ctx.with_indices = inputs
    ctx.shape = x.shape
    ctx.mark_non_differentiable(output[1])
    if REDUCTIONS[ctx.code] not in ("sum", "mean"):
        ctx.save_for_backward(output[1] if ctx.with_indices else x)


def _reduce_backward(ctx: Any, saved: Saved, grad: Tensor, _: Tensor) -> Gradients:
    name = REDUCTIONS[ctx.code]
    if name in ("sum", "mean"):
        return (spelled_out(grad if name == "sum" else grad / ctx.shape[1], ctx.shape),)
    if ctx.with_indices:
        return (grad.new_zeros(ctx.shape).scatter_(1, saved[0], grad),)
    if not torch.is_grad_enabled():
        return (_reduce(saved[0], grad, ctx.code, False)[0],)
    return (cpu_only.own_gradient(partial(_TORCH[name], dim=1, keepdim=True), saved[0], grad),)


_reduce = register("reduce_rows", _fake_reduce, _save_reduce, _reduce_backward)


def _dropping(result: Tensor, axis: int, keepdim: bool) -> Tensor:
    return result if keepdim else result.squeeze(axis)


def reduced(name: str, values: Tensor, axes: list[int], keepdim: bool) -> Tensor | None:
    """torch's function of this name, or None where that is as quick."""
    if not cpu_only.is_narrow(values) or (name == "prod" and values.dtype != torch.float32):
        return None
    if axes == [1] and values.shape[1] > 1:
        result = _reduce(values.float(), None, REDUCTIONS.index(name), False)[0]
    elif axes == [0] and name in ("sum", "mean") and values.shape[1] > 1:
        result = image_sum(values, None, _as_one_line(values))
        result = result if name == "sum" else result / values.shape[0]
    else:
        return None
    return _dropping(result.to(values.dtype), axes[0], keepdim)


def along(name: str, values: Tensor, axis: int, keepdim: bool) -> Any:
    """The same for the functions that take one dimension."""
    if name == "prod":
        return reduced(name, values, [axis], keepdim)
    if (
        name not in ("max", "min", "argmax", "argmin")
        or axis != 1
        or not cpu_only.is_narrow(values)
    ):
        return None
    floats = values.detach().float() if name.startswith("arg") else values.float()
    found, indices = _reduce(floats, None, REDUCTIONS.index(f"a{name[-3:]}"), True)
    indices = _dropping(indices, 1, keepdim)
    if name.startswith("arg"):
        return indices
    found = _dropping(found.to(values.dtype), 1, keepdim)
    return getattr(torch.return_types, name)((found, indices))
