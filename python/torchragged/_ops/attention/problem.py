"""One call of attention, and its segments as dense tensors."""

import itertools
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from torchragged._ops import pages

MAX_SEGMENTS = 2**16 - 1  # In one call: a side of a CUDA grid.


class Kernel(IntEnum):
    EXPLICIT = 0
    CPU = 1
    FLASH = 2
    EFFICIENT = 3
    EFFICIENT_BY_RUNS = 4


class Kept(NamedTuple):
    """What a forward pass leaves for its backward pass, in shapes that suit every kernel."""

    kernel: Tensor
    normalizers: Tensor  # [heads, rows]: the logarithm of each softmax's denominator.
    host_states: Tensor  # The seed and offset of each call's dropout.
    device_state: Tensor  # The same from flash attention, which keeps them on the device.

    @staticmethod
    def blank(query: Tensor, lengths: Tensor, training: bool) -> "Kept":
        rows, heads = query.shape[0] if training else 0, query.shape[1]
        return Kept(
            lengths.new_empty(()),
            query.new_zeros(heads, rows, dtype=accumulator(query.dtype)),
            lengths.new_zeros(lengths.shape[0], 2),
            query.new_zeros(2, dtype=torch.int64),
        )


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
            sizes = queries, keys, sides[0] * sides[1]
            while count := len(list(itertools.islice(equal, MAX_SEGMENTS))):
                stops = [start + count * size for start, size in zip(starts, sizes)]
                if queries and keys:
                    own = [slice(start, stop) for start, stop in zip(starts, stops)]
                    yield Run(count, own[0], own[1], own[2], (sides[0], sides[1]))
                starts = stops

    def has_empty_segments(self) -> bool:
        return not self.lengths.numpy()[:, :2].all()

    def blank(self, like: Tensor, *shape: int) -> Tensor:
        """For results. No run fills the rows of a segment that lacks queries or keys."""
        return like.new_zeros(shape) if self.has_empty_segments() else pages.empty(like, shape)

    def dense(self, run: Run) -> tuple[Tensor, Tensor, Tensor]:
        return run.of_queries(self.query), run.of_keys(self.key), run.of_keys(self.value)


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as what is added to the scores."""
    if mask.dtype != torch.bool:
        return mask
    return mask.new_full(mask.shape, -torch.inf, dtype=dtype).masked_fill_(mask, 0)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
