"""Values worked out by hand."""

import pytest
import torch
import torch.nn.functional as F
from alone import batch

from torchragged import RaggedBatch, nn


def beside_a_larger_image(image, backend):
    return RaggedBatch.from_images([image, torch.randn(1, 9, 11)]).to(backend.device)


def test_two_convolutions_see_no_padding(backend):
    x = beside_a_larger_image(torch.ones(1, 2, 2), backend)
    ones = torch.ones(1, 1, 3, 3, device=backend.device)
    assert F.conv2d(F.conv2d(x, ones, padding=1), ones, padding=1)[0].tolist() == [[[16] * 2] * 2]


def test_normalizing_two_pixels(backend):
    x = beside_a_larger_image(torch.tensor([[[1.0, 3.0]]]), backend)
    assert nn.functional.sample_norm(x, 1, eps=0)[0].tolist() == [[[-1, 1]]]


def test_batch_norm_spans_real_pixels(backend):
    x = RaggedBatch.from_images([torch.tensor([[[2.0, 4.0]]]), torch.full((1, 2, 2), 6.0)])
    norm = torch.nn.BatchNorm2d(1, eps=1e-12).to(backend.device)
    y = norm(x.to(backend.device))
    assert y[0].flatten().tolist() == pytest.approx([-3 / (7 / 3) ** 0.5, -1 / (7 / 3) ** 0.5])
    assert norm.running_mean.item() == pytest.approx(0.5)
    assert norm.running_var.item() == pytest.approx(1.18)


def test_a_nan_reaches_no_other_image(backend):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(1, 8, 3, padding=1),
        torch.nn.MaxPool2d(3, 1, 1),
        torch.nn.Upsample(scale_factor=2, mode="bicubic"),
        torch.nn.GroupNorm(2, 8),
        torch.nn.AdaptiveAvgPool2d(1),
    ).to(backend.device)
    y = model(beside_a_larger_image(torch.full((1, 2, 2), torch.nan), backend))
    assert y[0].isnan().all()
    assert y[1].isfinite().all()


def test_equal_areas_are_not_equal_sizes():
    with pytest.raises(RuntimeError, match="image 1 do not match: 2x3 and 3x2"):
        batch([(5, 5), (2, 3)]) + batch([(5, 5), (3, 2)])
