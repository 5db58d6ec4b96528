"""Whether dense code would share memory through a reshape, which decides where writes go."""

import functools

import torch
from torch import Tensor

from torchragged import _dynamo
from torchragged._shape.shape import Shape, tidy

_COPY = "copy"


def places_after_view(shape: Shape, sizes: Tensor, asked: Tensor) -> tuple[int, ...] | None:
    """The `places` of a dense view from `sizes` to `asked`, each with a row per image, or None if
    there is no such view. The largest image decides, and in traced code that of the first batch."""
    answer = _for_largest(shape.places, sizes, asked)
    return None if answer == _COPY else tuple([int(place) for place in answer.split()])


@_dynamo.constant_while_tracing
def _for_largest(places: tuple[int, ...], sizes: Tensor, asked: Tensor) -> str:
    largest = sizes.numpy().prod(1).argmax()
    return _viewed(places, tuple(sizes[largest].tolist()), tuple(asked[largest].tolist()))


@functools.lru_cache(4096)
def _viewed(places: tuple[int, ...], sizes: tuple[int, ...], asked: tuple[int, ...]) -> str:
    strides, stride = [0] * len(sizes), 1
    for place in range(max(places), -1, -1):
        if place in places:
            strides[places.index(place)] = stride
        stride *= max(sizes[places.index(place)], 1) if place in places else 2
    try:
        view = torch.empty_strided(sizes, strides, device="meta").view(asked)
    except RuntimeError:
        return _COPY
    result, place, reach = [0] * len(asked), 0, None
    for axis in sorted(range(len(asked)), key=lambda axis: -view.stride()[axis]):
        if view.size(axis) > 1:
            place += reach is not None and reach != view.stride(axis) * view.size(axis)
            reach = view.stride(axis)
        result[axis], place = place, place + 1
    return " ".join(map(str, tidy(result)))
