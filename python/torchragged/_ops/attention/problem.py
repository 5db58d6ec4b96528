"""One call of attention, and its segments as dense tensors."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Run(NamedTuple):
    """Neighbouring segments of equal lengths, which one dense call serves."""

    count: int  # type: ignore[assignment]
    queries: slice
    keys: slice
    cells: slice  # The rows of the mask.
    mask_sides: tuple[int, int]

    def of_queries(self, rows: Tensor) -> Tensor:
        """[rows, heads, ...] as [segments, heads, length, ...]."""
        return rows[self.queries].unflatten(0, (self.count, -1)).transpose(1, 2)

    def of_keys(self, rows: Tensor) -> Tensor:
        return rows[self.keys].unflatten(0, (self.count, -1)).transpose(1, 2)

    def of_mask(self, rows: Tensor) -> Tensor:
        return rows[self.cells].unflatten(0, (self.count, *self.mask_sides)).permute(0, 3, 1, 2)


class Problem(NamedTuple):
    """The arguments of `attend`, which describes them."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    lengths: Tensor
    seed: Tensor | None
    scale: float
    dropout: float
    causal: bool

    def runs(self) -> Iterator[Run]:
        """Those that have both queries and keys."""
        starts = [0, 0, 0]
        for (queries, keys, *sides), equal in itertools.groupby(self.lengths.tolist()):
            count = len(list(equal))
            sizes = queries, keys, sides[0] * sides[1]
            stops = [start + count * size for start, size in zip(starts, sizes)]
            if queries and keys:
                own = [slice(start, stop) for start, stop in zip(starts, stops)]
                yield Run(count, own[0], own[1], own[2], (sides[0], sides[1]))
            starts = stops

    def has_empty_segments(self) -> bool:
        return not self.lengths.numpy()[:, :2].all()

    def blank(self, like: Tensor, *shape: int) -> Tensor:
        """For results. No run fills the rows of a segment that lacks queries or keys."""
        return like.new_zeros(shape) if self.has_empty_segments() else like.new_empty(shape)

    def dense(self, run: Run) -> tuple[Tensor, Tensor, Tensor]:
        return run.of_queries(self.query), run.of_keys(self.key), run.of_keys(self.value)


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as what is added to the scores."""
    if mask.dtype != torch.bool:
        return mask
    return mask.new_full(mask.shape, -torch.inf, dtype=dtype).masked_fill_(mask, 0)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
