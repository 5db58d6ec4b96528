"""The CPU's kernels that broadcast, reduce and join the channels of large batches."""

import math

import pytest
import torch
import torch.nn.functional as F
from alone import batch, check_alone
from torch.utils.checkpoint import checkpoint

from oracle import assert_close
from torchragged import RaggedBatch
from torchragged._ops import cpu_only, pages, rows
from torchragged._overrides import large, shortcuts

SIZES = (5, 7), (1, 1), (19, 23)


@pytest.fixture(autouse=True)
def every_batch_is_large(monkeypatch):
    monkeypatch.setattr(cpu_only, "MIN_ELEMENTS", 1)
    monkeypatch.setattr(shortcuts, "MIN_ELEMENTS", 1)
    monkeypatch.setattr(pages, "MIN_BYTES", 1)


def _arithmetic(x, y, m, s, c):
    return (
        *(x + y, x * c, c - x, x / c, c / y, x * m, m - x, x / m, m * c, x / s, 1 - x, x / 3),
        *(x[:, :1] * y, x[:, ::2] * 2, torch.lerp(x, y, m), torch.maximum(x, c - 1)),
        *((x * 1).sub_(c.detach()).div_(c.detach()), (x * 1).mul_(m), x.relu(), x.sigmoid()),
        *(x.tanh(), F.silu(x), F.gelu(x), (x - 1.5).relu_(), F.relu(x * m, inplace=True)),
    )


def _reductions(x):
    names = "sum mean prod amax amin max min argmax argmin logsumexp"
    results = [getattr(x, name)(1) for name in names.split()]
    return *results, x.norm(dim=1, keepdim=True), F.normalize(x + 3)


def _columns(x, m):
    return torch.cat([x, m, x[:, ::2]], 1), x[:, [-1, 0, 0]], x.flip(1), m.repeat(1, 3, 1, 1)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7, 21, 40])
def test_each_image_alone(backend, channels):
    def everything(x, y, m, s):
        c = torch.linspace(1, 2, channels).view(-1, 1, 1).to(x)
        return _arithmetic(x, y, m, s, c), _reductions(x), _columns(x, m)

    x, y, m = batch(SIZES, channels), batch(SIZES, channels).abs() + 1, batch(SIZES, 1).abs() + 1
    s = torch.rand(len(SIZES), channels, 1, 1).double() + 1
    check_alone(everything, x, y, m, s, device=backend.device, dtype=torch.float32, tolerance=5e-6)


def test_arithmetic_has_torchs_bits():
    x, m = batch(SIZES, 3, torch.float32), batch(SIZES, 1, torch.float32)
    c = torch.randn(3)
    for function in torch.add, torch.sub, torch.mul, torch.div, torch.rsub:
        for ours, plain in (m, m.values()), (c.view(3, 1, 1), c), (0.1, 0.1), (7, 7):
            assert torch.equal(function(x, ours).values(), function(x.values(), plain))
    assert (x.requires_grad_() * m).grad_fn.name() == "ArithmeticBackward"
    assert F.relu(x * m, inplace=True).grad_fn.name() == "ReluInPlaceBackward"


def test_results_in_reused_memory_have_torchs_bits():
    x = batch(SIZES, 3, torch.float32).abs()
    counts = {"addcdiv addcmul lerp": 2, "clamp clamp_max clamp_min clip maximum minimum pow": 1}
    for name in [name for name in large._WITH_OUT if "__" not in name]:
        count = sum(count for names, count in counts.items() if name in names.split())
        actual, expected = (getattr(y, name)(*[y / 2] * count) for y in (x, x.values()))
        assert torch.equal(actual.values(), expected)
    for function in abs, lambda y: -y, lambda y: y**2, lambda y: 2**y, lambda y: y.clamp(max=1):
        assert torch.equal(function(x).values(), function(x.values()))


@pytest.mark.parametrize("name", [*rows.REDUCTIONS, "max", "min"])
def test_ties_infinities_and_nans(name):
    choices = torch.tensor([0, 1, -80, math.inf, -math.inf, math.nan])
    values = torch.cartesian_prod(choices, choices, choices).requires_grad_()
    x = RaggedBatch.from_images([values.detach().T.reshape(3, 6, 36)]).requires_grad_()
    actual, expected = (getattr(torch, name)(own, dim=1) for own in (x, values))
    if name in ("max", "min"):
        assert torch.equal(actual.indices.values(), expected.indices)
        actual, expected = actual[0], expected[0]
    torch.testing.assert_close(actual.values(), expected, equal_nan=True)
    actual.values().sum().backward()
    expected.sum().backward()
    torch.testing.assert_close(x.grad.values(), values.grad, equal_nan=True)


def test_second_derivatives_and_those_of_a_shared_operand():
    def penalty(x, y, m, s, c):
        outputs = *_arithmetic(x, y, m, s, c), *_reductions(x), *_columns(x, m)
        outputs = [own[0] if isinstance(own, tuple) else own for own in outputs]
        loss = sum(own.sin().sum() for own in outputs if own.requires_grad)
        grads = torch.autograd.grad(loss, (x, y, m, s, c), create_graph=True)
        seconds = torch.autograd.grad(sum(g.square().sum() for g in grads), (x, y, m, s, c))
        return [grad[0] if grad.dim() == 4 else grad for grad in (*grads, *seconds)]

    shapes = (1, 3, 4, 5), (1, 3, 4, 5), (1, 1, 4, 5), (1, 3, 1, 1), (3, 1, 1)
    plain = [torch.rand(shape) + 1 for shape in shapes]
    ragged = [RaggedBatch.from_images(list(own)) for own in plain[:3]] + plain[3:]
    expected = penalty(*[own.double().requires_grad_() for own in plain])
    for actual, wanted in zip(penalty(*[own.requires_grad_() for own in ragged]), expected):
        assert_close(actual, wanted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    def block(x):
        return torch.cat([(x * x.amax(1, keepdim=True)).relu(), F.silu(x)], 1).relu_().sigmoid()

    def rerun(function):
        return lambda x: checkpoint(function, x, use_reentrant=reentrant)

    x = batch(SIZES, 3, torch.float32).requires_grad_()
    grads = []
    for function in block, rerun(block):
        function(x).sum().backward()
        grads.append(x.grad.values())
        x.grad = None
    assert torch.equal(*grads)


def test_a_write_is_noticed_by_autograd():
    x, c = batch(SIZES, 3, torch.float32).requires_grad_(), torch.ones(3, 1, 1)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        x.mul_(c)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        x.relu_()
    y = x.exp()
    with torch.no_grad():
        y.mul_(c)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.int64])
def test_columns_of_other_types(dtype):
    x, m = (batch(SIZES, 3).abs() * 20).to(dtype), (batch(SIZES, 1).abs() * 20).to(dtype)
    a, b = x.values(), m.values()
    expected = torch.cat([a, b, a[:, ::2]], 1), a[:, [-1, 0, 0]], a.flip(1), b.repeat(1, 3)
    for actual, wanted in zip(_columns(x, m), expected, strict=True):
        assert torch.equal(actual.values(), wanted)


def test_overlapping_patches():
    def there_and_back(x):
        return F.fold(F.unfold(x, 3, padding=1).sin(), x.shape[2:], 3, padding=1)

    check_alone(there_and_back, batch(SIZES, 2))


def test_no_pixels():
    x = batch(SIZES, 3, torch.float32)[:, :, :0].requires_grad_()
    assert x.sum((0, 2, 3)).tolist() == [0, 0, 0]
    assert x.mean((0, 2, 3)).isnan().all()
    x.amax(1).sum().backward()
    assert x.grad.values().shape == (0, 3)


def test_bad_arguments():
    ops, x = torch.ops.torchragged, torch.ones(2, 3)
    for call, message in [
        (lambda: ops.reduce_rows(torch.ones(2, 32), None, 0, False), "at most 31 channels"),
        (lambda: ops.reduce_rows(x, None, 99, False), "unknown reduction"),
        (lambda: ops.reduce_rows(x, x, 3, False), "grad has shape"),
        (lambda: ops.arithmetic(x, x[:, :2], None, 0), "second has shape"),
        (lambda: ops.arithmetic(x, x, None, 99), "unknown operation"),
        (lambda: ops.arithmetic_(x[:, :2], x[:, :2], None, 0), "must be contiguous"),
        (lambda: ops.join_columns([x, x[:1]], [0]), "a source has shape"),
        (lambda: ops.join_columns([x], [3]), "no column 3"),
        (lambda: ops.reused_empty(x, [-1]), "must not be negative"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
