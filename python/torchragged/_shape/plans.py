"""Plans for the strided copy: a nest of loops for each item, as `_ops/copy.py` describes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchragged._shape.tables import host_op


def _placement(sizes: np.ndarray) -> np.ndarray:
    """Each item's base and then its strides, where items of these sizes lie end to end."""
    spans = np.ones((len(sizes), sizes.shape[1] + 1), np.int64)
    spans[:, :-1] = sizes[:, ::-1].cumprod(1)[:, ::-1]
    spans[:, 0] = spans[:, 0].cumsum() - spans[:, 0]
    return spans


def _with_columns(table: np.ndarray, constants: Sequence[int]) -> np.ndarray:
    wider = np.empty((len(table), table.shape[1] + len(constants)), np.int64)
    wider[:, : table.shape[1]], wider[:, table.shape[1] :] = table, constants
    return wider


def _plan(extents: np.ndarray, source: np.ndarray, target: np.ndarray) -> Tensor:
    plan = np.zeros((len(extents), 3, source.shape[1]), np.int64)
    plan[:, 0, 1:], plan[:, 1], plan[:, 2] = extents, source, target
    return torch.from_numpy(plan)


def _fake_reordering(sizes: Tensor, channels: Sequence[int], order: Sequence[int]) -> Tensor:
    return sizes.new_empty(sizes.shape[0], 3, 1 + len(order))


@host_op("(Tensor sizes, SymInt[] channels, int[] order) -> Tensor", _fake_reordering)
def reordering_plan(sizes: Tensor, channels: Sequence[int], order: Sequence[int]) -> Tensor:
    """Puts each item's sides and channels, numbered in memory order, in another order."""
    extents = _with_columns(sizes.numpy(), channels)
    source = _placement(extents)[:, [0, *[1 + atom for atom in order]]]
    extents = extents[:, list(order)]
    return _plan(extents, source, _placement(extents))


def _fake_box(box: Tensor, *_: Any) -> Tensor:
    return box.new_empty(box.shape[0], 3, 2 + box.shape[1])


@host_op(
    "(Tensor box, Tensor source, Tensor? start, int[] steps, Tensor target, Tensor? at, "
    "SymInt width) -> Tensor",
    _fake_box,
)
def box_plan(
    box: Tensor,
    source: Tensor,
    start: Tensor | None,
    steps: Sequence[int],
    target: Tensor,
    at: Tensor | None,
    width: int,
) -> Tensor:
    """Copies a box of rows, each `width` elements long, from items of the sizes `source` to items
    of the sizes `target`. It is read from `start` in `steps` and written from `at`."""
    placements = []
    for sizes, corner in ((source, start), (target, at)):
        placement = _placement(_with_columns(sizes.numpy(), [width]))
        if corner is not None:
            placement[:, 0] += (corner.numpy() * placement[:, 1:-1]).sum(1)
        placements.append(placement)
    placements[0][:, 1:-1] *= np.array(steps, np.int64)
    return _plan(_with_columns(box.numpy(), [width]), *placements)


@host_op("(Tensor sizes) -> Tensor", lambda s: s.new_empty(s.shape[0], 3, s.shape[1]))
def diagonal_plan(sizes: Tensor) -> Tensor:
    """Takes the elements at which the last two sides agree."""
    source, extents = _placement(sizes.numpy()), sizes.numpy()[:, :-1]
    source[:, -2] += source[:, -1]
    return _plan(extents, source[:, :-1], _placement(extents))


def reversed_plan(plan: Tensor) -> Tensor:
    """Copies back."""
    extents, source, target = plan.unbind(1)
    return torch.stack([extents, target, source], 1)
