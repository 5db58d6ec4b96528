"""The CPU's kernel that reduces along H or W where the values lie, in float32."""

import math

import pytest
import torch
from alone import batch, check_alone
from volume_lines import items

from oracle import assert_close
from torchragged import RaggedBatch
from torchragged._ops import cpu_only, sides

SIZES = (5, 7), (1, 1), (70, 3), (2, 350)
NAMES = "sum", "mean", "amax", "amin", "softmax", "log_softmax"


def _along_each_side(x):
    results = [getattr(x, name)(dim) for name in NAMES for dim in (2, 3)]
    return *results, x.sum(2, keepdim=True), x.amax((2, 3)), x.amin((1, 2, 3), keepdim=True)


@pytest.mark.parametrize("channels", [1, 3, 50])
def test_each_image_alone(backend, channels):
    x = (batch(SIZES, channels) * 2).round()  # With ties.
    check_alone(_along_each_side, x, device=backend.device, dtype=torch.float32, tolerance=2e-6)


def test_other_arrangements():
    def layers(x, volume):
        grouped, moved = x.unflatten(1, (2, 2)), x.permute(0, 3, 2, 1)
        results = grouped.mean(3), grouped.amax(4, True), moved.sum(1), moved.log_softmax(2)
        return *results, x[:, 0].sum(1), x.sum(2, True).sum(3), volume.softmax(3)

    volumes = items([(3, 4, 5), (1, 1, 1), (6, 5, 7), (2, 1, 3)], 2)
    check_alone(layers, batch(SIZES), volumes, dtype=torch.float32, tolerance=2e-6)


def test_an_empty_side():
    x = batch(SIZES, 3, torch.float32)[:, :, 2:].requires_grad_()
    assert x.sum(2)[3].eq(0).all() and x.mean(2)[3].isnan().all()
    (x.sum(2).sum() + x.softmax(2).sum()).backward()
    assert_close(x.grad.values(), torch.ones_like(x.grad.values()))
    with pytest.raises(IndexError, match="image 1 is empty"):
        x.amax(2)


@pytest.mark.parametrize("name", NAMES)
def test_infinities_and_nans(name):
    choices = torch.tensor([0, 1, -80, math.inf, -math.inf, math.nan])
    image = torch.cartesian_prod(choices, choices, choices).T.reshape(3, 2, 108).transpose(0, 1)
    x, plain = RaggedBatch.from_images([image]).requires_grad_(), image[None].requires_grad_()
    actual, expected = (getattr(own, name)(2) for own in (x, plain))
    torch.testing.assert_close(actual[0], expected[0], equal_nan=True)
    grads = [torch.autograd.grad(y.sum(), own)[0][0] for y, own in [(actual, x), (expected, plain)]]
    torch.testing.assert_close(*grads, equal_nan=True)


def test_second_derivatives():
    def penalty(x):
        loss = sum(y.sin().sum() for y in _along_each_side(x))
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0][0]

    x = torch.randn(1, 3, 4, 5)
    ragged = RaggedBatch.from_images(list(x)).requires_grad_()
    assert_close(penalty(ragged), penalty(x.double().requires_grad_()))


def test_an_image_has_the_same_bits_in_any_batch():
    x = batch([(90, 80), *SIZES, (60, 400)], 3, torch.float32)
    for whole, alone in zip(_along_each_side(x), _along_each_side(x[-1:])):
        assert torch.equal(whole[-1], alone[0])


def test_a_large_scatter_checks_each_images_indices(monkeypatch):
    monkeypatch.setattr(cpu_only, "MIN_ELEMENTS", 1)
    x = batch([(3, 4), (6, 5)], 2)
    index = (x > 0).long() * 2
    check_alone(lambda x, index: (x.gather(2, index), x.scatter_add(2, index, x)), x, index)
    for wrong in index + 1, index - 1:
        with pytest.raises(RuntimeError, match="out of bounds"):
            x.gather(2, wrong)


def test_bad_arguments():
    op, x, sizes = torch.ops.torchragged.along_side, torch.ones(6, 3), torch.tensor([[1, 3, 2]])
    for arguments, message in [
        ((x, None, sizes, 99, 2), "unknown work"),
        ((x, None, sizes, sides.SUM, 3), "do not add up"),
        ((x[:5], None, sizes, sides.SUM, 2), "do not add up"),
        ((x, None, -sizes, sides.SUM, 2), "must be 0 to"),
        ((x, None, sizes[:, :2], sides.SUM, 2), "sizes has shape"),
        ((x, x, sizes, sides.MAX, 6), "grad has shape"),
        ((x.double(), None, sizes, sides.SUM, 2), "float32 only"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            op(*arguments)
