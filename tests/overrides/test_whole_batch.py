"""The operations that span a dense batch too."""

import pytest
import torch
import torch.nn.functional as F
from alone import SIZES, batch

from oracle import assert_close
from torchragged import RaggedBatch


def side_by_side(x):
    """All real pixels as one dense image, one pixel high."""
    return torch.cat([image.flatten(-2) for image in x], -1).unsqueeze(-2)[None]


WEIGHT = torch.tensor([0.5, 2, 1, 3]).double()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, k: x.mean() + x.sum() + x.std() + x.max() + x.norm() + x.amin(),
        lambda x, y, k: x.mean((0, 2, 3), keepdim=True) * x.var((0, 2, 3), keepdim=True),
        lambda x, y, k: x.permute(0, 2, 3, 1).reshape(-1, 4) * k.view(-1, 1),
        lambda x, y, k: x.permute(0, 2, 3, 1)[k > 1],
        lambda x, y, k: (
            F.mse_loss(x, y) + F.l1_loss(x, y) + F.smooth_l1_loss(x, y, reduction="sum")
        ),
        lambda x, y, k: F.binary_cross_entropy(x.sigmoid(), y.sigmoid()),
        lambda x, y, k: F.binary_cross_entropy_with_logits(x, y, pos_weight=WEIGHT[:, None, None]),
        lambda x, y, k: F.cross_entropy(x, k),
        lambda x, y, k: F.cross_entropy(x, k.where(k != 2, 255), WEIGHT, ignore_index=255),
        lambda x, y, k: F.cross_entropy(x, k, WEIGHT, ignore_index=1, label_smoothing=0.2),
        lambda x, y, k: F.cross_entropy(x, k, label_smoothing=0.2, reduction="sum"),
        lambda x, y, k: F.cross_entropy(x, y.softmax(1), WEIGHT),
        lambda x, y, k: F.nll_loss(x, k, WEIGHT),
    ],
)
def test_spans_all_real_pixels(function):
    x, y = batch().requires_grad_(), batch()
    labels = RaggedBatch.from_images([torch.randint(4, size) for size in SIZES])
    actual, expected = function(x, y, labels), function(*map(side_by_side, (x, y, labels)))
    assert type(actual) is torch.Tensor
    assert_close(actual, expected)
    grads = [torch.autograd.grad(result.square().sum(), x)[0] for result in (actual, expected)]
    assert_close(grads[0].values(), grads[1].values())


def test_instance_norm_tracks_the_mean_of_each_images_statistics():
    x, norm = batch(), torch.nn.InstanceNorm2d(4, momentum=1, track_running_stats=True).double()
    norm(x)
    assert_close(norm.running_mean, torch.stack([image.mean((1, 2)) for image in x]).mean(0))
    assert_close(norm.running_var, torch.stack([image.var((1, 2)) for image in x]).mean(0))


def test_dropout_draws_per_element():
    y = F.dropout(torch.ones_like(batch()), 0.5)
    assert y.values().unique().tolist() == [0, 2]
    assert (y.std((2, 3)) > 0).all()


@pytest.mark.parametrize("function", [F.dropout2d, F.feature_alpha_dropout])
def test_channel_dropout_draws_as_on_a_dense_batch(function):
    x = batch([(3, 3)] * 5)
    torch.manual_seed(1)
    expected = function(x.to_padded(), 0.5, True)
    torch.manual_seed(1)
    assert_close(function(x, 0.5, True).to_padded(), expected)


def test_stochastic_depth_draws_per_image():
    from torchvision.ops import stochastic_depth

    y = stochastic_depth(torch.ones_like(batch(SIZES * 8)), 0.5, "row")
    assert torch.equal(y.amin((1, 2, 3)), y.amax((1, 2, 3)))
    assert y.values().unique().tolist() == [0, 2]
