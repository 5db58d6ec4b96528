import random

import pytest
import torch
import torch.nn.functional as F

from oracle import FLOAT_TYPES, assert_close
from packed_ops import SIZES, check_against, check_derivatives, check_isolation, random_sizes
from torchragged._ops import norm
from torchragged._ops.activation import ACTIVATIONS
from torchragged._ops.reduce import wide_type

ops = torch.ops.torchragged
EPS = 1e-5


def parts(x, sizes):
    return [x] if sizes is None else x.split(sizes.prod(1).tolist())


def alone(x, weight, bias, sizes, groups, activation=0):
    images = [torch.group_norm(part.T[None], groups, weight, bias, EPS) for part in parts(x, sizes)]
    return ACTIVATIONS[activation].function(torch.cat([image[0].T for image in images]))


def check_norm(backend, sizes, channels, groups, dtype=torch.float32, activation=0, whole=False):
    sizes = torch.tensor(sizes)
    x = (torch.randn(int(sizes.prod(1).sum()), channels) * 2 + torch.randn(channels)).to(dtype)
    weight, bias = 2 * torch.randn(2, channels, dtype=wide_type(x.dtype))
    sizes = None if whole else sizes
    output = check_against(
        lambda *operands: norm.normalize(*operands, sizes, groups, EPS, activation)[0],
        lambda *operands: alone(*operands, sizes, groups, activation),
        [x, weight, bias],
        backend,
    )
    assert output.dtype == dtype
    _, mean, variance = norm.normalize(x.to(backend.device), None, None, sizes, groups, EPS, 0)
    grouped = [part.T.reshape(groups, -1).double() for part in parts(x, sizes)]
    tolerance = 1e-12 if dtype == torch.float64 else 1e-6
    assert_close(mean, torch.stack([part.mean(1) for part in grouped]), tolerance)
    assert_close(variance, torch.stack([part.var(1, correction=0) for part in grouped]), tolerance)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("channels, groups", [(3, 3), (6, 1), (24, 4)])
def test_matches_each_image_alone(backend, dtype, channels, groups):
    check_norm(backend, ((5, 7), (2, 2), (23, 19), (1, 6)), channels, groups, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", range(1, len(ACTIVATIONS)))
def test_fused_activation(backend, dtype, activation):
    check_norm(backend, SIZES, 16, 2, dtype, activation)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_all_rows_as_one_image(backend, dtype):
    check_norm(backend, ((40, 33), (3, 2)), 72, 72, dtype, whole=True)


@pytest.mark.parametrize("seed", range(5))
def test_random_shapes(backend, seed):
    rng = random.Random(seed)
    groups = rng.choice([1, 2, 5, 32])
    check_norm(backend, random_sizes(rng, 2, 30), groups * rng.choice([1, 3, 8]), groups)


def test_known_values(backend):
    x = torch.tensor([[1.0], [3], [9], [0], [4], [4]], device=backend.device)
    y, _, _ = norm.normalize(x, None, None, torch.tensor([[1, 2], [2, 2]]), 1, 0.0, 0)
    assert y[:2].tolist() == [[-1], [1]]
    x = torch.tensor([[2.0], [4], [6], [6], [6], [6]], device=backend.device)
    _, mean, variance = norm.normalize(x, None, None, None, 1, EPS, 0)
    running = torch.tensor([[0.0], [1.0]], device=backend.device)
    norm.update_running_stats(*running, mean, variance, 6, 0.1)
    assert (mean.item(), variance.item()) == pytest.approx((5, 7 / 3))
    assert running.flatten().tolist() == pytest.approx([0.5, 1.18])


@pytest.mark.parametrize("groups", [1, 4])
def test_mean_far_from_zero(backend, groups):
    rows = 50_000 if backend.name == "emulator" else 1_000_000
    x = torch.randn(rows, 4) + 1000
    x[0] = 990  # Sums are taken about the first pixel, which must not have to be typical.
    exact, given = x.double().requires_grad_(), x.to(backend.device).requires_grad_()
    actual = norm.normalize(given, None, None, None, groups, EPS, 0)[0]
    expected = alone(exact, None, None, None, groups)
    assert_close(actual, expected, 1e-6)
    grad = torch.randn_like(x) + expected.detach().float()
    actual.backward(grad.to(backend.device))
    expected.backward(grad.double())
    assert_close(given.grad, exact.grad, 2e-6)


def test_nan_stays_in_its_image(backend):
    check_isolation(
        lambda x, sizes, *_: norm.normalize(x, None, None, sizes, 2, EPS, 1)[0],
        lambda image: image,
        backend,
    )


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_running_stats(backend, dtype):
    x = torch.randn(9, 5) + 1
    running = (torch.rand(5, 2) + 1).to(dtype)
    expected = [column.double().clone() for column in running.T]
    F.batch_norm(x.double(), *expected, training=True, momentum=0.3)
    running = running.to(backend.device)
    _, mean, variance = norm.normalize(x.to(backend.device).double(), None, None, None, 5, EPS, 0)
    norm.update_running_stats(*running.T, mean, variance, 9, 0.3)
    assert_close(running.T, torch.stack(expected))


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_batch_norm_updates_the_running_stats_too(backend, dtype):
    x = (torch.randn(300, 24) * 2 + 1).to(dtype)
    weight, bias = torch.randn(2, 24, dtype=wide_type(dtype))
    running = (torch.rand(24, 2) + 1).to(dtype)
    expected = [column.double().clone() for column in running.T]
    F.batch_norm(x.double(), *expected, training=True, momentum=0.3)
    running = running.to(backend.device)
    norm.train_batch_norm(x.to(backend.device), None, None, EPS, *running.T, 0.3)
    assert_close(running.T, torch.stack(expected))
    check_against(
        lambda *operands: norm.train_batch_norm(*operands, EPS, None, None, 0.1),
        lambda *operands: alone(*operands, None, 24),
        [x, weight, bias],
        backend,
    )


def test_derivatives_of_batch_norm():
    operands = [torch.randn(shape).double().requires_grad_() for shape in ((7, 4), 4, 4)]
    check_derivatives(lambda *all: norm.train_batch_norm(*all, EPS, None, None, 0.1), *operands)


def test_opcheck_of_batch_norm():
    layer = torch.randn(7, 4), torch.randn(4), None, EPS, torch.zeros(4), torch.ones(4), 0.1
    torch.library.opcheck(ops.batch_norm, layer, test_utils=["test_schema", "test_faketensor"])
    y, moments = ops.batch_norm(*layer)
    torch.library.opcheck(ops.batch_norm_backward, (y, moments, True, *layer[:2], EPS))


def test_keeps_only_the_input():
    x, saved = torch.randn(50, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        norm.normalize(x, None, None, None, 2, EPS, 5)
    assert [t.data_ptr() for t in saved if len(t) == 50] == [x.data_ptr()]


@pytest.mark.parametrize("sizes", [None, torch.tensor([[2, 2], [3, 1]])])
@pytest.mark.parametrize("groups, activation", [(4, 0), (2, 4), (1, 5)])
def test_derivatives(sizes, groups, activation):
    def function(x, weight=None, bias=None):
        return norm.normalize(x, weight, bias, sizes, groups, EPS, activation)[0]

    operands = [torch.randn(shape).double().requires_grad_() for shape in ((7, 4), 4, 4)]
    check_derivatives(function, *operands)
    check_derivatives(lambda x: function(x, x[0]), operands[0])
    loss = function(*operands).sin().sum()
    composite = torch.autograd.grad(loss, operands, create_graph=True)
    for got, wanted in zip(composite, torch.autograd.grad(loss, operands)):
        assert_close(got, wanted)


@pytest.mark.parametrize("sizes", [None, torch.tensor([[2, 2], [3, 1]])])
def test_opcheck(sizes):
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((7, 4), 4, 4))
    torch.library.opcheck(ops.normalize, (x, weight, bias, sizes, 4, EPS, 1))
    layer = x.detach(), None, None, sizes, 4, EPS, 1
    y, mean, variance = ops.normalize(*layer)
    torch.library.opcheck(ops.normalize_backward, (y, mean, variance, True, *layer))
    running = torch.zeros(4), torch.ones(4)
    torch.library.opcheck(ops.update_running_stats, (*running, mean[:1], variance[:1], 7, 0.1))


def test_bad_arguments():
    x, stats = torch.randn(6, 4), torch.ones(1, 4).double()
    for call, message in [
        (lambda: norm.normalize(x, None, None, None, 3, EPS, 0), "do not split into 3 groups"),
        (lambda: norm.normalize(x, None, None, None, 0, EPS, 0), "do not split into 0 groups"),
        (lambda: norm.normalize(x, x[0, :3], None, None, 1, EPS, 0), "weight has shape"),
        (lambda: norm.normalize(x, None, x[0].half(), None, 1, EPS, 0), "bias has dtype"),
        (lambda: norm.normalize(x[:0], None, None, None, 1, EPS, 0), "pixels, got 0"),
        (lambda: norm.normalize(x, None, None, None, 1, -1.0, 0), "eps"),
        (lambda: norm.normalize(x, None, None, None, 1, EPS, 99), "unknown activation"),
        (
            lambda: ops.normalize_backward(x, stats, stats, True, x, None, None, None, 2, EPS, 0),
            "mean has shape",
        ),
        (lambda: norm.update_running_stats(x[0], x[1], stats, stats, 1, 0.1), "more than 1 value"),
        (lambda: norm.update_running_stats(x[0], x[1, :2], stats, stats, 6, 0.1), "running_var"),
        (lambda: ops.batch_norm(x, None, None, EPS, x[0], None, 0.1), "come together"),
        (lambda: ops.batch_norm(x, None, None, EPS, x[0, :2], x[1], 0.1), "running_mean has"),
        (lambda: ops.batch_norm_backward(x, stats, True, x, None, EPS), "moments has shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
