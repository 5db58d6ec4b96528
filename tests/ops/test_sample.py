"""grid_sample, affine_grid, coordinates and RoIAlign, on every set of kernels."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from alone import batch, check_alone
from ops.test_conv_cuda import after_zeros
from torchvision.ops import roi_align

import torchragged
from emulator import harness
from oracle import FLOAT_TYPES, TOLERANCE, assert_close
from torchragged import RaggedBatch, _backends
from torchragged._backends import instruction_set
from torchragged._ops import sample as ops
from torchragged._ops.sample import MODES, PADDINGS

# The cubic's slopes in a single pixel are 0 but for rounding, which nothing can be compared with.
SIZES = (5, 7), (2, 1), (13, 9), (1, 6), (4, 2)
GRIDS = (3, 4), (9, 8), (1, 1), (2, 5), (6, 1)
DEPTHS = (3, 4, 5), (1, 1, 1), (2, 1, 6), (4, 3, 2)


def points(*shape):
    """Also far outside. No type rounds them, and none lies on a pixel's center or edge."""
    return (torch.randint(-64, 64, shape).double() * 2 + 1) / 64


def grids(sizes=GRIDS):
    return RaggedBatch.from_images([points(2, *size) for size in sizes]).permute(0, 2, 3, 1)


def volumes(sizes=DEPTHS, channels=3):
    return RaggedBatch.from_volumes([torch.randn(channels, *size).double() for size in sizes])


def sampler(mode="bilinear", padding="zeros", corners=False):
    return partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=corners)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_every_setting(backend, mode, padding, corners):
    function = sampler(mode, padding, corners)
    check_alone(function, batch(SIZES, 3), grids(), device=backend.device)
    if mode != "bicubic":
        check_alone(function, volumes(), points(4, 2, 3, 5, 3), device=backend.device)


@pytest.mark.parametrize("channels", [2, 47])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(("mode", "padding"), list(zip(MODES, PADDINGS)))
def test_dtypes_and_channels(backend, mode, padding, dtype, channels):
    operands = batch(SIZES[:3], channels), grids(GRIDS[:3])
    check_alone(sampler(mode, padding), *operands, device=backend.device, dtype=dtype)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_points_that_are_not_finite_or_far_away(backend, mode, padding):
    odd = torch.tensor([math.nan, math.inf, -math.inf, 2.0**70, -(2.0**40), 0.3]).double()
    grid = torch.cartesian_prod(odd, odd).expand(len(SIZES) + 1, 1, -1, -1)
    x = batch([*SIZES, (1, 1)], 2).to(backend.device).requires_grad_()
    output = sampler(mode, padding, True)(x, grid.to(backend.device))
    (grad,) = torch.autograd.grad(output, x, torch.ones_like(output))
    assert grad.shape[:2] == x.shape[:2]
    # Rounding decides where a reflection from so far away lands.
    kept = (grid[0, 0].abs().nan_to_num(0, 0).amax(1) < 1) | (padding != "reflection")
    for actual, image in zip(output, x.cpu(), strict=True):
        expected = sampler(mode, padding, True)(image[None], grid[:1])[0]
        assert_close(actual[..., kept], expected[..., kept])


def test_nearest_rounds_ties_to_even(backend):
    halves = torch.arange(-10, 11).double() / 8
    grid = torch.cartesian_prod(halves, halves).expand(2, 1, -1, -1)
    check_alone(sampler("nearest"), batch([(4, 8), (8, 2)], 1), grid, device=backend.device)


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_volume_reads_zero_at_a_point_that_is_not_finite(backend, mode):
    grid = torch.tensor([[math.nan, 0, 0], [0, math.inf, 0], [0, 0, -math.inf]]).double()
    grid = grid.expand(len(DEPTHS), 1, 1, 3, 3).to(backend.device)
    assert not sampler(mode)(volumes().to(backend.device), grid).any()


@pytest.mark.parametrize("mode", MODES)
def test_an_image_of_nans_reaches_no_other(backend, mode):
    images = [torch.randn(3, *size) for size in SIZES[:3]]
    images[1] += math.nan
    x = RaggedBatch.from_images(images).to(backend.device).requires_grad_()
    grid = points(3, 8, 8, 2).float().to(backend.device).requires_grad_()
    y = sampler(mode)(x, grid)
    results = y, *torch.autograd.grad(y, (x, grid), y.detach())
    for result, spoilt in zip(results, [True, True, mode != "nearest"]):
        assert [bool(part.isnan().any()) for part in result] == [False, spoilt, False]


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_derivatives_of_higher_order(mode, padding):
    def function(values, grid):
        x = RaggedBatch.from_packed(values, [(2, 3), (4, 2)])
        return sampler(mode, padding)(x, grid)

    def gradients(*operands):
        return torch.autograd.grad(function(*operands).sin().sum(), operands, create_graph=True)

    operands = torch.randn(14, 2).double().requires_grad_(), points(2, 2, 3, 2).requires_grad_()
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)
    assert torch.autograd.gradgradcheck(gradients, operands, fast_mode=True)


def test_second_derivatives_on_every_back_end(backend):
    def gradient(x, grid):
        y = sampler("bicubic", "reflection")(x, grid)
        return torch.autograd.grad(y, (x, grid), y, create_graph=True)

    operands = batch(SIZES, 2), points(len(SIZES), 2, 3, 2)
    results = []
    for device in backend.device, None:
        x, grid = (operand.to(device or "cpu").requires_grad_() for operand in operands)
        if device is None:
            pairs = [gradient(image[None], own[None]) for image, own in zip(x, grid)]
            total = sum(part.square().sum() for pair in pairs for part in pair)
        else:
            total = sum(part.square().sum() for part in gradient(x, grid))
        results.append(torch.autograd.grad(total, grid)[0])
    assert_close(*results)


def test_operands_of_any_strides_and_no_points(backend):
    x = batch(SIZES, 6).to(backend.device).requires_grad_()
    check_alone(lambda x, g: sampler()(x[:, ::2], g[..., ::2]), x, points(5, 2, 3, 4))
    empty = sampler()(x, points(5, 0, 3, 2).to(backend.device))
    assert empty.shape == (5, 6, 0, 3)
    assert not torch.autograd.grad(empty.sum(), x)[0].values().any()
    some = grids().to(backend.device)[:, 2:]  # Which leaves two images no points.
    y = sampler()(x, some)
    for actual, image, grid in zip(y, x, some, strict=True):
        assert_close(actual, sampler()(image[None], grid[None])[0])
    (grad,) = torch.autograd.grad(y.sum(), x)
    assert [bool(part.any()) for part in grad][2:4] == [False, False]


def boxes_in(sizes, count, seed=0):
    """In no order. Some leave their image, have no area or have their corners swapped."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        index = rng.randrange(len(sizes))
        height, width = sizes[index]
        x, y = (rng.randint(-8, 8 * side) / 8 + 1 / 64 for side in (width, height))
        extent = [rng.choice([0, -1, 0.625, side / 2, side + 3]) for side in (width, height)]
        rows.append([index, x, y, x + extent[0], y + extent[1]])
    return torch.tensor(rows, dtype=torch.float64).view(count, 5)


def check_boxes(backend, x, boxes, dtype=torch.float64, **options):
    ours = x.to(backend.device, dtype).detach().requires_grad_()
    wide = torch.promote_types(dtype, torch.float32)
    actual = roi_align(ours, boxes.to(backend.device, wide), **options)
    assert type(actual) is torch.Tensor and actual.dtype == dtype and actual.is_contiguous()
    cotangent = torch.randn_like(actual)
    (grad,) = torch.autograd.grad(actual, ours, cotangent)
    for index, image in enumerate(ours.detach().cpu().double()):
        own, image = boxes[:, 0] == index, image[None].contiguous().requires_grad_()
        expected = roi_align(image, [boxes[own, 1:]], **options)
        assert_close(actual[own].double(), expected, TOLERANCE[dtype])
        wanted = torch.autograd.grad(expected, image, cotangent[own].cpu().double())[0]
        assert_close(grad[index], wanted[0])


needs_torchvisions_library = pytest.mark.hardware  # The stand-in cannot load it.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("ratio", [-1, 2])
@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_boxes_pool_as_on_the_cpu(backend, ratio, dtype):
    """The next tests hold the CPU's kernels to torchvision's."""
    x, boxes = batch(SIZES, 35), boxes_in(SIZES, 40)
    cotangent = torch.randn(40 * 6, 35, dtype=torch.float64)

    def pooled(device, dtype):
        values = x.values().to(device, dtype).detach().requires_grad_()
        layer = x.image_sizes, len(values), False, 2, 3, 1.0, ratio, True
        y = ops.pool_boxes(values, boxes.to(device, dtype), *layer)
        return y, *torch.autograd.grad(y, values, cotangent.to(device, dtype).view_as(y))

    actual = pooled(backend.device, dtype)
    _backends.use_defaults()
    with _backends.options(emulated=0):
        expected = pooled("cpu", torch.float64)
    for pair in zip(actual, expected):
        assert_close(*pair)


@needs_torchvisions_library
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 1, 3])
def test_roi_align(backend, ratio, aligned):
    boxes = boxes_in(SIZES, 200)
    boxes[:, 1:] *= 4
    options = {"spatial_scale": 0.25, "sampling_ratio": ratio, "aligned": aligned}
    check_boxes(backend, batch(SIZES, 3), boxes, output_size=(2, 3), **options)


@needs_torchvisions_library
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_roi_align_in_every_dtype(backend, dtype):
    sizes = (5, 7), (2, 3)
    check_boxes(backend, batch(sizes, 303), boxes_in(sizes, 6), dtype, output_size=2)
    check_boxes(backend, batch(sizes, 1), boxes_in(sizes, 0), dtype, output_size=2)


@needs_torchvisions_library
def test_boxes_that_are_huge_or_not_finite(backend):
    x = torch.ones_like(batch(SIZES[:2], 1)).to(backend.device).requires_grad_()
    corners = [[0, 0, 1e9, 1e9], [-1e30, -1e30, 1e30, 1e30], [0, math.nan, 2, 2]]
    corners += [[0, 0, math.inf, 2], [-math.inf, 0, 2, 2]]
    boxes = F.pad(torch.tensor(corners).double(), (1, 0)).to(backend.device)
    y = roi_align(x, boxes, 2)
    assert y[0, 0, 0, 0].item() == pytest.approx(5 * 7 / 5e8**2) and not y[0, 0, 1].any()
    assert y[1].isfinite().all() and y[2:].isnan().all()
    (grad,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert grad[0].isfinite().all() and not grad[1].any()


def test_roi_align_has_second_derivatives():
    def function(values):
        return roi_align(RaggedBatch.from_packed(values, sizes), boxes_in(sizes, 5), 2)

    sizes = (2, 3), (4, 2)
    values = torch.randn(14, 2).double().requires_grad_()
    assert torch.autograd.gradgradcheck(function, values, fast_mode=True)


def beyond_32_bits(device):
    """A small image alone, and after one of more than 2**31 elements that is never touched."""
    tail, sizes = torch.randn(15, 512).bfloat16().to(device), [(1 << 11, (1 << 11) + 1), (3, 5)]
    huge = after_zeros(math.prod(sizes[0]), tail, device)
    return RaggedBatch.from_packed(tail, sizes[1:]), RaggedBatch.from_packed(huge, sizes)


@pytest.mark.parametrize(
    "backend",
    [instruction_set(), "emulator", pytest.param("cuda", marks=pytest.mark.hardware)],
    indirect=True,
)
def test_reading_beyond_32_bits(backend):
    grid, box = points(1, 2, 3, 2).bfloat16(), torch.tensor([[0.5, 0.25, 4, 2.5]])
    results = []
    for x in beyond_32_bits(backend.device):
        own = grid.repeat(len(x), 1, 1, 1).to(x.device).requires_grad_()
        y = sampler()(x, own)
        pooled = roi_align(x, [box.to(x.device)] * len(x), 2)
        results.append([y[-1], torch.autograd.grad(y, own, y)[0][-1], pooled[-1]])
    assert all(map(torch.equal, *results))


@pytest.mark.slow
def test_cuda_gradients_beyond_32_bits():
    grad, grid, results = torch.randn(4, 512), points(4, 2).float(), []
    for x in beyond_32_bits("cpu"):
        sizes, pixels = x.image_sizes, len(x.values())
        counts = torch.tensor([[0, 0], [2, 2]])[-len(x) :]
        box = torch.tensor([[len(x) - 1, 0.5, 0.25, 4, 2.5]])
        with harness.emulated(emulator_last_blocks=3):
            # Each result takes 8 GiB of addresses, and only the memory of its last rows.
            spread = torch.ops.torchragged.spread_samples
            first = spread(grad, grid, sizes, counts, [0] * 5, pixels)[-15:].clone()
            second = ops.pool_boxes(grad, box, sizes, pixels, True, 2, 2, 1.0, 2, False)[-15:]
            results.append([first, second.clone()])
    assert all(map(torch.equal, *results)) and all(part.any() for part in results[0])


def _input_gradients():
    sizes = (150, 141), (2, 3), (90, 77)
    torch.manual_seed(0)
    x = batch(sizes, 4, torch.float32).requires_grad_()
    outputs = [
        sampler("bicubic", "border")(x, torch.randn(3, 40, 40, 2)),
        roi_align(x, boxes_in(sizes, 50).float(), 3),
    ]
    return [torch.autograd.grad(y, x, torch.randn_like(y))[0].values() for y in outputs]


def test_gradients_have_the_same_bits_on_any_number_of_threads():
    threads, results = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(_input_gradients())
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


def test_gradients_have_the_same_bits_in_any_order_of_cuda_threads():
    x, results = batch(SIZES, 40, torch.float32).requires_grad_(), []
    grid, boxes = torch.randn(5, 6, 6, 2).requires_grad_(), boxes_in(SIZES, 40).float()
    for backwards in 0, 1:
        with harness.emulated(emulator_reversed=backwards):
            total = sampler(padding="border")(x, grid).square().sum() + roi_align(x, boxes, 2).sum()
            grads = torch.autograd.grad(total, (x, grid))
        results.append([grads[0].values(), grads[1]])
    assert all(map(torch.equal, *results))


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_affine_grid(backend, dtype, corners):
    def function(x, theta):
        return F.affine_grid(theta, x.shape, align_corners=corners)

    for x, sides in (batch(SIZES), 2), (volumes(), 3):
        theta = torch.randn(len(x), sides, sides + 1).double()
        check_alone(function, x > 0, theta, device=backend.device, dtype=dtype)


@pytest.mark.parametrize("corners", [False, True])
def test_the_identity_warp_has_torchs_gradient(corners):
    """Every point then lies on a kink, where a last bit decides the slope."""

    def function(x, theta):
        return sampler(corners=corners)(x, F.affine_grid(theta, x.size(), corners))

    if not torch.backends.cpu.get_cpu_capability()[:3] == instruction_set()[:3].upper() == "AVX":
        pytest.skip("the two may round differently unless both fuse their multiply-adds")
    sizes = (5, 7), (28, 28), (13, 30), (50, 3)
    check_alone(function, batch(sizes, 2), torch.eye(2, 3).double().repeat(4, 1, 1))


@pytest.mark.parametrize("sides", [1, 2, 3])
def test_coordinates(backend, sides):
    items = [torch.zeros(2, *size[-sides:]).double() for size in DEPTHS]
    pack = [RaggedBatch.from_signals, RaggedBatch.from_images, RaggedBatch.from_volumes][sides - 1]
    x = pack(items).to(backend.device)
    for options, line in [
        ({}, lambda n: torch.arange(n).double()),
        ({"dtype": torch.int64}, torch.arange),
        ({"normalized": True}, lambda n: (torch.arange(n).double() * 2 + 1) / n - 1),
        (
            {"normalized": True, "align_corners": True},
            lambda n: torch.linspace(-1, 1, n, dtype=torch.float64) * (n > 1),
        ),
    ]:
        xy, ij = (torchragged.coordinates(x, indexing=order, **options) for order in ("xy", "ij"))
        for index, item in enumerate(items):
            expected = torch.stack(torch.meshgrid(*map(line, item.shape[1:]), indexing="ij"))
            assert ij.dtype == expected.dtype
            assert_close(ij[index], expected)
            assert_close(xy[index], expected.flip(0))
            plain = item.expand(2, *item.shape).to(backend.device)
            assert_close(torchragged.coordinates(plain, **options)[1], expected.flip(0))


@pytest.mark.parametrize(
    "name", ["sample", "sample_slopes", "spread_samples", "affine_grid", "pool_boxes"]
)
def test_opcheck(name):
    x, grad, grid = (torch.randn(shape) for shape in [(14, 3), (5, 3), (5, 2)])
    sizes, counts = torch.tensor([[[2, 3], [4, 2]], [[1, 2], [3, 1]]])
    points = grid, sizes, counts, [0, 1, 0, 0, 0]
    boxes = boxes_in(sizes.tolist(), 3).float()
    arguments = {
        "sample": (x.half().requires_grad_(), *points),
        "sample_slopes": (x, grad, *points),
        "spread_samples": (grad.clone().requires_grad_(), *points, 14),
        "affine_grid": (torch.randn(2, 6).requires_grad_(), sizes, 14, ops.EDGES),
        "pool_boxes": (x.half().requires_grad_(), boxes, sizes, 14, False, 2, 3, 1.0, 2, True),
    }
    checks = "test_schema", "test_faketensor", "test_autograd_registration"
    torch.library.opcheck(getattr(torch.ops.torchragged, name), arguments[name], test_utils=checks)
