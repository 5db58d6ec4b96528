"""The CTC loss of each image's rows. A loss is one number, so its gradient is found with it."""

from typing import Any

import torch
from torch import Tensor

from torchragged._ops.reduce import image_expand
from torchragged._ops.registration import Gradients, Saved, register


def _fake(log_probs: Tensor, sizes: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    rows, classes = log_probs.shape
    return log_probs.new_empty(sizes.shape[0]), log_probs.new_empty(rows, classes * rest[-1])


def _save(ctx: Any, inputs: Saved, outputs: tuple[Tensor, Tensor]) -> None:
    ctx.blank, ctx.training = inputs[4:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(outputs[1], *inputs[1:4], None if ctx.training else inputs[0])


def _backward(ctx: Any, saved: Saved, grad: Tensor | None, second: Tensor | None) -> Gradients:
    gradient, sizes, targets, spans, log_probs = saved
    if second is not None:
        raise RuntimeError("torchragged: ctc_loss has no second derivative")
    if grad is None:
        return (None,)
    if not ctx.training:  # A program that was exported without gradients may be asked for them.
        gradient = _ctc(log_probs, sizes, targets, spans, ctx.blank, True)[1]
    scale = image_expand(grad.unsqueeze(1), sizes, gradient.shape[0])
    # A loss that is left out, as an infinite one may be, passes on no NaN.
    return ((gradient * scale).masked_fill_(scale == 0, 0),)


_ctc = register("ctc", _fake, _save, _backward)


def ctc(log_probs: Tensor, sizes: Tensor, targets: Tensor, spans: Tensor, blank: int) -> Tensor:
    """`spans` is int64 CPU `[N, 3]`: how many of an image's rows count, where its labels start
    among the flat int64 `targets`, and how many there are."""
    learns = torch.is_grad_enabled() and log_probs.requires_grad
    return _ctc(log_probs, sizes, targets, spans, blank, learns)[0]
