"""Losses against ragged targets. A mean or sum spans all real pixels of the batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, wrap, wrap_like
from torchragged._layout import PIXELS_FIRST
from torchragged._ops.reduce import wide_type
from torchragged._overrides.broadcast import align_all, as_plane, matching
from torchragged._overrides.support import Function, convert, dense, named, nchw, override
from torchragged._subclass import name_of, unsupported

_ELEMENTWISE = """
    binary_cross_entropy binary_cross_entropy_with_logits huber_loss l1_loss mse_loss smooth_l1_loss
    soft_margin_loss
"""


@override(*named(_ELEMENTWISE, [F]))
def elementwise_loss(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    batch, operands, keywords = align_all(args, kwargs, name_of(func))
    loss = func(*operands, **keywords)
    return loss if loss.dim() == 0 else wrap_like(loss, batch)


@override(F.cross_entropy, F.nll_loss)
def class_loss(
    func: Function,
    input: Any,
    target: Any,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    **kwargs: Any,
) -> Tensor:
    what = name_of(func)
    scores = nchw(input, what)
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    if not isinstance(target, RaggedBatch):
        unsupported(f"{what} against a plain target")
    classes = as_plane(target, input, what)
    labels = matching(target, input, what) if classes is None else classes
    # CUDA's reducing kernel for two-dimensional input runs in a single block.
    losses = func(
        scores, labels, dense(weight, what), ignore_index=ignore_index, reduction="none", **kwargs
    )
    if reduction == "none":
        return wrap(losses, input._geometry, PIXELS_FIRST)
    wide = wide_type(losses.dtype)
    if reduction == "mean" and classes is None:
        return convert(losses.mean(dtype=wide), losses.dtype)
    total = losses.sum(dtype=wide)
    if reduction == "mean":
        counted = labels != ignore_index
        if weight is not None:
            counted = weight[torch.where(counted, labels, 0).long()] * counted
        total = total / counted.sum(dtype=wide)
    return convert(total, losses.dtype)
