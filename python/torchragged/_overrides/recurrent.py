"""LSTM, GRU and RNN. Both directions run over each sequence's own steps."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged import _C, _compat, _dynamo
from torchragged._batch import RaggedBatch, contents, result_of
from torchragged._matching import held_like
from torchragged._ops.recurrence import CELLS, GRU, LSTM, recur
from torchragged._ops.reduce import wide_type
from torchragged._ops.time_major import through_torch, time_major
from torchragged._overrides import autocast, wide_linear
from torchragged._overrides.arguments import (
    batch_of,
    convert,
    dense,
    features,
    refuse,
    within_items,
)
from torchragged._overrides.lines import Lines
from torchragged._overrides.registry import Function, named, override
from torchragged._packed import Packed, arranged, as_constant, from_plain, merged
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import KEEP, MERGE, ROWS, SIDE_LAST
from torchragged._shape.dim import whole
from torchragged._shape.shape import BATCH
from torchragged._shape.tables import require
from torchragged._subclass import name_of, unsupported


def _sequences(packed: Packed, batch_first: bool, what: str) -> Lines:
    """[L, B, C] or [B, L, C], whose C is a channel, as a line for each of B."""
    axis = int(batch_first)
    requests = ROWS + SIDE_LAST if batch_first else SIDE_LAST + ROWS
    packed = arranged(within_items(packed, axis, what), requests + KEEP)
    return Lines(packed, axis, packed.geometry.lines(len(packed.shape.fixed) - 1))


def _as_state(lines: Lines, state: Tensor) -> Packed:
    """[layers, lines, features] as what a dense layer gives: [layers, B, features]."""
    packed = lines.packed
    shape = shapes.spelled([".", packed.shape.axes[1 - lines.axis], "."], packed.shape.fixed[:-1])
    return Packed(state.transpose(0, 1), packed.geometry.first(lines.kept()), shape)


def _first_state(lines: Lines, given: Tensor, what: str) -> Tensor:
    """The other way round."""
    if given.dim() != 3:
        raise RuntimeError(f"{what}: a state must have 3 dimensions, not {given.dim()}")
    if not isinstance(given, RaggedBatch) and lines.packed.shape.axes[1 - lines.axis] == BATCH:
        return given
    own = contents(given) if isinstance(given, RaggedBatch) else None
    layers, width = (own.size(0), own.size(2)) if own else (given.shape[0], given.shape[2])
    blank = lines.packed.values.new_empty(()).expand(layers, lines.geometry.count, width)
    like = _as_state(lines, blank)
    return held_like(own or from_plain(given, merged(like), True, what), like, what).transpose(0, 1)


@_dynamo.constant_while_tracing
def _emulates_cuda() -> bool:
    return bool(_C.get_option("emulated"))


def _one_layer(
    cell: int,
    rows: Tensor,
    sizes: Tensor,
    states: list[Tensor],
    parameters: list[Tensor],
    has_biases: bool,
) -> tuple[Tensor, ...]:
    """`parameters` are those of each direction in turn, in torch's order."""
    directions = states[0].shape[0]
    each = len(parameters) // directions
    weight, recurrent, *others = [torch.stack(parameters[k::each]) for k in range(each)]
    hidden = recurrent.shape[2]
    bias, candidate_bias = None, recurrent.new_zeros(directions, hidden) if cell == GRU else None
    if has_biases and cell == GRU:  # The reset gate scales the last third of h's bias.
        bias = (others[0] + F.pad(others[1][:, :-hidden], (0, hidden))).flatten()
        candidate_bias = others[1][:, -hidden:]
    elif has_biases:
        bias = (others[0] + others[1]).flatten()
    weight = weight.flatten(0, 1)
    if wide_linear.takes(rows, weight, bias):
        inputs = wide_linear.linear(rows, weight, bias, sizes)
    else:
        inputs = F.linear(rows, weight, bias)
    projection = others[-1] if each % 2 else None
    c = states[1] if cell == LSTM else rows.new_empty(directions, sizes.shape[0], 0)
    return recur(inputs, recurrent, candidate_bias, projection, states[0], c, sizes, cell)


def _on_cpu(
    cell: int,
    lines: Lines,
    states: list[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
) -> list[Tensor]:
    rows, each = lines.packed.values, len(parameters) // layers
    wide = wide_type(rows.dtype)
    if torch.is_autocast_enabled("cpu"):  # Of these layers, it narrows only a plain LSTM.
        is_plain_lstm = cell == LSTM and states[0].shape[2] == states[1].shape[2]
        dtype = autocast.convolution_dtype(rows) if is_plain_lstm else rows.dtype
    else:
        dtype = rows.dtype
        for operand in [*states, *parameters]:
            if operand.dtype != dtype:
                raise RuntimeError(f"{CELLS[cell]}: got the dtypes {dtype} and {operand.dtype}")
    rows, lasts = convert(rows, wide), []
    with torch.autocast("cpu", enabled=False):
        for layer, first in enumerate(zip(*[convert(s, wide).chunk(layers) for s in states])):
            own = [convert(x, wide) for x in parameters[layer * each : (layer + 1) * each]]
            rows = F.dropout(rows, dropout) if layer and dropout else rows
            rows, *last = _one_layer(cell, rows, lines.geometry.sizes, list(first), own, has_biases)
            lasts.append(last[: len(states)])
        return [convert(x, dtype) for x in [rows, *[torch.cat(parts) for parts in zip(*lasts)]]]


@override(*named(" ".join(CELLS), [torch]))
def recurrent(func: Function, input: Any, hx: Any, params: Any, *settings: Any) -> tuple[Any, ...]:
    what = name_of(func)
    if isinstance(hx, Tensor) and not hx.is_floating_point():  # The sizes of a PackedSequence.
        unsupported(f"{what} of a PackedSequence that holds a batch")
    has_biases, layers, dropout, train, _bidirectional, batch_first = settings
    packed, params = contents(batch_of(input, what)), [dense(x, what) for x in params]
    if packed.shape.rank != 3:
        refuse(f"{what} of anything but [L, N, C] or [N, L, C]", packed)
    lines = _sequences(features(packed, 2, params[0].shape[1], what), batch_first, what)
    lines.require_length(1, what)
    states = [_first_state(lines, s, what) for s in (hx if isinstance(hx, (tuple, list)) else [hx])]
    rows = lines.packed.values
    if rows.is_cpu and not _emulates_cuda() and not _compat.in_forward_ad():
        rows, *last = _on_cpu(
            CELLS.index(what), lines, states, params, has_biases, layers, dropout if train else 0
        )
    else:
        _dynamo.break_graph("a recurrent layer on a GPU, whose steps depend on the sizes")
        rows, *last = through_torch(func, rows, lines.lengths(), states, params, *settings[:5])
    output = Packed(rows, lines.packed.geometry, lines.packed.shape.contiguous())
    if not packed.shape.is_ragged(lines.axis):
        output = as_constant(output, lines.axis, packed.static_size(lines.axis)).unlinked()
    return result_of(output), *[_last_state(lines, state) for state in last]


def _last_state(lines: Lines, state: Tensor) -> Tensor:
    if lines.packed.shape.axes[1 - lines.axis] == BATCH:
        return state
    result = result_of(_as_state(lines, state))
    return result if isinstance(result, RaggedBatch) else result.contiguous()


@override(_compat.pack_padded_sequence)
def packed_sequence(func: Function, input: Any, lengths: Any, batch_first: bool) -> Any:
    """The data and the batch sizes of a PackedSequence, which are plain tensors."""
    what = "pack_padded_sequence"
    _dynamo.break_graph(f"{what}, whose shapes depend on the sizes")
    packed, axis = contents(batch_of(input, what)), int(batch_first)
    others = [packed.shape.is_ragged(k) for k in range(2, packed.shape.rank)]
    if packed.shape.rank < 2 or packed.shape.axes[1 - axis] != BATCH or any(others):
        refuse(f"{what} of anything but [L, N, ...] or [N, L, ...]", packed)
    requests = [KEEP, KEEP, *[MERGE] * len(others)]
    requests[axis] = SIDE_LAST
    packed, lengths = arranged(packed, "".join(requests)), whole(lengths, what)
    own = packed.lengths(axis)
    if not lengths.is_cpu or lengths.shape != own.shape:
        raise RuntimeError(f"{what}: lengths must be a CPU tensor with {len(own)} entries")
    message = f"{what}: {{image}} has {{}} steps, but its length is given as {{}}"
    require((lengths >= 1) & (lengths <= own), message, own, lengths)
    if (lengths.diff() > 0).any():
        raise RuntimeError(f"{what}: sort the lengths downward, or pass enforce_sorted=False")
    order = time_major(packed.geometry.offsets()[:-1], lengths, packed.values.device)
    return packed.values.index_select(0, order.rows), order.batch_sizes
