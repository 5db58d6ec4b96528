"""Several images' calls of one module, as one call on packed arguments."""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextvars import Context
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchragged import _compat
from torchragged._adapt import ambient, trees
from torchragged._adapt.reach import storage_of
from torchragged._adapt.watch import Refusal
from torchragged._batch import RaggedBatch
from torchragged._items import Axes, differing_axes, pack_items
from torchragged._origin import version_of
from torchragged._shape.dim import make_dim
from torchragged._splitting import Call
from torchragged._subclass import Subclass

SHARED = "shared"  # One value for all.
NUMBERS = "numbers"  # A Dim.
ROWS = "rows"  # A plain tensor, joined along dimension 0.
IMAGES = "images"  # A RaggedBatch of batches of one.
TABLES = "tables"  # A RaggedBatch with no batch axis.


class Holding(NamedTuple):
    """How one argument is packed, and as much else about it as a verdict rests on."""

    kind: str
    traits: Hashable
    ragged: Axes = ()


Layout = tuple[Holding, ...]


def traits_of(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.device, leaf.dim()
    return leaf if isinstance(leaf, bool) else type(leaf)


def _holding(column: Sequence[Any]) -> Holding:
    first, traits = column[0], traits_of(column[0])
    if any(isinstance(leaf, Subclass) for leaf in column):
        raise Refusal("one image passes it a RaggedBatch")
    if all(trees.same(first, leaf) for leaf in column):
        return Holding(SHARED, traits)
    if any(traits_of(leaf) != traits for leaf in column):
        raise Refusal("the images pass it arguments of different kinds")
    if type(first) in (int, float):
        return Holding(NUMBERS, traits)
    if not isinstance(first, Tensor):
        raise Refusal(f"each image passes it its own {type(first).__name__}")
    ragged = differing_axes(column)
    if first.dim() and all(leaf.shape[0] == 1 for leaf in column):
        return Holding(IMAGES if ragged else ROWS, traits, ragged)
    comparable = not ragged and first.is_cpu and not any(leaf.requires_grad for leaf in column)
    if comparable and all(torch.equal(first, leaf) for leaf in column):
        return Holding(SHARED, traits)
    return Holding(TABLES, traits, ragged)


def layouts_of(calls: Sequence[Call]) -> list[Layout]:
    """The ways to pack these calls, the best first."""
    if len({trees.outline(call) for call in calls}) > 1:
        raise Refusal("the images pass it different arguments")
    columns = list(zip(*map(trees.leaves, calls)))
    layout = tuple(map(_holding, columns))
    own = [(held, column) for held, column in zip(layout, columns) if held.kind != SHARED]
    if not own:
        raise Refusal("none of its arguments belongs to an image")
    # Regions or windows, of which each image has its own number.
    stacks = all(h.kind == TABLES and set(h.ragged) <= {0} and c[0].dim() > 1 for h, c in own)
    if stacks and len({tuple(map(len, column)) for _, column in own}) == 1:
        as_rows = [h if h.kind == SHARED else Holding(ROWS, (h.traits, ROWS)) for h in layout]
        return [tuple(as_rows), layout]
    return [layout]


def widened(layout: Layout, other: Layout) -> Layout:
    """With the ragged axes of another layout too, if the two differ in nothing else."""

    def outline(held: Holding) -> Hashable:
        return IMAGES if held.kind == ROWS else held.kind, held.traits

    if list(map(outline, layout)) != list(map(outline, other)):
        return layout
    return tuple(
        Holding(theirs.kind, own.traits, tuple(sorted({*own.ragged, *theirs.ragged})))
        if theirs.ragged
        else own
        for own, theirs in zip(layout, other)
    )


def _packed(held: Holding, column: Sequence[Any]) -> Any:
    if held.kind == SHARED:
        return private(column[0])
    if held.kind == NUMBERS:
        dtype = torch.int64 if type(column[0]) is int else torch.float64
        return make_dim(torch.tensor(column, dtype=dtype, device="cpu"))
    if held.kind == ROWS:
        return torch.cat(list(column))
    return pack_items(column, held.ragged, held.kind == IMAGES)


def private(leaf: Any) -> Any:
    copies = isinstance(leaf, Tensor) and not isinstance(leaf, torch.nn.Parameter)
    return leaf.clone() if copies else leaf


def version(leaf: Any) -> int | None:
    with _compat.as_packed():
        return version_of(leaf) if isinstance(leaf, Tensor) else 0


class Calls:
    """`whole` is the same call for the batch, where the user has given one."""

    def __init__(
        self,
        each: Callable[[], Sequence[Call]],
        layout: Layout,
        contexts: Sequence[Context],
        whole: Call | None = None,
    ) -> None:
        self._each, self.layout, self.contexts, self.whole = each, layout, contexts, whole
        self.count = len(contexts)

    @functools.cached_property
    def each(self) -> Sequence[Call]:
        return self._each()

    @functools.cached_property
    def columns(self) -> list[Sequence[Any]]:
        return list(zip(*map(trees.leaves, self.each)))

    @functools.cached_property
    def rows(self) -> list[int]:
        """How much of dimension 0 belongs to each image."""
        places = [place for place, held in enumerate(self.layout) if held.kind == ROWS]
        if self.whole is not None or not places:
            return [1] * self.count
        return [len(leaf) for leaf in self.columns[places[0]]]

    def key(self) -> Hashable:
        call = self.whole or self.each[0]
        return trees.outline(call), self.layout, any(x.requires_grad for x in trees.tensors(call))

    def sample(self, count: int) -> list[int]:
        """The smallest images that differ in size, and are not empty."""
        shapes = [tuple(leaf.shape for leaf in trees.tensors(call)) for call in self.each]
        ranks = [
            (not self.rows[image], own in shapes[:image], sum(shape.numel() for shape in own))
            for image, own in enumerate(shapes)
        ]
        return sorted(sorted(range(self.count), key=ranks.__getitem__)[:count])

    def packed(self) -> "Arguments":
        """Copies, so that a run which fails has harmed nothing."""
        made: dict[Hashable, Any] = {}
        given = [[leaf] for leaf in trees.leaves(self.whole)] if self.whole else self.columns
        keys = [tuple(map(id, column)) for column in given]
        with ambient.with_versions():
            for key, held, column in zip(keys, self.layout, given):
                if key not in made:
                    made[key] = private(column[0]) if self.whole else _packed(held, column)
        return Arguments(self, trees.with_leaves(self.whole or self.each[0], map(made.get, keys)))


class Arguments:
    """The packed arguments of one run."""

    def __init__(self, calls: Calls, call: Call) -> None:
        self.calls, self.call = calls, call
        self.leaves, self.outline = trees.leaves(call), trees.outline(call)
        self.versions = list(map(version, self.leaves))

    def written(self) -> list[int]:
        """The places of the leaves that were written to, if the images' own can follow suit."""
        now = trees.leaves(self.call)
        if trees.outline(self.call) != self.outline or not all(map(trees.same, now, self.leaves)):
            raise Refusal("it changes a list or a dict that it is given")
        places = [place for place, leaf in enumerate(now) if version(leaf) != self.versions[place]]
        if not places:
            return places
        given = trees.leaves(self.calls.whole or self.calls.each[0])
        for place in places:
            if self.calls.layout[place].kind == SHARED:
                raise Refusal("it writes to a tensor that the images share")
            others = [leaf for leaf in trees.tensors(given) if leaf is not given[place]]
            if storage_of(given[place]) in map(storage_of, others):
                raise Refusal("it writes to an argument that shares memory with another")
        return places

    def parts(self, place: int) -> Sequence[Tensor]:
        leaf = self.leaves[place]
        return leaf._items() if isinstance(leaf, RaggedBatch) else leaf.split(self.calls.rows)

    def write_back(self, places: list[int]) -> None:
        for place in places:
            if self.calls.whole is not None:
                trees.leaves(self.calls.whole)[place].copy_(self.leaves[place])
            else:
                for own, part in zip(self.calls.columns[place], self.parts(place)):
                    own.copy_(part)
