"""Batch norm in training spans the batch, also where the code around it runs for each image."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.jit import ScriptModule
from torch.nn import Module

from torchragged import _compat
from torchragged._items import pack_items


def spans_batch(module: Module) -> bool:
    return isinstance(module, _compat.BatchNorm) and (
        module.training or module.running_mean is None
    )


def check_can_span(modules: Iterable[Module]) -> None:
    for module in modules:
        if isinstance(module, torch.nn.SyncBatchNorm) and module.training:
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            if distributed and torch.distributed.get_world_size(module.process_group) > 1:
                raise NotImplementedError(
                    "adapt: SyncBatchNorm cannot train across processes. Use BatchNorm2d, which "
                    "spans each process's images, or GroupNorm"
                )
        scripted = getattr(module, "original_name", "") if isinstance(module, ScriptModule) else ""
        if "BatchNorm" in scripted and module.training:
            raise cannot_span("it is compiled by TorchScript")


def cannot_span(reason: str) -> Exception:
    return NotImplementedError(
        f"adapt: batch norm in training cannot span the batch, because {reason}. Put the norm in "
        "eval mode, use GroupNorm or, for a checkpoint, pass use_reentrant=False"
    )


def normalized(calls: Sequence[dict[str, Any]]) -> list[Tensor]:
    """Each image's input, of any rank, by the statistics of all."""
    inputs = [call["input"].transpose(0, 1) for call in calls]
    lines = [input.reshape(1, len(input), 1, input.shape[1:].numel()) for input in inputs]
    filled = [line for line in lines if line.numel()]
    if not filled:
        return [call["input"].clone() for call in calls]
    options = {name: value for name, value in calls[0].items() if name != "input"}
    batch: Any = F.batch_norm(pack_items(filled, (2, 3)), **options)
    parts = iter(batch._items())
    results = [next(parts) if line.numel() else line for line in lines]
    return [
        torch.empty_like(call["input"]).copy_(result.reshape(input.shape).transpose(0, 1))
        for call, input, result in zip(calls, inputs, results)
    ]
