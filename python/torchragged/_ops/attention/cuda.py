"""torch's fused CUDA kernels. The host has the lengths, so nothing here waits for the device.

What each call requires is in torch's sources, under `aten/src/ATen/native/transformers/cuda`.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._ops.attention.problem import MAX_SEGMENTS, Kept, Kernel, Problem, Run, as_bias
from torchragged._shape.tables import upload

_aten = torch.ops.aten
_ALIGNMENT = 8  # Elements, for every pointer and stride.
_NORMALIZER_ALIGNMENT = 32  # The memory-efficient kernel pads each segment's to a multiple of it.
_MAX_FLASH_WIDTH = 192  # Past it, the backward pass lacks shared memory on some cards.


def _rounded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _flash_takes(problem: Problem) -> bool:
    query, lengths = problem.query, problem.lengths.numpy()
    return (
        query.dtype in (torch.float16, torch.bfloat16)
        and query.shape[2] == problem.value.shape[2] <= _MAX_FLASH_WIDTH
        # Its causal mask starts from the last key, where SDPA's starts from the first.
        and (not problem.causal or np.array_equal(lengths[:, 0], lengths[:, 1]))
        # With grouped heads and single queries, it returns the normalizers in another order.
        and (query.shape[1] == problem.key.shape[1] or lengths[:, 0].max() > 1)
        # There is room to keep the random state of one call.
        and (problem.dropout == 0 or len(_stretches(problem)) == 1)
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.backends.cuda.is_flash_attention_available()
    )


def kernel_for(problem: Problem) -> Kernel:
    if problem.query.dtype == torch.float64 or problem.dropout == 1:
        return Kernel.EXPLICIT
    if problem.mask is None and _flash_takes(problem):
        return Kernel.FLASH
    if not torch.backends.cuda.mem_efficient_sdp_enabled():
        return Kernel.EXPLICIT
    # Given lengths, this kernel takes no bias, and drops other weights in its backward pass than
    # in its forward pass, which numbers them as if there were no keys.
    whole = problem.mask is None and problem.dropout == 0
    return Kernel.EFFICIENT if whole else Kernel.EFFICIENT_BY_RUNS


class _Stretch(NamedTuple):
    """Neighbouring segments, none of them empty, for one call. Usually they are all there are."""

    queries: slice
    keys: slice
    lengths: np.ndarray

    def operands(self, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
        return problem.query[self.queries], problem.key[self.keys], problem.value[self.keys]

    def extents(self, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
        """Where each segment's queries and keys start, and the most of each."""
        starts = np.zeros((2, len(self.lengths) + 1), np.int32)
        starts[:, 1:] = self.lengths.T.cumsum(1)
        queries, keys = upload(torch.from_numpy(starts), device)
        return queries, keys, *self.lengths.max(0).tolist()


def _stretches(problem: Problem) -> list[_Stretch]:
    lengths = problem.lengths.numpy()[:, :2]
    ends, stretches = lengths.cumsum(0), []
    empty = np.flatnonzero(~lengths.all(1)).tolist()
    for before, after in itertools.pairwise([-1, *empty, len(lengths)]):
        for first in range(before + 1, after, MAX_SEGMENTS):
            stop = min(first + MAX_SEGMENTS, after)
            rows = map(slice, (ends[first] - lengths[first]).tolist(), ends[stop - 1].tolist())
            stretches.append(_Stretch(next(rows), next(rows), lengths[first:stop]))
    return stretches


def _flash(problem: Problem, kept: Kept | None) -> Iterator[tuple[slice, Tensor]]:
    for stretch in _stretches(problem):
        output, normalizers, state, _, _ = _aten._flash_attention_forward(
            *stretch.operands(problem),
            *stretch.extents(problem.query.device),
            *(problem.dropout, problem.causal, False),
            scale=problem.scale,
        )
        if kept is not None:
            kept.normalizers[:, stretch.queries] = normalizers
            if problem.dropout > 0:
                kept.device_state.copy_(state.view(torch.int64))
        yield stretch.queries, output


def _flash_gradients(problem: Problem, grad: Tensor, output: Tensor, kept: Kept) -> Iterator[Any]:
    state = kept.device_state.view(torch.uint64)
    for stretch in _stretches(problem):
        rows = stretch.queries
        grads = _aten._flash_attention_backward(
            grad[rows],
            *stretch.operands(problem),
            *(output[rows], kept.normalizers[:, rows].contiguous()),
            *stretch.extents(grad.device),
            *(problem.dropout, problem.causal, state, state.new_empty(())),
            scale=problem.scale,
        )
        yield zip((rows, stretch.keys, stretch.keys), grads)


def _places(starts: Tensor, rows: int) -> tuple[Tensor, slice, Tensor]:
    """Indexes each row's normalizers in [segments, heads, padded length]."""
    every = torch.arange(rows, dtype=starts.dtype, device=starts.device)
    segment = torch.searchsorted(starts[1:], every, right=True)
    return segment, slice(None), every - starts[segment]


def _unknown_normalizers(kept: Kept, segments: int, longest: int) -> Tensor:
    """With the padding that the forward pass writes."""
    shape = segments, kept.normalizers.shape[0], _rounded(longest, _NORMALIZER_ALIGNMENT)
    return kept.normalizers.new_full(shape, torch.inf)


def _efficient(problem: Problem, kept: Kept | None) -> Iterator[tuple[slice, Tensor]]:
    for stretch in _stretches(problem):
        extents = stretch.extents(problem.query.device)
        output, normalizers, *_ = _aten._efficient_attention_forward(
            *[operand[None] for operand in stretch.operands(problem)],
            *(None, *extents, 0.0, int(problem.causal), kept is not None),
            scale=problem.scale,
        )
        if kept is not None:
            places = _places(extents[0], output.shape[1])
            kept.normalizers[:, stretch.queries] = normalizers[places].T
        yield stretch.queries, output[0]


def _efficient_gradients(
    problem: Problem, grad: Tensor, output: Tensor, kept: Kept
) -> Iterator[Any]:
    for stretch in _stretches(problem):
        rows, extents = stretch.queries, stretch.extents(grad.device)
        normalizers = _unknown_normalizers(kept, len(stretch.lengths), extents[2])
        normalizers[_places(extents[0], rows.stop - rows.start)] = kept.normalizers[:, rows].T
        grads = _aten._efficient_attention_backward(
            grad[None, rows],
            *[operand[None] for operand in stretch.operands(problem)],
            *(None, output[None, rows], *extents, normalizers),
            *(0.0, *kept.host_states[0], int(problem.causal), False),
            scale=problem.scale,
        )
        yield zip((rows, stretch.keys, stretch.keys), [own[0] for own in grads[:3]])


def _dense(problem: Problem, run: Run) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """[segments, length, heads, features] operands, and a bias whose rows are aligned."""
    query, key, value = [operand.transpose(1, 2) for operand in problem.dense(run)]
    if problem.mask is None:
        return query, key, value, None
    mask, keys = run.of_mask(problem.mask), key.shape[1]
    bias = query.new_zeros(*mask.shape[:3], _rounded(keys, 2 * _ALIGNMENT))[..., :keys]
    bias.copy_(as_bias(mask, query.dtype))
    return query, key, value, bias.expand(-1, query.shape[2], query.shape[1], -1)


def _efficient_by_runs(problem: Problem, kept: Kept | None) -> Iterator[tuple[slice, Tensor]]:
    for number, run in enumerate(problem.runs()):
        output, normalizers, seed, offset, *_ = _aten._efficient_attention_forward(
            *_dense(problem, run),
            *(None, None, None, None, problem.dropout, int(problem.causal), kept is not None),
            scale=problem.scale,
        )
        if kept is not None:
            run.of_queries(kept.normalizers.T).copy_(normalizers[..., : output.shape[1]])
            if problem.dropout > 0:
                kept.host_states[number] = torch.stack([seed, offset])
        yield run.queries, output.flatten(0, 1)


def _efficient_gradients_by_runs(
    problem: Problem, grad: Tensor, output: Tensor, kept: Kept, mask_grad: Tensor | None
) -> Iterator[Any]:
    for number, run in enumerate(problem.runs()):
        operands = _dense(problem, run)
        queries, keys = operands[0].shape[1], operands[1].shape[1]
        normalizers = _unknown_normalizers(kept, run.count, queries)
        normalizers[..., :queries] = run.of_queries(kept.normalizers.T)
        *grads, bias_grad = _aten._efficient_attention_backward(
            run.of_queries(grad).transpose(1, 2),
            *operands,
            *(run.of_queries(output).transpose(1, 2), None, None, queries, keys, normalizers),
            *(problem.dropout, *kept.host_states[number], int(problem.causal)),
            mask_grad is not None,
            scale=problem.scale,
        )
        # A bias that is the same for all keys changes nothing, and this sum would be only rounding.
        if mask_grad is not None and run.mask_sides[1] > 1:
            own = run.of_mask(mask_grad)
            own.copy_(bias_grad.sum_to_size(own.shape))
        yield zip((run.queries, run.keys, run.keys), [own.flatten(0, 1) for own in grads])


def _aligned(rows: Tensor) -> Tensor:
    """With zeros after its features if they are not a multiple of the alignment."""
    if rows.shape[2] % _ALIGNMENT:
        return F.pad(rows, (0, -rows.shape[2] % _ALIGNMENT)).contiguous()
    steps = rows.storage_offset(), *rows.stride()[:2]
    # Flash attention lays out its results like its operands, whose rows must not overlap.
    if any(step % _ALIGNMENT for step in steps) or not rows.stride(0) >= rows.stride(1) > 0:
        return rows.new_empty(rows.shape).copy_(rows)
    return rows


def _prepared(problem: Problem, kernel: Kernel) -> Problem:
    query, key, value = problem[:3]
    group = query.shape[1] // key.shape[1]
    if group > 1 and kernel != Kernel.FLASH:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return problem._replace(query=_aligned(query), key=_aligned(key), value=_aligned(value))


def _joined(pieces: Sequence[tuple[slice, Tensor]], like: Tensor, shape: Sequence[int]) -> Tensor:
    """The results of the calls as one tensor, with what `_prepared` added taken out again."""
    whole = len(pieces) == 1 and pieces[0][1].shape == tuple(shape)
    if whole:
        return pieces[0][1].contiguous()
    joined = like.new_zeros(shape)
    for rows, piece in pieces:
        piece = piece[..., : shape[2]]
        same = piece.shape[1] == shape[1]
        joined[rows] = piece if same else piece.unflatten(1, (shape[1], -1)).sum(2)
    return joined


_FORWARD = {
    Kernel.FLASH: _flash,
    Kernel.EFFICIENT: _efficient,
    Kernel.EFFICIENT_BY_RUNS: _efficient_by_runs,
}


def forward(problem: Problem, kernel: Kernel, kept: Kept | None) -> Tensor:
    pieces = list(_FORWARD[kernel](_prepared(problem, kernel), kept))
    return _joined(pieces, problem.query, (*problem.query.shape[:2], problem.value.shape[2]))


def backward(
    problem: Problem, kernel: Kernel, grad: Tensor, output: Tensor, kept: Kept, for_mask: bool
) -> list[Tensor]:
    mask = problem.mask
    mask_grad = mask.new_zeros(mask.shape) if for_mask and mask is not None else None
    given = _prepared(problem, kernel), _aligned(grad.contiguous()), _aligned(output), kept
    if kernel == Kernel.EFFICIENT_BY_RUNS:
        calls = _efficient_gradients_by_runs(*given, mask_grad)
    else:
        calls = (_flash_gradients if kernel == Kernel.FLASH else _efficient_gradients)(*given)
    results = [list(call) for call in calls]
    grads = [
        _joined([result[place] for result in results], operand, operand.shape)
        for place, operand in enumerate(problem[:3])
    ]
    return grads if mask_grad is None else [*grads, mask_grad]
