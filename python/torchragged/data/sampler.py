"""Batches of about equally many pixels, whatever the images' sizes."""

import bisect
import heapq
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from torchragged._C import MAX_SIDE

# To give every rank a last step, this many steps at the end of an epoch are cut a little smaller.
_STEPS_THAT_YIELD = 8


class PixelBudgetSampler(Sampler[list[int]]):
    """A DataLoader's `batch_sampler` whose batches hold at most `max_pixels` pixels.

    An image over the budget goes alone. `num_replicas` and `rank` default to those of the process
    group, and all ranks take equally many steps: batches are cut smaller to that end, or with
    `drop_last` those left over are dropped. Call `set_epoch` before each epoch for a new order;
    `len` is that of the current epoch.
    """

    def __init__(
        self,
        image_sizes: Any,
        max_pixels: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        drop_last: bool = False,
    ) -> None:
        self._areas = _areas(image_sizes)
        if not max_pixels >= 1:
            raise ValueError(f"max_pixels must be at least 1, not {max_pixels}")
        self._budget = int(min(max_pixels, int(self._areas.sum())))
        own_rank, world_size = _place_in_job()
        self.num_replicas = world_size if num_replicas is None else num_replicas
        if rank is None and self.num_replicas not in (1, world_size):
            raise ValueError(f"num_replicas={num_replicas} needs a rank: this job has {world_size}")
        self.rank = (own_rank if self.num_replicas > 1 else 0) if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"rank {self.rank} is not one of {self.num_replicas} replicas")
        self._shuffle, self._seed, self._drop_last = shuffle, seed, drop_last
        self.epoch = 0
        self._planned: tuple[int, np.ndarray, np.ndarray] | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self._plan()[1])

    def __iter__(self) -> Iterator[list[int]]:
        order, spans = self._plan()
        return (order[start:stop].tolist() for start, stop in spans)

    def _plan(self) -> tuple[np.ndarray, np.ndarray]:
        """The images in this epoch's order, and the start and stop of this rank's batches in it."""
        epoch = self.epoch if self._shuffle else 0
        if self._planned is None or self._planned[0] != epoch:
            self._planned = epoch, *self._make_plan(epoch)
        return self._planned[1:]

    def _make_plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng([self._seed % 2**64, epoch % 2**64])
        order, ranks = np.arange(len(self._areas)), self.num_replicas
        if self._shuffle:
            order = random.permutation(order)
            # Among the others, each image over the budget would cut a batch short.
            order = order[np.argsort(self._areas[order] <= self._budget, kind="stable")]
        before = np.concatenate([[0], self._areas[order].cumsum()])
        cuts = _cut(before, self._budget)
        if not self._drop_last:
            cuts = _add_cuts(before, cuts, self._budget, ranks)
        spans = np.stack([cuts[:-1], cuts[1:]], 1)
        pixels = np.diff(before[cuts])
        if self._drop_last:
            chosen = np.arange(len(spans) // ranks * ranks)
        else:  # If every batch is one image and some ranks still lack one, the smallest repeat.
            repeats = np.resize(np.argsort(pixels, kind="stable"), -len(spans) % ranks)
            chosen = np.concatenate([np.arange(len(spans)), repeats])
        steps = _deal(chosen, pixels, ranks)
        turns = (
            random.permutation(len(steps)) if self._shuffle else steps.min(1).argsort(kind="stable")
        )
        return order, spans[steps[turns, self.rank]]


def _areas(image_sizes: Any) -> np.ndarray:
    sizes = np.asarray(image_sizes.cpu() if torch.is_tensor(image_sizes) else image_sizes)
    if sizes.ndim != 2 or sizes.shape[1] != 2 or len(sizes) == 0 or sizes.dtype.kind not in "iu":
        raise ValueError(
            f"image_sizes must be [N, 2] integers with N > 0, not {list(sizes.shape)} {sizes.dtype}"
        )
    wrong = ((sizes < 1) | (sizes.astype(np.float64) > MAX_SIDE)).any(1)
    if wrong.any():
        height, width = sizes[wrong.argmax()]
        raise ValueError(
            f"image {wrong.argmax()} is {height}x{width}; a side must be 1 to {MAX_SIDE}"
        )
    return sizes.prod(1, dtype=np.int64)


def _place_in_job() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    # Under torchrun, before the group exists, each rank would otherwise take all the data.
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _cut(before: np.ndarray, budget: int) -> list[int]:
    """Where batches start, and the last one ends, given the pixels before each image."""
    reach = np.searchsorted(before, before + budget, side="right") - 1
    cuts = [0]
    while cuts[-1] < len(before) - 1:
        cuts.append(max(reach.item(cuts[-1]), cuts[-1] + 1))
    return cuts


def _add_cuts(before: np.ndarray, cuts: list[int], budget: int, ranks: int) -> list[int]:
    """Makes the number of batches a multiple of `ranks`, as far as there are images for that."""
    if ranks == 1:
        return cuts
    wanted = -(-(len(cuts) - 1) // ranks) * ranks
    kept = max(wanted - _STEPS_THAT_YIELD * ranks, 0)
    tail = before[cuts[kept] :]
    smallest_budget = bisect.bisect_left(
        range(budget), True, key=lambda trial: kept + len(_cut(tail, trial)) - 1 <= wanted
    )
    cuts = cuts[:kept] + [cuts[kept] + cut for cut in _cut(tail, smallest_budget)]
    if len(cuts) - 1 == wanted:
        return cuts

    def divisible(*bounds: int) -> list[tuple[int, int, int]]:
        spans = itertools.pairwise(bounds)
        return [(before.item(a) - before.item(b), a, b) for a, b in spans if b - a > 1]

    largest = divisible(*cuts)
    heapq.heapify(largest)
    while len(cuts) - 1 < wanted and largest:
        _, start, stop = heapq.heappop(largest)
        distances = np.abs(2 * before[start + 1 : stop] - before[start] - before[stop])
        cuts.append(start + 1 + int(distances.argmin()))
        for span in divisible(start, cuts[-1], stop):
            heapq.heappush(largest, span)
    return sorted(cuts)


def _deal(batches: np.ndarray, pixels: np.ndarray, ranks: int) -> np.ndarray:
    """[steps, ranks]. Ranks wait for each other at every step, so a step's batches are alike."""
    steps = batches[np.argsort(-pixels[batches], kind="stable")].reshape(-1, ranks)
    steps[1::2] = steps[1::2, ::-1].copy()  # No rank always gets the largest.
    return steps
