"""Copies that stand for views: where they came from, so that a write to one gets there too."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged._ops.copy import strided_copy
from torchragged._shape.geometry import Geometry
from torchragged._shape.plans import box_plan, reversed_plan
from torchragged._subclass import Subclass, plain


class Box(NamedTuple):
    """A region of each item: `target`'s sizes, read from `start` in `steps`."""

    source: Geometry
    target: Geometry
    start: Tensor
    steps: tuple[int, ...]

    def read(self, values: Tensor) -> Tensor:
        sizes, rows, width = self.target.sizes, self.target.pixels, math.prod(values.shape[1:])
        plan = box_plan(sizes, self.source.sizes, self.start, self.steps, sizes, None, width)
        return strided_copy([values], [plan], rows * width).view(rows, *values.shape[1:])

    def write(self, values: Tensor, copy: Tensor) -> None:
        rows = self.read(torch.arange(self.source.pixels, device=values.device))
        values[rows] = copy  # `index_copy_` would save the copy, and forbid a second write.


class Picked(NamedTuple):
    """What an index list takes from the packed tensor."""

    key: tuple[Any, ...]

    def read(self, values: Tensor) -> Tensor:
        return values[self.key]

    def write(self, values: Tensor, copy: Tensor) -> None:
        values[self.key] = copy


class Reordered(NamedTuple):
    """All elements, in the order that a plan gives them, or without one in their logical order."""

    plan: Tensor | None

    def read(self, values: Tensor) -> Tensor:
        return values if self.plan is None else strided_copy([values], [self.plan], values.numel())

    def write(self, values: Tensor, copy: Tensor) -> None:
        back = self if self.plan is None else Reordered(reversed_plan(self.plan))
        values.copy_(back.read(copy).reshape(values.shape))


class Origin(NamedTuple):
    source: Tensor
    parent: Any  # The source's own Origin, or None.
    place: Box | Picked | Reordered
    copy: Any  # All of the copy. None on the batch that is all of it, which would be a cycle.
    version: list[int | None]  # The source's, when the two last agreed. Unknown in traced code.


def origin_at(source: Tensor, parent: Origin | None, place: Any, copy: Tensor) -> Origin:
    return Origin(source, parent, place, copy, [version_of(source)])


def with_copy(origin: Origin, copy: Tensor | None) -> Origin:
    return Origin(origin.source, origin.parent, origin.place, copy, origin.version)


def is_part(origin: Origin | None) -> bool:
    """Whether a copy holds only some of what it came from."""
    return origin is not None and (
        not isinstance(origin.place, Reordered) or is_part(origin.parent)
    )


def _bare(tensor: Tensor) -> Tensor:
    return plain(tensor) if isinstance(tensor, Subclass) else tensor


def version_of(tensor: Tensor) -> int | None:
    if is_dynamo_compiling():
        return None
    if tensor.is_inference():  # torch keeps no count for these.
        return getattr(tensor.untyped_storage(), "torchragged_writes", 0)
    return tensor._version


def count_write(tensor: Tensor) -> None:
    if not is_dynamo_compiling() and tensor.is_inference():
        tensor.untyped_storage().torchragged_writes = version_of(tensor) + 1  # type: ignore[attr-defined, operator]


def refresh(origin: Origin | None) -> None:
    """Before a write to a copy, brings it up to date, so that the write undoes no earlier one."""
    if origin is not None:
        refresh(origin.parent)
        copy = _bare(origin.copy)
        copy.copy_(origin.place.read(_bare(origin.source)).reshape(copy.shape))


def write_back(origin: Origin | None) -> None:
    """After a write to a copy, makes the same change to its source, as a view would."""
    if origin is not None:
        source = _bare(origin.source)
        origin.place.write(source, _bare(origin.copy))
        count_write(source)
        if not is_dynamo_compiling():
            origin.version[0] = version_of(source)
        write_back(origin.parent)


def detached(origin: Origin | None, detach: Callable[[Tensor], Tensor]) -> Origin | None:
    """For a copy's `detach()` or `.data`, whose writes autograd must not see."""
    if origin is None:
        return None
    source, copy = detach(_bare(origin.source)), detach(_bare(origin.copy))
    return Origin(source, detached(origin.parent, detach), origin.place, copy, origin.version)
