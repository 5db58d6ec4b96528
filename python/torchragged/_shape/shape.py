"""How a batch's logical axes stand to its packed tensor."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch.compiler import is_dynamo_compiling

from torchragged._dynamo import as_text
from torchragged._subclass import unsupported

BATCH = "N"
SIDES = "0123456789"
CHANNELS = "abcdefghijklmnopqrstuvwxyz"
SIDE_NAMES = {1: ["L"], 2: ["H", "W"], 3: ["D", "H", "W"]}

Rule = TypeVar("Rule", bound=Callable[..., Any])


def rule(function: Rule) -> Rule:
    """A pure function of shapes: remembered in eager mode, and inlined where sizes are symbols."""
    remembered = functools.lru_cache(4096)(function)

    def call(*args: Any) -> Any:
        return function(*args) if is_dynamo_compiling() else remembered(*args)

    return call  # type: ignore[return-value]


def rule_of_settings(function: Rule) -> Rule:
    """The same for a layer's settings as users give them. Only constant ones are remembered."""
    known: dict[tuple[Any, ...], Any] = {}

    def call(*args: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args)
        try:
            return known[args]
        except (KeyError, TypeError):  # The latter for a list.
            pass
        result = function(*args)
        if _is_constant(args):
            if len(known) >= 4096:
                known.clear()
            known[args] = result
        return result

    return call  # type: ignore[return-value]


def _is_constant(setting: Any) -> bool:
    if isinstance(setting, tuple):
        return all(map(_is_constant, setting))
    return setting is None or type(setting) in (int, bool, str)


def sides_in(atoms: str) -> str:
    return "".join([atom for atom in atoms if atom in SIDES])


def channels_in(atoms: str) -> str:
    return "".join([atom for atom in atoms if atom in CHANNELS])


def packed_axis(channel: str) -> int:
    return 1 + CHANNELS.index(channel)


class Shape(NamedTuple):
    """For item i, a batch stands for a dense batch of N items like item i.

    The packed tensor is [rows, *channels]. Its rows run over the items, and within an item over the
    sides, whose lengths a Geometry holds. Each logical axis is a string of atoms, outermost first:
    "N" is the batch, "0" to "9" are the sides in memory order, and "a" to "z" are the packed
    tensor's other dimensions, which appear in that order. So images are ("N", "a", "0", "1"), and
    tokens ("N", "01", "a"). Without an "N", each item is a whole tensor, such as a position table.
    """

    axes: tuple[str, ...]
    # For each side, its length if that is a constant, as a window's is; otherwise 0.
    fixed: tuple[int, ...]
    # Each axis's place in the memory of the dense tensor that this stands for, with a place skipped
    # where a slice left a gap; empty if contiguous. It only decides which results share memory.
    places: tuple[int, ...] = ()

    @property
    def rank(self) -> int:
        return len(self.axes)

    def axis(self, dim: int, extra: int = 0) -> int:
        """A dimension, which may count from the end, of this shape with `extra` more axes."""
        rank = len(self.axes) + extra
        if not -rank <= dim < rank:
            raise IndexError(f"dimension {dim} is out of range for a batch of {rank} dimensions")
        return dim % rank

    def axes_at(self, dims: Any) -> tuple[int, ...]:
        axes = [self.axis(dim) for dim in (dims if isinstance(dims, (tuple, list)) else [dims])]
        if len(set(axes)) != len(axes):
            raise RuntimeError(f"a dimension appears twice in {dims}")
        return tuple(axes)

    def batch_axis(self) -> int | None:
        for axis, atoms in enumerate(self.axes):
            if BATCH in atoms:
                return axis
        return None

    def ragged_sides(self, axis: int) -> str:
        return "".join([side for side in sides_in(self.axes[axis]) if not self.fixed[int(side)]])

    def is_ragged(self, axis: int) -> bool:
        return self.ragged_sides(axis) != ""

    def is_channel(self, axis: int) -> bool:
        """Whether the axis is one dimension of the packed tensor."""
        return len(self.axes[axis]) == 1 and self.axes[axis] in CHANNELS

    def is_side(self, axis: int) -> bool:
        return len(self.axes[axis]) == 1 and self.axes[axis] in SIDES

    def packed_axis(self, axis: int) -> int:
        return packed_axis(self.axes[axis])

    def packed_axes(self, axes: Sequence[int]) -> list[int]:
        """The dimensions of the packed tensor that lie within these axes."""
        return [packed_axis(atom) for axis in axes for atom in channels_in(self.axes[axis])]

    def side(self, axis: int) -> int:
        return int(self.axes[axis])

    def is_merged(self) -> bool:
        """Whether any axis is made of several atoms."""
        return len("".join(self.axes)) > len(self.axes)

    def is_plain(self) -> bool:
        """Whether nothing in it differs from item to item, so that a dense tensor can say it."""
        return 0 not in self.fixed and self.batch_axis() is not None

    def fresh(self) -> "Shape":
        """Of a new tensor that is laid out like this one."""
        return _without_gaps(self) if self.places else self

    def contiguous(self) -> "Shape":
        return Shape(self.axes, self.fixed) if self.places else self


IMAGES = Shape(("N", "a", "0", "1"), (0, 0))
VOLUMES = Shape(("N", "a", "0", "1", "2"), (0, 0, 0))
TABLES = Shape(("a", "b", "0", "1"), (0, 0))  # A [1, C, H, W] for each item.


def named_in_order(axes: Sequence[str]) -> tuple[tuple[str, ...], str]:
    """These axes with their channels renamed to stand in order, and the channels' former names."""
    former = channels_in("".join(axes))
    renamed = [
        "".join([CHANNELS[former.index(atom)] if atom in former else atom for atom in atoms])
        for atoms in axes
    ]
    return tuple(renamed), former


def check_side_count(count: int) -> None:
    if count > len(SIDES):
        unsupported(f"a shape with more than {len(SIDES)} sides")


def spelled(axes: Sequence[str], fixed: Sequence[int], places: Sequence[int] = ()) -> Shape:
    """From axes in which "." stands for the next channel and "#" for the next side."""
    check_side_count(len(fixed))
    text, channels, sides = "", 0, 0
    for atom in ",".join(axes):
        if atom == "." and channels == len(CHANNELS):
            unsupported(f"a shape with more than {len(CHANNELS)} dimensions")
        text += CHANNELS[channels] if atom == "." else SIDES[sides] if atom == "#" else atom
        channels, sides = channels + (atom == "."), sides + (atom == "#")
    return Shape(tuple(text.split(",")) if axes else (), tuple(fixed), tidy(places))


def unnamed(atoms: str) -> str:
    """An axis as `spelled` takes it, with its sides as they are."""
    return "".join(["." if atom in CHANNELS else atom for atom in atoms])


def outline(atoms: str) -> str:
    """The same with its sides unnamed too."""
    return "".join(["#" if atom in SIDES else atom for atom in unnamed(atoms)])


def renumbered(shape: Shape, order: Sequence[int]) -> Shape:
    """With its sides in another order in memory."""
    names = {SIDES[side]: SIDES[place] for place, side in enumerate(order)}
    axes = ["".join([names.get(atom, atom) for atom in atoms]) for atoms in shape.axes]
    return Shape(tuple(axes), tuple([shape.fixed[side] for side in order]), shape.places)


def holds_windows(shape: Shape) -> bool:
    """Whether the rows are dimension 0, so that the packed tensor is the dense one."""
    rest = all(shape.is_channel(axis) for axis in range(1, shape.rank))
    return rest and 0 in shape.fixed and shape.axes[0] == BATCH + SIDES[: len(shape.fixed)]


@rule
def is_ragged_only_in_front(shape: Shape) -> bool:
    """Whether dimension 0 is ragged and has any batch axis in it, so that the rest is dense."""
    rest = [shape.is_ragged(axis) or BATCH in shape.axes[axis] for axis in range(1, shape.rank)]
    return shape.rank > 1 and shape.is_ragged(0) and not any(rest)


@rule
def image_shape(before: int, after: int = 0, flat: bool = False) -> Shape:
    """[N, ..., H, W, ...] with so many channel axes on either side. A `flat` one has one axis for
    the last of those before, H and W."""
    pixels = [".##"] if flat else ["#", "#"]
    return spelled([BATCH, *["."] * (before - flat), *pixels, *["."] * after], (0, 0))


@rule
def spatial_shape(channels: int, sides: int) -> Shape:
    """N, so many channel axes, and an axis for each side: of signals, images or volumes."""
    return spelled([BATCH, *["."] * channels, *["#"] * sides], (0,) * sides)


@rule
def is_image_like(shape: Shape) -> bool:
    """N first, and H and W side by side and in order. These share memory as channels-last do."""
    text = ",".join(shape.axes)
    together = "0,1" in text or "01" in text
    mixed = [atoms for atoms in shape.axes if sides_in(atoms) and atoms not in ("0", "1")]
    flat = all(atoms.endswith("01") for atoms in mixed)
    return shape.fixed == (0, 0) and text.startswith("N,") and together and flat


@rule
def ends_in_sides(shape: Shape, count: int) -> bool:
    """Whether nothing before the last `count` axes is ragged, and N is not among those."""
    outer = [shape.is_ragged(axis) for axis in range(shape.rank - count)]
    return shape.rank >= count and not any(outer) and BATCH not in "".join(shape.axes[-count:])


def ends_in_a_plane(shape: Shape) -> bool:
    return ends_in_sides(shape, 2)


def holds_images(shape: Shape) -> bool:
    """Whether it is [N, C, H, W], however H and W are held."""
    return shape.rank == 4 and shape.axes[0] == BATCH and ends_in_a_plane(shape)


def spatial_sides(shape: Shape) -> int:
    """1, 2 or 3 if it is [N, C, L], [N, C, H, W] or [N, C, D, H, W]; otherwise 0."""
    sides = shape.rank - 2
    fits = sides in SIDE_NAMES and shape.axes[0] == BATCH and ends_in_sides(shape, sides)
    return sides if fits else 0


def hides_channels(shape: Shape) -> bool:
    """Whether a channel is flattened into a ragged axis."""
    return any(sides_in(atoms) != "" != channels_in(atoms) for atoms in shape.axes)


def places_of(shape: Shape) -> list[int]:
    return list(shape.places or range(shape.rank))


def is_dense_in_order(shape: Shape, channels: tuple[int, ...]) -> bool:
    """Whether the dense tensor that this stands for is contiguous. Axes of size 1 do not count."""
    places = places_of(shape)
    short = [
        places[axis]
        for axis in range(shape.rank)
        if shape.is_channel(axis) and channels[shape.packed_axis(axis) - 1] == 1
    ]
    long = [place - len([p for p in short if p < place]) for place in places if place not in short]
    return tidy(long) == ()


def tidy(places: Sequence[int]) -> tuple[int, ...]:
    """Places from 0 up, with gaps of one; empty if they are simply in order."""
    ordered, renumbered = sorted(places), [0]
    for previous, place in itertools.pairwise(ordered):
        renumbered.append(renumbered[-1] + min(place - previous, 2))
    result = [renumbered[ordered.index(place)] for place in places]
    return () if result == list(range(len(result))) else tuple(result)


@rule
def _without_gaps(shape: Shape) -> Shape:
    ordered = sorted(shape.places)
    return Shape(shape.axes, shape.fixed, tidy([ordered.index(place) for place in shape.places]))


@rule
def permuted(shape: Shape, order: tuple[int, ...]) -> tuple[Shape, tuple[int, ...]]:
    """With its axes in this order, and the same permutation of the packed tensor."""
    if len(order) != shape.rank:
        raise RuntimeError(f"permute: expected {shape.rank} dimensions, got {len(order)}")
    axes, former = named_in_order([shape.axes[axis] for axis in order])
    places = places_of(shape)
    result = Shape(axes, shape.fixed, tidy([places[axis] for axis in order]))
    return result, (0, *[packed_axis(atom) for atom in former])


@rule
def inserting(shape: Shape, axis: int) -> tuple[Shape, int]:
    """With a new channel axis here, and that axis's place in the packed tensor."""
    axes, places = [unnamed(atoms) for atoms in shape.axes], places_of(shape)
    place = places[axis] if axis < shape.rank else max([-1, *places]) + 1
    places = [other + (other >= place) for other in places]
    result = spelled(
        [*axes[:axis], ".", *axes[axis:]], shape.fixed, [*places[:axis], place, *places[axis:]]
    )
    return result, result.packed_axis(axis)


@rule
def appending(shape: Shape, count: int) -> Shape:
    """Of a new tensor with so many more channel axes at the end."""
    return spelled([*[unnamed(atoms) for atoms in shape.axes], *["."] * count], shape.fixed)


@rule
def last_side_as_channel(shape: Shape, axis: int) -> tuple[Shape, int]:
    """With the last side, which is this axis, as a channel, and its place in the packed tensor."""
    result = respelled(Shape(shape.axes, shape.fixed[:-1]), axis, ".")
    return result, result.packed_axis(axis)


@rule
def without(shape: Shape, axes: tuple[int, ...], gaps: bool) -> Shape:
    """After axes that hold only channels are dropped. An index leaves `gaps` in their places."""
    places, kept = places_of(shape), [axis for axis in range(shape.rank) if axis not in axes]
    freed = [] if gaps else [places[axis] for axis in axes]
    closed = [places[axis] - len([p for p in freed if p < places[axis]]) for axis in kept]
    return spelled([unnamed(shape.axes[axis]) for axis in kept], shape.fixed, closed)


@rule
def sliced(shape: Shape, axis: int, stepped: bool, spans: bool = False) -> Shape:
    """A sliced axis no longer joins the one outside it, unless its steps still span it. With a step
    it does not join the one inside it."""
    places = places_of(shape)
    own = places[axis]
    moved = [place + (place >= own and not spans) + (stepped and place > own) for place in places]
    return Shape(shape.axes, shape.fixed, tidy(moved))


@rule
def respelled(shape: Shape, axis: int, atoms: str) -> Shape:
    """With other atoms in one axis, given as `spelled` takes them."""
    axes = [atoms if other == axis else unnamed(own) for other, own in enumerate(shape.axes)]
    return spelled(axes, shape.fixed, shape.places)


def with_fixed(shape: Shape, side: int, length: int) -> Shape:
    fixed = [length if other == side else own for other, own in enumerate(shape.fixed)]
    return Shape(shape.axes, tuple(fixed), shape.places)


def _folded(shape: Shape, axis: int) -> Shape:
    axes = ["01" if atoms in ("0", "1") else unnamed(atoms) for atoms in shape.axes]
    return spelled(axes[:axis] + axes[axis + 1 :], shape.fixed)


@rule
def reduced(shape: Shape, axes: tuple[int, ...], keepdim: bool) -> tuple[Shape, tuple[int, ...]]:
    """After a reduction over axes whose sides are the last in memory. Also each channel's former
    dimension in the packed tensor, or 0 for a new one of size 1."""
    kept = [axis for axis in range(shape.rank) if keepdim or axis not in axes]
    texts = ["." if axis in axes else unnamed(shape.axes[axis]) for axis in kept]
    former = [[0] if axis in axes else shape.packed_axes([axis]) for axis in kept]
    result = spelled(texts, shape.fixed[: len(sides_in("".join(texts)))])
    return result, tuple([dimension for dimensions in former for dimension in dimensions])


def sides_outside(shape: Shape, axes: tuple[int, ...]) -> int:
    return len(sides_in("".join([own for axis, own in enumerate(shape.axes) if axis not in axes])))


def has_sides_outside(shape: Shape, axes: tuple[int, ...]) -> bool:
    """Ragged ones."""
    return any(shape.is_ragged(axis) for axis in range(shape.rank) if axis not in axes)


@rule
def sides_around(shape: Shape, axis: int) -> tuple[str, str, str] | None:
    """The sides before an axis in memory, its own and those after it, if it is a run of sides."""
    before, own, after = SIDES[: len(shape.fixed)].partition(shape.axes[axis])
    return (before, own, after) if own else None


def is_one_of_two_sides(shape: Shape, axes: tuple[int, ...]) -> bool:
    """Whether just one of an image's H and W is among these axes."""
    sides = [atoms for atoms in shape.axes if sides_in(atoms)]
    return sides == ["0", "1"] and shape.fixed == (0, 0) and sides_outside(shape, axes) == 1


@rule
def with_reduced_side(
    shape: Shape, axes: tuple[int, ...], keepdim: bool
) -> tuple[Shape, tuple[int, ...], int]:
    """As `reduced` gives, but keeping H or W as a side, and which of them that is. Without
    `keepdim` it shares the other's axis."""
    axis = next(axis for axis in axes if shape.is_side(axis))
    result, former = reduced(shape, tuple([other for other in axes if other != axis]), keepdim)
    side = shape.axes[axis]
    return result if keepdim else _folded(result, result.axes.index(side)), former, int(side)


@rule
def sides_as_channels(shape: Shape) -> tuple[Shape, tuple[int, ...]]:
    """With every side a channel, and the permutation of [N, *sides, *channels] that gives it."""
    order = atom_order(shape)[0]
    axes = ["".join([atom if atom == BATCH else "." for atom in atoms]) for atoms in shape.axes]
    return spelled(axes, ()), (0, *[1 + place for place in order])


@rule
def atom_order(shape: Shape) -> tuple[tuple[int, ...], tuple[tuple[int, int], ...]]:
    """The place in memory of each atom but N, in logical order, and each axis's span of those."""
    memory = SIDES[: len(shape.fixed)] + CHANNELS
    order: list[int] = []
    spans = []
    for atoms in shape.axes:
        own = [memory.index(atom) for atom in atoms if atom != BATCH]
        spans.append((len(order), len(order) + len(own)))
        order += own
    return tuple(order), tuple(spans)


def side_axes(shape: Shape) -> list[int]:
    """The axis of each side, in a shape with one atom for each axis."""
    return [shape.axes.index(side) for side in SIDES[: len(shape.fixed)]]


def channel_axes(shape: Shape) -> list[int]:
    return [axis for axis in range(shape.rank) if shape.is_channel(axis)]


@rule
def order_of_points(shape: Shape, indexed: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """From [N if not indexed, `rank` dimensions of points, other channels] to torch's order, in
    which the points take the place of the indexed axes if those adjoin, or else come first."""
    others = [axis for axis in range(shape.rank) if axis not in indexed]
    channels = [axis for axis in others if shape.is_channel(axis)]
    first = len(others) - len(channels)
    order = [first + rank + channels.index(axis) if axis in channels else 0 for axis in others]
    place = min(indexed) if max(indexed) - min(indexed) < len(indexed) else 0
    return (*order[:place], *range(first, first + rank), *order[place:])


@rule
def unfolding(shape: Shape, axis: int, gapless: bool) -> tuple[Shape, int, tuple[int, ...]]:
    """With a channel for the elements of windows along an axis, its place in the packed tensor,
    and the permutation that moves it last."""
    result, place = inserting(shape, axis + 1)
    order = [other for other in range(result.rank) if other != axis + 1]
    return result if gapless else sliced(result, axis + 1, False), place, (*order, axis + 1)


def channels_before_batch(shape: Shape) -> int:
    atoms = "".join(shape.axes)
    return len(channels_in(atoms.partition(BATCH)[0])) if BATCH in atoms else 0


def static_size(atoms: str, shape: Shape, channels: Sequence[int]) -> int:
    """The product of the atoms that are the same in every item, given the packed tensor's shape."""
    size = 1
    for atom in atoms:
        if atom in CHANNELS:
            size = size * channels[packed_axis(atom)]
        elif atom in SIDES:
            size = size * max(shape.fixed[int(atom)], 1)
    return size


def describe(shape: Shape, channels: Sequence[int], count: int) -> str:
    """As in "[3, 4, H, W]", given the packed tensor's shape."""
    ragged = [side for side in SIDES[: len(shape.fixed)] if not shape.fixed[int(side)]]
    in_order = [atom for atom in "".join(shape.axes) if atom in ragged]
    names = SIDE_NAMES.get(len(ragged), [f"L{k}" for k in range(len(ragged))])
    parts = []
    for axis, atoms in enumerate(shape.axes):
        size = static_size(atoms, shape, channels) * (count if BATCH in atoms else 1)
        sides = [names[in_order.index(side)] for side in shape.ragged_sides(axis)]
        number = as_text(size, "N" if atoms == BATCH else "?")
        parts.append("*".join(sides if sides and number == "1" else [number, *sides]))
    return f"[{', '.join(parts)}]"
