"""Joining batches and splitting them, along any axis."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, contents, parts, result_of, wrap
from torchragged._matching import joinable
from torchragged._ops import columns
from torchragged._overrides import items
from torchragged._overrides.arguments import along_channel, batch_of, refuse, within_items
from torchragged._overrides.indexing import along, crop
from torchragged._overrides.pointwise import pointwise
from torchragged._overrides.registry import Function, named, override
from torchragged._packed import Packed, from_plain, merged, placed, unsqueeze
from torchragged._shape import shape as shapes
from torchragged._shape.dim import Dim, column_of, has_dim, make_dim
from torchragged._shape.geometry import ANY, Geometry
from torchragged._shape.shape import BATCH
from torchragged._shape.tables import common_value, require
from torchragged._subclass import name_of, unsupported


def _operands(tensors: Sequence[Any], what: str) -> list[Packed]:
    """A plain tensor among them has its own part for each image, as a class token does."""
    if has_dim(tensors):
        unsupported(f"{what} of sizes")
    like = contents(next(tensor for tensor in tensors if isinstance(tensor, RaggedBatch)))
    operands = []
    for tensor in tensors:
        if isinstance(tensor, RaggedBatch):
            operands.append(contents(tensor))
        elif tensor.dim() == like.shape.rank:
            operands.append(from_plain(tensor, like, True, what))
        elif tuple(tensor.shape) != (0,):  # torch.cat passes over these.
            refuse(f"{what} with a plain tensor of shape {list(tensor.shape)}", like)
    return operands


def _join_images(operands: list[Packed]) -> Packed:
    if any(packed.shape.contiguous() != operands[0].shape.contiguous() for packed in operands):
        operands = [merged(packed) for packed in operands]
    first = operands[0]
    if any(packed.shape.axes != first.shape.axes for packed in operands):
        raise RuntimeError("cat: the batches do not have H and W in the same dimensions")
    sizes = torch.cat([packed.geometry.sizes for packed in operands])
    geometry = Geometry.of_sides(sizes, "cat")
    values = torch.cat([packed.values for packed in operands])
    _dynamo.assume(values.shape[0] == geometry.pixels)
    return Packed(values, geometry, first.shape.contiguous())


def _join_sides(operands: list[Packed], axis: int) -> Packed:
    first = operands[0]
    side, dtype = first.shape.side(axis), first.values.dtype
    corner, pieces = torch.zeros_like(first.geometry.sizes), []
    for packed in operands:
        if packed.channels() != first.channels():
            raise RuntimeError(f"cat: the shapes {first.describe()} and {packed.describe()} differ")
        dtype = torch.promote_types(dtype, packed.values.dtype)
    chosen = torch.arange(corner.shape[1], device="cpu") == side
    for packed in operands:
        pieces.append((packed.values.to(dtype), packed.geometry, corner))
        corner = corner + packed.geometry.sizes * chosen
    ones = "".join([ANY if k == side else one for k, one in enumerate(first.geometry.ones)])
    sizes = torch.where(chosen, corner, first.geometry.sizes)
    target = Geometry.of_sides(sizes, "cat", ones.replace("r", "1"))
    return Packed(placed(pieces, target, target.pixels), target, first.shape.contiguous())


def joined(operands: list[Packed], axis: int, what: str) -> Packed:
    first = operands[0]
    if axis == first.shape.batch_axis():
        if first.shape.axes[axis][0] == BATCH and all(
            p.shape.batch_axis() == axis for p in operands
        ):
            return _join_images(operands)
        operands = [within_items(packed, axis, what) for packed in operands]
    operands = joinable(operands, axis, what)
    first = operands[0]
    if first.shape.is_ragged(axis):
        return _join_sides(operands, axis)
    geometry = first.geometry
    for packed in operands:
        geometry = geometry.shared_with(packed.geometry)
    values = columns.cat([packed.values for packed in operands], first.shape.packed_axis(axis))
    return Packed(values, geometry, first.shape.contiguous())


@override(torch.cat, torch.concat, torch.concatenate)
def cat(func: Function, tensors: Sequence[Any], dim: int = 0) -> Tensor:
    like = next(tensor for tensor in tensors if isinstance(tensor, RaggedBatch))
    axis = like._shape.axis(dim)
    if axis == like._shape.batch_axis():
        tensors = [batch_of(tensor, "cat of plain tensors along the images") for tensor in tensors]
    return result_of(joined(_operands(tensors, "cat"), axis, "cat"))


@override(torch.stack)
def stack(func: Function, tensors: Sequence[Any], dim: int = 0) -> Tensor:
    operands = _operands(tensors, "stack")
    axis = operands[0].shape.axis(dim, extra=1)
    return result_of(joined([unsqueeze(packed, axis) for packed in operands], axis, "stack"))


def _views_along_channel(packed: Packed, axis: int, pieces: Sequence[Tensor]) -> tuple[Any, ...]:
    shape = shapes.sliced(packed.shape, axis, False)
    if pieces and pieces[0].dim() < packed.values.dim():
        shape = shapes.without(packed.shape, (axis,), True)
    return tuple([result_of(packed.view(piece, shape)) for piece in pieces])


@override(*named("unbind"))
def unbind(func: Function, input: RaggedBatch, dim: int = 0) -> tuple[Tensor, ...]:
    packed = parts(input)
    axis = packed.shape.axis(dim)
    if axis == packed.shape.batch_axis() and not packed.shape.is_ragged(axis):
        alone, metadata = items.unbind(packed, axis), input._metadata
        return alone if metadata is None else metadata.given_to_all(alone)
    packed, axis = along_channel(packed, axis, "unbind")
    return _views_along_channel(packed, axis, packed.values.unbind(packed.shape.packed_axis(axis)))


def _equal_pieces(lengths: Tensor, size: Tensor, pieces: int, what: str) -> list[Tensor]:
    found = ((lengths + size - 1) // size.clamp(min=1)).clamp(min=1)
    pieces = pieces or common_value(found[:1])
    message = f"{what} must give every image {pieces} pieces, but gives {{image}} {{}}"
    require((found == pieces) & (size > 0), message, found)
    return [*[size * place for place in range(pieces)], lengths]


def _cuts(what: str, sections: Any, lengths: Tensor) -> list[Any]:
    """Where the pieces of a ragged axis start, and where the last one ends."""
    count = lengths.shape[0]
    if isinstance(sections, Tensor) and not isinstance(sections, Dim):
        sections = sections.tolist()
    several = isinstance(sections, (tuple, list))
    if what == "tensor_split" and several:
        return [0, *sections, None]
    if several:
        cuts = [torch.zeros_like(lengths)]
        for size in sections:
            cuts.append(cuts[-1] + column_of(size, count, what).clamp(min=0))
        message = f"{what}: the pieces add up to {{}}, but {{image}} is {{}} long"
        require(cuts[-1] == lengths, message, cuts[-1], lengths)
    elif what == "split":
        cuts = _equal_pieces(lengths, column_of(sections, count, what), 0, what)
    elif isinstance(sections, Dim) or sections < 1:
        raise RuntimeError(f"{what}: the number of pieces must be one positive int")
    elif what == "chunk":
        cuts = _equal_pieces(lengths, (lengths + sections - 1) // sections, sections, what)
    else:
        places = range(sections + 1)
        cuts = [lengths // sections * k + (lengths % sections).clamp(max=k) for k in places]
    return [make_dim(cut.clone()) for cut in cuts]


@override(*named("chunk split split_with_sizes tensor_split"))
def split(func: Function, input: Any, *args: Any, dim: int = 0, **kwargs: Any) -> Any:
    what, packed = name_of(func), parts(batch_of(input, name_of(func)))
    sections = args[0] if args else next(iter(kwargs.values()))
    axis = packed.shape.axis(args[1] if len(args) > 1 else dim)
    if isinstance(sections, RaggedBatch):
        unsupported(f"{what} with a batch in this position")
    if packed.shape.axes[axis] == BATCH:
        _dynamo.break_graph("a split over images")
        pieces = func(torch.arange(packed.geometry.count, device="cpu"), sections, 0)
        bounds = [
            slice(int(piece[0]), int(piece[-1]) + 1) if len(piece) else slice(0) for piece in pieces
        ]
        return tuple(wrap(*items.choose(packed, axis, bound)) for bound in bounds)
    packed = within_items(packed, axis, what)
    listed = sections if isinstance(sections, (tuple, list)) else [sections]
    if not packed.shape.is_ragged(axis) and not has_dim(listed):
        packed, axis = along_channel(packed, axis, what)
        return _views_along_channel(
            packed, axis, func(packed.values, sections, packed.shape.packed_axis(axis))
        )
    cuts = _cuts(what, sections, packed.lengths(axis))
    pieces = [crop(packed, {axis: slice(*bounds)}) for bounds in itertools.pairwise(cuts)]
    if what.startswith("split"):  # Traced code has to know a length of 1, to broadcast it.
        ones = [not isinstance(size, Dim) and size == 1 for size in listed]
        ones = ones * (len(pieces) // len(ones))
        pieces = [_known_one(piece, axis) if one else piece for piece, one in zip(pieces, ones)]
    return tuple([wrap(*piece) for piece in pieces])


def _known_one(packed: Packed, axis: int) -> Packed:
    return Packed(packed.values, packed.geometry.with_one(packed.shape.side(axis)), *packed[2:])


@override(*named("diff"))
def diff(
    func: Function, input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Tensor:
    packed = contents(batch_of(input, "diff"))
    axis = packed.shape.axis(dim)
    within_items(packed, axis, "diff")
    if n < 0:
        raise RuntimeError(f"diff: the order must not be negative, but is {n}")
    if n == 0:
        return wrap(*packed.like(packed.values.clone()))
    if prepend is not None or append is not None:
        input = cat(torch.cat, [t for t in (prepend, input, append) if t is not None], axis)
    subtract = torch.logical_xor if contents(input).values.dtype == torch.bool else torch.sub
    for _ in range(n):
        input = pointwise(
            subtract, along(input, axis, slice(1, None)), along(input, axis, slice(-1))
        )
    return input
