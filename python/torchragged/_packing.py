"""From a user's signals, images or volumes to one packed buffer."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchragged import _compat
from torchragged._ops.pack import pack_into
from torchragged._packed import Packed, as_matrix, region
from torchragged._shape.geometry import Geometry
from torchragged._shape.shape import SIDE_NAMES, spatial_shape
from torchragged._subclass import Subclass

NOUNS = {1: "signal", 2: "image", 3: "volume"}
_TRAITS = operator.attrgetter("dtype", "is_cpu", "requires_grad", "ndim")


def spelling(sides: int, before: str = "", after: str = "") -> str:
    """As in "[N, C, H, W]", for messages."""
    return f"[{', '.join([*before, *SIDE_NAMES[sides], *after])}]"


def _on_host(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def listed(items: Sequence[Tensor] | Tensor) -> list[Tensor]:
    """A nested tensor of the strided layout cannot be iterated."""
    return list(items.unbind() if isinstance(items, Tensor) and items.is_nested else items)


def pack_checked(
    items: list[Any],
    sides: int = 2,
    channels_last: bool = False,
    allocate: Callable[..., Tensor] = _on_host,
) -> Packed:
    """Packs a user's items, with or without channels. Differentiable. `allocate(shape, dtype)`
    gives the buffer for CPU ones."""
    if not torch.compiler.is_compiling() and not _compat.in_forward_ad():
        with _compat.as_packed():
            packed = _copy_in(items, sides, channels_last, allocate)
        if packed is not None:
            return packed
    _check_items(items, sides, channels_last)
    with _compat.as_packed():  # Subclasses such as torchvision's have overrides of their own.
        if channels_last and items[0].dim() > sides:
            items = [item.movedim(-1, 0) for item in items]
        sizes = [list(item.shape[-sides:]) for item in items]
        geometry = Geometry.of(torch.tensor(sizes, dtype=torch.int64, device="cpu"))
        rows = [item.flatten(-sides).movedim(-1, 0) for item in items]
        shape = spatial_shape(items[0].dim() - sides, sides)
        return Packed(torch.cat(rows).contiguous(), geometry, shape)


def _check_items(items: Sequence[Any], sides: int, channels_last: bool) -> None:
    """Raises unless these are tensors that differ only in their sides."""
    noun = NOUNS[sides]
    if not items:
        raise ValueError(f"a RaggedBatch needs at least one {noun}, but the list is empty")
    first, channels = items[0], slice(sides, None) if channels_last else slice(-sides)
    for index, item in enumerate(items):
        name = f"{noun} {index}"
        if isinstance(item, Subclass) or not isinstance(item, Tensor):
            raise TypeError(f"{name} is a {type(item).__name__}, not a plain tensor")
        if item.dim() not in (sides, sides + 1):
            raise ValueError(
                f"{name} is {list(item.shape)}, not {spelling(sides, 'C')} or {spelling(sides)}"
            )
        if item.shape[channels] != first.shape[channels]:
            both = "channels" if item.dim() == first.dim() else "channels and dimensions"
            raise ValueError(
                f"{name} is {list(item.shape)} but {noun} 0 is {list(first.shape)}: "
                f"convert all {noun}s to the same number of {both}"
            )
        if item.dtype != first.dtype:
            raise ValueError(f"{name} has dtype {item.dtype} but {noun} 0 has {first.dtype}")
        if item.device != first.device:
            raise ValueError(f"{name} is on device {item.device} but {noun} 0 is on {first.device}")


def _copy_in(
    items: list[Any], sides: int, channels_last: bool, allocate: Callable[..., Tensor]
) -> Packed | None:
    """Packs alike CPU items that need no gradient, with one copy each; otherwise None."""
    types = set(map(type, items))
    if not types or not all(issubclass(t, Tensor) and not issubclass(t, Subclass) for t in types):
        return None
    (dtype, is_cpu, needs_grad, rank), *others = set(map(_TRAITS, items))
    if others or not is_cpu or (needs_grad and torch.is_grad_enabled()):
        return None
    if rank not in (sides, sides + 1):
        return None
    axes = list(zip(*[item.shape for item in items]))
    channels = set(axes.pop(-1 if channels_last else 0)) if rank > sides else None
    if channels is not None and (len(channels) > 1 or 0 in channels):
        return None
    geometry = Geometry.of(torch.from_numpy(np.array(axes, dtype=np.int64).T))
    values, sizes = allocate((geometry.pixels, *(channels or ())), dtype), geometry.sizes
    if sides == 1:  # The kernel takes a signal as an image of height 1.
        sizes = torch.nn.functional.pad(sizes, (1, 0), value=1)
        items = [item.unsqueeze(0 if channels_last else -2) for item in items]
    with _compat.below_autograd():
        pack_into(as_matrix(values), items, sizes, channels_last)
    return Packed(values, geometry, spatial_shape(rank - sides, sides))


def unpadded(padded: Any, image_sizes: Any) -> Packed:
    """Each item from the start of its place in a dense batch. Differentiable."""
    geometry = Geometry.parse(image_sizes)
    sides = len(geometry.ones)
    is_plain = isinstance(padded, Tensor) and not isinstance(padded, Subclass)
    if not is_plain or padded.dim() - sides not in (1, 2):
        raise ValueError(
            f"padded must be a plain {spelling(sides, 'NC')} or {spelling(sides, 'N')} tensor, "
            f"as image_sizes is [N, {sides}]"
        )
    noun, room = NOUNS[sides], tuple(padded.shape[-sides:])
    if geometry.count != padded.shape[0]:
        raise ValueError(f"got {geometry.count} sizes for {padded.shape[0]} padded {noun}s")
    too_large = (geometry.sizes > torch.tensor(room, device="cpu")).any(1)
    if too_large.any():
        index = int(too_large.int().argmax())
        own, most = ("x".join(map(str, size)) for size in (geometry.sizes[index].tolist(), room))
        raise ValueError(f"{noun} {index} is {own}, larger than the padded {most}")
    with _compat.as_packed():
        rows = (padded.movedim(1, -1) if padded.dim() == sides + 2 else padded).flatten(0, sides)
        shape = spatial_shape(rows.dim() - 1, sides)
        canvas = Packed(rows, geometry.uniform("from_padded", *room), shape)
        return region(canvas, torch.zeros_like(geometry.sizes), geometry, (1,) * sides).unlinked()
