"""The casts that autocast would make for the dense op that one of our kernels stands for."""

from typing import Any

import torch
from torch import Tensor

# The ops that run in float32, by device. All others but convolution keep their input's dtype.
IN_FLOAT32 = {
    "cpu": ("cross_entropy", "fft", "max_unpool", "pool3d", "reflect", "replicate"),
    "cuda": (
        "group_norm",
        "interpolate",
        "layer_norm",
        "logsumexp",
        "norm",
        "scan",
        "softmax",
        "sum",
    ),
}


def _device_under_autocast(values: Tensor) -> str | None:
    device = "cuda" if values.is_cuda else "cpu"
    return device if torch.is_autocast_enabled(device) else None


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    if tensor is None or tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
        return tensor
    return tensor.to(dtype=dtype)


def for_convolution(*tensors: Any) -> tuple[Any, ...]:
    device = _device_under_autocast(tensors[0])
    if device is None:
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple([_cast(tensor, dtype) for tensor in tensors])


def convolution_dtype(values: Tensor) -> torch.dtype:
    device = _device_under_autocast(values)
    if device is None or values.dtype == torch.float64:
        return values.dtype
    return torch.get_autocast_dtype(device)


def for_op(name: str, values: Tensor) -> Tensor:
    device = _device_under_autocast(values)
    return _cast(values, torch.float32) if device and name in IN_FLOAT32[device] else values
