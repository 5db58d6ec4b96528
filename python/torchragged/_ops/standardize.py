"""(x - center) * scale with constants for each channel, from uint8 or floats to floats."""

from typing import Any

import torch
from torch import Tensor

from torchragged._ops.registration import Gradients, Saved, register


def _fake(x: Tensor, center: list[float], scale: list[float], dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _save(ctx: Any, inputs: Saved, output: Tensor) -> None:
    ctx.scale = inputs[2]


def _backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    return (standardize(grad, [0.0] * len(ctx.scale), ctx.scale, grad.dtype),)


standardize = register("standardize", _fake, _save, _backward)
