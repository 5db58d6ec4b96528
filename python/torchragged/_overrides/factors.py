"""The operands of a product, brought to where a label means the same atom in each of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
    with_dense_windows,
)
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import KEEP, MERGE
from torchragged._shape.geometry import Geometry
from torchragged._shape.shape import BATCH, Shape
from torchragged._shape.subscripts import Axis, Labels, Subscripts, labelled_axes
from torchragged._shape.tables import require

_ATOMS = 100  # Atom k of the axis with label n gets the label n * _ATOMS + k.


class Factor:
    """`labels` has one for each axis. A `shared` factor is a plain tensor, held as a single row."""

    def __init__(self, packed: Packed, labels: Labels, shared: bool = False) -> None:
        self.packed, self.labels, self.shared = packed, labels, shared
        self.axes = labelled_axes(packed.shape, packed.channels(), packed.geometry.ones, labels)

    def with_packed(self, packed: Packed) -> "Factor":
        return self if packed is self.packed else Factor(packed, self.labels, self.shared)


def _holders(factors: Sequence[Factor], label: int) -> list[Factor]:
    return [factor for factor in factors if label in factor.labels]


def _batch_labels(factors: Sequence[Factor]) -> list[int]:
    every = [n for factor in factors for n in factor.labels if factor.axes[n].holds_batch]
    return [label for place, label in enumerate(every) if label not in every[:place]]


def _mismatch(first: Factor, second: Factor, label: int, what: str) -> str:
    own, other = [
        f"dimension {f.axes[label].place} of {f.packed.describe()}" for f in (first, second)
    ]
    return f"{what}: {own} does not match {other}"


def _check_lengths(first: Factor, second: Factor, label: int, what: str) -> None:
    if first.axes[label].is_ragged or second.axes[label].is_ragged:
        own, other = [factor.packed.lengths(factor.axes[label].place) for factor in (first, second)]
        detail = ": for {image} they are {} and {} long"
        require(own == other, lambda: _mismatch(first, second, label, what) + detail, own, other)
    elif first.axes[label].static_size != second.axes[label].static_size:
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
            packed = _diagonal(factor.packed, factor.labels.index(label), axis, what)
            labels = factor.labels[:axis] + factor.labels[axis + 1 :]
            return without_repeats(Factor(packed, labels, factor.shared), what)
    return factor


def _batch_holder(factors: list[Factor], label: int) -> Factor:
    return next(factor for factor in _holders(factors, label) if factor.axes[label].holds_batch)


def _outline(axis: Axis) -> list[Any]:
    return [shapes.outline(part) if isinstance(part, str) else part for part in axis.parts]


def _places_batch_alike(factors: list[Factor], output: Labels) -> bool:
    """Whether a batch of one can go on as any batch would."""
    labels = _batch_labels(factors)
    if len(labels) != 1 or labels[0] not in output:
        return not labels
    like = _batch_holder(factors, labels[0]).axes[labels[0]]
    axes = [factor.axes[labels[0]] for factor in _holders(factors, labels[0])]
    return all(
        _outline(axis) == _outline(like) and like.atoms.startswith(BATCH)
        if axis.holds_batch
        else axis.is_one and like.atoms == BATCH
        for axis in axes
    )


def _check_batch_order(like: Factor, other: Factor, label: int, what: str) -> None:
    """Equal lengths are not enough: as much must stand before N in both."""

    def problem() -> str:
        return f"{_mismatch(like, other, label, what)}, as they hold the images in different orders"

    if _outline(like.axes[label]) != _outline(other.axes[label]):
        raise RuntimeError(problem())
    ahead = [shapes.sides_in(f.axes[label].atoms.partition(BATCH)[0]) for f in (like, other)]
    if ahead[0]:
        lengths = [f.packed.geometry.product(sides) for f, sides in zip((like, other), ahead)]
        require(lengths[0] == lengths[1], problem)


def _with_own_parts(factor: Factor, like: Factor, label: int, what: str) -> Factor:
    """An operand without a batch axis that is as long as `like`'s: each item takes its part."""
    own, other = [
        permute(f.packed, [f.axes[label].place, *[k for k, n in enumerate(f.labels) if n != label]])
        for f in (factor, like)
    ]
    labels = (label, *[n for n in factor.labels if n != label])
    if factor.shared and like.axes[label].is_ragged and not is_dynamo_compiling():
        windows, rows = merged(other), own.values.squeeze(0)
        if shapes.holds_windows(windows.shape) and len(rows) == windows.geometry.pixels:
            return Factor(with_dense_windows(windows, rows), labels)
    if factor.axes[label].is_ragged or like.axes[label].is_ragged:
        raise RuntimeError(f"{_mismatch(like, factor, label, what)}, as only one holds the images")
    if factor.shared:
        return Factor(from_plain(own.values.squeeze(0), other, True, what), labels)
    return Factor(adopting_batch(own, other, 0, what), labels)


def _with_one_batch_label(factors: list[Factor], subscripts: Subscripts, what: str) -> list[Factor]:
    labels = _batch_labels(factors)
    if not labels:
        return factors
    label, like = labels[0], _batch_holder(factors, labels[0])
    if len(labels) > 1:
        refuse(f"{what} that pairs each image with the others", like.packed)
    stretches, results = label not in subscripts.exact or like.packed.geometry.count == 1, []
    for factor in factors:
        axis = factor.axes.get(label)
        fits = axis is None or axis.holds_batch or (axis.is_one and stretches)
        results.append(factor if fits else _with_own_parts(factor, like, label, what))
    return results


def _broadcasts(factor: Factor, label: int, factors: list[Factor], subscripts: Subscripts) -> bool:
    """Whether the product can do without this axis of the factor."""
    if len(factors) == 1 or not factor.axes[label].is_one:
        return False
    holders = _holders(factors, label)
    if label in subscripts.exact:
        return any(other.axes[label].holds_batch for other in holders)
    if not all(other.axes[label].is_one for other in holders):
        return True
    ragged = any(other.axes[label].is_ragged for other in holders)
    return not factor.axes[label].is_ragged and (ragged or label not in subscripts.output)


def _without_ones(factor: Factor, factors: list[Factor], subscripts: Subscripts) -> Factor:
    ones = [label for label in factor.labels if _broadcasts(factor, label, factors, subscripts)]
    if not ones:
        return factor
    packed = dropping(factor.packed, tuple([factor.axes[label].place for label in ones]))
    return Factor(packed, tuple([n for n in factor.labels if n not in ones]), factor.shared)


def _are_held_alike(first: Factor, second: Factor, label: int) -> bool:
    """Whether the axes are known to be equal, atom by atom."""
    if first is second:
        return True
    own, other = first.axes[label], second.axes[label]
    same_sides = first.packed.geometry.sizes is second.packed.geometry.sizes
    return own.parts == other.parts and (same_sides or not own.is_ragged)


def _with_lengths_checked(factor: Factor, factors: list[Factor], what: str) -> Factor:
    """A ragged axis that meets a constant one becomes constant."""
    for label in factor.labels:
        holders = _holders(factors, label)
        like = [*[other for other in holders if not other.axes[label].is_ragged], *holders][0]
        if _are_held_alike(like, factor, label):
            continue
        _check_lengths(like, factor, label, what)
        own, other = factor.axes[label], like.axes[label]
        if own.is_ragged and not other.is_ragged and not other.holds_batch:
            factor = factor.with_packed(as_constant(factor.packed, own.place, other.static_size))
    return factor


def _with_common_atoms(factor: Factor, factors: list[Factor]) -> Factor:
    """An axis keeps its atoms where that saves work, and all operands have the same."""
    requests = ""
    for label in factor.labels:
        axis = factor.axes[label]
        keeps = len(axis.atoms) == 1 or (
            axis.is_ragged
            and all(_are_held_alike(factor, other, label) for other in _holders(factors, label))
        )
        requests += KEEP if keeps else MERGE
    return factor.with_packed(arranged(factor.packed, requests)) if MERGE in requests else factor


def _atom_labels(label: int, atoms: str) -> list[int | None]:
    return [None if atom == BATCH else label * _ATOMS + k for k, atom in enumerate(atoms)]


def _by_atoms(factor: Factor) -> Factor:
    """With an axis for each atom but N."""
    packed = factor.packed
    labels = [n for label in factor.labels for n in _atom_labels(label, factor.axes[label].atoms)]
    shape = Shape(tuple("".join(packed.shape.axes).replace(BATCH, "")), packed.shape.fixed)
    kept = tuple([label for label in labels if label is not None])
    return Factor(Packed(packed.values, packed.geometry, shape), kept, factor.shared)


class Aligned(NamedTuple):
    factors: list[Factor]  # Each axis is one atom, and none is the batch.
    output: list[list[int | None]]  # The atoms' labels for each axis of the result; None is N.
    sums_batch: bool


def _factor(operand: Packed | Tensor, labels: Labels, geometry: Geometry) -> Factor:
    if isinstance(operand, Packed):
        return Factor(operand, labels)
    shape = shapes.spelled(["."] * operand.dim(), ())
    return Factor(Packed(operand.unsqueeze(0), geometry.first(0), shape), labels, shared=True)


def aligned(operands: Sequence[Packed | Tensor], subscripts: Subscripts, what: str) -> Aligned:
    batches = [operand for operand in operands if isinstance(operand, Packed)]
    geometry = batches[0].geometry
    for packed in batches:
        geometry.check_count(packed.geometry, what)
    factors = [_factor(x, labels, geometry) for x, labels in zip(operands, subscripts.operands)]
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
            _check_batch_order(like, other, label, what)
    output = [_atom_labels(n, _holders(factors, n)[0].axes[n].atoms) for n in subscripts.output]
    sums_batch = any(label not in subscripts.output for label in batch)
    return Aligned([_by_atoms(factor) for factor in factors], output, sums_batch)
