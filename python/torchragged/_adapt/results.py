"""Joining the images' results, with types that stay the same from batch to batch."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchragged._adapt import trees
from torchragged._adapt.arguments import Inputs
from torchragged._adapt.outputs import Form, Outputs
from torchragged._batch import RaggedBatch
from torchragged._items import (
    Axes,
    chosen_axes,
    differing_axes,
    join_items,
    leads_with_images,
    ragged_axes,
)
from torchragged._subclass import Subclass

Path = tuple[Hashable, ...]


class _Choice(NamedTuple):
    axes: Axes
    is_guess: bool


class Joiner:
    def __init__(self, ragged: bool | Axes | None) -> None:
        self.ragged = ragged
        self.choices: dict[tuple[Path, int], _Choice] = {}
        self.listed: set[Path] = set()  # Where tensors have been seen that are no batch of one.

    def of_images(self, results: Sequence[Any], inputs: Inputs, path: Path = ()) -> Any:
        first = results[0]
        branches = [trees.branches(result) for result in results]
        if branches[0] is None:
            return self._of_leaves(results, inputs, path)
        kinds = {(type(result), tuple(own or ())) for result, own in zip(results, branches)}
        if len(kinds) > 1:
            return list(results)
        if isinstance(first, list) and len(first) == 1:
            entries = [result[0] for result in results]
            if not isinstance(entries[0], Tensor) or not self._are_batches(entries, (*path, 0)):
                return entries  # As a detector's list, with an entry for each image.
        columns = {key: [own[key] for own in branches] for key in branches[0]}  # type: ignore[index]
        joined = {k: self.of_images(own, inputs, (*path, k)) for k, own in columns.items()}
        return trees.with_branches(first, joined)

    def of_batch(self, outputs: Outputs, form: Form, inputs: Inputs) -> Any:
        """The same from a packed result, which is taken apart only if it has other types."""
        kept = []
        for (path, leaf), share in zip(_with_paths(outputs.result, ()), form):
            if path is None:
                break
            if isinstance(leaf, RaggedBatch):
                fits, axes = leads_with_images(leaf), ragged_axes(leaf)
            elif type(leaf) is Tensor:
                fits, axes = share.axis == 0 and len(leaf) == outputs.arguments.calls.count, ()
            else:
                kept.append(leaf is None)
                continue
            fits = fits and path not in self.listed
            kept.append(fits and self._axes(path, leaf, axes, inputs) == axes)
        if len(kept) == len(form) and all(kept):
            return outputs.result
        return self.of_images(outputs.each(form), inputs)

    def _are_batches(self, column: Sequence[Any], path: Path) -> bool:
        if not all(isinstance(x, Tensor) and x.shape[:1] == (1,) for x in column):
            self.listed.add(path)
        return path not in self.listed and len({x.dim() for x in column}) == 1

    def _of_leaves(self, column: Sequence[Any], inputs: Inputs, path: Path) -> Any:
        first = column[0]
        if any(isinstance(leaf, Subclass) for leaf in column):
            raise RuntimeError("adapt: the result for one image holds a RaggedBatch or its sizes")
        if not all(isinstance(leaf, Tensor) for leaf in column):
            is_number = isinstance(first, (int, float))
            agree = all(trees.same(first, leaf) for leaf in column)
            return first if agree and not is_number else list(column)
        if all(leaf.dim() == 0 for leaf in column):
            values = torch.stack(list(column))
            return (values if values.is_floating_point() else values * 1.0).mean()
        if not self._are_batches(column, path):
            return list(column)
        axes = differing_axes(column)
        if first.dim() == 4 and axes in [(2,), (3,)]:  # Images, of which one side happens to agree.
            axes = (2, 3)
        last_three = tuple(range(first.dim() - 3, first.dim()))
        if inputs.sides == 3 and first.dim() in (4, 5) and axes and set(axes) < set(last_three):
            axes = last_three if first.dim() == 5 or 1 in axes else axes
        return join_items(column, self._axes(path, first, axes, inputs), "adapt")

    def _axes(self, path: Path, like: Tensor, seen: Axes, inputs: Inputs) -> Axes:
        if self.ragged is not None:
            return chosen_axes(self.ragged, like, inputs.sides, "adapt")
        choice = self.choices.get((path, like.dim()))
        if choice is None and inputs.sizes_agree and (not seen or like.dim() < 3):
            choice = _Choice(chosen_axes(None, like, inputs.sides, "adapt"), True)
        elif choice is None or (seen and choice.is_guess):
            choice = _Choice(seen, False)
        if not set(seen) <= set(choice.axes) and not (choice.is_guess and inputs.sizes_agree):
            choice = _Choice(tuple(sorted({*choice.axes, *seen})), False)
        self.choices[path, like.dim()] = choice
        return choice.axes


def _with_paths(tree: Any, path: Path) -> list[tuple[Path | None, Any]]:
    """No path for the leaves in a list that stands for one image."""
    parts = trees.branches(tree)
    if parts is None:
        return [(path, tree)]
    if isinstance(tree, list) and len(tree) == 1 and not isinstance(tree[0], Tensor):
        return [(None, leaf) for leaf in trees.leaves(tree)]
    return [pair for key, part in parts.items() for pair in _with_paths(part, (*path, key))]
