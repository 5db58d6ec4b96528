"""What `view` and `reshape` make of a shape.

The sizes asked for are matched to atoms by position, from both ends inward, and never by value,
since N can equal any other size by chance. What is left in the middle is merged into one axis, or
becomes new sides.
"""

import math
from typing import Any, NamedTuple

from torch import SymInt

from torchragged._shape.shape import (
    BATCH,
    CHANNELS,
    SIDES,
    Shape,
    check_side_count,
    is_image_like,
    rule,
    spelled,
    unnamed,
)

# A pattern holds an int for an int, a string of atoms for a Dim that is known to be those, or:
ANY_DIM = "?"
INFERRED = "*"

_NEW = "+"  # The atom of a piece that is a new side.


class Piece(NamedTuple):
    """An atom, or part of one. `size` is None for a ragged side, and `axis` is where it stood."""

    atom: str
    size: Any
    axis: int


class Reshaping(NamedTuple):
    """The result as a view of the same memory."""

    shape: Shape
    channels: tuple[int, ...]
    # For each side: ("old", side, 0), ("fixed", length, 0) or ("asked", entry, holds the batch).
    sides: tuple[tuple[str, int, int], ...]
    checked: bool  # Whether the sizes asked for are right whatever the geometry.
    # If all items' rows end up along one axis of a plain tensor: the channels that precede them.
    plain_after: int | None


class Refusal(NamedTuple):
    reason: str


class Undecided(NamedTuple):
    """The -1 stands beside Dims. If it is a constant, it divides `limit`."""

    limit: int


class BatchInside:
    """N stands between ragged sides that are regrouped, so its place has to be found by lengths."""


class NeedsRows(NamedTuple):
    """These axes have to become consecutive sides first."""

    axes: tuple[int, ...]


def _pieces(shape: Shape, channels: tuple[int, ...], count: int) -> list[Piece]:
    pieces: list[Piece] = []
    for axis, atoms in enumerate(shape.axes):
        for atom in atoms:
            if atom in CHANNELS:
                size: Any = channels[CHANNELS.index(atom)]
                if pieces and pieces[-1].atom == ".":
                    pieces[-1] = Piece(".", pieces[-1].size * size, pieces[-1].axis)
                elif size != 1:
                    pieces.append(Piece(".", size, axis))
            else:
                size = count if atom == BATCH else shape.fixed[int(atom)] or None
                pieces.append(Piece(atom, size, axis))
    return pieces


def _take(
    wanted: Any, queue: list[Piece], backward: bool
) -> tuple[list[Piece], list[Piece]] | None:
    """The pieces at the head of the queue that make up one size, and the rest of the queue."""
    if isinstance(wanted, str):
        atoms = "".join([piece.atom for piece in queue[: len(wanted)]])
        matches = atoms == (wanted[::-1] if backward else wanted)
        return (queue[: len(wanted)], queue[len(wanted) :]) if matches else None
    taken = 0
    for piece in queue:
        lone_batch = piece.atom == BATCH and not taken and piece.size == 1
        if piece.size is None or piece.size == 0 or (wanted == 1 and not lone_batch):
            break
        if wanted % piece.size == 0:
            wanted, taken = wanted // piece.size, taken + 1
        elif piece.atom != BATCH and wanted != 0 and piece.size % wanted == 0:
            parts = [Piece(piece.atom, n, piece.axis) for n in (wanted, piece.size // wanted)]
            return [*queue[:taken], parts[0]], [parts[1], *queue[taken + 1 :]]
        else:
            return None
    return (queue[:taken], queue[taken:]) if wanted == 1 else None


def _peel(
    pattern: list[Any], queue: list[Piece], backward: bool
) -> tuple[list[list[Piece]], list[Piece]]:
    """Matches sizes at one end for as long as it can, leaving the last that is not an int."""
    axes: list[list[Piece]] = []
    for place, wanted in enumerate(pattern):
        last = isinstance(wanted, str) and _all_ints(pattern[place + 1 :])
        found = None if last else _take(wanted, queue, backward)
        if found is None:
            break
        axes.append(found[0][::-1] if backward else found[0])
        queue = found[1]
    return axes, queue


def _all_ints(pattern: list[Any]) -> bool:
    return not any(isinstance(size, str) for size in pattern)


def _has_dims(pattern: list[Any]) -> bool:
    return any(isinstance(size, str) and size != INFERRED for size in pattern)


def _atoms(pieces: list[Piece]) -> str:
    return "".join([piece.atom for piece in pieces])


def _undecided(asked: list[Any], middle: list[Piece]) -> Undecided:
    place = [isinstance(size, str) and size == INFERRED for size in asked].index(True)
    if _has_dims(asked[:place]) and _has_dims(asked[place + 1 :]):
        return Undecided(0)
    limit = 1
    for piece in middle[::-1] if _has_dims(asked[:place]) else middle:
        if piece.size is None:
            break
        limit = limit * piece.size
    return Undecided(limit)


def _is_run(pieces: list[Piece]) -> bool:
    """Whether these are sides that follow each other in memory."""
    atoms = _atoms(pieces)
    distinct = "".join([atom for k, atom in enumerate(atoms) if atom not in atoms[:k]])
    return distinct in SIDES


def _needs_rows(pieces: list[Piece], axes: list[list[Piece]], shape: Shape) -> NeedsRows:
    """A fused channel reaches up to the axis where the next piece starts."""
    later = [piece.axis for axis in axes for piece in axis if piece.axis > pieces[-1].axis]
    stop = min([shape.rank - 1, *later]) if pieces[-1].atom == "." else pieces[-1].axis
    return NeedsRows(tuple(range(pieces[0].axis, stop + 1)))


def _folds_into_plain(shape: Shape, middle: list[Piece], others: list[Piece], rank: int) -> bool:
    """Whether this lays all items end to end, rather than folding their windows into the batch."""
    atoms = _atoms(middle)
    if BATCH not in atoms or any(piece.atom in SIDES for piece in others):
        return False
    if any(atom in SIDES for atom in atoms[: atoms.index(BATCH)]):
        return False  # [L, N, C], whose dense order takes the items in turn.
    if rank > 2 and not is_image_like(shape):
        return False  # Windows, which go on to meet others of their kind.
    return rank == 1 or atoms != shape.axes[middle[0].axis] or (rank == 2 and shape.rank != 2)


@rule
def reshaping(shape: Shape, channels: tuple[int, ...], count: int, pattern: tuple[Any, ...]) -> Any:
    """A Reshaping, or what stands in its way: one of the other results above."""
    pieces = _pieces(shape, channels, count)
    left, middle = _peel(list(pattern), pieces, False)
    right, middle = _peel(list(pattern[len(left) :])[::-1], middle[::-1], True)
    right, middle = right[::-1], middle[::-1]
    asked = list(pattern[len(left) : len(pattern) - len(right)])
    # A lone item's N goes with what follows, as in [L, N * heads, d], but not in [L * N, C].
    as_rows = len(pattern) == 2 and isinstance(pattern[0], str) and pattern[0] in ANY_DIM + INFERRED
    if right and len(middle) > 1 and middle[-1].atom == BATCH and count == 1 and not as_rows:
        right, middle = [[middle[-1], *right[0]], *right[1:]], middle[:-1]
    lone = count == 1 and not left and not middle and shape.batch_axis() == 0
    if lone and asked == [INFERRED] and right and _atoms(right[0]) == BATCH:
        right, middle = [[], *right[1:]], right[0]  # In `view(-1, 1, h, w)`, the -1 is N.
    ragged = any(piece.size is None for piece in middle)
    if _all_ints(asked) and (ragged or asked or middle):
        return Refusal("an int cannot stand for a length that differs from image to image")
    plain_after, checked = None, not asked
    if len(asked) == 1 and (ragged or not _has_dims(asked)):
        checked = asked[0] in (INFERRED, _atoms(middle))
        others = [piece for axis in left + right for piece in axis]
        if ragged and _folds_into_plain(shape, middle, others, len(pattern)):
            batch = _atoms(middle).index(BATCH)
            last = max([k for k, piece in enumerate(middle) if piece.atom in SIDES])
            rows = middle[batch + 1 : last + 1]
            if not _is_run(rows):
                return _needs_rows(rows, [middle, *right], shape)
            before = [piece for axis in [*left, middle[:batch]] for piece in axis]
            plain_after = math.prod([piece.size for piece in before])
        new = [middle]
    else:
        if _has_dims(asked) and INFERRED in [size for size in asked if isinstance(size, str)]:
            return _undecided(asked, middle)
        if BATCH in _atoms(middle)[1:] and count != 1:
            return BatchInside()
        new = _new_sides(asked, middle, len(left), count)
        if isinstance(new, Refusal):
            return new
        rows = [piece for piece in middle if piece.atom != BATCH]
        if not _is_run(rows):
            return _needs_rows(rows, right, shape)
    return Reshaping(*_assembled([*left, *new, *right], middle, shape), checked, plain_after)


def _new_sides(asked: list[Any], middle: list[Piece], first: int, count: int) -> Any:
    """An axis for each size in the middle. A new side's `axis` is its place in the pattern."""
    atoms = _atoms(middle)
    axes = []
    for place, size in enumerate(asked):
        batch = [Piece(BATCH, count, 0)] if BATCH in atoms and place == 0 else []
        if isinstance(size, str):
            axes.append([*batch, Piece(_NEW, None, first + place)])
            continue
        if batch and size % count != 0:
            return Refusal("it would split the batch axis")
        size = size // count if batch else size
        if size == 0:
            return Refusal("it has no elements")
        axes.append(batch if size == 1 else [*batch, Piece(_NEW, size, first + place)])
    return axes


def _assembled(
    axes: list[list[Piece]], middle: list[Piece], shape: Shape
) -> tuple[Shape, tuple[int, ...], tuple[Any, ...]]:
    """The Shape, its channels' sizes and its sides' sources."""
    old = [piece.atom for piece in middle if piece.atom in SIDES]
    sides = []
    for place, axis in enumerate(axes):
        for index, piece in enumerate(axis):
            if piece.atom == _NEW or piece.atom in SIDES:
                # New sides take the place in memory of those that they replace.
                home = min([*old, SIDES[-1]]) if piece.atom == _NEW else piece.atom
                sides.append((home, place, index))
    sides = sorted(sides)
    sources, fixed, texts, channels = [], [], [], []
    for _, place, index in sides:
        piece = axes[place][index]
        fixed.append(0 if piece.size is None else piece.size)
        if piece.size is not None:
            sources.append(("fixed", piece.size, 0))
        elif piece.atom == _NEW:
            sources.append(("asked", piece.axis, int(index > 0)))
        else:
            sources.append(("old", int(piece.atom), 0))
    check_side_count(len(sides))
    spots = [(place, index) for _, place, index in sides]
    for place, axis in enumerate(axes):
        text = ""
        for index, piece in enumerate(axis or [Piece(".", 1, 0)]):
            if piece.atom == ".":
                channels.append(piece.size)
            text += SIDES[spots.index((place, index))] if (place, index) in spots else piece.atom
        texts.append(text)
    if not channels and "a" in "".join(shape.axes) and texts and texts[-1] == "01":
        texts[-1], channels = ".01", [1]  # A flattened grey image keeps its channel.
    return spelled(texts, fixed), tuple(channels), tuple(sources)


def channels_with_height(source: Shape, result: Shape) -> int | None:
    """The axis in which a view of images joins channels and H, if W follows it."""
    if not is_image_like(source) or result.fixed != (0, 0) or "1" not in result.axes[1:]:
        return None
    axis = result.axes.index("1") - 1
    return axis if unnamed(result.axes[axis]) == ".0" else None


def batch_entry(outer: tuple[int, ...], leading: list[int], count: int) -> int | None:
    """Which size takes the batch when a plain tensor of items end to end is viewed with Dims.

    `leading` are the sizes before the first Dim. In [C, all pixels], whose `outer` dimensions are
    those but the last, the batch follows these; otherwise it comes first.
    """
    for place in (len(outer), 0):
        follows = place < len(leading) and tuple(leading[:place]) == outer[:place]
        if follows and (leading[place] == -1 or leading[place] % count == 0):
            return place
    return None if leading else 0


def unfolded(before: int, sides: list[Any], after: int) -> tuple[Shape, list[Any]]:
    """The shape of such a view, and its sides' lengths. The first of `sides` shares N's axis."""
    axes, lengths = [], []
    for place, size in enumerate(sides):
        batch = BATCH if place == 0 else ""
        if place == 0 and isinstance(size, (int, SymInt)) and size == 1:
            axes.append(batch)
        else:
            axes.append(f"{batch}#")
            lengths.append(size)
    fixed: list[Any] = [size if isinstance(size, (int, SymInt)) else 0 for size in lengths]
    return spelled([*["."] * before, *axes, *["."] * after], fixed), lengths
