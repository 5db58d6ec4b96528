"""torch's fused CPU kernel, called for each run of equal lengths."""

import torch
from torch import Tensor

from torchragged._ops.attention.problem import Kept, Problem, Run, as_bias

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def takes(problem: Problem) -> bool:
    same_width = problem.query.shape[2] == problem.value.shape[2]
    # torch's switch for this kernel is the one that CUDA's has.
    return same_width and problem.dropout == 0 and torch.backends.cuda.flash_sdp_enabled()


def _bias(problem: Problem, run: Run) -> Tensor | None:
    if problem.mask is None:
        return None
    bias = as_bias(run.of_mask(problem.mask), problem.query.dtype)
    # The kernel misreads a float32 bias beside float64 scores.
    return bias.to(torch.promote_types(bias.dtype, problem.query.dtype)).contiguous()


def forward(problem: Problem, kept: Kept | None) -> Tensor:
    output = problem.blank(problem.query, *problem.query.shape)
    for run in problem.runs():
        mixed, own = _forward(
            *problem.dense(run),
            0.0,
            problem.causal,
            attn_mask=_bias(problem, run),
            scale=problem.scale,
        )
        run.of_queries(output).copy_(mixed)
        if kept is not None:
            run.of_queries(kept.normalizers.T).copy_(own)
    return output


def backward(problem: Problem, grad: Tensor, output: Tensor, kept: Kept) -> list[Tensor]:
    grads = [problem.blank(operand, *operand.shape) for operand in problem[:3]]
    for run in problem.runs():
        query_grad, key_grad, value_grad = _backward(
            run.of_queries(grad),
            *problem.dense(run),
            run.of_queries(output),
            run.of_queries(kept.normalizers.T),
            0.0,
            problem.causal,
            attn_mask=_bias(problem, run),
            scale=problem.scale,
        )
        run.of_queries(grads[0]).copy_(query_grad)
        run.of_keys(grads[1]).copy_(key_grad)
        run.of_keys(grads[2]).copy_(value_grad)
    return grads
