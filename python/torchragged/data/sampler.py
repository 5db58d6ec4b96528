"""Batches of about equally many pixels, whatever the images' sizes."""

import bisect
import heapq
import itertools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from torchragged._C import MAX_PIXELS, MAX_SIDE
from torchragged._packing import NOUNS
from torchragged._shape.geometry import Sizes
from torchragged.data.trainers import accelerate_divides, under_lightning

# For each step that an epoch lacks, this many steps at its end are cut a little smaller.
_STEPS_THAT_YIELD = 8
# How many orders an epoch tries before it takes the batches of the epoch that set the length.
_SHUFFLES = 16


class _Itself:
    """An attribute that is its owner, unless it is assigned."""

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        return owner


class PixelBudgetSampler(Sampler[list[int]]):
    """A DataLoader's `batch_sampler` whose batches hold at most `max_pixels` pixels.

    `image_sizes` is `[N, 2]`, or `[N, 3]` for volumes or `[N, 1]` for signals.

    An image over the budget goes alone. `num_replicas` and `rank` default to those of the process
    group, and all ranks take equally many steps: batches are cut smaller to that end, or with
    `drop_last` those left over are dropped. Call `set_epoch` before each epoch for a new order;
    `len` is the same in all epochs.
    """

    # Lightning and Accelerate call `batch_sampler.sampler.set_epoch`.
    sampler = _Itself()

    def __init__(
        self,
        image_sizes: Sizes,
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
        self._default_place = (own_rank, world_size) if num_replicas is rank is None else None
        self.epoch = 0
        self._counted_epoch = 0  # Every epoch takes as many steps as this one.
        self._count: int | None = None
        self._planned: tuple[int, np.ndarray, np.ndarray] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of version 0.1.0 keeps its ranks, and the batches of the epoch that it was in.
        added = {"_default_place": None, "_counted_epoch": state["epoch"], "_count": None}
        vars(self).update(added | state)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. Give all ranks the same number."""
        self.epoch = epoch

    def __len__(self) -> int:
        self._join_lightning()
        return self._steps()

    def __iter__(self) -> Iterator[list[int]]:
        self._join_lightning()
        self._check_ranks()
        # On resuming, Lightning makes the iterator first and sets the epoch afterwards.
        return self._batches(None if under_lightning() else self._plan())

    def _batches(self, plan: tuple[np.ndarray, np.ndarray] | None) -> Iterator[list[int]]:
        order, spans = plan or self._plan()
        for start, stop in spans:
            yield order[start:stop].tolist()

    def _predates_group(self) -> bool:
        place = self.rank, self.num_replicas
        return self._default_place == place and _has_group() and _place_in_job() != place

    def _join_lightning(self) -> None:
        """Lightning starts its processes after a script has made its loaders."""
        if self._predates_group() and under_lightning():
            self.rank, self.num_replicas = self._default_place = _place_in_job()
            self._planned = None

    def _check_ranks(self) -> None:
        if accelerate_divides():
            if self.num_replicas > 1:
                raise RuntimeError(
                    f"PixelBudgetSampler divides the images among {self.num_replicas} ranks, and "
                    "Accelerate divides each share again, so images would go unseen. Pass "
                    "num_replicas=1 to the sampler, or leave its loader out of `prepare`"
                )
        elif self._predates_group():
            warnings.warn(
                f"torchragged: this PixelBudgetSampler acts as rank {self.rank} of "
                f"{self.num_replicas}, since it was made outside the present process group. Make "
                "it after init_process_group, or pass num_replicas=1 to give each rank all images",
                stacklevel=3,
            )

    def _steps(self) -> int:
        if self._count is None:
            self._count = len(self._cuts(self._counted_order())) - 1
        ranks = self.num_replicas
        return self._count // ranks if self._drop_last else -(-self._count // ranks)

    def _random(self, epoch: int) -> "np.random.Generator":
        return np.random.default_rng([self._seed % 2**64, epoch % 2**64])

    def _order(self, random: "np.random.Generator") -> np.ndarray:
        if not self._shuffle:
            return np.arange(len(self._areas))
        order = random.permutation(len(self._areas))
        # Among the others, each image over the budget would cut a batch short.
        return order[np.argsort(self._areas[order] <= self._budget, kind="stable")]

    def _counted_order(self) -> np.ndarray:
        return self._order(self._random(self._counted_epoch))

    def _cuts(self, order: np.ndarray) -> list[int]:
        return _cut(_pixels_before(self._areas[order]), self._budget)

    def _fitting_order(self, random: "np.random.Generator", most: int) -> np.ndarray:
        """An order that makes at most `most` batches. Its end is packed more tightly if need be."""
        for _ in range(_SHUFFLES):
            order = self._order(random)
            cuts = self._cuts(order)
            kept = len(cuts) - 1
            if kept <= most:
                return order
            while kept:
                kept = max(2 * kept - len(cuts), 0)
                head, tail = np.split(order, [cuts[kept]])
                packed = _pack(self._areas[tail].tolist(), self._budget)
                if kept + len(packed) <= most:
                    return np.concatenate([head, tail[np.concatenate(packed)]])
        return self._counted_order()

    def _plan(self) -> tuple[np.ndarray, np.ndarray]:
        """The images in this epoch's order, and the start and stop of this rank's batches in it."""
        epoch = self.epoch if self._shuffle else 0
        if self._planned is None or self._planned[0] != epoch:
            self._planned = epoch, *self._make_plan(epoch)
        return self._planned[1:]

    def _make_plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        random, ranks = self._random(epoch), self.num_replicas
        wanted = self._steps() * ranks
        order = self._fitting_order(random, wanted + (ranks - 1 if self._drop_last else 0))
        before = _pixels_before(self._areas[order])
        cuts = _cut(before, self._budget)
        if len(cuts) - 1 < wanted or (ranks > 1 and not self._drop_last):
            cuts = _add_cuts(before, cuts, self._budget, ranks, wanted)
        spans = np.stack([cuts[:-1], cuts[1:]], 1)
        pixels = np.diff(before[cuts])
        if self._drop_last:
            chosen = np.arange(wanted)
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
    is_table = sizes.ndim == 2 and len(sizes) > 0 and 1 <= sizes.shape[1] <= 3
    if not is_table or sizes.dtype.kind not in "iu":
        raise ValueError(
            f"image_sizes must be [N, 2] integers with N > 0, or [N, 3] for volumes or [N, 1] for "
            f"signals, not {list(sizes.shape)} {sizes.dtype}"
        )
    wide = sizes.astype(np.float64)
    limits = {f"a side must be 1 to {MAX_SIDE}": ((wide < 1) | (wide > MAX_SIDE)).any(1)}
    if sizes.shape[1] == 3:  # Three sides could overflow the count.
        limits[f"a batch holds at most {MAX_PIXELS} voxels"] = wide.prod(1) > MAX_PIXELS
    for limit, wrong in limits.items():
        if wrong.any():
            size = "x".join(map(str, sizes[wrong.argmax()]))
            raise ValueError(f"{NOUNS[sizes.shape[1]]} {wrong.argmax()} is {size}; {limit}")
    return sizes.prod(1, dtype=np.int64)


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _place_in_job() -> tuple[int, int]:
    if _has_group():
        return dist.get_rank(), dist.get_world_size()
    # Under torchrun, before the group exists, each rank would otherwise take all the data.
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _pixels_before(areas: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], areas.cumsum()])


def _cut(before: np.ndarray, budget: int) -> list[int]:
    """Where batches start, and the last one ends, given the pixels before each image."""
    reach = np.searchsorted(before, before + budget, side="right") - 1
    cuts = [0]
    while cuts[-1] < len(before) - 1:
        cuts.append(max(reach.item(cuts[-1]), cuts[-1] + 1))
    return cuts


def _pack(areas: list[int], budget: int) -> list[list[int]]:
    """Puts each image into the fullest batch that has room for it."""
    batches: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for image, area in enumerate(areas):
        place = bisect.bisect_left(rooms, (area, 0))
        if place < len(rooms):
            room, batch = rooms.pop(place)
        else:
            room, batch = budget, len(batches)
            batches.append([])
        batches[batch].append(image)
        bisect.insort(rooms, (room - area, batch))
    return batches


def _add_cuts(
    before: np.ndarray, cuts: list[int], budget: int, ranks: int, wanted: int
) -> list[int]:
    """Brings the number of batches up to `wanted`, as far as there are images for that."""
    lacking_steps = max(-((len(cuts) - 1 - wanted) // ranks), 1)
    kept = max(wanted - _STEPS_THAT_YIELD * lacking_steps * ranks, 0)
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
