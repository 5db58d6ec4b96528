"""Losses against ragged targets. A mean or sum spans all real pixels of the batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, wrap
from torchragged._matching import held_like
from torchragged._ops import cpu_only
from torchragged._ops.reduce import wide_type
from torchragged._overrides import autocast
from torchragged._overrides.arguments import along_channel, batch_of, convert, dense, refuse
from torchragged._overrides.broadcast import align_all
from torchragged._overrides.composing import rank_of
from torchragged._overrides.registry import Function, named, override
from torchragged._packed import Packed
from torchragged._shape import shape as shapes
from torchragged._shape.tables import upload
from torchragged._subclass import name_of, unsupported

_ELEMENTWISE = """
    binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss huber_loss l1_loss
    margin_ranking_loss mse_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
"""


def _require_batch_axis(packed: Packed, what: str) -> None:
    if packed.shape.batch_axis() is None and packed.geometry.count > 1:
        refuse(f"{what} with a reduction, without a batch axis", packed)


@override(*named(_ELEMENTWISE, [F]))
def elementwise_loss(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    like, operands, keywords = align_all(args, kwargs, name_of(func))
    loss = func(*operands, **keywords)
    if loss.dim() == 0:
        _require_batch_axis(like, name_of(func))
    return loss if loss.dim() == 0 else wrap(*like.like(loss))


@override(F.gaussian_nll_loss)
def gaussian_loss(
    func: Function, input: Any, target: Any, var: Any, *args: Any, **kwargs: Any
) -> Tensor:
    # torch would line such a variance up with the first dimensions, not the last.
    if isinstance(var, Tensor) and rank_of(var) != rank_of(input):
        unsupported("gaussian_nll_loss with a variance of fewer dimensions than the input")
    return elementwise_loss(func, input, target, var, *args, **kwargs)


@override(F.kl_div)
def kl_div(
    func: Function,
    input: Any,
    target: Any,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    if reduction != "batchmean" or size_average is not None or reduce is not None:
        return elementwise_loss(func, input, target, size_average, reduce, reduction, log_target)
    total = elementwise_loss(func, input, target, reduction="sum", log_target=log_target)
    if not isinstance(input, RaggedBatch):
        return total / input.shape[0] if input.dim() else total
    packed = contents(input)
    if packed.shape.batch_axis() == 0:  # Also of windows, which lie end to end.
        return total / upload(packed.lengths(0).sum(), total.device)
    if packed.shape.rank == 0 or packed.shape.is_ragged(0):
        refuse("kl_div's batchmean where dimension 0 is ragged", packed)
    return total / packed.size(0)


def _on_rows(
    func: Function, scores: Tensor, labels: Tensor, reduction: str, options: dict[str, Any]
) -> Tensor:
    if func is F.nll_loss or not cpu_only.is_narrow(scores):
        return func(scores, labels, reduction=reduction, **options)
    weight, ignored = options["weight"], options["ignore_index"]
    is_soft = labels.dtype == scores.dtype and labels.dim() == 2 and ignored < 0 and weight is None
    if (labels.dim() == 1 or is_soft) and not options.get("label_smoothing"):
        logs = cpu_only.softmax(autocast.for_op("cross_entropy", scores), logarithm=True)
        if not is_soft:
            return F.nll_loss(logs, labels, weight, ignore_index=ignored, reduction=reduction)
        if reduction == "none":
            return -(logs * labels).sum(1)
        return (logs * labels).sum() / (-1 if reduction == "sum" else -len(logs))
    # With the classes outermost, torch's kernels work along the pixels.
    targets = labels if labels.dim() == 1 else labels.T.contiguous()
    losses = func(scores.T.contiguous()[None], targets[None], reduction=reduction, **options)
    return losses.squeeze(0)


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
    packed, axis = along_channel(contents(batch_of(input, what)), 1, what)
    scores = packed.values
    if scores.dim() != 2:
        refuse(f"{what} with further channel dimensions", packed)
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    if not isinstance(target, RaggedBatch):
        unsupported(f"{what} against a plain target")
    pixels = Packed(
        scores[:, 0], packed.geometry, shapes.without(packed.shape.fresh(), (axis,), False)
    )
    has_classes = target._shape.rank < packed.shape.rank
    labels = held_like(contents(target), pixels if has_classes else packed, what)
    if reduction != "none":
        _require_batch_axis(packed, what)
    options = {"weight": dense(weight, what), "ignore_index": ignore_index, **kwargs}
    # CUDA's reducing kernel for two-dimensional input runs in a single block. And 16-bit types need
    # wider sums.
    if reduction != "none" and scores.is_cpu and scores.element_size() > 2:
        return _on_rows(func, scores, labels, reduction, options)
    losses = _on_rows(func, scores, labels, "none", options)
    if reduction == "none":
        return wrap(*pixels.like(losses))
    wide = wide_type(losses.dtype)
    if reduction == "mean" and not has_classes:
        return convert(losses.mean(dtype=wide), losses.dtype)
    total = losses.sum(dtype=wide)
    if reduction == "mean":
        counted = labels != ignore_index
        if weight is not None:
            counted = weight[torch.where(counted, labels, 0).long()] * counted
        total = total / counted.sum(dtype=wide)
    return convert(total, losses.dtype)
