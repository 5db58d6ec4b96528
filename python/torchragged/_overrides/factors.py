"""The operands of a product, brought to where a label means the same atom in each of them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged._matching import adopting_batch
from torchragged._overrides.arguments import refuse, within_items
from torchragged._overrides.views import dropping
from torchragged._packed import (
    Packed,
    arranged,
    as_constant,
    diagonal_of_channels,
    diagonal_of_sides,
    from_plain,
    loosened,
    merged,
    permute,
)
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import KEEP, MERGE
from torchragged._shape.shape import BATCH, Shape
from torchragged._shape.subscripts import Labels, Subscripts
from torchragged._shape.tables import require

_ATOMS = 100  # Atom k of the axis with label n gets the label n * _ATOMS + k.


class Factor(NamedTuple):
    packed: Packed
    labels: Labels  # One for each axis.
    shared: bool = False  # A plain tensor that serves every item, held as a single row.

    def axis(self, label: int) -> int:
        return self.labels.index(label)

    def atoms(self, label: int) -> str:
        return self.packed.shape.axes[self.axis(label)]

    def is_one(self, label: int) -> bool:
        return self.packed.is_one(self.axis(label))

    def is_ragged(self, label: int) -> bool:
        return self.packed.shape.is_ragged(self.axis(label))

    def static_size(self, label: int) -> int:
        return self.packed.static_size(self.axis(label))

    def with_packed(self, packed: Packed) -> "Factor":
        return Factor(packed, self.labels, self.shared)

    def describe(self) -> str:
        return self.packed.describe()


def _holders(factors: Sequence[Factor], label: int) -> list[Factor]:
    return [factor for factor in factors if label in factor.labels]


def _labels(factors: Sequence[Factor]) -> list[int]:
    every = [label for factor in factors for label in factor.labels]
    return [label for place, label in enumerate(every) if label not in every[:place]]


def _batch_labels(factors: Sequence[Factor]) -> list[int]:
    return [
        label
        for label in _labels(factors)
        if any(BATCH in factor.atoms(label) for factor in _holders(factors, label))
    ]


def _mismatch(first: Factor, second: Factor, label: int, what: str) -> str:
    return (
        f"{what}: dimension {first.axis(label)} of {first.describe()} does not match dimension "
        f"{second.axis(label)} of {second.describe()}"
    )


def _check_lengths(first: Factor, second: Factor, label: int, what: str) -> None:
    if first.is_ragged(label) or second.is_ragged(label):
        own, other = [factor.packed.lengths(factor.axis(label)) for factor in (first, second)]
        detail = ": for {image} they are {} and {} long"
        require(own == other, lambda: _mismatch(first, second, label, what) + detail, own, other)
    elif first.static_size(label) != second.static_size(label):
        raise RuntimeError(_mismatch(first, second, label, what))


def _diagonal(packed: Packed, first: int, second: int, what: str) -> Packed:
    """Without the axis `second`."""
    packed = within_items(within_items(packed, first, what), second, what)
    marks = [tuple([int(k == axis) for k in range(packed.shape.rank)]) for axis in (first, second)]
    _check_lengths(Factor(packed, marks[0]), Factor(packed, marks[1]), 1, what)
    if packed.shape.is_ragged(first) or packed.shape.is_ragged(second):
        return diagonal_of_sides(packed, first, second)
    return diagonal_of_channels(packed, first, second)


def without_repeats(factor: Factor, what: str) -> Factor:
    for axis, label in enumerate(factor.labels):
        if label in factor.labels[:axis]:
            packed = _diagonal(factor.packed, factor.axis(label), axis, what)
            labels = factor.labels[:axis] + factor.labels[axis + 1 :]
            return without_repeats(Factor(packed, labels, factor.shared), what)
    return factor


def _places_batch_alike(factors: list[Factor], output: Labels) -> bool:
    """Whether a batch of one can go on as any batch would."""
    labels = _batch_labels(factors)
    if len(labels) != 1 or labels[0] not in output:
        return not labels
    label, holders = labels[0], _holders(factors, labels[0])
    like = next(factor for factor in holders if BATCH in factor.atoms(label))
    return all(
        shapes.outline(factor.atoms(label)) == shapes.outline(like.atoms(label))
        and factor.static_size(label) == like.static_size(label)
        if BATCH in factor.atoms(label)
        else factor.is_one(label) and like.static_size(label) == 1 and not like.is_ragged(label)
        for factor in holders
    )


def _with_own_parts(factor: Factor, like: Factor, label: int, what: str) -> Factor:
    """An operand without a batch axis that is as long as `like`'s: each item takes its part."""
    own, other = [
        permute(f.packed, [f.axis(label), *[k for k, n in enumerate(f.labels) if n != label]])
        for f in (factor, like)
    ]
    labels = (label, *[n for n in factor.labels if n != label])
    if factor.shared and like.is_ragged(label) and not is_dynamo_compiling():
        windows, rows = merged(other), own.values.squeeze(0)
        if shapes.holds_windows(windows.shape) and len(rows) == windows.geometry.pixels:
            shape = shapes.spelled(
                [windows.shape.axes[0], *"." * (rows.dim() - 1)], windows.shape.fixed
            )
            return Factor(Packed(rows, windows.geometry, shape), labels)
    if factor.is_ragged(label) or like.is_ragged(label):
        raise RuntimeError(f"{_mismatch(like, factor, label, what)}, as only one holds the images")
    if factor.shared:
        return Factor(from_plain(own.values.squeeze(0), other, True, what), labels)
    return Factor(adopting_batch(own, other, 0, what), labels)


def _with_one_batch_label(factors: list[Factor], subscripts: Subscripts, what: str) -> list[Factor]:
    labels = _batch_labels(factors)
    if not labels:
        return factors
    label = labels[0]
    like = next(factor for factor in _holders(factors, label) if BATCH in factor.atoms(label))
    if len(labels) > 1:
        refuse(f"{what} that pairs each image with the others", like.packed)
    return [
        factor
        if label not in factor.labels
        or BATCH in factor.atoms(label)
        or (
            factor.is_one(label)
            and (label not in subscripts.exact or like.packed.geometry.count == 1)
        )
        else _with_own_parts(factor, like, label, what)
        for factor in factors
    ]


def _broadcasts(factor: Factor, label: int, factors: list[Factor], subscripts: Subscripts) -> bool:
    """Whether the product can do without this axis of the factor."""
    if len(factors) == 1 or not factor.is_one(label):
        return False
    holders = _holders(factors, label)
    if label in subscripts.exact:
        return any(BATCH in other.atoms(label) for other in holders)
    if not all(other.is_one(label) for other in holders):
        return True
    ragged = any(other.is_ragged(label) for other in holders)
    return not factor.is_ragged(label) and (ragged or label not in subscripts.output)


def _without_ones(factor: Factor, factors: list[Factor], subscripts: Subscripts) -> Factor:
    ones = [label for label in factor.labels if _broadcasts(factor, label, factors, subscripts)]
    if not ones:
        return factor
    packed = dropping(factor.packed, tuple([factor.axis(label) for label in ones]))
    return Factor(packed, tuple([n for n in factor.labels if n not in ones]), factor.shared)


def _are_held_alike(first: Factor, second: Factor, label: int) -> bool:
    """Whether the axes are known to be equal, atom by atom."""
    atoms, others = first.atoms(label), second.atoms(label)
    if shapes.unnamed(atoms) != shapes.unnamed(others):
        return False
    if shapes.sides_in(atoms) and first.packed.geometry.sizes is not second.packed.geometry.sizes:
        return False
    own, other = first.packed, second.packed
    return all(
        shapes.static_size(a, own.shape, own.values.shape)
        == shapes.static_size(b, other.shape, other.values.shape)
        for a, b in zip(atoms, others)
    ) and first.is_ragged(label) == second.is_ragged(label)


def _with_lengths_checked(factor: Factor, factors: list[Factor], what: str) -> Factor:
    """A ragged axis that meets a constant one becomes constant."""
    for label in factor.labels:
        holders = _holders(factors, label)
        like = [*[other for other in holders if not other.is_ragged(label)], *holders][0]
        if len(holders) == 1 or _are_held_alike(like, factor, label):
            continue
        _check_lengths(like, factor, label, what)
        if factor.is_ragged(label) and not like.is_ragged(label) and BATCH not in like.atoms(label):
            packed = as_constant(factor.packed, factor.axis(label), like.static_size(label))
            factor = factor.with_packed(packed)
    return factor


def _with_common_atoms(factor: Factor, factors: list[Factor]) -> Factor:
    """An axis keeps its atoms where that saves work, and all operands have the same."""
    requests = ""
    for label in factor.labels:
        holders, atoms = _holders(factors, label), factor.atoms(label)
        alike = all(_are_held_alike(holders[0], other, label) for other in holders[1:])
        requests += KEEP if len(atoms) == 1 or (alike and factor.is_ragged(label)) else MERGE
    return factor.with_packed(arranged(factor.packed, requests)) if MERGE in requests else factor


def _atom_labels(label: int, atoms: str) -> list[int | None]:
    return [None if atom == BATCH else label * _ATOMS + k for k, atom in enumerate(atoms)]


def _by_atoms(factor: Factor) -> Factor:
    """With an axis for each atom but N."""
    packed = factor.packed
    labels = [n for label in factor.labels for n in _atom_labels(label, factor.atoms(label))]
    shape = Shape(tuple("".join(packed.shape.axes).replace(BATCH, "")), packed.shape.fixed)
    kept = tuple([label for label in labels if label is not None])
    return Factor(Packed(packed.values, packed.geometry, shape), kept, factor.shared)


class Aligned(NamedTuple):
    factors: list[Factor]  # Each axis is one atom, and none is the batch.
    output: list[list[int | None]]  # The atoms' labels for each axis of the result; None is N.
    sums_batch: bool


def aligned(operands: Sequence[Packed | Tensor], subscripts: Subscripts, what: str) -> Aligned:
    batches = [operand for operand in operands if isinstance(operand, Packed)]
    geometry = batches[0].geometry
    for packed in batches:
        geometry.check_count(packed.geometry, what)
    factors = [
        Factor(x, labels)
        if isinstance(x, Packed)
        else Factor(
            Packed(x.unsqueeze(0), geometry.first(0), shapes.spelled(["."] * x.dim(), ())),
            labels,
            True,
        )
        for x, labels in zip(operands, subscripts.operands)
    ]
    factors = [without_repeats(factor, what) for factor in factors]
    if geometry.count == 1 and not _places_batch_alike(factors, subscripts.output):
        factors = [factor.with_packed(loosened(factor.packed)) for factor in factors]
    factors = _with_one_batch_label(factors, subscripts, what)
    factors = [_without_ones(factor, factors, subscripts) for factor in factors]
    factors = [_with_lengths_checked(factor, factors, what) for factor in factors]
    factors = [_with_common_atoms(factor, factors) for factor in factors]
    batch = _batch_labels(factors)
    for label in batch:
        like, *others = _holders(factors, label)
        for other in others:
            outlines = [shapes.outline(factor.atoms(label)) for factor in (like, other)]
            if outlines[0] != outlines[1] or like.static_size(label) != other.static_size(label):
                problem = _mismatch(like, other, label, what)
                raise RuntimeError(f"{problem}, as they hold the images in different orders")
    output = [_atom_labels(n, _holders(factors, n)[0].atoms(n)) for n in subscripts.output]
    sums_batch = any(label not in subscripts.output for label in batch)
    return Aligned([_by_atoms(factor) for factor in factors], output, sums_batch)
