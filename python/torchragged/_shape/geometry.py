"""The lengths of a batch's sides. They live on the host, so no step waits for a GPU for one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _dynamo
from torchragged._C import MAX_IMAGES, MAX_SIDE
from torchragged._callers import check_exporter
from torchragged._shape import tables

# What is known of a side: nothing, that it is at most 1 in every item, or that a reduction made it
# 1. Only the last may decide a result's type. Traced code knows what follows from the operations.
ANY, ONE, REDUCED = "-", "1", "r"

# Sizes as users have them: a row of integers for each item.
Sizes = Tensor | np.ndarray | Sequence[Sequence[int] | Tensor | np.ndarray]

_MAX_CHILDREN = 64  # A kept batch that is padded by random amounts must not grow for ever.


class _Recent:
    """Keeps the latest derived geometries alive, up to a bound, since their parents do not."""

    MAX_GEOMETRIES, MAX_IMAGES = 256, 2**20

    def __init__(self) -> None:
        self.geometries: list[Geometry] = []
        self.images = 0

    def keep(self, geometry: Geometry) -> None:
        self.images += geometry.count
        if len(self.geometries) >= self.MAX_GEOMETRIES or self.images > self.MAX_IMAGES:
            self.geometries, self.images = [], geometry.count
        self.geometries.append(geometry)


_recent = _Recent()


class Geometry:
    """Immutable. `sizes` is int64 [N, sides]; `extent` is [P, 0], to carry P through a graph.

    `ones` has a letter for each side.
    """

    def __init__(self, sizes: Tensor, extent: Tensor, ones: str = "") -> None:
        self.sizes = sizes
        self.extent = extent
        self.ones = ones or ANY * sizes.shape[1]
        if not is_dynamo_compiling():
            self.ones = _with_ones_of(sizes.numpy(), self.ones)
        self._children: dict[tuple[Any, ...], weakref.ref[Geometry]] = {}
        self._starts: list[int] | None = None

    @staticmethod
    def of(sizes: Tensor, what: str = "RaggedBatch") -> Geometry:
        """Checks and copies the int64 CPU [N, sides] sizes of items, none of them empty."""
        check_exporter()
        return Geometry(*tables.copy_sizes(sizes, what))

    @staticmethod
    def of_sides(sizes: Tensor, what: str, ones: str = "") -> Geometry:
        """The same for any number of sides, which may be 0 long."""
        sizes, extent = tables.copy_sides(sizes, what)
        return Geometry(sizes, extent, ones)

    @staticmethod
    def parse(image_sizes: Any) -> Geometry:
        """From sizes as users have them: a tensor, an array or a sequence of rows."""
        if len(image_sizes) == 0:
            raise ValueError("a RaggedBatch needs at least one image, but image_sizes is empty")
        if not is_dynamo_compiling() and len(image_sizes) > MAX_IMAGES:  # Before any copy.
            raise ValueError(f"a batch holds 1 to {MAX_IMAGES} images, not {len(image_sizes)}")
        if not isinstance(image_sizes, Tensor):
            image_sizes = torch.from_numpy(_integer_array(image_sizes))
        if image_sizes.is_floating_point() or image_sizes.is_complex():
            raise ValueError(f"image_sizes must be integers, not {image_sizes.dtype}")
        if image_sizes.dim() != 2 or not 1 <= image_sizes.shape[1] <= 3:
            raise ValueError(
                "image_sizes must be [N, 2], or [N, 3] for volumes or [N, 1] for signals, "
                f"not {list(image_sizes.shape)}"
            )
        return Geometry.of(image_sizes.to("cpu", torch.int64))

    @property
    def count(self) -> int:
        return self.sizes.shape[0]

    @property
    def pixels(self) -> int:
        return self.extent.shape[0]

    def areas(self) -> Tensor:
        return self.sizes.prod(1)

    def offsets(self) -> Tensor:
        return torch.nn.functional.pad(self.areas().cumsum(0), (1, 0))

    def starts(self) -> list[int]:
        """The offsets, kept so that `x[i]` takes constant time."""
        if self._starts is None:
            self._starts = self.offsets().tolist()
        return self._starts

    def product(self, sides: str) -> Tensor:
        """Each item's product of these sides."""
        if not sides:
            return torch.ones(self.count, dtype=torch.int64, device="cpu")
        column = self.sizes.select(1, int(sides[0]))
        for side in sides[1:]:
            column = column * self.sizes.select(1, int(side))
        return column

    def around(self, sides: str) -> Tensor:
        """Each item's products of the sides before this run, within it and after it."""
        first, stop = int(sides[0]), int(sides[-1]) + 1
        if not is_dynamo_compiling():
            array = self.sizes.numpy()
            parts = array[:, :first], array[:, first:stop], array[:, stop:]
            with torch.inference_mode(False):  # It may be saved for a backward pass.
                return torch.from_numpy(np.stack([part.prod(1) for part in parts], 1))
        every = "".join([f"{side}" for side in range(len(self.ones))])
        return torch.stack([self.product(part) for part in (every[:first], sides, every[stop:])], 1)

    def affine(self, what: str, *rules: tuple[int, int, int]) -> Geometry:
        """Each side as (side * a + b) // c, given (a, b, c): what windows and padding come to."""
        for rule in rules:
            if rule != (1, 0, 1):
                return self._child(_affine, sum(rules, ()), what)
        return self

    def scaled(self, what: str, *factors: float) -> Geometry:
        """Each side times its factor, rounded down."""
        return self._child(_scaled, factors, what)

    def divided(self, what: str, factor: int) -> Geometry:
        """Each side over a factor, which must divide it."""
        return self._child(_divided, (factor,), what)

    def uniform(self, what: str, *sizes: int) -> Geometry:
        """As many images, all of one size."""
        return self.affine(what, *[(0, size, 1) for size in sizes])

    def with_one(self, side: int) -> Geometry:
        """The same, where a side is known to be at most 1."""
        return Geometry(self.sizes, self.extent, self.ones[:side] + ONE + self.ones[side + 1 :])

    def grouped(self, groups: Sequence[tuple[str, int]], same_rows: bool = False) -> Geometry:
        """With a side for each group: the product of some of these sides and a constant."""
        if len(groups) == len(self.ones) and all(
            sides == f"{side}" and factor == 1 for side, (sides, factor) in enumerate(groups)
        ):
            return self
        return self._child(_grouped, (same_rows, *groups), "a view")

    def first(self, count: int) -> Geometry:
        """With only so many sides."""
        return self.grouped([(f"{side}", 1) for side in range(count)])

    def reduced(self, side: int) -> Geometry:
        """With this side as 1."""
        return self._child(_reduced, (side,), "a reduction")

    def lines(self, kept: int = 0) -> Geometry:
        """As the per-image kernels take it: an image for each position along the first `kept`
        sides, which holds the others."""
        return self if kept == 0 and len(self.ones) == 2 else self._child(_lines, (kept,), "")

    def check_same(self, other: Geometry, what: str) -> None:
        if self.sizes is not other.sizes:
            tables.check_equal(self.sizes, other.sizes, what)
            self.assume_same(other)

    def assume_same(self, other: Geometry) -> None:
        _dynamo.assume(self.count == other.count)
        _dynamo.assume(self.pixels == other.pixels)

    def check_count(self, other: Geometry, what: str) -> None:
        if self.count != other.count:
            raise RuntimeError(
                f"{what}: batches of {self.count} and {other.count} images do not match"
            )

    def shared_with(self, other: Geometry) -> Geometry:
        """Of what is made from two batches of equal sizes, in whichever order they come."""
        if REDUCED not in self.ones or self.ones == other.ones:
            return self
        ones = [
            ONE if own == REDUCED != their else own for own, their in zip(self.ones, other.ones)
        ]
        return Geometry(self.sizes, self.extent, "".join(ones))

    def _child(self, derive: Callable[..., Geometry], rule: tuple[Any, ...], what: str) -> Geometry:
        if is_dynamo_compiling():
            return derive(self, rule, what)
        # With the cache, the two sides of a residual block meet as one object.
        known = self._children.get((derive, rule))
        child = None if known is None else known()
        if child is None:
            if len(self._children) >= _MAX_CHILDREN:
                self._children.clear()
            child = derive(self, rule, what)
            self._children[derive, rule] = weakref.ref(child)
            _recent.keep(child)
        return child


def window_rule(kernel: Any, stride: Any, dilation: Any, padding: Any) -> tuple[int, Any, Any]:
    """How many windows fit a side, as `affine` takes it. `padding` is that of both ends."""
    return 1, padding - dilation * (kernel - 1) - 1 + stride, stride


def _with_ones_of(sizes: np.ndarray, ones: str) -> str:
    if not sizes.size or min(sizes[0].tolist()) > 1:
        return ones
    short = sizes.max(0) <= 1
    return "".join([ONE if one and known == ANY else known for known, one in zip(ones, short)])


def _affine(source: Geometry, rule: tuple[int, ...], what: str) -> Geometry:
    ones = ""
    for known, factor, shift, divisor in zip(source.ones, rule[::3], rule[1::3], rule[2::3]):
        is_one = (factor == 0 or known != ANY) and factor + shift < 2 * divisor
        ones += ONE if is_one else ANY
    sizes, extent = tables.affine_sizes(source.sizes, rule, what)
    return Geometry(sizes, extent, ones)


def _scaled(source: Geometry, factors: tuple[float, ...], what: str) -> Geometry:
    return Geometry(*tables.scale_sizes(source.sizes, factors, what))


def _divided(source: Geometry, factor: tuple[int], what: str) -> Geometry:
    return Geometry(*tables.divide_sizes(source.sizes, factor, what))


def _grouped(source: Geometry, rule: tuple[Any, ...], what: str) -> Geometry:
    same_rows, *groups = rule
    if not groups:
        empty = source.sizes.new_empty(source.count, 0)
        return Geometry(empty, source.extent if same_rows else empty.float())
    ones = ""
    for sides, factor in groups:
        known = [source.ones[int(side)] for side in sides]
        reduced = known and ONE not in known
        ones += ANY if factor != 1 or ANY in known else REDUCED if reduced else ONE
    sizes = torch.stack([source.product(sides) * factor for sides, factor in groups], 1)
    sizes, extent = tables.copy_sides(sizes, what)
    if same_rows:
        _dynamo.assume(extent.shape[0] == source.pixels)
    return Geometry(sizes, source.extent if same_rows else extent, ones)


def _reduced(source: Geometry, rule: tuple[int], what: str) -> Geometry:
    sides, sizes = range(len(source.ones)), source.sizes.clone()
    sizes[:, rule[0]] = 1
    ones = "".join([REDUCED if side in rule else source.ones[side] for side in sides])
    return Geometry.of_sides(sizes, what, ones)


def _lines(source: Geometry, rule: tuple[int], what: str) -> Geometry:
    count = source.first(rule[0]).pixels
    return Geometry(tables.line_sizes(source.sizes, rule[0], count), source.extent)


def _integer_array(image_sizes: Any) -> np.ndarray:
    array = np.array(image_sizes)
    if array.dtype.kind not in "iu":
        raise ValueError(f"image_sizes must be rows of integers from 1 to {MAX_SIDE}")
    return array.astype(np.int64)
