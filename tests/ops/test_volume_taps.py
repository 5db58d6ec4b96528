"""The kernels that pool, resize and pad volumes in one pass."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from alone import check_alone
from volume_lines import items

from emulator import harness
from oracle import FLOAT_TYPES
from packed_ops import check_derivatives
from torchragged import RaggedBatch

ops = torch.ops.torchragged
SIZES = (3, 4, 5), (1, 1, 1), (6, 1, 3), (1, 7, 2)


def gradient_of_max_pool(x, size):
    pooled = F.adaptive_max_pool3d(x, size)
    return torch.autograd.grad(pooled, x, pooled, create_graph=True)[0]


LAYERS = {
    "maximum": lambda x: F.max_pool3d(x, 3, 2, 1),
    "average": lambda x: F.adaptive_avg_pool3d(x, (2, None, 2)),
    "nearest": lambda x: F.interpolate(x, scale_factor=(2, 1, 1.5)),
    "trilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="trilinear"),
    "replicate": lambda x: F.pad(x, (1, 2, 0, 1, 2, 1), "replicate"),
}
TWICE_DERIVED = {"maximum, twice derived": lambda x: gradient_of_max_pool(x, 2)}
each_layer = pytest.mark.parametrize("name", LAYERS)


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("name", LAYERS | TWICE_DERIVED)
def test_every_instance(backend, name, dtype, channels):
    layer = (LAYERS | TWICE_DERIVED)[name]
    check_alone(layer, items(SIZES, channels), device=backend.device, dtype=dtype)


@pytest.mark.parametrize("pixel_bytes", [1, 2, 4, 8, 16, 3])
def test_bytes_move_unchanged(backend, pixel_bytes):
    def move(x):
        return F.interpolate(x, scale_factor=2), F.pad(x, (1, 0, 0, 2, 1, 1), value=7), x.flip(2, 4)

    x = items(SIZES, pixel_bytes).mul(50).abs().to(torch.uint8)
    check_alone(move, x, device=backend.device)


@pytest.mark.parametrize("seed", range(12))
def test_random_windows(backend, seed):
    rng = random.Random(seed)
    kernel, stride, dilation = ([rng.randint(1, top) for _ in "zyx"] for top in (3, 3, 2))
    padding = [rng.randint(0, size // 2) for size in kernel]
    ceil, include = rng.random() < 0.6, rng.random() < 0.5
    divisor, size = rng.choice([None, None, 3]), [rng.choice([1, 2, 9, None]) for _ in "zyx"]
    sizes = [[rng.randint(5, 9) for _ in "zyx"] for _ in range(rng.randint(1, 3))]

    def pools(x):
        return (
            F.max_pool3d(x, kernel, stride, padding, dilation, ceil, return_indices=True),
            F.avg_pool3d(x, kernel, stride, padding, ceil, include, divisor),
            F.adaptive_avg_pool3d(x, size),
            F.adaptive_max_pool3d(x, size, return_indices=True),
        )

    x = items(sizes, rng.choice([1, 2, 4, 5, 16])).mul(2).round()
    check_alone(pools, x, device=backend.device, dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [1, 3, 16])
@pytest.mark.parametrize("sides", [2, 3])
def test_ties_and_nans_follow_pytorch(backend, sides, channels, dtype):
    choices = torch.tensor([0, -0.0, -0.0, -1, -1, math.nan, *[-math.inf] * 30]).double()
    x = items([size[-sides:] for size in [(3, 4, 19), (2, 2, 2), (5, 3, 8)]], channels)
    x.values().copy_(choices[torch.randint(len(choices), x.values().shape)])

    def pools(x):
        maxima, indices = getattr(F, f"max_pool{sides}d")(x, 3, 2, 1, return_indices=True)
        return maxima, indices, maxima.nan_to_num().signbit()

    check_alone(pools, x, device=backend.device, dtype=dtype)


@pytest.mark.parametrize("sizes", [[(40, 6, 30), (2, 2, 3)], [(700, 1, 2)]], ids=["wide", "deep"])
def test_large_windows(backend, sizes):
    def pools(x):
        return F.adaptive_max_pool3d(x, (1, 1, 2), True), F.adaptive_avg_pool3d(x, (1, 1, 2))

    x = items(sizes, 8).round()
    x.values()[[5, 900], 0] = math.nan
    check_alone(pools, x, device=backend.device, dtype=torch.float32)


@pytest.mark.parametrize("channels", [1, 20])
@pytest.mark.parametrize("name", [*LAYERS, "halving", "overlapping"])
def test_threads_share_a_volume_of_many_rows(name, channels):
    """Its rows are listed in several bands, and a thread starts in the middle of one."""
    others = {
        "halving": lambda x: F.avg_pool3d(x, 2) + F.interpolate(x, scale_factor=0.5),
        "overlapping": lambda x: F.max_pool3d(x, 3, 1, 1),
    }
    layer, sizes = (LAYERS | others)[name], [(2, 3, 2), (53, 47, 5 if channels > 1 else 31)]
    x, threads = items(sizes, channels), torch.get_num_threads()
    results = []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            values = x.values().float().requires_grad_()
            y = layer(RaggedBatch.from_packed(values, sizes))
            y = y.values() if isinstance(y, RaggedBatch) else y
            results.append((y, *torch.autograd.grad(y, values, y.detach())))
        check_alone(layer, x, dtype=torch.float32)
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


@each_layer
@pytest.mark.parametrize("channels", [1, 3, 8])
def test_nan_stays_in_its_volume(backend, name, channels):
    sizes, results = [(3, 4, 9), (2, 3, 8), (4, 2, 9)], []
    values = items(sizes, channels, torch.float32).values()
    for poison in 0, math.nan:
        values[108:156] += poison
        x = RaggedBatch.from_packed(values.to(backend.device, copy=True), sizes).requires_grad_()
        y = LAYERS[name](x)
        (grad,) = torch.autograd.grad(y, x, y.detach())
        results.append([y[0], y[2], grad[0], grad[2]])
    assert y[1].isnan().all() and all(map(torch.equal, *results))


@each_layer
def test_derivatives_of_second_order(name):
    def layer(values):
        return LAYERS[name](RaggedBatch.from_packed(values, SIZES)).square().sum()

    check_derivatives(layer, items(SIZES, 2).values())


@each_layer
def test_each_pass_is_one_launch_of_wide_accesses(name):
    x = items([(4, 6, 8), (2, 4, 4)], 64, torch.bfloat16).requires_grad_()
    with harness.emulated(), harness.recorded() as launches:
        y = LAYERS[name](x)
        torch.autograd.grad(y, x, y.detach())
    assert [(launch.bytes_per_access, launch.sector_use) for launch in launches] == [(16, 1)] * 2


def test_opcheck():
    x, sizes = items(SIZES, 2).values().requires_grad_(), torch.tensor(SIZES)
    batch, window = (x, sizes, sizes, len(x)), [3, 1, 1, 1, 1] * 3
    indices = ops.max_pool3d(*batch, None, window, True)[1]
    torch.library.opcheck(ops.max_pool3d, (*batch, None, window, True))
    torch.library.opcheck(ops.max_pool3d_route, (*batch, True, indices, None, window))
    torch.library.opcheck(ops.avg_pool3d, (*batch, False, torch.tensor([window] * 4), [], True, 2))
    torch.library.opcheck(ops.resize3d, (*batch, False, 2, False, 1.1, None, None))
    torch.library.opcheck(ops.reframe3d, (*batch, False, sizes - 1, [], [-1] * 3, 0, None))


def test_bad_arguments():
    x, sizes = items(SIZES, 2).values(), torch.tensor(SIZES)
    batch, window = (x, sizes, sizes, len(x), False), [1, 1, 1, 0, 0] * 3
    for call, message in [
        (lambda: ops.avg_pool3d(*batch, None, [2, *window[1:]], True, 1), "0 of 3x4x5 into 3x4x5"),
        (lambda: ops.avg_pool3d(*batch, None, [1, 1, 2, *window[3:]], True, 1), "no dilation"),
        (lambda: ops.avg_pool3d(*batch, None, window[5:], True, 1), "15 fields"),
        (lambda: ops.resize3d(*batch, 3, False, None, None, None), "unknown mode"),
        (lambda: ops.resize3d(*batch, 2, False, 1e-30, None, None), "out of range"),
        (lambda: ops.reframe3d(*batch, None, [-1, 0, 0], [1] * 3, 1, None), "1 is 1x1x1; refl"),
        (lambda: ops.reframe3d(*batch, None, [0, 0], [1] * 3, 0, None), "origin of 3 numbers"),
        (lambda: ops.resize(*batch, 0, False, None, None), r"shape \[images, 2\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
