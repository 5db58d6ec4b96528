"""A convolution with its own weight for each item, by torch's kernel on each.

The op gives any one of the input, the weight and the output from the other two, where an input or a
weight stands for its gradient. So each of its gradients is the op again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._ops import pages
from torchragged._ops.registration import Gradients, Saved, register

INPUT, WEIGHT, OUTPUT = range(3)


def _items(values: Tensor, sizes: Tensor) -> list[Tensor]:
    """Each as a dense batch of one."""
    pairs = zip(values.split(sizes.prod(1).tolist()), sizes.tolist())
    return [rows.view(1, *sides, values.shape[1]).movedim(-1, 1) for rows, sides in pairs]


def _item_conv(
    first: Tensor,
    second: Tensor,
    sizes: Tensor,
    output_sizes: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    wanted: int,
    shape: Sequence[int],
) -> Tensor:
    result = pages.empty(first, tuple(shape))
    tensors = [first.contiguous(), second.contiguous()]
    tensors.insert(wanted, result)
    window = stride, padding, dilation, False, [0] * len(stride), groups
    inputs, outputs = _items(tensors[INPUT], sizes), _items(tensors[OUTPUT], output_sizes)
    mask = [wanted == INPUT, wanted == WEIGHT, False]
    for x, weight, y in zip(inputs, tensors[WEIGHT].unbind(), outputs, strict=True):
        if wanted == OUTPUT:
            y.copy_(torch.convolution(x, weight, None, *window))
        else:
            grads = torch.ops.aten.convolution_backward(y, x, weight, None, *window, mask)
            (x, weight)[wanted].copy_(grads[wanted])
    return result


def _fake(first: Tensor, *rest: Any) -> Tensor:
    return first.new_empty(rest[-1])


def _save(ctx: Any, inputs: Saved, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings, ctx.wanted = inputs[2:8], inputs[8]


def _backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    tensors = [*saved[: ctx.wanted], grad, *saved[ctx.wanted :]]
    roles = [role for role in range(3) if role != ctx.wanted]
    return tuple(
        item_conv(*tensors[:role], *tensors[role + 1 :], *ctx.settings, role, tensors[role].shape)
        if needed
        else None
        for role, needed in zip(roles, ctx.needs_input_grad)
    )


torch.library.define(
    "torchragged::item_conv",
    "(Tensor first, Tensor second, Tensor sizes, Tensor output_sizes, int[] stride, int[] padding, "
    "int[] dilation, SymInt groups, int wanted, SymInt[] shape) -> Tensor",
)
torch.library.impl("torchragged::item_conv", "default", _item_conv)
# The input and the output are packed, and the weight is [N, *an item's weight]. `shape` is that of
# the one that is wanted.
item_conv = register("item_conv", _fake, _save, _backward)
