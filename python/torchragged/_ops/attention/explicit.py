"""Attention from products and a softmax, for what no fused kernel takes, on any device.

It holds the scores of one block of queries at a time, and makes them again for the gradients.
Those are differentiable in turn.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchragged._ops.attention.problem import Problem, Run, accumulator, as_bias

MAX_SCORES = {"cpu": 2**20, "cuda": 2**26}  # In a block: within the cache, or enough to fill a GPU.


class _Block(NamedTuple):
    segments: slice
    queries: slice
    weights: Tensor
    kept: Tensor | None  # The factors of dropout.

    def of_queries(self, dense: Tensor) -> Tensor:
        return dense[self.segments, :, self.queries]

    def dropped(self, weights: Tensor) -> Tensor:
        return weights if self.kept is None else weights * self.kept


def _within(mask: Tensor, segments: slice, queries: slice) -> Tensor:
    return mask[segments] if mask.shape[2] == 1 else mask[segments, :, queries]


def _widened(problem: Problem, run: Run) -> list[Tensor]:
    """The scaled queries, and keys and values for each of their heads."""
    query, *others = [dense.to(accumulator(dense.dtype)) for dense in problem.dense(run)]
    group = query.shape[1] // max(others[0].shape[1], 1)
    repeated = [dense.repeat_interleave(group, 1) if group > 1 else dense for dense in others]
    return [query * problem.scale, *repeated]


def _generator(problem: Problem) -> torch.Generator | None:
    if problem.seed is None:
        return None
    return torch.Generator(problem.query.device).manual_seed(int(problem.seed))


def _blocks(
    problem: Problem, run: Run, query: Tensor, key: Tensor, generator: torch.Generator | None
) -> Iterator[_Block]:
    count, heads, length, _ = query.shape
    rows = max(MAX_SCORES["cuda" if query.is_cuda else "cpu"] // max(heads * key.shape[2], 1), 1)
    together = max(rows // length, 1)
    for first in range(0, count, together):
        for start in range(0, length, rows):
            segments, queries = slice(first, first + together), slice(start, start + rows)
            scores = query[segments, :, queries] @ key[segments].mT
            if problem.causal:
                later = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu_(start + 1)
                scores = scores.masked_fill_(later, -torch.inf)
            if problem.mask is None:
                weights = scores.softmax(-1)
            else:
                mask = _within(run.of_mask(problem.mask), segments, queries)
                scores = scores.add_(as_bias(mask, scores.dtype))
                hidden = scores.detach().amax(-1, keepdim=True) == -torch.inf  # These give zeros.
                weights = scores.masked_fill_(hidden, 0).softmax(-1).masked_fill(hidden, 0)
            yield _Block(segments, queries, weights, _kept(weights, problem.dropout, generator))


def _kept(weights: Tensor, dropout: float, generator: torch.Generator | None) -> Tensor | None:
    if generator is None:
        return None
    kept = weights.new_empty(weights.shape).bernoulli_(1 - dropout, generator=generator)
    return kept.div_(1 - dropout) if dropout < 1 else kept


def forward(problem: Problem) -> Tensor:
    rows, heads, _ = problem.query.shape
    output = problem.blank(problem.query, rows, heads, problem.value.shape[2])
    generator = _generator(problem)
    with torch.autocast(output.device.type, enabled=False):
        for run in problem.runs():
            query, key, value = _widened(problem, run)
            for block in _blocks(problem, run, query, key, generator):
                mixed = block.dropped(block.weights) @ value[block.segments]
                block.of_queries(run.of_queries(output)).copy_(mixed)
    return output


def _add_over_groups(total: Tensor, grad: Tensor) -> None:
    heads = total.shape[1]
    total.add_(grad if heads == grad.shape[1] else grad.unflatten(1, (heads, -1)).sum(2))


def backward(problem: Problem, output_grad: Tensor, for_mask: bool) -> list[Tensor]:
    operands = [problem.query, problem.key, problem.value]
    operands += [problem.mask] if for_mask and problem.mask is not None else []
    grads = [x.new_zeros(x.shape, dtype=accumulator(x.dtype)) for x in operands]
    generator = _generator(problem)
    with torch.autocast(output_grad.device.type, enabled=False):
        for run in problem.runs():
            query, key, value = _widened(problem, run)
            for block in _blocks(problem, run, query, key, generator):
                own, weights = block.segments, block.weights
                grad = block.of_queries(run.of_queries(output_grad)).to(query.dtype)
                weighted = weights * block.dropped(grad @ value[own].mT)
                scores = weighted.addcmul(weights, weighted.sum(-1, keepdim=True), value=-1)
                block.of_queries(run.of_queries(grads[0])).add_(
                    scores @ key[own], alpha=problem.scale
                )
                _add_over_groups(run.of_keys(grads[1])[own], scores.mT @ block.of_queries(query))
                _add_over_groups(run.of_keys(grads[2])[own], block.dropped(weights).mT @ grad)
                if for_mask:
                    total = _within(run.of_mask(grads[3]), own, block.queries)
                    total.add_(scores.sum_to_size(total.shape))
    return [grad.to(operand.dtype) for grad, operand in zip(grads, operands)]
