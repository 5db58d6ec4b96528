"""The sizes of a batch's images. They live on the host, so no step waits for a GPU to learn one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _dynamo
from torchragged._C import MAX_IMAGES, MAX_PIXELS, MAX_SIDE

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
    """Immutable. `sizes` is int64 [N, 2]; `extent` is [P, 0], to carry P through a graph."""

    def __init__(self, sizes: Tensor, extent: Tensor) -> None:
        self.sizes = sizes
        self.extent = extent
        self.children: dict[tuple[Any, ...], weakref.ref[Geometry]] = {}
        self._starts: list[int] | None = None
        self.reduced_side: int | None = None  # H (0) or W (1), if a reduction made it 1.

    @staticmethod
    def of(sizes: Tensor, what: str = "RaggedBatch") -> Geometry:
        """Checks and copies int64 CPU [N, 2] sizes."""
        return Geometry(*_copy_sizes(sizes, what))

    @staticmethod
    def parse(image_sizes: Any) -> Geometry:
        """From sizes as users have them: a tensor, an array or a sequence of pairs."""
        if len(image_sizes) == 0:
            raise ValueError("a RaggedBatch needs at least one image, but image_sizes is empty")
        if not is_dynamo_compiling() and len(image_sizes) > MAX_IMAGES:  # Before any copy.
            raise ValueError(f"a batch holds 1 to {MAX_IMAGES} images, not {len(image_sizes)}")
        if not isinstance(image_sizes, Tensor):
            image_sizes = torch.from_numpy(_integer_array(image_sizes))
        if image_sizes.is_floating_point() or image_sizes.is_complex():
            raise ValueError(f"image_sizes must be integers, not {image_sizes.dtype}")
        if image_sizes.dim() != 2 or image_sizes.shape[1] != 2:
            raise ValueError(f"image_sizes must be [N, 2], not {list(image_sizes.shape)}")
        return Geometry.of(image_sizes.to("cpu", torch.int64))

    @property
    def count(self) -> int:
        return self.sizes.shape[0]

    @property
    def pixels(self) -> int:
        return self.extent.shape[0]

    def areas(self) -> Tensor:
        return self.sizes[:, 0] * self.sizes[:, 1]

    def offsets(self) -> Tensor:
        return torch.nn.functional.pad(self.areas().cumsum(0), (1, 0))

    def starts(self) -> list[int]:
        """The offsets, kept so that `x[i]` takes constant time."""
        if self._starts is None:
            self._starts = self.offsets().tolist()
        return self._starts

    def affine(self, what: str, y: tuple[int, int, int], x: tuple[int, int, int]) -> Geometry:
        """Each side as (side * a + b) // c, given (a, b, c): what windows and padding come to."""
        if y == x == (1, 0, 1):
            return self
        return self._child(_affine_sizes, y + x, what)

    def scaled(self, what: str, y: float, x: float) -> Geometry:
        """Each side times its factor, rounded down."""
        return self._child(_scale_sizes, (y, x), what)

    def divided(self, what: str, factor: int) -> Geometry:
        """Each side over a factor, which must divide it."""
        return self._child(_divide_sizes, (factor,), what)

    def uniform(self, what: str, height: int, width: int) -> Geometry:
        """As many images, all of one size."""
        return self.affine(what, (0, height, 1), (0, width, 1))

    def reduced(self, what: str, side: int) -> Geometry:
        """With H (0) or W (1) as 1."""
        kept, one = (1, 0, 1), (0, 1, 1)
        child = self.affine(what, kept if side else one, one if side else kept)
        child.reduced_side = side
        return child

    def check_same(self, other: Geometry, what: str) -> None:
        if self.sizes is not other.sizes:
            check_equal(self.sizes, other.sizes, what)
            _dynamo.assume(self.count == other.count)
            _dynamo.assume(self.pixels == other.pixels)

    def _child(self, op: Callable[..., Any], rule: tuple[Any, ...], what: str) -> Geometry:
        if is_dynamo_compiling():
            return Geometry(*op(self.sizes, rule, what))
        # With the cache, the two sides of a residual block meet as one object.
        known = self.children.get((op, rule))
        child = None if known is None else known()
        if child is None:
            if len(self.children) >= _MAX_CHILDREN:
                self.children.clear()
            child = Geometry(*op(self.sizes, rule, what))
            self.children[op, rule] = weakref.ref(child)
            _recent.keep(child)
        return child


def _integer_array(image_sizes: Any) -> np.ndarray:
    array = np.array(image_sizes)
    if array.dtype.kind not in "iu":
        raise ValueError(f"image_sizes must be pairs of integers from 1 to {MAX_SIDE}")
    return array.astype(np.int64)


def _show(size: np.ndarray) -> str:
    return "x".join(str(side) for side in np.atleast_1d(size))


def _checked(sizes: np.ndarray, what: str, source: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Takes over `sizes`, which may come from the sizes `source`, if they are within the limits."""
    if not 1 <= len(sizes) <= MAX_IMAGES:
        raise ValueError(f"{what}: a batch holds 1 to {MAX_IMAGES} images, not {len(sizes)}")
    if sizes.min() < 1 or sizes.max() > MAX_SIDE:
        index = int(((sizes < 1) | (sizes > MAX_SIDE)).any(1).argmax())
        if source is None:
            size = _show(sizes[index])
            raise ValueError(f"{what}: image {index} is {size}; a side must be 1 to {MAX_SIDE}")
        problem = "is too small" if sizes[index].min() < 1 else f"grows past {MAX_SIDE} a side"
        size = _show(source.numpy()[index])
        raise RuntimeError(f"{what}: image {index}, which is {size} here, {problem}")
    sizes = sizes.astype(np.int64, order="C", copy=False)
    pixels = (sizes[:, 0] * sizes[:, 1]).sum(dtype=np.float64)  # Cannot overflow.
    if pixels > MAX_PIXELS:
        raise ValueError(f"{what}: a batch holds at most {MAX_PIXELS} pixels, not {pixels:.0f}")
    # A geometry made during inference may be saved for a backward pass later.
    with torch.inference_mode(False):
        tensors = torch.from_numpy(sizes), torch.empty(int(pixels), 0, device="cpu")
    for tensor in tensors:
        _dynamo.mark_rows_dynamic(tensor)
    return tensors


def _fake_geometry(sizes: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    extent = torch.empty(_dynamo.new_dynamic_size(), 0, device="cpu")
    return sizes.new_empty(sizes.shape), extent


def _host_op(schema: str, fake: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    """Makes a function of sizes an op in traced code; eager mode calls it directly."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__.lstrip("_")
        torch.library.define(f"torchragged::{name}", schema)
        torch.library.impl(f"torchragged::{name}", "cpu", function)
        torch.library.register_fake(f"torchragged::{name}", fake)
        op = getattr(torch.ops.torchragged, name).default

        def call(*args: Any) -> Any:
            return op(*args) if is_dynamo_compiling() else function(*args)

        return call

    return register


@_host_op("(Tensor sizes, str what) -> (Tensor, Tensor)", _fake_geometry)
def _copy_sizes(sizes: Tensor, what: str) -> tuple[Tensor, Tensor]:
    return _checked(sizes.numpy().copy(), what)


@_host_op("(Tensor sizes, int[] rule, str what) -> (Tensor, Tensor)", _fake_geometry)
def _affine_sizes(sizes: Tensor, rule: Sequence[int], what: str) -> tuple[Tensor, Tensor]:
    if max(map(abs, rule)) > 4 * MAX_SIDE or rule[2] < 1 or rule[5] < 1:
        raise ValueError(f"{what}: an argument is not positive, or is past the limit of {MAX_SIDE}")
    factor, shift, divisor = np.array(rule).reshape(2, 3).T
    return _checked((sizes.numpy() * factor + shift) // divisor, what, sizes)


@_host_op("(Tensor sizes, float[] factors, str what) -> (Tensor, Tensor)", _fake_geometry)
def _scale_sizes(sizes: Tensor, factors: Sequence[float], what: str) -> tuple[Tensor, Tensor]:
    return _checked(np.nan_to_num(np.floor(sizes.numpy() * np.array(factors))), what, sizes)


@_host_op("(Tensor sizes, int[] factor, str what) -> (Tensor, Tensor)", _fake_geometry)
def _divide_sizes(sizes: Tensor, factor: Sequence[int], what: str) -> tuple[Tensor, Tensor]:
    quotient, remainder = np.divmod(sizes.numpy(), factor[0])
    if remainder.any():
        index = int(remainder.any(1).argmax())
        size = _show(sizes.numpy()[index])
        raise RuntimeError(f"{what}: image {index} is {size}, which {factor[0]} does not divide")
    return _checked(quotient, what, sizes)


@_host_op("(Tensor a, Tensor b, str what) -> Tensor", lambda a, *_: a.new_empty((), dtype=bool))
def _equal_sizes(first: Tensor, second: Tensor, what: str) -> Tensor:
    if len(first) != len(second):
        raise RuntimeError(f"{what}: batches of {len(first)} and {len(second)} images do not match")
    if not torch.equal(first, second):
        index = int((first != second).reshape(len(first), -1).any(1).int().argmax())
        one, other = _show(first.numpy()[index]), _show(second.numpy()[index])
        raise RuntimeError(f"{what}: the sizes of image {index} do not match: {one} and {other}")
    return torch.ones((), dtype=torch.bool, device="cpu")


def check_equal(first: Tensor, second: Tensor, what: str) -> None:
    """Raises, naming the image, unless two tables with a row per image are equal."""
    passed = _equal_sizes(first, second, what)
    if is_dynamo_compiling():
        _dynamo.keep_in_graph(passed)


def upload(table: Tensor, device: torch.device) -> Tensor:
    """Copies a small host tensor to a device without waiting for it."""
    if device.type == "cuda" and not is_dynamo_compiling():
        table = table.pin_memory()
    return table.to(device, non_blocking=True)
