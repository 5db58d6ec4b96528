"""Reversing, rolling and turning."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, wrap
from torchragged._ops import columns
from torchragged._ops.copy import strided_copy
from torchragged._ops.resample import reframe
from torchragged._overrides import items
from torchragged._overrides.arguments import batch_of, refuse, spread, within_items
from torchragged._overrides.registry import Function, methods, named, override
from torchragged._packed import (
    Packed,
    as_channel,
    as_matrix,
    holding,
    holds_pixels,
    permute,
    region,
    with_channels_of,
)
from torchragged._shape.arrangement import MERGE
from torchragged._shape.dim import column_of, has_dim
from torchragged._shape.plans import box_plan
from torchragged._shape.shape import BATCH, sides_in


def _reversed_sides(packed: Packed, steps: list[int]) -> Packed:
    geometry, values = packed.geometry, packed.values
    lasts = (geometry.sizes - 1) * torch.tensor([step < 0 for step in steps], device="cpu")
    if not holds_pixels(packed):
        return region(packed, lasts, geometry, steps)
    # A frame takes a fraction of the host time that a strided copy's plan does.
    frame = geometry.sizes, geometry.sizes, geometry.pixels, lasts, steps
    return packed.like(with_channels_of(reframe(as_matrix(values), *frame, "constant", 0), values))


def _flipped(packed: Packed, axes: tuple[int, ...]) -> Packed:
    """Reversing an axis reverses each of its atoms."""
    atoms = "".join([packed.shape.axes[axis] for axis in axes])
    result, geometry = packed, packed.geometry
    if BATCH in atoms and geometry.count > 1:
        result = items.take(result, torch.arange(geometry.count - 1, -1, -1, device="cpu"))
    if sides_in(atoms):
        steps = [-1 if f"{side}" in atoms else 1 for side in range(len(geometry.ones))]
        result = _reversed_sides(result, steps)
    channels = packed.shape.packed_axes(axes)
    return result.like(
        columns.flip(result.values, channels) if channels or result is packed else result.values
    )


@override(*named("flip"))
def flip(func: Function, input: RaggedBatch, *args: Any, dims: Any = None) -> Tensor:
    return wrap(*_flipped(contents(input), input._shape.axes_at(spread(args, dims))))


@override(*named("flipud"), *methods("__reversed__"))
def flip_first(func: Function, input: RaggedBatch) -> Tensor:
    return flip(func, input, 0)


@override(*named("fliplr"))
def flip_second(func: Function, input: RaggedBatch) -> Tensor:
    return flip(func, input, 1)


@override(*named("rot90"))
def rot90(func: Function, input: RaggedBatch, k: int = 1, dims: Any = (0, 1)) -> Tensor:
    packed, axes = contents(input), input._shape.axes_at(dims)
    if len(axes) != 2:
        raise RuntimeError(f"rot90: expected two dimensions, got {len(axes)}")
    turned = _flipped(packed, ((), axes[1:], axes, axes[:1])[k % 4])
    order = list(range(packed.shape.rank))
    if k % 2:
        order[axes[0]], order[axes[1]] = axes[1], axes[0]
    return wrap(*permute(turned, order))


def _rolled_sides(packed: Packed, shifts: dict[int, Tensor]) -> Packed:
    """Each rolled side has two parts that change places, and each choice of parts is one box."""
    geometry, values = packed.geometry, packed.values
    sizes, choices = geometry.sizes, []
    for side, length in enumerate(sizes.unbind(1)):
        zero = torch.zeros_like(length)
        if side in shifts:
            tail = shifts[side] % length.clamp(min=1)
            choices.append([(length - tail, zero, tail), (tail, length - tail, zero)])
        else:
            choices.append([(length, zero, zero)])
    plans, width = [], math.prod(values.shape[1:])
    for choice in itertools.product(*choices):
        box, start, at = [torch.stack([part[k] for part in choice], 1) for k in range(3)]
        plans.append(box_plan(box, sizes, start, [1] * len(choices), sizes, at, width))
    return packed.like(
        strided_copy([values], [torch.cat(plans)], values.numel()).view(values.shape)
    )


@override(*named("roll"))
def roll(func: Function, input: Any, shifts: Any, dims: Any = ()) -> Tensor:
    packed = contents(batch_of(input, "roll"))
    shifts, dims = spread((shifts,)), spread((() if dims is None else dims,))
    if not dims:
        refuse("roll without a dimension", packed)
    if len(shifts) != len(dims):
        raise RuntimeError(f"roll: got {len(shifts)} shifts for {len(dims)} dimensions")
    ragged: dict[int, Any] = {}
    for shift, dim in zip(shifts, dims):
        axis, count = packed.shape.axis(dim), packed.geometry.count
        if packed.shape.axes[axis] == BATCH and not has_dim([shift]):
            packed = items.take(packed, torch.arange(count, device="cpu").roll(shift))
            continue
        packed = within_items(packed, axis, "roll")
        if packed.shape.is_ragged(axis):
            ragged[axis] = column_of(shift, count, "roll") + ragged.get(axis, 0)
        elif has_dim([shift]):
            refuse(f"roll by a size along dimension {axis}", packed)
        else:
            packed = as_channel(packed, axis)
            packed = packed.like(packed.values.roll(shift, packed.shape.packed_axis(axis)))
    if ragged:
        packed = holding(packed, MERGE, *ragged)
        packed = _rolled_sides(packed, {packed.shape.side(axis): n for axis, n in ragged.items()})
    return wrap(*packed.like(packed.values))
