"""The per-image ops on lines, which unlike images may be empty, very long, or none at all."""

import math
import random

import pytest
import torch

from oracle import assert_close
from packed_ops import check_derivatives
from torchragged import _C
from torchragged._ops import conv, norm, pool, reduce, resample
from torchragged._overrides import image_reductions
from torchragged._shape.geometry import Geometry

ops = torch.ops.torchragged
WITH_EMPTY = ((0, 3), (2, 3), (1, 0), (0, 0), (1, 2), (4, 0))
TABLES = {
    "some empty": WITH_EMPTY,
    "beside long ones": ((1, 0), (1, 20_000), (0, 1), (3000, 1), (1, 0)),
    "all empty": ((0, 4), (1, 0)),
    "none": (),
    "many short": [(1, length) for length in random.Random(0).choices(range(9), k=300)],
}


def lines(table, channels, dtype=torch.float64):
    sizes = torch.tensor(table, dtype=torch.int64).view(len(table), 2)
    return torch.randn(int(sizes.prod(1).sum()), channels).to(dtype), sizes


def results(x, rows, sizes):
    return [
        reduce.image_sum(x, None, sizes),
        reduce.image_sum(x, x, sizes),
        reduce.global_avg_pool(x, None, sizes),
        *reduce.image_moments(x, sizes),
        reduce.image_max(x, sizes, False, True)[0],
        reduce.image_expand(rows, sizes, len(x)),
        reduce.image_affine(x, rows, rows, sizes),
        ops.divide_by_pixels(rows, sizes, len(x)),
    ]


def expected_results(x, rows, sizes):
    areas = sizes.prod(1)
    parts = x.split(areas.tolist()) if len(sizes) else ()

    def each(function):
        return torch.cat([x[:0], *[function(part)[None] for part in parts]])

    spread = rows[torch.arange(len(sizes)).repeat_interleave(areas)]
    lowest = x.new_full((1, x.shape[1]), -math.inf)
    return [
        each(lambda part: part.sum(0)),
        each(lambda part: part.square().sum(0)),
        each(lambda part: part.mean(0)),
        each(lambda part: part.mean(0)),
        each(lambda part: (part - part.mean(0)).square().mean(0)),
        each(lambda part: torch.cat([part, lowest]).max(0).values),
        spread,
        x * spread + spread,
        rows / areas[:, None],
    ]


def assert_same(actual, expected):
    assert actual.shape == expected.shape
    if expected.numel():
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("channels", [0, 1, 8])
def test_matches_each_line_alone(backend, table, channels):
    x, sizes = lines(TABLES[table], channels, torch.float32)
    operands = x, torch.randn(len(sizes), channels)
    given = [t.to(backend.device, copy=True).requires_grad_() for t in operands]
    exact = [t.double().requires_grad_() for t in operands]
    for actual, expected in zip(results(*given, sizes), expected_results(*exact, sizes)):
        assert_same(actual, expected)
        cotangent = torch.randn(expected.shape)
        grads = [
            torch.autograd.grad(y, inputs, cotangent.to(y), True, materialize_grads=True)
            for y, inputs in ((actual, given), (expected, exact))
        ]
        for got, wanted in zip(*grads):
            assert_same(got, wanted)


def test_derivatives_beside_empty_lines():
    x, sizes = lines(WITH_EMPTY, 2)
    filled = sizes.prod(1) > 0

    def finite(x, rows):
        return tuple(y[filled] if len(y) == len(sizes) else y for y in results(x, rows, sizes)[:-1])

    check_derivatives(finite, x, torch.randn(len(sizes), 2))


def test_a_side_longer_than_any_image_has():
    length = _C.MAX_SIDE + 3
    sizes = torch.tensor([[0, _C.MAX_PIXELS], [1, length]])
    x = reduce.image_expand(torch.tensor([[7.0], [1]]), sizes, length)
    x[-2] = 2
    assert reduce.image_sum(x, None, sizes).tolist() == [[0], [length + 1]]
    top, index = reduce.image_max(x.requires_grad_(), sizes[1:].flip(1))
    assert index.item() == length - 2
    assert torch.autograd.grad(top, x)[0].nonzero().tolist() == [[length - 2, 0]]
    with pytest.raises(RuntimeError, match="image 0 is 0x2000000001"):
        reduce.image_sum(x, None, sizes + torch.tensor([[0, 1], [0, 0]]))


REDUCTIONS = {
    "total": (lambda x: x.sum((0, 1)), None),
    "mean": (lambda x: x.mean((0, 1)), None),
    "any_true": (lambda x: x.any(),),
    "all_true": (lambda x: x.all(),),
    "logsumexp": (lambda x: x.logsumexp((0, 1)),),
    "norm": (lambda x: torch.linalg.vector_norm(x, 3), 3),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_composed_reductions_take_empty_lines(name):
    alone, *arguments = REDUCTIONS[name]
    x, sizes = lines(WITH_EMPTY, 2)
    areas = sizes.prod(1)
    geometry = Geometry.of_sides(sizes, name)
    actual = getattr(image_reductions, name)(x, geometry, [1], *arguments)
    assert_close(actual[:, 0], torch.stack([alone(part) for part in x.split(areas.tolist())]))


POINT = [1, 1, 1, 0, 0] * 2
NEED_PIXELS = {
    "image_max": lambda x, s: reduce.image_max(x, s),
    "masked mean": lambda x, s: reduce.global_avg_pool(x, x, s),
    "normalize": lambda x, s: norm.normalize(x, None, None, s, 1, 1e-5, 0),
    "conv2d": lambda x, s: conv.conv2d(
        x, x.new_ones(1, 4, 1, 1), None, None, s, s, len(x), POINT, 1, 0, False
    ),
    "max_pool2d": lambda x, s: pool.max_pool(x, s, s, len(x), POINT),
    "avg_pool2d": lambda x, s: pool.avg_pool(x, s, s, len(x)),
    "resize": lambda x, s: resample.resize(x, s, s, len(x), "bilinear", None, None),
    "reframe": lambda x, s: resample.reframe(x, s, s, len(x), (0, 0), (1, 1), "constant", 0),
    "pixel_shuffle": lambda x, s: resample.pixel_shuffle(x, s, s, len(x), 1),
}


@pytest.mark.parametrize("name", NEED_PIXELS)
def test_other_ops_name_the_empty_image(name):
    with pytest.raises(RuntimeError, match="image 1 is 0x5"):
        NEED_PIXELS[name](*lines(((2, 2), (0, 5)), 4))
    with pytest.raises(RuntimeError, match="image 0 is 3x0"):
        NEED_PIXELS[name](*lines(((3, 0),), 4))
