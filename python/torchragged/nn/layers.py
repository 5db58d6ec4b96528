"""Layers for the fused operations. Their state dicts are those of their torch counterparts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._ops.activation import activation_code
from torchragged.nn import functional


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d` with a residual and an activation in its epilogue."""

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        activation_code(activation)
        self.activation = activation

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        input, layer = self._operands(input)
        return functional.conv2d(input, *layer, residual=residual, activation=self.activation)

    def _operands(self, input: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._margins(), self.padding_mode), 0
        return input, (self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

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

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        input, layer = self._operands(input)
        means = functional._conv2d(input, layer, residual, self.activation, pooled=True)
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
        return functional.sample_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, activation=self.activation
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


class InstanceNorm(SampleNorm):
    """For `fuse`: a group for each channel of the input, however many it has."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.sample_norm(
            input, input.size(1), self.weight, self.bias, self.eps, activation=self.activation
        )
