"""Whether two runs gave the same, but for rounding."""

from typing import Any

import torch
from torch import Tensor

from torchragged._adapt import trees
from torchragged._subclass import Subclass

# The error allowed, as a share of a tensor's norm. A card may multiply float32 as TF32.
_TOLERANCES = {torch.float64: 1e-10, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_FLOAT32_ON_CPU, _FLOAT32_ELSEWHERE = 2e-4, 1e-2


def _tolerance(tensor: Tensor) -> float:
    device, dtype = tensor.device.type, tensor.dtype.to_real()
    if dtype == torch.float32 and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    return _TOLERANCES.get(dtype, _FLOAT32_ON_CPU if tensor.is_cpu else _FLOAT32_ELSEWHERE)


def close(actual: Tensor, expected: Tensor, slack: float = 1) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(actual, expected)
    tolerance, wide = (
        slack * _tolerance(expected),
        torch.promote_types(expected.dtype, torch.double),
    )
    actual, expected = actual.detach().to(wide), expected.detach().to(wide)
    if not torch.equal(actual.isfinite(), expected.isfinite()):
        return False
    actual, expected = actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
    return bool((actual - expected).norm() <= tolerance * expected.norm())


def alike(first: Any, second: Any) -> bool:
    """For whole trees. Objects that cannot be looked into count as alike."""
    if trees.outline(first) != trees.outline(second):
        return False
    return all(map(_alike_leaves, trees.leaves(first), trees.leaves(second)))


def _alike_leaves(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        ours = isinstance(first, Subclass) or isinstance(second, Subclass)
        return not ours and close(first, second)
    return trees.same(first, second) if trees.is_constant(first) else type(first) is type(second)
