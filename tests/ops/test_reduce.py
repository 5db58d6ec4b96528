import random

import pytest
import torch

from oracle import FLOAT_TYPES, assert_close
from packed_ops import SIZES, check_against, check_derivatives, random_sizes
from torchragged._ops import reduce

ops = torch.ops.torchragged
NAN = float("nan")


def batch(sizes=SIZES, channels=3, dtype=torch.float64):
    sizes = torch.tensor(sizes)
    return torch.randn(int(sizes.prod(1).sum()), channels).to(dtype), sizes


def each(function, sizes, *tensors):
    parts = zip(*(tensor.split(sizes.prod(1).tolist()) for tensor in tensors))
    return torch.stack([function(*part) for part in parts])


def spread(values, sizes):
    return values.repeat_interleave(sizes.prod(1), 0)


def check_all(x, sizes, backend):
    wide = reduce.wide_type(x.dtype)
    factor = torch.randn_like(x)
    scale, shift = torch.randn(2, len(sizes), x.shape[1], dtype=wide)

    def check(ours, alone, dtype, *operands):
        assert check_against(ours, alone, operands, backend).dtype == dtype

    def total(x):
        return each(lambda part: part.sum(0), sizes, x)

    check(lambda x: reduce.image_sum(x, None, sizes), total, wide, x)
    check(lambda x, f: reduce.image_sum(x, f, sizes), lambda x, f: total(x * f), wide, x, factor)
    check(
        lambda x: reduce.global_avg_pool(x, None, sizes),
        lambda x: each(lambda part: part.mean(0), sizes, x),
        x.dtype,
        x,
    )
    for channels in (1, x.shape[1]):
        mask = torch.rand(len(x), channels, dtype=wide) + 0.5
        check(
            lambda x, mask: reduce.global_avg_pool(x, mask, sizes),
            lambda x, mask: total(x * mask) / total(mask),
            x.dtype,
            x,
            mask,
        )
    check(
        lambda x: torch.cat(reduce.image_moments(x, sizes)).to(wide).clone(),
        lambda x: torch.cat(
            [each(f, sizes, x) for f in (lambda p: p.mean(0), lambda p: p.var(0, correction=0))]
        ),
        wide,
        x,
    )
    check(
        lambda x: reduce.image_max(x, sizes)[0],
        lambda x: each(lambda part: part.max(0).values, sizes, x),
        x.dtype,
        x,
    )
    check(
        lambda values: reduce.image_expand(values, sizes, len(x)),
        lambda values: spread(values, sizes),
        x.dtype,
        scale.to(x.dtype),
    )
    check(
        lambda x, scale, shift: reduce.image_affine(x, scale, shift, sizes),
        lambda x, scale, shift: x * spread(scale, sizes) + spread(shift, sizes),
        x.dtype,
        x,
        scale,
        shift,
    )


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("channels", [3, 24])
def test_matches_each_image_alone(backend, dtype, channels):
    check_all(*batch(SIZES, channels, dtype), backend)


@pytest.mark.parametrize(
    "sizes, channels",
    [(((3, 3), (131, 97), (2, 1), (90, 101)), 1), (((30, 31), (1, 2), (17, 31)), 136)],
)
def test_images_of_many_chunks(backend, sizes, channels):
    check_all(*batch(sizes, channels, torch.float32), backend)


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes(backend, seed):
    rng = random.Random(seed)
    x, sizes = batch(random_sizes(rng, largest=24), rng.choice([2, 5, 16, 70]), torch.float32)
    check_all(x.T.contiguous().T if seed % 2 else x, sizes, backend)


def test_an_image_gets_the_same_bits_in_any_batch(backend):
    x, sizes = batch(((7, 11), (70, 61), (3, 3)), 16, torch.float32)
    x = x.to(backend.device)
    alone = x[77:-9], sizes[1:2]
    assert torch.equal(
        reduce.image_sum(x, None, sizes)[1:2], ops.image_sum(alone[0], None, alone[1], False)
    )
    assert torch.equal(reduce.image_moments(x, sizes)[1][1:2], reduce.image_moments(*alone)[1])


def test_a_tree_of_three_levels(backend):
    x, sizes = batch(((1, 3), (182, 182), (20, 20)), 32, torch.float32)
    given = x.to(backend.device)
    assert_close(
        reduce.image_moments(given, sizes)[1],
        each(lambda p: p.double().var(0, correction=0), sizes, x),
        1e-6,
    )
    assert_close(reduce.image_max(given, sizes)[1], each(lambda part: part.argmax(0), sizes, x))


def test_nan_stays_in_its_image_and_channel(backend):
    x, sizes = batch(SIZES, 8, torch.float32)
    x[40, 2] = NAN
    x = x.to(backend.device)
    expected = torch.zeros(5, 8, dtype=torch.bool)
    expected[2, 2] = True
    mean = reduce.global_avg_pool(x, None, sizes)
    for result in (mean, *reduce.image_moments(x, sizes), reduce.image_max(x, sizes)[0]):
        assert_close(result.isnan(), expected)


def test_mask_skips_pixels_of_weight_zero(backend):
    sizes = torch.tensor([[1, 4], [1, 2]])
    x = torch.tensor([[1.0], [NAN], [4], [5], [NAN], [7]], device=backend.device).requires_grad_()
    mask = torch.tensor([[2.0], [0], [1], [0], [0], [0]], device=backend.device).requires_grad_()
    mean = reduce.global_avg_pool(x, mask, sizes)
    mean.sum().backward()
    assert mean.tolist() == [[2], [0]]
    assert_close(x.grad.flatten(), torch.tensor([2, 0, 1, 0, 0, 0]) / 3)
    assert_close(mask.grad.flatten(), torch.tensor([-1, 0, 2, 3, 0, 0]) / 3)


@pytest.mark.parametrize("channels", [4, 128])
def test_max_takes_the_first_nan_or_the_first_maximum(backend, channels):
    x, sizes = batch(((2, 3), (75, 70)), channels, torch.float32)
    x = x.round().clamp(max=1)
    x[:, 0] = -float("inf")
    x[[4000, 300, 301, 5000], 1] = NAN
    values, indices = reduce.image_max(x.to(backend.device), sizes)
    assert_close(values, each(lambda part: part.max(0).values, sizes, x))
    assert_close(indices, each(lambda part: part.max(0).indices, sizes, x))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int64, torch.complex128], ids=str)
def test_expand_takes_any_type(backend, dtype):
    values, sizes = torch.randint(3, (5, 3)).to(dtype), torch.tensor(SIZES)
    expected = spread(values, sizes)
    assert_close(reduce.image_expand(values.to(backend.device), sizes, len(expected)), expected)


def test_affine_without_scale_or_shift(backend):
    x, sizes = batch()
    values = torch.randn(5, 3).double()
    check_against(
        lambda x, v: reduce.image_affine(reduce.image_affine(x, v, None, sizes), None, v, sizes),
        lambda x, v: (x + 1) * spread(v, sizes),
        [x, values],
        backend,
    )


def test_derivatives():
    x, sizes = batch(((2, 3), (1, 1), (3, 1)), 2)
    values, mask = torch.randn(3, 2), torch.rand(10, 1) + 0.5
    check_derivatives(lambda x, f: reduce.image_sum(x, f, sizes), x, torch.randn_like(x))
    check_derivatives(lambda x, f: ops.image_sum(x, f, sizes, True), x, torch.randn_like(x))
    check_derivatives(lambda x: reduce.global_avg_pool(x, None, sizes), x)
    check_derivatives(lambda x, mask: reduce.global_avg_pool(x, mask, sizes), x, mask)
    check_derivatives(lambda x: reduce.image_moments(x, sizes), x)
    check_derivatives(lambda x: reduce.image_max(x, sizes)[0], x)
    check_derivatives(lambda v: reduce.image_expand(v, sizes, 10), values)
    check_derivatives(lambda x, a, b: reduce.image_affine(x, a, b, sizes), x, values, values + 1)


def test_opcheck():
    x, sizes = batch(dtype=torch.float32)
    x, values = x.requires_grad_(), torch.randn(5, 3, requires_grad=True)
    other = torch.rand_like(x).requires_grad_()
    torch.library.opcheck(ops.image_sum, (x, other, sizes, True))
    torch.library.opcheck(ops.masked_sum, (x, other, sizes))
    torch.library.opcheck(ops.image_moments, (x, sizes))
    torch.library.opcheck(ops.image_max, (x, sizes))
    torch.library.opcheck(ops.image_max, (x, sizes, True, True))
    torch.library.opcheck(ops.image_pick, (values, torch.zeros(5, 3).long(), sizes, len(x), True))
    torch.library.opcheck(ops.image_affine, (x, values, torch.randn(5, 3).requires_grad_(), sizes))
    torch.library.opcheck(ops.image_expand, (values, sizes, len(x)))
    torch.library.opcheck(ops.divide_by_pixels, (values, sizes, len(x)))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x, sizes: reduce.image_sum(x[1:], None, sizes), "add up to 167 pixels, not 166"),
        (lambda x, sizes: reduce.image_sum(x, x[:, :2], sizes), "factor has shape"),
        (lambda x, sizes: reduce.image_sum(x.long(), None, sizes), "expected dtype"),
        (lambda x, sizes: reduce.global_avg_pool(x, x[:, :2], sizes), "mask has shape"),
        (lambda x, sizes: reduce.global_avg_pool(x.half(), x.half(), sizes), "mask has dtype"),
        (lambda x, sizes: reduce.image_affine(x, x[:4], None, sizes), "scale has shape"),
        (lambda x, sizes: reduce.image_expand(x[:4], sizes, len(x)), "values has shape"),
        (lambda x, sizes: ops.divide_by_pixels(x[:4], sizes, len(x)), "values has shape"),
        (lambda x, sizes: reduce.image_max(x, -sizes), "image 0 is -5x-7"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(*batch())
