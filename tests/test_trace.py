"""`trace` names the kernels that ran and the calls that copied, and changes nothing."""

import io
import os
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchragged
from emulator import harness
from oracle import random_images
from torchragged import RaggedBatch, _backends

SIZES = [(17, 24), (20, 9)]


def batch(channels):
    return RaggedBatch.from_images(random_images(SIZES, channels)).float()


def traced(function):
    with torchragged.trace(file := io.StringIO()):
        result = function()
    return result, file.getvalue().splitlines()


@pytest.mark.parametrize(
    ("kernel", "groups", "winograd", "path"),
    [(3, 1, 1, "Winograd"), (3, 1, -1, "matrix product"), (3, 32, 0, "depthwise")],
)
def test_a_convolution_names_its_line_and_path_in_both_passes(kernel, groups, winograd, path):
    x, weight = batch(32), torch.randn(32, 32 // groups, kernel, kernel, requires_grad=True)
    with _backends.options(conv_winograd=winograd):
        y, (line,) = traced(lambda: F.conv2d(x, weight, padding=1, groups=groups))
        loss = y.sum()
        _, backward = traced(loss.backward)
    pattern = (
        rf"torchragged: test_trace.py:\d+ conv2d: ConvForward \({path}\) on \[588, 32\] float32"
    )
    assert re.fullmatch(pattern, line)
    assert sum(f"ConvWeightGrad ({path})" in line for line in backward) == 1


def test_cuda_kernels_name_their_path():
    x, weight = batch(8), torch.randn(8, 1, 3, 3)
    with harness.emulated():
        _, lines = traced(lambda: F.conv2d(x, weight, groups=8))
    assert "ConvForward (depthwise)" in lines[-1]


def test_copies_are_told_from_views_and_from_other_code():
    x = batch(4)
    assert traced(lambda: (x.flatten(2).transpose(1, 2), torch.ones(3).exp()))[1] == []
    (line,) = traced(lambda: x[:, :, 1:])[1]
    assert "__getitem__:" in line and line.endswith(f"copied {(588 - 33) * 16:,} bytes")
    (line,) = traced(x.exp)[1]
    assert line.endswith("exp: torch's exp on [588, 4] float32")
    (line,) = traced(lambda: F.max_pool2d(x[:, ::2], 2))[1]
    assert "(copied an operand)" in line


def test_a_fused_block_takes_the_kernel_that_it_takes_untraced():
    layers = nn.Conv2d(8, 48, 1), nn.Conv2d(48, 48, 3, 1, 1, groups=48), nn.Conv2d(48, 8, 1)
    model = nn.Sequential(*(m for layer in layers for m in (layer, nn.ReLU6())))
    fused, x = torchragged.fuse(model), batch(8)
    y, (line,) = traced(lambda: fused(x))
    assert "ConvBlock" in line
    assert torch.equal(y.values(), fused(x).values())


def test_the_environment_variable_traces_a_whole_program():
    program = (
        "import torch, torchragged\n"
        "torchragged.RaggedBatch.from_images([torch.ones(3, 4, 5)]).mean((2, 3))"
    )
    environment = os.environ | {"TORCHRAGGED_TRACE": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert done.returncode == 0
    assert re.search(rb"torchragged: mean: \w+ on \[20, 3\] float32", done.stderr)
