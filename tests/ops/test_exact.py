"""In exact mode, a kernel gives an image the same bits in any batch and with any threads."""

import random
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from ops.test_conv import LAYERS, Layer, random_layer
from ops.test_conv_cuda import Case

import torchragged
from oracle import FLOAT_TYPES, assert_close
from torchragged import RaggedBatch, _backends
from torchragged._ops import scan
from torchragged._ops.activation import ACTIVATIONS
from torchragged.nn import Normalize, functional

on_cuda_kernels = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def exact():
    with torchragged.exact_mode():
        yield


@contextmanager
def workers(count):
    """So many threads, or multiprocessors of the emulated card."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with _backends.options(emulator_multiprocessors=count):
            yield
    finally:
        torch.set_num_threads(before)


def assert_same_bits(actual, expected, what):
    actual, expected = (t.flatten().contiguous().view(torch.uint8) for t in (actual, expected))
    assert torch.equal(actual, expected), what


def check_any_batch(rng, functions, *columns):
    """`columns` hold the images of each argument. Tries them shuffled, and as a slice."""
    count = len(columns[0])

    def batches(order):
        return [RaggedBatch.from_images([images[i] for i in order]) for images in columns]

    for name, function in functions.items():
        with workers(1):
            alone = [function(*batches([index]))[0] for index in range(count)]
        for first in 0, 1:
            order = rng.sample(range(count), count)
            with workers(rng.choice([2, 3, 7])):
                results = function(*(batch[first:] for batch in batches(order)))
            for index, result in zip(order[first:], results, strict=True):
                assert_same_bits(result, alone[index], f"{name}, image {index} in {order}")


def noise(backend, dtype, *shape):
    return torch.randn(shape).to(backend.device, dtype)


def check_convolutions(rng, backend, layer, dtype):
    weight = noise(backend, dtype, layer.outputs, layer.inputs // layer.groups, *layer.kernel)
    weight /= weight[0].numel() ** 0.5
    if layer.channels_last:
        weight = weight.contiguous(memory_format=torch.channels_last)
    bias = noise(backend, dtype, layer.outputs)
    padding = max(layer.padding[2:]), max(layer.padding[:2])
    shape = layer.stride, padding, layer.dilation, layer.groups
    images = [noise(backend, dtype, layer.inputs, *size) for size in layer.sizes]
    outputs = [F.conv2d(i.cpu().float(), weight.cpu().float(), None, *shape) for i in images]
    residuals = [noise(backend, dtype, *output.shape) for output in outputs]
    functions = {
        "convolution": lambda x, r: functional.conv2d(
            x, weight, bias, *shape, residual=r, activation=layer.activation
        ),
        "pooled": lambda x, r: functional._convolve(
            2, x, (weight, bias, *shape), r, layer.activation, pooled=True
        ),
        "transposed": lambda x, r: F.conv_transpose2d(
            r, weight, None, layer.stride, 0, 0, layer.groups, layer.dilation
        ),
    }
    check_any_batch(rng, functions, images, residuals)


def with_larger_images(rng, backend, sizes):
    """The CPU's threads need more work to wake than the emulator can afford."""
    sides = (8, 12) if backend.name == "emulator" else (40, 70)
    return [*sizes, *((rng.randint(*sides), rng.randint(*sides)) for _ in range(2))]


KINDS = {
    **{name: LAYERS[name] for name in ("3x3 odd channels", "stem", "to one channel", "grouped")},
    "Winograd's": Layer(32, 32),
    "to two channels": Layer(16, 2),
    "depthwise": Layer(12, 12, groups=12),
    "groups of four": Layer(20, 20, groups=5),
    "channel multiplier": LAYERS["channel multiplier"],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_convolution(backend, name, dtype):
    rng = random.Random(name)
    sizes = with_larger_images(rng, backend, [(1, 1), (3, 5), (1, 7)])
    check_convolutions(rng, backend, replace(KINDS[name], sizes=sizes, activation="gelu"), dtype)


def seeds(quick, slow):
    more = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))
    return pytest.mark.parametrize("seed", [*range(quick), *more])


@seeds(8, 56)
def test_random_convolution(backend, seed):
    rng = random.Random(seed)
    layer = random_layer(rng)
    sizes = with_larger_images(rng, backend, layer.sizes[:2])
    layer = replace(layer, activation=ACTIVATIONS[seed % len(ACTIVATIONS)].name)
    sizes = [(max(height, 9), max(width, 9)) for height, width in sizes]  # The widest window.
    check_convolutions(rng, backend, replace(layer, sizes=sizes), FLOAT_TYPES[seed % 4])


@pytest.mark.parametrize(
    ("dtype", "tiles"),
    [
        (torch.float32, [128064, 128032]),
        (torch.bfloat16, [128128, 256064, 128064, 64064, 128032]),
    ],
    ids=["float32", "bfloat16"],
)
@on_cuda_kernels
def test_every_tile_gives_the_same_bits(backend, dtype, tiles):
    x = RaggedBatch.from_images([noise(backend, dtype, 24, *size) for size in [(9, 8), (3, 5)]])
    weight = noise(backend, dtype, 24, 24, 3, 3)
    for function in F.conv2d, F.conv_transpose2d:
        expected = function(x, weight, padding=1).values()
        for tile in tiles:
            with _backends.options(cuda_tile=tile):
                assert_same_bits(function(x, weight, padding=1).values(), expected, tile)


def pixel_functions(rng, backend, dtype, channels):
    weight, bias = noise(backend, dtype, 2, channels)
    groups = rng.choice([g for g in range(1, channels + 1) if channels % g == 0])
    scale, kernel = rng.uniform(0.4, 1.6), rng.randint(2, 6)
    window = kernel, rng.randint(1, 3), kernel // 2

    def norm(activation):
        return lambda x: functional.sample_norm(x, groups, weight, bias, activation=activation)

    return {
        "sum": lambda x: x.sum((2, 3)),
        "mean": lambda x: x.mean((2, 3)),
        "masked mean": lambda x: functional.global_avg_pool2d(x, x[:, :1].abs()),
        "variance": lambda x: x.var((2, 3)),
        "maximum": lambda x: x.amax((2, 3)),
        "row sums": lambda x: x.sum(3, keepdim=True),
        "column means": lambda x: x.mean(2, keepdim=True),
        "gate": lambda x: x * x.mean((2, 3), keepdim=True),
        "normalize": Normalize([0.3] * channels, [0.7] * channels).to(backend.device),
        **{name: norm(name) for name in (None, "gelu", rng.choice(ACTIVATIONS).name)},
        "average pool": lambda x: F.avg_pool2d(x, *window, count_include_pad=False),
        "max pool": lambda x: F.max_pool2d(x, *window),
        "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (1, 2)),
        "adaptive maximum": lambda x: F.adaptive_max_pool2d(x, (2, 1)),
        "bilinear": lambda x: F.interpolate(x, scale_factor=scale, mode="bilinear"),
        "bicubic": lambda x: F.interpolate(x, (5, 9), mode="bicubic"),
    }


@seeds(6, 32)
def test_reductions_norms_and_pools(backend, seed):
    rng = random.Random(seed)
    dtype = [torch.float32, *FLOAT_TYPES][seed % 5]
    channels = [3, 8, 19, 1, 12, 5, 130][seed % 7]
    # Large enough for several chunks of a reduction, and for several threads.
    side = int(((3_000 if backend.name == "emulator" else 100_000) / channels) ** 0.5)
    sizes = [(3, 3), (rng.randint(3, 9), rng.randint(3, 9)), (side, side + 3), (3, 2 * side + 1)]
    images = [noise(backend, dtype, channels, *size) for size in sizes]
    check_any_batch(rng, pixel_functions(rng, backend, dtype, channels), images)


@pytest.mark.parametrize("channels", [1, 3, 40])
@pytest.mark.parametrize("function", [scan.cumsum, scan.cumprod, scan.logcumsumexp])
def test_scans(backend, function, channels):
    rng = random.Random(channels)
    # With 40 channels, the longest has more CUDA chunks than one chunk has rows.
    lengths = [1, 7, 64, 700, 4200 if function is scan.cumsum else 65]
    parts = [1 + noise(backend, torch.float32, length, channels) / 50 for length in lengths]
    with workers(1):
        alone = [function(part, torch.tensor([len(part)])) for part in parts]
    dense = getattr(torch, function.__name__)
    for part, result in zip(parts, alone):
        assert_close(result, dense(part.cpu().double(), 0))
    for order in [4, 3, 2, 1, 0], [0, 1, 2], rng.sample(range(5), 5):
        with workers(3):
            result = function(torch.cat([parts[i] for i in order]), torch.tensor(lengths)[order])
        assert_same_bits(result, torch.cat([alone[i] for i in order]), order)


def test_a_bright_pixel_spoils_nothing_outside_its_windows(backend):
    side = 12 if backend.name == "emulator" else 40
    image, grad = torch.rand(2, 32, side, side)
    image[:, 5, 6] = grad[:, 6, 5] = 65535
    weight = torch.randn(32, 32, 3, 3) / 17

    def passes(device, dtype, wrap, change=lambda tensor: tensor):
        x, w, g = (change(t).to(device, dtype, copy=True) for t in (image, weight, grad))
        output = F.conv2d(wrap(x.requires_grad_()), w.requires_grad_(), padding=1)[0]
        results = output, *torch.autograd.grad(output, (x, w), g)
        return [result.detach().cpu() for result in results]

    actual = passes(backend.device, torch.float32, lambda x: RaggedBatch.from_images([x]))
    expected = passes("cpu", torch.float64, lambda x: x[None])
    # A direct sum's error is relative to the magnitudes of that sum's own terms.
    magnitudes = passes("cpu", torch.float64, lambda x: x[None], torch.abs)
    for got, wanted, magnitude in zip(actual, expected, magnitudes, strict=True):
        assert ((got - wanted).abs() / magnitude).max() < 2e-6


@on_cuda_kernels
def test_tf32_is_not_used(backend):
    case = Case(Layer(8, 8, sizes=((3, 3),)), "tf32", backend.device)
    case.tensors = [torch.randn_like(tensor) for tensor in case.tensors]
    for name in "forward", "input_grad", "weight_grad":
        case.tf32 = True
        allowed = case.run(name)
        case.tf32 = False
        assert_same_bits(allowed, case.run(name), name)


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
def test_wgmma_is_not_used(backend):
    with _backends.options(wgmma=1):
        case = Case(Layer(64, 64, sizes=((3, 3),)), "bfloat16")
        kernels = " ".join(launch.kernel for launch in case.launches("forward"))
    assert "TensorCores" in kernels
    assert "WarpgroupCores" not in kernels
