"""Products as a label for each axis of each operand, in the manner of `einsum`."""

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchragged._shape.geometry import ANY
from torchragged._shape.shape import BATCH, Shape, rule, static_size

Labels = tuple[int, ...]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_ROWS, _INNER, _COLUMNS = range(3)


class Subscripts(NamedTuple):
    operands: tuple[Labels, ...]
    output: Labels
    exact: Labels = ()  # Along these, a length of 1 does not broadcast.


def _unnamed(count: int) -> Labels:
    """For the axes that broadcast from the right, as those of an ellipsis do."""
    return tuple([len(_LETTERS) + count - place for place in range(count)])


def _split(term: str) -> tuple[Labels, bool, Labels]:
    before, ellipsis, after = term.partition("...")
    if any(letter not in _LETTERS for letter in before + after):
        raise RuntimeError(f"einsum: {term!r} may hold only letters and one ellipsis")
    labels = [tuple([_LETTERS.index(letter) for letter in part]) for part in (before, after)]
    return labels[0], ellipsis != "", labels[1]


@rule
def of_einsum(equation: str, ranks: tuple[int, ...]) -> Subscripts:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(ranks):
        raise RuntimeError(f"einsum: {equation!r} names {len(terms)} operands, not {len(ranks)}")
    operands, widest = [], 0
    for term, rank in zip(terms, ranks):
        before, has_ellipsis, after = _split(term)
        spare = rank - len(before) - len(after)
        if spare < 0 or (spare > 0 and not has_ellipsis):
            raise RuntimeError(f"einsum: {term!r} does not fit an operand of {rank} dimensions")
        operands.append((*before, *_unnamed(spare), *after))
        widest = max(widest, spare)
    used = [label for labels in operands for label in labels if label < len(_LETTERS)]
    if not arrow:
        once = sorted([label for label in used if used.count(label) == 1])
        return Subscripts(tuple(operands), (*_unnamed(widest), *once))
    before, has_ellipsis, after = _split(wanted)
    if any(label not in used or (before + after).count(label) > 1 for label in before + after):
        raise RuntimeError(f"einsum: each letter of {wanted!r} must be an operand's, and come once")
    return Subscripts(tuple(operands), (*before, *_unnamed(widest * has_ellipsis), *after))


def as_equation(given: Sequence[Any]) -> tuple[Any, ...]:
    """From `einsum`'s other spelling, in which a list of numbers follows each operand."""
    lists = [*given[1::2], *given[len(given) // 2 * 2 :]]
    terms = ["".join(["..." if n is ... else _LETTERS[n] for n in labels]) for labels in lists]
    count = len(given) // 2
    return "->".join([",".join(terms[:count]), *terms[count:]]), *given[: 2 * count : 2]


@rule
def of_matmul(first: int, second: int, broadcasts: bool) -> Subscripts:
    """For operands of these ranks."""
    rows, columns = (_ROWS,) * (first > 1), (_COLUMNS,) * (second > 1)
    stack = _unnamed(max(first, second, 2) - 2)
    left = (*_unnamed(max(first - 2, 0)), *rows, _INNER)
    right = (*_unnamed(max(second - 2, 0)), _INNER, *columns)
    exact = (_INNER,) if broadcasts else (_INNER, *stack)
    return Subscripts((left, right), (*stack, *rows, *columns), exact)


@rule
def of_tensordot(first: int, second: int, own: Labels, other: Labels) -> Subscripts:
    """For operands of these ranks, with the axes `own` of the first against `other`."""
    right = [own[other.index(axis)] if axis in other else first + axis for axis in range(second)]
    output = [label for label in [*range(first), *right] if label not in own]
    return Subscripts((tuple(range(first)), tuple(right)), tuple(output))


class Axis(NamedTuple):
    place: int
    atoms: str
    parts: tuple[Any, ...]  # For each atom, its size if that is constant, and otherwise its name.
    static_size: int
    is_ragged: bool
    is_one: bool
    holds_batch: bool


@rule
def labelled_axes(
    shape: Shape, channels: tuple[int, ...], ones: str, labels: Labels
) -> dict[int, Axis]:
    """What products ask about each axis, again and again. `ones` is the geometry's."""
    axes = {}
    for place, (label, atoms) in enumerate(zip(labels, shape.axes)):
        sides, size = shape.ragged_sides(place), static_size(atoms, shape, (0, *channels))
        parts = [
            atom if atom in BATCH + sides else static_size(atom, shape, (0, *channels))
            for atom in atoms
        ]
        is_one = BATCH not in atoms and ANY not in [ones[int(side)] for side in sides] and size == 1
        axes[label] = Axis(place, atoms, tuple(parts), size, sides != "", is_one, BATCH in atoms)
    return axes


class Groups(NamedTuple):
    """The labels of a product of two operands, as the dimensions of `bmm`."""

    stack: Labels
    rows: Labels
    inner: Labels
    columns: Labels

    def left(self) -> tuple[Labels, ...]:
        return self.stack, self.rows, self.inner

    def right(self) -> tuple[Labels, ...]:
        return self.stack, self.inner, self.columns

    def result(self) -> Labels:
        return self.stack + self.rows + self.columns


@rule
def groups(left: Labels, right: Labels, output: Labels) -> Groups:
    """Each label must stand in at least two of the three."""
    return Groups(
        tuple([label for label in output if label in left and label in right]),
        tuple([label for label in output if label not in right]),
        tuple([label for label in left if label not in output]),
        tuple([label for label in output if label not in left]),
    )


def places(labels: Sequence[int], among: Sequence[int]) -> list[int]:
    return [among.index(label) for label in labels]
