"""Reused memory under large results that torch's kernels fill on the CPU.

A result for a whole batch is too large for `malloc` to reuse, and faulting it in takes several
times as long as an activation does. These come from the cache that our kernels' results use.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged import _compat
from torchragged._ops import cpu_only
from torchragged._ops.registration import register

MIN_BYTES = 4 << 20
_aten = torch.ops.aten
_reused_empty = register("reused_empty", lambda like, shape: like.new_empty(shape))


def empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    if like.is_cpu and torch.Size(shape).numel() * like.element_size() >= MIN_BYTES:
        return _reused_empty(like.detach(), shape)
    return like.new_empty(shape)


class _Kernels(NamedTuple):
    function: Callable[[Tensor], Tensor]
    forward: Callable[..., Tensor]  # (x, out=)
    backward: Callable[..., Tensor]  # (grad, what is saved, grad_input=)
    saves_result: bool


def _gelu(approximate: str) -> _Kernels:
    kernels = F.gelu, _aten.gelu.out, _aten.gelu_backward.grad_input
    function, forward, backward = [partial(kernel, approximate=approximate) for kernel in kernels]
    return _Kernels(function, forward, backward, False)


def _relu_backward(grad: Tensor, result: Tensor, **into: Tensor) -> Tensor:
    return _aten.threshold_backward(grad, result, 0, **into)


ACTIVATIONS = {
    "relu": _Kernels(torch.relu, partial(torch.clamp_min, min=0), _relu_backward, True),
    "sigmoid": _Kernels(torch.sigmoid, torch.sigmoid, _aten.sigmoid_backward, True),
    "tanh": _Kernels(torch.tanh, torch.tanh, _aten.tanh_backward, True),
    "silu": _Kernels(F.silu, _aten.silu.out, _aten.silu_backward.grad_input, False),
    "gelu none": _gelu("none"),
    "gelu tanh": _gelu("tanh"),
}


class Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: _Kernels) -> Tensor:
        ctx.takes_packed_gradients, ctx.kernels = True, kernels
        result = kernels.forward(x, out=empty(x, x.shape))
        ctx.save_for_backward(result if kernels.saves_result else x)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (saved,), kernels = ctx.saved_tensors, ctx.kernels
        with _compat.as_packed():
            if not torch.is_grad_enabled():
                return kernels.backward(grad, saved, grad_input=empty(saved, saved.shape)), None
            if kernels.saves_result:
                return kernels.backward(grad, saved), None
            return cpu_only.own_gradient(kernels.function, saved, grad), None


class ReluInPlace(Activation):
    """For the sake of its gradient, which is a new tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: _Kernels) -> Tensor:
        ctx.takes_packed_gradients, ctx.kernels = True, kernels
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.relu_())
        return x


def relu_in_place(x: Tensor) -> bool:
    """Returns False where it leaves the work to torch, which may also refuse it."""
    if not torch.is_grad_enabled() or x.is_leaf or _compat.is_view(x) or not is_large(x):
        return False
    ReluInPlace.apply(x, ACTIVATIONS["relu"])
    return True


class Layers(torch.autograd.Function):
    """Stacks `count` copies or, if that is 0, adds up a stack. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int) -> Tensor:
        ctx.takes_packed_gradients, ctx.count = True, 0 if count else len(x)
        if count:
            return empty(x, (count, *x.shape)).copy_(x)
        return torch.sum(x, 0, dtype=x.dtype, out=empty(x, x.shape[1:]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        with _compat.as_packed():
            return Layers.apply(grad, ctx.count), None


def stacked(x: Tensor, count: int) -> Tensor:
    if count > 1 and cpu_only.is_large(x):
        return Layers.apply(x, count)
    return x.expand(count, *x.shape).contiguous()


def added_up(stack: Tensor) -> Tensor:
    if cpu_only.is_large(stack):
        return Layers.apply(stack, 0)
    return stack.sum(0, dtype=stack.dtype)


def is_large(x: Tensor) -> bool:
    if not cpu_only.is_large(x) or x.nbytes < MIN_BYTES:
        return False
    return x.is_floating_point() and x.is_contiguous()


def activation(name: str, x: Tensor) -> Tensor:
    """torch's, bit for bit."""
    return Activation.apply(x, ACTIVATIONS[name])


def gelu(x: Tensor, approximate: str) -> Tensor:
    if is_large(x) and f"gelu {approximate}" in ACTIVATIONS:
        return activation(f"gelu {approximate}", x)
    return F.gelu(x, approximate=approximate)
