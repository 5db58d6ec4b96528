"""Layers for the fused operations. Their state dicts are those of their torch counterparts."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.types import Device

from torchragged._ops.activation import activation_code
from torchragged._overrides import autocast
from torchragged.nn import functional


class _Fused(torch.nn.modules.conv._ConvNd):
    _keeps_dtype = False  # For `fuse`: the sum was `+=`, which a wider residual does not widen.
    _needs_batch = False  # For `fuse`: without N, the folded norm would take C for it.

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        layer = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        # In a subclass, the next class is torch's Conv1d, Conv2d or Conv3d, not their base.
        super().__init__(*layer, padding_mode, device, dtype)  # type: ignore[arg-type]
        activation_code(activation)
        self.activation = activation

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """`activation(convolution(input) + residual)`: `[N, C, ...]` to `[N, K, ...]`.

        `residual` has the result's shape, or broadcasts to it.
        """
        return self._convolve(input, residual, self.weight, self.bias)

    def _convolve(
        self, input: Tensor, residual: Any, weight: Tensor, bias: Any, pooled: bool = False
    ) -> Tensor:
        sides = len(self.kernel_size)
        if self._needs_batch and isinstance(input, Tensor) and input.dim() != 2 + sides:
            raise ValueError(f"expected {2 + sides}D input (got {input.dim()}D input)")
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._margins(), self.padding_mode), 0
        layer = weight, bias, self.stride, padding, self.dilation, self.groups
        output = functional._convolve(sides, input, layer, residual, self.activation, pooled)
        if self._keeps_dtype and output.dtype != (dtype := autocast.convolution_dtype(weight)):
            return output.to(dtype)
        return output

    def _margins(self) -> list[int]:
        margins = []
        for axis in reversed(range(len(self.kernel_size))):
            if isinstance(self.padding, str):
                same = self.padding == "same"
                total = self.dilation[axis] * (self.kernel_size[axis] - 1) if same else 0
            else:
                total = 2 * self.padding[axis]
            margins += [total // 2, total - total // 2]
        return margins

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


class Conv1d(_Fused, torch.nn.Conv1d):
    """`torch.nn.Conv1d`, then a sum and an activation, in one kernel.

    It takes `[N, in_channels, L]` to `[N, out_channels, L']`.
    `activation` is None, "relu", "relu6", "sigmoid", "silu", "gelu" or "hardswish".
    """


class Conv2d(_Fused, torch.nn.Conv2d):
    """`torch.nn.Conv2d`, then a sum and an activation, in one kernel.

    It takes `[N, in_channels, H, W]` to `[N, out_channels, H', W']`.
    `activation` is None, "relu", "relu6", "sigmoid", "silu", "gelu" or "hardswish".
    """


class Conv3d(_Fused, torch.nn.Conv3d):
    """`torch.nn.Conv3d`, then a sum and an activation, in one kernel.

    It takes `[N, in_channels, D, H, W]` to `[N, out_channels, D', H', W']`.
    `activation` is None, "relu", "relu6", "sigmoid", "silu", "gelu" or "hardswish".
    """


class _Pooled(_Fused):
    """For `fuse`: a convolution and then the global average, without a feature map between them."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        keepdim: bool,
    ) -> None:
        layer = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(*layer, padding_mode, device, dtype, activation=activation)
        self.keepdim = keepdim

    def _convolve(
        self, input: Tensor, residual: Any, weight: Tensor, bias: Any, pooled: bool = True
    ) -> Tensor:
        means = super()._convolve(input, residual, weight, bias, pooled)
        return means[(..., *[None] * len(self.kernel_size))] if self.keepdim else means


class PooledConv1d(_Pooled, Conv1d):
    pass


class PooledConv2d(_Pooled, Conv2d):
    pass


class PooledConv3d(_Pooled, Conv3d):
    pass


class _GlobalAvgPool(torch.nn.Module):
    def __init__(self, *, keepdim: bool = False) -> None:
        super().__init__()
        self.keepdim = keepdim


class GlobalAvgPool1d(_GlobalAvgPool):
    """`[N, C, L]` to `[N, C]`, under an optional mask: see `global_avg_pool1d`."""

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """`input` is `[N, C, L]`, and `mask` is that, `[N, 1, L]` or `[N, L]`."""
        return functional.global_avg_pool1d(input, mask, keepdim=self.keepdim)


class GlobalAvgPool2d(_GlobalAvgPool):
    """`[N, C, H, W]` to `[N, C]`, under an optional mask: see `global_avg_pool2d`."""

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """`input` is `[N, C, H, W]`, and `mask` is that, `[N, 1, H, W]` or `[N, H, W]`."""
        return functional.global_avg_pool2d(input, mask, keepdim=self.keepdim)


class GlobalAvgPool3d(_GlobalAvgPool):
    """`[N, C, D, H, W]` to `[N, C]`, under an optional mask: see `global_avg_pool3d`."""

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """`input` is `[N, C, D, H, W]`, and `mask` is that, `[N, 1, D, H, W]` or `[N, D, H, W]`."""
        return functional.global_avg_pool3d(input, mask, keepdim=self.keepdim)


class SampleNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` and an activation in one op, for `[N, num_channels, ...]`.

    It loads the state of an affine instance norm too. `activation` is as for `Conv2d`.
    `bias=False` needs a release of torch whose `GroupNorm` takes it.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | None = None,
    ) -> None:
        newer = {} if bias else {"bias": False}
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **newer)
        activation_code(activation)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        """Normalizes each item of `[N, C, ...]` by its own statistics, and keeps the shape."""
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
    _sides = 2

    def _normalize(self, input: Tensor, weight: Any, bias: Any) -> Tensor:
        if self._takes_one_image and _is_one_image(input, self._sides):
            return self._normalize(input.unsqueeze(0), weight, bias).squeeze(0)
        return functional.sample_norm(
            input, input.size(1), weight, bias, self.eps, activation=self.activation
        )


def _is_one_image(input: Any, sides: int) -> bool:
    if not isinstance(input, Tensor):  # fx's proxy has no rank.
        return False
    if input.dim() not in (1 + sides, 2 + sides):
        raise ValueError(f"expected {1 + sides}D or {2 + sides}D input (got {input.dim()}D input)")
    return input.dim() == 1 + sides


def instance_norm_layer(input: Tensor, sides: int = 2, **options: Any) -> Tensor:
    """For `fuse`: what `nn.InstanceNorm2d` computes, or the layer for so many `sides`."""
    if _is_one_image(input, sides):
        return F.instance_norm(input.unsqueeze(0), **options).squeeze(0)
    return F.instance_norm(input, **options)


def batch_norm_layer(input: Tensor, *tensors: Any, eps: float, sides: int = 2) -> Tensor:
    """For `fuse`: what `nn.BatchNorm2d` computes in eval mode, or the layer for so many `sides`."""
    ranks = (2, 3) if sides == 1 else (2 + sides,)
    if isinstance(input, Tensor) and input.dim() not in ranks:
        expected = " or ".join([f"{rank}D" for rank in ranks])
        raise ValueError(f"expected {expected} input (got {input.dim()}D input)")
    mean, variance, weight, bias = tensors
    return F.batch_norm(input, mean, variance, weight, bias, eps=eps)
