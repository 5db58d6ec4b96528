"""The H and W in a batch's shape: one number per image."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchragged import _compat
from torchragged._geometry import Geometry, check_equal
from torchragged._subclass import DIM_OVERRIDES, Subclass, become, plain


class Dim(Subclass):
    """An immutable number that differs from image to image.

    Arithmetic gives another Dim, and a comparison is true or false where all images agree. It is
    a tensor because torch's functions let an int subclass leak one value, and refuse other objects.
    """

    # The geometry and axis that this is a side of, if it is one as it stands.
    _side: tuple[Geometry, int] | None

    _overrides = DIM_OVERRIDES
    _precedence = 0

    @staticmethod
    def _refuse(what: str) -> NoReturn:
        refuse_one_number(what)

    def __repr__(self) -> str:  # type: ignore[override]
        with _compat.as_packed():
            shown = ", ".join(str(value) for value in self[:8].tolist())
            return f"Dim({shown}{', ...' if len(self) > 8 else ''})"

    def __ceil__(self) -> Tensor:
        return self.ceil().long()

    def __floor__(self) -> Tensor:
        return self.floor().long()

    def __round__(self) -> Tensor:
        return self.round().long()

    def __divmod__(self, divisor: Any) -> tuple[Tensor, Tensor]:
        return self // divisor, self % divisor


def refuse_one_number(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} needs one number, but a RaggedBatch's H and W differ from image to image. "
        "Read them from .image_sizes, or run this code through torchragged.per_image(fn)"
    )


def make_dim(values: Tensor, side: tuple[Geometry, int] | None = None) -> Dim:
    dim = become(values, Dim)
    dim._side = side
    return dim


def sides(geometry: Geometry) -> tuple[Dim, Dim]:
    sizes = geometry.sizes
    return make_dim(sizes.select(1, 0), (geometry, 0)), make_dim(sizes.select(1, 1), (geometry, 1))


def has_dim(values: Sequence[Any]) -> bool:
    return Dim in [type(value) for value in values]


def whole(value: Any, what: str) -> Any:
    """A Dim as a plain int64 [N] tensor; anything else as it is."""
    if not isinstance(value, Dim):
        return value
    values = plain(value)
    if values.is_floating_point():  # Rounding a tensor leaves it a float.
        check_equal(values, values.floor(), f"{what} needs whole numbers")
    return values.long()


def table(values: Sequence[Any], count: int, what: str) -> Tensor:
    """Ints and Dims as the columns of an int64 [N, len(values)] tensor."""
    columns = []
    for value in values:
        column = whole(value, what)
        if not isinstance(value, Dim):
            column = torch.full((count,), column, dtype=torch.int64, device="cpu")
        elif column.shape[0] != count:
            raise RuntimeError(f"{what}: got sizes of {column.shape[0]} images for {count} images")
        columns.append(column)
    return torch.stack(columns, 1)


def source_geometry(height: Any, width: Any) -> Geometry | None:
    """The geometry whose H and W these are, if they come straight from one batch's shape."""
    if type(height) is not Dim or type(width) is not Dim:
        return None
    y, x = height._side, width._side
    if y is None or x is None or y[1] != 0 or x[1] != 1 or y[0].sizes is not x[0].sizes:
        return None
    return y[0]


def geometry_from(height: Any, width: Any, count: int, what: str) -> Geometry:
    """Of `count` images whose sides are ints or Dims."""
    known = source_geometry(height, width)
    if known is not None and known.count == count:
        return known
    return Geometry.of(table((height, width), count, what), what)
