"""`scaled_dot_product_attention`, within each image."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, contents, result_of
from torchragged._ops.attention import attend
from torchragged._overrides import autocast
from torchragged._overrides.arguments import within_items
from torchragged._overrides.broadcast import align_all
from torchragged._overrides.composing import call, size_of, values_of
from torchragged._overrides.registry import Function, override
from torchragged._overrides.segments import Segments, in_segments
from torchragged._packed import Packed, holding, with_rank
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import MERGE
from torchragged._shape.dim import has_dim
from torchragged._shape.tables import require
from torchragged._subclass import unsupported

WHAT = "scaled_dot_product_attention"

Operand = Packed | Tensor


def _rank(operand: Operand) -> int:
    return operand.shape.rank if isinstance(operand, Packed) else operand.dim()


def _is_ragged(operand: Operand, axis: int) -> bool:
    return isinstance(operand, Packed) and operand.shape.is_ragged(axis)


def _of_one_rank(operands: list[Operand]) -> list[Operand]:
    ranks = [_rank(operand) for operand in operands]
    if min(ranks[:3]) < 2:
        raise RuntimeError(f"{WHAT}: query, key and value need 2 or more dimensions: {ranks[:3]}")
    rank = max(ranks)
    results: list[Operand] = []
    for operand in operands:
        if isinstance(operand, Packed):
            operand = within_items(with_rank(operand, rank), rank - 2, WHAT)
            results.append(within_items(operand, rank - 1, WHAT))
        else:
            results.append(operand[(None,) * (rank - operand.dim())])
    return results


def _check_types(tensors: Sequence[Tensor], dropout: float) -> None:
    query, key, value, *masks = tensors
    if not query.is_floating_point() or not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            f"{WHAT}: query, key and value must have the same floating-point dtype, but have "
            f"{query.dtype}, {key.dtype} and {value.dtype}"
        )
    if masks and masks[0].dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(
            f"{WHAT}: attn_mask must be bool, float32 or {query.dtype}, not {masks[0].dtype}"
        )
    for tensor in tensors:
        if tensor.device != query.device:
            raise RuntimeError(f"{WHAT}: got operands on {query.device} and on {tensor.device}")
    if not 0 <= dropout <= 1:
        raise RuntimeError(f"{WHAT}: dropout_p must be from 0 to 1, not {dropout}")


def _common_heads(operands: Sequence[Sequence[int]], grouped: bool) -> list[list[int]]:
    """The sizes to which each operand's leading channels expand. Keys and values keep fewer heads
    than the queries have, and a mask that all heads share keeps one."""
    sizes = [list(operand) for operand in operands]
    fewer = [own[-1] if own else 1 for own in sizes[1:3]]
    if grouped and sizes[0]:
        if sizes[0][-1] % fewer[0] or sizes[0][-1] % fewer[1]:
            raise RuntimeError(
                f"{WHAT}: the heads of key and value, {fewer[0]} and {fewer[1]}, must divide the "
                f"query's {sizes[0][-1]}"
            )
        sizes[1][-1] = sizes[2][-1] = sizes[0][-1]
    common = sizes[0]
    for own in sizes[1:]:
        if any(a != b and a != 1 and b != 1 for a, b in zip(common, own)):
            raise RuntimeError(f"{WHAT}: heads of sizes {common} and {own} do not broadcast")
        common = [b if a == 1 else a for a, b in zip(common, own)]
    keys = [*common[:-1], fewer[0]] if common and fewer[0] == fewer[1] else common
    masks = [own if math.prod(own) == 1 else common for own in sizes[3:]]
    return [common, keys, keys, *masks]


def _with_heads(values: Tensor, heads: Sequence[int]) -> Tensor:
    """[rows, *channels, ...] with these sizes for its channels, which become one dimension."""
    last = len(heads)
    if last == 1 and values.shape[1] == heads[0]:
        return values
    if last and values.shape[last] != 1 and values.shape[last] != heads[-1]:
        values = values.repeat_interleave(heads[-1] // values.shape[last], last)
    rows, rest = values.shape[0], values.shape[last + 1 :]
    return values.expand(rows, *heads, *rest).reshape(rows, math.prod(heads), *rest)


def _as_matrices(packed: Packed) -> Packed:
    """With the last two axes as channels. A window's rows become one by a strided view."""
    shape, axis = packed.shape, packed.shape.rank - 2
    kept = len(shape.fixed) - len(shape.axes[axis])
    if kept >= 0 and shape.axes[axis] == shapes.SIDES[kept : len(shape.fixed)]:
        windows = packed.geometry.first(kept)
        _dynamo.assume(windows.pixels * packed.static_size(axis) == packed.geometry.pixels)
        values = packed.values.unflatten(0, (windows.pixels, packed.static_size(axis)))
        shape = shapes.respelled(shapes.Shape(shape.axes, shape.fixed[:kept]), axis, ".")
        packed = Packed(values.movedim(1, shape.packed_axis(axis)), windows, shape)
    return holding(packed, MERGE, axis, axis + 1)


def _of_constant_lengths(
    operands: list[Operand], grouped: bool, settings: tuple[Any, ...]
) -> Packed:
    """As for windows: one dense call, whose batch is the rows."""
    held = [_as_matrices(x) if isinstance(x, Packed) else x for x in operands]
    like, aligned, _ = align_all(held, {}, WHAT)
    aligned = list(autocast.for_convolution(*aligned))
    _check_types(aligned, settings[1])
    if aligned[0].dtype == torch.float64 and aligned[-1].dtype == torch.float32:
        aligned[-1] = aligned[-1].double()  # torch's CPU kernel would misread this mask.
    heads = _common_heads([x.shape[1:-2] for x in aligned], grouped)
    dense = [_with_heads(x, own) for x, own in zip(aligned, heads)]
    query, key, value = [x.expand(like.geometry.pixels, -1, -1, -1) for x in dense[:3]]
    scale, dropout, causal = settings
    output = F.scaled_dot_product_attention(
        *(query, key, value, dense[3] if dense[3:] else None, dropout, causal),
        scale=scale,
        enable_gqa=bool(key.shape[1] != query.shape[1]),
    )
    return like.like(output.view(output.shape[0], *heads[0], *output.shape[2:]))


def _lengths(operands: Sequence[Segments]) -> Tensor:
    """The table that `attend` takes, once the operands are known to fit."""
    query, key, value, *masks = operands
    keys, values = key.in_items[0], value.in_items[0]
    if keys is not values:
        require(keys == values, f"{WHAT}: {{image}} has {{}} keys but {{}} values", keys, values)
    for mask in masks:
        for name, own, wanted in zip(["queries", "keys"], mask.in_items, [query.in_items[0], keys]):
            message = f"{WHAT}: the mask of {{image}} is for {{}} {name}, but there are {{}}"
            require((own == wanted) | (own == 1), message, own, wanted)
    columns = [query.lengths[0], key.lengths[0]]
    return torch.stack(columns + (masks[0].lengths if masks else columns), 1)


def _of_ragged_lengths(operands: list[Operand], grouped: bool, settings: tuple[Any, ...]) -> Packed:
    frame, parts = in_segments(operands, [1, 1, 1, 2], WHAT)
    tensors = autocast.for_convolution(*[part.rows for part in parts])
    scale, dropout, causal = settings
    _check_types(tensors, dropout)
    width, key_width = tensors[0].shape[-1], tensors[1].shape[-1]
    if width != key_width:
        raise RuntimeError(f"{WHAT}: queries have {width} features, but keys have {key_width}")
    heads = _common_heads([part.channels for part in parts], grouped)
    query, key, value, *masks = [_with_heads(x, own) for x, own in zip(tensors, heads)]
    output = attend(
        *(query, key, value, masks[0] if masks else None, _lengths(parts)),
        1 / math.sqrt(max(width, 1)) if scale is None else float(scale),
        float(dropout),
        causal,
    )
    if len(heads[0]) != 1:
        output = output.view(output.shape[0], *heads[0], output.shape[2])
    return parts[0].replaced(output, frame)


def _attention(operands: list[Operand], grouped: bool, settings: tuple[Any, ...]) -> Packed:
    """Of query, key, value and perhaps a mask. The settings are scale, dropout and causal."""
    operands = _of_one_rank(operands)
    rank = _rank(operands[0])
    if grouped and rank < 3:
        raise IndexError(f"{WHAT}: enable_gqa needs a dimension for the heads")
    ragged = any(_is_ragged(x, axis) for x in operands for axis in (rank - 2, rank - 1))
    compute = _of_ragged_lengths if ragged else _of_constant_lengths
    result, query = compute(operands, grouped, settings), operands[0]
    # As torch's fused kernels do, it lays out the result like the queries. So joining the heads
    # afterwards is a view.
    places = query.shape.fresh().places if isinstance(query, Packed) and rank == 4 else ()
    return Packed(result.values, result.geometry, shapes.Shape(*result.shape[:2], places))


def _of_ragged_features(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: Any, dropout: float, causal: bool
) -> Tensor:
    """Attention between channels, whose scores are sums over the pixels."""
    _check_types([values_of(x) for x in (query, key, value)], dropout)
    if scale is None:
        width = size_of(query, -1)
        scale = call(torch.rsqrt, call(Tensor.double, width)) if has_dim([width]) else width**-0.5
    scores = call(torch.matmul, call(torch.mul, query, scale), call(torch.transpose, key, -2, -1))
    if causal:
        later = call(torch.triu, call(torch.ones_like, scores, dtype=torch.bool), 1)
        scores = call(Tensor.masked_fill, scores, later, -torch.inf)
    if mask is None:
        weights = call(torch.softmax, scores, -1)
    else:
        if values_of(mask).dtype == torch.bool:
            scores = call(torch.where, mask, scores, -torch.inf)
        else:
            scores = call(torch.add, scores, mask)
        hidden = call(torch.isneginf, call(torch.amax, scores, -1, True))  # These give zeros.
        weights = call(torch.softmax, call(Tensor.masked_fill, scores, hidden, 0), -1)
        weights = call(Tensor.masked_fill, weights, hidden, 0)
    weights = call(Tensor.to, weights, values_of(value).dtype)
    return call(torch.matmul, call(F.dropout, weights, dropout) if dropout else weights, value)


@override(F.scaled_dot_product_attention)
def scaled_dot_product_attention(
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if any(isinstance(x, RaggedBatch) and x._shape.is_ragged(-1) for x in (query, key, value)):
        if enable_gqa:
            unsupported(f"{WHAT} with enable_gqa and ragged features")
        return _of_ragged_features(query, key, value, attn_mask, scale, dropout_p, is_causal)
    given = [query, key, value] + ([] if attn_mask is None else [attn_mask])
    operands: list[Operand] = [contents(x) if isinstance(x, RaggedBatch) else x for x in given]
    return result_of(_attention(operands, enable_gqa, (scale, dropout_p, is_causal)))
