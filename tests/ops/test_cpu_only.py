"""The CPU's stand-ins for torch's softmax, PReLU and evaluating batch norm, in float32."""

import io
import math
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from alone import check_alone
from volume_lines import items

import torchragged
from oracle import assert_close
from torchragged import RaggedBatch
from torchragged._ops import cpu_only

SIZES = (3, 4, 5), (1, 1, 1), (6, 5, 7)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 8, 14, 16, 17, 31, 32])
def test_each_item_alone(backend, channels):
    c, k = torch.randn(channels), items(SIZES, channels).argmax(1)
    none = {"reduction": "none"}

    def layers(x, y, k):
        w = c.to(x)
        return (
            x.softmax(1),
            x.log_softmax(1) + 1,
            F.cross_entropy(x, k, w.abs(), ignore_index=1, **none) + 1,
            F.cross_entropy(x, k, label_smoothing=0.2, **none) + 1,
            F.cross_entropy(x, y, **none) + 1,
            F.cross_entropy(x, y, w, label_smoothing=0.1, **none) + 1,
            F.batch_norm(x, w, w.abs() + 1, w, w),
            F.batch_norm(x, w, w.abs() + 1),
        )

    operands = items(SIZES, channels) * 5, items(SIZES, channels), k
    check_alone(layers, *operands, device=backend.device, dtype=torch.float32, tolerance=2e-6)


@pytest.mark.parametrize(("channels", "slopes"), [(1, 1), (3, 3), (3, 1), (40, 40), (300, 300)])
def test_prelu(backend, channels, slopes):
    layer = torch.nn.PReLU(slopes)
    torch.nn.init.normal_(layer.weight)
    x = items([*SIZES, (11, 20, 30 if channels < 9 else 1)], channels).round()
    check_alone(layer, x, device=backend.device, dtype=torch.float32, tolerance=1e-5)


def test_evaluating_batch_norm_trains_its_parameters():
    layer = torch.nn.BatchNorm3d(3).eval()
    layer.running_mean.normal_()
    check_alone(layer, items(SIZES, 3), dtype=torch.float32, tolerance=1e-5)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 16, 72, 1000])
def test_evaluating_batch_norm_without_gradients(channels, affine):
    layer = torch.nn.BatchNorm3d(channels, affine=affine).eval()
    for tensor in layer.running_mean, layer.running_var, *layer.parameters():
        tensor.data.uniform_(0.5, 2)
    x = items([*SIZES, (2, 3, 6000 // channels)], channels, torch.float32)
    with torch.no_grad(), torchragged.trace(file := io.StringIO()):
        results = layer(x).unbind()
    assert "ImageAffine" in file.getvalue()
    for result, item in zip(results, x.unbind(), strict=True):
        assert_close(result, layer.double()(item[None].double())[0].detach(), 1e-6)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 3), (3, 20), (21, 2)])
def test_narrow_products_on_many_rows(inputs, outputs):
    layer = torch.nn.Linear(inputs, outputs)

    def products(x, weight, bias):
        rows = x.movedim(1, -1)
        mixed = torch.einsum("ncdhw,ec->nedhw", x, weight)
        return F.linear(rows, weight, bias), rows @ weight.T, mixed

    x = items([*SIZES, (10, 40, 41)], inputs)
    with torchragged.trace(file := io.StringIO()):
        products(x.float(), *layer.parameters())
    assert inputs == 1 or file.getvalue().count("ConvForward") == 3
    layer.forward = MethodType(lambda self, x: products(x, *self.parameters()), layer)
    check_alone(layer, x, dtype=torch.float32, tolerance=1e-5)


@pytest.mark.parametrize("logarithm", [False, True])
def test_extreme_scores(logarithm):
    choices = torch.tensor([0, 1e-4, 20, -80, -200, 3e38, -3e38, math.inf, -math.inf, math.nan])
    x = torch.cartesian_prod(choices, choices, choices)
    expected = x.log_softmax(1) if logarithm else x.softmax(1)
    actual = cpu_only.softmax(x, logarithm)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("channels", [3, 5, 21])
def test_a_row_has_the_same_bits_wherever_it_lies(channels):
    x = torch.randn(300, channels)
    whole = cpu_only.softmax(x, True)
    for start, end in (0, 1), (7, 71), (100, 300), (5, 5):
        assert torch.equal(cpu_only.softmax(x[start:end], True), whole[start:end])


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "prelu"])
def test_derivatives_of_second_order(name):
    def penalty(x, slopes):
        y = F.prelu(x, slopes) if name == "prelu" else getattr(F, name)(x * slopes[0], 1)
        grads = torch.autograd.grad(y.sin().sum(), (x, slopes), create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), (x, slopes))

    x, slopes = torch.randn(1, 3, 2, 4, 5), torch.randn(3)
    actual = penalty(RaggedBatch.from_volumes(list(x)).requires_grad_(), slopes.requires_grad_())
    expected = penalty(x.double().requires_grad_(), slopes.double())
    assert_close(actual[0][0], expected[0][0])
    assert_close(actual[1], expected[1])


def test_bad_arguments():
    ops, x = torch.ops.torchragged, torch.ones(2, 3)
    for call, message in [
        (lambda: ops.narrow_softmax(torch.ones(2, 32), None, True), "at most 31 channels"),
        (lambda: ops.narrow_softmax(x.double(), None, True), "float32 only"),
        (lambda: ops.narrow_softmax(x, x[:1], True), "grad has shape"),
        (lambda: ops.prelu(x, x[0, :2], None), "slopes has shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
