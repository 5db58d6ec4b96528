"""The activations that kernels fuse, and their derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class Activation(NamedTuple):
    name: str | None
    function: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # Of the gradient and the input or the output.
    needs_input: bool


# In the order of `Activation` in csrc/common/activation.h.
ACTIVATIONS = (
    Activation(None, lambda x: x, lambda grad, _: grad, False),
    Activation("relu", F.relu, lambda grad, y: aten.threshold_backward(grad, y, 0), False),
    Activation("relu6", F.relu6, lambda grad, y: aten.hardtanh_backward(grad, y, 0, 6), False),
    Activation("sigmoid", torch.sigmoid, aten.sigmoid_backward, False),
    # aten.silu_backward has no derivative of its own.
    Activation("silu", F.silu, lambda grad, x: grad * (s := x.sigmoid()) * (1 + x - x * s), True),
    Activation("gelu", F.gelu, aten.gelu_backward, True),
    Activation("hardswish", F.hardswish, aten.hardswish_backward, True),
)
_CODES = {activation.name: code for code, activation in enumerate(ACTIVATIONS)}


def activation_code(name: str | None) -> int:
    if name not in _CODES:
        raise ValueError(f"unknown activation {name!r}; choose from {list(_CODES)}")
    return _CODES[name]
