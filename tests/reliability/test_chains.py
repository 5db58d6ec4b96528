"""Random chains of supported operations on awkward sizes, against each image alone."""

import random

import pytest
import torch
import torch.nn.functional as F
from alone import batch, check_alone


def random_step(rng, channels):
    """A function that takes any size, and the number of channels that it returns."""
    kernel, stride, wide = rng.choice([1, 3, 5]), rng.choice([1, 1, 2]), rng.choice([1, 3, 8, 20])
    weight = torch.randn(wide, channels, kernel, kernel).double() / (kernel * channels**0.5)
    mode = rng.choice(["nearest", "nearest-exact", "bilinear", "bicubic"])
    scale, pad = rng.uniform(1, 1.6), [rng.randint(0, 2) for _ in range(4)]
    if mode == "bicubic":
        # Where a scale leaves both sides as they are, PyTorch's gradient is not that of its own
        # output, so it is no oracle. tests/ops/test_resample.py covers that case.
        scale += 1

    def on(x, tensor):
        return tensor.to(x.device)

    widening = [
        lambda x: F.conv2d(x, on(x, weight), None, stride, kernel // 2),
        lambda x: F.conv_transpose2d(x, on(x, weight).transpose(0, 1), None, stride, kernel // 2),
        lambda x: F.linear(x.movedim(1, 3), on(x, weight)[..., 0, 0]).movedim(3, 1),
    ]
    keeping = [
        lambda x: F.conv2d(x, on(x, weight)[:1].transpose(0, 1), padding="same", groups=channels),
        lambda x: F.avg_pool2d(x, kernel, stride, kernel // 2, wide > 3, wide % 2 == 0),
        lambda x: F.max_pool2d(x, kernel, stride, kernel // 2, ceil_mode=wide > 3),
        lambda x: F.interpolate(x, scale_factor=scale, mode=mode),
        # An odd side has no "nearest-exact" ties, which PyTorch breaks by memory format.
        lambda x: F.interpolate(F.adaptive_avg_pool2d(x, 3), x.shape[2:], mode=mode) + x,
        lambda x: F.pad(x, pad, "replicate" if stride == 2 else "constant"),
        lambda x: torch.group_norm(x, 1, eps=0.1) + x,
        lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
        lambda x: x + x.amax(1, keepdim=True) * x.var((1, 2, 3), False, keepdim=True).tanh(),
        lambda x: F.silu(x).add_(x.flip(-1, 1)),
        lambda x: torch.cat([x, x.softmax(1)], 1)[:, ::2, ::stride] + x[:, :1, ::stride],
    ]
    step = rng.choice(widening + keeping)
    return step, wide if step in widening else channels


SIZES = {
    "single pixels": lambda rng: [(1, 1)] * 3,
    "lines": lambda rng: [(1, rng.randint(1, 30)), (rng.randint(1, 30), 1), (1, 1)],
    "one image": lambda rng: [(rng.randint(1, 12), rng.randint(1, 12))],
    "mixed": lambda rng: [(rng.randint(1, 12), rng.randint(1, 12)) for _ in range(5)],
    "one huge among tiny": lambda rng: [(1, 2), (2, 1), (rng.randint(40, 60), 47), (1, 1)],
}


def check_chain(seed, sizes, device, length=6):
    rng, steps, channels = random.Random(seed), [], 3
    for _ in range(length):
        step, channels = random_step(rng, channels)
        steps.append(step)

    def chain(x):
        x = x[:, ::2]  # Not contiguous.
        for step in steps:
            x = step(x)
        return x

    sliced = batch([(3, 3), *sizes], 6)[1:]
    check_alone(chain, sliced, device=device, tolerance=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_random_chain(backend, seed):
    sizes = list(SIZES.values())[seed % len(SIZES)](random.Random(seed))
    check_chain(seed, sizes, backend.device)


def test_thousands_of_images():
    check_chain(1, torch.randint(1, 4, (2000, 2)).tolist(), "cpu", length=3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 400))
def test_more_random_chains(seed):
    check_chain(seed, list(SIZES.values())[seed % len(SIZES)](random.Random(seed)), "cpu", 8)
