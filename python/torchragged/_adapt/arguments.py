"""Which of the user's arguments belong to the images."""

import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchragged._adapt import ambient, trees
from torchragged._adapt.calls import (
    IMAGES,
    ROWS,
    SHARED,
    TABLES,
    Holding,
    Layout,
    traits_of,
    version,
)
from torchragged._adapt.reach import Reach
from torchragged._adapt.watch import Refusal
from torchragged._batch import RaggedBatch
from torchragged._items import leads_with_images, pack_items, ragged_axes, sides_of
from torchragged._shape.dim import Dim
from torchragged._splitting import Call, Name, Names, Parameters, Split, length_of, named_split


class Splitter:
    """Remembers what it has seen of the arguments that the user did not name."""

    def __init__(self, fn: Callable[..., Any], split: Names, shared: Names) -> None:
        self.parameters = Parameters(fn)
        self.split = self.parameters.checked(split, "split")
        self.shared = self.parameters.checked(shared, "shared")
        if self.split & self.shared:
            raise ValueError(f"both split and shared name {next(iter(self.split & self.shared))!r}")
        self.seen_shared: set[Name] = set()
        self.warned: set[Name] = set()

    def __call__(self, fn: Callable[..., Any], call: Call) -> "Batch | None":
        """None if the call holds no images."""
        counts = {x._geometry.count for x in trees.leaves(call) if isinstance(x, RaggedBatch)}
        if len(counts) > 1:
            raise ValueError(f"adapt: the batches differ in length: {sorted(counts)}")
        listed: list[Any] = []
        if not counts:
            named = [*zip(map(self.parameters.name, itertools.count()), call[0]), *call[1].items()]
            listed = [x for name, x in named if self._lists_images(name, x, fn, call)][:1]
            # Beside a dense batch, such a list is more likely its features or masks.
            if listed and trees.tensors([x for _, x in named])[0] is not listed[0][0]:
                listed = []
            if not listed:
                return None
        count = len(listed[0]) if listed else counts.pop()

        def mark(name: Name, value: Any) -> Any:
            if name in self.shared:
                if _holds_batch(value):
                    raise ValueError(f"adapt: shared names {name!r}, which holds a RaggedBatch")
                return value
            if listed and value is listed[0]:
                return Split(value)
            if name in self.split and not _holds_batch(value):
                return named_split(value, name, count, "adapt")
            return self._guessed(name, value, count, name in self.split)

        return Batch(call, self.parameters.mapped(mark, call), count, listed[0] if listed else None)

    def _lists_images(self, name: Name, value: Any, fn: Callable[..., Any], call: Call) -> bool:
        rank = 0 if name in self.shared else _rank_of_list(value)
        if rank in (0, 3) or name in self.split:
            return rank > 0
        # To a model of images, 4-D tensors are a dense batch's feature maps, and 2-D ones boxes.
        return max(rank - 1, 1) in _sides_of_layers(Reach(fn, call).names)

    def _guessed(self, name: Name, value: Any, count: int, named: bool) -> Any:
        if isinstance(value, (RaggedBatch, Dim)):
            return Split(value)
        length = None if _holds_batch(value) else length_of(value)
        if length == count and (named or name not in self.seen_shared):
            if count > 1 and not named and name not in self.warned:
                self.warned.add(name)
                warnings.warn(
                    f"torchragged.adapt: the argument {name!r} has {count} entries for {count} "
                    "images, so each image gets one. Name it in split= or shared= to say which "
                    "it is",
                    stacklevel=2,
                )
            return Split(value)
        if length is not None:
            self.seen_shared.add(name)
        parts = trees.branches(value)
        if parts is None or not (isinstance(value, dict) or trees.tensors(value)):
            return value
        own = {
            key: self._guessed(f"{name}[{key!r}]", part, count, named)
            for key, part in parts.items()
        }
        has_split = any(isinstance(leaf, Split) for leaf in trees.leaves(own))
        return trees.with_branches(value, own) if has_split else value


def _holds_batch(value: Any) -> bool:
    return any(isinstance(leaf, RaggedBatch) for leaf in trees.leaves(value))


def _rank_of_list(value: Any) -> int:
    """Of the tensors in a list such as torchvision's detectors take, and 0 for anything else."""
    if not isinstance(value, (list, tuple)) or not all(isinstance(x, Tensor) for x in value):
        return 0
    ranks = {item.dim() for item in value}
    return ranks.pop() if len(ranks) == 1 else 0


def _sides_of_layers(modules: Iterable[nn.Module]) -> list[int]:
    """Of the kind of convolution with the most, where a recurrent layer has one."""
    kinds: dict[int, Any] = {1: (nn.Conv1d, nn.RNNBase), 2: nn.Conv2d, 3: nn.Conv3d}
    return [sides for sides in kinds if any(isinstance(m, kinds[sides]) for m in modules)][-1:]


class Inputs(NamedTuple):
    """What the type of a result goes by."""

    sizes_agree: bool
    sides: int


class Batch:
    """The user's call, and the same with a Split for each value that belongs to the images."""

    def __init__(self, whole: Call, marked: Call, count: int, listed: Any) -> None:
        self.listed = listed  # The list that holds the images, where no batch does.
        self.whole, self.marked, self.count = whole, marked, count
        self.splits = [leaf for leaf in trees.leaves(marked) if isinstance(leaf, Split)]
        self._entries: dict[int, list[Any]] = {}
        self._versions: dict[int, list[int | None]] = {}

    def inputs(self) -> Inputs:
        wholes = [split.whole for split in self.splits]
        sides = [sides_of(whole) for whole in wholes if isinstance(whole, RaggedBatch)]
        sides = sides or [min(max(_rank_of_list(self.listed) - 1, 1), 3)]
        return Inputs(self._sizes_agree(), sides[0])

    def _sizes_agree(self) -> bool:
        for whole in [split.whole for split in self.splits]:
            if isinstance(whole, RaggedBatch):
                sizes = whole._geometry.sizes
                if not bool((sizes == sizes[:1]).all()):
                    return False
            elif self._holds_images(whole) and len({image.shape for image in whole}) > 1:
                return False
        return True

    def _holds_images(self, value: Any) -> bool:
        return value is self.listed or _rank_of_list(value) == 3

    def layout(self) -> Layout:
        return tuple(map(_holding, trees.leaves(self.marked)))

    def each(self) -> list[Call]:
        with ambient.with_versions():
            for split in self.splits:
                if id(split.whole) not in self._entries:
                    whole, images = split.whole, range(self.count)
                    own = (
                        whole.tolist() if isinstance(whole, Dim) else list(map(split.entry, images))
                    )
                    self._entries[id(whole)] = own
                    self._versions[id(whole)] = list(map(version, own))
        return [self._own(self.marked, image) for image in range(self.count)]

    def _own(self, tree: Any, image: int) -> Any:
        """What the images share stays the caller's own object."""
        if isinstance(tree, Split):
            return self._entries[id(tree.whole)][image]
        if not any(isinstance(leaf, Split) for leaf in trees.leaves(tree)):
            return tree
        parts = trees.branches(tree) or {}
        return trees.with_branches(tree, {k: self._own(part, image) for k, part in parts.items()})

    def write_back(self) -> None:
        """Carries over to the caller's tensors what the model wrote to its copies."""
        for whole in {id(split.whole): split.whole for split in self.splits}.values():
            own = self._entries[id(whole)]
            if list(map(version, own)) == self._versions[id(whole)]:
                continue
            if isinstance(whole, RaggedBatch):
                whole.copy_(pack_items(own, ragged_axes(whole), leads_with_images(whole)))
            else:
                whole.copy_(torch.cat(own))


def _holding(leaf: Any) -> Holding:
    if not isinstance(leaf, Split):
        return Holding(SHARED, traits_of(leaf))
    whole = leaf.whole
    if not isinstance(whole, Tensor) or isinstance(whole, Dim):
        raise Refusal(f"it takes a {type(whole).__name__} with an entry for each image")
    if not isinstance(whole, RaggedBatch):
        return Holding(ROWS, traits_of(whole))
    if not leads_with_images(whole) and whole._shape.batch_axis() is not None:
        raise Refusal("it takes a batch whose images are not dimension 0")
    kind = IMAGES if leads_with_images(whole) else TABLES
    return Holding(kind, traits_of(whole), ragged_axes(whole))
