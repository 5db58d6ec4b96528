"""nn.Resize, against torchvision's v2.Resize on each image alone."""

import math
import pickle
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from alone import batch, check_alone
from ops.test_conv_cuda import after_zeros
from torchvision import tv_tensors
from torchvision.transforms import v2

from oracle import FLOAT_TYPES, assert_close, pack
from torchragged import RaggedBatch
from torchragged.nn import Resize

SIZES = (37, 50), (8, 8), (70, 9), (8, 21), (3, 4)
RULES = [{"size": 8}, {"size": [11], "max_size": 20}, {"size": None, "max_size": 40}]
RULES.append({"size": (8, 21)})
LANCZOS = ["lanczos"] if hasattr(v2.InterpolationMode, "LANCZOS") else []
FILTERS = [(mode, True) for mode in ["bilinear", "bicubic", *LANCZOS]]
FILTERS += [("bilinear", False), ("bicubic", False), ("nearest", True), ("nearest-exact", True)]


def photos(sizes=SIZES, channels=3):
    return [torch.randint(256, (channels, *size), dtype=torch.uint8) for size in sizes]


def assert_each_equal(actual, images, alone):
    for result, image in zip(actual, images, strict=True):
        assert_close(result, alone(image))


def theirs(mode="bilinear", **options):
    return v2.Resize(interpolation=v2.InterpolationMode(mode), **options)


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize(("mode", "antialias"), FILTERS)
def test_floats_and_their_gradients(mode, antialias, rule):
    ours = Resize(**rule, interpolation=mode, antialias=antialias)
    oracle = theirs(mode, **rule, antialias=antialias)
    (output,) = check_alone(lambda x: (ours if type(x) is RaggedBatch else oracle)(x), batch(SIZES))
    assert type(output) is (torch.Tensor if rule == RULES[-1] else RaggedBatch)


@pytest.mark.skipif(not LANCZOS, reason="this torch has no Lanczos filter to compare with")
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_lanczos(backend, dtype):
    def function(x):
        return F.interpolate(x, (5, 6), mode="lanczos", antialias=True)

    check_alone(function, batch([(12, 4), (3, 15)], 3), device=backend.device, dtype=dtype)


@pytest.mark.parametrize(("mode", "antialias"), FILTERS)
def test_bytes_are_torchvisions_own(backend, mode, antialias):
    images = photos()
    for rule in RULES:
        resize = Resize(**rule, interpolation=mode, antialias=antialias)
        oracle = theirs(mode, **rule, antialias=antialias)
        actual = resize(RaggedBatch.from_images(images).to(backend.device))
        if backend.device == "cpu":
            assert_each_equal(actual, images, oracle)
            continue
        for result, image in zip(actual, images, strict=True):
            assert (result.cpu() - oracle(image.double()).clamp(0, 255)).abs().max() < 0.501


@pytest.mark.parametrize("seed", range(12))
def test_bytes_of_random_sizes_channels_and_scales(backend, seed):
    if backend.device != "cpu":
        with pytest.raises(RuntimeError, match="filters uint8 on the CPU only"):
            F.interpolate(RaggedBatch.from_images(photos()).cuda(), 4, mode="bilinear")
        return
    rng = random.Random(seed)
    sizes = [[int(2 ** rng.uniform(2, 8.5)) for _ in range(2)] for _ in range(3)] + [[4, 4]]
    images = photos(sizes, rng.choice([1, 2, 3, 4, 7]))
    options = {
        "mode": rng.choice(["bilinear", "bicubic"]),
        "antialias": seed % 3 > 0,
        "align_corners": seed % 4 == 0,
    }
    for target in {"size": (rng.randint(1, 150), rng.randint(2, 300))}, {"scale_factor": 0.61}:
        actual = F.interpolate(RaggedBatch.from_images(images), **target, **options)
        for result, image in zip(actual, images, strict=True):
            assert_close(result, F.interpolate(image[None], **target, **options)[0])


def test_bytes_beyond_32_bits():
    (image,), sizes = photos([(5, 6)], 64), [(1 << 24, 3), (5, 6)]
    huge = RaggedBatch.from_packed(after_zeros(3 << 24, pack([image]), "cpu"), sizes)
    actual = Resize((2, 3), antialias=False)(huge)
    assert_close(actual[1], v2.Resize((2, 3), antialias=False)(image))


def test_bytes_on_several_threads():
    images, threads = photos([(500, 375), (31, 900), (333, 500)]), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        results = {size: Resize(size)(RaggedBatch.from_images(images)) for size in (7, 224)}
    finally:
        torch.set_num_threads(threads)
    for size, actual in results.items():
        assert_each_equal(actual, images, v2.Resize(size))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_other_integers_round_and_saturate(backend, dtype):
    images = [image.to(dtype) for image in photos(SIZES[1:])]
    limits = torch.iinfo(dtype)
    actual = Resize(5, interpolation="bicubic")(RaggedBatch.from_images(images).to(backend.device))
    assert actual.dtype == dtype
    for result, image in zip(actual, images, strict=True):
        expected = theirs("bicubic", size=5)(image.double()).clamp(limits.min, limits.max)
        assert (result.cpu() - expected).abs().max() < 0.501
    brightest = torch.full((1, 1, 3, 3), limits.max, dtype=dtype, device=backend.device)
    assert Resize(5)(brightest).min() >= limits.max * (1 - 1e-6)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64], ids=str)
@pytest.mark.parametrize("mode", ["bilinear", "nearest-exact"])
def test_masks_take_their_nearest_neighbour(backend, mode, dtype):
    masks = [torch.randint(3, size).to(dtype) for size in SIZES]
    nearest = "nearest" if mode == "bilinear" else mode
    for rule in RULES:
        actual = Resize(**rule, interpolation=mode)(
            RaggedBatch.from_images(masks).to(backend.device)
        )
        assert actual.dtype == dtype
        assert_each_equal(actual[:, None], [mask[None] for mask in masks], theirs(nearest, **rule))


def test_labels_past_float32_stay_exact():
    masks = RaggedBatch.from_images([torch.full(size, 2**60 + 1) for size in SIZES])
    assert (Resize(5)(masks).values() == 2**60 + 1).all()


def test_plain_tensors():
    resize, oracle, (image,) = Resize(6), v2.Resize(6), photos([(9, 14)])
    stack = torch.randn(2, 2, 3, 9, 14).double()
    last = stack[0].contiguous(memory_format=torch.channels_last)
    for plain in image, image[None], stack, stack[0], last, stack[0, 0], stack[:0]:
        assert_close(resize(plain), oracle(plain))
    for mask in image.long(), image[0], image > 99:
        assert_close(resize(mask), oracle(tv_tensors.Mask(mask)).as_subclass(torch.Tensor))


def sizes_after(resize, sizes):
    blank = torch.zeros(sum(map(math.prod, sizes)), dtype=torch.bool)
    return [
        tuple(size) for size in resize(RaggedBatch.from_packed(blank, sizes)).image_sizes.tolist()
    ]


def test_multiples_and_budgets():
    sizes = [(375, 500), (500, 333), (3, 900), (40, 40)]
    assert sizes_after(Resize(multiple_of=32), sizes) == [
        (384, 512),
        (512, 320),
        (32, 896),
        (32, 32),
    ]
    assert sizes_after(Resize(max_pixels=1200), sizes) == [(30, 40), (42, 28), (2, 600), (34, 34)]
    detector = Resize(800, max_size=1333, multiple_of=32)
    assert sizes_after(detector, sizes) == [(800, 1056), (1216, 800), (32, 1312), (800, 800)]
    assert Resize((30, 50), multiple_of=16)(batch()).shape == (3, 4, 32, 48)


@pytest.mark.parametrize("seed", range(20))
def test_limits_always_hold(seed):
    rng = random.Random(seed)
    sizes = [tuple(int(2 ** rng.uniform(0, 9)) for _ in range(2)) for _ in range(30)]
    multiple, longest, budget = rng.choice([1, 7, 16]), rng.randint(41, 300), rng.randint(256, 9000)
    resize = Resize(40, max_size=longest, multiple_of=multiple, max_pixels=budget)
    for (h, w), (height, width) in zip(sizes, sizes_after(resize, sizes)):
        assert height % multiple == width % multiple == 0 < min(height, width)
        assert max(height, width) <= longest and height * width <= budget
        assert (height - width) * (h - w) >= 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "needs a size"),
        ({"size": 0}, ValueError, "size must be 1 to"),
        ({"size": 2.5}, TypeError, "whole numbers"),
        ({"size": torch.tensor([3, 4])}, TypeError, "whole numbers"),
        ({"size": (1, 2, 3)}, ValueError, "one or two numbers"),
        ({"size": (4, 4), "max_size": 9}, ValueError, "no meaning"),
        ({"size": 9, "max_size": 9}, ValueError, "more than size"),
        ({"multiple_of": 8, "max_pixels": 63}, ValueError, "no multiple of 8"),
        ({"size": 4, "interpolation": "box"}, ValueError, "unknown interpolation"),
        ({"size": 4, "interpolation": "lanczos", "antialias": False}, ValueError, "antialias"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        Resize(**options)


def test_bad_images_are_named():
    with pytest.raises(RuntimeError, match="image 1, which is 1x50 here, is too small"):
        Resize(max_size=10)(batch([(5, 5), (1, 50)]))
    with pytest.raises(RuntimeError, match="image 1, which is 0x4 here, is too small"):
        Resize(3)(batch()[:, :, 4:])
    with pytest.raises(RuntimeError, match="image 1, which is 1x50 here, grows past"):
        Resize(2**20)(batch([(5, 5), (1, 50)]))
    with pytest.raises(NotImplementedError, match="Resize where the last two dimensions"):
        Resize(3)(batch().permute(0, 2, 3, 1))


def test_it_pickles_and_shows_its_settings():
    resize = pickle.loads(pickle.dumps(Resize(8, interpolation=v2.InterpolationMode.BICUBIC)))
    assert repr(resize).startswith("Resize(8, max_size=None, interpolation='bicubic'")


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("count", [1, len(SIZES)])
def test_torchvisions_own_takes_a_batch(rule, count):
    """Some images have the right size already, or the right height."""
    images = photos()[:count]
    assert_each_equal(v2.Resize(**rule)(RaggedBatch.from_images(images)), images, v2.Resize(**rule))
    check_alone(theirs("bicubic", **rule), batch(SIZES[:count]))


@pytest.mark.parametrize("order", ["torchragged, torchvision", "torchvision, torchragged"])
@pytest.mark.slow
def test_torchvision_may_be_imported_first_or_last(order):
    script = f"""
import torch, {order}
from torchvision.transforms import v2
x = torchragged.RaggedBatch.from_images([torch.ones(3, 4, 6), torch.ones(3, 8, 4)])
assert v2.Resize(2)(x).image_sizes.tolist() == [[2, 3], [4, 2]]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
