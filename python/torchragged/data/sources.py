"""The types that pixels come in. Their libraries are optional, and never imported from here."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _is_from(value: Any, module: str, name: str) -> bool:
    """Without its module loaded, no value can be of the class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_pil(value: Any) -> bool:
    return _is_from(value, "PIL.Image", "Image")


def is_tv(value: Any, name: str) -> bool:
    return _is_from(value, "torchvision.tv_tensors", name)


def is_meta_tensor(value: Any) -> bool:
    return _is_from(value, "monai.data", "MetaTensor")


def stack_meta_tensors(values: Sequence[Tensor]) -> Tensor:
    """As MONAI does. `default_collate` would give all of them the metadata of the first."""
    return sys.modules["monai.data"].list_data_collate(list(values))


def is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def from_array(array: np.ndarray) -> Tensor:
    """Shares the array's memory where a tensor can describe it, and copies it otherwise."""
    if array.flags.behaved:  # Aligned and writeable.
        try:
            return torch.from_numpy(array)
        except ValueError:  # Negative strides, or a foreign byte order.
            pass
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def from_pil(image: Any) -> Tensor:
    """`[H, W, C]`, or `[H, W]` for a single band, with the values as they are stored."""
    array = np.asarray(image)
    # Pillow stores True as 255, which is not a valid bool.
    return from_array(array.view(np.uint8) != 0 if array.dtype == bool else array)


def without_palette(image: Any) -> Any:
    if image.mode not in ("P", "PA"):
        return image
    colours = image.convert("RGBA")  # Straight to RGB, Pillow warns of any transparency.
    return colours if image.mode == "PA" else colours.convert("RGB")


def as_tensors(values: Sequence[Any]) -> list[Tensor]:
    """Values of one kind, with their axes as they are."""
    if isinstance(values[0], Tensor):
        return list(values)
    return list(map(from_pil if is_pil(values[0]) else from_array, values))
