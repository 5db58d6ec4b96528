import math

import pytest
import torch

from oracle import FLOAT_TYPES, assert_close
from torchragged._ops import scan

NAMES = ["cumsum", "cumprod", "logcumsumexp"]
each_scan = pytest.mark.parametrize("name", NAMES)
LENGTHS = [0, 5, 1, 0, 0, 70, 2, 300, 1, 0]


def alone(function, x, lengths):
    return torch.cat([function(part, 0) for part in x.split(lengths)])


def indices_alone(x, lengths, highest):
    function = torch.cummax if highest else torch.cummin
    return alone(lambda part, axis: function(part, axis).indices, x, lengths)


def values(name, rows, channels):
    """Long products of these stay in range."""
    x = torch.randn(rows, channels, dtype=torch.float64)
    return (x / 50).exp() * x.sign() if name == "cumprod" else x


def check(backend, name, x, lengths, gradient=True):
    wide = x.to(torch.float64, copy=True).requires_grad_()
    x = x.to(backend.device, copy=True).requires_grad_()
    y = getattr(scan, name)(x, torch.tensor(lengths))
    expected = alone(getattr(torch, name), wide, lengths)
    assert y.dtype == x.dtype
    assert_close(y, expected)
    if gradient:
        grad = torch.randn_like(y)
        (actual,) = torch.autograd.grad(y, x, grad)
        assert_close(actual, torch.autograd.grad(expected, wide, grad.cpu().double())[0])


@each_scan
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_matches_each_segment_alone(backend, name, dtype):
    for channels in 1, 3, 40:
        check(backend, name, values(name, sum(LENGTHS), channels).to(dtype), LENGTHS)


@each_scan
@pytest.mark.parametrize(
    ("lengths", "channels"),
    [([70_000], 1), ([3, 9000, 4000], 5), ([130, 9], 300), ([1] * 3000, 2), ([1], 1)],
    ids=["long", "several", "wide", "single rows", "one element"],
)
def test_extreme_shapes(backend, name, lengths, channels):
    check(backend, name, values(name, sum(lengths), channels), lengths)


@pytest.mark.parametrize("name", NAMES[:2])
def test_integers_are_exact_and_wrap_around(backend, name):
    x = torch.randint(-(2**61), 2**61, (sum(LENGTHS), 3)) * 2 + 1
    y = getattr(scan, name)(x.to(backend.device), torch.tensor(LENGTHS))
    assert_close(y, alone(getattr(torch, name), x, LENGTHS))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrow_types_accumulate_in_a_wide_one(backend, dtype):
    x = torch.ones(4096, 1, dtype=dtype, device=backend.device)
    assert scan.cumsum(x, torch.tensor([4096]))[-1].item() == 4096


def with_special_values(x):
    for special in math.nan, math.inf, -math.inf:
        x[torch.rand(x.shape) < 0.02] = special
    x[:3, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    return x


@each_scan
def test_special_values_stay_in_their_segment(backend, name):
    lengths = [4, 9, 1, 30, 12, 100, 7] * 3
    x = with_special_values(values(name, sum(lengths), 5))
    check(backend, name, x, lengths, gradient=name != "cumprod")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_product_stays_in_range_though_its_later_factors_do_not(backend, dtype):
    for channels in 1, 40:
        x = torch.ones(300, channels, dtype=dtype)
        x[1], x[2], x[3], x[4] = 2.0**-100, 2.0**100, 2.0**100, 2.0**-100
        x[10], x[70:72], x[140:142] = 2.0**100, 2.0**-100, 2.0**100
        y = scan.cumprod(x.to(backend.device), torch.tensor([300]))
        assert torch.equal(y.cpu(), x.double().cumprod(0).to(dtype))


def test_product_gradient_with_zeros(backend):
    lengths = [4, 9, 1, 30, 0, 12] * 3
    x = values("cumprod", sum(lengths), 7)
    x[torch.rand(x.shape) < 0.15] = 0
    check(backend, "cumprod", x, lengths)


@pytest.mark.parametrize("dtype", [*FLOAT_TYPES, torch.int64], ids=str)
@pytest.mark.parametrize("highest", [True, False])
def test_running_extreme(backend, dtype, highest):
    for lengths, channels in (LENGTHS, 3), (LENGTHS, 40), ([2, 9000], 1):
        x = (torch.randn(sum(lengths), channels) * 2).round().to(dtype)  # With many ties.
        if dtype == torch.int64:
            x[:2], x[5:7] = 2**63 - 1, -(2**63)
        elif channels > 1:
            with_special_values(x)
        indices = scan.running_extreme(x.to(backend.device), torch.tensor(lengths), highest)
        assert_close(indices, indices_alone(x, lengths, highest))


@each_scan
@pytest.mark.parametrize(("lengths", "channels"), [([], 3), ([0, 0], 3), ([2, 3], 0)], ids=str)
def test_no_elements(backend, name, lengths, channels):
    x = torch.zeros(sum(lengths), channels, device=backend.device, requires_grad=True)
    lengths = torch.tensor(lengths, dtype=torch.int64)
    y = getattr(scan, name)(x, lengths)
    for create_graph in False, True:
        (grad,) = torch.autograd.grad(y, x, y, retain_graph=True, create_graph=create_graph)
        assert grad.shape == y.shape == x.shape
    assert scan.running_extreme(x, lengths, True).shape == x.shape


@each_scan
def test_derivatives(name):
    x, lengths = torch.randn(9, 2, dtype=torch.float64), torch.tensor([6, 0, 1, 2])
    x[[1, 3, 4, 6], 0] = 0

    def function(x):
        return getattr(scan, name)(x, lengths)

    assert torch.autograd.gradcheck(function, x.requires_grad_())
    assert torch.autograd.gradgradcheck(function, x)
    grad = torch.randn_like(x)
    plain, smooth = (
        torch.autograd.grad(function(x), x, grad, create_graph=graph)[0] for graph in (False, True)
    )
    assert_close(smooth, plain)


def test_strided_arguments(backend):
    x, lengths = torch.randn(3, 7).T, torch.tensor([[3, 9], [4, 9]])[:, 0]
    assert_close(scan.cumsum(x.to(backend.device), lengths), alone(torch.cumsum, x, [3, 4]))


def test_opcheck():
    ops = torch.ops.torchragged
    x, lengths = torch.randn(5, 2, dtype=torch.float64, requires_grad=True), torch.tensor([2, 0, 3])
    torch.library.opcheck(ops.cumsum, (x, lengths, False))
    torch.library.opcheck(ops.cumprod, (x, lengths))
    torch.library.opcheck(ops.logcumsumexp, (x, lengths, False))
    torch.library.opcheck(ops.running_extreme, (x.detach(), lengths, True))


def test_bad_arguments():
    x = torch.ones(4, 2)
    for lengths, message in [
        ([1, 2], "add up to 3 rows, not 4"),
        ([2**63 - 1, 2**63 - 1, 6], "more than 4 rows"),
        ([-1, 5], "negative length"),
        ([4.0], "int64"),
        ([[4]], "shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            scan.cumsum(x, torch.tensor(lengths))
    with pytest.raises(RuntimeError, match="expected dtype"):
        scan.logcumsumexp(x.long(), torch.tensor([4]))
