"""The explicit way to run code that a RaggedBatch does not support."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, pack_images
from torchragged._nests import map_leaves


def per_image(fn: Callable[..., Any], *, ragged: bool | None = None) -> Callable[..., Any]:
    """Returns a function, or for a module a module, that runs `fn` on each image in turn.

    Each RaggedBatch among the arguments, also inside tuples, lists and dicts, reaches `fn` as a
    plain batch of one; other arguments are passed as they are. Each tensor that `fn` returns is
    joined over the images: as a RaggedBatch whose last two dimensions are H and W if it has three
    dimensions or more, and otherwise as a plain tensor. `ragged` overrides that choice.
    Differentiable.
    """
    if isinstance(fn, torch.nn.Module):
        return _PerImage(fn, ragged)
    return lambda *args, **kwargs: _run(fn, ragged, args, kwargs)


class _PerImage(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, ragged: bool | None) -> None:
        super().__init__()
        self.module = module
        self.ragged = ragged

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self.module, self.ragged, args, kwargs)


@_dynamo.never_a_frame
def _run(fn: Callable[..., Any], ragged: bool | None, args: Any, kwargs: Any) -> Any:
    _dynamo.break_graph("per_image")
    images: dict[int, Sequence[Tensor]] = {}

    def unbind(value: Any) -> None:
        if isinstance(value, RaggedBatch):
            images[id(value)] = value._items()

    map_leaves(unbind, (args, kwargs))
    counts = {len(parts) for parts in images.values()}
    if not counts:
        return fn(*args, **kwargs)
    if len(counts) > 1:
        raise ValueError(f"per_image: the batches differ in length: {sorted(counts)}")

    def run_one(index: int) -> Any:
        def pick(value: Any) -> Any:
            if not isinstance(value, RaggedBatch):
                return value
            # A copy, so that `fn` may view it in any shape and write to it.
            return images[id(value)][index].clone(memory_format=torch.contiguous_format)

        own_args, own_kwargs = map_leaves(pick, (args, kwargs))
        return fn(*own_args, **own_kwargs)

    results = [run_one(index) for index in range(counts.pop())]
    return map_leaves(lambda *parts: _join(parts, ragged), *results)


def _join(parts: Sequence[Any], ragged: bool | None) -> Any:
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
    if not (first.dim() >= 3 if ragged is None else ragged):
        return torch.cat(list(parts))
    if first.dim() < 3:
        raise ValueError(f"per_image: a ragged result needs H and W, but got {list(first.shape)}")
    return pack_images([part[0] for part in parts])
