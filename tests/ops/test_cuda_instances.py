"""The CUDA kernels have an instance for each dtype, for channels in packs and for single ones.

These cases cross each layer with them all. benchmarks/gpu/cases.py names any instance that no test
launches.
"""

import pytest
import torch
import torch.nn.functional as F
from alone import batch, check_alone
from ops.test_conv_cuda import on_cuda_kernels

from oracle import FLOAT_TYPES, assert_close
from torchragged import RaggedBatch
from torchragged._ops import scan
from torchragged._ops.standardize import standardize
from torchragged.nn.functional import sample_norm

SIZES = (16, 13), (1, 2), (3, 2)


def gradient_of_max_pool(x, size):
    pooled = F.adaptive_max_pool2d(x, size)
    return torch.autograd.grad(pooled, x, pooled, create_graph=True)[0]


LAYERS = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "antialiased": lambda x: F.interpolate(x, (5, 3), mode="bicubic", antialias=True),
    "replicate": lambda x: F.pad(x, (1, 2, 0, 1), "replicate"),
    "norm and SiLU": lambda x: sample_norm(x, 1, activation="silu"),
    # Windows so large that threads share them, one way or the other.
    "max pool down, twice derived": lambda x: gradient_of_max_pool(x, 2),
    "max pool up, twice derived": lambda x: gradient_of_max_pool(x, (8, 8)),
}


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
@on_cuda_kernels
def test_layer(backend, name, dtype, channels):
    check_alone(LAYERS[name], batch(SIZES, channels), device=backend.device, dtype=dtype)


@on_cuda_kernels
def test_norm_and_activation_on_an_image_that_several_blocks_share(backend):
    x = batch([(50, 47), (2, 2)], 8)
    check_alone(LAYERS["norm and SiLU"], x, device=backend.device, dtype=torch.float32)


@on_cuda_kernels
def test_product_of_integers_that_several_warps_share(backend):
    x = torch.randint(-9, 9, (5000, 3)) * 2 + 1
    assert_close(scan.cumprod(x.to(backend.device), torch.tensor([5000])), x.cumprod(0))


@pytest.mark.parametrize(
    ("move", "channels"),
    [
        (lambda x: F.interpolate(x, scale_factor=2), 3),
        (lambda x: F.pad(x, (1, 2, 0, 1), value=7), 3),
        (lambda x: F.pixel_shuffle(x, 2), 64),
    ],
    ids=["nearest", "pad", "pixel shuffle"],
)
@on_cuda_kernels
def test_bytes(backend, move, channels):
    images = [torch.randint(256, (channels, *size), dtype=torch.uint8) for size in SIZES]
    moved = move(RaggedBatch.from_images(images).to(backend.device))
    for actual, image in zip(moved, images, strict=True):
        assert_close(actual, move(image[None])[0])


@pytest.mark.parametrize("from_bytes", [False, True])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@on_cuda_kernels
def test_standardize(backend, dtype, from_bytes):
    x = torch.randint(256, (701, 3)).to(torch.uint8 if from_bytes else dtype)
    center, scale = torch.tensor([[120, 110, 100], [0.5, 0.25, 2]], dtype=torch.float64)
    actual = standardize(x.to(backend.device), center.tolist(), scale.tolist(), dtype)
    assert_close(actual, (x.double() - center) * scale)
