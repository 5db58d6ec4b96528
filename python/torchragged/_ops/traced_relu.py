"""ReLU for compiled training on the CPU, which keeps its result for backward as eager mode does.

Otherwise the compiler keeps a mask of bools, and Inductor's CPU code writes those one at a time,
which takes longer than a convolution. It cannot do so for a gradient that it cannot see into.
"""

from typing import Any

import torch
from torch import Tensor

from torchragged import _compat, _dynamo
from torchragged._ops import pages

torch.library.define("torchragged::traced_relu", "(Tensor x) -> Tensor")
torch.library.define("torchragged::relu_grad", "(Tensor grad, Tensor result) -> Tensor")
torch.library.register_fake("torchragged::relu_grad", lambda grad, _: grad.new_empty(grad.shape))


@torch.library.impl("torchragged::relu_grad", "CPU")
def _relu_grad(grad: Tensor, result: Tensor) -> Tensor:
    into = pages.empty(grad, grad.shape)
    return torch.ops.aten.threshold_backward.grad_input(grad, result, 0, grad_input=into)


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.takes_packed_gradients = True
        result = torch.relu(x)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (result,) = ctx.saved_tensors
        with _compat.as_packed():
            if torch.is_grad_enabled():
                return torch.ops.aten.threshold_backward(grad, result, 0)
            return torch.ops.torchragged.relu_grad(grad, result)


# Dynamo takes the op whole, and the stage after it traces through.
torch.library.impl("torchragged::traced_relu", "CompositeImplicitAutograd", _Relu.apply)
relu = torch.ops.torchragged.traced_relu.default


def suits(x: Tensor) -> bool:
    """An exported program keeps torch's own op."""
    return x.is_cpu and x.requires_grad and torch.is_grad_enabled() and not _dynamo.is_exporting()
