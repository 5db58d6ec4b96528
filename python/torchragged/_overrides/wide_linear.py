"""Large `Linear` layers on the CPU, as 1x1 convolutions.

On all the tokens of a batch, torch's product spends a tenth of its time on page faults and on a
pass that writes the bias. Our kernel has neither cost. On many rows of a few features, torch's is
several times slower.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchragged import _backends, _compat, _dynamo
from torchragged._C import MAX_PIXELS, MAX_SIDE
from torchragged._ops.conv import conv2d
from torchragged._shape.tables import host_op

# Below any of these, torch's product is as quick.
MIN_FEATURES, MIN_ROWS, MIN_MULTIPLICATIONS = 64, 64, 2**22
MIN_NARROW_ROWS = 2**14
_ONE_BY_ONE = [1, 1, 1, 0, 0] * 2
_HAS_WIDE_VECTORS = _backends.instruction_set() in ("avx2", "avx512")


def _fake_sizes(like: Tensor, rows: int) -> Tensor:
    return like.new_empty(_dynamo.new_dynamic_size(), 2)


@host_op("(Tensor like, SymInt rows) -> Tensor", _fake_sizes)
def _sizes_for_rows(like: Tensor, rows: int) -> Tensor:
    """Of one or two images with so many pixels in all."""
    sizes = [(rows // MAX_SIDE, MAX_SIDE), (1, rows % MAX_SIDE)]
    return torch.from_numpy(np.array([size for size in sizes if all(size)], np.int64))


def takes(values: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not (_HAS_WIDE_VECTORS and values.is_cpu and values.dtype == torch.float32):
        return False
    if weight.dim() != 2 or weight.shape[1] != values.shape[-1]:
        return False
    is_wide = min(weight.shape) >= MIN_FEATURES
    if not is_wide and (is_dynamo_compiling() or values.numel() < MIN_NARROW_ROWS):
        return False
    if torch.is_autocast_enabled("cpu") or not weight.numel():
        return False
    for tensor in [weight] if bias is None else [weight, bias]:
        ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not (ordinary and tensor.is_cpu and tensor.dtype == torch.float32):
            return False
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    if is_dynamo_compiling():  # It must not branch on the number of rows.
        return True
    rows = values.numel() // weight.shape[1]
    large = rows >= MIN_ROWS and rows * weight.numel() >= MIN_MULTIPLICATIONS
    large = large if is_wide else rows >= MIN_NARROW_ROWS
    return large and rows <= MAX_PIXELS and not _compat.in_forward_ad()


def linear(
    values: Tensor, weight: Tensor, bias: Tensor | None, sizes: Tensor, activation: int = 0
) -> Tensor:
    """`sizes` is any table on the host."""
    rows = values if values.dim() == 2 else values.flatten(0, -2)
    count, kernel = rows.shape[0], weight.unsqueeze(2).unsqueeze(3)
    sizes = _sizes_for_rows(sizes, count)
    output = conv2d(
        rows.contiguous(),
        kernel,
        bias,
        None,
        sizes,
        sizes,
        count,
        _ONE_BY_ONE,
        1,
        activation,
        False,
    )
    return output if values.dim() == 2 else output.view(*values.shape[:-1], weight.shape[0])
