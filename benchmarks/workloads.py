"""Lists of image sizes, and the batches that the benchmark draws from them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

Sizes = np.ndarray  # Integers, [N, 2], H then W.
Pair = tuple[float, float]

STEPS = 32  # How many different batches a workload holds.
_LISTED = 20_000


def _log_normal(rng: np.random.Generator, mean: Pair, spread: Pair, correlation: float) -> Sizes:
    covariance = np.outer(spread, spread) * [[1, correlation], [correlation, 1]]
    return np.exp(rng.multivariate_normal(mean, covariance, _LISTED, method="cholesky"))


def _camera(rng: np.random.Generator, longest: int | np.ndarray, upright: float) -> Sizes:
    """Frames resized to a longest side: mostly 4:3 and 3:2, so sizes repeat as real ones do."""
    shapes = [np.full(_LISTED, 3 / 4), np.full(_LISTED, 2 / 3), rng.uniform(0.6, 1, _LISTED)]
    shorter = longest * np.choose(rng.choice(3, _LISTED, p=[0.35, 0.25, 0.4]), shapes)
    sizes = np.stack([shorter, np.full(_LISTED, longest)], 1)
    return np.where(rng.random((_LISTED, 1)) < upright, sizes[:, ::-1], sizes)


def _photos(rng: np.random.Generator) -> Sizes:
    """Like ImageNet at native size."""
    as_taken = _log_normal(rng, (5.75, 5.9), (0.61, 0.65), 0.9).clip(48, 2400)
    return np.where(rng.random((_LISTED, 1)) < 0.25, as_taken, _camera(rng, 500, upright=0.22))


GENERATORS: dict[str, Callable[[np.random.Generator], Sizes]] = {
    "photos": _photos,
    # Like COCO's images, its detections and IAM's handwritten lines.
    "scenes": lambda rng: _camera(rng, rng.choice([640, 450], _LISTED, p=[0.8, 0.2]), 0.25),
    "crops": lambda rng: _log_normal(rng, (4.04, 3.88), (1.10, 1.13), 0.76).clip(3, 480),
    "lines": lambda rng: _log_normal(rng, (4.77, 7.40), (0.22, 0.30), 0.21).clip(44, (300, 1900)),
    "equal": lambda rng: np.array([[448, 448]]),
}


def generate(name: str) -> Sizes:
    return GENERATORS[name](np.random.default_rng(0)).round().astype(np.int64)


def read_sizes(path: Path) -> Sizes:
    """A file with one `HEIGHT WIDTH` a line."""
    sizes = []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        sides = line.split()
        if len(sides) == 2 and all(side.isdecimal() and int(side) > 0 for side in sides):
            sizes.append([int(side) for side in sides])
        elif sides:
            raise ValueError(f"{path}, line {number}: expected HEIGHT WIDTH, not {line!r}")
    if not sizes:
        raise ValueError(f"{path} lists no sizes")
    return np.array(sizes)


def pixels(batches: Sizes) -> np.ndarray:
    return batches.prod(-1).sum(-1)


def padding_ratio(batches: Sizes) -> np.ndarray:
    """Pixels after padding to the batch maximum, over real pixels."""
    return batches.shape[-2] * batches.max(-2).prod(-1) / pixels(batches)


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """Batches of `count` images from a list, with their sides divided by `shrink`.

    A run has time for few steps, so each is a typical one: it has the median batch's pixels and
    padding ratio. One freak photo can then neither sink padding nor be missing from every step.
    """

    name: str
    listed: Sizes
    count: int
    shrink: int = 1

    def __str__(self) -> str:
        scale = f" at 1/{self.shrink} scale" if self.shrink > 1 else ""
        return f"{self.count} {self.name}{scale}"

    def but(self, *, count: int | None = None, stride: int = 1) -> Workload:
        """With another number of images, or as a layer sees it after a total stride."""
        return dataclasses.replace(self, count=count or self.count, shrink=self.shrink * stride)

    @functools.cached_property
    def yardstick(self) -> Sizes:
        """As many images and pixels as the median batch, in one size of the median aspect ratio."""
        area = np.median(pixels(self._random)) / self.count
        aspect = np.median(self._sizes[:, 0] / self._sizes[:, 1])
        height = max(1, round(math.sqrt(area * aspect)))
        return np.tile([height, max(1, round(area / height))], (self.count, 1))

    @functools.cached_property
    def batches(self) -> list[Sizes]:
        chosen = self._typical(pixels(self._random), padding_ratio(self._random))
        return list(self._random[chosen])

    @functools.cached_property
    def buckets(self) -> list[Sizes]:
        """What a bucketing sampler yields: images of like size, with a batch's pixels in all.

        It sorts 100 batches at a time into bands of height 10% apart, and each band by width.
        """
        pool = self._random[:100].reshape(-1, 2)
        band = (np.log(pool[:, 0]) / np.log(1.1)).astype(int)
        # Every other band runs backwards, so that a batch which spans two stays alike in width.
        pool = pool[np.lexsort((pool[:, 1] * (-1) ** band, band))]
        areas, budget = pool.prod(1), pixels(self.yardstick)
        middles = areas.cumsum() - areas / 2
        starts = np.linspace(0, areas.sum() - budget, 2000)
        spans = np.searchsorted(middles, np.stack([starts, starts + budget], 1))
        cuts = [pool[first:last] for first, last in spans if last > first]
        measures = np.array([(pixels(cut), padding_ratio(cut)) for cut in cuts])
        return [cuts[index] for index in self._typical(*measures.T)]

    @functools.cached_property
    def _sizes(self) -> Sizes:
        return -(-self.listed // self.shrink)

    @functools.cached_property
    def _random(self) -> Sizes:
        return np.random.default_rng(0).choice(self._sizes, (_LISTED, self.count))

    def _typical(self, real: np.ndarray, ratios: np.ndarray) -> np.ndarray:
        off_pixels = np.abs(np.log(real / pixels(self.yardstick)))
        off_padding = np.abs(np.log(ratios / np.median(ratios)))
        return np.argsort(5 * off_pixels + off_padding, kind="stable")[:STEPS]
