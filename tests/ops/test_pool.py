import random

import pytest
import torch
import torch.nn.functional as F

from oracle import FLOAT_TYPES, assert_close, pack, random_images
from packed_ops import (
    SIZES,
    check_against,
    check_derivatives,
    check_isolation,
    check_map,
    geometry,
    random_sizes,
    unpack,
)
from torchragged._ops import pool

ops = torch.ops.torchragged


def window_of(kernel, stride, padding, dilation=(1, 1)):
    return [field for axis in zip(kernel, stride, dilation, padding, padding) for field in axis]


def maximum(kernel=(3, 3), stride=(2, 2), padding=(1, 1), dilation=(1, 1), ceil_mode=False):
    window = window_of(kernel, stride, padding, dilation)
    return (
        lambda *batch: pool.max_pool(*batch, window),
        lambda image: F.max_pool2d(image, kernel, stride, padding, dilation, ceil_mode),
    )


def average(kernel=(3, 3), stride=(2, 2), padding=(1, 1), ceil=False, include=True, divisor=None):
    window = window_of(kernel, stride, padding)
    return (
        lambda *batch: pool.avg_pool(*batch, window, include, divisor),
        lambda image: F.avg_pool2d(image, kernel, stride, padding, ceil, include, divisor),
    )


def adaptive(name, size=(3, 4)):
    return getattr(pool, name.split("_")[1] + "_pool"), lambda image: getattr(F, name)(image, size)


POOLS = {
    "max": maximum(),
    "avg": average(),
    "adaptive max": adaptive("adaptive_max_pool2d"),
    "adaptive avg": adaptive("adaptive_avg_pool2d"),
}
each_pool = pytest.mark.parametrize("pair", POOLS.values(), ids=POOLS)


@each_pool
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("channels", [3, 72])
def test_matches_each_image_alone(backend, pair, dtype, channels):
    check_map(*pair, random_images(SIZES, channels, dtype), backend)


@each_pool
def test_images_shared_between_threads(backend, pair):
    check_map(*pair, random_images(((3, 4), (21, 151), (9, 2)), 20, torch.float32), backend)


@pytest.mark.parametrize("seed", range(20))
def test_random_windows(backend, seed):
    rng = random.Random(seed)
    kernel, stride, dilation = ([rng.randint(1, top) for _ in "yx"] for top in (5, 4, 2))
    padding = [rng.randint(0, size // 2) for size in kernel]
    ceil_mode, include = rng.random() < 0.6, rng.random() < 0.5
    channels = rng.choice([1, 2, 5, 8, 19, 32])
    images = random_images(random_sizes(rng, 9, 16), channels, torch.float32)
    check_map(*maximum(kernel, stride, padding, dilation, ceil_mode), images, backend)
    divisor = rng.choice([None, None, 3, -2])
    check_map(*average(kernel, stride, padding, ceil_mode, include, divisor), images, backend)
    size = rng.choice([1, 2, 7, 20]), rng.choice([1, 3, 11, None])
    check_map(*adaptive("adaptive_avg_pool2d", size), images, backend)
    check_map(*adaptive("adaptive_max_pool2d", size), images, backend)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("channels", [3, 8, 24])
def test_large_windows(backend, dtype, channels):
    images = [i.mul(2).round() for i in random_images(((70, 41), (2, 1), (1, 90)), channels, dtype)]
    images[0][0, [5, 30], [7, 3]] = float("nan")
    check_map(*adaptive("adaptive_max_pool2d", (2, 1)), images, backend)
    check_map(*adaptive("adaptive_avg_pool2d", (2, 1)), images, backend)


@each_pool
@pytest.mark.parametrize("channels", [10, 64, 2052])
def test_channel_counts(backend, pair, channels):
    check_map(*pair, random_images(((4, 5), (3, 2)), channels, torch.float32), backend)


@pytest.mark.parametrize("channels", [2, 8])
def test_indices_out_of_range_route_nothing(backend, channels):
    sizes, out_sizes = torch.tensor([[2, 2], [2, 2]]), torch.tensor([[1, 1], [1, 1]])
    grad = torch.ones(2, channels, device=backend.device)
    for index in (-(2**31), -1, 4, 2**31 - 1):
        indices = torch.full_like(grad, index, dtype=torch.int32)
        assert not pool.route(grad, out_sizes, sizes, 8, True, indices, None, ()).any()


@pytest.mark.parametrize("size", [(1, 1), (2, 3)])
@pytest.mark.parametrize("shifted", ["input", "gradient"])
def test_maxima_are_found_again_when_one_side_is_misaligned(backend, shifted, size):
    """The two passes then take different numbers of channels at a time."""
    ours, alone = adaptive("adaptive_max_pool2d", size)
    images = random_images(SIZES, 24, torch.bfloat16)
    layout = geometry(images, [alone(image) for image in images])

    def shift(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)

    def run(x):
        y = ours(shift(x) if shifted == "input" else x, *layout)
        if shifted == "gradient":
            y.register_hook(shift)
        return y

    check_against(
        run, lambda x: pack(list(map(alone, unpack(x, layout[0])))), [pack(images)], backend
    )


def test_ceil_mode_on_an_image_smaller_than_the_kernel(backend):
    images = random_images(((2, 2), (5, 4)), 3)
    check_map(*maximum(padding=(0, 0), ceil_mode=True), images, backend)
    check_map(*average(padding=(0, 0), ceil=True), images, backend)


@pytest.mark.parametrize("channels", [3, 40])
def test_ties_and_nans_follow_pytorch(backend, channels):
    choices = torch.tensor([0, -0.0, 1, 1, float("nan"), *[-float("inf")] * 12])
    images = [choices[torch.randint(17, (channels, *size))] for size in SIZES]
    for ours, alone in (maximum(), adaptive("adaptive_max_pool2d")):
        check_map(ours, alone, images, backend)
        expected = [alone(image) for image in images]
        actual = ours(pack(images).to(backend.device), *geometry(images, expected))
        assert_close(actual.nan_to_num().signbit(), pack(expected).nan_to_num().signbit())


@each_pool
@pytest.mark.parametrize("channels", [3, 8])
def test_nan_stays_in_its_image(backend, pair, channels):
    check_isolation(*pair, backend, channels)


def test_a_window_for_each_image(backend):
    images = random_images(((5, 7), (4, 4), (9, 3)), 8)
    kernels, pads = [(5, 7), (2, 3), (3, 1)], [(0, 0, 0, 0), (0, 1, 1, 0), (0, 0, 1, 2)]
    windows = torch.tensor([[h, 2, 1, *p[2:], w, 2, 1, *p[:2]] for (h, w), p in zip(kernels, pads)])
    for ours, alone, fill, rest in [
        (pool.max_pool, F.max_pool2d, -float("inf"), ()),
        (pool.avg_pool, F.avg_pool2d, 0, (True, None)),
    ]:

        def each(images, alone=alone, fill=fill):
            return [alone(F.pad(i, p, value=fill), k, 2) for i, k, p in zip(images, kernels, pads)]

        layout = geometry(images, each(images))
        check_against(
            lambda x, ours=ours, layout=layout, rest=rest: ours(x, *layout, windows, *rest),
            lambda x, each=each, layout=layout: pack(each(unpack(x, layout[0]))),
            [pack(images)],
            backend,
        )


def small_batch(alone):
    images = random_images(((3, 4), (1, 1), (5, 2)), 2)
    return pack(images), *geometry(images, [alone(image) for image in images])


@each_pool
def test_derivatives(pair):
    x, *layout = small_batch(pair[1])
    check_derivatives(lambda x: pair[0](x, *layout), x)


def test_opcheck():
    x, sizes, out_sizes, _ = batch = small_batch(maximum()[1])
    window = window_of((3, 3), (2, 2), (1, 1))
    y, indices = ops.max_pool2d(*batch, None, window, True)
    assert ops.max_pool2d(*batch, None, window, False)[1].numel() == 0
    x.requires_grad_()
    torch.library.opcheck(ops.max_pool2d, (*batch, None, window, True))
    torch.library.opcheck(ops.avg_pool2d, (*batch, False, torch.tensor([window] * 3), [], True, 2))
    back = y.requires_grad_(), out_sizes, sizes, len(x), True
    torch.library.opcheck(ops.max_pool2d_route, (*back, indices, None, window))


def test_bad_arguments():
    x, sizes, out_sizes, out_pixels = batch = small_batch(maximum()[1])
    window = window_of((3, 3), (2, 2), (1, 1))
    windows = torch.tensor([window, [0] * 10, window])
    dilated = window_of((2, 2), (2, 2), (1, 1), (2, 2))
    for call, message in [
        (lambda: pool.max_pool(x, sizes, sizes, len(x), window), "image 0 of 3x4 into 3x4"),
        (lambda: pool.max_pool(x, sizes, out_sizes[:1], 4, window), "3 input sizes but 1"),
        (lambda: pool.max_pool(x, sizes, out_sizes, out_pixels + 1, window), "add up to"),
        (lambda: pool.max_pool(*batch, window[1:]), "10 fields"),
        (lambda: pool.max_pool(*batch, windows[:2]), r"shape \[3, 10\]"),
        (lambda: pool.max_pool(*batch, windows), "positive.*image 1"),
        (lambda: pool.avg_pool(*batch, window, True, 0), "divisor"),
        (lambda: pool.avg_pool(*batch, dilated, True, None), "dilation"),
        (lambda: pool.route(*batch, False, x.int(), None, window), "indices has shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
