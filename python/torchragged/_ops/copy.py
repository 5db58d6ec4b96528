"""The strided copy, which makes every rearrangement that is not a view."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat
from torchragged._ops.registration import Gradients, Saved, register


def _fake(sources: list[Tensor], plans: list[Tensor], size: int, swapped: bool) -> Tensor:
    return sources[0].new_empty(size)


def _save(ctx: Any, inputs: Saved, output: Tensor) -> None:
    # Plans are constants, and may come from a cache that was filled in inference mode, where
    # `save_for_backward` would refuse them.
    sources, ctx.plans, _, ctx.swapped = inputs
    ctx.shapes = [source.shape for source in sources]


def _gradients(ctx: Any, grad: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    return [
        _copy([grad], [plan], math.prod(shape), not ctx.swapped).view(shape) if wanted else None
        for plan, shape, wanted in zip(ctx.plans, ctx.shapes, needed, strict=True)
    ]


def _backward(ctx: Any, saved: Saved, grad: Tensor) -> tuple[Any, ...]:
    return _gradients(ctx, grad, ctx.needs_input_grad[0]), [None] * len(ctx.plans)


_call = register("strided_copy", _fake, _save, _backward)


class StridedCopy(torch.autograd.Function):
    """The eager path. Autograd sees no tensors in a list, so the sources come one by one."""

    @staticmethod
    def forward(ctx: Any, settings: Saved, *sources: Tensor) -> Tensor:
        output: Tensor = _call(sources, *settings)
        ctx.takes_packed_gradients = True
        _save(ctx, (sources, *settings), output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        with _compat.as_packed():
            return None, *_gradients(ctx, grad, ctx.needs_input_grad[1:])


def _copy(sources: list[Tensor], plans: list[Tensor], size: int, swapped: bool) -> Tensor:
    if not is_dynamo_compiling() and torch.is_grad_enabled():
        for source in sources:
            if source.requires_grad:
                return StridedCopy.apply((plans, size, swapped), *sources)
    return _call(sources, plans, size, swapped)


def strided_copy(sources: Sequence[Tensor], plans: Sequence[Tensor], size: int) -> Tensor:
    """A 1-D tensor of `size` elements, taken from the sources' contiguous elements.

    Each source has a plan: an int64 CPU `[rows, 3, 1 + loops]` tensor, whose rows are loop nests.
    `plan[r, 0, 1:]` are the extents, `plan[r, 1]` is the base and then the strides in the source,
    and `plan[r, 2]` is the same in the result. No element may be read twice or written twice.
    What no plan writes is zero.
    """
    return _copy(list(sources), list(plans), size, False)
