"""Huge pages under large results that torch's kernels fill on the CPU.

A result for all the tokens of a batch is too large for `malloc` to reuse, and faulting it in by
small pages takes several times as long as an activation does. Our kernels ask for huge ones too.
"""

import ctypes
import mmap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat

HUGE_PAGE = 2 << 20
MIN_BYTES = 8 * HUGE_PAGE
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Only Linux has it.
_aten = torch.ops.aten


def empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    tensor = like.new_empty(shape)
    if _ADVICE is not None and tensor.is_cpu and tensor.nbytes >= MIN_BYTES:
        start = tensor.data_ptr()
        skipped = -start % HUGE_PAGE
        length = max(tensor.nbytes - skipped, 0) // HUGE_PAGE * HUGE_PAGE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start + skipped), ctypes.c_size_t(length), _ADVICE
        )
    return tensor


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, approximate: str) -> Tensor:
        ctx.takes_packed_gradients, ctx.approximate = True, approximate
        ctx.save_for_backward(x)
        return _aten.gelu.out(x, approximate=approximate, out=empty(x, x.shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        with _compat.as_packed():
            if torch.is_grad_enabled() or not _is_large(grad):
                return _aten.gelu_backward(grad, x, approximate=ctx.approximate), None
            into = {"approximate": ctx.approximate, "grad_input": empty(x, x.shape)}
            return _aten.gelu_backward.grad_input(grad, x, **into), None


def _is_large(x: Tensor) -> bool:
    if is_dynamo_compiling() or not x.is_cpu or x.nbytes < MIN_BYTES:
        return False
    return x.is_contiguous() and not _compat.in_forward_ad()


def gelu(x: Tensor, approximate: str) -> Tensor:
    """torch's, bit for bit. It makes the widest tensor of a transformer's block."""
    return _Gelu.apply(x, approximate) if _is_large(x) else F.gelu(x, approximate=approximate)
