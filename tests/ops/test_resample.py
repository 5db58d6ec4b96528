import random

import pytest
import torch
import torch.nn.functional as F

from oracle import FLOAT_TYPES, assert_close, pack, random_images
from packed_ops import (
    check_against,
    check_derivatives,
    check_isolation,
    check_map,
    geometry,
    random_sizes,
    unpack,
)
from torchragged._ops import resample

ops = torch.ops.torchragged
SIZES = ((4, 6), (10, 8), (6, 4))


def resize(mode, size=None, scales=None, align_corners=None):
    def alone(image):
        options = size, scales, mode.split()[-1], align_corners, None, "antialiased" in mode
        return F.interpolate(image[None], *options)[0]

    return lambda *batch: resample.resize(*batch, mode, align_corners, scales), alone


def pad(mode, amounts=(2, 1, -1, 3), fill=0):
    origin = -amounts[2], -amounts[0]
    return (
        lambda *batch: resample.reframe(*batch, origin, (1, 1), mode, fill),
        lambda image: F.pad(image, amounts, mode, fill or None),
    )


def shuffle(name, factor=2):
    return (
        lambda *batch: getattr(resample, name)(*batch, factor),
        lambda image: getattr(F, name)(image, factor),
    )


COPIES = {
    "nearest": resize("nearest", scales=(2.0, 2.0)),
    "nearest-exact": resize("nearest-exact", size=(5, 9)),
    "constant": pad("constant", fill=1),
    "reflect": pad("reflect"),
    "replicate": pad("replicate"),
    "circular": pad("circular", (2, 1, 0, 3)),
    "shuffle": shuffle("pixel_shuffle"),
    "unshuffle": shuffle("pixel_unshuffle"),
}
MAPS = COPIES | {
    "bilinear": resize("bilinear", scales=(2.0, 2.0)),
    "bicubic": resize("bicubic", size=(7, 5), align_corners=True),
    "antialiased bilinear": resize("antialiased bilinear", size=(3, 7)),
    "antialiased bicubic": resize("antialiased bicubic", scales=(1.5, 0.6)),
}
each_map = pytest.mark.parametrize("pair", MAPS.values(), ids=MAPS)


@each_map
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_matches_each_image_alone(backend, pair, dtype):
    for channels in (12, 32):
        check_map(*pair, random_images(SIZES, channels, dtype), backend)


@each_map
def test_images_shared_between_threads(backend, pair):
    check_map(*pair, random_images(((4, 4), (14, 130), (6, 4)), 20, torch.float32), backend)


@pytest.mark.parametrize("pair", COPIES.values(), ids=COPIES)
def test_copies_take_any_type(backend, pair):
    ours, alone = pair
    images = [torch.randint(3, (4, *size)).float() for size in SIZES]
    expected = [alone(image) for image in images]
    for dtype in (torch.bool, torch.uint8, torch.int16, torch.int64, torch.complex128):
        actual = ours(pack(images).to(backend.device, dtype), *geometry(images, expected))
        assert_close(actual, pack(expected).to(dtype))


@pytest.mark.parametrize("seed", range(16))
def test_random_interpolation(backend, seed):
    rng = random.Random(seed)
    images = random_images(random_sizes(rng, 1 + seed % 2 * 3), rng.choice([1, 3, 8]))
    size = None if seed % 2 else (rng.randint(1, 30), rng.randint(1, 30))
    scales = None if size else tuple(rng.choice([0.3, 0.5, 1.0, 1.3, 1.7, 3.0]) for _ in "yx")
    for mode in ("bilinear", "bicubic"):
        check_map(*resize(mode, size, scales, rng.random() < 0.4), images, backend)


@pytest.mark.parametrize("seed", range(16))
def test_random_antialiasing(backend, seed):
    rng = random.Random(seed)
    images = random_images(random_sizes(rng, 1 + seed % 2 * 6), rng.choice([1, 3, 8]))
    size = None if seed % 2 else (rng.randint(1, 20), rng.randint(2, 20))
    scales = None if size else tuple(rng.choice([0.3, 0.5, 1.0, 1.3, 1.7, 3.0]) for _ in "yx")
    for mode in ("antialiased bilinear", "antialiased bicubic"):
        check_map(*resize(mode, size, scales, rng.random() < 0.3), images, backend)


@pytest.mark.parametrize("mode", ["antialiased bilinear", "antialiased bicubic"])
def test_antialiasing_to_one_column(backend, mode):
    """PyTorch gets that wrong on the CPU, but not its mirror image."""
    ours, mirrored = resize(mode)[0], resize(mode, (1, 3))[1]
    images = random_images(((7, 1), (8, 5), (2, 40)), 3)
    check_map(ours, lambda image: mirrored(image.mT.contiguous()).mT, images, backend)


@pytest.mark.parametrize("mode", resample.INTERPOLATIONS)
@pytest.mark.parametrize("size", [(32, 64), (2, 1)])
def test_extreme_ratios(backend, mode, size):
    if "antialiased" in mode and size[1] == 1:
        size = 2, 2  # See above.
    check_map(
        *resize(mode, size), random_images(((1, 1), (2, 4), (1, 256)), 8, torch.float32), backend
    )


@pytest.mark.parametrize("name", ["nearest", "bilinear", "reflect", "circular"])
def test_rows_longer_than_a_tile(backend, name):
    check_map(*MAPS[name], random_images(((4, 70),), 264, torch.float32), backend)


def test_a_scale_that_leaves_the_size_unchanged(backend):
    images = random_images(SIZES, 3)
    check_map(*resize("bilinear", scales=(1.05, 1.05)), images, backend)
    # PyTorch's bicubic gradient ignores such a scale although its output does not.
    ours, alone = resize("bicubic", scales=(1.05, 1.05))
    x, layout = pack(images).to(backend.device), geometry(images, images)
    assert_close(ours(x, *layout), pack([alone(image) for image in images]))
    check_derivatives(lambda x: ours(x, *layout), x)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("scale", [None, 0.7, 1.01, 1.1, 2.01, 2.3, 1 / 3])
def test_nearest_picks_the_pixel_that_pytorch_picks(backend, mode, scale):
    rng = random.Random(0)
    images = [torch.randn(4, 1, width) for width in range(3, 100, 1 + (backend.name == "emulator"))]
    scales = scale and (1.0, scale)
    layout = torch.channels_last  # As a batch's images are; PyTorch's other kernel differs from it.
    sizes = [None if scale else (1, rng.randint(1, 150)) for _ in images]
    given = [image[None].clone(memory_format=layout).requires_grad_() for image in images]
    expected = [F.interpolate(i, size, scales, mode)[0] for i, size in zip(given, sizes)]
    x = pack(images).to(backend.device).requires_grad_()
    actual = resample.resize(x, *geometry(images, expected), mode, None, scales)
    assert torch.equal(actual.cpu(), pack(expected))
    grad = torch.randn_like(actual)
    wanted = torch.autograd.grad(pack(expected), given, grad.cpu())
    assert_close(torch.autograd.grad(actual, x, grad)[0], pack([image[0] for image in wanted]))


@pytest.mark.parametrize("seed", range(12))
def test_random_frames(backend, seed):
    """Padding and then slicing, forwards or backwards, from an origin per image."""
    rng = random.Random(seed)
    mode = resample.BORDERS[seed % 4]
    images = random_images(random_sizes(rng), rng.choice([1, 3, 8]), torch.float32)
    step = [rng.choice([-3, -1, 1, 1, 2]) for _ in "yx"]
    amounts, origins = [], []
    for image in images:
        height, width = image.shape[1:]
        most = {"reflect": -1, "circular": 0}.get(mode, 4)
        left, right, top, bottom = (
            rng.randint(0, n + most) for n in (width, width, height, height)
        )
        amounts.append((left, right, top, bottom))
        y, x = (-top, height - 1 + bottom)[step[0] < 0], (-left, width - 1 + right)[step[1] < 0]
        origins.append((y, x))

    def each(images):
        fill = -float("inf") if mode == "constant" else None
        padded = [F.pad(image, own, mode, fill) for image, own in zip(images, amounts)]
        flipped = [image.flip([d + 1 for d in (0, 1) if step[d] < 0]) for image in padded]
        return [image[:, :: abs(step[0]), :: abs(step[1])] for image in flipped]

    layout = geometry(images, each(images))
    check_against(
        lambda x: resample.reframe(x, *layout, torch.tensor(origins), step, mode, -float("inf")),
        lambda x: pack(each(unpack(x, layout[0]))),
        [pack(images)],
        backend,
    )


def test_roll_goes_round_any_number_of_times(backend):
    check_map(
        lambda *batch: resample.reframe(*batch, (-23, 2**40), (1, 1), "circular", 0),
        lambda image: image.roll((23, -(2**40)), (1, 2)),
        random_images(SIZES, 3),
        backend,
    )


def test_fill_keeps_every_bit_of_an_integer(backend):
    x, fill = torch.ones(1, 1, dtype=torch.int64, device=backend.device), 2**63 - 1
    sizes = torch.tensor([[1, 1]]), torch.tensor([[1, 2]])
    assert resample.reframe(x, *sizes, 2, (0, 0), (1, 1), "constant", fill).tolist() == [
        [1],
        [fill],
    ]


@pytest.mark.parametrize("factor, channels", [(1, 5), (2, 3), (2, 16), (3, 1), (3, 8), (4, 2)])
def test_shuffle_factors(backend, factor, channels):
    images = random_images(((2, 3), (1, 1), (5, 4)), channels * factor**2, torch.float16)
    check_map(*shuffle("pixel_shuffle", factor), images, backend)


@each_map
def test_nan_stays_in_its_image(backend, pair):
    check_isolation(*pair, backend, 12, SIZES)


def small_batch(alone):
    images = random_images(((4, 4), (6, 4)), 4)
    return pack(images), *geometry(images, [alone(image) for image in images])


@each_map
def test_derivatives(pair):
    x, *layout = small_batch(pair[1])
    check_derivatives(lambda x: pair[0](x, *layout), x)


def test_opcheck():
    x, *layout = small_batch(MAPS["shuffle"][1])
    batch = x.requires_grad_(), *layout, False
    origins, fill = torch.tensor([[0, -1], [2, 1]]), torch.tensor(2.0).double()
    torch.library.opcheck(ops.resize, (*batch, 2, False, 2.0, None))
    torch.library.opcheck(ops.reframe, (*batch, origins, [], [1, -1], 0, fill))
    torch.library.opcheck(ops.pixel_shuffle, (*batch, 2))


def test_bad_arguments():
    batch = x, sizes, _, _ = small_batch(MAPS["shuffle"][1])
    wide = x, sizes, sizes + 1, 60
    origins = torch.tensor([[0, 0], [0, -4]])
    for call, message in [
        (lambda: resample.reframe(*wide, origins, (1, 1), "reflect", 0), "image 1 is 6x4; refl"),
        (lambda: resample.reframe(*wide, (0, -5), (1, 1), "circular", 0), "image 0 is 4x4; circ"),
        (lambda: resample.reframe(*wide, (2**62, 0), (1, 1), "constant", 0), "too far"),
        (lambda: resample.reframe(*wide, (0, 0), (2**62, 1), "replicate", 0), "too far"),
        (lambda: resample.reframe(*wide, (0, 0), (0, 1), "constant", 0), "steps other than 0"),
        (lambda: resample.reframe(*wide, (0,), (1, 1), "constant", 0), "origin of 2 numbers"),
        (lambda: resample.reframe(*wide, origins[:1], (1, 1), "constant", 0), "origins must be"),
        (lambda: resample.reframe(*wide, (0, 0), (1, 1), "wrap", 0), "unknown mode"),
        (lambda: ops.reframe(*wide, False, None, [0, 0], [1, 1], 0, x), "fill must be"),
        (lambda: resample.resize(*wide, "bilinear", False, (1e-30, 1.0)), "out of range"),
        (lambda: resample.resize(*wide, "nearest", False, (float("nan"), 1.0)), "out of range"),
        (lambda: resample.resize(x.int(), *wide[1:], "bicubic", False, None), "expected dtype"),
        (lambda: ops.resize(*wide, False, 7, False, None, None), "unknown mode"),
        (lambda: resample.pixel_shuffle(*batch, 3), "4 channels do not divide"),
        (lambda: resample.pixel_shuffle(*batch, 0), "factor must be"),
        (lambda: resample.pixel_unshuffle(*wide, 2), "image 0 of 4x4 into 5x5"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("size", [(5, 5), (5, 10), (3, 5)])
def test_bilinear_keeps_a_nan_in_place_along_a_side_that_stays(backend, size):
    image = torch.randn(1, 5, 5)
    image[0, 2, 2] = torch.nan
    expected = [F.interpolate(image[None].double(), size, mode="bilinear")[0]]
    x = pack([image]).to(backend.device)
    actual = resample.resize(x, *geometry([image], expected), "bilinear", False, None)
    assert_close(actual, pack(expected))
