"""The ragged lengths in a batch's shape: one number per image."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat, _dynamo
from torchragged._callers import advice
from torchragged._shape.geometry import Geometry
from torchragged._shape.shape import BATCH, SIDES, Shape, channels_in, sides_in, static_size
from torchragged._shape.tables import check_equal
from torchragged._subclass import DIM_OVERRIDES, Subclass, become, plain


class Dim(Subclass):
    """An immutable number that differs from image to image.

    Arithmetic gives another Dim, and a comparison is true or false where all images agree. It is
    a tensor because torch's functions let an int subclass leak one value, and refuse other objects.
    """

    # The geometry and the atoms whose product this is, if it comes straight from a shape.
    _source: tuple[Geometry, str] | None
    # The channel sizes of the batch that it comes from, any of which might be mistaken for N.
    _channels: tuple[int, ...]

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


# Where torch wants a number, as in `torch.arange(h)`, it rejects a Dim without asking our override.
# All that it then takes from us is the name of the type, so the advice has to stand there.
Dim.__name__ = "Dim (a size for each image: use torchragged.adapt or torchragged.per_image)"


class Size(tuple[Any, ...]):
    """A batch's `shape`. A `torch.Size` holds only ints."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return Size(item) if isinstance(index, slice) else item

    def __eq__(self, other: object) -> bool:
        # A tuple compares its entries first, and images may disagree about those.
        return isinstance(other, tuple) and len(self) == len(other) and tuple.__eq__(self, other)

    __hash__ = tuple.__hash__

    def numel(self) -> Any:
        return math.prod(self)


def refuse_one_number(what: str) -> NoReturn:
    usual = (
        "Read them from .image_sizes, or run this code through torchragged.adapt(model) or "
        "torchragged.per_image(fn)"
    )
    raise NotImplementedError(
        f"{what} needs one number, but a RaggedBatch's H and W differ from image to image. "
        f"{advice(usual)}"
    )


def make_dim(
    values: Tensor, channels: tuple[int, ...] = (), source: tuple[Geometry, str] | None = None
) -> Dim:
    dim = become(values, Dim)
    dim._source, dim._channels = source, channels
    return dim


def lengths(geometry: Geometry, shape: Shape, packed: Sequence[int], axis: int) -> Tensor:
    """An axis's length in each item, as if the item were alone. `packed` is the values' shape."""
    atoms = shape.axes[axis]
    column = geometry.product(sides_in(atoms))
    return column * static_size(channels_in(atoms), shape, packed) if channels_in(atoms) else column


def size_of(geometry: Geometry, shape: Shape, packed: Sequence[int], axis: int) -> Any:
    """An entry of `x.shape`."""
    atoms = shape.axes[axis]
    if atoms == BATCH:
        return geometry.count
    if shape.is_channel(axis):
        return packed[shape.packed_axis(axis)]
    count = geometry.count if BATCH in atoms else 1
    if not shape.is_ragged(axis):
        return count * static_size(atoms, shape, packed)
    column = lengths(geometry, shape, packed, axis)
    source = None if channels_in(atoms) else (geometry, atoms)
    return make_dim(column * count if BATCH in atoms else column, tuple(packed[1:]), source)


def sizes_of(geometry: Geometry, shape: Shape, packed: Sequence[int]) -> tuple[Any, ...]:
    sizes = [size_of(geometry, shape, packed, axis) for axis in range(len(shape.axes))]
    # Dynamo looks for overrides in plain tuples only, to which `_dynamo` lends `numel`.
    return tuple(sizes) if is_dynamo_compiling() else Size(sizes)


def sides(geometry: Geometry) -> tuple[Dim, ...]:
    own = SIDES[: len(geometry.ones)]
    return tuple([make_dim(geometry.product(side), (), (geometry, side)) for side in own])


def show_sizes(sizes: Sequence[Any]) -> str:
    shown = ["Dim" if isinstance(size, Dim) else _dynamo.as_text(size) for size in sizes]
    return f"[{', '.join(shown)}]"


def has_dim(values: Sequence[Any]) -> bool:
    return Dim in [type(value) for value in values]


def is_inferred(size: Any) -> bool:
    return not isinstance(size, Dim) and size == -1


def atoms_of(size: Any, geometry: Geometry | None = None) -> str:
    """The atoms that a Dim is known to be, of this geometry if one is given; otherwise none."""
    source = size._source if isinstance(size, Dim) else None
    if source is None or (geometry is not None and source[0].sizes is not geometry.sizes):
        return ""
    return source[1]


def whole(value: Any, what: str) -> Any:
    """A Dim as a plain int64 [N] tensor; anything else as it is."""
    if not isinstance(value, Dim):
        return value
    values = plain(value)
    if values.is_floating_point():  # Rounding a tensor leaves it a float.
        check_equal(values, values.floor(), f"{what} needs whole numbers")
    return values.long()


def column_of(value: Any, count: int, what: str) -> Tensor:
    """An int or a Dim as an int64 [N] tensor."""
    if not isinstance(value, Dim):
        return torch.full((count,), value, dtype=torch.int64, device="cpu")
    column = whole(value, what)
    if column.shape[0] != count:
        raise RuntimeError(f"{what}: got sizes of {column.shape[0]} images for {count} images")
    return column


def table(values: Sequence[Any], count: int, what: str) -> Tensor:
    """Ints and Dims as the columns of an int64 [N, len(values)] tensor."""
    return torch.stack([column_of(value, count, what) for value in values], 1)


def count_of(sizes: Sequence[Any]) -> int:
    """How many images the Dims among these sizes are for."""
    dims = [size for size in sizes if isinstance(size, Dim)]
    return plain(dims[0]).shape[0]


def source_geometry(*sizes: Any) -> Geometry | None:
    """The geometry whose sides these are, if they come straight from one batch's shape."""
    source = sizes[0]._source if sizes and isinstance(sizes[0], Dim) else None
    if source is None or len(source[0].ones) != len(sizes):
        return None
    in_order = [atoms_of(size, source[0]) == side for size, side in zip(sizes, SIDES)]
    return source[0] if all(in_order) else None


def geometry_from(sizes: Sequence[Any], count: int, what: str, images: bool = False) -> Geometry:
    """Of `count` items whose sides are ints or Dims. `images` must have a pixel each."""
    known = source_geometry(*sizes)
    if known is not None and known.count == count:
        return known
    if images:
        return Geometry.of(table(sizes, count, what), what)
    return Geometry.of_sides(table(sizes, count, what), what, "".join(map(_known_one, sizes)))


def _known_one(size: Any) -> str:
    if not isinstance(size, Dim):
        return "1" if size == 1 else "-"
    atoms = atoms_of(size)
    ones = [size._source[0].ones[int(side)] for side in sides_in(atoms)] if size._source else "-"
    return "-" if "-" in ones else "1"
