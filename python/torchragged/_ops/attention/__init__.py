"""Attention within segments of rows, as one op over torch's kernels."""

from typing import Any

import torch
from torch import Tensor

from torchragged._ops.attention import cpu, cuda, explicit
from torchragged._ops.attention.problem import Kept, Kernel, Problem
from torchragged._ops.registration import Gradients, Saved, register

_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor lengths, Tensor? seed, "
    "float scale, float dropout, bool causal"
)
_KEPT = "Tensor kernel, Tensor normalizers, Tensor host_states, Tensor device_state"


def _problem(arguments: Saved) -> Problem:
    """The fused kernels take any strides but the last."""
    operands = [x if x.stride(2) == 1 else x.new_empty(x.shape).copy_(x) for x in arguments[:3]]
    return Problem(*operands, *arguments[3:])


def _kernel_for(problem: Problem) -> Kernel:
    if problem.query.numel() and problem.value.numel():
        if problem.query.is_cuda:
            return cuda.kernel_for(problem)
        if problem.query.is_cpu:
            return cpu.kernel_for(problem)
    return Kernel.EXPLICIT


def _forward(training: bool, *arguments: Any) -> tuple[Tensor, ...]:
    problem = _problem(arguments)
    kernel, kept = _kernel_for(problem), Kept.blank(problem.query, problem.lengths, training)
    # A program that was exported without gradients may be asked for them after all.
    kept.kernel.fill_(kernel if training else Kernel.EXPLICIT)
    if kernel == Kernel.EXPLICIT:
        return explicit.forward(problem), *kept
    if kernel == Kernel.CPU:
        return cpu.forward(problem, kept if training else None), *kept
    return cuda.forward(problem, kernel, kept if training else None), *kept


def _backward(grad: Tensor, for_mask: bool, output: Tensor, *rest: Any) -> Gradients:
    kept, problem = Kept(*rest[:4]), _problem(rest[4:])
    kernel = Kernel(int(kept.kernel))
    if kernel == Kernel.EXPLICIT or (kernel == Kernel.CPU and for_mask):
        grads = explicit.backward(problem, grad, for_mask)
    elif kernel == Kernel.CPU:
        grads = cpu.backward(problem, grad, output, kept)
    else:
        grads = cuda.backward(problem, kernel, grad, output, kept, for_mask)
    return *grads[:3], grads[3] if for_mask else grad.new_empty(0)


def _fake(training: bool, *arguments: Any) -> tuple[Tensor, ...]:
    query, _, value, _, lengths, *_ = arguments
    return query.new_empty(*query.shape[:2], value.shape[2]), *Kept.blank(query, lengths, training)


def _fake_gradients(grad: Tensor, for_mask: bool, output: Tensor, *rest: Any) -> Gradients:
    operands = *rest[4:7], rest[7] if for_mask else grad.new_empty(0)
    return tuple([operand.new_empty(operand.shape) for operand in operands])


def _save(ctx: Any, inputs: Saved, outputs: tuple[Tensor, ...]) -> None:
    ctx.settings = inputs[7:]
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.save_for_backward(*outputs, *inputs[1:7])


def _gradients(ctx: Any, saved: Saved, grad: Tensor, *_: Any) -> Gradients:
    kept, problem = Kept(*saved[1:5]), Problem(*saved[5:], *ctx.settings)
    for_mask = problem.mask is not None and ctx.needs_input_grad[4]
    # Only the kernel that dropped weights knows which, and that has no second derivative.
    if torch.is_grad_enabled() and (problem.dropout == 0 or int(kept.kernel) == Kernel.EXPLICIT):
        return None, *explicit.backward(problem, grad, for_mask)
    return None, *_attention_grad(grad, for_mask, saved[0], *kept, *problem)[: 3 + for_mask]


torch.library.define(
    "torchragged::attention",
    f"(bool training, {_PROBLEM}) -> (Tensor output, {_KEPT})",
    tags=[torch.Tag.nondeterministic_seeded],
)
torch.library.define(
    "torchragged::attention_grad",
    f"(Tensor grad, bool for_mask, Tensor output, {_KEPT}, {_PROBLEM}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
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
    operands = query, key, value, mask
    seed = torch.randint(2**62, (), device="cpu") if dropout > 0 else None
    learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
    return _attention(learns or dropout > 0, *operands, lengths, seed, scale, dropout, causal)[0]
