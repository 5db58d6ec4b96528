"""Fused layers. Each takes a RaggedBatch or a plain tensor."""

from torchragged.nn import functional
from torchragged.nn.layers import (
    Conv1d,
    Conv2d,
    Conv3d,
    GlobalAvgPool1d,
    GlobalAvgPool2d,
    GlobalAvgPool3d,
    SampleNorm,
)
from torchragged.nn.normalize import Normalize
from torchragged.nn.resize import Resize

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "GlobalAvgPool1d",
    "GlobalAvgPool2d",
    "GlobalAvgPool3d",
    "Normalize",
    "Resize",
    "SampleNorm",
    "functional",
]
