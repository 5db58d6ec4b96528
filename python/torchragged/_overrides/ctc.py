"""The CTC loss of [L, N, C] log-probabilities."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, contents
from torchragged._ops.ctc import ctc
from torchragged._ops.reduce import wide_type
from torchragged._overrides.arguments import along_channel, convert, refuse
from torchragged._overrides.registry import Function, override
from torchragged._packed import arranged, with_batch_at
from torchragged._shape.arrangement import KEEP, SIDE
from torchragged._shape.dim import Dim, has_dim, whole
from torchragged._shape.shape import BATCH
from torchragged._shape.tables import require, upload
from torchragged._subclass import DIM_OVERRIDES, unsupported

_WHAT = "ctc_loss"
_REDUCTIONS = ("none", "mean", "sum")  # `torch.ctc_loss` takes their places.


def _lengths(given: Any, count: int, name: str) -> Tensor:
    """As int64 CPU [N]. In a list such as `[x.size(0)] * n`, each item takes its own number."""
    if isinstance(given, (tuple, list)) and has_dim(given) and len(given) == count:
        given = torch.stack([_entry(size, index) for index, size in enumerate(given)])
    elif isinstance(given, RaggedBatch):
        unsupported(f"{_WHAT} with a batch as its {name}")
    lengths = (
        whole(given, _WHAT) if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
    )
    if lengths.is_floating_point() or lengths.numel() != count:
        raise RuntimeError(f"{_WHAT}: {name} must be {count} integers, one for each item")
    return lengths.reshape(count).to("cpu", torch.int64)


def _entry(size: Any, index: int) -> Tensor:
    return (
        whole(size, _WHAT)[index] if isinstance(size, Dim) else torch.as_tensor(size, device="cpu")
    )


def _flat_targets(targets: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """All labels in one row, and where each item's start."""
    count = lengths.shape[0]
    message = f"{_WHAT}: the target length of {{image}} is {{}}, but there is room for {{}} labels"
    if isinstance(targets, RaggedBatch):
        packed = contents(targets)
        if (
            packed.shape.rank != 2
            or packed.shape.axes[0] != BATCH
            or packed.geometry.count != count
        ):
            refuse(f"{_WHAT} with targets that are not [N, S]", packed)
        packed = arranged(packed, KEEP + SIDE)
        flat, room = packed.values, packed.geometry.areas()
        starts = room.cumsum(0) - room
    elif targets.dim() == 2 and targets.shape[0] == count:
        flat, room = targets.flatten(), torch.full_like(lengths, targets.shape[1])
        starts = room.cumsum(0) - room
    elif targets.dim() == 1:
        flat, starts = targets, lengths.cumsum(0) - lengths
        room = targets.shape[0] - starts
        total = lengths.sum(0, keepdim=True)
        surplus = f"{_WHAT}: the target lengths add up to {{}}, but there are more labels"
        require(total >= targets.shape[0], surplus, total)
    else:
        raise RuntimeError(f"{_WHAT}: targets must be [N, S], or all in one row, for N = {count}")
    require((lengths >= 0) & (lengths <= room), message, lengths, room)
    return flat, starts


@override(F.ctc_loss, torch.ctc_loss, table=DIM_OVERRIDES)
@override(F.ctc_loss, torch.ctc_loss)
def ctc_loss(
    func: Function,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    reduction = _REDUCTIONS[reduction] if isinstance(reduction, int) else reduction
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{reduction} is not a valid value for reduction")
    if isinstance(log_probs, RaggedBatch):
        packed = contents(log_probs)
        is_lone = packed.geometry.count == 1 and packed.shape.batch_axis() is None
        if is_lone and packed.shape.rank == 3 and packed.shape.is_channel(1) and packed.is_one(1):
            packed = with_batch_at(packed, 1)  # A view of one item may lose its N.
        if packed.shape.rank != 3 or packed.shape.axes[1] != BATCH:
            refuse(f"{_WHAT} of anything but [L, N, C]", packed)
        packed = arranged(along_channel(packed, 2, _WHAT)[0], SIDE + KEEP + KEEP)
        rows, count = packed.values, packed.geometry.count
    elif log_probs.dim() == 3:
        rows, count = log_probs, log_probs.shape[1]
    else:
        raise RuntimeError(f"{_WHAT}: beside a batch or its sizes, log_probs must be [L, N, C]")
    steps = _lengths(input_lengths, count, "input_lengths")
    labels = _lengths(target_lengths, count, "target_lengths")
    flat, starts = _flat_targets(targets, labels)
    if not isinstance(log_probs, RaggedBatch):  # Only the lengths or the targets are ours.
        is_ragged = isinstance(targets, RaggedBatch)
        targets = _joined(flat, starts, labels) if is_ragged else targets
        return F.ctc_loss(rows, targets, steps, labels, blank, reduction, zero_infinity)
    if not rows.is_floating_point():
        raise RuntimeError(f"{_WHAT}: log_probs must be floating-point, not {rows.dtype}")
    own = packed.lengths(0)
    message = f"{_WHAT}: {{image}} has {{}} steps, but its input length is {{}}"
    require((steps >= 0) & (steps <= own), f"{message}. Pass log_probs.lengths(0)", own, steps)
    flat = upload(flat.long(), rows.device) if flat.is_cpu else flat.to(rows.device, torch.int64)
    sizes, spans = packed.geometry.lines().sizes, torch.stack([steps, starts, labels], 1)
    losses = ctc(convert(rows, wide_type(rows.dtype)), sizes, flat, spans, blank)
    if zero_infinity:
        losses = torch.where(losses == torch.inf, 0, losses)
    if reduction == "mean":
        losses = (losses / upload(labels.clamp(min=1), rows.device)).mean()
    elif reduction == "sum":
        losses = losses.sum()
    # Autocast runs this loss in float32.
    return losses if torch.is_autocast_enabled(rows.device.type) else convert(losses, rows.dtype)


def _joined(flat: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
    """Only the labels that count."""
    shifts = (starts - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
    return flat[upload(shifts + torch.arange(len(shifts), device="cpu"), flat.device)]
