"""Handing each image its part of a packed result."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchragged._adapt import trees
from torchragged._adapt.calls import Arguments
from torchragged._adapt.watch import Refusal
from torchragged._batch import RaggedBatch
from torchragged._shape.dim import Dim

_split_copying: Any = torch.split_with_sizes_copy


class Share(NamedTuple):
    """What a rehearsal showed of one tensor in a result."""

    axis: int | None = None  # Where a plain tensor holds the images; None if it is for all of them.
    order: tuple[int, ...] = ()  # An image's own dimensions in memory, unless it is contiguous.


Form = tuple[Share, ...]


def first_places(given: Sequence[Any], results: Sequence[Any]) -> list[int | None]:
    """For each result that is an argument or an earlier result, its place among both."""
    seen: dict[int, int] = {}
    firsts = [
        seen.setdefault(id(leaf), place) if isinstance(leaf, Tensor) else place
        for place, leaf in enumerate([*given, *results])
    ]
    return [None if first == place else first for place, first in enumerate(firsts)][len(given) :]


def _copies(batch: RaggedBatch, order: tuple[int, ...]) -> list[Tensor]:
    """Laid out as each image's own would be, and with versions of their own."""
    views = batch._items()
    largest = max(views, key=Tensor.numel)
    if (largest.permute(order) if order else largest).is_contiguous():  # One op serves all.
        return [_no_view(part) for part in batch._items(_split_copying)]
    return [_copy(view, order) for view in views]


def _copy(view: Tensor, order: tuple[int, ...]) -> Tensor:
    if not order:
        return view.clone(memory_format=torch.contiguous_format)
    copy = view.permute(order).clone(memory_format=torch.contiguous_format)
    return _no_view(copy.movedim(tuple(range(len(order))), order))


def _no_view(tensor: Tensor) -> Tensor:
    """Autograd forbids a write with a gradient to a view that was made without one."""
    return tensor if tensor.requires_grad else tensor.detach()


class Outputs:
    def __init__(self, arguments: Arguments, result: Any) -> None:
        self.arguments, self.result, self.leaves = arguments, result, trees.leaves(result)
        self.firsts = first_places(arguments.leaves, self.leaves)

    def key(self) -> Hashable:
        """Equal for results that one Form serves."""
        return trees.outline(self.result), tuple(map(_kind, self.leaves)), tuple(self.firsts)

    def form_like(self, alone: Sequence[Any]) -> Form:
        """From what each image got alone."""
        if any(trees.outline(own) != trees.outline(self.result) for own in alone):
            raise Refusal("its result for a batch has another structure than for one image")
        return tuple(map(_share, self.leaves, zip(*map(trees.leaves, alone))))

    def check(self, form: Form) -> None:
        total = sum(self.arguments.calls.rows)
        for leaf, share in zip(self.leaves, form):
            if share.axis is not None and (not total or leaf.shape[share.axis] % total):
                raise Refusal("its result cannot be divided among the images")

    def column(self, place: int, share: Share) -> list[Any]:
        leaf, calls = self.leaves[place], self.arguments.calls
        if isinstance(leaf, Dim):
            return leaf.tolist()
        if not isinstance(leaf, Tensor) or isinstance(leaf, torch.nn.Parameter):
            return [leaf] * calls.count
        if isinstance(leaf, RaggedBatch):
            return _copies(leaf, share.order)
        if share.axis is None:
            return [_copy(leaf, share.order) for _ in range(calls.count)]
        each = leaf.shape[share.axis] // sum(calls.rows)
        sizes = [each * rows for rows in calls.rows]
        if share.order:  # The split that copies gives contiguous parts.
            return [_copy(view, share.order) for view in leaf.split(sizes, share.axis)]
        return list(_split_copying(leaf, sizes, share.axis))

    def each(self, form: Form) -> list[Any]:
        calls = self.arguments.calls
        columns = list(calls.columns)
        for place, (first, share) in enumerate(zip(self.firsts, form)):
            columns.append(self.column(place, share) if first is None else columns[first])
        own = columns[len(calls.columns) :]
        return [
            trees.with_leaves(self.result, [column[image] for column in own])
            for image in range(calls.count)
        ]


def _kind(leaf: Any) -> Hashable:
    """With where it is 1 long, since a rehearsal cannot show such a dimension's place in memory."""
    if isinstance(leaf, RaggedBatch):
        return leaf.dim(), bool((leaf._geometry.sizes.numpy() <= 1).any(1).all())
    if isinstance(leaf, Tensor) and not isinstance(leaf, Dim):
        return tuple([size == 1 for size in leaf.shape])
    return None


def _share(leaf: Any, alone: Sequence[Any]) -> Share:
    if not isinstance(leaf, Tensor) or isinstance(leaf, Dim):
        return Share()
    if not all(isinstance(own, Tensor) and own.dim() == leaf.dim() for own in alone):
        raise Refusal("its result for a batch has other dimensions than for one image")
    telling = min(alone, key=lambda own: (not own.numel(), own.shape.count(1)))
    order = () if telling.is_contiguous() else tuple(telling.dim_order())
    if isinstance(leaf, RaggedBatch):
        return Share(None, order)
    longer = [axis for axis in range(leaf.dim()) if leaf.shape[axis] != alone[0].shape[axis]]
    return Share(longer[0] if longer else None, order)
