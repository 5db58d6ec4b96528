"""The explicit way to run code that a RaggedBatch does not support."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch
from torchragged._items import (
    Axes,
    checked_ragged_option,
    chosen_axes,
    differing_axes,
    join_items,
    sides_of,
)
from torchragged._nests import map_leaves
from torchragged._splitting import Call, Name, Names, Parameters, Split, named_split

Ragged = bool | Axes | None


def per_image(
    fn: Callable[..., Any], *, ragged: bool | int | Sequence[int] | None = None, split: Names = ()
) -> Callable[..., Any]:
    """Returns a function, or for a module a module, that runs `fn` on each image in turn.

    For an `[N, C, H, W]` batch, `fn` is called N times with `[1, C, H, W]`.

    Each RaggedBatch among the arguments, also inside tuples, lists and dicts, reaches `fn` as a
    plain batch of one, and so do the arguments that `split` names, by name or position. Others are
    passed as they are. Each tensor that `fn` returns is joined over the images: as a RaggedBatch
    whose last two dimensions are H and W if it has three dimensions or more, and otherwise as a
    plain tensor. Of volumes the last three are ragged, and of signals the last. `ragged` overrides
    that choice with True, False or the ragged dimensions. Differentiable.
    """
    axes = checked_ragged_option(ragged)
    names = frozenset() if split == () else Parameters(fn).checked(split, "split")
    if isinstance(fn, torch.nn.Module):
        return _PerImage(fn, axes, names)
    return lambda *args, **kwargs: _run(fn, axes, names, (args, kwargs))


class _PerImage(torch.nn.Module):
    split: frozenset[Name] = frozenset()  # Pickles of release 0.1.0 have none.

    def __init__(self, module: torch.nn.Module, ragged: Ragged, split: frozenset[Name]) -> None:
        super().__init__()
        self.module = module
        self.ragged = ragged
        self.split = split

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self.module, self.ragged, self.split, (args, kwargs))


@_dynamo.never_a_frame
def _run(fn: Callable[..., Any], ragged: Ragged, split: frozenset[Name], call: Call) -> Any:
    _dynamo.break_graph("per_image")
    counts, sides = set(), []

    def mark(value: Any) -> Any:
        if not isinstance(value, RaggedBatch):
            return value
        counts.add(value._geometry.count)
        sides.append(sides_of(value))
        return Split(value)

    marked = map_leaves(mark, call)
    if not counts:
        return fn(*call[0], **call[1])
    if len(counts) > 1:
        raise ValueError(f"per_image: the batches differ in length: {sorted(counts)}")
    count = counts.pop()

    def mark_named(name: Name, value: Any) -> Any:
        return named_split(value, name, count, "per_image") if name in split else value

    if split:
        marked = map_leaves(mark, Parameters(fn).mapped(mark_named, call))

    def run_one(index: int) -> Any:
        args, kwargs = map_leaves(lambda x: x.entry(index) if isinstance(x, Split) else x, marked)
        return fn(*args, **kwargs)

    results = [run_one(index) for index in range(count)]
    return map_leaves(lambda *parts: _join(parts, ragged, sides[0]), *results)


def _join(parts: Sequence[Any], ragged: Ragged, sides: int) -> Any:
    first = parts[0]
    if not isinstance(first, Tensor):
        return None if first is None else list(parts)
    if first.dim() == 0:
        return torch.stack(list(parts))
    for index, part in enumerate(parts):
        if part.shape[0] != 1:
            raise ValueError(
                f"per_image: the result for image {index} is {list(part.shape)}, "
                "but it must keep the leading batch dimension of 1"
            )
    axes = chosen_axes(ragged, first, sides, "per_image")
    if ragged is None and sides == 1 and not set(differing_axes(parts)) <= set(axes):
        axes = differing_axes(parts)  # Models of sequences also give [1, L] and [1, L, C].
    return join_items(parts, axes, "per_image")
