"""Sequences in the order of a PackedSequence, and torch's own recurrent layers on them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchragged._shape.tables import upload


class TimeMajor(NamedTuple):
    """Step after step, and within a step the sequences that still run, the longest first."""

    batch_sizes: Tensor  # On the host.
    rows: Tensor  # The row that each place takes.
    longest_first: Tensor


def time_major(starts: Tensor, lengths: Tensor, device: torch.device) -> TimeMajor:
    order = np.argsort(-lengths.numpy(), kind="stable")
    batch_sizes = np.bincount(lengths.numpy())[::-1].cumsum()[::-1][1:].copy()
    steps = np.arange(len(batch_sizes)).repeat(batch_sizes)
    ranks = np.arange(len(steps)) - (batch_sizes.cumsum() - batch_sizes)[steps]
    tables = starts.numpy()[order][ranks] + steps, order
    return TimeMajor(
        torch.from_numpy(batch_sizes), *[upload(torch.from_numpy(own), device) for own in tables]
    )


def _unsorted(tensor: Tensor, dim: int, taken: Tensor) -> Tensor:
    """Undoes `index_select`."""
    places = torch.arange(len(taken), device=taken.device)
    return tensor.index_select(dim, torch.empty_like(taken).scatter_(0, taken, places))


def through_torch(
    layers: Callable[..., Any], rows: Tensor, lengths: Tensor, states: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    """The output's rows and the last states, from a function such as `torch.lstm`."""
    order = time_major(lengths.cumsum(0) - lengths, lengths, rows.device)
    first = [state.index_select(1, order.longest_first) for state in states]
    data = rows.index_select(0, order.rows)
    output, *last = layers(data, order.batch_sizes, first if len(first) > 1 else first[0], *rest)
    last = [_unsorted(state, 1, order.longest_first) for state in last]
    return [_unsorted(output, 0, order.rows), *last]
