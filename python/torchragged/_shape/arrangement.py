"""Other ways to hold the same logical tensor: which atoms are sides, and in what order."""

from typing import NamedTuple

from torchragged._shape.geometry import ANY
from torchragged._shape.shape import (
    BATCH,
    CHANNELS,
    SIDES,
    Shape,
    channels_in,
    check_side_count,
    rule,
    sides_in,
    spelled,
)

# What is asked of each axis. Sides then stand in logical order, but for those asked to be last.
KEEP = "k"  # Its atoms as they are.
MERGE = "m"  # One atom, or one on each side of N: a side if it is ragged, and otherwise a channel.
SIDE = "s"  # One ragged side.
CHANNEL = "c"  # One channel. Its ragged sides must be 1.
ROWS = "r"  # Its atoms apart, each as a side.
KEEP_LAST = "K"
SIDE_LAST = "S"


class Arrangement(NamedTuple):
    """Each new side, in memory order, and each new channel, as the old atoms that make it up."""

    sides: tuple[str, ...]
    channels: tuple[str, ...]
    shape: Shape
    order: tuple[int, ...]  # The old atoms' places in memory, in their new order.
    squeezed: str  # The ragged sides that go into channels.
    merges_channels: bool
    unchanged: bool


def _groups(atoms: str, request: str) -> list[str]:
    if request in (KEEP, KEEP_LAST, ROWS):
        return list(atoms)
    return [part for part in atoms.partition(BATCH) if part]


def _is_side(group: str, request: str, shape: Shape) -> bool:
    if request in (KEEP, KEEP_LAST):
        return group in SIDES
    if request == MERGE:
        return any(not shape.fixed[int(side)] for side in sides_in(group))
    return request != CHANNEL


@rule
def arrangement(shape: Shape, requests: str, channels: tuple[int, ...]) -> Arrangement:
    """`requests` has a letter for each axis, and `channels` the packed tensor's other sizes."""
    groups = [
        [(g, g != BATCH and _is_side(g, request, shape)) for g in _groups(atoms, request)]
        for atoms, request in zip(shape.axes, requests)
    ]
    sides, fixed = [], []
    for last in (False, True):
        for request, axis in zip(requests, groups):
            for group, is_side in axis:
                if is_side and last == (request in (KEEP_LAST, SIDE_LAST)):
                    sides.append(group)
                    fixed.append(_fixed_length(group, request, shape, channels))
    check_side_count(len(sides))
    axes = [
        "".join([SIDES[sides.index(g)] if side else g if g == BATCH else "." for g, side in axis])
        for axis in groups
    ]
    others = [group for axis in groups for group, side in axis if not side and group != BATCH]
    result, memory = spelled(axes, fixed, shape.places), _memory(shape, channels)
    return Arrangement(
        sides=tuple(sides),
        channels=tuple(others),
        shape=result,
        order=tuple([memory.index(atom) for atom in "".join(sides + others)]),
        squeezed="".join([s for s in sides_in("".join(others)) if not shape.fixed[int(s)]]),
        merges_channels=any(len(channels_in(group)) > 1 for group in others),
        unchanged=result == shape and sides + others == list(memory),
    )


def _memory(shape: Shape, channels: tuple[int, ...]) -> str:
    return SIDES[: len(shape.fixed)] + CHANNELS[: len(channels)]


def _fixed_length(group: str, request: str, shape: Shape, channels: tuple[int, ...]) -> int:
    if request not in (KEEP, KEEP_LAST, ROWS):
        return 0
    return shape.fixed[int(group)] if group in SIDES else channels[CHANNELS.index(group)]


def requesting(shape: Shape, request: str, axes: tuple[int, ...], rest: str = KEEP) -> str:
    return "".join([request if axis in axes else rest for axis in range(shape.rank)])


@rule
def for_reducing(shape: Shape, axes: tuple[int, ...]) -> str:
    """The sides within these axes last, and constant sides as channels, which torch reduces."""
    requests = ""
    for axis, atoms in enumerate(shape.axes):
        constant = any(shape.fixed[int(side)] for side in sides_in(atoms))
        if shape.is_ragged(axis):
            requests += KEEP_LAST if axis in axes else KEEP
        else:
            requests += MERGE if constant else KEEP
    return requests


@rule
def for_users(shape: Shape) -> str:
    """What `values()` and `image_sizes` show: a side for each ragged axis, in logical order.

    Flattening H and W keeps both, so that it stays a view.
    """
    requests = ""
    for atoms in shape.axes:
        flattened = shape.fixed == (0, 0) and sides_in(atoms) == "01" and "01" in atoms
        requests += MERGE if sides_in(atoms) and not flattened else KEEP
    return requests


@rule
def moved_atoms(
    target: Arrangement, shape: Shape, channels: tuple[int, ...], ones: str
) -> tuple[bool, bool]:
    """Whether any atom longer than 1 changes its place in memory, and whether the rows change."""
    short = [atom for atom, size in zip(CHANNELS, channels) if size == 1]
    short += [side for side, one in zip(SIDES, ones) if one != ANY or side in target.squeezed]
    long = [atom for atom in _memory(shape, channels) if atom not in short]
    rows = [atom for atom in "".join(target.sides) if atom in long]
    columns = [atom for atom in "".join(target.channels) if atom in long]
    return rows + columns != long, sorted(rows) != [atom for atom in long if atom in SIDES]
