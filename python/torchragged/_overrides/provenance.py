"""Whether dimension 0 of a plain tensor runs over the images, which its size alone cannot tell.

A Dim acts on such a tensor row by row. With three images of three channels, `x.sum((0, 2, 3))` has
the right size for that and the wrong meaning. So reductions note what they return.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _dynamo
from torchragged._packed import Packed
from torchragged._shape.dim import Dim
from torchragged._shape.shape import BATCH, Shape
from torchragged._shape.tables import fake_check, host_op, passed
from torchragged._subclass import plain

_ADVICE = (
    "For the number of real pixels in the batch, use x.offsets()[-1]; for each image's own, "
    "x.image_sizes.prod(1)"
)


def _noted(tensor: Tensor, source: Packed, has_rows: bool) -> Tensor:
    # The note would be saved with the tensor, so it is left off where it cannot matter.
    if is_dynamo_compiling() or _matters(tensor.shape, source, has_rows):
        tensor.torchragged_rows = has_rows  # type: ignore[attr-defined]
    return tensor


def _matters(sizes: Sequence[int], source: Packed, has_rows: bool) -> bool:
    count = source.geometry.count
    return count > 1 and sizes[:1] == (count,) and (not has_rows or count in source.channels())


def per_image_rows(tensor: Tensor, source: Packed, result: Shape) -> Tensor:
    return _noted(tensor, source, result.axes[0] == BATCH)


def spanning_batch(tensor: Tensor, source: Packed) -> Tensor:
    return _noted(tensor, source, False)


@host_op("(Tensor dim, SymInt[] channels, SymInt[] rows, bool? has_rows) -> Tensor", fake_check)
def _check_rows(dim: Tensor, channels: Sequence[int], rows: Sequence[int], has_rows: Any) -> Tensor:
    count = len(dim)
    if count > 1 and has_rows is False:
        raise RuntimeError(
            f"H and W are one number for each image, but this plain tensor of shape {list(rows)} "
            f"spans the batch, and has no row for each image. {_ADVICE}"
        )
    if count > 1 and has_rows is None and 0 < rows.count(count) <= channels.count(count):
        warnings.warn(
            f"torchragged: H or W is applied to a plain tensor of shape {list(rows)} as one number "
            f"for each image, but with {count} images of {count} channels its dimension 0 may be "
            f"the channels. {_ADVICE}",
            stacklevel=2,
        )
    return passed()


def check_rows(dim: Dim, rows: Tensor) -> None:
    """Raises where a plain tensor is known not to have a row per image, and warns if it may not."""
    has_rows = getattr(rows, "torchragged_rows", None)
    if not has_rows:
        _dynamo.keep_in_graph(
            _check_rows(plain(dim), list(dim._channels), list(rows.shape), has_rows)
        )
