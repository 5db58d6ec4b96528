"""Fused layers. Each takes a RaggedBatch or a plain [N, C, H, W] tensor."""

from torchragged.nn import functional
from torchragged.nn.layers import Conv2d, GlobalAvgPool2d, SampleNorm
from torchragged.nn.normalize import Normalize

__all__ = ["Conv2d", "GlobalAvgPool2d", "Normalize", "SampleNorm", "functional"]
