"""Layers for the fused operations. Their state dicts are those of their torch counterparts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._ops.activation import activation_code
from torchragged._overrides import autocast
from torchragged.nn import functional


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d` with a residual and an activation in its epilogue."""

    _keeps_dtype = False  # For `fuse`: the sum was `+=`, which a wider residual does not widen.

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        activation_code(activation)
        self.activation = activation

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._convolve(input, residual, self.weight, self.bias)

    def _convolve(
        self, input: Tensor, residual: Any, weight: Tensor, bias: Any, pooled: bool = False
    ) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._margins(), self.padding_mode), 0
        layer = weight, bias, self.stride, padding, self.dilation, self.groups
        output = functional._conv2d(input, layer, residual, self.activation, pooled)
        if self._keeps_dtype and output.dtype != (dtype := autocast.convolution_dtype(weight)):
            return output.to(dtype)
        return output

    def _margins(self) -> list[int]:
        margins = []
        for axis in (1, 0):
            if isinstance(self.padding, str):
                same = self.padding == "same"
                total = self.dilation[axis] * (self.kernel_size[axis] - 1) if same else 0
            else:
                total = 2 * self.padding[axis]
            margins += [total // 2, total - total // 2]
        return margins

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


class PooledConv2d(Conv2d):
    """For `fuse`: Conv2d and then the global average, without a feature map between them."""

    def __init__(self, *args: Any, keepdim: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.keepdim = keepdim

    def _convolve(
        self, input: Tensor, residual: Any, weight: Tensor, bias: Any, pooled: bool = True
    ) -> Tensor:
        means = super()._convolve(input, residual, weight, bias, pooled)
        return means[..., None, None] if self.keepdim else means


class GlobalAvgPool2d(torch.nn.Module):
    """The mean of each image's own pixels, under an optional mask: see `global_avg_pool2d`."""

    def __init__(self, *, keepdim: bool = False) -> None:
        super().__init__()
        self.keepdim = keepdim

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.global_avg_pool2d(input, mask, keepdim=self.keepdim)


class SampleNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` with a fused activation. Loads an affine InstanceNorm2d's state too."""

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        activation_code(activation)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input, self.weight, self.bias)

    def _normalize(self, input: Tensor, weight: Any, bias: Any) -> Tensor:
        return functional.sample_norm(
            input, self.num_groups, weight, bias, self.eps, activation=self.activation
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


class InstanceNorm(SampleNorm):
    """For `fuse`: a group for each channel of the input, however many it has."""

    _takes_one_image = False  # As `nn.InstanceNorm2d` does, and `F.instance_norm` does not.

    def _normalize(self, input: Tensor, weight: Any, bias: Any) -> Tensor:
        if self._takes_one_image and _is_one_image(input):
            return self._normalize(input.unsqueeze(0), weight, bias).squeeze(0)
        return functional.sample_norm(
            input, input.size(1), weight, bias, self.eps, activation=self.activation
        )


def _is_one_image(input: Any) -> bool:
    if not isinstance(input, Tensor):  # fx's proxy has no rank.
        return False
    if input.dim() not in (3, 4):
        raise ValueError(f"expected 3D or 4D input (got {input.dim()}D input)")
    return input.dim() == 3


def instance_norm_2d(input: Tensor, **options: Any) -> Tensor:
    """For `fuse`: what `nn.InstanceNorm2d` computes."""
    if _is_one_image(input):
        return F.instance_norm(input.unsqueeze(0), **options).squeeze(0)
    return F.instance_norm(input, **options)


def batch_norm_2d(input: Tensor, *tensors: Any, eps: float) -> Tensor:
    """For `fuse`: what `nn.BatchNorm2d` computes in eval mode."""
    if isinstance(input, Tensor) and input.dim() != 4:
        raise ValueError(f"expected 4D input (got {input.dim()}D input)")
    mean, variance, weight, bias = tensors
    return F.batch_norm(input, mean, variance, weight, bias, eps=eps)
