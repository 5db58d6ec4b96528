"""torch's fused CPU kernel, called for each run of equal lengths."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchragged._ops.attention.problem import Kept, Kernel, Problem, Run, as_bias

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

ELEMENTS_A_CALL = 2**15  # Sorting this many takes about as long as starting one call.


def kernel_for(problem: Problem) -> Kernel:
    same_width = problem.query.shape[2] == problem.value.shape[2]
    # torch's switch for this kernel is the one that CUDA's has.
    fused = same_width and problem.dropout == 0 and torch.backends.cuda.flash_sdp_enabled()
    return Kernel.CPU if fused else Kernel.EXPLICIT


class _Order(NamedTuple):
    """The rows of the queries, or of the keys, in the order in which they are computed."""

    rows: Tensor | None

    def applied(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor.index_select(0, self.rows)

    def undone(self, tensor: Tensor) -> Tensor:
        if self.rows is None:
            return tensor
        return tensor.index_select(0, torch.from_numpy(_inverse(self.rows.numpy())))


def _inverse(order: np.ndarray) -> np.ndarray:
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


def _rows_of(segments: np.ndarray, lengths: np.ndarray) -> _Order:
    shifts = lengths.cumsum()[segments] - lengths[segments].cumsum()
    return _Order(torch.from_numpy(np.arange(lengths.sum()) + shifts.repeat(lengths[segments])))


def _sorted(problem: Problem) -> tuple[Problem, _Order, _Order]:
    """With equal lengths side by side, if the calls that this saves outweigh the copies."""
    lengths = problem.lengths.numpy()
    kinds = lengths[:, 0] << 32 | lengths[:, 1]
    saved = np.count_nonzero(np.diff(kinds)) + 1 - len(np.unique(kinds))
    elements = problem.query.numel() + 2 * problem.key.numel()
    if problem.mask is not None or saved * ELEMENTS_A_CALL <= elements:
        return problem, _Order(None), _Order(None)
    segments = kinds.argsort(kind="stable")
    queries, keys = _rows_of(segments, lengths[:, 0]), _rows_of(segments, lengths[:, 1])
    ordered = problem._replace(
        query=queries.applied(problem.query),
        key=keys.applied(problem.key),
        value=keys.applied(problem.value),
        lengths=torch.from_numpy(lengths[segments]),
    )
    return ordered, queries, keys


def _dense(rows: Tensor, span: slice, count: int) -> Tensor:
    """What `Run.of_queries` gives, in one step of three, which counts for short segments."""
    length, (step, head, *last) = (span.stop - span.start) // count, rows.stride()
    _, heads, *features = rows.shape
    sizes, steps = (count, heads, length, *features), (length * step, head, step, *last)
    return rows.as_strided(sizes, steps, rows.storage_offset() + span.start * step)


def _operands(problem: Problem, run: Run) -> list[Tensor]:
    spans = run.queries, run.keys, run.keys
    return [_dense(rows, span, run.count) for rows, span in zip(problem[:3], spans)]


def _bias(problem: Problem, run: Run) -> Tensor | None:
    if problem.mask is None:
        return None
    bias = as_bias(run.of_mask(problem.mask), problem.query.dtype)
    # The kernel misreads a float32 bias beside float64 scores.
    return bias.to(torch.promote_types(bias.dtype, problem.query.dtype)).contiguous()


def forward(problem: Problem, kept: Kept | None) -> Tensor:
    """The normalizers stay in the order of computing."""
    problem, order, _ = _sorted(problem)
    output = problem.blank(problem.query, *problem.query.shape)
    for run in problem.runs():
        mixed, normalizers = _forward(
            *_operands(problem, run),
            *(0.0, problem.causal),
            attn_mask=_bias(problem, run),
            scale=problem.scale,
        )
        _dense(output, run.queries, run.count).copy_(mixed)
        if kept is not None:
            _dense(kept.normalizers.T, run.queries, run.count).copy_(normalizers)
    return order.undone(output)


def backward(problem: Problem, grad: Tensor, output: Tensor, kept: Kept) -> list[Tensor]:
    problem, queries, keys = _sorted(problem)
    per_query = queries.applied(grad), queries.applied(output), kept.normalizers.T
    totals = [problem.blank(operand, *operand.shape) for operand in problem[:3]]
    for run in problem.runs():
        own_grad, *results = [_dense(rows, run.queries, run.count) for rows in per_query]
        grads = _backward(
            *(own_grad, *_operands(problem, run), *results),
            *(0.0, problem.causal),
            attn_mask=_bias(problem, run),
            scale=problem.scale,
        )
        for total, span, own in zip(totals, (run.queries, run.keys, run.keys), grads):
            _dense(total, span, run.count).copy_(own)
    return [order.undone(total) for order, total in zip((queries, keys, keys), totals)]
