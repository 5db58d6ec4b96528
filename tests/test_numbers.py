"""Unusual numbers get what torch gives each image alone: complex, huge, infinite, or a size."""

import gc
import math
import operator
import subprocess
import sys
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torchragged
from torchragged import RaggedBatch

SIZES = [(5, 7), (4, 4), (9, 6)]
INF, NAN = math.inf, math.nan
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def assert_as_alone(function, images, device="cpu", run=None, **tolerances):
    """Compares values, dtypes and, where the images need one, gradients."""
    x = RaggedBatch.from_images(images).to(device)
    output = (run or function)(x)
    alone = [function(image[None])[0] for image in images]
    ours = [output[index].cpu() for index in range(len(images))]
    torch.testing.assert_close(ours, alone, equal_nan=True, **tolerances)
    if alone[0].requires_grad:
        cotangents = [torch.randn_like(y) for y in alone]
        grads = [torch.autograd.grad(outputs, images, cotangents) for outputs in (ours, alone)]
        torch.testing.assert_close(*grads, equal_nan=True, **tolerances)


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def cases(functions):
    return pytest.mark.parametrize("function", functions.values(), ids=functions)


def complex_images(dtype=torch.complex128):
    return [torch.randn(4, h, w, dtype=dtype, requires_grad=True) for h, w in SIZES]


COMPLEX = {
    "sum": lambda x: x.sum((2, 3)),
    "sum with channels": lambda x: x.sum((1, 2, 3)),
    "sum of a side": lambda x: x.sum(2, keepdim=True),
    "sum as complex": lambda x: x.abs().detach().sum((2, 3), dtype=torch.complex128),
    "mean": lambda x: x.mean((2, 3)),
    "mean with channels": lambda x: x.mean((1, 2, 3)),
    "mean of a side": lambda x: x.mean(3),
    "nansum": lambda x: (
        x.detach().nansum((2, 3)) if isinstance(x, RaggedBatch) else x.detach().sum((2, 3))
    ),
    "var": lambda x: x.var((2, 3)),
    "std_mean": lambda x: sum(torch.std_mean(x, (1, 2, 3))),
    "norm": lambda x: torch.linalg.vector_norm(x, dim=(2, 3)),
    "3-norm": lambda x: torch.linalg.vector_norm(x, 3, (1, 2, 3)),
    "inf-norm": lambda x: torch.linalg.vector_norm(x, INF, (2, 3)),
    "logsumexp": lambda x: x.logsumexp((2, 3)),
    "any": lambda x: x.any((2, 3)),
    "count_nonzero": lambda x: x.count_nonzero((2, 3)),
    "broadcast": lambda x: x * x.mean((2, 3), keepdim=True) - x.sum((2, 3), keepdim=True),
    "size": lambda x: x * (x.shape[3] / 9) + x.shape[2],
    "size with rows": lambda x: x.sum((2, 3)) / (x.shape[3] / 9),
    "pad": lambda x: F.pad(x, (1, 2, 0, 1), value=1.5),
    "reflect": lambda x: F.pad(x, (1, 2, 0, 1), "reflect"),
    "flip and crop": lambda x: x.flip(3)[:, :, 1:, ::2],
    "shuffle": lambda x: F.pixel_shuffle(x, 2),
}


@cases(COMPLEX)
def test_complex_values(function):
    assert_as_alone(function, complex_images(), rtol=1e-12, atol=1e-12)
    assert_as_alone(function, complex_images(torch.complex64), rtol=1e-4, atol=1e-5)


def test_complex_values_compiled():
    def function(x):
        return (x - x.mean((2, 3), keepdim=True)).flip(2).sum(3, keepdim=True) * x.shape[2]

    assert_as_alone(function, complex_images(), run=compiled(function))


@cases(
    {
        "amax": lambda x: x.amax((2, 3)),
        "amin": lambda x: x.amin((1, 2, 3)),
        "argmax": lambda x: x.flatten(2).argmax(2),
        "softmax": lambda x: x.flatten(2).softmax(2),
        "pool": lambda x: F.avg_pool2d(x, 2),
        "global pool": lambda x: F.adaptive_max_pool2d(x, 1),
        "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        "group_norm": lambda x: F.group_norm(x, 2),
    }
)
def test_complex_values_are_refused_where_torch_has_no_answer(function):
    with pytest.raises(RuntimeError, match=r"(?i)dtype.*complex"):
        function(RaggedBatch.from_images(complex_images()))


def integer_images(dtype):
    """Over the whole range, with its ends, and neighbours that no float tells apart."""
    if dtype == torch.bool:
        return [torch.rand(3, h, w) < 0.1 for h, w in SIZES]
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    images = [torch.randint(low, high, (3, h, w), dtype=dtype) for h, w in SIZES]
    for image in images:
        image[0] = high - torch.randint(4, image.shape[1:], dtype=dtype)
        image[1] = low + torch.randint(4, image.shape[1:], dtype=dtype)
    return images


def integer_reductions(x):
    flat = x.flatten(2)
    keys = flat.to(torch.uint8) if x.dtype == torch.bool else flat  # torch's argmax takes no bool.
    results = [
        x.sum((2, 3)),
        x.sum((1, 2, 3))[:, None],
        x.sum((2, 3), dtype=torch.int16),
        x.sum((1, 2, 3), dtype=torch.int32)[:, None],
        x.sum(3, keepdim=True).amax((2, 3)),
        x.sum(2, keepdim=True).amin((2, 3)),
        x.amax((2, 3)),
        x.amin((2, 3)),
        x.amin((1, 2, 3))[:, None],
        keys.argmax(2),
        keys.argmin(2),
        *flat.max(2),
        *flat.min(2),
        x.any((2, 3)),
        x.all((1, 2, 3))[:, None],
    ]
    return torch.cat([result.long() for result in results], 1)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_reductions_are_exact(backend, dtype):
    assert_as_alone(integer_reductions, integer_images(dtype), backend.device)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_integer_reductions_are_exact_when_compiled(compiler):
    run = compiled(integer_reductions, compiler)
    assert_as_alone(integer_reductions, integer_images(torch.int64), run=run)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_wide_unsigned_integers(dtype):
    high = torch.iinfo(dtype).max
    rows = [[high - 1, 3, high, high // 2], [high // 2 + 1, high // 2]]
    images = [torch.tensor([[row]], dtype=dtype) for row in rows]
    x = RaggedBatch.from_images(images)
    assert x.amax((1, 2, 3)).tolist() == [max(row) for row in rows]
    assert x.amin((1, 2, 3)).tolist() == [min(row) for row in rows]
    assert_as_alone(lambda x: x.sum((2, 3)), images)


@pytest.mark.parametrize("fill", [2**53 + 1, 2**63 - 1, -(2**63) + 1])
def test_integer_fills_are_exact(backend, fill):
    def function(x):
        return F.pad(x, (1, 0, 0, 0, 1, 0), value=fill)

    images = [torch.tensor([[[-fill]]]), torch.tensor([[[1, 2]]])]
    x = RaggedBatch.from_images(images).to(backend.device)
    assert function(x)[0].tolist() == [[[fill, fill]], [[fill, -fill]]]
    assert x.to_padded(fill)[0].tolist() == [[[-fill, fill]]]
    assert torch.full_like(x, fill)[0].tolist() == [[[fill]]]
    if backend.name == "baseline":
        assert compiled(function)(x)[0].tolist() == function(x)[0].tolist()


def test_a_fill_keeps_the_sign_of_zero():
    x = RaggedBatch.from_images([torch.ones(1, 1, 1)])
    assert F.pad(x, (1, 0), value=-0.0)[0].signbit().tolist() == [[[True, False]]]


@cases({"softmax": lambda x: x.flatten(2).softmax(2), "norm": lambda x: x.norm(3, (2, 3))})
def test_integers_are_refused_where_torch_refuses_them(function):
    with pytest.raises(RuntimeError, match=r"floating-point dtype, got torch\.int32"):
        function(RaggedBatch.from_images(integer_images(torch.int32)))


LONG = 20_000
# Each takes an image that is long along the dimension `axis`, or makes one.
LONG_SUMS = {
    "image": lambda x, axis: x.sum((2, 3)),
    "sum": lambda x, axis: x.sum(axis, keepdim=True),
    "mean": lambda x, axis: x.mean(axis, keepdim=True),
    "window": lambda x, axis: F.avg_pool2d(x, along(axis, LONG // 2), along(axis, LONG // 4)),
    "adaptive": lambda x, axis: F.adaptive_avg_pool2d(x, along(axis, 3)),
}
LONG_GRADIENTS = {
    "adaptive": lambda x, axis: F.adaptive_avg_pool2d(x, along(axis, LONG)),
    "nearest": lambda x, axis: F.interpolate(x, along(axis, LONG)),
    "bilinear": lambda x, axis: F.interpolate(x, along(axis, LONG), mode="bilinear"),
    "replicate": lambda x, axis: F.pad(
        x, (0, LONG * (axis - 2), 0, LONG * (3 - axis)), "replicate"
    ),
}


def along(axis, length):
    return (length, 1) if axis == 2 else (1, length)


def assert_float32_precision(actual, expected):
    """Four units in the last place, where adding one by one loses over a thousand."""
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=5e-7, atol=0, equal_nan=True)


@cases(LONG_SUMS)
@pytest.mark.parametrize("axis", [2, 3])
def test_long_sums_keep_float32_precision(backend, function, axis):
    image = torch.full((4, *along(axis, LONG)), 0.1)
    image[1], image[2:].flatten(1)[:, 70] = torch.rand_like(image[1]), torch.tensor([INF, NAN])
    actual = function(RaggedBatch.from_images([image]).to(backend.device), axis)[0]
    assert_float32_precision(actual, function(image[None].double(), axis)[0])


@cases(LONG_GRADIENTS)
@pytest.mark.parametrize("axis", [2, 3])
def test_long_gradients_keep_float32_precision(backend, function, axis):
    image = torch.zeros(4, 1, 1, requires_grad=True)
    output = function(RaggedBatch.from_images([image]).to(backend.device), axis)[0]
    cotangent = torch.full(output.shape, 0.1)
    (grad,) = torch.autograd.grad(output, image, cotangent.to(backend.device))
    assert_float32_precision(grad, cotangent.double().sum((1, 2), keepdim=True))


def extreme_images(dtype):
    """A channel for each way to be infinite, NaN or tied."""
    images = [torch.randn(8, h, w, dtype=dtype).round() for h, w in SIZES]
    for image in images[:2]:
        image[0, 1, 1:3] = INF
        image[1, 2, 1:4] = -INF
        image[2], image[3] = INF, -INF
        image[4, 1:3, 2] = NAN
        image[5, 0, :3] = torch.tensor([INF, NAN, -INF])
        image[6, 0, :3] = torch.tensor([INF, 1000, -INF])
    images[1][4:6] = 0
    return [image.requires_grad_() for image in images]


EXTREMES = {
    "amax": lambda x: x.amax((2, 3)),
    "amin": lambda x: x.amin((2, 3)),
    "amax with channels": lambda x: x.amax((1, 2, 3)),
    "max": lambda x: x.flatten(2).max(2).values,
    "min": lambda x: x.flatten(2).min(2).values,
    "inf-norm": lambda x: torch.linalg.vector_norm(x, INF, (2, 3)),
    "-inf-norm": lambda x: torch.linalg.vector_norm(x, -INF, (2, 3)),
    "logsumexp": lambda x: x.logsumexp((2, 3)),
    "softmax": lambda x: x.flatten(2).softmax(2),
    "log_softmax": lambda x: x.flatten(2).log_softmax(2),
    "max pool": lambda x: F.max_pool2d(x, 3, 1),
    "global max pool": lambda x: F.adaptive_max_pool2d(x, 1),
    "image as kernel": lambda x: F.max_pool2d(x, x.shape[2:]),
    "adaptive max pool": lambda x: F.adaptive_max_pool2d(x, 2),
}


@cases(EXTREMES)
def test_extremes_at_infinities_and_nan(backend, function):
    assert_as_alone(function, extreme_images(torch.float32), backend.device)


def test_extremes_at_infinities_and_nan_compiled():
    function = EXTREMES["amax"]
    assert_as_alone(function, extreme_images(torch.float64), run=compiled(function))


def _in_place(method):
    return lambda x, n: getattr(x.clone(), method)(n)


WITH_A_NUMBER = {
    **{
        f"{name}{suffix}": function
        for name in "add mul truediv mod eq lt ge and_ xor".split()
        for op in [getattr(operator, name)]
        for suffix, function in [("", op), (" reflected", lambda x, n, op=op: op(n, x))]
    },
    **{name: _in_place(name) for name in "add_ mul_ floor_divide_ remainder_ clamp_max_".split()},
    "sub": lambda x, n: x - -n,
    "sub reflected": lambda x, n: -n - x,
    "floordiv": lambda x, n: x // n,
    "floordiv reflected": lambda x, n: (n // 1) // x,
    "add by keyword": lambda x, n: torch.add(x, other=n, alpha=2),
    "div by keyword": lambda x, n: x.div(other=n, rounding_mode="trunc"),
    "fmod": torch.fmod,
    "pow": lambda x, n: x.pow(exponent=n % 3),
    "float_power": lambda x, n: x.float_power(n % 3),
    "xlogy": torch.xlogy,
    "clamp": lambda x, n: x.clamp(max=n % 100),
    "clamp between": lambda x, n: x.clamp(n % 100 - 1, max=n % 100),
    "where": lambda x, n: torch.where(x > 3, x, n % 100),
    "where by keyword": lambda x, n: torch.where(x > 3, x, other=n % 100),
    "where of numbers": lambda x, n: torch.where(x > 3, n, 0.5),
    "lerp": lambda x, n: x.lerp(x * 2, weight=n % 2),
    "rows": lambda x, n: x.amax((2, 3)) + n,
    "rows divided": lambda x, n: x.amax((2, 3)) / n,
}


@cases(WITH_A_NUMBER)
def test_a_size_promotes_as_a_python_number(function):
    compared = 0
    for dtype in [*INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64]:
        images = [(torch.randint(1, 60, (2, h, w)) / 9 + 1).to(dtype) for h, w in SIZES]
        for number in (lambda w: w, lambda w: w / 9 + 1, lambda w: w * 50):

            def with_width(x, number=number):
                return function(x, number(x.shape[3]))

            try:
                with_width(images[0][None])
            except RuntimeError:
                continue  # torch has no such operation for this dtype.
            assert_as_alone(with_width, images)
            compared += 1
    assert compared >= 8


def test_a_size_keeps_its_range_beside_half_precision():
    def function(x):
        return x * 1000 / (x.shape[2] * x.shape[3] * 10_000)

    assert_as_alone(function, [torch.rand(2, h, w).half() for h, w in SIZES])


def test_a_size_as_eps_is_not_taken_for_a_row_of_channels():
    images = [torch.randn(len(SIZES), h, w) for h, w in SIZES]
    assert_as_alone(lambda x: F.normalize(x, eps=x.shape[3]), images)


def test_a_condition_on_sizes_selects():
    x = RaggedBatch.from_images([torch.ones(1, h, w) for h, w in SIZES])
    assert torch.where(x.shape[3] > 5, x, 0).amax((1, 2, 3)).tolist() == [1, 0, 1]


def test_a_size_promotes_as_a_python_number_when_compiled():
    def function(x):
        return x.clamp(max=x.shape[3] / 9) * x.shape[2]

    images = [torch.randn(2, h, w).half() for h, w in SIZES]
    assert_as_alone(function, images, run=compiled(function))


def flops_of(model, x):
    with FlopCounterMode(display=False) as counter:
        output = model(x)
        forward = counter.get_total_flops()
        if output.requires_grad:
            output.sum().backward()
    return torch.tensor([forward, counter.get_total_flops()])


def test_flops_are_those_of_the_images_alone():
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3, padding=1),
        nn.BatchNorm2d(6).eval(),
        nn.Conv2d(6, 6, (3, 2), stride=2, groups=3),
        nn.ConvTranspose2d(6, 4, 2, stride=2, groups=2),
        nn.Conv2d(4, 8, 1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    images = [torch.randn(4, h, w) for h, w in SIZES]
    x = RaggedBatch.from_images(images)
    expected = sum(flops_of(model, image[None]) for image in images)
    assert flops_of(model, x).tolist() == expected.tolist()
    with torch.no_grad():
        assert flops_of(torchragged.fuse(model.eval()), x)[0] == expected[0]


def test_flops_of_a_backward_pass_alone():
    x = RaggedBatch.from_images([torch.randn(4, h, w) for h, w in SIZES]).requires_grad_()
    loss = nn.Linear(4, 5)(x.permute(0, 2, 3, 1)).square().sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    assert counter.get_total_flops() == 2 * (2 * len(x.values()) * 4 * 5)


def test_flops_of_a_linear_layer_on_pixels():
    layer = nn.Linear(4, 5)
    images = [torch.randn(4, h, w, requires_grad=True) for h, w in SIZES]
    expected = sum(flops_of(layer, image[None].permute(0, 2, 3, 1)) for image in images)
    x = RaggedBatch.from_images(images).permute(0, 2, 3, 1)
    assert flops_of(layer, x).tolist() == expected.tolist()


def test_the_flop_counter_is_not_imported_for_us():
    program = """
import sys, torch, torchragged
assert "torch.utils.flop_counter" not in sys.modules
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    torch.conv2d(torchragged.RaggedBatch.from_images([torch.ones(2, 3, 3)]), torch.ones(4, 2, 1, 1))
assert counter.get_total_flops() == 2 * 9 * 8
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_flop_counter_may_be_imported_first():
    program = """
import torch, torch.utils.flop_counter as counter, torchragged
assert torch.ops.torchragged.attention in counter.flop_registry
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_kept_batch_does_not_hold_what_was_derived_from_it():
    count = 20_000
    kept = RaggedBatch.from_packed(torch.zeros(count, 1), [(1, 1)] * count)
    x = kept
    tracemalloc.start()  # It sees the sizes, which NumPy allocates.
    try:
        for _ in range(100):
            x = F.max_pool2d(F.pad(x, (0, 1)), (1, 2), 1)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 20 * 2**20  # The 200 tables of sizes take 64 MB.
    assert torch.equal(x, kept)
