"""The layers that are timed alone, and one pass of one of them as a step."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import rivals
from benchmarks.measure import Step, check
from benchmarks.settings import Settings
from benchmarks.workloads import Sizes, pixels

FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = PASSES = "forward", "input gradient", "weight gradient"

# The largest error in any element, as a share of the largest element.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Layer:
    name: str
    channels: int
    depth: int  # The network's total stride before it.
    make: Callable[[], nn.Module]

    def build(self, settings: Settings) -> nn.Module:
        torch.manual_seed(0)
        return self.make().to(settings.device, settings.dtype).to(memory_format=torch.channels_last)


def _conv(depth: int, ins: int, outs: int, kernel: int, stride: int = 1, groups: int = 1) -> Layer:
    name = f"{kernel}x{kernel} {ins}→{outs}"
    if groups > 1:
        name += " depthwise" if groups == ins else f" in {groups} groups"
    if stride > 1:
        name += f" stride {stride}"
    make = partial(nn.Conv2d, ins, outs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return Layer(name, ins, depth, make)


RESNET_3X3 = [_conv(4 << stage, 64 << stage, 64 << stage, 3) for stage in range(4)]
RESNET_50_STRIDED = [_conv(4 << stage, 128 << stage, 128 << stage, 3, 2) for stage in range(3)]
STEM = _conv(1, 3, 64, 7, 2)
DEPTHWISE = _conv(4, 72, 72, 3, groups=72)
# Their channels do not fill 16 bytes: ShuffleNet's, and a decoder that takes the image in again.
ODD = [STEM, _conv(1, 3, 16, 3, 2), _conv(16, 116, 116, 1), _conv(4, 67, 64, 3)]
CONVOLUTIONS = [
    *RESNET_3X3,
    _conv(4, 64, 128, 3, 2),
    RESNET_50_STRIDED[2],
    _conv(4, 64, 256, 1),
    _conv(16, 1024, 256, 1),
    _conv(4, 64, 128, 1, 2),
    STEM,
    _conv(8, 256, 256, 3, groups=32),  # ResNeXt; the rest are MobileNetV3's.
    _conv(1, 3, 16, 3, 2),
    DEPTHWISE,
    _conv(2, 64, 64, 3, 2, groups=64),
    _conv(8, 120, 120, 5, groups=120),
    _conv(4, 24, 72, 1),
    _conv(16, 672, 112, 1),
]

MAX_POOL = Layer("max pool 3x3 stride 2", 64, 2, partial(nn.MaxPool2d, 3, 2, 1))
GROUP_NORM = Layer("group norm", 64, 4, partial(nn.GroupNorm, 8, 64))
MEMORY_BOUND = [
    MAX_POOL,
    Layer("average pool 2x2", 128, 4, partial(nn.AvgPool2d, 2, ceil_mode=True)),
    Layer("global average pool", 128, 4, partial(nn.AdaptiveAvgPool2d, 1)),
    Layer("batch norm, training", 64, 4, partial(nn.BatchNorm2d, 64)),
    GROUP_NORM,
    Layer("instance norm", 64, 4, partial(nn.InstanceNorm2d, 64, affine=True)),
    Layer("nearest 2x", 128, 8, partial(nn.Upsample, scale_factor=2)),
    Layer("bilinear 2x", 128, 8, partial(nn.Upsample, scale_factor=2, mode="bilinear")),
]


def pass_step(module: nn.Module, inputs: list[Tensor], which: str) -> Step:
    """One pass as a user reaches it. A gradient's forward pass runs here, before the clock."""
    module.requires_grad_(which == WEIGHT_GRADIENT)
    inputs = [input.detach().requires_grad_(which == INPUT_GRADIENT) for input in inputs]
    if which == FORWARD:
        return lambda: [module(input) for input in inputs]
    outputs = [module(input) for input in inputs]
    gradients = [output.detach().sin() for output in outputs]
    wanted = inputs if which == INPUT_GRADIENT else [module.get_parameter("weight")]
    # Retained, or the graph's freed memory would hide as much workspace.
    return lambda: torch.autograd.grad(outputs, wanted, gradients, retain_graph=True)


def layer_step(
    layer: Layer, module: nn.Module, which: str, rival: str, sizes: Sizes, settings: Settings
) -> Step:
    values = rivals.packed_noise(sizes, layer.channels, settings.device, settings.dtype)
    tiling = (module.kernel_size[0] // 2, module.stride[0]) if rival == "canvas" else ()  # type: ignore[index]
    return pass_step(module, rivals.arrange(rival, values, sizes, *tiling), which)


def check_layer(
    layer: Layer, module: nn.Module, which: str, sizes: Sizes, settings: Settings
) -> float:
    """Compares a ragged pass with PyTorch's on each image alone, in float32."""
    values = rivals.packed_noise(sizes, layer.channels, settings.device, settings.dtype)
    actual = pass_step(module, rivals.arrange("ragged", values, sizes), which)()
    if isinstance(module, nn.BatchNorm2d):  # Its statistics span the batch: one long image.
        sizes = np.array([[1, pixels(sizes)]])
        actual = [result.values().T[None, :, None] for result in actual]
    # Channels first, because PyTorch's channels-last norms lose digits on large images.
    alone = [image.contiguous() for image in rivals.arrange("loop", values.float(), sizes)]
    reference = copy.deepcopy(module).float().to(memory_format=torch.contiguous_format)
    expected = pass_step(reference, alone, which)()
    tf32 = settings.cuda and settings.dtype == torch.float32
    tolerance = _TOLERANCE[torch.float16 if tf32 else settings.dtype]
    return check(rivals.each_image(actual), rivals.each_image(expected), tolerance)
