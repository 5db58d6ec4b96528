"""Attention within segments of rows, as one op over torch's kernels."""

from typing import Any

import torch
from torch import Tensor

from torchragged._ops.attention import cpu, explicit
from torchragged._ops.attention.problem import Problem, accumulator
from torchragged._ops.registration import Gradients, Saved, register

_EXPLICIT, _CPU = range(2)
_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor lengths, Tensor? seed, "
    "float scale, float dropout, bool causal"
)


def _problem(arguments: Saved) -> Problem:
    """The fused kernels take any strides but the last."""
    operands = [x if x.stride(2) == 1 else x.contiguous() for x in arguments[:3]]
    return Problem(*operands, *arguments[3:])


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem = _problem(arguments)
    query = problem.query
    normalizers = query.new_zeros(query.shape[:2], dtype=accumulator(query.dtype))
    if query.is_cpu and cpu.takes(problem):
        return cpu.forward(problem, normalizers), normalizers, torch.tensor(_CPU, device="cpu")
    return explicit.forward(problem), normalizers, torch.tensor(_EXPLICIT, device="cpu")


def _backward(
    grad: Tensor, output: Tensor, normalizers: Tensor, kernel: Tensor, for_mask: bool, *rest: Any
) -> list[Tensor]:
    problem = _problem(rest)
    if for_mask or int(kernel) == _EXPLICIT:
        return explicit.backward(problem, grad, for_mask)
    return cpu.backward(problem, grad, output, normalizers)


def _fake(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return (
        query.new_empty(*query.shape[:2], value.shape[2]),
        query.new_empty(query.shape[:2], dtype=accumulator(query.dtype)),
        torch.empty((), dtype=torch.int64, device="cpu"),
    )


def _fake_gradients(*arguments: Any) -> list[Tensor]:
    for_mask, *operands = arguments[4:9]
    return [operand.new_empty(operand.shape) for operand in operands[: 3 + for_mask]]


def _save(ctx: Any, inputs: Saved, outputs: tuple[Tensor, ...]) -> None:
    ctx.settings = inputs[6:]
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.save_for_backward(*outputs, *inputs[:6])


def _gradients(ctx: Any, saved: Saved, grad: Tensor, *_: Any) -> Gradients:
    arguments = *saved[3:], *ctx.settings
    for_mask = saved[6] is not None and ctx.needs_input_grad[3]
    if torch.is_grad_enabled():
        return tuple(explicit.backward(Problem(*arguments), grad, for_mask))
    return tuple(_attention_grad(grad, *saved[:3], for_mask, *arguments))


torch.library.define(
    "torchragged::attention",
    f"({_PROBLEM}) -> (Tensor, Tensor, Tensor)",
    tags=[torch.Tag.nondeterministic_seeded],
)
torch.library.define(
    "torchragged::attention_grad",
    "(Tensor grad, Tensor output, Tensor normalizers, Tensor kernel, bool for_mask, "
    f"{_PROBLEM}) -> Tensor[]",
)
torch.library.impl("torchragged::attention", "default", _forward)
torch.library.impl("torchragged::attention_grad", "default", _backward)
_attention = register("attention", _fake, _save, _gradients)
_attention_grad = register("attention_grad", _fake_gradients)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    lengths: Tensor,
    scale: float,
    dropout: float,
    causal: bool,
) -> Tensor:
    """Each segment's queries attend to its keys. The operands are [rows, heads, features].

    `lengths` is an int64 CPU [segments, 4] tensor: each segment's queries and keys, and then the
    two sides of its mask, each of which may also be 1. The mask is [rows, heads or 1], and is
    boolean or added to the scores. Keys and values may have a divisor of the queries' heads.
    """
    seed = torch.randint(2**62, (), device="cpu") if dropout > 0 else None
    return _attention(query, key, value, mask, lengths, seed, scale, dropout, causal)[0]
