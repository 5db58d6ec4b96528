"""Stand-ins for kernels of torch's that go through [P, C] row by row on the CPU.

Compiled code and CUDA have no such trouble, and keep torch's own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat
from torchragged._ops.registration import Gradients, Saved, register

MOST_CHANNELS = 31  # As in csrc/common/narrow_softmax.h.
MIN_ELEMENTS = 1 << 15  # With fewer, torch is done before one of our ops has been chosen.
_FLOATS = torch.float32, torch.float16, torch.bfloat16


def is_eager_on_cpu(values: Tensor) -> bool:
    return not is_dynamo_compiling() and values.is_cpu and not _compat.in_forward_ad()


def is_large(values: Tensor) -> bool:
    """For stand-ins that give torch's bits, so that a batch's size may decide between the two."""
    if is_dynamo_compiling() or not values.is_cpu or _compat.has_dispatch_mode():
        return False
    return values.numel() >= MIN_ELEMENTS and not _compat.in_forward_ad()


def own_gradient(function: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Tensor:
    """By torch's formula, which has derivatives in turn, at the cost of running it again."""
    further = torch.is_grad_enabled()
    with torch.enable_grad():
        # Hooks on x must not see this pass, and a checkpoint may hand back an x without a graph.
        x = x.view_as(x) if further and x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(function(x), x, grad, create_graph=further)[0]


def is_narrow(values: Tensor) -> bool:
    """Whether `softmax` and the reductions over channels take them."""
    if not is_eager_on_cpu(values) or values.dim() != 2:
        return False
    return values.dtype in _FLOATS and 1 <= values.shape[1] <= MOST_CHANNELS


def _save_softmax(ctx: Any, inputs: Saved, output: Tensor) -> None:
    ctx.logarithm = inputs[2]
    ctx.save_for_backward(output)


def _softmax_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    (output,) = saved
    if not torch.is_grad_enabled():
        return (_softmax(output, grad, ctx.logarithm),)
    if ctx.logarithm:
        return (grad - output.exp() * grad.sum(1, keepdim=True),)
    return (output * (grad - (grad * output).sum(1, keepdim=True)),)


_softmax = register(
    "narrow_softmax", lambda x, *_: x.new_empty(x.shape), _save_softmax, _softmax_backward
)


def softmax(values: Tensor, logarithm: bool) -> Tensor:
    return _softmax(values.float(), None, logarithm).to(values.dtype)


def _save_prelu(ctx: Any, inputs: Saved, output: Saved) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:2])


def _prelu_backward(ctx: Any, saved: Saved, grad: Tensor, _: Tensor) -> Gradients:
    x, slopes = saved
    if torch.is_grad_enabled():
        return torch.where(x > 0, grad, grad * slopes), torch.where(x > 0, 0, grad * x).sum(0)
    x_grad, shares = _prelu(x, slopes, grad)
    return x_grad, shares.sum(0).float()


def _fake_prelu(x: Tensor, slopes: Tensor, grad: Tensor | None) -> tuple[Tensor, Tensor]:
    chunks = 0 if grad is None else torch.library.get_ctx().new_dynamic_size()
    return x.new_empty(x.shape), x.new_empty(chunks, x.shape[1], dtype=torch.float64)


_prelu = register("prelu", _fake_prelu, _save_prelu, _prelu_backward)


def prelu(values: Tensor, weight: Tensor) -> Tensor:
    """torch's, with a slope for all or for each of dimension 1."""
    if not is_eager_on_cpu(values) or values.dim() != 2 or torch.is_autocast_enabled("cpu"):
        return torch.prelu(values, weight)
    fits = weight.shape in ((), (1,), values.shape[1:]) and values.shape[1] > 0
    if not fits or not weight.is_cpu or not values.dtype == weight.dtype == torch.float32:
        return torch.prelu(values, weight)
    return _prelu(values, weight.expand(values.shape[1]), None)[0]


evaluate_batch_norm = register("evaluate_batch_norm", lambda x, *_: x.new_empty(x.shape))
