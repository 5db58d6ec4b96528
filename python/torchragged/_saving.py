"""The fields of a saved batch. Files are not trusted, so loading checks them all.

Format 1 is the values, the sizes as a flat list, the number of channel axes before H, whether H and
W are flattened, and `requires_grad`. In a flattened one the values keep a dimension, of size 1 if
need be, for the channels that the pixel axis took in. It is written wherever it can say the shape.

Format 2 is the values, the sizes as a flat list, the number of items, the Shape's axes joined by
commas, its fixed lengths, and `requires_grad`.
"""

from typing import Any

import torch
from torch import Tensor

from torchragged._C import MAX_IMAGES, MAX_PIXELS, MAX_SIDE
from torchragged._packed import Packed
from torchragged._shape.geometry import Geometry
from torchragged._shape.shape import BATCH, CHANNELS, SIDES, Shape, channels_in, image_shape

_TYPES = {1: [Tensor, list, int, bool, bool], 2: [Tensor, list, int, str, list, bool]}


def fields(packed: Packed) -> tuple[Any, ...]:
    """The version and all fields but the last."""
    values, geometry, shape = packed.values.detach(), packed.geometry, packed.shape.contiguous()
    if values.untyped_storage().nbytes() > values.nbytes:
        values = values.clone()  # A slice would take its whole storage along.
    # As a list, the sizes stay on the host under any `map_location`.
    sizes = geometry.sizes.flatten().tolist()
    text = ",".join(shape.axes)
    if shape.fixed == (0, 0) and 1 <= min(sizes) <= max(sizes) <= MAX_SIDE:
        before = len(channels_in(text.partition("0")[0]))
        after = values.dim() - 1 - before
        if shape == image_shape(before, after):
            return 1, values, sizes, before, False
        if before and shape == image_shape(before, after, True):
            return 1, values, sizes, before - 1, True
        if shape == _flat_without_channels(before, after):
            return 1, values.unsqueeze(before + 1), sizes, before, True
    return 2, values, sizes, geometry.count, text, list(shape.fixed)


def _flat_without_channels(before: int, after: int) -> Shape:
    return Shape((BATCH, *CHANNELS[:before], "01", *CHANNELS[before : before + after]), (0, 0))


def _check(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"this saved RaggedBatch is corrupt: {problem}")


def restore(version: Any, saved: tuple[Any, ...]) -> tuple[Packed, bool]:
    """The parts, of which the number of rows is still to be checked, and `requires_grad`."""
    if type(version) is not int or version not in _TYPES:
        raise ValueError(
            f"this RaggedBatch was saved in format {version!r}, and this release of torchragged "
            f"reads formats up to {max(_TYPES)}: upgrade torchragged"
        )
    _check([type(field) for field in saved] == _TYPES[version], "its fields have the wrong types")
    values, sizes, *layout, requires_grad = saved
    fits = values.layout == torch.strided and 1 <= values.dim() <= len(CHANNELS) + 1
    _check(fits, "its axes do not fit its values")
    read = _format_1 if version == 1 else _format_2
    return read(values.detach(), sizes, *layout), requires_grad


def _format_1(values: Tensor, sizes: list[Any], before: int, flat: bool) -> Packed:
    _check(0 <= before < values.dim() - flat, "its axes do not fit its values")
    pairs = len(sizes) % 2 == 0 and all(type(side) is int for side in sizes)
    _check(pairs, "its sizes are not pairs of integers")
    geometry = Geometry.parse(list(zip(sizes[::2], sizes[1::2])))
    after = values.dim() - 1 - before - flat
    if flat and values.shape[before + 1] == 1:
        return Packed(values.squeeze(before + 1), geometry, _flat_without_channels(before, after))
    return Packed(values, geometry, image_shape(before + flat, after, flat))


def _format_2(values: Tensor, sizes: list[Any], count: int, text: str, fixed: list[Any]) -> Packed:
    numbers = all(type(number) is int and 0 <= number <= MAX_PIXELS for number in sizes + fixed)
    whole = 1 <= count <= MAX_IMAGES and len(sizes) == count * len(fixed)
    _check(numbers and whole, "its sizes are not a row of lengths for each item")
    axes, atoms = tuple(text.split(",")) if text else (), text.replace(",", "")
    channels = CHANNELS[: values.dim() - 1]
    expected = sorted(SIDES[: len(fixed)] + channels + BATCH * (BATCH in atoms))
    fits = sorted(atoms) == expected and channels_in(atoms) == channels and len(fixed) <= len(SIDES)
    _check(fits and all(axes), "its axes do not fit its values")
    table = torch.tensor(sizes, dtype=torch.int64, device="cpu").view(count, len(fixed))
    constant = [bool((table[:, side] == n).all()) for side, n in enumerate(fixed) if n]
    _check(all(constant), "a length that it gives as constant is not")
    return Packed(values, Geometry.of_sides(table, "RaggedBatch"), Shape(axes, tuple(fixed)))
